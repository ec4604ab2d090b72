"""`init` creates a valid config for a new draft, and explains its choices."""

import json
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eagle3_spec import UsageError, draft_config, inspect_checkpoint, launch_command
from eagle3_spec.engines import engine_for
from testkit.drafts import IDS, found, validate
from testkit.engine_cases import TARGET, write_target
from testkit.kimi import KIMI_K25

YARN = KIMI_K25["text_config"]["rope_scaling"]
SIZES = ("num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size")


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    """Return a function that writes a config to a new file, and returns the file's path."""
    folder = tmp_path_factory.mktemp("configs")
    numbers = count()

    def write(config):
        (path := folder / f"{next(numbers)}.json").write_text(json.dumps(config))
        return path

    return write


def taps_by_engine(report):
    return {key: verdict.taps for key, verdict in report.engines.items()}


def test_a_kimi_k25_draft_like_the_profile_has_its_size_and_matches_it(write):
    target = write(KIMI_K25)
    config = draft_config(target, like="kimi-k2-instruct")
    report = validate(write(config), target=target, profile="kimi-k2-instruct", fail_on="warning", tp=8)
    assert report.ok
    assert report.parameters.total == 1_191_144_704
    assert taps_by_engine(report) == {"sglang": [2, 30, 58], "vllm": [2, 30, 58]}
    assert "2.38 GB" in str(inspect_checkpoint(write(config)))
    assert (config["max_position_embeddings"], config["rope_theta"], config["bos_token_id"]) == (262144, 5e4, 163584)
    assert not config.keys() & {"vision_config", "text_config", "n_routed_experts", "kv_lora_rank", "auto_map"}


def test_the_default_ids_are_correct_in_every_release_that_supports_the_target(write):
    target = write(KIMI_K25)
    engines = ["sglang@0.5.10", "sglang@0.5.14", "vllm"]
    report = validate(write(draft_config(target)), target=target, engines=engines)
    assert {tuple(taps) for taps in taps_by_engine(report).values()} == {(2, 30, 58)}


def test_yarn_is_written_so_that_old_and_new_releases_agree(write):
    target = write(TARGET | {"rope_scaling": YARN, "max_position_embeddings": 262144})
    report = validate(write(draft_config(target)), target=target, engines=["sglang@0.5.14", "vllm@0.26.0"])
    assert {verdict.verdict for verdict in report.engines.values()} == {"ok"}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (4, 2, 16, 96)),
        ({"num_experts": 8, "intermediate_size": 32}, (4, 2, 16, 192)),
        ({"num_experts": 8, "intermediate_size": 32, "intermediate_size_mlp": 160}, (4, 2, 16, 160)),
        ({"hidden_size": 5120, "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256}, (32, 4, 256, 96)),
        ({"hidden_size": 4096, "num_attention_heads": 128, "kv_lora_rank": 512}, (32, 8, 128, 96)),
        ({"intermediate_size": 98}, (4, 2, 16, 100)),
    ],
)
def test_the_default_sizes(write, changes, expected):
    config = draft_config(write(TARGET | changes))
    assert tuple(config[key] for key in SIZES) == expected


@pytest.mark.parametrize(
    ("changes", "taps"),
    [
        ({}, [2, 6, 9]),
        ({"num_hidden_layers": 4}, [1, 2, 3]),
        ({"num_hidden_layers": 6}, [2, 3, 4]),
        ({"vision_config": {"deepstack_visual_indexes": [8, 16, 24]}}, [4, 6, 9]),
    ],
)
def test_the_default_taps(write, changes, taps):
    target = write(TARGET | changes)
    assert taps_by_engine(validate(write(draft_config(target)), target=target)) == {"sglang": taps, "vllm": taps}


@pytest.mark.parametrize(
    ("reference_taps", "changes", "taps"),
    [
        ([2, 6, 9], {"num_hidden_layers": 40}, [2, 20, 37]),
        ([3, 5, 10], {}, [3, 5, 10]),
        ([3, 5, 9], {"num_hidden_layers": 24, "vocab_size": 512}, [6, 10, 18]),
    ],
)
def test_like_copies_the_sizes_and_scales_the_taps(draft, write, reference_taps, changes, taps):
    config = draft_config(
        write(TARGET | changes | {"intermediate_size": 128}), like=draft.ids(top=reference_taps).save()
    )
    assert (config[IDS], config["intermediate_size"], config["draft_vocab_size"]) == (taps, 96, 64)


def test_like_copies_only_the_options_that_the_trainer_supports(cli, draft, target):
    like = draft.speculators(norm_output=True, norm_before_residual=True).save()
    assert (
        draft_config(target, like, "speculators").items() >= {"norm_output": True, "norm_before_residual": True}.items()
    )
    _, out, err = cli("init", "--target", target, "--like", like)
    assert "norm_output" not in out
    assert "norm_before_residual and norm_output: not copied from" in err


