"""`probe`: run a draft on its target's real hidden states, and measure how often its tokens are accepted."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from eagle3_spec.checkpoint.target import open_target
from eagle3_spec.commands.arguments import check_choice, check_device, checked_taps
from eagle3_spec.commands.probe.prompts import read_prompts
from eagle3_spec.engines import engine_key
from eagle3_spec.errors import CannotCheckError, MissingPackageError, UsageError
from eagle3_spec.io.locate import CONFIG, SourceLike, locate, unchanged
from eagle3_spec.io.sources.base import Progress, no_progress
from eagle3_spec.report.probe import ProbeReport
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.families.forward import LOADABLE
from eagle3_spec.rules.runner import check
from eagle3_spec.rules.selection import ignored_rules
from eagle3_spec.spec.draft import Taps
from eagle3_spec.wording import listing, show

DTYPES = ("float32", "bfloat16", "float16")
MAX_STEPS = 16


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
    engine: str | None = None,
    captured_taps: Sequence[int] | None = None,
    ignore: Iterable[str] = (),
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
        min_accept_length: Below this, the report's `ok` is false. It is also false if the draft predicts almost
            nothing. With `hidden_states`, a minimum needs `captured_taps`.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. With `auto`, the target is spread over every GPU.
        dtype: `float32`, `bfloat16` or `float16`. The default is float32 on a CPU, and else the stored type.
        trust_remote_code: Let transformers run the target's own code.
        engine: Measure the draft as this engine reads it, such as `vllm`. The default is what the config means.
        captured_taps: The taps whose states the files in `hidden_states` hold, in the files' order. Tap t is the
            target's hidden state after t layers.
        ignore: Rules or families whose findings do not count, as in `validate_checkpoint`.
        progress: Called with the task's name, the work done and the total work.

    Raises:
        InvalidCheckpointError: The draft has an error at depth `values`, or does not fit the target, the engine or
            the captured taps.
        CannotCheckError: torch or transformers is absent, or the target cannot be run.
        UsageError: An argument is wrong.
    """
    check_device(device)
    _check_numbers(steps, min_accept_length)
    check_choice("dtype", dtype, (None, *DTYPES))
    key = None if engine is None else engine_key(engine)
    if prompts is not None and hidden_states is not None:
        raise UsageError("Give prompts or hidden states, not both: captured states bring their own text.")
    location, opened = locate(source, may_download=True), open_target(target)
    held = _checked_captured_taps(captured_taps, hidden_states is not None, opened.spec.layers)
    if (container := opened.location.config_container) and hidden_states is None:
        raise UsageError(f"The probe runs the target with transformers. Give its checkpoint, not a {container.title}.")
    if location.is_config_only or (opened.location.config_name != CONFIG and hidden_states is None):
        raise UsageError("A probe needs weights. Give the folders or Hub ids of the draft and its target.")
    questions = read_prompts(prompts, opened.spec.vocab_size)
    options = Options(
        "values",
        opened,
        (key,) if key else (),
        report_verdicts=False,
        ignore=ignored_rules(ignore),
        progress=progress or no_progress,
    )
    checked = check(location, options)
    checked.report.raise_for_errors()
    if causes := checked.errors_from(*LOADABLE):
        raise CannotCheckError(f"The draft cannot be loaded until the ignored error of {listing(causes)} is fixed.")
    if hidden_states is not None and held is None and min_accept_length is not None:
        raise CannotCheckError(
            "Captured files do not say which layers they hold, so a pass would not show that the draft's taps are "
            "right. Give the layers that were captured with --captured-taps, or leave out --min-accept-length."
        )
    if not checked.draft.from_weights.uses_taps:
        raise CannotCheckError("The probe does not cover a draft that reads no aux states.")

    try:
        import eagle3_spec.runtime  # noqa: F401
    except MissingPackageError as error:
        hint = 'Install it with `pip install "torch>=2.10"`, and for a live target transformers and accelerate too.'
        raise MissingPackageError(
            f"The probe needs torch, which cannot be imported ({error.__context__}). {hint}"
        ) from None
    from eagle3_spec.commands.probe.measure import run_probe
    from eagle3_spec.commands.probe.request import Request

    captures, trust = None if hidden_states is None else Path(hidden_states), trust_remote_code is True
    request = Request(opened, questions, captures, held, steps, diagnose, min_accept_length, device, dtype, trust, key)
    with unchanged(location, opened.location):
        return run_probe(checked, request)


def _checked_captured_taps(given: Sequence[int] | None, has_files: bool, layers: int) -> Taps | None:
    if (taps := checked_taps(given, any_order=True)) is None:
        return None
    if not has_files:
        raise UsageError("--captured-taps describes the files of --hidden-states. Give those too, or leave it out.")
    if max(taps) > layers:
        raise UsageError(f"The captured taps {show(taps)} reach beyond the target's {layers} layers. Check --target.")
    return taps


def _check_numbers(steps: int, least: float | None) -> None:
    if type(steps) is not int or not 1 <= steps <= MAX_STEPS:
        raise UsageError(f"steps must be an integer from 1 to {MAX_STEPS}, not {steps!r}.")
    if least is not None and not (isinstance(least, int | float) and math.isfinite(least) and 1 <= least <= steps + 1):
        raise UsageError(f"An accept length lies from 1 to {steps + 1} here, so {least!r} cannot be the minimum.")
