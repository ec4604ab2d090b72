"""The `probe` command: run a draft on its target's real hidden states, and measure how many tokens are accepted.

`measure.py` runs these stages in order:

1. `settings.py` decides which model to measure: the one in config.json, or the one that an engine builds.
2. `live.py` runs the target on the prompts, or `captured.py` reads saved hidden states. Both yield a `Trace` for
   each sequence: the target's hidden states and predictions.
3. `score.py` scores each draft on each trace, and `one_draft.py` builds its report.
4. For a single draft, `search.py` tries other settings, `recommend.py` decides whether to recommend them, and
   `explain.py` writes the notes. `diagnose.py` adds the details for --diagnose.

The package `server` measures a running server instead.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from eagle3_spec.checkpoint.target import open_target
from eagle3_spec.commands.arguments import as_list, check_choice, check_device, checked_taps
from eagle3_spec.commands.probe.prompts import read_prompts
from eagle3_spec.commands.probe.request import Request
from eagle3_spec.engines import engine_key
from eagle3_spec.errors import CannotCheckError, InvalidCheckpointError, MissingPackageError, UsageError
from eagle3_spec.io.locate import CONFIG, Location, SourceLike, locate, locate_all
from eagle3_spec.io.runs import read_run_folder
from eagle3_spec.io.sources.base import Progress, no_progress
from eagle3_spec.report.probe import ProbeReport, Ranking, Unmeasured
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.families.forward import RULES_NEEDED_TO_LOAD
from eagle3_spec.rules.runner import CheckResult, check
from eagle3_spec.rules.selection import ignored_rules
from eagle3_spec.spec.draft import Taps
from eagle3_spec.wording import listing, show

DTYPES = ("float32", "bfloat16", "float16")
MAX_STEPS = 32
_NEEDS_WEIGHTS = "The probe needs weights. Pass the folders or Hub repositories of the draft and its target."


def probe_checkpoint(
    source: SourceLike,
    target: SourceLike,
    *,
    draft_config: SourceLike | None = None,
    prompts: SourceLike | None = None,
    hidden_states: SourceLike | None = None,
    steps: int | None = None,
    diagnose: bool = False,
    min_accept_length: float | None = None,
    device: str = "auto",
    dtype: str | None = None,
    trust_remote_code: bool = False,
    engine: str | None = None,
    captured_taps: Sequence[int] | None = None,
    max_new_tokens: int | None = None,
    regenerate: bool = False,
    sample: int | None = None,
    ignore: Iterable[str] = (),
    progress: Progress | None = None,
) -> ProbeReport:
    """Measure how often the target accepts a draft's tokens, without a server.

    Args:
        source: The draft: a checkpoint folder, a weights file in such a folder, or a Hub repository.
        target: The model that the draft was trained for: a folder or a Hub repository.
        draft_config: For a SpecForge training state, the config file that the run was started with. The default is
            the config.json in the checkpoint's folder, or else in the run's folder.
        prompts: A UTF-8 text file with one prompt per line, or a chat log or dataset in JSON. The default is a
            built-in set.
        hidden_states: A folder of hidden states that SpecForge or vLLM captured. The target is then not run.
        steps: The number of tokens to draft in each round. The default is 3 for EAGLE-3, and a whole block for DFlash
            and DSpark.
        diagnose: Also search for the taps and the RoPE base that fit the weights best.
        min_accept_length: The report's `ok` is false if the accept length is below this value. It is always false if
            the draft predicts almost nothing. With `hidden_states`, this argument also needs `captured_taps`.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. With `auto`, the target is spread over all GPUs.
        dtype: `float32`, `bfloat16` or `float16`. The default is float32 on a CPU, and the checkpoint's dtype on
            other devices.
        trust_remote_code: Let transformers run the Python code that comes with the target.
        engine: Measure the draft as this engine loads it, such as `vllm`. By default, the probe uses the settings in
            config.json.
        captured_taps: The taps that the files in `hidden_states` contain, in the order in which they are stored.
            Tap t is the target's hidden state after t layers.
        max_new_tokens: The longest answer to generate or to score. By default, the target generates up to a record's
            max_tokens, or else up to 80 tokens, and a logged answer is scored in full.
        regenerate: Let the target answer each prompt, even if the file has an answer.
        sample: Use this many records, chosen at random from `prompts`. Every run chooses the same records.
        ignore: The rules or rule families whose findings are ignored, as in `validate_checkpoint`.
        progress: A function that is called with the task's name, the work done and the total work.

    Raises:
        InvalidCheckpointError: The draft has an error at depth `values`, or does not match the target, the engine or
            the captured taps.
        CannotCheckError: torch or transformers is not installed, or the target cannot be run.
        UsageError: An argument is invalid.
    """
    location = locate(source, may_download=True, draft_config=draft_config)
    request = _request(
        target=target,
        prompts=prompts,
        hidden_states=hidden_states,
        steps=steps,
        diagnose=diagnose,
        min_accept_length=min_accept_length,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        engine=engine,
        captured_taps=captured_taps,
        max_new_tokens=max_new_tokens,
        regenerate=regenerate,
        sample=sample,
        progress=progress,
    )
    validated = _validate(location, request, ignore)
    _require_torch()
    from eagle3_spec.commands.probe.measure import probe_one

    return probe_one(validated, _with_steps(request, steps, [validated]))


def rank_checkpoints(
    sources: SourceLike | Iterable[SourceLike], target: SourceLike, *, ignore: Iterable[str] = (), **options: Any
) -> Ranking:
    """Measure several drafts on the same sequences, and rank them by accept length. The target runs only once.

    A draft that is broken does not stop the others. Unlike `probe_checkpoint`, this function does not look for the
    causes of a low accept length.

    Args:
        sources: The drafts. The folder of a training run stands for all its checkpoints.
        target: The model that the drafts were trained for: a folder or a Hub repository.
        ignore: The rules or rule families whose findings are ignored, as in `validate_checkpoint`.
        **options: The other keyword arguments of `probe_checkpoint`, except for `diagnose`.

    Raises:
        CannotCheckError: torch or transformers is not installed, or the target cannot be run.
        UsageError: An argument is invalid, or a draft does not exist.
    """
    if not (checkpoints := _checkpoints_in(as_list(sources))):
        raise UsageError("Give at least one draft to rank.")
    locations = locate_all(checkpoints, may_download=True, draft_config=options.pop("draft_config", None))
    if unknown := options.keys() - (_request.__kwdefaults__ or {}).keys():
        raise UsageError(f"rank_checkpoints has no argument {listing(sorted(unknown))}.")
    request = _request(target, diagnose=False, **options)
    ignore = ignored_rules(ignore)
    unmeasured = []

    @contextmanager
    def skip_on_error(source: str) -> Iterator[None]:
        try:
            yield
        except (InvalidCheckpointError, CannotCheckError) as error:
            is_broken = isinstance(error, InvalidCheckpointError)
            unmeasured.append(Unmeasured(source=source, broken=is_broken, reason=str(error)))

    drafts = []
    for location in locations:
        with skip_on_error(location.label):
            drafts.append(_validate(location, request, ignore))
    _require_torch()
    from eagle3_spec.commands.probe.measure import probe_several

    reports = probe_several(drafts, _with_steps(request, options.get("steps"), drafts), skip_on_error)
    return Ranking(ok=not unmeasured and all(report.ok for report in reports), reports=reports, unmeasured=unmeasured)


def _checkpoints_in(sources: list[SourceLike]) -> list[SourceLike]:
    """Replace each run folder with its checkpoints, and drop repeated sources."""
    checkpoints: list[SourceLike] = []
    for source in sources:
        is_path = isinstance(source, str | os.PathLike)  # `locate` rejects anything else
        checkpoints += (is_path and read_run_folder(os.fsdecode(source)).checkpoints) or [source]
    return list({str(checkpoint): checkpoint for checkpoint in checkpoints}.values())


def _request(
    target: SourceLike,
    *,
    diagnose: bool,
    prompts: SourceLike | None = None,
    hidden_states: SourceLike | None = None,
    steps: int | None = None,
    min_accept_length: float | None = None,
    device: str = "auto",
    dtype: str | None = None,
    trust_remote_code: bool = False,
    engine: str | None = None,
    captured_taps: Sequence[int] | None = None,
    max_new_tokens: int | None = None,
    regenerate: bool = False,
    sample: int | None = None,
    progress: Progress | None = None,
) -> Request:
    """Check the arguments, open the target and read the prompts."""
    check_device(device)
    steps = MAX_STEPS if steps is None else steps  # `_with_steps` sets the default, which depends on the drafts
    _check_numbers(steps, min_accept_length)
    check_choice("dtype", dtype, (None, *DTYPES))
    runs_target = hidden_states is None
    if not runs_target and (prompts is not None or max_new_tokens or regenerate or sample):
        raise UsageError(
            "--hidden-states cannot be combined with --prompts, --max-new-tokens, --regenerate or --sample. Captured "
            "files contain their own text."
        )
    opened_target = open_target(target)
    if runs_target and (container := opened_target.location.config_container):
        raise UsageError(
            f"The probe runs the target with transformers, so the target cannot be a {container.title}. Pass the "
            "target's Hugging Face checkpoint."
        )
    if runs_target and opened_target.location.config_name != CONFIG:
        raise UsageError(_NEEDS_WEIGHTS)
    return Request(
        target=opened_target,
        captured_taps=_check_captured_taps(captured_taps, not runs_target, opened_target.spec.layers),
        prompts=read_prompts(prompts, opened_target.spec.vocab_size, max_new_tokens, regenerate, sample),
        hidden_states=None if hidden_states is None else Path(hidden_states),
        steps=steps,
        diagnose=diagnose,
        min_accept_length=min_accept_length,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code is True,
        engine=None if engine is None else engine_key(engine),
        progress=progress or no_progress,
    )


def _with_steps(request: Request, steps: int | None, drafts: list[CheckResult]) -> Request:
    """Return the request with the user's number of steps, or else with the smallest default of these drafts."""
    steps = steps or min([MAX_STEPS, *(validated.draft.default_draft_tokens for validated in drafts)])
    _check_numbers(steps, request.min_accept_length)
    return replace(request, steps=steps)


