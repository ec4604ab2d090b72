"""`init` writes only what the chosen trainer will train, and promises only what `validate` and `fix` will do."""

import json
import re
import shlex
import warnings

import pytest

from eagle3_spec import InvalidCheckpointError, UsageError, draft_config, fix_checkpoint
from testkit.drafts import IDS, validate
from testkit.engine_cases import targets_embedding, write_target
from testkit.kimi import KIMI_K25

MLA = ("--trainer", "torchspec", "--attention", "mla")
SPECULATORS = ("--trainer", "speculators", "--draft-vocab-size", "64")


@pytest.fixture
def kimi(tmp_path):
    (tmp_path / "kimi").mkdir()
    (tmp_path / "kimi/config.json").write_text(json.dumps(KIMI_K25))
    return tmp_path / "kimi"


def printed_commands(err):
    return [shlex.split(line) for line in re.findall(r"(?m)^   (\S.*)", err)]


def test_the_mla_config_for_kimi_has_the_targets_attention_and_passes_for_both_engines(cli, kimi, tmp_path):
    status, _, err = cli("init", "--target", kimi, *MLA, "--output", tmp_path / "mla.json")
    config = json.loads((tmp_path / "mla.json").read_text())
    shared = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "rope_theta")
    assert [config[key] for key in shared] == [KIMI_K25["text_config"][key] for key in shared]
    assert (status, config["architectures"]) == (0, ["Eagle3DeepseekV2ForCausalLM"])
    assert (config["rope_scaling"]["mscale"], config["rope_scaling"]["mscale_all_dim"]) == (1, 1)
    report = validate(tmp_path / "mla.json", target=kimi, engines=["sglang", "vllm"], tp=8, fail_on="warning")
    assert (report.ok, [verdict.taps for verdict in report.engines.values()]) == (True, [[2, 30, 58]] * 2)
    assert "inference.aux_hidden_states_layers=[1,29,57]" in printed_commands(err)[0]  # TorchSpec's own default


def test_like_copies_mla_only_for_the_trainer_that_has_it(draft, target):
    reference = draft.mla().save()
    assert draft_config(target, reference, "torchspec")["kv_lora_rank"] == 20
    assert "kv_lora_rank" not in draft_config(target, reference, "torchspec", attention="standard")
    assert "kv_lora_rank" not in draft_config(target, reference, "specforge")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--attention", "mla"), "SpecForge cannot train a draft with MLA. Add --trainer torchspec"),
        (("--attention", "mla", "--trainer", "speculators"), "speculators cannot train a draft with MLA"),
        (("--set", "norm_before_residual=true"), "SpecForge ignores norm_before_residual"),
        (("--set", "num_hidden_layers=2"), "--trainer speculators"),
        (("--set", "sliding_window=128"), "SpecForge ignores sliding_window"),
        (("--set", "attention_bias=true"), "SpecForge ignores attention_bias"),
        (("--set", "norm_output=false"), "turn the final norm on or off"),
        (("--set", "tie_word_embeddings=true", *SPECULATORS), "speculators ignores tie_word_embeddings"),
        (("--set", "partial_rotary_factor=0.5", *SPECULATORS), "speculators ignores"),
        (("--set", "fc_norm=true", "--set", "norm_before_fc=true", *SPECULATORS), "cannot combine"),
        (("--set", "kv_lora_rank=64"), "--attention mla"),
        (("--set", "num_key_value_heads=2", *MLA), "MLA ignores num_key_value_heads"),
        (("--set", "hidden_size=32"), "must equal the target's"),
        (("--set", f"{IDS}=[1,2,3]"), "Use --taps"),
        (("--set", "intermediate_sise=128"), "Did you mean intermediate_size?"),
        (("--set", "num_key_value_heads=3"), "num_key_value_heads"),
        (("--set", "intermediate_size=big"), "intermediate_size"),
        (("--set", "intermediate_size=null"), "intermediate_size"),
        (("--set", "rope_theta=NaN"), "rope_theta"),
        (("--set", 'rope_scaling={"rope_type":"dynamic","factor":2}'), "other types"),
        (("--set", 'rope_scaling={"rope_type":"yarn","factor":2,"truncate":false}'), "truncate"),
        (("--set", "draft_vocab_size=8", "--draft-vocab-size", "9"), "different sizes"),
        (("--set", "sliding_window=8", "--set", "num_hidden_layers=1e9", *SPECULATORS), "num_hidden_layers"),
        (("--set", "rope_theta"), "is not of the form"),
    ],
)
def test_a_setting_that_would_not_be_trained_is_refused(cli, target, tmp_path, arguments, words):
    status, _, err = cli("init", "--target", target, *arguments, "--output", tmp_path / "new.json")
    assert (status, words in err, (tmp_path / "new.json").exists()) == (2, True, False), err


