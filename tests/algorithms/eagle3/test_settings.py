"""Test that every command handles a new setting that was added only to the table of settings and to the model."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import eagle3_spec
from eagle3_spec.engines import ENGINES
from testkit.drafts import Draft

ROW = '    test_halving: bool = setting(False, "test_halving", settable_by_fix=True)\n'
IN_MODEL = """

_logits = Eagle3Draft.logits
Eagle3Draft.logits = lambda self, *inputs: _logits(self, *inputs) / (2 if self.spec.test_halving else 1)
"""
SCRIPT = """
import json, sys, torch
import eagle3_spec
from eagle3_spec.commands.probe.settings import Settings
from eagle3_spec.runtime import load_draft

plain, invented, target, out, *engines = sys.argv[1:]

def verdicts(draft):
    try:
        report = eagle3_spec.validate_checkpoint(draft, target=target, engines=engines)
    except eagle3_spec.CannotCheckError as error:
        report = error.report
    return {key: engine.verdict for key, engine in report.engines.items()}, report.contract

inputs = torch.ones(1, 2, 64), torch.ones(1, 2, 192)
logits = [load_draft(draft)(*inputs)[0] for draft in (plain, invented)]
lost = eagle3_spec.compare_checkpoints(invented, plain).findings
print(json.dumps({
    "plain": verdicts(plain),
    "invented": verdicts(invented),
    "is_computed": torch.equal(logits[0], 2 * logits[1]),
    "diff": [(finding.rule, finding.severity) for finding in lost],
    "fix": eagle3_spec.fix_checkpoint(invented, out, target, settings={"test_halving": False}).changes,
    "inspect": eagle3_spec.inspect_checkpoint(invented).model_dump_json(),
    "probe": Settings.from_spec(load_draft(invented).spec, False).flags,
}))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory, target):
    """Add the setting test_halving to a copy of the package, and return what SCRIPT prints with that copy."""
    folder = tmp_path_factory.mktemp("invented")
    package = shutil.copytree(Path(eagle3_spec.__file__).parent, folder / "src" / "eagle3_spec")
    table = package / "algorithms/eagle3/spec.py"
    model = package / "algorithms/eagle3/model.py"
    table.write_text(table.read_text().replace("    norm_before_residual:", f"{ROW}    norm_before_residual:"))
    model.write_text(model.read_text() + IN_MODEL)
    drafts = Draft(folder / "plain").ids().save(), Draft(folder / "invented").ids().set(test_halving=True).save()
    engines = [f"{name}@{version}" for name, engine in ENGINES.items() for version in engine.known_versions()]
    command = [sys.executable, "-c", SCRIPT, *drafts, target, folder / "out", *engines]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(folder / "src")}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_no_release_of_any_engine_is_ok_with_the_new_setting(results):
    plain, _ = results["plain"]
    invented, _ = results["invented"]
    assert results["is_computed"]
    assert len(invented) == sum(len(engine.known_versions()) for engine in ENGINES.values())
    assert set(plain.values()) == {"ok"}
    assert set(invented.values()) <= {"degrades", "unknown"}


def test_the_new_setting_is_outside_contract_v1(results):
    assert (results["plain"][1], results["invented"][1]) == ("v1", "v2")


def test_diff_fix_inspect_and_probe_know_the_new_setting(results):
    assert results["diff"] == [["diff-setting-lost", "error"]]
    assert results["fix"][0] == "test_halving: true → false (as requested)"
    assert "test_halving" in results["inspect"]
    assert "test_halving" in results["probe"]
