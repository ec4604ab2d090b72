"""Recommend `fix` in the hints of `validate`. Each recommendation is first tried in memory, so that it always works."""

from functools import cache, partial

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.commands.fix.config import tap_count_in_weights
from eagle3_spec.commands.fix.overrides import Overrides
from eagle3_spec.commands.fix.plan import Plan, try_fix
from eagle3_spec.engines import DEFAULT_ENGINES
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.report.validation import Finding, Report
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import CheckResult, check
from eagle3_spec.spec.draft import Taps
from eagle3_spec.wording import lower_first

_MAX_TENSORS = 10_000  # each attempt reads every header again, and no real draft has this many tensors


def with_fix_advice(result: CheckResult) -> Report:
    """Return the report, with a `fix` command at the start of the hint of each finding that `fix` can correct."""
    report = result.report
    options = result.options
    location = result.draft.location
    fixable = [recorded for recorded in result.found if recorded.fixable and recorded.finding in report.findings]
    if not fixable or not _is_worth_trying(result):
        return report
    try:  # `fix` has none of validate's other options, so check the draft again as `fix` would see it
        as_fix_sees_it = check(
            location, Options(location.header_depth, options.target, report_verdicts=False, ignore=options.ignore)
        )
    except CannotCheckError:
        return report
    cached_try_fix = cache(partial(try_fix, as_fix_sees_it))
    # If any error needs --taps, `fix` refuses to run without it, so every recommended command must have it.
    an_error_needs_taps = any(error.fixable == "with --taps" for error in as_fix_sees_it.draft_errors)
    findings = list(report.findings)
    for recorded in fixable:
        finding = recorded.finding
        needs_taps = an_error_needs_taps or recorded.fixable == "with --taps"
        overrides = Overrides(_placeholder_taps(result.draft) if needs_taps else None)
        for engines in _engine_flags_to_try(finding, options):
            if _resolves(cached_try_fix(engines or DEFAULT_ENGINES, overrides), finding):
                rest = recorded.hint_after_fix
                if rest is None:
                    rest = f"Alternatively, {lower_first(finding.hint)}"
                hint = f"{_advice(engines, needs_taps, result)} {rest.strip()}".strip()
                findings[findings.index(finding)] = finding.model_copy(update={"hint": hint})
                break
    return report.model_copy(update={"findings": findings})


def _is_worth_trying(result: CheckResult) -> bool:
    draft = result.draft
    is_readable = draft.has_layout or (draft.location.is_config_only and draft.has_config)
    # `fix` refuses a draft with bad values. `try_fix` does not read the values, so it would wrongly succeed.
    has_bad_values = any(error.depth == "values" for error in result.draft_errors)
    return is_readable and not has_bad_values and len(draft.tensors) <= _MAX_TENSORS


def _engine_flags_to_try(finding: Finding, options: Options) -> list[tuple[str, ...]]:
    """Return the values of `fix --engine` to try, best first. An empty tuple means that the flag is omitted."""
    if finding.engine:
        return [(finding.engine,)]
    if options.engines:
        return [options.engines]
    return [(), *((key,) for key in DEFAULT_ENGINES)]


def _placeholder_taps(draft: Checkpoint) -> Taps:
    """Return taps that every engine accepts. They stand in for the trained taps, which only the user knows."""
    return tuple(range(2, 2 + tap_count_in_weights(draft)))


def _resolves(plan: Plan | None, finding: Finding) -> bool:
    """Return whether the planned copy has no error or warning from this finding's rule."""
    return plan is not None and not any(
        remaining.rule == finding.rule and remaining.severity != "note" for remaining in plan.report.findings
    )


def _advice(engines: tuple[str, ...], needs_taps: bool, result: CheckResult) -> str:
    words = ["eagle3-spec fix DRAFT COPY"]
    if result.draft.location.draft_config:
        words.append("--draft-config CONFIG")
    if result.options.target:
        words.append("--target TARGET")
    if engines:
        words.append(f"--engine {','.join(engines)}")
    if needs_taps:
        words.append("--taps A,B,C")
    ignored = (recorded.finding for recorded in result.found if recorded.ignored)
    if ignored_rules := dict.fromkeys(finding.rule for finding in ignored if finding.severity == "error"):
        words.append(f"--ignore {','.join(ignored_rules)}")
    taps = ", where A,B,C are the taps that the draft was trained on" if needs_taps else ""
    return f"Write a corrected copy with `{' '.join(words)}`{taps}."
