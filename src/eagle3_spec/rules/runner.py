"""The one pipeline: the rules check the draft, the engines read it, and the last rules report their verdicts."""

from dataclasses import dataclass, field, replace
from itertools import islice

from eagle3_spec.checkpoint.draft import Blocked, Checkpoint
from eagle3_spec.engines import default_engines, engine_for
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import Issue
from eagle3_spec.engines.judge import Case, Judgement, judge
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.changes import unchanged
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.locate import Location
from eagle3_spec.report.validation import SEVERITIES, Finding, Report, Skip, reaches
from eagle3_spec.rules.catalog import rules_for
from eagle3_spec.rules.context import Options, RecordedFinding, Run, Skipped
from eagle3_spec.rules.families.engines import engine_verdict
from eagle3_spec.rules.findings import record
from eagle3_spec.rules.registry import Rule
from eagle3_spec.rules.selection import exclusion
from eagle3_spec.wording import count, listing, printable

_MAX_FINDINGS = 100


@dataclass(kw_only=True)
class CheckResult(Run):
    """A finished run. The commands build their results from it."""

    report: Report

    @property
    def draft_errors(self) -> list[RecordedFinding]:
        """The errors in the draft itself, which do not depend on the engines that were named."""
        return [item for item in self.errors if not item.family.needs_verdicts]

    def raise_if_undecided(self) -> None:
        if self.report.incomplete and not self.report.failures:
            raise CannotCheckError(printable(self.report.incomplete), self.report)


@dataclass
class _Outcome:
    findings: list[Finding] = field(default_factory=list)
    skip: Skip | None = None
    blocked: bool = False
    failure: str | None = None
    """Why the rule could not be carried out, such as a lost connection."""


def check(location: Location, options: Options) -> CheckResult:
    with unchanged(location, options.target.location if options.target else None):
        return _check(location, options)


def _check(location: Location, options: Options) -> CheckResult:
    draft = Checkpoint(location, reaches(options.depth, "structure"), options.target)
    _ = draft.faults  # read the headers now, so that a network failure is raised once and at the start
    run = Run(draft, options)
    rules = [
        rule for rule in rules_for(draft.algorithm).values() if options.report_verdicts or rule is not engine_verdict
    ]
    outcomes = {rule.slug: _apply(rule, run) for rule in rules if not rule.family.needs_verdicts}
    failure = _judge(run)
    outcomes |= {rule.slug: _apply(rule, run) for rule in rules if rule.family.needs_verdicts}
    if options.report_verdicts and exclusion(engine_verdict, options) is None:
        outcomes = {slug: _without(run.restated, outcome) for slug, outcome in outcomes.items()}
    return CheckResult(draft, options, run.found, run.judgements, report=_report(run, outcomes, failure))


def _apply(rule: Rule, run: Run) -> _Outcome:
    outcome, excluded, skipped = _Outcome(), exclusion(rule, run.options), None
    found: list[RecordedFinding] = []
    try:
        if not reaches(run.options.depth, rule.depth):
            raise Skipped("depth", f"needs depth {rule.depth}")
        if causes := run.errors_from(*rule.after):
            raise Blocked(f"{listing(causes)} failed")
        for problem in islice(rule.check(run), _MAX_FINDINGS):
            found.append(record(rule, problem, run))
        if len(found) == _MAX_FINDINGS:
            raise Skipped("cut-short", f"stopped after {_MAX_FINDINGS} findings")
    except Skipped as reason:
        skipped = reason
    except Blocked as reason:
        skipped, outcome.blocked = Skipped("blocked", str(reason)), True
    except (CannotCheckError, FileFault) as error:  # a FileFault at this point means that a file changed meanwhile
        skipped, outcome.failure = Skipped("failed", "could not be carried out"), str(error)
    run.found += found
    if excluded is None:
        outcome.findings = [item.finding for item in found]
        outcome.skip = Skip(rule=rule.slug, reason=str(skipped), kind=skipped.kind) if skipped else None
        return outcome
    if excluded.kind == "unselected" and (counted := [item.finding for item in found if not item.unselected]):
        return _Outcome(counted)
    hidden = f", with {count(len(found), 'finding')}" if found else ""
    skip = Skip(rule=rule.slug, reason=f"{excluded}{hidden}", kind=excluded.kind)
    # If the forward pass could not run, the report is incomplete even when its rule is ignored.
    return replace(outcome, skip=skip) if rule.depth == "forward" else _Outcome(skip=skip)


