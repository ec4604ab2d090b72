"""From a draft and its target to a measured acceptance."""

import math
from pathlib import Path

from eagle3_spec.api import check_device
from eagle3_spec.checkpoint import Checkpoint
from eagle3_spec.errors import CannotCheckError, UsageError
from eagle3_spec.io.locate import CONFIG, SourceLike, locate
from eagle3_spec.io.prompts import read_prompts
from eagle3_spec.io.source import Progress, no_progress
from eagle3_spec.probe_report import ProbeReport
from eagle3_spec.rules import Options, Selection
from eagle3_spec.rules.run import Run
from eagle3_spec.rules.runner import complete
from eagle3_spec.target import open_target

DTYPES = ("float32", "bfloat16", "float16")
MOST_STEPS = 16


def probe_checkpoint(
    source: SourceLike,
    target: SourceLike,
    *,
    prompts: SourceLike | None = None,
    hidden_states: SourceLike | None = None,
    steps: int = 3,
    diagnose: bool = False,
    min_accept_length: float | None = None,
    device: str = "auto",
    dtype: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> ProbeReport:
    """Measure how often the target accepts a draft's tokens, without a server.

    Args:
        source: The draft: a folder, a weights file in one, or a Hub repository.
        target: The model that it is for: a folder or a Hub repository.
        prompts: A text or JSON Lines file. The default is a built-in set.
        hidden_states: A folder of states that SpecForge or vLLM captured. The target is then not run.
        steps: The length of the draft's chain.
        diagnose: Also search for the settings that fit the weights best.
        min_accept_length: Below this, the report's `ok` is false.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. With `auto`, the target is spread over every GPU.
        dtype: `float32`, `bfloat16` or `float16`. The default is float32 on a CPU, and else the stored type.
        trust_remote_code: Let transformers run the target's own code.
        progress: Called with the task's name, the work done and the work in all.

    Raises:
        InvalidCheckpointError: The draft has an error at depth `values`, or does not fit the target.
        CannotCheckError: torch or transformers is absent, or the target cannot be run.
        UsageError: An argument is wrong.
    """
    check_device(device)
    _check_numbers(steps, min_accept_length)
    if dtype not in (None, *DTYPES):
        raise UsageError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    if prompts is not None and hidden_states is not None:
        raise UsageError("Give prompts or hidden states, not both: captured states bring their own text.")
    location, opened = locate(source, may_download=True), open_target(target)
    if location.lone_config or (opened.location.config_name != CONFIG and hidden_states is None):
        raise UsageError("A probe needs weights. Give the folders or Hub ids of the draft and its target.")
    questions = read_prompts(prompts, opened.spec.vocab_size)
    run = Run(
        Checkpoint(location, with_weights=True), Options("values", progress=progress or no_progress, target=opened)
    )
    complete(run, Selection()).raise_for_errors()
    if not run.layout.spec.use_aux_hidden_state:
        raise CannotCheckError("The probe does not cover a draft that reads no aux states.")

    from eagle3_spec.runtime.probe.measure import Request, run_probe

    request = Request(
        target=opened,
        prompts=questions,
        hidden_states=None if hidden_states is None else Path(hidden_states),
        steps=steps,
        diagnose=diagnose,
        min_accept_length=min_accept_length,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code is True,
        progress=run.options.progress,
    )
    return run_probe(run, request)


def _check_numbers(steps: int, least: float | None) -> None:
    if type(steps) is not int or not 1 <= steps <= MOST_STEPS:
        raise UsageError(f"steps must be an integer from 1 to {MOST_STEPS}, not {steps!r}.")
    if least is not None and not (isinstance(least, int | float) and math.isfinite(least) and 1 <= least <= steps + 1):
        raise UsageError(
            f"With this many steps an accept length lies from 1 to {steps + 1}, so {least!r} cannot be the minimum."
        )
