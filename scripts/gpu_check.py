"""Run the tests that compare a GPU with the CPU, and print their times and memory use.

This works offline in a checkout, without installing eagle3-spec.
Exit status: 0 passed, 1 failed, 2 usage error, 3 could not check.
"""

import argparse
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent / "tests" / "runtime"
PACKAGES = ("pydantic", "jsonschema", "numpy", "safetensors", "gguf", "transformers", "accelerate", "pytest")


class SkipRecorder:
    """A pytest plugin that notices skipped tests, because pytest counts a run with skips as a success."""

    has_skips = False

    def pytest_runtest_logreport(self, report) -> None:
        self.has_skips |= report.skipped


def why_cannot_run(device: str) -> str | None:
    try:
        import torch
    except (ImportError, OSError) as error:
        return f"{sys.executable} cannot import torch ({error}). Use a Python that has torch with CUDA."
    if device != "cpu" and int(device.partition(":")[2] or 0) >= torch.cuda.device_count():
        problem = f"torch {torch.__version__} in {sys.executable} sees no GPU named {device}."
        return f"{problem} Use a machine and a torch with CUDA, or rehearse with --device cpu (for make, DEVICE=cpu)."
    if missing := [name for name in PACKAGES if not find_spec(name)]:
        return f"{sys.executable} is missing packages. Install them: pip install {' '.join(missing)}"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda (the default), cuda:N, or cpu to rehearse without a GPU")
    device = parser.parse_args().device
    if not re.fullmatch("cpu|cuda(:(0|[1-9][0-9]?))?", device):
        parser.error(f"{device!r} is not a device. Use cuda, cuda:N or cpu.")
    if reason := why_cannot_run(device):
        print(f"Nothing was checked: {reason}", file=sys.stderr)
        return 3
    import pytest

    os.environ.update(EAGLE3_SPEC_TEST_DEVICE=device, HF_HUB_OFFLINE="1")
    recorder = SkipRecorder()
    if pytest.main([str(TESTS), "-m", "gpu", "-o", "pythonpath=src .", "-p", "no:cacheprovider"], plugins=[recorder]):
        return 1
    if recorder.has_skips:
        print("The check is incomplete, because some tests were skipped. The reasons are above.", file=sys.stderr)
        return 3
    return 0


if __name__ == "__main__":
    sys.exit(main())
