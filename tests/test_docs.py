"""The examples in the README and the docs run, and print what is shown."""

import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from drafts import Draft, validate
from kimi import KIMI, write_hollow_kimi

from eagle3_spec.cli.settings import find_settings

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"(?ms)^```({language})\n(.*?)^```", (ROOT / page).read_text("utf-8"))


def shell(command):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(command, shell=True, capture_output=True, text=True, env=environment)
    return result.stdout + result.stderr


def prepare(page, folder):
    shutil.copytree(ROOT / "examples", folder / "examples")
    if page == "README.md":
        Draft(folder / "my-draft").save()
        write_hollow_kimi(folder / "kimi-draft", {key: value for key, value in KIMI.items() if key != "head_dim"})


@pytest.mark.parametrize("page", ["README.md", "docs/index.md", "docs/engines.md", "docs/llama-cpp.md"])
def test_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch):
    prepare(page, tmp_path)
    monkeypatch.chdir(tmp_path)
    examples = blocks(page, "console|python")
    assert examples
    for language, text in examples:
        if language == "python":
            exec(text, {})
            continue
        for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", text):
            assert shell(command).split() == shown.split(), command  # the docs wrap lines as a terminal does


def test_the_settings_and_the_profile_in_the_docs_are_valid(draft, tmp_path):
    (tmp_path / "pyproject.toml").write_text(blocks("docs/gate.md", "toml")[0][1])
    assert find_settings(tmp_path, []).fail_on == "warning"
    (tmp_path / "profile.json").write_text(blocks("docs/gate.md", "json")[0][1])
    assert validate(draft.save(), profile=tmp_path / "profile.json").failures[0].pointer == "/fc_norm"


def test_the_worked_example_adds_up():
    rows = re.findall(r"(?m)^\| .* \| ([\d,×+() ]+) \| ([\d,]+) \|$", (ROOT / "docs/kimi-k2.md").read_text("utf-8"))
    values = [int(value.replace(",", "")) for _, value in rows]
    for (formula, _), value in zip(rows, values, strict=True):
        terms = (re.findall(r"\d+", term.replace(",", "")) for term in formula.split("+"))
        assert sum(math.prod(map(int, factors)) for factors in terms) == value
    assert sum(values) == 1_191_144_704
