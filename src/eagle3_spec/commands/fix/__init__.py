"""`fix`: write a copy of a draft that is right for the engines. It is planned, checked, written and checked again."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from eagle3_spec.checkpoint.target import open_target
from eagle3_spec.commands.arguments import checked_taps
from eagle3_spec.commands.fix.overrides import Overrides, SettingValues, check_settings, with_settings
from eagle3_spec.commands.fix.plan import Plan, plan_fix, try_fix, verify
from eagle3_spec.commands.fix.planned import PlannedSource
from eagle3_spec.commands.fix.rewrite import Refusal
from eagle3_spec.engines import DEFAULT_ENGINES, engine_keys
from eagle3_spec.errors import InvalidCheckpointError, UsageError
from eagle3_spec.io.changes import unchanged
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.locate import CONFIG, Location, SourceLike, locate
from eagle3_spec.io.output import new_folder, refuse_existing, write_new_file
from eagle3_spec.io.sources.base import Progress, no_progress
from eagle3_spec.io.sources.local import LocalSource
from eagle3_spec.report.fix import FixResult
from eagle3_spec.report.validation import Report
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import check
from eagle3_spec.rules.selection import ignored_rules
from eagle3_spec.wording import clip, printable

_IF_UNORDERED = "If fc really reads them in this order, add --reorder-fc."


def fix_checkpoint(
    source: SourceLike,
    out: SourceLike,
    target: SourceLike | None = None,
    engines: Iterable[str] = DEFAULT_ENGINES,
    taps: Sequence[int] | None = None,
    dry_run: bool = False,
    *,
    settings: SettingValues | None = None,
    reorder_fc: bool = False,
    drop_embedding: bool = False,
    ignore: Iterable[str] = (),
    progress: Progress | None = None,
) -> FixResult:
    """Write a copy of a draft that the engines serve as intended. The source is never changed.

    Args:
        source: The draft: a folder, a weights file in one, a lone config, or a Hub repository.
        out: A folder that does not exist yet. For a lone config, a name that ends in `.json` gives a file.
        target: The model that the draft is for: a folder, a Hub repository or a lone config.
        engines: The engines that must serve the copy. Only what one of them needs is changed.
        taps: The taps that the draft was trained on, if its config does not show them. Tap t is the target's
            hidden state after t layers.
        dry_run: Only work out the changes.
        settings: The trained values of `rope_theta`, `norm_before_residual` or `norm_output`, if the config has others,
            or a new `max_position_embeddings`.
        reorder_fc: `fc` reads the taps in the order given, so put its column blocks into the engines' ascending order.
        drop_embedding: Remove the stored embedding table, so that the engines use the target's.
        ignore: Rules or families whose findings do not count, as in `validate_checkpoint`.
        progress: Called during long work with the task's name, the work done and the total work.

    Raises:
        InvalidCheckpointError: The draft cannot be mended without a guess. Nothing is written.
        CannotCheckError: The draft could not be checked, or the copy could not be written.
        UsageError: An argument is wrong, or the source does not exist.
    """
    keys = engine_keys(engines) or DEFAULT_ENGINES
    stated = Overrides(checked_taps(taps, reorder_fc, _IF_UNORDERED), reorder_fc, drop_embedding)
    check_settings(settings or {})
    opened, location = None if target is None else open_target(target), locate(source, may_download=not dry_run)
    folder = _checked_output(location, out, stated)
    depth = location.default_depth if dry_run or location.is_config_only else "values"
    options = Options(
        depth, opened, keys, report_verdicts=False, ignore=ignored_rules(ignore), progress=progress or no_progress
    )
    location, changes = with_settings(location, settings or {})
    checked = check(location, options)
    try:
        with unchanged(location):
            plan = plan_fix(checked, keys, stated, str(folder))
        report = plan.report if dry_run else _write_checked(plan, location, folder, options)
    except (Refusal, FileFault) as refusal:
        reasons = [f"{refusal.message} {refusal.hint}"] if isinstance(refusal, FileFault) else list(refusal.args)
        alone = [key for key in keys if len(keys) > 1 and try_fix(checked, (key,), stated)]
        reasons += [f"With --engine {key} alone, it can be written." for key in alone]
        lines = ["Nothing was written, since fix never guesses:", *(f"  - {reason}" for reason in reasons)]
        raise InvalidCheckpointError("\n".join(map(printable, lines)), checked.report) from None
    report = report.model_copy(update={"folder": None if _is_file(location, folder) else str(folder.resolve())})
    return FixResult(written=not dry_run, changes=[*changes, *plan.changes], left_out=plan.left_out, report=report)


def _is_file(location: Location, out: Path) -> bool:
    return location.is_config_only and out.suffix == ".json"


def _checked_output(location: Location, out: SourceLike, stated: Overrides) -> Path:
    if location.is_config_only and (stated.reorder_fc or stated.drop_embedding):
        raise UsageError(f"{location.label} is a lone config. To change the weights, give the folder that holds them.")
    if not isinstance(out, str | os.PathLike) or re.search("\0|://", os.fsdecode(out)):
        raise UsageError(f"out must be the path of a new local folder, not {clip(repr(out))}.")
    folder = Path(os.path.expanduser(out))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    refuse_existing(folder)
    if location.folder and not location.is_config_only and folder.resolve().is_relative_to(location.folder):
        raise UsageError(f"{folder} lies inside the source, which is never written to. Name a folder beside it.")
    return folder


def _write_checked(plan: Plan, location: Location, out: Path, options: Options) -> Report:
    if _is_file(location, out):
        with unchanged(location):
            config = b"".join(plan.files.stream(CONFIG))
        write_new_file(out, config)
        return plan.report
    with new_folder(out, sum(map(plan.files.size, plan.files.parts))) as folder, unchanged(location):
        _write(plan.files, folder, options.progress)
        return verify(
            Location(str(out), LocalSource(folder), is_config_only=location.is_config_only), options, plan.computation
        )


def _write(files: PlannedSource, folder: Path, progress: Progress) -> None:
    done, total = 0, sum(map(files.size, files.parts))
    for name in files.parts:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            for chunk in files.stream(name):
                done += file.write(chunk)
                progress("Writing", done, total)
