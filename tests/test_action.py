"""What the GitHub Action installs. tests/test_install.py runs its steps with the real pip."""

import os
import subprocess
import sys

import pytest
import yaml

from testkit import ROOT


@pytest.mark.parametrize(
    ("inputs", "file", "installs_torch"),
    [
        ({}, None, False),
        ({"DEPTH": "forward"}, None, True),
        ({}, "pyproject.toml", True),
        ({"DEPTH": "values"}, "pyproject.toml", False),
        ({"SETTINGS": "gate.toml"}, "gate.toml", True),
    ],
)
def test_torch_is_installed_only_for_depth_forward(tmp_path, inputs, file, installs_torch):
    if file:
        (tmp_path / file).write_text('[tool.eagle3-spec]\ndepth = "forward"\n')
    programs = tmp_path / "eagle3-spec" / "bin"
    programs.mkdir(parents=True)
    for name, body in {"pip": 'echo "$@"', "python": f'exec "{sys.executable}" "$@"'}.items():
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)
    runner = {"RUNNER_TEMP": str(tmp_path), "GITHUB_ACTION_PATH": "action"}
    environment = os.environ | runner | {"PYTHON": "true", "DEPTH": "", "SETTINGS": ""} | inputs
    script = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"][0]["run"]
    pip_calls = subprocess.check_output(["bash", "-e", "-c", script], cwd=tmp_path, env=environment, text=True)
    assert ("action[torch]" in pip_calls) == installs_torch
