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


def _in_a_fork(task, job: dict) -> dict:
    """The engines keep global state. What the fork had to import is imported here too, to spare the next one."""
    gc.freeze()  # or each fork would search and copy all that was imported
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=lambda: theirs.send((_observe(task, job), list(sys.modules)))
    )
    process.start()
    theirs.close()
    result, modules = ours.recv()
    process.kill()
    process.join()
    for name in modules:
        if name not in sys.modules and name.startswith(_SLOW_TO_IMPORT):
            with suppress(Exception):
                importlib.import_module(name)
    return result


def serve(**tasks) -> None:
    path = Path(sys.argv[1])
    results = [_in_a_fork(tasks[job["kind"]], job) for job in json.loads(path.read_text())]
    path.with_suffix(".results").write_text(json.dumps(results))
