"""The engines' verdicts on many kinds of draft, compared with what the engines did or what their source code says."""

import json

import pytest
import torch

from eagle3_spec import inspect_checkpoint
from testkit import DATA
from testkit.drafts import IDS, Draft, found, validate
from testkit.engine_cases import CASES, ENGINES, YARN, write_target
from testkit.kimi import KIMI, KIMI_TARGET

OBSERVED = json.loads((DATA / "engine-verdicts.json").read_text())


def verdicts(report):
    return {key: verdict.verdict for key, verdict in report.engines.items()}


@pytest.mark.parametrize("name", OBSERVED)
def test_verdicts_equal_what_the_loaders_did(tmp_path, target, name):
    report = validate(CASES[name].write(tmp_path / "draft"), target=target)
    # For these two, the files do not show which RoPE base or which weights the draft was trained with.
    undecidable = name in ("rope_theta_absent", "extra_tensor")
    assert verdicts(report) == (dict.fromkeys(OBSERVED[name], "unknown") if undecidable else OBSERVED[name])
    if set(verdicts(report).values()) != {"ok"}:
        assert found(report, "error") or found(report, "warning") or report.incomplete
    assert all(verdict.verdict == "ok" or verdict.reasons or verdict.undecided for verdict in report.engines.values())


@pytest.mark.parametrize("name", CASES)
def test_without_a_target_there_is_no_ok_and_no_false_alarm(tmp_path, target, name):
    folder = CASES[name].write(tmp_path / "draft")
    without_target, with_target = (
        verdicts(validate(folder, target=model, engines=ENGINES)) for model in (None, target)
    )
    assert "ok" not in without_target.values()
    assert [key for key in ENGINES if without_target[key] != "unknown" and with_target[key] == "ok"] == []


@pytest.mark.parametrize(
    ("nested", "top", "in_sglang", "in_vllm"),
    [
        (None, None, [2, 30, 58], [2, 30, 58]),
        ([2, 30, 58], None, [2, 30, 58], [2, 30, 58]),
        (None, [2, 30, 58], [2, 30, 58], [2, 30, 58]),
        ([1, 29, 57], None, [2, 30, 58], [2, 30, 58]),
        ([1, 29, 57], [1, 29, 57], [2, 30, 58], [1, 29, 57]),
        ([3, 31, 59], None, [3, 31, 59], [2, 30, 58]),
    ],
)
def test_the_taps_that_each_engine_reads_for_kimi_k2(tmp_path, nested, top, in_sglang, in_vllm):
    (tmp_path / "draft.json").write_text(json.dumps(KIMI | {"eagle_config": {IDS: nested}, IDS: top}))
    (tmp_path / "target.json").write_text(json.dumps(KIMI_TARGET))
    report = validate(tmp_path / "draft.json", target=tmp_path / "target.json")
    assert [verdict.taps for verdict in report.engines.values()] == [in_sglang, in_vllm]
    assert verdicts(report) == {"sglang": "ok", "vllm": "ok" if in_sglang == in_vllm else "degrades"}


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("good", ["ok", "ok", "ok"]),
        ("layers0_names", ["degrades", "ok", "ok"]),
        ("rope_parameters", ["degrades", "degrades", "ok"]),
        ("rope_yarn_mscales", ["degrades", "degrades", "unknown"]),
        ("fc_norm", ["degrades", "fails", "unknown"]),
        ("norm_before_fc", ["degrades", "fails", "degrades"]),
        ("norm_output", ["degrades", "degrades", "unknown"]),
        ("two_layers", ["fails", "fails", "degrades"]),
        ("ids_in_each_spelling", ["ok", "degrades", "degrades"]),
        ("full_vocab_with_d2t", ["ok", "degrades", "ok"]),
        ("embed_own", ["degrades", "degrades", "degrades"]),
        ("fused_qkv", ["ok", "ok", "fails"]),
        ("missing_d2t", ["degrades", "degrades", "fails"]),
        ("heads_do_not_divide", ["ok", "ok", "fails"]),
        ("arch_Eagle3Llama", ["fails", "ok", "ok"]),
    ],
)
def test_the_oldest_releases_and_tensorrt_llm(tmp_path, target, case, expected):
    keys = ("sglang@0.5.4", "vllm@0.11.0", "tensorrt-llm")
    engines = validate(CASES[case].write(tmp_path / "draft"), target=target, engines=keys).engines
    assert [engines[key].verdict for key in keys] == expected
    assert [verdict.evidence for verdict in engines.values()] == ["run", "run", "run", "run", "source"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (Draft.mla, {"sglang": "ok", "vllm": "ok"}),
        (
            lambda d: d.mla().set(architectures=["LlamaForCausalLMEagle3"], model_type="llama"),
            {"sglang": "degrades", "vllm": "fails"},
        ),
        (lambda d: d.fp8("fc.weight").fp8_layer(["lm_head"]), {"sglang": "degrades", "vllm": "ok"}),
        (lambda d: d.set(use_sliding_window=True, sliding_window=64), {"sglang": "degrades", "vllm": "degrades"}),
        (lambda d: d.set(rope_scaling=YARN | {"mrope_section": [2, 3, 3]}), {"sglang": "degrades"}),
        (lambda d: d.set(rope_is_neox_style=False), {"sglang": "unknown", "vllm": "unknown"}),
        (lambda d: d.put("mask_hidden", 1), {"sglang": "unknown", "vllm": "unknown"}),
    ],
)
def test_mla_fp8_windows_and_unsupported_keys(draft, target, change, expected):
    assert verdicts(change(draft).validate(target=target)).items() >= expected.items()


