"""The code that all workers share: the inputs of a draft step, the verdict on its outputs, and the loop over jobs.

A worker is a process that has imported one release of one engine. It reads jobs (see jobs.py) from a JSON file, and
writes one result for each. A result's "verdict" is ok, degrades or fails, as in our reports. It is "breaks" if the job
crashed because of this test setup, which says nothing about the engine.
"""

import gc
import importlib
import json
import multiprocessing
import re
import shlex
import sys
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

# A correctly loaded draft differs from the float32 reference by under 2%, because of rounding in bfloat16.
TOLERANCE = 0.03
_SLOW_TO_IMPORT = ("torch.", "transformers.", "vllm.", "sglang.")

_BLOCK_DRAFT_FILES = re.compile(r"/(vllm|sglang)/.*(dflash|dspark|eagle3_utils|spec_decode/utils)")

TARGET_LAYERS = 12
_HIDDEN_SIZE = 64
_generator = torch.Generator().manual_seed(0)
POSITIONS = torch.arange(128)
TOKENS = torch.randint(256, POSITIONS.shape, generator=_generator)
_STATES = (2 * torch.randn(TARGET_LAYERS + 1, len(TOKENS), _HIDDEN_SIZE, generator=_generator)).bfloat16()


CONTEXT_LENGTH = 24
"""The number of tokens before the anchor, in the jobs for DFlash and DSpark drafts."""


