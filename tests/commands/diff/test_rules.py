"""The declarations of the rules that `diff` reports."""

import subprocess
import sys

import pytest

from eagle3_spec import UsageError, validate_checkpoint
from eagle3_spec.rules.catalog import all_rules
from eagle3_spec.rules.diff import DIFF_RULES


@pytest.mark.parametrize("name", DIFF_RULES)
def test_each_rule_is_documented(name):
    rule = DIFF_RULES[name]
    what, why, fix = rule.sections
    assert (rule.slug, rule.family.name, rule.other_families) == (name, "diff", ())
    assert name.startswith("diff-")
    assert what.startswith("Checks that ")
    assert all(section.endswith(".") for section in (what, why, fix))


@pytest.mark.parametrize("name", ["diff", "diff-stale-head"])
def test_validate_neither_runs_nor_selects_them(draft, name):
    assert all_rules().keys().isdisjoint(DIFF_RULES)
    with pytest.raises(UsageError):
        validate_checkpoint(draft.save(), select=[name])


def test_importing_them_loads_no_numpy_and_no_command():
    script = "import sys, eagle3_spec.rules.diff; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"numpy", "eagle3_spec.commands"}.isdisjoint(modules)
