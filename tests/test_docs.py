"""The examples in the README and the docs run, and print what is shown."""

import math
import re

import pytest

from eagle3_spec.cli.settings import read_settings
from testkit import ROOT
from testkit.doc_examples import PAGES, blocks, commands_in, prepare, shell
from testkit.drafts import validate


@pytest.mark.parametrize("page", PAGES)
def test_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch):
    prepare(page, tmp_path)
    monkeypatch.chdir(tmp_path)
    examples = blocks(page, "console|python")
    assert examples
    for language, text in examples:
        if language == "python":
            exec(text, {})
            continue
        for command, shown in commands_in(text):
            assert shell(command).split() == shown.split(), f"{command}: run `make examples`"


def test_the_settings_and_the_profile_in_the_docs_are_valid(draft, tmp_path):
    (tmp_path / "pyproject.toml").write_text(blocks("docs/gate.md", "toml")[0][1])
    settings = read_settings(tmp_path / "pyproject.toml")
    assert (settings.fail_on, settings.tp) == ("warning", 8)
    (tmp_path / "profile.json").write_text(blocks("docs/gate.md", "json")[0][1])
    assert validate(draft.save(), profile=tmp_path / "profile.json").failures[0].pointer == "/fc_norm"


def test_the_worked_example_adds_up():
    rows = re.findall(
        r"(?m)^\| .* \| ([\d,×+() ]+) \| ([\d,]+) \|$", (ROOT / "docs/how-it-works.md").read_text("utf-8")
    )
    values = [int(value.replace(",", "")) for _, value in rows]
    for (formula, _), value in zip(rows, values, strict=True):
        terms = (re.findall(r"\d+", term.replace(",", "")) for term in formula.split("+"))
        assert sum(math.prod(map(int, factors)) for factors in terms) == value
    assert sum(values) == 1_191_144_704
