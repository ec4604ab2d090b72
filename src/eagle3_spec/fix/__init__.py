"""Write a new folder that is right for the engines named: plan, verify, stream, verify, rename."""

from dataclasses import dataclass, replace
from pathlib import Path

from eagle3_spec.checkpoint import Checkpoint
from eagle3_spec.engines.taps import Taps
from eagle3_spec.errors import CannotCheckError, InvalidCheckpointError, UsageError
from eagle3_spec.fix.config import DERIVABLE, mend_config
from eagle3_spec.fix.draft import Piece, Refusal, Rewrite
from eagle3_spec.fix.planned import PlannedSource, plan_files
from eagle3_spec.fix.tensors import mend_tensors
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.locate import Location
from eagle3_spec.io.output import new_folder, refuse_existing
from eagle3_spec.io.source import LocalSource, Source
from eagle3_spec.report import Depth, Finding, Report
from eagle3_spec.rules import Options
from eagle3_spec.rules.run import Run
from eagle3_spec.rules.runner import complete
from eagle3_spec.rules.selection import VERDICTS_APART
from eagle3_spec.spec.dialects import IDS_KEY
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.frequencies import amplitude, frequencies
from eagle3_spec.spec.pointers import ABSENT, lookup
from eagle3_spec.wording import printable

# Errors that fix can mend, or that the check of its result will meet again. Rewriting could hide any other.
_MENDABLE = ("config-syntax", "number-type", "architecture", "tensor-prefix", "map-absolute", "map-dtype")
_MENDED_BY_TAPS = ("aux-ids", "target-taps")


@dataclass(frozen=True)
class Fixed:
    changes: list[str]
    report: Report
    """On the result."""


def fix_checkpoint(location: Location, out: Path, options: Options, taps: Taps | None, dry_run: bool) -> Fixed:
    """`options` gives the target, the engines, and the depth to which the source is checked."""
    _check_places(location, out)
    run = Run(Checkpoint(location, with_weights=True), options)
    _require_mendable(run, _checked(run), taps)
    weights = run.checkpoint.weights
    assert weights is not None
    pieces = {name: Piece(tensor) for name, tensor in weights.tensors.items()}
    rewrite = Rewrite(run.case, options.engines, run.parsed.data, pieces)
    try:
        mend_config(rewrite, taps)
        mend_tensors(rewrite)
        planned = plan_files(rewrite)
        report = _verify(planned, str(out), options, "structure", run.layout.spec)
        if not dry_run:
            with new_folder(out, sum(map(planned.size, planned.files))) as folder:
                _write(planned, folder, options)
                report = _verify(LocalSource(folder), str(out), options, "values", run.layout.spec)
    except Refusal as refusal:
        raise _refused([str(refusal)]) from None
    except FileFault as fault:
        raise _refused([f"{fault.message} {fault.hint}"]) from None
    return Fixed(rewrite.changes, report.model_copy(update={"folder": str(out.resolve())}))


def _check_places(location: Location, out: Path) -> None:
    if location.lone_config:
        raise UsageError(f"{location.label} is a lone config. fix needs the folder that holds the weights.")
    refuse_existing(out)
    if location.folder and out.resolve().is_relative_to(location.folder):
        raise UsageError(f"{out} lies inside the source, which is never written to. Name a folder beside it.")


def _checked(run: Run) -> Report:
    report = complete(run, VERDICTS_APART)
    if run.checkpoint.uncovered or (report.incomplete and not report.failures):
        raise CannotCheckError(printable(report.incomplete or ""), report)
    return report


def _refused(reasons: list[str]) -> InvalidCheckpointError:
    lines = ["Nothing was written, since fix never guesses:", *(f"  - {reason}" for reason in reasons)]
    return InvalidCheckpointError("\n".join(map(printable, lines)))


def _require_mendable(run: Run, report: Report, taps: Taps | None) -> None:
    readable = run.checkpoint.layout is not None and not run.parsed.unreadable
    if lasting := [item for item in report.failures if not (readable and _is_mendable(run, item, taps))]:
        raise _refused([f"{item.message} {item.hint}" for item in lasting])


def _is_mendable(run: Run, finding: Finding, taps: Taps | None) -> bool:
    layout = run.layout
    if finding.rule == "weights-imply":  # a value that is absent, not one that contradicts the weights
        absent = {
            item.field
            for item in layout.implied
            if lookup(run.parsed.data, run.declared.place(item.field)) in (ABSENT, None)
        }
        return all(item.field in absent and item.field in DERIVABLE and not item.rivals for item in layout.implied)
    if finding.rule == "tensor-name":  # a known spelling, not a guess from a shape
        return not layout.misnamed and not layout.doubles
    if finding.rule == "config-field":  # every field could be read, as "4096" can
        return True
    about_ids = finding.rule in _MENDED_BY_TAPS or (finding.pointer or "").endswith(IDS_KEY)
    return finding.rule in _MENDABLE or (about_ids and taps is not None)


def _verify(source: Source, label: str, options: Options, depth: Depth, meant: DraftSpec) -> Report:
    run = Run(Checkpoint(Location(label, source), with_weights=True), replace(options, depth=depth))
    report = _checked(run)
    reasons = [f"{item.message} {item.hint}" for item in report.failures] or [
        f"{judgement.engine.label} would still not serve it as intended: {issue.reason}."
        for judgement in map(run.judgements.__getitem__, options.engines)
        for issue in judgement.obstacles
    ]
    if reasons:
        serving = [key for key in options.engines if not report.failures and not run.judgements[key].obstacles]
        raise _refused(reasons + [f"With --engine {key} alone, it can be written." for key in serving])
    if _function(run.layout.spec) != _function(meant):
        raise _refused(["The rewritten config would mean another draft. Please report this."])
    # Every obstacle has been ruled out, and the verdicts show what a launch flag must mend.
    return report.model_copy(update={"skipped": [skip for skip in report.skipped if skip.rule != "engine-verdict"]})


def _function(spec: DraftSpec) -> tuple[object, ...]:
    """The settings that change what a draft computes, and that no shape would betray."""
    rope = spec.rope
    settings = (spec.norm_output, spec.norm_before_residual, spec.rms_norm_eps, spec.logit_scale, dict(spec.windows))
    return (*settings, spec.num_attention_heads, frequencies(rope, spec.rotary_width, 1), amplitude(rope))


def _write(planned: PlannedSource, folder: Path, options: Options) -> None:
    done, total = 0, sum(map(planned.size, planned.files))
    for name in planned.files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            for chunk in planned.stream(name):
                done += file.write(chunk)
                options.progress("Writing", done, total)
