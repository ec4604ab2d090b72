"""The examples in the README and the docs run, and print what is shown."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from eagle3_spec.cli.settings import read_settings
from testkit import ROOT
from testkit.drafts import Draft, validate
from testkit.engine_cases import write_target
from testkit.kimi import KIMI, KIMI_K25, KIMI_TARGET, write_hollow_kimi


def blocks(page, language):
    return re.findall(rf"(?ms)^```({language})\n(.*?)^```", (ROOT / page).read_text("utf-8"))


def shell(command):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(command, shell=True, capture_output=True, text=True, env=environment)
    return result.stdout + result.stderr


def prepare(page, folder):
    if page in ("docs/engines.md", "docs/llama-cpp.md"):  # the other pages need only the wheel
        shutil.copytree(ROOT / "examples", folder / "examples")
    if page in ("README.md", "docs/training.md"):
        for name, config in (("Kimi-K2-Instruct", KIMI_TARGET), ("Kimi-K2.5", KIMI_K25)):
            (target := folder / "moonshotai" / name).mkdir(parents=True)
            (target / "config.json").write_text(json.dumps(config))
        write_target(folder / "my-target")
    if page == "docs/training.md":
        Draft(folder / "run" / "epoch_1").save()
        Draft(folder / "run" / "epoch_2").trained(but=["fc.weight"]).save()
        Draft(folder / "run" / "epoch_10").poke("fc.weight", (0, 0), math.nan).save()
    if page == "README.md":
        Draft(folder / "my-draft").save()
        write_hollow_kimi(folder / "kimi-draft", {key: value for key, value in KIMI.items() if key != "head_dim"})


@pytest.mark.parametrize(
    "page", ["README.md", "docs/index.md", "docs/training.md", "docs/engines.md", "docs/llama-cpp.md"]
)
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
    for page in ("docs/gate.md", "docs/training.md"):
        (tmp_path / "pyproject.toml").write_text(blocks(page, "toml")[0][1])
        settings = read_settings(tmp_path / "pyproject.toml")
        assert (settings.fail_on, settings.tp) == ("warning", 8)
    (tmp_path / "profile.json").write_text(blocks("docs/gate.md", "json")[0][1])
    assert validate(draft.save(), profile=tmp_path / "profile.json").failures[0].pointer == "/fc_norm"


def test_the_worked_example_adds_up():
    rows = re.findall(r"(?m)^\| .* \| ([\d,×+() ]+) \| ([\d,]+) \|$", (ROOT / "docs/kimi-k2.md").read_text("utf-8"))
    values = [int(value.replace(",", "")) for _, value in rows]
    for (formula, _), value in zip(rows, values, strict=True):
        terms = (re.findall(r"\d+", term.replace(",", "")) for term in formula.split("+"))
        assert sum(math.prod(map(int, factors)) for factors in terms) == value
    assert sum(values) == 1_191_144_704
