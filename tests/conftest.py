"""The settings and fixtures that all tests share."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from testkit.drafts import Draft
from testkit.engine_cases import write_target

if find_spec("hypothesis"):  # the GPU tests must also run on a machine that does not have it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "ci", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
    )
    settings.register_profile("thorough", settings.get_profile("ci"), derandomize=False, max_examples=3000)
    settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "ci"))
os.environ["EAGLE3_SPEC_DEBUG"] = "1"  # show the traceback of an unexpected error instead of exiting with 3
torch.set_num_threads(1)  # the tests run in parallel processes


@pytest.fixture
def draft(tmp_path):
    """A small valid draft that a test can change and then save."""
    return Draft(tmp_path / "draft")


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """The folder of a small 12-layer Llama target that matches `draft`."""
    return write_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny target that transformers can run, a draft trained on it, and sequences that the target generated."""
    from testkit.tiny_target import tiny_pair  # transformers is slow to import

    return tiny_pair(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def reference_data():
    """The folder of third-party test files, which are not in the repository."""
    if not (folder := os.environ.get("EAGLE3_SPEC_TEST_DATA")):
        pytest.skip("set EAGLE3_SPEC_TEST_DATA to the folder of reference data")
    return Path(folder)


@pytest.fixture
def cli(capsys):
    """A function that runs eagle3-spec in this process, and returns its exit status, stdout and stderr."""
    from eagle3_spec.cli import main

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return status, out, err

    return run