def block_inputs(mask_token_id: int, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the tokens and the positions of a block with this many rows."""
    tokens = torch.tensor([int(TOKENS[CONTEXT_LENGTH])] + [mask_token_id] * (rows - 1))
    return tokens, POSITIONS[CONTEXT_LENGTH : CONTEXT_LENGTH + rows]


def previous_tokens(count: int) -> torch.Tensor:
    """Return the token before each draft token, which DSpark's Markov head reads. The first is the anchor."""
    return TOKENS[CONTEXT_LENGTH : CONTEXT_LENGTH + count]


def with_traced_keys(task):
    """Return a task that runs this one, and also reports which config keys the code for DFlash and DSpark reads."""

    def traced(job: dict) -> dict:
        from transformers import PreTrainedConfig

        keys = set()
        original = PreTrainedConfig.__getattribute__

        def record(config, name):
            if _BLOCK_DRAFT_FILES.search(sys._getframe(1).f_code.co_filename):
                keys.add(name)
            return original(config, name)

        PreTrainedConfig.__getattribute__ = record
        return task(job) | {"keys": sorted(keys)}

    return traced


def aux_hidden_states(taps) -> torch.Tensor:
    """Return seeded noise in place of the target's hidden states at these taps."""
    return torch.cat([_STATES[tap] for tap in taps], -1)


def step_verdict(outputs: dict, job: dict) -> dict:
    """Compare the outputs of one draft step with the job's reference outputs."""
    reference = torch.load(job["reference"])
    differences = {
        key: _relative_error(outputs[key], reference[key]) for key in ("logits", "next_hidden") if key in reference
    }
    same_tokens = outputs["tokens"].dtype == torch.int64 and torch.equal(outputs["tokens"], reference["tokens"])
    differences["tokens"] = 0.0 if same_tokens else 1.0
    is_close = all(difference < TOLERANCE for difference in differences.values())
    return {"verdict": "ok" if is_close else "degrades", "taps": outputs["taps"], "differences": differences}


def _relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    return float((actual.float() - expected).norm() / expected.norm())


def has_random_target(job: dict) -> bool:
    """Return whether the job's target is a config without weights, for which the engine must make up the weights."""
    return job["kind"] == "init"


def set_embedding(target: torch.nn.Module, job: dict) -> None:
    """Give a target with random weights the embedding table with which the reference outputs were computed."""
    table = torch.load(job["reference"])["embedding"]
    (parameter,) = (value for name, value in target.named_parameters() if name.endswith("embed_tokens.weight"))
    parameter[: len(table)] = table


def make_layers_count(target: torch.nn.Module) -> None:
    """Make each layer add one to a hidden state that starts at zero. A captured state then equals its tap number."""
    for name, tensor in target.state_dict().items():
        module = target.get_submodule(name.rpartition(".")[0])
        adds_one_to_weight = type(module).__name__.startswith(("GemmaRMS", "Gemma3RMS"))
        is_scale = ("norm" in name and not adds_one_to_weight) or "layer_scalar" in name
        tensor.fill_(1 if is_scale else 0)
    for name, module in target.named_modules():
        role = name.rpartition(".")[2]
        if role in ("mlp", "block_sparse_moe"):
            module.forward = partial(_constant_output, 1, False)
        elif role in ("linear_attn", "self_attn", "attn"):
            # An attention module from transformers also returns its attention weights.
            module.forward = partial(_constant_output, 0, hasattr(module, "attention_dropout"))


def _constant_output(value: int, returns_pair: bool, *args, **kwargs):
    hidden = next(arg for arg in (*args, *kwargs.values()) if torch.is_tensor(arg) and arg.is_floating_point())
    output = torch.full_like(hidden, value)
    return (output, None) if returns_pair else output


def capture_verdict(states) -> dict:
    """Read the taps from the states that were captured from a target after `make_layers_count`."""
    joined = torch.cat(list(states), -1) if isinstance(states, list | tuple) else states
    taps = [round(float(state.float().mean())) for state in joined.split(_HIDDEN_SIZE, -1)]
    if len(taps) != 3:
        return {"verdict": "fails", "taps": taps}
    # States that are equal hold one layer's output, without the residual stream.
    return {"verdict": "ok" if len(set(taps)) == 3 else "degrades", "taps": taps}


def main(tasks: dict, prepare=lambda jobs: None, can_share=lambda job: False) -> None:
    """Run the jobs in the file that the command line names, and write the results next to that file.

    Args:
        tasks: The function that runs each kind of job.
        prepare: Does once the work that all jobs need.
        can_share: Says whether a job may run in the same process as other jobs.
    """
    path = Path(sys.argv[1])
    jobs = json.loads(path.read_text())
    prepare(jobs)
    results = []
    while len(results) < len(jobs):
        results += _run_in_fork(tasks, jobs[len(results) :], can_share)
    path.with_suffix(".results").write_text(json.dumps(results))


def _run_in_fork(tasks: dict, jobs: list[dict], can_share) -> list[dict]:
    """Run the first job in a forked process, and then further jobs while the engine's global state stays clean."""

    def run() -> None:
        results = []
        for job in jobs:
            if results and not can_share(job):
                break
            results.append(_run_job(tasks[job["kind"]], job))
            if "error" in results[-1] or not can_share(job):
                break
        sender.send((results, list(sys.modules)))

    gc.freeze()  # otherwise the garbage collector of each fork would touch, and so copy, everything that was imported
    receiver, sender = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    sender.close()
    results, modules = receiver.recv()
    process.kill()
    process.join()
    for name in modules:  # import what the fork had to import, so that the next fork already has it
        if name not in sys.modules and name.startswith(_SLOW_TO_IMPORT):
            with suppress(Exception):
                importlib.import_module(name)
    return results


def _run_job(task, job: dict) -> dict:
    # This fills every torch.empty with NaN, so that a weight which is never loaded shows in the output.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with torch.no_grad():
            return task(job | {"command": shlex.split(job["command"]) if job["command"] else None})
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        frame = traceback.extract_tb(error.__traceback__)[-1]
        # A call to a stub raises SystemExit. That is not the engine's fault, and neither is an unexpected error.
        is_expected = re.search(job.get("error_pattern", ""), repr(error), re.IGNORECASE)
        verdict = "fails" if isinstance(error, Exception) and is_expected else "breaks"
        return {"verdict": verdict, "error": f"{error!r:.200} in {Path(frame.filename).name}:{frame.lineno}"}
