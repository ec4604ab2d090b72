"""The table [tool.eagle3-spec] in pyproject.toml."""

import json

import pytest

from testkit.engine_cases import write_target


@pytest.fixture
def settings(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path / "sub")
    return lambda text: (tmp_path / "pyproject.toml").write_text(f"[tool.eagle3-spec]\n{text}\n")


def test_a_project_file_without_our_table_is_passed_over(draft, cli, settings, tmp_path):
    settings('fail-on = "warning"')
    (tmp_path / "sub" / "pyproject.toml").write_text('[project.scripts]\neagle3-spec = "x"')
    assert cli("validate", draft.set(tie_word_embeddings=True).save())[0] == 1
    (tmp_path / "sub" / "pyproject.toml").write_text("[tools.Eagle3_spec]")
    assert cli("validate", draft.folder)[0] == 2


def test_the_settings_file_in_use_is_named_unless_the_output_is_quiet(draft, cli, settings):
    settings('fail-on = "warning"')
    assert "Using the settings in ../pyproject.toml." in cli("validate", draft.save())[2]
    assert cli("validate", draft.folder, "--quiet") == (0, "", "")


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
    assert "PASSED: checked the config." in cli("validate", draft.save() / "config.json")[1]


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


@pytest.mark.parametrize(("encoding", "status"), [("utf-8-sig", 1), ("utf-16", 2), ("utf-16-le", 2), ("latin-1", 2)])
def test_the_settings_must_be_utf_8(flawed, tmp_path, cli, encoding, status):
    text = '# René\r\n[tool.eagle3-spec]\r\nignore = ["non-finite"]\r\nfail-on = "warning"\r\n'
    (tmp_path / "gate.toml").write_bytes(text.encode(encoding))
    result, _, err = cli("validate", flawed.save(), "--settings", tmp_path / "gate.toml")
    assert (result, "as UTF-8" in err) == (status, status == 2)