def _without(restated: list[Finding], outcome: _Outcome) -> _Outcome:
    left = [finding for finding in outcome.findings if finding not in restated]
    if outcome.findings and not left:
        return _Outcome(skip=Skip(rule=outcome.findings[0].rule, reason="engine-verdict reports it", kind="explained"))
    return replace(outcome, findings=left)


def _judge(run: Run) -> str | None:
    """Let each engine read the draft, independently of the others. Return the reason if a file could not be read."""
    container = run.draft.location.config_container
    keys = (*default_engines(container), *default_engines(run.draft.target_container or container))
    engines = {key: engine_for(key) for key in (*keys, *run.options.engines)}
    effects, has_errors = tuple(item.effect for item in run.found if item.effect), bool(run.errors)
    flags = Flags(tp=run.options.tp, draft_tokens=run.options.draft_tokens)
    case = Case(run.draft, effects, has_errors, flags, run.options.command)
    try:
        for key, engine in engines.items():
            run.judgements[key] = judge(engine, case)
    except (CannotCheckError, FileFault) as error:
        issues = [Issue("unknown", "cannot be judged, because a file could not be read")]
        run.judgements = {key: Judgement(engine, issues, issues, None, has_errors) for key, engine in engines.items()}
        return str(error)
    return None


def _report(run: Run, outcomes: dict[str, _Outcome], failure: str | None) -> Report:
    draft, options = run.draft, run.options
    findings = [finding for outcome in outcomes.values() for finding in outcome.findings]
    failed = any(finding.fails(options.fail_on) for finding in findings)
    incomplete = draft.unsupported or failure or _incomplete(run, outcomes, failed)
    ok = not failed and not incomplete
    return Report(
        source=draft.location.label,
        folder=str(draft.location.folder or "") or None,
        revision=draft.source.revision,
        ok=ok,
        passed_for=[key for key in run.gating_engines if ok and run.judgements[key].serves_with_flags],
        depth=options.depth,
        fail_on=options.fail_on,
        incomplete=incomplete,
        contract=draft.contract,
        dialect=draft.parsed.trainer_format.name if draft.has_config else None,
        parameters=draft.parameters,
        findings=sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)),
        passed=[slug for slug, outcome in outcomes.items() if not outcome.findings and not outcome.skip],
        skipped=[outcome.skip for outcome in outcomes.values() if outcome.skip],
        forward=run.forward,
        head_evidence=run.head_evidence,
        target=options.target.location.label if options.target else None,
        engines={key: judgement.verdict() for key, judgement in run.judgements.items()},
    )


def _incomplete(run: Run, outcomes: dict[str, _Outcome], failed: bool) -> str | None:
    if run.draft.location.is_config_only and run.options.depth != "config":
        return f"Depth {run.options.depth} needs weights, and this is a lone config. Give the draft's folder."
    if failure := next((outcome.failure for outcome in outcomes.values() if outcome.failure), None):
        return failure
    if failed:
        return None
    if blocked := [slug for slug, outcome in outcomes.items() if outcome.blocked]:
        return f"{listing(blocked)} could not run because of an error that is ignored or not selected. Mend that error."
    if all(outcome.skip for outcome in outcomes.values()):
        return "None of the selected rules could run in full. Give the --depth or --target that they need."
    return None
