"""Selection, settings and --output."""

import json

import pytest
import torch

from eagle3_spec import UsageError
from testkit.drafts import Draft, Q, found
from testkit.engine_cases import write_target


@pytest.fixture
def flawed(draft):
    """One error, non-finite, and one warning, tied-head."""
    return draft.set(tie_word_embeddings=True).poke(Q, (0, 0), torch.nan)


@pytest.fixture
def settings(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path / "sub")
    return lambda text: (tmp_path / "pyproject.toml").write_text(f"[tool.eagle3-spec]\n{text}\n")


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
    assert skips["non-finite"] == "ignored (known), with 1 finding"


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


def test_a_project_file_without_our_table_is_passed_over(draft, cli, settings, tmp_path):
    settings('fail-on = "warning"')
    (tmp_path / "sub" / "pyproject.toml").write_text('[project.scripts]\neagle3-spec = "x"')
    assert cli("validate", draft.set(tie_word_embeddings=True).save())[0] == 1
    (tmp_path / "sub" / "pyproject.toml").write_text("[tools.Eagle3_spec]")
    assert cli("validate", draft.folder)[0] == 2


def test_an_output_that_cannot_be_written(flawed, cli, tmp_path):
    assert cli("validate", flawed.save(), "--output", tmp_path / ("a" * 300))[0] == 2
    assert cli("validate", flawed.folder, "--output", "/dev/full")[0] == 1


def test_the_github_log_tells_of_ignored_findings(flawed, cli, monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    assert (
        "non-finite: ignored, with 1 finding"
        in cli("validate", flawed.save(), "--ignore=non-finite", "--format=github")[1]
    )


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


def test_settings_come_from_the_nearest_pyproject_and_flags_win(flawed, cli, settings):
    settings('fail-on = "warning"\nignore = { non-finite = "a known fault" }')
    status, out, _ = cli("validate", flawed.save())
    assert status == 1
    assert "a known fault" in out
    assert cli("validate", flawed.folder, "--fail-on=error")[0] == 0
    assert cli("validate", flawed.folder, "--ignore=tied-head")[0] == 0
    assert cli("validate", flawed.folder, "--select=non-finite")[0] == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('fail_on = "error"', "Did you mean fail-on?"),
        ('fail-on = "note"', "must be"),
        ("ignore = [3]", "names of rules"),
        ('select = ["x"]', "no rule"),
        ("ignore = [", "Cannot read"),
    ],
)
def test_bad_settings_are_a_wrong_call(draft, cli, settings, text, words):
    settings(text)
    status, _, err = cli("validate", draft.save())
    assert status == 2
    assert words in err
    assert "pyproject.toml" in err


@pytest.mark.parametrize("source", [".", "model.safetensors", "config.json"])
def test_settings_in_the_checkpoint_are_read_only_if_they_are_named(draft, cli, monkeypatch, source):
    (draft.ids([1, 1, 8]).save() / "pyproject.toml").write_text('[tool.eagle3-spec]\nignore = ["aux-ids"]')
    monkeypatch.chdir(draft.folder)
    status, out, err = cli("validate", source)
    assert (status, out, "add `--settings pyproject.toml`" in err) == (2, "", True)
    assert "aux-ids: ignored" in cli("validate", source, "--settings", "pyproject.toml")[1]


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


def test_the_settings_name_the_target_the_engines_the_profile_the_depth_and_the_split(
    cli, draft, tmp_path, monkeypatch
):
    write_target(tmp_path / "models" / "target")
    (tmp_path / "pins.json").write_text('{"x-parameters": {"total": 1}}')
    table = 'target = "models/target"\nengine = ["vllm@0.26.0"]\nprofile = "pins.json"\ndepth = "structure"\ntp = 3'
    (tmp_path / "pyproject.toml").write_text(f"[tool.eagle3-spec]\n{table}")
    monkeypatch.chdir(tmp_path / "models")
    report = json.loads(cli("validate", draft.save(), "--format", "json")[1])
    assert (report["target"], report["depth"], list(report["engines"])[-1]) == ("target", "structure", "vllm@0.26.0")
    assert {"parameter-count", "tensor-parallel"} <= {finding["rule"] for finding in report["findings"]}
    report = json.loads(cli("validate", draft.folder, "--format", "json", "--tp", "2", "--engine", "sglang")[1])
    assert (list(report["engines"]), "tensor-parallel" in report["passed"]) == (["sglang", "vllm"], True)


@pytest.mark.parametrize("line", ['depth = "deep"', "tp = 0", 'tp = "8"', "engine = 3", "target = 3", 'profile = ""'])
def test_a_wrong_default_names_its_file(cli, draft, tmp_path, monkeypatch, line):
    (tmp_path / "pyproject.toml").write_text(f"[tool.eagle3-spec]\n{line}")
    monkeypatch.chdir(tmp_path)
    status, _, err = cli("validate", draft.save())
    assert (status, "pyproject.toml" in err, line.split()[0] in err) == (2, True, True)


def test_the_depth_in_the_settings_leaves_a_lone_config_at_its_own(cli, draft, tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[tool.eagle3-spec]\ndepth = "values"')
    monkeypatch.chdir(tmp_path)
    assert "PASSED at depth config" in cli("validate", draft.save() / "config.json")[1]


def test_a_missing_source_is_among_the_actions_outputs(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("EAGLE3_SPEC_STEP_OUTPUTS", str(tmp_path / "outputs"))
    assert cli("validate", "./drafts/*")[0] == 2
    assert 'failed=["./drafts/*"]' in (tmp_path / "outputs").read_text()


def test_a_project_file_without_our_settings_may_lie_beside_the_draft(draft, cli, monkeypatch):
    (draft.save() / "pyproject.toml").write_text('[project]\nname = "my-draft"')
    monkeypatch.chdir(draft.folder)
    assert cli("validate", ".")[::2] == (0, "")


def test_named_settings_gate_the_run_and_their_paths_are_relative_to_the_file(draft, tmp_path, cli):
    write_target(tmp_path / "settings" / "target")
    (tmp_path / "settings" / "gate.toml").write_text('[tool.eagle3-spec]\ntarget = "target"\nengine = ["vllm"]')
    assert cli("validate", draft.ids([0, 3, 7]).save(), "--settings", tmp_path / "settings" / "gate.toml")[0] == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "No such file"),
        ("[project]", "has no settings"),
        (f"a = {'[' * 5000}{']' * 5000}", "nested too deeply"),
        (f"[{'a.' * 5000}b]", "nested too deeply"),
    ],
    ids=["absent", "no table", "deep list", "deep table"],
)
def test_named_settings_that_cannot_be_used_are_never_skipped(draft, tmp_path, cli, text, words):
    if text:
        (tmp_path / "gate.toml").write_text(text)
    status, _, err = cli("validate", draft.save(), "--settings", tmp_path / "gate.toml")
    assert (status, words in err) == (2, True)
