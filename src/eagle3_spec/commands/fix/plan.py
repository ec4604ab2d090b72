"""Work out the fixed draft, and check it before a byte of it is written."""

from dataclasses import dataclass

from eagle3_spec.commands.fix.config import ASK_FOR_TAPS, fix_config, taps_to_write
from eagle3_spec.commands.fix.overrides import Overrides
from eagle3_spec.commands.fix.planned import PlannedSource, plan_config, plan_files
from eagle3_spec.commands.fix.rewrite import OutputTensor, Refusal, Rewrite
from eagle3_spec.commands.fix.tensors import fix_tensors
from eagle3_spec.commands.fix.weights import drop_embedding, fc_order, reorder_fc
from eagle3_spec.engines import default_engines, engine_for
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.locate import Location
from eagle3_spec.report.validation import Report
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import CheckResult, check
from eagle3_spec.spec.draft import ComputeSettings, ascending, differences
from eagle3_spec.spec.tensors.table import EMBEDDING
from eagle3_spec.wording import listing, printable


@dataclass(frozen=True)
class Plan:
    files: PlannedSource
    changes: list[str]
    left_out: list[str]
    computation: ComputeSettings
    """What the copy must compute."""
    report: Report


def plan_fix(checked: CheckResult, engines: tuple[str, ...], stated: Overrides, label: str) -> Plan:
    """It raises `Refusal` if there is no such draft."""
    draft = checked.draft
    _require_fixable(checked, stated)
    order = fc_order(draft, stated)
    trained = ascending(order) if order else stated.taps
    outputs = {name: OutputTensor(tensor) for name, tensor in draft.stored_tensors.items()}
    broken = {item.explains for item in checked.draft_errors if item.explains}
    releases = [release for key in engines for release in engine_for(key).neighbours]
    if titles := [engine.title for engine in releases if engine.algorithm != draft.algorithm.name]:
        raise Refusal(f"It is not known how {titles[0]} loads {draft.algorithm.title} drafts.")
    rewrite = Rewrite(draft, releases, trained, broken, draft.parsed.data, outputs)
    taps = taps_to_write(rewrite)
    fix_config(rewrite, taps)
    if order:
        reorder_fc(rewrite, order)
    if stated.drop_embedding:
        drop_embedding(rewrite)
    is_config_only = draft.location.is_config_only
    computation = draft.from_weights.computation() | {"taps": taps}
    if not is_config_only:
        fix_tensors(rewrite)
    files = plan_config(rewrite) if is_config_only else plan_files(rewrite)
    options = Options(
        draft.location.header_depth,
        checked.options.target,
        engines,
        report_verdicts=False,
        ignore=checked.options.ignore,
    )
    report = verify(Location(label, files, is_config_only=is_config_only), options, computation)
    algorithm = draft.algorithm
    if not stated.taps and algorithm.id_lists(algorithm.read_config(rewrite.config)) != algorithm.id_lists(
        draft.parsed
    ):
        rewrite.changes.append("the taps were copied from the config (`eagle3-spec probe --diagnose` checks them)")
    if draft.contract not in (None, report.contract):
        rewrite.changes.append(f"contract: {draft.contract} → {report.contract} (as a result of the changes above)")
    return Plan(files, rewrite.changes, rewrite.left_out, computation, report)


def try_fix(checked: CheckResult, engines: tuple[str, ...], stated: Overrides) -> Plan | None:
    """The plan, or None if `fix` would refuse."""
    try:
        return plan_fix(checked, engines, stated, checked.draft.location.label)
    except (Refusal, FileFault, CannotCheckError):
        return None


def _require_fixable(checked: CheckResult, stated: Overrides) -> None:
    """Rewriting a draft could hide an error that `fix` does not mend, so any such error is a refusal."""
    draft = checked.draft
    if draft.unsupported:
        raise CannotCheckError(printable(draft.unsupported), checked.report)
    if container := draft.location.config_container:
        command = f"fix --engine {','.join(default_engines(container))}"
        raise Refusal(f"It writes no {container.title}. Run `{command}` on the checkpoint, and convert the copy.")
    checked.raise_if_undecided()
    if draft.location.is_config_only:
        is_readable = draft.has_config and not draft.parsed.unreadable
    else:
        is_readable = draft.has_layout and draft.parsed.unreadable <= {"architectures"}  # the tensors show the class
    reasons = []
    dropped = draft.layout.stored_names([EMBEDDING]) if is_readable and stated.drop_embedding else None
    for item in checked.draft_errors:
        if item.finding.tensors == dropped:
            continue
        if not (is_readable and item.fixable):
            reasons.append(f"{item.finding.message} {item.finding.hint}")
        elif item.fixable == "with --taps" and not stated.taps:
            reasons.append(f"{item.finding.message} {ASK_FOR_TAPS}")
    if not is_readable and not reasons:
        reasons.append("An error that is ignored keeps the draft from being read. Run it again without --ignore.")
    if reasons:
        raise Refusal(*reasons)


def verify(copy: Location, options: Options, computation: ComputeSettings) -> Report:
    """Check the copy like any other draft, and refuse it unless it is right."""
    checked = check(copy, options)
    checked.raise_if_undecided()
    reasons = [f"{item.finding.message} {item.finding.hint}" for item in checked.draft_errors] or [
        f"{engine_for(key).label} would still not serve it as intended: it {issue.reason}."
        for key in options.engines
        for issue in checked.judgements[key].blocking_issues
    ]
    if reasons:
        raise Refusal(*reasons)
    if changed := differences(computation, checked.draft.from_weights.computation()):
        raise Refusal(f"The copy would differ from the draft in {listing(changed)}. Please report this.")
    return checked.report
