"""The package as others install it. These tests build environments, so only `make test-install` runs them."""

import json
import os
import re
import subprocess
import sys
import zipfile

import pytest
import yaml

from testkit import ROOT
from testkit.drafts import Draft

pytestmark = pytest.mark.install

CALLER = """
from eagle3_spec import CannotCheckError, Report, validate_checkpoint

def total(path: str) -> int:
    try:
        report: Report = validate_checkpoint(path, depth="values", ignore=["local-path"], fail_on="warning")
    except CannotCheckError as error:
        return len(error.report.skipped) if error.report else 0
    report.raise_for_errors()
    return report.parameters.total if report.parameters else len(report.findings)
"""


def run(*command, **options):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, **options)


def succeed(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout(draft, tmp_path, origin):
    requirement = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
        assert {"eagle3_spec/py.typed", "eagle3_spec/schemas/config/v1.json"} <= set(
            zipfile.ZipFile(requirement).namelist()
        )
    succeed(sys.executable, "-m", "venv", tmp_path / "env")
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/eagle3-spec"
    succeed(python, "-m", "pip", "install", requirement)
    assert run(python, "-c", "import torch").returncode == 1
    assert "PASSED: checked the config, the tensors and every weight" in succeed(
        command, "validate", draft.save(), cwd=tmp_path
    )
    assert run(command, "validate", draft.folder, "--depth=forward", cwd=tmp_path).returncode == 3
    for path in ROOT.glob("schemas/*/*.json"):
        printed = succeed(python, "-m", "eagle3_spec", "schema", f"{path.parent.name}/{path.stem}", cwd=tmp_path)
        assert json.loads(printed) == json.loads(path.read_text("utf-8"))
    (tmp_path / "caller.py").write_text(CALLER)
    succeed(sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "caller.py", cwd=tmp_path)


def test_pre_commit_hook(tmp_path):
    Draft(tmp_path / "repo/good").save()
    Draft(tmp_path / "repo/bad").set(num_key_value_heads=3).save()
    succeed("git", "init", tmp_path / "repo")
    command = (sys.executable, "-m", "pre_commit", "try-repo", ROOT, "eagle3-spec", "--files")
    options = {"cwd": tmp_path / "repo", "env": os.environ | {"PRE_COMMIT_HOME": str(tmp_path / "home")}}
    assert "Passed" in succeed(*command, "good/config.json", **options)
    failed = run(*command, "bad/config.json", **options)
    assert failed.returncode == 1
    assert "head-counts" in failed.stdout


def test_action_steps_as_a_script(tmp_path):
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    install, validate = action["runs"]["steps"]
    Draft(tmp_path / "good one").save()
    Draft(tmp_path / "$(bad)").set(head_dim=8).save()
    runner = {
        "RUNNER_TEMP": tmp_path,
        "GITHUB_WORKSPACE": tmp_path,
        "GITHUB_ACTION_PATH": ROOT,
        "GITHUB_STEP_SUMMARY": tmp_path / "summary.md",
        "GITHUB_OUTPUT": tmp_path / "outputs",
    }

    def step(definition, **given):
        inputs = {name: entry.get("default", "") for name, entry in action["inputs"].items()} | given
        filled = {
            key: re.sub(r"\$\{\{ inputs\.(\S+) \}\}", lambda m: inputs[m[1]], text)
            for key, text in definition["env"].items()
        }
        environment = os.environ | {key: str(value) for key, value in runner.items()} | filled
        return run("bash", "-eo", "pipefail", "-c", definition["run"], cwd=tmp_path, env=environment)

    assert step(install, python=sys.executable).returncode == 0
    assert step(validate, source="good one", ignore="local-path\ntoken-ids\n").returncode == 0
    failed = step(validate, source="good one\n$(bad)\n")
    assert (failed.returncode, failed.stdout.split("::")[1]) == (
        1,
        "error file=$(bad)/config.json,line=11,title=weights-imply",
    )
    assert "FAILED" in (tmp_path / "summary.md").read_text()
    (tmp_path / "outputs").unlink()
    assert step(validate, source="good o*\n*bad*", format="json").returncode == 1
    outputs = dict(line.split("=", 1) for line in (tmp_path / "outputs").read_text().splitlines())
    assert outputs.keys() == action["outputs"].keys()
    assert outputs.items() >= {"ok": "false", "status": "1", "errors": "1", "failed": '["$(bad)"]'}.items()
    assert step(validate, source="good one\nnothing/*").returncode == 2
