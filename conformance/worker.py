"""What the two engines' workers share: a process for each job, and the judging of its outputs."""

import gc
import importlib
import json
import multiprocessing
import re
import shlex
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import torch

# Right loads differ from float32 by under 2%, which is bfloat16's rounding.
TOLERANCE = 0.03
_SLOW_TO_IMPORT = ("torch.", "transformers.", "vllm.", "sglang.")


def _differences(outputs: dict, intent: dict) -> dict:
    found = {}
    for key in ("logits", "carried"):
        alike = outputs[key].shape == intent[key].shape
        found[key] = float((outputs[key].float() - intent[key]).norm() / intent[key].norm()) if alike else float("inf")
    same_tokens = outputs["tokens"].dtype == torch.int64 and torch.equal(outputs["tokens"], intent["tokens"])
    return found | {"tokens": 0.0 if same_tokens else 1.0}


def judged(outputs: dict, job: dict) -> dict:
    """The verdict on one draft step."""
    differences = _differences(outputs, torch.load(job["intent"]))
    right = all(difference < TOLERANCE for difference in differences.values())
    return {"verdict": "ok" if right else "degrades", "taps": outputs["taps"], "differences": differences}


def _observe(task, job: dict) -> dict:
    # This fills every torch.empty with NaN, so that a weight which is never loaded shows in the output.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with torch.no_grad():
            return task(job | {"command": shlex.split(job["command"]) if job["command"] else None})
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        place = traceback.extract_tb(error.__traceback__)[-1]
        # A stand-in that was called, or an error with another cause than the job allows, is no verdict of the engine's.
        is_verdict = isinstance(error, Exception) and re.search(job.get("cause", ""), repr(error), re.IGNORECASE)
        where = f"{Path(place.filename).name}:{place.lineno}"
        return {"verdict": "fails" if is_verdict else "breaks", "error": f"{error!r:.200} in {where}"}


def _in_a_fork(tasks: dict, jobs: list[dict], can_share) -> list[dict]:
    """Run the first job, and those after it for as long as they leave the engine's global state clean."""

    def run() -> None:
        results = []
        for job in jobs:
            if results and not can_share(job):
                break
            results.append(_observe(tasks[job["kind"]], job))
            if "error" in results[-1] or not can_share(job):
                break
        theirs.send((results, list(sys.modules)))

    gc.freeze()  # or each fork would search and copy all that was imported
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    theirs.close()
    results, modules = ours.recv()
    process.kill()
    process.join()
    for name in modules:  # what the fork had to import is imported here too, to spare the next one
        if name not in sys.modules and name.startswith(_SLOW_TO_IMPORT):
            with suppress(Exception):
                importlib.import_module(name)
    return results


def serve(prepare=lambda jobs: None, can_share=lambda job: False, **tasks) -> None:
    """`prepare` does once what all the jobs need. `can_share` says whether a job may share its process with others."""
    jobs, results = json.loads((path := Path(sys.argv[1])).read_text()), []
    prepare(jobs)
    while len(results) < len(jobs):
        results += _in_a_fork(tasks, jobs[len(results) :], can_share)
    path.with_suffix(".results").write_text(json.dumps(results))
