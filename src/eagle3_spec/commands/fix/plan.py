"""Plan the fixed copy of a draft in memory, and validate it before anything is written."""

from dataclasses import dataclass, replace

from eagle3_spec.commands.fix.config import ASK_FOR_TAPS, fix_config, taps_to_write
from eagle3_spec.commands.fix.files import PlannedFiles, plan_files
from eagle3_spec.commands.fix.overrides import Overrides, drop_embedding, reorder_fc, taps_in_fc_order
from eagle3_spec.commands.fix.rewrite import EngineRefusal, OutputTensor, Refusal, Rewrite
from eagle3_spec.commands.fix.tensors import fix_tensors
from eagle3_spec.engines import default_engines, engine_for
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.locate import Location
from eagle3_spec.report.validation import Report
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import CheckResult, check
from eagle3_spec.spec.draft import ComputeSettings, Taps, ascending, differences
from eagle3_spec.spec.tensors.table import EMBEDDING
from eagle3_spec.wording import listing, printable, show


@dataclass(frozen=True)
class Plan:
    """A fixed copy that has passed validation in memory, and is ready to be written."""

    files: PlannedFiles
    changes: list[str]
    left_out: list[str]
    computation: ComputeSettings
    """The settings that the copy must have in order to compute the same as the trained draft."""
    report: Report


def plan_fix(result: CheckResult, engines: tuple[str, ...], overrides: Overrides, label: str) -> Plan:
    """Plan a copy that these engines serve correctly, or raise `Refusal`. `label` names the copy in its report."""
    draft = result.draft
    is_config_only = draft.location.is_config_only
    overrides = _with_recorded_taps(result, overrides)
    _require_fixable(result, overrides)
    unsorted_taps = taps_in_fc_order(draft, overrides) if overrides.reorder_fc else None
    rewrite = _start_rewrite(result, engines, ascending(unsorted_taps) if unsorted_taps else overrides.taps)

    taps = taps_to_write(rewrite)
    fix_config(rewrite, taps)
    if unsorted_taps:
        reorder_fc(rewrite, unsorted_taps)
    if overrides.drop_embedding:
        drop_embedding(rewrite)
    if not is_config_only:
        fix_tensors(rewrite)
    files = plan_files(rewrite)

    computation = draft.from_weights.computation() | {"taps": taps}
    options = Options(
        draft.location.header_depth, result.options.target, engines, report_verdicts=False, ignore=result.options.ignore
    )
    report = validate_copy(Location(label, files, is_config_only=is_config_only), options, computation)

    id_lists = draft.algorithm.id_lists
    if not overrides.taps and id_lists(draft.algorithm.read_config(rewrite.config)) != id_lists(draft.parsed):
        rewrite.changes.append(
            "note: the new layer ids come from the original config; `eagle3-spec probe --diagnose` checks that "
            "training used them"
        )
    if draft.contract not in (None, report.contract):
        rewrite.changes.append(
            f"note: eagle3-spec's config schema has two versions, and the copy fits {report.contract} instead of "
            f"{draft.contract}. This matters only if you use `validate --contract v1`"
        )
    return Plan(files, rewrite.changes, rewrite.left_out, computation, report)


def try_fix(result: CheckResult, engines: tuple[str, ...], overrides: Overrides) -> Plan | None:
    """Return the plan, or None if `fix` would refuse."""
    try:
        return plan_fix(result, engines, overrides, result.draft.location.label)
    except (Refusal, FileFault, CannotCheckError):
        return None


def _with_recorded_taps(result: CheckResult, overrides: Overrides) -> Overrides:
    """Use the taps that a training state records, and refuse any other taps from the user."""
    draft = result.draft
    record = draft.training_record if draft.has_config else None
    taps = draft.algorithm.recorded_taps(record, draft.target) if record else None
    if taps is None or {"trained-taps", "training"} & set(result.options.ignore):
        return overrides
    if overrides.taps and ascending(overrides.taps) != taps:
        raise Refusal(f"--taps is {show(overrides.taps)}, but the run captured the taps {show(taps)}. Remove --taps.")
    return replace(overrides, taps=overrides.taps or taps)


def _require_fixable(result: CheckResult, overrides: Overrides) -> None:
    """Refuse a draft that has an error which `fix` cannot correct, because rewriting the draft could hide the error."""
    draft = result.draft
    if draft.unsupported:
        raise CannotCheckError(printable(draft.unsupported), result.report)
    if container := draft.location.config_container:
        command = f"fix --engine {','.join(default_engines(container))}"
        raise Refusal(
            f"fix cannot write a {container.title}. Run `{command}` on the original checkpoint, and convert the copy."
        )
    result.raise_if_undecided()
    if draft.location.is_config_only:
        is_readable = draft.has_config and not draft.parsed.invalid_keys
    else:
        is_readable = draft.has_layout and draft.parsed.invalid_keys <= {"architectures"}  # the tensors show the class
    dropped_tensors = draft.layout.stored_names([EMBEDDING]) if is_readable and overrides.drop_embedding else None
    reasons = []
    for error in result.draft_errors:
        if error.finding.tensors == dropped_tensors:  # the copy will not have the faulty embedding table
            continue
        if not (is_readable and error.fixable):
            reasons.append(f"{error.finding.message} {error.finding.hint}")
        elif error.fixable == "with --taps" and not overrides.taps:
            reasons.append(f"{error.finding.message} {ASK_FOR_TAPS}")
    if not is_readable and not reasons:
        reasons.append("The draft cannot be read because of an ignored error. Run fix without --ignore to see it.")
    if reasons:
        raise Refusal(*reasons)


def _start_rewrite(result: CheckResult, engines: tuple[str, ...], requested_taps: Taps | None) -> Rewrite:
    """Return a `Rewrite` that still has the source's config and tensors."""
    draft = result.draft
    # For a version that is not known, the copy must work in the known releases before and after it.
    releases = [release for key in engines for release in engine_for(key, draft.algorithm).neighbours]
    for release in releases:
        if not release.can_check(draft.algorithm):
            raise Refusal(f"eagle3-spec does not know how {release.label} loads {draft.algorithm.title} drafts.")
    return Rewrite(
        draft=draft,
        engines=releases,
        requested_taps=requested_taps,
        error_topics={error.engine_topic for error in result.draft_errors if error.engine_topic},
        config=draft.parsed.data,
        tensors={name: OutputTensor(tensor) for name, tensor in draft.stored_tensors.items()},
    )


def validate_copy(copy: Location, options: Options, computation: ComputeSettings) -> Report:
    """Return the copy's report. Refuse if the copy has an error, fails in an engine, or computes something else."""
    result = check(copy, options)
    result.raise_if_undecided()
    if reasons := [f"{error.finding.message} {error.finding.hint}" for error in result.draft_errors]:
        raise Refusal(*reasons)
    issues = [
        (engine_for(key).label, issue.reason)
        for key in options.engines
        for issue in result.engine_results[key].blocking_issues
    ]
    if issues:
        raise EngineRefusal(issues)
    if changed := differences(computation, result.draft.from_weights.computation()):
        raise Refusal(f"The copy would differ from the original in {listing(changed)}. Please report this as a bug.")
    return result.report
