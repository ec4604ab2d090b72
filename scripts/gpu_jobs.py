"""The jobs of gpu_check.py. Each runs on the device and on the CPU, and the two results must agree."""

import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from xml.etree import ElementTree

import torch
import transformers
from safetensors.torch import load_file

from eagle3_spec import CannotCheckError, probe_checkpoint, validate_checkpoint
from eagle3_spec.commands.synth import synthesise
from eagle3_spec.io.sources.base import no_progress
from eagle3_spec.runtime import load_draft
from testkit.tiny_target import tiny_pair

PROFILE = "kimi-k2-instruct"
# bfloat16 has 8 bits of precision, and two devices add in different orders. A wrong computation differs by about 1.
MAX_LOGIT_ERROR, MAX_LENGTH_ERROR = 0.05, 0.02
Verdict = tuple[bool, str]


@dataclass(frozen=True)
class Job:
    title: str
    prepare: Callable[[str], Callable[[], object]]
    """Given a device, it returns the call to time."""
    compare: Callable[..., Verdict]
    """It gets the device's result and the CPU's."""


def full_size(draft: Path, device: str):
    return partial(validate_checkpoint, draft, profile=PROFILE, depth="forward", device=device)


def in_memory(draft: Path, device: str):
    weights = load_file(draft / "model.safetensors", device)
    # In memory, the weights lack the mark that says they are synthetic.
    options = {"profile": PROFILE, "depth": "forward", "ignore": ["untrained"]}
    return partial(validate_checkpoint, draft, weights=weights, device=device, **options)


def same_reports(own, on_cpu) -> Verdict:
    differing = {"forward": {"device"}}
    if not own.ok or own.model_dump(exclude=differing) != on_cpu.model_dump(exclude=differing):
        print(f"On the device:\n{own}\nOn the CPU:\n{on_cpu}", file=sys.stderr)
        return False, "the reports fail or differ"
    return True, f"the same report, {own.parameters.total:,} parameters"


def logits(draft: Path, device: str):
    def run() -> torch.Tensor:
        model, generator = load_draft(draft, device, dtype=None), torch.Generator().manual_seed(0)
        widths = model.spec.hidden_size, model.spec.input_width
        inputs = (torch.randn(1, 8, width, generator=generator).to(model.norm.weight) for width in widths)
        return model(*inputs)[0].float().cpu()

    return run


def close_logits(own: torch.Tensor, on_cpu: torch.Tensor) -> Verdict:
    error = float((own - on_cpu).norm() / on_cpu.norm())
    return error <= MAX_LOGIT_ERROR, f"relative difference {error:.4f} (at most {MAX_LOGIT_ERROR})"


def probe(make_pair, device: str):
    tiny = make_pair()
    return partial(probe_checkpoint, tiny.draft, tiny.target, prompts=tiny.prompts, device=device, dtype="float32")


def close_lengths(own, on_cpu) -> Verdict:
    is_close = abs(own.accept_length - on_cpu.accept_length) <= MAX_LENGTH_ERROR
    return is_close, f"accept length {own.accept_length:.3f}, and {on_cpu.accept_length:.3f} on the CPU"


def timed(call: Callable[[], object]) -> tuple[object, str]:
    """Every result is on the CPU, so the device has finished when the call returns."""
    start = time.perf_counter()
    return call(), f"{time.perf_counter() - start:.1f} s"


def _peak(device: str) -> int | None:
    return None if device == "cpu" else torch.cuda.max_memory_allocated(device)


def run_job(job: Job, device: str) -> tuple[bool, list[str]]:
    on_cpu, cpu_time = timed(job.prepare("cpu"))
    call = job.prepare(device)
    if device != "cpu":
        torch.ones(8, 8, device=device).matrix_power(2).cpu()  # so that CUDA's start-up is not timed
        torch.cuda.reset_peak_memory_stats(device)
    before = _peak(device)
    own, own_time = timed(call)
    (agrees, detail), peak = job.compare(own, on_cpu), _peak(device)
    if peak is not None and peak == before:
        agrees, detail = False, "the device was not used"
    return agrees, [own_time, cpu_time, "" if peak is None else f"{peak / 2**20:,.0f} MiB", detail]


def run_tests(root: Path, scratch: Path, device: str) -> tuple[bool, list[str]]:
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--junitxml", scratch / "tests.xml"]
    options = {"cwd": root, "env": os.environ | {"EAGLE3_SPEC_TEST_DEVICE": device}, "stdout": sys.stderr}
    process, seconds = timed(partial(subprocess.run, [*command, "tests/runtime/test_gpu.py"], **options))
    counts = ElementTree.parse(scratch / "tests.xml").find("testsuite").attrib
    total, others = int(counts["tests"]), sum(int(counts[key]) for key in ("failures", "errors", "skipped"))
    return process.returncode == others == 0, [seconds, "", "", f"{total - others} of {total} pass"]


def attempt(title: str, work: Callable[[], tuple[bool, list[str]]]) -> tuple[bool, list[str]]:
    """Time on a GPU is scarce, so one failure does not end the run."""
    print(f"{title} …", file=sys.stderr, flush=True)
    try:
        passed, cells = work()
    except Exception as error:
        traceback.print_exc()
        passed, cells = False, ["", "", "", str(error).partition("\n")[0]]
    return passed, [title, *cells[:-1], cells[-1] if passed else f"FAILED: {cells[-1]}"]


def run_all(root: Path, device: str) -> int:
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        try:
            synthesise(draft := scratch / "kimi", None, PROFILE, 0, no_progress)
        except CannotCheckError as error:
            print(f"Nothing was checked: {error} Set TMPDIR to another folder.", file=sys.stderr)
            return 3
        jobs = [
            Job("Kimi-K2's shape, depth `forward`", partial(full_size, draft), same_reports),
            Job("Its logits in bfloat16", partial(logits, draft), close_logits),
            Job("Its weights in memory, depth `forward`", partial(in_memory, draft), same_reports),
            Job("`probe` of a tiny pair", partial(probe, cache(partial(tiny_pair, scratch))), close_lengths),
        ]
        rows = [attempt(job.title, partial(run_job, job, device)) for job in jobs]
        rows.append(attempt("The GPU tests", partial(run_tests, root, scratch, device)))
    card = "A rehearsal on the CPU, with no GPU" if device == "cpu" else torch.cuda.get_device_name(device)
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{card}: {versions}\n")
    header = ["Check", "Time", "Time on the CPU", "Peak device memory", "Against the CPU"]
    for cells in (header, ["---"] * len(header), *(cells for _, cells in rows)):
        print(f"| {' | '.join(cells)} |")
    return 0 if all(passed for passed, _ in rows) else 1
