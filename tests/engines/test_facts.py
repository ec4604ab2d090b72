"""A verdict follows from the keys that a release is known to read, and is `unknown` if the facts do not say."""

from dataclasses import replace

import pytest

from eagle3_spec import compare_checkpoints, fix_checkpoint, launch_command
from eagle3_spec.engines.vllm.eagle3 import VLLM
from eagle3_spec.facts.releases import load_release
from testkit.drafts import found
from testkit.engine_cases import WINDOW, YARN, write_target


@pytest.fixture
def change_facts(monkeypatch):
    """Return a function that overrides fields of vLLM's releases, given by version."""

    def change(**by_version):
        def load(version):
            return replace(load_release("vllm", version), **by_version.get(version, {}))

        monkeypatch.setattr(VLLM, "load", staticmethod(load))

    return change


def verdict(draft, target, key):
    return draft.validate(target=target, engines=[key]).engines[key]


def test_an_incomplete_trace_makes_a_setting_unknown(draft, target, change_facts):
    draft.ids().set(norm_output=True)
    assert verdict(draft, target, "vllm@0.20.0").verdict == "degrades"
    change_facts(**{"0.20.0": {"partly_traced": ["llama"]}})
    assert verdict(draft, target, "vllm@0.20.0").undecided == ["vLLM is not known to read norm_output"]
    assert verdict(draft.unset("norm_output"), target, "vllm@0.20.0").verdict == "ok"


def test_an_untested_release_is_unknown_if_a_tested_neighbour_has_a_problem(draft, target, change_facts):
    """0.22.0 is the first release that reads norm_output."""
    change_facts(**{"0.21.0": {"evidence": "run"}, "0.22.0": {"evidence": "source"}, "0.23.0": {"evidence": "run"}})
    assert verdict(draft.ids(), target, "vllm@0.22.0").verdict == "ok"
    result = verdict(draft.set(norm_output=True), target, "vllm@0.22.0")
    assert result.undecided == [
        "vLLM has not been tested in this release, and the nearby release 0.21.0 ignores norm_output"
    ]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda d: d.mla().set(index_topk=2048), "unknown"),
        (lambda d: d.set(index_topk=2048), "ok"),
        (lambda d: d.set(is_causal=True), "ok"),
        (lambda d: d.set(architectures=["Eagle3Qwen3ForCausalLM"], qk_norm=False).qk_norms(), "unknown"),
        (lambda d: d.set(architectures=["Eagle3Qwen3ForCausalLM"], qk_norm=True).qk_norms(), "ok"),
        (lambda d: d.set(rope_scaling={"rope_type": "default", "rope_dim": 8}), "unknown"),
        (lambda d: d.set(rope_scaling=YARN | {"finetuned": True}), "ok"),
    ],
)
def test_an_unsupported_key_that_the_engine_reads_gives_unknown(draft, target, change, expected):
    assert verdict(change(draft.ids()), target, "vllm").verdict == expected


@pytest.mark.parametrize(
    ("key", "target_keys", "expected"),
    [
        ("vllm@0.19.0", {}, "degrades"),
        ("vllm@0.26.0", {}, "degrades"),
        ("vllm@0.26.0", {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 2048}, "ok"),
        ("vllm@0.28.0", {}, "ok"),
        ("vllm@0.28.0", {"architectures": ["Qwen3MoeForCausalLM"], "num_experts": 8}, "unknown"),
        ("vllm", {"architectures": ["Qwen3MoeForCausalLM"], "num_experts": 8}, "ok"),
    ],
)
def test_older_vllm_cannot_draft_beyond_the_drafts_positions(draft, tmp_path, key, target_keys, expected):
    target = write_target(tmp_path / "target", **target_keys)
    assert verdict(draft.ids().set(max_position_embeddings=2048), target, key).verdict == expected
    command = launch_command(draft.folder, target, key).command
    assert ("--max-model-len 2048" in command) == (expected != "ok")
    assert draft.validate(command=command, engines=[key]).engines[key].verdict == "ok"


@pytest.mark.parametrize("keys", [{}, {"parallel_block": True}, {"wandb_scale": 2}])
def test_an_unknown_class_is_unsupported_whatever_its_keys(draft, cli, keys):
    status, out, err = cli("validate", draft.set(architectures=["MyEagle3"], **keys).save())
    assert (status, "the unknown class MyEagle3" in out + err) == (3, True)
    assert "LlamaForCausalLMEagle3" not in out + err


@pytest.mark.parametrize(
    "settings",
    [WINDOW, {"norm_output": True}, {"logit_scale": 0.5}, {"partial_rotary_factor": 0.5}, {"rope_scaling": YARN}],
)
def test_diff_fails_on_a_lost_setting(draft, tmp_path, settings):
    without = draft.save().rename(tmp_path / "without")
    (rule,) = found(compare_checkpoints(draft.set(**settings).save(), without), "error")
    assert rule in ("diff-setting-lost", "diff-rope-lost")


def test_fix_writes_the_key_that_an_older_release_reads(draft, target, tmp_path):
    draft.ids().set(eagle_config={"norm_before_fc": True}).put("input_norm.weight", 192)
    assert verdict(draft, target, "vllm@0.20.0").verdict == "degrades"
    fixed = fix_checkpoint(draft.folder, tmp_path / "fixed", target, ["vllm@0.20.0"])
    assert fixed.report.engines["vllm@0.20.0"].verdict == "ok"


def test_the_hint_for_a_short_context_names_the_older_vllm_release(draft, target):
    report = draft.ids().set(max_position_embeddings=2048).validate(target=target, engines=["vllm@0.26.0"])
    (error,) = (finding for finding in report.findings if finding.severity == "error")
    assert "launch --engine vllm@0.26.0" in error.hint