def test_a_named_engine_decides_the_exit_status(draft, target, cli):
    command = ("validate", draft.full_vocab(maps=True).save(), "--target", target)
    assert [cli(*command, *flags)[0] for flags in ([], ["--engine=sglang"], ["--engine=vllm"])] == [0, 0, 1]
    status, _, err = cli("validate", draft.folder, "--engine=sglang")
    assert status == 3
    assert "without a target" in err
    status, _, err = cli(*command, "--engine=vllm@newest")
    assert status == 2
    assert " or vllm@installed" in err


@pytest.mark.parametrize(("trainer_keys", "taps"), [({}, [3, 7, 10]), ({"use_last_layernorm": True}, [4, 8, 11])])
def test_modelopt_counts_the_layers_outputs_whatever_the_target(draft, tmp_path, trainer_keys, taps):
    """For a DeepSeek target, SGLang uses these ids without adding one."""
    target = write_target(tmp_path / "target", architectures=["DeepseekV3ForCausalLM"])
    sglang = draft.set(eagle_config={IDS: [3, 7, 10]} | trainer_keys).validate(target=target).engines["sglang"]
    assert inspect_checkpoint(draft.folder, target).taps == taps
    assert (sglang.taps, sglang.verdict) == ([3, 7, 10], "degrades" if trainer_keys else "ok")


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("mla_fp8", ["fails", "ok"]),
        ("mla_without_query_rank", ["fails", "fails"]),
        ("mla_window", ["degrades", "degrades"]),
        ("mla_bias", ["degrades", "degrades"]),
        ("fp8", ["ok", "ok"]),
        ("fp8_fc_by_its_short_name", ["ok", "degrades"]),
        ("qwen_window_off", ["unknown", "unknown"]),
        ("post_norm", ["degrades", "degrades"]),
        ("llama4_narrower_mlp", ["degrades", "ok"]),
        ("n_predict", ["ok", "fails"]),
        ("logit_scale", ["degrades", "ok"]),
    ],
)
def test_drafts_that_sglang_and_vllm_load_differently(tmp_path, target, case, expected):
    report = validate(CASES[case].write(tmp_path / "draft"), target=target)
    assert list(verdicts(report).values()) == expected


def test_only_vllms_qwen3_class_sizes_fc_by_num_aux_layers(draft, target):
    assert draft.set(num_aux_layers=4).validate(target=target).engines["vllm"].verdict == "ok"
    draft.set(architectures=["Eagle3Qwen3ForCausalLM"], model_type="qwen3").qk_norms()
    assert draft.validate(target=target).engines["vllm"].verdict == "fails"


def test_a_drafts_quantisation_is_read_from_hf_quant_config(draft, target):
    settings = json.dumps({"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head", "fc"]}})
    draft.fp8_layer().unset("quantization_config").then(
        lambda folder: (folder / "hf_quant_config.json").write_text(settings)
    )
    for name in draft.layer_matrices():
        draft.put(name.replace("weight", "input_scale"), torch.ones(()))
    assert draft.validate(target=target).engines["vllm"].verdict == "ok"


def test_tensorrt_llm_is_unknown_for_mlp_bias_and_for_custom_code(draft, tmp_path, target):
    biased = CASES["mlp_bias"].write(tmp_path / "biased")
    remote = draft.set(auto_map={"AutoConfig": "a.B"}).save()
    reports = (validate(folder, target=target, engines=["tensorrt-llm"]) for folder in (biased, remote))
    assert [report.engines["tensorrt-llm"].verdict for report in reports] == ["unknown", "unknown"]


def test_the_hint_for_wrong_ids_says_that_the_configs_taps_are_unverified(draft, target):
    (finding,) = draft.ids([3, 7, 9]).validate(target=target).findings
    assert "the config's layers, run `eagle3-spec probe --diagnose`" in finding.hint


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.mla(),
        lambda d: d.set(rope_scaling={"rope_type": "dynamic", "factor": 4.0}),
        lambda d: d.set(partial_rotary_factor=0.5),
        lambda d: d.set(fc_norm=True).fc_norms(),
        lambda d: d.fp8_layer(),
    ],
)
def test_tensorrt_llm_is_ok_only_for_a_plain_llama_draft(draft, target, change):
    assert verdicts(draft.ids().validate(target=target, engines=["tensorrt-llm"]))["tensorrt-llm"] == "ok"
    assert verdicts(change(draft).validate(target=target, engines=["tensorrt-llm"]))["tensorrt-llm"] == "unknown"