@given(
    hidden_size=st.integers(1, 64).map(lambda n: n * 32),
    heads=st.sampled_from([1, 3, 4, 8, 9, 24, 40, 64]),
    layers=st.integers(4, 100),
    vocabulary=st.integers(3, 200_000),
    dtype=st.sampled_from([None, "float32", "float16", "bfloat16"]),
    scaling=st.sampled_from([None, YARN, {"type": "dynamic", "factor": 2}, {"rope_type": "linear", "factor": 4}]),
    trainer=st.sampled_from(["specforge", "speculators"]),
)
def test_any_target_gets_a_config_without_a_warning(
    write, hidden_size, heads, layers, vocabulary, dtype, scaling, trainer
):
    sizes = {"hidden_size": hidden_size, "num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": None}
    sizes |= {"num_hidden_layers": layers, "vocab_size": vocabulary}
    target = write(TARGET | sizes | {"torch_dtype": dtype, "rope_scaling": scaling})
    engines = ["vllm", "sglang"] if trainer == "specforge" else ["vllm"]
    tp = max(n for n in (1, 2, 4, 8) if heads % n == 0)
    report = validate(write(draft_config(target, trainer=trainer)), target=target, engines=engines, tp=tp)
    assert found(report, "error") + found(report, "warning") == []


def test_every_real_target_gets_a_config_that_its_engines_serve(reference_data, write):
    served = 0
    for folder in sorted((reference_data / "corpus" / "target-folders").glob("*/")):
        config = write(draft_config(folder))
        target_config = json.loads((folder / "config.json").read_text())
        if target_config["model_type"] == "deepseek_ref":  # vLLM has no config class for this type
            continue
        for engine in ("sglang", "vllm"):
            if target_config["architectures"][0] not in engine_for(engine).release.targets:
                continue
            if engine == "sglang" and "index_topk" in target_config:  # SGLang needs extra flags for these targets
                options = {"command": launch_command(config, folder, engine).command}
            else:
                options = {"engines": [engine], "tp": 8}
            report = validate(config, target=folder, fail_on="warning", **options)
            assert report.ok, (folder.name, engine, report.failures)
            served += 1
    assert served > 90


def test_the_config_goes_to_standard_output_and_the_reasons_to_standard_error(cli, target, tmp_path):
    status, out, err = cli("init", "--target", target, "--taps", "3,5,8", "--draft-vocab-size", "100")
    assert (status, json.loads(out)) == (0, draft_config(target, taps=[3, 5, 8], draft_vocab_size=100))
    assert "draft_vocab_size 100: as requested." in err
    assert "layer ids [2, 4, 7] in eagle_config" in err
    assert cli("init", "--target", target, "--output", tmp_path / "new" / "config.json")[:2] == (0, "")
    written = (tmp_path / "new" / "config.json").read_text()
    status, _, err = cli("init", "--target", target, "--taps", "3,5,8", "--output", tmp_path / "new" / "config.json")
    assert (status, (tmp_path / "new" / "config.json").read_text()) == (2, written)
    assert "exists already" in err


def test_a_target_that_no_engine_supports_gets_a_caution(cli, write):
    status, _, err = cli("init", "--target", write(TARGET | {"architectures": ["NewForCausalLM"]}))
    assert status == 0
    assert "Caution: SGLang is not known to capture aux hidden states from NewForCausalLM." in err


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, {"taps": [2, 6, 12]}, "between 1 and 11"),
        ({}, {"taps": [0, 6, 9]}, "between 1 and 11"),
        ({}, {"taps": [9, 6, 2]}, "ascending"),
        ({}, {"taps": [2, 6]}, "3 taps"),
        ({}, {"draft_vocab_size": 257}, "only 256 tokens"),
        ({}, {"draft_vocab_size": 0}, "positive"),
        ({}, {"trainer": "other"}, "specforge, speculators"),
        ({}, {"like": "kimi-k2"}, "Did you mean kimi-k2-instruct"),
        ({"max_position_embeddings": "8192"}, {}, "max_position_embeddings is"),
        ({"rope_theta": "1e6"}, {}, "rope_theta is"),
        ({"rope_scaling": "yarn"}, {}, "should be an object"),
        ({"num_hidden_layers": 3}, {}, "at least 4"),
    ],
)
def test_bad_input_is_rejected_with_its_cause(write, changes, arguments, message):
    with pytest.raises(UsageError, match=message):
        draft_config(write(TARGET | changes), **arguments)


def test_like_rejects_a_config_that_is_not_a_valid_draft(target):
    with pytest.raises(UsageError, match="needs a valid draft"):
        draft_config(target, like=target)


def test_the_dtype_has_one_key_so_that_a_trainer_cannot_contradict_it(target):
    assert "torch_dtype" not in draft_config(target, trainer="speculators")


def test_gpt2_config_keys_are_read(write):
    gpt2 = {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "vocab_size": 50257}
    config = draft_config(write(gpt2 | {"layer_norm_epsilon": 1e-5}))
    assert (config["num_attention_heads"], config["head_dim"], config["rms_norm_eps"]) == (12, 64, 1e-5)


def test_a_reference_that_does_not_split_like_the_target_gets_a_caution(cli, draft, write):
    _, _, err = cli("init", "--target", write(KIMI_K25), "--like", draft.save())
    assert "the draft cannot, because of num_attention_heads" in err


def test_init_keeps_a_token_id_that_is_written_as_a_float(tmp_path):
    config = draft_config(write_target(tmp_path, bos_token_id=1.0, eos_token_id=[2.0, 3]), draft_vocab_size=64)
    assert json.dumps([config["bos_token_id"], config["eos_token_id"]]) == "[1, [2, 3]]"