def test_settings_replace_the_choices_at_the_level_that_the_trainer_reads(cli, target):
    settings = ("num_key_value_heads=4", "norm_before_residual=True", "sliding_window=512", "num_hidden_layers=2")
    _, out, err = cli(
        "init", "--target", target, *SPECULATORS, *(word for text in settings for word in ("--set", text))
    )
    config = json.loads(out)
    layer = config["transformer_layer_config"]
    assert (config["norm_before_residual"], layer["num_key_value_heads"], layer["sliding_window"]) == (True, 4, 512)
    assert layer["layer_types"] == ["sliding_attention"] * 2
    assert "num_key_value_heads 2" not in err
    assert "defaults of speculators: norm_before_fc is false (default: true) and norm_output is false" in err
    assert draft_config(target, settings={"norm_before_residual": False}) == draft_config(target)
    with pytest.raises(UsageError, match="must be a mapping"):
        draft_config(target, settings="fc_norm")


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        ("--set", "fc_norm=true"),
        ("--set", "hidden_act=gelu"),
        MLA,
        ("--trainer", "torchspec", "--set", "norm_output=true"),
        SPECULATORS,
        *(
            (*SPECULATORS, "--set", setting)
            for setting in (
                "norm_before_residual=true",
                "norm_before_fc=true",
                "norm_output=true",
                "fc_norm=true",
                "qk_norm=true",
                "attention_bias=true",
                "mlp_bias=true",
                "num_hidden_layers=2",
                "sliding_window=64",
            )
        ),
    ],
    ids=" ".join,
)
def test_init_promises_exactly_what_fix_does_with_the_trained_draft(cli, draft, target, tmp_path, arguments):
    status, out, err = cli("init", "--target", target, *arguments)
    if status:
        assert "hidden_act" in err
        return
    draft.built_from(json.loads(out))
    folder = (targets_embedding(draft) if "--trainer" in arguments else draft).save()
    assert f"{sum(tensor.numel() for tensor in draft.tensors.values()):,} parameters" in err
    fix = [words for words in printed_commands(err) if words[:2] == ["eagle3-spec", "fix"]]
    for key, title in (("sglang", "SGLang"), ("vllm", "vLLM")):
        is_promised = any("--engine" not in words or key in words for words in fix)
        assert is_promised == (not re.search(f"{title} [0-9.]+ will not serve", err))
        if is_promised:
            assert key in fix_checkpoint(folder, tmp_path / key, target, [key]).report.passed_for
        else:
            with pytest.raises(InvalidCheckpointError):
                fix_checkpoint(folder, tmp_path / key, target, [key])
        is_unchanged = re.search(rf"(?m)^[^:]*{title}[^:]* will serve the trained draft", err)
        assert bool(is_unchanged) == (validate(folder, target=target).engines[key].verdict == "ok")


def test_like_a_default_speculators_draft_does_not_promise_sglang(cli, draft, target):
    reference = draft.speculators(norm_before_residual=True).save()
    _, _, err = cli("init", "--target", target, "--trainer", "speculators", "--like", reference)
    assert re.search("SGLang [0-9.]+ will not serve this draft", err)
    assert printed_commands(err)[-1][-2:] == ["--engine", "vllm"]
    with pytest.warns(UserWarning, match="ignores norm_before_residual") as caught:
        draft_config(target, reference, "speculators")
    assert caught[0].filename == __file__


def test_an_ordinary_config_gives_no_warning_and_a_costly_one_does(kimi):
    with warnings.catch_warnings(action="error"):
        assert draft_config(kimi)["num_key_value_heads"] == 8
    with pytest.warns(UserWarning, match="32,768 bytes for each token, which is 47% of the target's 70,272"):
        draft_config(kimi, like="kimi-k2-instruct")


def test_the_commands_carry_the_taps_the_paths_and_the_targets_tensor_names(cli, tmp_path):
    target = write_target(tmp_path / "my target", tie_word_embeddings=True)
    (target / "model.safetensors").unlink()
    output = tmp_path / "new draft" / "config.json"
    _, _, err = cli("init", "--target", target, "--draft-vocab-size", 64, "--output", output)
    (train,) = (words for words in printed_commands(err) if words[0] == "specforge")
    assert {f"model.draft_model_config={output}", "model.lm_head_key=model.embed_tokens.weight"} <= set(train)
    _, _, err = cli("init", "--target", target, *SPECULATORS, "--taps", "3,5,7")
    assert ["python", "scripts/launch_vllm.py", str(target), "--target-layer-ids", "3", "5", "7"] in printed_commands(
        err
    )
