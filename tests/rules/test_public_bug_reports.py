"""Problems from public bug reports, each reproduced on a small draft. Each case names the project and report number."""

import json

import pytest
import torch

from testkit.drafts import found, validate
from testkit.engine_cases import HEAD, YARN, write_target

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def bug(name, change, rule, severity, engines=(), **target_change):
    return pytest.param(change, target_change, engines, rule, severity, id=name)


def unchanged(draft):
    return draft


@pytest.mark.parametrize(
    ("change", "target_change", "engines", "rule", "severity"),
    [
        bug("vllm 50170: no aux ids", lambda d: d.ids(), "taps-ambiguous", "note"),
        bug("sglang 25454: ids that are taps already", lambda d: d.ids([2, 6, 9]), "taps-ambiguous", "warning"),
        bug(
            "tokenspeed 526: ids that are never read",
            lambda d: d.ids(top=[8, 10, 12]),
            "engine-verdict",
            "error",
            ["vllm@0.11.0"],
        ),
        bug("speculators 1065: four ids for three states", lambda d: d.ids([1, 3, 5, 8]), "tensor-shape", "error"),
        bug(
            "vllm 46973: a tap that cannot be captured",
            lambda d: d.ids([1, 5, 11], [2, 6, 12]),
            "engine-verdict",
            "error",
            ["sglang"],
        ),
        bug(
            "SpecForge 431: early vision features",
            unchanged,
            "target-vision",
            "warning",
            vision_config={"deepstack_visual_indexes": [8, 16, 24]},
        ),
        bug(
            "sglang 21397: only the new RoPE key",
            lambda d: d.unset("rope_theta").set(rope_parameters={"rope_theta": 1e6}),
            "engine-verdict",
            "error",
            ["sglang@0.5.4"],
        ),
        bug("speculators 574: scaling dropped", unchanged, "target-rope", "note", rope_scaling=LLAMA3),
        bug(
            "speculators 598: multimodal RoPE keys",
            lambda d: d.set(rope_parameters={"mrope_section": [2, 3, 3]}),
            "rope-settings",
            "note",
        ),
        bug("vllm-ascend 6612: another base", lambda d: d.set(rope_theta=1e4), "target-rope", "note"),
        bug("sglang 6783: 2048 positions", lambda d: d.set(max_position_embeddings=2048), "target-context", "warning"),
        bug("Automodel 2447: maps in a side file", lambda d: d.drop("d2t", "t2d"), "map-missing", "error"),
        bug("verl-SpeCo 66: placeholder map", lambda d: d.keep(torch.arange(64)), "map-placeholder", "error"),
        bug(
            "SpecForge 140, AngelSlim 16: tied head", lambda d: d.set(tie_word_embeddings=True), "tied-head", "warning"
        ),
        bug("TorchSpec 38: fresh embedding", lambda d: d.embedding(), "target-embedding", "warning"),
        bug("sglang 27908: no head", lambda d: d.full_vocab().drop(HEAD), "engine-verdict", "error", ["sglang"]),
        bug(
            "vllm-ascend 7038: rotated target",
            unchanged,
            "target-quantised",
            "warning",
            quantization_config={"type": "quarot"},
        ),
        bug(
            "AngelSlim 39: the target's class",
            lambda d: d.set(architectures=["Qwen3ForCausalLM"]),
            "flag-mismatch",
            "error",
        ),
        bug(
            "speculators 65: layers.0",
            lambda d: d.replace("midlayer", "layers.0"),
            "engine-verdict",
            "error",
            ["sglang@0.5.4"],
        ),
        bug("SpecForge 129: the target's depth", lambda d: d.set(num_hidden_layers=12), "weights-imply", "error"),
        bug(
            "EAGLE 315: head_dim lost",
            lambda d: d.head_dim(32).unset("head_dim"),
            "weights-imply",
            "error",
            head_dim=32,
        ),
        bug("AngelSlim 5: another head size", unchanged, "target-attention", "note", head_dim=32),
        bug("sglang 25894: another dtype", lambda d: d.cast(torch.float16), "target-dtype", "warning"),
        bug(
            "vllm 25883: quantised target",
            unchanged,
            "target-quantised",
            "note",
            quantization_config={"quant_method": "fp8"},
        ),
        bug("SpecForge 703: NaN", lambda d: d.poke("fc.weight", (0, 0), torch.nan), "non-finite", "error"),
        bug("sglang 23490: MLA target", unchanged, "target-attention", "note", kv_lora_rank=64),
    ],
)
def test_each_reported_bug_gets_a_finding(draft, tmp_path, change, target_change, engines, rule, severity):
    findings = (
        change(draft).validate(target=write_target(tmp_path / "target", **target_change), engines=engines).findings
    )
    assert {(finding.rule, finding.severity) for finding in findings} == {(rule, severity)}


def test_launch_names_the_method(draft, target, cli):
    """sglang 21272 and AngelSlim 15: launched as EAGLE, not EAGLE-3."""
    sglang, vllm = (cli("launch", draft.save(), "--target", target, "--engine", name)[1] for name in ("sglang", "vllm"))
    assert "--speculative-algorithm EAGLE3 " in sglang
    assert '"method": "eagle3"' in vllm


def test_the_target_given_as_the_draft_is_an_error(target):
    """sglang 36528: the target's path was given as the draft's."""
    assert found(validate(target, target=target)) == ["not-eagle3"]


def test_a_profile_catches_the_wrong_variant(draft, tmp_path):
    """Automodel 2897: a run configured as EAGLE-3.1 wrote a plain draft."""
    (tmp_path / "eagle31.json").write_text(json.dumps({"required": ["fc_norm"]}))
    assert found(draft.validate(profile=tmp_path / "eagle31.json")) == ["profile-mismatch"]


def test_rope_scaling_in_the_draft_only_gives_no_finding(draft, target):
    assert draft.set(rope_scaling=YARN).validate(target=target).findings == []
