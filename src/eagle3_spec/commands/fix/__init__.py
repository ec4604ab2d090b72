"""The `fix` command: write a copy of a draft that the engines serve correctly.

The copy is first planned in memory and validated (plan.py). It is then written, and validated again from disk.
"""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from eagle3_spec.checkpoint.target import open_target
from eagle3_spec.commands.arguments import checked_taps
from eagle3_spec.commands.fix.files import PlannedFiles
from eagle3_spec.commands.fix.overrides import Overrides, SettingValues, check_settings, with_settings
from eagle3_spec.commands.fix.plan import Plan, plan_fix, try_fix, validate_copy
from eagle3_spec.commands.fix.rewrite import Refusal
from eagle3_spec.engines import DEFAULT_ENGINES, engine_keys
from eagle3_spec.errors import InvalidCheckpointError, UsageError
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.locate import CONFIG, Location, SourceLike, locate, unchanged
from eagle3_spec.io.output import new_folder, refuse_existing, write_new_file
from eagle3_spec.io.sources.base import Progress, no_progress
from eagle3_spec.io.sources.local import LocalSource
from eagle3_spec.report.fix import FixResult
from eagle3_spec.report.validation import Report
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import CheckResult, check
from eagle3_spec.rules.selection import ignored_rules
from eagle3_spec.wording import clip, printable

_UNSORTED_TAPS_HINT = "Sort them, or add --reorder-fc if fc was trained on the taps in this order."


def fix_checkpoint(
    source: SourceLike,
    out: SourceLike,
    target: SourceLike | None = None,
    engines: Iterable[str] = DEFAULT_ENGINES,
    taps: Sequence[int] | None = None,
    dry_run: bool = False,
    *,
    draft_config: SourceLike | None = None,
    settings: SettingValues | None = None,
    reorder_fc: bool = False,
    drop_embedding: bool = False,
    ignore: Iterable[str] = (),
    progress: Progress | None = None,
) -> FixResult:
    """Write a copy of a draft that the engines serve as it was trained.

    It corrects config keys, tensor names, vocabulary maps and the weights' file format, but only where the files or
    your arguments show what is right. The weights' values change only with `reorder_fc` or `drop_embedding`. Files
    that a release does not need, such as optimizer states and logs, are not copied. The source is never changed.

    For a SpecForge training state, the copy is the export: it has the draft's weights in the trained dtype.

    Args:
        source: The draft: a checkpoint folder, a weights file in one, a config file, a Hub repository, or a SpecForge
            checkpoint. The folder of a SpecForge run stands for its newest checkpoint.
        out: The folder to create, which must not exist yet. If `source` is a config file, this may instead be a new
            file whose name ends in `.json`.
        target: The model that the draft was trained for: a folder, a config file or a Hub repository. It is required
            if the meaning of the draft's aux layer ids depends on the target's class.
        engines: The engines that must be able to serve the copy, such as `sglang` or `vllm@0.26.0`. A change that
            only another engine needs is not made.
        taps: The taps that the draft was trained on, if its config does not show them. For example, `[2, 30, 58]`
            means that the draft reads the target's hidden states after 2, 30 and 58 layers.
        dry_run: Return the list of changes without writing anything.
        draft_config: For a SpecForge training state, the config file that the run was started with. The default is
            the config.json in the checkpoint's folder, or else in the run's folder.
        settings: Config values to overwrite, such as the trained `rope_theta` or a new `max_position_embeddings`.
            `eagle3-spec fix --help` lists the keys.
        reorder_fc: Reorder the column blocks of `fc` into ascending order of taps, which the engines expect. Use it if
            the draft was trained on another order, and give `taps` in that order.
        drop_embedding: Remove the draft's embedding table, so that the engines use the target's.
        ignore: The rules or families whose findings do not count, as in `validate_checkpoint`.
        progress: A function that is called during long tasks, as `progress(task_name, done, total)`.

    Returns:
        The result. `changes` lists each change with its reason, `left_out` lists the files that were not copied, and
            `report` is the validation report of the copy.

    Raises:
        InvalidCheckpointError: The draft cannot be fixed without guessing, or an engine cannot serve it in any form.
            Nothing is written.
        CannotCheckError: The draft could not be checked, or the copy could not be written.
        UsageError: An argument is invalid, the source does not exist, or `out` exists already.
    """
    engines = engine_keys(engines) or DEFAULT_ENGINES
    overrides = Overrides(checked_taps(taps, reorder_fc, _UNSORTED_TAPS_HINT), reorder_fc, drop_embedding)
    check_settings(settings or {})
    opened_target = None if target is None else open_target(target)
    location = locate(source, may_download=not dry_run, draft_config=draft_config)
    out_path = _checked_output_path(location, out, overrides)
    options = Options(
        location.default_depth if dry_run or location.is_config_only else "values",
        opened_target,
        engines,
        report_verdicts=False,
        ignore=ignored_rules(ignore),
        progress=progress or no_progress,
    )
    location, setting_changes = with_settings(location, settings or {})
    result = check(location, options)
    try:
        with unchanged(location):
            plan = plan_fix(result, engines, overrides, str(out_path))
        report = plan.report if dry_run else _write_and_validate(plan, location, out_path, options)
    except (Refusal, FileFault) as refusal:
        raise InvalidCheckpointError(_refusal_message(refusal, result, overrides), result.report) from None
    folder = None if _writes_single_file(location, out_path) else str(out_path.resolve())
    return FixResult(
        written=not dry_run,
        changes=[*_chosen_checkpoint(location), *setting_changes, *plan.changes],
        left_out=plan.left_out,
        report=report.model_copy(update={"folder": folder}),
    )


