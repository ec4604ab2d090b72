"""Every command is a function, whose result is what the command prints."""

import json
import sys

import pytest
import torch
from jsonschema import Draft202012Validator

from eagle3_spec import (
    InvalidCheckpointError,
    UsageError,
    fix_checkpoint,
    inspect_checkpoint,
    launch_command,
    validate_checkpoint,
)
from testkit import ROOT
from testkit.drafts import IDS, Draft, Q, found, validate
from testkit.engine_cases import YARN
from testkit.kimi import KIMI

CALLS = {
    "validate": ("report", lambda draft, target: validate_checkpoint(draft, target=target), []),
    "inspect": ("inspect", lambda draft, target: inspect_checkpoint(draft, target, 2), ["--tp=2"]),
    "launch": (
        "launch",
        lambda draft, target: launch_command(draft, target, "sglang", 2, 5),
        ["--engine=sglang", "--tp=2", "--draft-tokens=5"],
    ),
    "fix": ("fix", lambda draft, target: fix_checkpoint(draft, "out", target, dry_run=True), ["out", "--dry-run"]),
}


@pytest.mark.parametrize("command", CALLS)
def test_the_result_is_what_the_command_prints(draft, target, cli, capsys, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    name, function, flags = CALLS[command]
    result = function(draft.ids([0, 3, 7]).save(), target)
    assert capsys.readouterr() == ("", "")
    arguments = (command, draft.folder, *flags, "--target", target)
    assert cli(*arguments)[1] == f"{result}\n"
    printed = json.loads(cli(*arguments, "--format=json")[1])
    assert printed[f"{name}_version"] == 1
    assert type(result).model_validate(printed) == result
    Draft202012Validator(json.loads(cli("schema", f"{name}/v1")[1])).validate(printed)
    assert f"\n## {command}\n" in (ROOT / "docs/reference/results.md").read_text("utf-8")


def test_draft_tokens_reach_each_command(draft, target):
    sglang, vllm, tensorrt = (
        launch_command(draft.save(), target, engine, draft_tokens=5).command for engine in ("sglang", "vllm", "trtllm")
    )
    assert "--speculative-num-steps 5 --speculative-eagle-topk 1 --speculative-num-draft-tokens 6" in sglang
    assert '"num_speculative_tokens": 5' in vllm
    assert '"max_draft_len": 5' in tensorrt


def test_a_draft_that_cannot_be_launched_is_a_result(draft, target, cli):
    launch = launch_command(draft.set(norm_before_residual=True).save(), target, "sglang")
    assert (launch.command, launch.obstacles) == (None, ["SGLang ignores norm_before_residual"])
    assert cli("launch", draft.folder, "--target", target, "--engine=sglang")[2] == f"eagle3-spec: {launch}\n"


def test_a_refusal_of_fix_carries_the_report_on_the_source(draft, tmp_path):
    with pytest.raises(InvalidCheckpointError, match=f"{Q} is missing") as raised:
        fix_checkpoint(draft.drop(Q).save(), tmp_path / "out")
    assert raised.value.report.failures[0].rule == "tensor-missing"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda draft, target: inspect_checkpoint(draft, tp=0), "tp must be"),
        (lambda draft, target: inspect_checkpoint(3), "A source must be"),
        (lambda draft, target: launch_command(draft, None, "vllm"), "The target"),
        (lambda draft, target: launch_command(draft, target, "vlm"), "Did you mean vllm"),
        (lambda draft, target: launch_command(draft, target, "vllm", draft_tokens=0), "draft_tokens must be"),
        (lambda draft, target: launch_command(draft, target, "vllm", draft_tokens="3"), "draft_tokens must be"),
        (lambda draft, target: fix_checkpoint(draft, "hf://org/new", dry_run=True), "new local folder"),
        (lambda draft, target: fix_checkpoint(draft, None), "out must be"),
        (lambda draft, target: fix_checkpoint(draft, f"{draft}-out", taps="2,6,9"), "taps must be"),
        (lambda draft, target: fix_checkpoint(draft, f"{draft}-out", taps=[6, 2, 9]), "ascending"),
    ],
)
def test_a_wrong_argument_is_named(draft, target, call, words):
    with pytest.raises(UsageError, match=words):
        call(draft.save(), target)


def test_inspect_has_typed_keys_beside_the_display_strings(draft):
    sheet = inspect_checkpoint(draft.embedding().set(rope_scaling=YARN, fc_norm=True).fc_norms().save())
    assert (sheet.embedding, sheet.embedding_origin, sheet.head_origin) == ("its own", "own", "own")
    assert (sheet.architecture["rope_type"], sheet.rope.type, sheet.rope.factor) == ("yarn × 16", "yarn", 16)
    assert (sheet.architecture["options"], sheet.options) == ("fc_norm", ["fc_norm"])
    assert sheet.aux_ids_by_pointer == {f"/eagle_config/{IDS}": [1, 5, 8]}
    assert sheet.parameters_by_role["query"] == 64 * 128
    assert sheet.weights_bytes == sum(tensor.nbytes for tensor in draft.tensors.values())


def test_a_lone_config_implies_the_size_of_its_weights(tmp_path):
    (tmp_path / "kimi.json").write_text(json.dumps(KIMI))
    assert inspect_checkpoint(tmp_path / "kimi.json").weights_bytes == 2 * 1_190_948_864 + 8 * 32_000 + 163_840


def test_each_skip_has_its_kind(draft, target):
    def kinds(**options):
        return {skip.rule: skip.kind for skip in draft.validate(**options).skipped}

    draft.embedding().set(head_dim=8)
    expected = {"forward-pass": "depth", "target-vocab": "target", "tensor-parallel": "option", "head-size": "blocked"}
    assert kinds().items() >= (expected | {"engine-verdict": "explained"}).items()
    assert kinds(target=target / "config.json")["target-embedding"] == "unavailable"
    assert (
        kinds(select=["shapes"], ignore=["tied-head"]).items()
        >= {"tied-head": "ignored", "all-zero": "unselected"}.items()
    )
    draft.set(head_dim=16)
    assert kinds(device="cuda:99")["forward-pass"] == "failed"


def test_the_work_grows_in_step_with_the_number_of_tensors(tmp_path):
    def calls(number):
        draft, counted = Draft(tmp_path / str(number)), []
        draft.tensors |= {f"counter.{index}": torch.tensor(2) for index in range(number)}
        draft.save()
        sys.setprofile(lambda *_: counted.append(None))
        try:
            assert found(validate(draft.folder)) == ["tensor-unexpected"]
        finally:
            sys.setprofile(None)
        return len(counted)

    _, one, two, four = map(calls, (1, 200, 400, 800))  # the first call also imports
    assert (four - two) / (two - one) == pytest.approx(2, rel=0.05)
