"""Advise `fix` in a finding only after trying it, so that the advice is given exactly where it works."""

from functools import cache, partial

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.commands.fix.config import aux_states
from eagle3_spec.commands.fix.overrides import Overrides
from eagle3_spec.commands.fix.plan import try_fix
from eagle3_spec.engines import DEFAULT_ENGINES
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.report.validation import Report
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import CheckResult, check
from eagle3_spec.spec.draft import Taps
from eagle3_spec.wording import listing

_MAX_TRIED_TENSORS = 10_000  # each trial reads every header again, and no real draft has so many


def with_fix_advice(checked: CheckResult) -> Report:
    """The report, with a sentence added to the hint of each finding that `fix` mends."""
    report, options, location = checked.report, checked.options, checked.draft.location
    fixable = [item for item in checked.found if item.fixable and item.finding in report.findings]
    # The trials do not read the values again, and `fix` mends no fault in them.
    bad_values = any(item.depth == "values" for item in checked.draft_errors)
    is_read = checked.draft.has_layout or (location.is_config_only and checked.draft.has_config)
    if not fixable or bad_values or not is_read or len(checked.draft.tensors) > _MAX_TRIED_TENSORS:
        return report
    try:  # `fix` takes none of validate's other options, so it sees the draft without them
        source = check(
            location, Options(location.header_depth, options.target, report_verdicts=False, ignore=options.ignore)
        )
    except CannotCheckError:
        return report
    trial = cache(partial(try_fix, source))
    error_needs_taps = any(item.fixable == "with --taps" for item in source.draft_errors)
    findings = list(report.findings)
    for item in fixable:
        finding = item.finding
        named = (finding.engine,) if finding.engine else options.engines
        taps = _example_taps(checked.draft) if error_needs_taps or item.fixable == "with --taps" else None
        for engines in [named] if named else [(), *((key,) for key in DEFAULT_ENGINES)]:
            plan = trial(engines or DEFAULT_ENGINES, Overrides(taps))
            if plan and finding.rule not in {left.rule for left in plan.report.findings if left.severity != "note"}:
                hint = f"{finding.hint} {_advice(engines, taps is not None, checked)}"
                findings[findings.index(finding)] = finding.model_copy(update={"hint": hint})
                break
    return report.model_copy(update={"findings": findings})


def _example_taps(draft: Checkpoint) -> Taps:
    """Only the user knows the trained taps. These stand in for them, since every engine can be given them."""
    return tuple(range(2, 2 + aux_states(draft)))


def _advice(engines: tuple[str, ...], needs_taps: bool, checked: CheckResult) -> str:
    flags = (f" --engine {','.join(engines)}" if engines else "") + (" --taps A,B,C" if needs_taps else "")
    inputs = ["the trained taps"] if needs_taps else []
    inputs += ["the same --target"] if checked.options.target else []
    inputs += (
        ["the same --ignore"]
        if any(item.ignored and item.finding.severity == "error" for item in checked.found)
        else []
    )
    given = f", given {listing(inputs)}," if inputs else ""
    return f"`eagle3-spec fix{flags}`{given} writes a copy without this fault."
