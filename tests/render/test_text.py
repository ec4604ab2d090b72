"""What a person sees of a report."""

import re

import pytest

from testkit.drafts import Q, found, validate
from testkit.engine_cases import write_target

KIMI_LIKE = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "kv_lora_rank": 64}
KIMI_LIKE |= {"quantization_config": {"quant_method": "fp8"}, "rope_theta": 50000.0}


@pytest.mark.parametrize(
    ("depth", "has_target", "words"),
    [
        ("values", False, "--target"),
        ("config", True, "--depth values"),
        ("values", True, "--depth forward"),
        ("forward", True, "probe"),
    ],
)
def test_the_next_check(draft, target, depth, has_target, words):
    text = str(draft.validate(depth=depth, target=target if has_target else None))
    assert [words in line for line in text.splitlines() if line.startswith("  next")] == [True]
    assert "--profile" not in text


@pytest.mark.parametrize("form", ["text", "markdown", "github"])
@pytest.mark.parametrize("flags", [[], ["--engine", "vllm"], ["--ignore", "engines"]])
def test_passed_is_explained_where_an_engine_fails(cli, draft, target, form, flags):
    status, out, _ = cli(
        "validate", draft.speculators(norm_before_residual=False).save(), "--target", target, "--format", form, *flags
    )
    (line,) = (line for line in out.splitlines() if "PASSED" in line)
    assert (status, "SGLang cannot serve this draft" in line, "for vLLM: checked" in line) == (0, True, True)


def test_an_ordinary_kimi_pair_gets_one_note(draft, tmp_path):
    report = draft.validate(target=write_target(tmp_path / "target", **KIMI_LIKE))
    assert found(report) == ["target-quantised"]
    assert "MLA" in report.findings[0].message
    assert found(validate(draft.folder, target=tmp_path / "target", select=["target-attention"], depth="config"))


def test_a_draft_for_a_vision_target_may_have_mrope(draft, tmp_path):
    draft.set(rope_parameters={"mrope_section": [2, 3, 3]})
    assert found(draft.validate(target=write_target(tmp_path / "target", vision_config={"depth": 2}))) == []


@pytest.mark.parametrize("command", ["validate", "inspect", "diff"])
def test_markdown_holds_no_local_path(cli, draft, target, command):
    rest = [draft.save() / "config.json"] if command == "diff" else ["--target", target]
    out = cli(command, draft.set(_name_or_path="/home/me/dear someone/run").save(), *rest, "--format", "markdown")[1]
    assert "draft" in out
    assert [part for part in (draft.folder.parent.name, target.parent.name, "someone") if part in out] == []


def test_quiet_prints_only_what_is_wrong(cli, draft):
    assert cli("validate", draft.ids().save(), "--quiet") == (0, "", "")
    status, out, _ = cli("validate", draft.poke(Q, (0, 0), float("nan")).set(bos_token_id=None).save(), "--quiet")
    assert (status, "error[non-finite]" in out, "parameters" in out, "note[" in out) == (1, True, False, False)
    status, out, _ = cli("validate", draft.folder / "config.json", "--quiet", "--depth", "values")
    assert (status, "needs weights" in out) == (3, True)


def test_a_clean_pass_is_a_few_lines_that_name_the_gaps_and_one_next_check(draft):
    lines = str(draft.validate()).splitlines()
    assert [line[:15].strip() for line in lines[1:-1]] == ["parameters", "not checked", "", "", "next"]
    assert "whether SGLang and vLLM will serve the draft" in lines[3]
    assert lines[-1].startswith("PASSED: checked the config, the tensors and every weight. No target was given")


def test_the_report_leads_with_what_to_do(draft, target):
    lines = [line for line in str(draft.ids().drop(Q).validate(target=target)).splitlines() if line]
    assert lines[1].startswith("error[tensor-missing]")
    assert lines[3].startswith("  help: ")
    assert lines[-1] == "FAILED: 1 error."


@pytest.mark.parametrize("output_format", ["text", "markdown", "github"])
@pytest.mark.parametrize("detail", ["55,552 weights", "passed at depth values", "no profile was given", "schema v1"])
def test_statistics_and_skipped_rules_need_verbose(cli, draft, output_format, detail, monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    call = ("validate", draft.save(), "--format", output_format)
    assert detail not in cli(*call)[1]
    assert detail in cli(*call, "--verbose")[1]


def test_a_pass_of_selected_rules_does_not_claim_the_whole_depth(draft):
    assert "PASSED: counted only the selected rules" in str(draft.validate(select=["rope"]))


def test_a_count_that_nobody_asked_for_is_not_called_blocked(cli, draft):
    call = ("validate", draft.set(head_dim=8).save(), "--verbose")
    assert "parameter-count: no expected" in cli(*call)[1]
    assert re.search(r"parameter-count.*: .*weights-imply", cli(*call, "--expect-parameters=5")[1])
