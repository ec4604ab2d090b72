"""Verdicts, against what the engines did and what their source says."""

import json

import pytest

from eagle3_spec import inspect_checkpoint
from testkit import DATA
from testkit.drafts import IDS, Draft, found, validate
from testkit.engine_cases import CASES, ENGINES, YARN, write_target
from testkit.kimi import KIMI, KIMI_TARGET

OBSERVED = json.loads((DATA / "engine-verdicts.json").read_text())
OLD_SGLANG, OLD_VLLM, TENSORRT = "sglang@0.5.4", "vllm@0.11.0", "tensorrt-llm"


def verdicts(report):
    return {key: item.verdict for key, item in report.engines.items()}


@pytest.mark.parametrize("name", OBSERVED)
def test_verdicts_equal_what_the_loaders_did(tmp_path, target, name):
    report = validate(CASES[name].write(tmp_path / "draft"), target=target)
    undecidable = name in ("rope_theta_absent", "extra_tensor")  # the draft may compute with a weight that is unknown
    assert verdicts(report) == (dict.fromkeys(OBSERVED[name], "unknown") if undecidable else OBSERVED[name])
    if set(verdicts(report).values()) != {"ok"}:
        assert found(report, "error") or found(report, "warning") or report.incomplete
    assert all(item.verdict == "ok" or item.reasons or item.undecided for item in report.engines.values())


@pytest.mark.parametrize("name", CASES)
def test_without_a_target_nothing_is_ok_and_no_alarm_is_false(tmp_path, target, name):
    folder = CASES[name].write(tmp_path / "draft")
    alone, known = (verdicts(validate(folder, target=given, engines=ENGINES)) for given in (None, target))
    assert "ok" not in alone.values()
    assert [key for key in ENGINES if alone[key] != "unknown" and known[key] == "ok"] == []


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
def test_the_kimi_table(tmp_path, nested, top, in_sglang, in_vllm):
    (tmp_path / "draft.json").write_text(json.dumps(KIMI | {"eagle_config": {IDS: nested}, IDS: top}))
    (tmp_path / "target.json").write_text(json.dumps(KIMI_TARGET))
    report = validate(tmp_path / "draft.json", target=tmp_path / "target.json")
    assert [item.taps for item in report.engines.values()] == [in_sglang, in_vllm]
    assert verdicts(report) == {"sglang": "ok", "vllm": "ok" if in_sglang == in_vllm else "degrades"}


@pytest.mark.parametrize(
    ("architecture", "ids", "taps"),
    [
        ("Qwen3ForCausalLM", [2, 6, 9], [3, 7, 10]),
        ("DeepseekV3ForCausalLM", [2, 6, 12], [2, 6, 12]),
        ("GptOssForCausalLM", [2, 6, 12], [2, 6, 12]),
        ("GptOssForCausalLM", [2, 6, 11], [3, 7, 12]),
        ("LlamaForCausalLM", [2, 6, 11], [3, 7]),
        ("MiniMaxM3SparseForConditionalGeneration", None, [3, 7, 10]),
    ],
)
def test_sglang_numbers_layers_by_the_targets_class(draft, tmp_path, architecture, ids, taps):
    target = write_target(tmp_path / "target", architectures=[architecture])
    assert draft.ids(ids).validate(target=target).engines["sglang"].taps == taps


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
    keys = (OLD_SGLANG, OLD_VLLM, TENSORRT)
    engines = validate(CASES[case].write(tmp_path / "draft"), target=target, engines=keys).engines
    assert [engines[key].verdict for key in keys] == expected
    assert [item.evidence for item in engines.values()] == ["run", "run", "run", "run", "source"]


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
def test_further_forms(draft, target, change, expected):
    assert verdicts(change(draft).validate(target=target)).items() >= expected.items()


@pytest.mark.parametrize(
    ("name", "expected"), [("Glm4MoeForCausalLM", ["ok", "fails"]), ("NewForCausalLM", ["unknown"] * 2)]
)
def test_the_targets_class_must_hand_over_its_states(draft, tmp_path, name, expected):
    assert (
        list(verdicts(draft.validate(target=write_target(tmp_path / "t", architectures=[name]))).values()) == expected
    )


def test_a_named_engine_gates_the_run(draft, target, cli):
    command = ("validate", draft.full_vocab(maps=True).save(), "--target", target)
    assert [cli(*command, *flags)[0] for flags in ([], ["--engine=sglang"], ["--engine=vllm"])] == [0, 0, 1]
    status, _, err = cli("validate", draft.folder, "--engine=sglang")
    assert status == 3
    assert "without a target" in err
    status, _, err = cli(*command, "--engine=vllm@newest")
    assert status == 2
    assert " or vllm@installed" in err


@pytest.mark.parametrize(("producer", "taps"), [({}, [3, 7, 10]), ({"use_last_layernorm": True}, [4, 8, 11])])
def test_modelopt_counts_the_layers_outputs_whatever_the_target(draft, tmp_path, producer, taps):
    """For a DeepSeek target, SGLang takes these ids as they are."""
    target = write_target(tmp_path / "target", architectures=["DeepseekV3ForCausalLM"])
    sglang = draft.set(eagle_config={IDS: [3, 7, 10]} | producer).validate(target=target).engines["sglang"]
    assert inspect_checkpoint(draft.folder, target).taps == taps
    assert (sglang.taps, sglang.verdict) == ([3, 7, 10], "degrades" if producer else "ok")
