"""The parts of the GPU check that can be tested without a GPU."""

import os
import shutil
import subprocess
import sys

import pytest

from testkit import ROOT
from tests.runtime.test_gpu_full_size import assert_close_logits, assert_same_report, logits_of_one_step


def gpu_check(*arguments, root=ROOT):
    command = [sys.executable, root / "scripts/gpu_check.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


def test_without_a_gpu_nothing_is_checked():
    result = gpu_check()
    assert (result.returncode, result.stdout) == (3, "")
    assert "sees no GPU" in result.stderr


@pytest.mark.parametrize(("statement", "status"), [("pass", 0), ("assert False", 1), ("pytest.skip()", 3)])
def test_a_failed_or_skipped_test_is_not_a_pass(tmp_path, statement, status):
    (tmp_path / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/gpu_check.py", tmp_path / "scripts")
    (tmp_path / "tests/runtime").mkdir(parents=True)
    test = f"import pytest\n\n@pytest.mark.gpu\ndef test_example():\n    {statement}\n"
    (tmp_path / "tests/runtime/test_example.py").write_text(test)
    assert gpu_check("--device=cpu", root=tmp_path).returncode == status


def test_the_comparison_of_logits_can_fail(draft):
    logits = logits_of_one_step(draft.save(), "cpu")
    assert_close_logits(logits * 1.01, logits)
    for wrong_logits in (logits * float("nan"), logits_of_one_step(draft.set(rope_theta=10.0).save(), "cpu")):
        with pytest.raises(AssertionError):
            assert_close_logits(wrong_logits, logits)


def test_the_comparison_of_reports_can_fail(draft):
    report = draft.validate(depth="forward")
    assert_same_report(report, report)
    other_report = draft.set(eos_token_id=999).validate(depth="forward")
    with pytest.raises(AssertionError):
        assert_same_report(other_report, report)


@pytest.mark.slow
def test_the_rehearsal_passes():
    result = gpu_check("--device=cpu")
    assert (result.returncode, result.stdout.count("1,191,144,704")) == (0, 2), result.stdout + result.stderr
