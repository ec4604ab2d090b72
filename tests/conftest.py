import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from testkit.drafts import Draft
from testkit.engine_cases import write_target

settings.register_profile(
    "ci", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("ci"), derandomize=False, max_examples=3000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "ci"))
os.environ["EAGLE3_SPEC_DEBUG"] = "1"  # an unexpected error is a traceback here, not exit 3
torch.set_num_threads(1)  # the tests run in parallel processes


@pytest.fixture
def gpu():
    """The device to compare with the CPU. scripts/gpu_check.py names it, and in a rehearsal names the CPU."""
    device = os.environ.get("EAGLE3_SPEC_TEST_DEVICE", "cuda" if torch.cuda.is_available() else None)
    return device or pytest.skip("no CUDA GPU")


@pytest.fixture
def draft(tmp_path):
    return Draft(tmp_path / "draft")


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A target that transformers runs, a draft that is fitted to it, and the target's greedy text."""
    from testkit.tiny_target import tiny_pair  # transformers is slow to import

    return tiny_pair(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def reference_data():
    if not (folder := os.environ.get("EAGLE3_SPEC_TEST_DATA")):
        pytest.skip("EAGLE3_SPEC_TEST_DATA does not name the folder of reference data")
    return Path(folder)


@pytest.fixture
def cli(capsys):
    """Run the command in this process, and return its status, its output and its complaints."""
    from eagle3_spec.cli import main

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return status, out, err

    return run