def _is_newest_of_run(location: Location) -> bool:
    return location.is_training_state and bool(location.other_models)


def _chosen_checkpoint(location: Location) -> list[str]:
    """Say which checkpoint of a run is exported, if the user named the whole run."""
    if _is_newest_of_run(location):
        return [f"note: the copy is made from {Path(location.label).name}, the run's newest checkpoint"]
    return []


def _refusal_message(refusal: Refusal | FileFault, result: CheckResult, overrides: Overrides) -> str:
    """Return the reasons why nothing was written, and name any single engine for which `fix` would succeed."""
    reasons = [f"{refusal.message} {refusal.hint}"] if isinstance(refusal, FileFault) else list(refusal.args)
    if _is_newest_of_run(location := result.draft.location):
        reasons.append(
            f"fix chose {location.label}, the run's newest checkpoint. To export another one, give its folder."
        )
    if len(result.options.engines) > 1:
        reasons += [
            f"With --engine {key} alone, fix can write a copy."
            for key in result.options.engines
            if try_fix(result, (key,), overrides)
        ]
    lines = ["Nothing was written, because fix cannot make a correct copy:", *(f"  - {reason}" for reason in reasons)]
    return "\n".join(map(printable, lines))


def _writes_single_file(location: Location, out: Path) -> bool:
    return location.is_config_only and out.suffix == ".json"


def _checked_output_path(location: Location, out: SourceLike, overrides: Overrides) -> Path:
    if location.is_config_only and (overrides.reorder_fc or overrides.drop_embedding):
        raise UsageError(
            f"{location.label} is a config file without weights. To change the weights, give the folder that has them."
        )
    if not isinstance(out, str | os.PathLike) or re.search("\0|://", os.fsdecode(out)):
        raise UsageError(f"out must be the path of a new local folder, not {clip(repr(out))}.")
    path = Path(os.path.expanduser(out))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    refuse_existing(path)
    if location.folder and not location.is_config_only and path.resolve().is_relative_to(location.folder):
        raise UsageError(f"{path} is inside the source folder, which fix never changes. Choose a folder outside it.")
    return path


def _write_and_validate(plan: Plan, location: Location, out: Path, options: Options) -> Report:
    """Write the planned copy, and return its validation report. If either step fails, nothing is left at `out`."""
    if _writes_single_file(location, out):
        with unchanged(location):
            config = b"".join(plan.files.stream(CONFIG))
        write_new_file(out, config)
        return plan.report
    with new_folder(out, plan.files.total_size) as folder, unchanged(location):
        _write_files(plan.files, folder, options.progress)
        copy = Location(str(out), LocalSource(folder), is_config_only=location.is_config_only)
        return validate_copy(copy, options, plan.computation)


def _write_files(files: PlannedFiles, folder: Path, progress: Progress) -> None:
    total = files.total_size
    done = 0
    for name in files.parts:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            for chunk in files.stream(name):
                done += file.write(chunk)
                progress("Writing", done, total)
