"""The flags of validate: --select, --ignore, --output, and several sources."""

import json

import pytest

from eagle3_spec import UsageError
from testkit.drafts import Draft, Q, found


@pytest.mark.parametrize(
    ("options", "rules", "ok"),
    [
        ({}, ["non-finite", "tied-head"], False),
        ({"ignore": ["non-finite"]}, ["tied-head"], True),
        ({"ignore": "values,tied-head"}, [], True),
        ({"ignore": ["values"], "fail_on": "warning"}, ["tied-head"], False),
        ({"select": ["config"]}, ["tied-head"], True),
        ({"select": ["non-finite"], "ignore": ["values"]}, ["non-finite"], False),
    ],
)
def test_selection(flawed, options, rules, ok):
    report = flawed.validate(**options)
    assert (found(report), report.ok) == (rules, ok)
    assert not {"non-finite", "tied-head"} & set(report.passed)


def test_an_ignored_finding_is_recorded_with_its_reason(flawed):
    skips = {skip.rule: skip.reason for skip in flawed.validate(ignore={"non-finite": "known"}).skipped}
    assert skips["non-finite"] == "ignored (known), with 1 error"


@pytest.mark.parametrize(
    ("change", "flags", "blocked"),
    [
        (lambda d: d.drop(Q), ["--ignore=tensor-missing", "--depth=forward"], "forward-pass"),
        (lambda d: d.drop(Q), ["--select=config", "--depth=forward"], "forward-pass"),
        (lambda d: d.drop("d2t"), ["--ignore=map-missing"], "map-range"),
        (lambda d: d.remove("config.json"), ["--ignore=config-missing"], "tensor-shape"),
        (lambda d: d.remove("model.safetensors"), ["--ignore=files"], "non-finite"),
        (lambda d: d.rewrite("model.safetensors", lambda raw: raw[:-999]), ["--select=non-finite"], "non-finite"),
    ],
)
def test_an_ignored_error_never_lets_what_depends_on_it_pass(draft, cli, change, flags, blocked):
    status, out, _ = cli("validate", change(draft).save(), *flags, "--format=json")
    report = json.loads(out)
    assert (status, report["ok"]) == (3, False)
    assert blocked in {skip["rule"] for skip in report["skipped"]} - set(report["passed"])


@pytest.mark.parametrize("flags", [["--select=forward-pass"], ["--select=values", "--ignore=values"]])
def test_a_run_that_checks_nothing_does_not_pass(draft, cli, flags):
    assert cli("validate", draft.save(), *flags)[0] == 3


def test_an_option_that_asks_for_a_check_selects_it(draft):
    assert found(draft.validate(select=["config"], expect_parameters=5)) == ["parameter-count"]


def test_an_output_that_cannot_be_written(flawed, cli, tmp_path):
    assert cli("validate", flawed.save(), "--output", tmp_path / ("a" * 300))[0] == 2
    assert cli("validate", flawed.folder, "--output", "/dev/full")[0] == 1


def test_the_github_log_mentions_ignored_findings(flawed, cli, monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    out = cli("validate", flawed.save(), "--ignore=non-finite", "--format=github")[1]
    assert "non-finite: ignored, with 1 error" in out
    assert "Ignored the findings of non-finite." in out


def test_the_result_line_names_only_the_ignored_rules_that_found_something(flawed):
    last_line = str(flawed.validate(ignore=["non-finite", "rope"])).splitlines()[-1]
    assert "Ignored the findings of non-finite. " in last_line


def test_a_target_does_not_hide_that_no_selected_rule_could_run(draft, target, cli):
    call = ("validate", draft.save(), "--select=non-finite", "--target", target)
    assert cli(*call)[0] == 0
    status, _, err = cli(*call, "--depth=structure")
    assert (status, "None of the selected rules" in err) == (3, True)


def test_the_summary_of_several_drafts_says_that_only_some_rules_counted(draft, tmp_path, cli):
    out = cli("validate", draft.save(), Draft(tmp_path / "other").save(), "--select=rope")[1]
    assert out.count("in the selected rules") == 2


def test_an_unknown_slug_is_a_wrong_call_with_a_suggestion(draft, cli):
    status, _, err = cli("validate", draft.save(), "--ignore", "non-finit")
    assert status == 2
    assert "Did you mean non-finite?" in err
    with pytest.raises(UsageError, match="no rule"):
        draft.validate(select=["nothing"])


def test_several_sources_each_get_a_report(flawed, cli, tmp_path):
    good, bad = Draft(tmp_path / "good").save(), flawed.save()
    assert cli("validate", good, bad)[0] == 1
    status, out, _ = cli("validate", good, tmp_path / "absent", bad, "--format=json")
    assert (status, [json.loads(line)["ok"] for line in out.splitlines()]) == (2, [True, False, False])


def test_output_writes_the_file_and_still_shows_the_text(flawed, cli, tmp_path):
    status, out, _ = cli("validate", flawed.save(), "--format=json", "--output", tmp_path / "new" / "report.json")
    assert status == 1
    assert "error[non-finite]" in out
    assert "\x1b" not in out
    assert json.loads((tmp_path / "new" / "report.json").read_text())["ok"] is False


def test_output_is_never_written_into_the_checkpoint(draft, cli):
    config = draft.save() / "config.json"
    before = config.read_bytes()
    assert [cli("validate", source, "--output", config)[0] for source in (draft.folder, config)] == [2, 2]
    assert config.read_bytes() == before


def test_rules_explain_and_schema(cli):
    assert "map-absolute" in cli("rules")[1]
    assert "i + d2t[i]" in cli("explain", "map-absolute")[1]
    assert json.loads(cli("explain", "non-finite", "--format=json")[1])["depth"] == "values"
    assert json.loads(cli("schema", "config/v1")[1])["$id"] == "urn:eagle3-spec:config:v1"
    assert cli("--version")[1].startswith("eagle3-spec ")
    assert (cli("explain", "nothing")[0], cli("schema", "config/v9")[0]) == (2, 2)


def test_a_missing_source_is_among_the_actions_outputs(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("EAGLE3_SPEC_STEP_OUTPUTS", str(tmp_path / "outputs"))
    assert cli("validate", "./drafts/*")[0] == 2
    assert 'failed=["./drafts/*"]' in (tmp_path / "outputs").read_text()
