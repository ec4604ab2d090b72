"""The fixtures of the GPU tests, and the table of measurements that pytest prints after them."""

import os
import platform
import time
from importlib.metadata import version

import pytest
import torch

# scripts/gpu_check.py sets this variable. For a rehearsal it sets it to "cpu".
DEVICE = os.environ.get("EAGLE3_SPEC_TEST_DEVICE", "cuda" if torch.cuda.is_available() else None)


@pytest.fixture(scope="session")
def gpu():
    """The device to compare with the CPU."""
    return DEVICE or pytest.skip("no CUDA GPU")


@pytest.fixture
def run_on_both(gpu, record_property):
    """A function that runs one computation on the GPU and on the CPU, and returns the two results in that order.

    Its argument `prepare(device)` returns the call to time. That call must return its result in the CPU's memory, so
    that the GPU has finished when it returns. The times and the memory go into the table, under `label`.
    """

    def run(label, prepare):
        record_property("Check", label)
        on_cpu = timed(prepare("cpu"), "Time on the CPU")
        call = prepare(gpu)
        if gpu == "cpu":
            return timed(call, "Time"), on_cpu
        torch.ones(8, 8, device=gpu).matrix_power(2).cpu()  # start CUDA now, so that its start-up is not timed
        torch.cuda.reset_peak_memory_stats(gpu)
        before = torch.cuda.max_memory_allocated(gpu)
        on_gpu = timed(call, "Time")
        peak = torch.cuda.max_memory_allocated(gpu)
        record_property("Peak GPU memory", f"{peak / 2**20:,.0f} MiB")
        assert peak > before, "the GPU was not used"
        return on_gpu, on_cpu

    def timed(call, column):
        start = time.perf_counter()
        result = call()
        record_property(column, f"{time.perf_counter() - start:.1f} s")
        return result

    return run


def pytest_terminal_summary(terminalreporter):
    """Print the device and a Markdown table with a row for each test that used `run_on_both`."""
    columns = ["Check", "Time", "Time on the CPU", "Peak GPU memory", "Result"]
    rows = []
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        cells = dict(getattr(report, "user_properties", ()))
        if "Check" in cells:
            if report.failed:
                cells["Result"] = f"FAILED {cells.get('Result', '')}"
            rows.append([cells.get(column, "") for column in columns])
    if not rows:
        return
    device = "A rehearsal on the CPU, with no GPU" if DEVICE == "cpu" else torch.cuda.get_device_name(DEVICE)
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, transformers {version('transformers')}"
    terminalreporter.section("measurements")
    terminalreporter.line(f"{device}: {versions}\n")
    for row in (columns, ["---"] * len(columns), *rows):
        terminalreporter.line(f"| {' | '.join(row)} |")
