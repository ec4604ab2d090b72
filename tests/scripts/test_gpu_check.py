"""scripts/gpu_check.py, as far as it can be tried without a GPU."""

import os
import subprocess
import sys

import pytest

from testkit import ROOT

SCRIPTS = ROOT / "scripts"


def gpu_check(*arguments):
    command = [sys.executable, SCRIPTS / "gpu_check.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


def test_without_a_gpu_nothing_is_checked():
    result = gpu_check()
    assert (result.returncode, result.stdout, "sees no GPU" in result.stderr) == (3, "", True)


def test_each_comparison_can_fail(draft, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    import gpu_jobs

    sound, logits = draft.validate(depth="forward"), gpu_jobs.logits(draft.folder, "cpu")()
    assert gpu_jobs.same_reports(sound, sound)[0] and gpu_jobs.close_logits(logits * 1.01, logits)[0]
    assert not gpu_jobs.close_logits(gpu_jobs.logits(draft.set(rope_theta=10.0).save(), "cpu")(), logits)[0]
    assert not gpu_jobs.close_logits(logits * float("nan"), logits)[0]
    assert not gpu_jobs.same_reports(draft.set(eos_token_id=999).validate(depth="forward"), sound)[0]


@pytest.mark.slow
def test_the_rehearsal_passes():
    result = gpu_check("--device=cpu")
    assert (result.returncode, result.stdout.count("1,191,144,704")) == (0, 2), result.stderr
