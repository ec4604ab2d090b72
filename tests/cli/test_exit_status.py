"""The verdicts, the last line and the exit status agree, and --ignore reaches all three."""

import json

import pytest
import torch
from junitparser import JUnitXml
from safetensors.torch import load_file, save_file

from eagle3_spec import CannotCheckError, validate_checkpoint
from testkit.drafts import IDS, Draft, Q, found, only
from testkit.engine_cases import write_target
from testkit.tiny_target import changed, probe


def last_line(out):
    return out.splitlines()[-1]


def test_a_draft_that_no_engine_serves_fails_in_every_output(draft, target, cli, tmp_path, monkeypatch):
    """SGLang does not read this layout, and vLLM turns norm_before_residual on if the key is absent."""
    report = draft.speculators().validate(target=target)
    assert (report.ok, report.passed_for) == (False, [])
    assert [(item.rule, item.engine) for item in report.failures] == [
        ("engine-verdict", "sglang"),
        ("engine-verdict", "vllm"),
    ]
    monkeypatch.setenv("EAGLE3_SPEC_STEP_OUTPUTS", str(tmp_path / "outputs"))
    status, out, _ = cli("validate", draft.folder, "--target", target, "--format=junit")
    assert (status, JUnitXml.fromstring(out.encode()).failures) == (1, 1)
    assert {"engines=", f"failed={json.dumps([str(draft.folder)])}"} <= {
        *(tmp_path / "outputs").read_text().splitlines()
    }


def test_an_engine_that_no_other_finding_clears_still_counts(draft, target):
    """Each engine's fault also has a warning of its own, and neither has a launch flag."""
    report = draft.set(hidden_act="gelu").validate(target=target)
    assert (report.ok, found(report)) == (False, ["engine-verdict", "engine-verdict"])


@pytest.mark.parametrize(
    ("change", "flags", "start"),
    [
        (lambda d: d, [], "PASSED for SGLang and vLLM: checked"),
        (lambda d: d.ids([1, 5, 8], [2, 6, 9]), ["--engine=vllm@0.26.0"], "PASSED for vLLM 0.26.0: checked"),
        (lambda d: d.speculators(norm_before_residual=False), [], "PASSED for vLLM: checked"),
        (lambda d: d.ids([0, 3, 7]), [], "PASSED for SGLang: checked"),
        (lambda d: d.ids([0, 3, 7]).set(max_position_embeddings=512), [], "PASSED for SGLang: checked"),
    ],
)
def test_the_last_line_names_the_engines_that_a_pass_holds_for(draft, target, cli, change, flags, start):
    status, out, _ = cli("validate", change(draft).save(), "--target", target, *flags)
    assert (status, last_line(out)[: len(start)]) == (0, start)
    assert start in cli("validate", draft.folder, "--target", target, "--format=junit", *flags)[1]


def test_without_a_target_the_last_line_says_so(draft, cli):
    status, out, _ = cli("validate", draft.save())
    assert (status, "No target was given" in last_line(out), draft.validate().passed_for) == (0, True, [])


def test_the_last_line_of_a_run_names_the_engines_that_serve_every_checkpoint(tmp_path, target, cli):
    Draft(tmp_path / "epoch_1").save()
    Draft(tmp_path / "epoch_2").ids([0, 3, 7]).save()
    assert last_line(cli("validate", tmp_path, "--target", target)[1]) == "2 of 2 passed for SGLang"


def test_a_target_that_no_engine_is_known_to_serve_gives_no_pass(draft, tmp_path):
    target = write_target(tmp_path / "target", architectures=["BrandNewForCausalLM"])
    with pytest.raises(CannotCheckError, match=r"Cannot tell whether any engine can.*The same is true of vLLM"):
        validate_checkpoint(draft.save(), target=target)
    report = validate_checkpoint(draft.folder, target=target, ignore=["engine-verdict"])
    assert (report.ok, "verdicts did not count" in last_line(str(report))) == (True, True)


@pytest.mark.parametrize("name", ["DeepseekV3ForCausalLMNextN", "MedusaModel"])
def test_another_kind_of_draft_gets_no_verdict(draft, target, name):
    report = draft.set(architectures=[name]).validate(target=target)
    assert (found(report), {item.verdict for item in report.engines.values()}) == (["not-eagle3"], {"unknown"})


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.then(lambda folder: torch.save({"fc.lora_A": torch.ones(4, 192)}, folder / "adapter_model.bin")),
        lambda d: d.put("fc.lora_A.weight", 4, 192).put("fc.lora_B.weight", 64, 4),
        lambda d: d.put("gate.weight", 64, 64),
        lambda d: d.put("logit_gain", 1),
        lambda d: d.extra_file("adapter_model.safetensors", {"base_model.model.fc.lora_A.weight": torch.ones(4, 192)}),
    ],
)
def test_an_unknown_module_outside_the_layer_is_not_passed(draft, target, change):
    report = change(draft).validate(target=target)
    assert (report.ok, {item.verdict for item in report.engines.values()}) == (False, {"unknown"})


def test_a_wrong_split_and_a_tied_head_each_give_one_finding(draft, target):
    assert found(draft.validate(target=target, tp=3, engines=["sglang", "vllm"])) == ["tensor-parallel"]
    finding = only(draft.set(tie_word_embeddings=True).validate(target=target, engines=["sglang"]))
    assert finding.severity == "error"
    assert finding.hint.partition("Alternatively, ")[2].startswith("set tie_word_embeddings to false")


def test_ignore_clears_the_verdicts_and_works_in_every_command(draft, target, cli, tmp_path):
    folder = draft.poke(Q, slice(4, 8), 0).save()
    calls = [
        ("validate", folder, "--target", target, "--depth=forward", "--device=cpu", "--engine=vllm"),
        ("launch", folder, "--target", target, "--engine=sglang"),
        ("fix", folder, tmp_path / "out", "--target", target),
        ("profile", folder),
    ]
    assert [cli(*call)[0] for call in calls] == [1, 1, 1, 1]
    assert [cli(*call, "--ignore=zero-stretch")[0] for call in calls] == [0, 0, 0, 0]
    assert [cli(*call, "--ignore=no-such-rule")[0] for call in calls[:2]] == [2, 2]
    assert {item.verdict for item in draft.validate(target=target, ignore=["values"]).engines.values()} == {"ok"}


def test_ignore_works_in_the_probe(tiny, tmp_path, cli):
    folder, tensors = changed(tiny, tmp_path), load_file(tiny.draft / "model.safetensors")
    save_file(tensors | {Q: tensors[Q].index_fill(0, torch.tensor(5), 0)}, folder / "model.safetensors")
    call = ("probe", folder, "--target", tiny.target, "--prompts", tiny.prompts, "--device=cpu", "--engine=sglang")
    assert (cli(*call)[0], cli(*call, "--ignore=zero-stretch")[0]) == (1, 0)


def test_ignore_does_not_make_a_draft_load(draft, target, tiny):
    report = draft.drop(Q).validate(target=target, ignore=["tensor-missing"])
    assert (report.ok, {item.verdict for item in report.engines.values()}) == (False, {"degrades"})
    with pytest.raises(CannotCheckError, match="ignored error of tensor-missing"):
        probe(tiny, draft.set(eagle_config={IDS: [0, 2, 4]}).save(), ignore=["tensor-missing"])