def _validate(location: Location, request: Request, ignore: Iterable[str]) -> CheckResult:
    """Check the draft at depth values, and raise unless the probe can measure it."""
    if location.is_config_only:
        raise UsageError(_NEEDS_WEIGHTS)
    options = Options(
        "values",
        request.target,
        (request.engine,) if request.engine else (),
        report_verdicts=False,
        ignore=ignored_rules(ignore),
        progress=request.progress,
    )
    validated = check(location, options)
    validated.report.raise_for_errors()
    if rules := validated.errors_from(*RULES_NEEDED_TO_LOAD):
        raise CannotCheckError(
            f"The ignored error of {listing(rules)} prevents the draft from loading. Fix that error first."
        )
    if request.hidden_states and request.captured_taps is None and request.min_accept_length is not None:
        raise CannotCheckError(
            "Captured files do not record their layers, so passing --min-accept-length would not show that the draft's "
            "taps are correct. List the captured layers with --captured-taps, or remove --min-accept-length."
        )
    if not validated.draft.from_weights.uses_taps:
        raise CannotCheckError("The probe does not support a draft that reads no aux hidden states.")
    return validated


def _require_torch() -> None:
    try:
        import eagle3_spec.runtime  # noqa: F401
    except MissingPackageError as error:
        raise MissingPackageError(
            f"The probe needs torch, which cannot be imported ({error.__context__}). Install it with "
            '`pip install "torch>=2.10"`. Unless you use --hidden-states, install transformers and accelerate too.'
        ) from None


def _check_captured_taps(captured_taps: Sequence[int] | None, has_files: bool, target_layers: int) -> Taps | None:
    if (taps := checked_taps(captured_taps, any_order=True)) is None:
        return None
    if not has_files:
        raise UsageError("--captured-taps needs --hidden-states. Add --hidden-states, or remove --captured-taps.")
    if max(taps) > target_layers:
        raise UsageError(
            f"--captured-taps lists {show(taps)}, but the target has only {target_layers} layers. Check --target."
        )
    return taps


def _check_numbers(steps: int, minimum: float | None) -> None:
    if type(steps) is not int or not 1 <= steps <= MAX_STEPS:
        raise UsageError(f"steps must be an integer from 1 to {MAX_STEPS}, not {steps!r}.")
    if minimum is not None and not (isinstance(minimum, int | float) and 1 <= minimum <= steps + 1):
        raise UsageError(f"The minimum accept length must be from 1 to {steps + 1} (steps + 1), not {minimum!r}.")
