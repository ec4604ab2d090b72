"""Check a draft: run the rules, get each engine's verdict, run the rules that need those, and build the report."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from eagle3_spec.checkpoint.draft import Blocked, Checkpoint
from eagle3_spec.checkpoint.model_names import is_hub_id
from eagle3_spec.engines import default_engines, engine_for
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import Effect, Issue
from eagle3_spec.engines.verdicts import CheckInputs, EngineResult, check_engine
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.locate import Location, unchanged
from eagle3_spec.report.validation import SEVERITIES, Finding, Report, Skip, reaches, severity_counts
from eagle3_spec.rules.catalog import rules_for
from eagle3_spec.rules.context import Options, RecordedFinding, Run, Skipped
from eagle3_spec.rules.families.card import FAMILY as CARD_FAMILY
from eagle3_spec.rules.families.engines import engine_verdict
from eagle3_spec.rules.families.training import FAMILY as TRAINING_FAMILY
from eagle3_spec.rules.registry import Problem, Rule
from eagle3_spec.rules.selection import exclusion, is_ignored, is_unselected
from eagle3_spec.spec.paths import dotted, pointer
from eagle3_spec.wording import clip, listing, printable

_MAX_FINDINGS_PER_RULE = 100
_MAX_TENSORS_PER_FINDING = 1000
# How a verdict describes a finding's effect. Each phrase follows the engine's name.
_EFFECT_REASONS: dict[Effect, str] = {
    "fails": "crashes on the error in {}",
    "degrades": "does not notice the error in {}",
    "unknown": "cannot be checked because of a problem in {}",
    "unreadable": "cannot be checked because of a problem in {}",
}


@dataclass(kw_only=True)
class CheckResult(Run):
    """A finished run and its report. The commands build their own results from it."""

    report: Report

    @property
    def draft_errors(self) -> list[RecordedFinding]:
        """The errors in the draft itself, which do not depend on the choice of engines."""
        return [error for error in self.errors if not error.family.needs_verdicts]

    def raise_if_undecided(self) -> None:
        """Raise CannotCheckError if the draft has not failed, but the check could not be completed."""
        if self.report.incomplete and not self.report.failures:
            raise CannotCheckError(printable(self.report.incomplete), self.report)


@dataclass
class _Outcome:
    """One rule's part of the report. The rule passed if it has no findings and no skip."""

    findings: list[Finding] = field(default_factory=list)
    skip: Skip | None = None
    blocked: bool = False
    """Whether an error from another rule kept this rule from finishing."""
    failure: str | None = None
    """Any other cause that kept the rule from finishing, such as a lost connection."""


def check(location: Location, options: Options) -> CheckResult:
    """Run every rule of the draft's algorithm on the draft at this location."""
    with unchanged(location, options.target.location if options.target else None):
        draft = Checkpoint(location, reaches(options.depth, "structure"), options.target)
        _ = draft.faults  # read the headers now, so that a network failure is raised once, at the start
        run = Run(draft, options)
        rules = list(rules_for(draft.algorithm).values())
        if not options.report_verdicts:
            rules = [rule for rule in rules if rule is not engine_verdict and rule.family is not CARD_FAMILY]
        outcomes = {rule.slug: _run_rule(rule, run) for rule in rules if not rule.family.needs_verdicts}
        read_failure = _check_engines(run)
        outcomes |= {rule.slug: _run_rule(rule, run) for rule in rules if rule.family.needs_verdicts}
        if options.report_verdicts and exclusion(engine_verdict, options) is None:
            outcomes = {slug: _without_restated(outcome, run.restated) for slug, outcome in outcomes.items()}
        report = _build_report(run, outcomes, read_failure)
        return CheckResult(draft, options, run.found, run.engine_results, report=report)


def _run_rule(rule: Rule, run: Run) -> _Outcome:
    """Run one rule, add all its findings to the run, and return what the report should show."""
    outcome = _Outcome()
    records: list[RecordedFinding] = []
    try:
        if not reaches(run.options.depth, rule.depth):
            raise Skipped("depth", f"needs --depth {rule.depth}")
        if failed_rules := run.errors_from(*rule.after):
            raise Blocked(f"{listing(failed_rules)} failed")
        for problem in islice(rule.check(run), _MAX_FINDINGS_PER_RULE):
            records.append(_record(rule, problem, run))
        if len(records) == _MAX_FINDINGS_PER_RULE:
            raise Skipped("cut-short", f"stopped after {_MAX_FINDINGS_PER_RULE} findings")
    except Skipped as reason:
        outcome.skip = Skip(rule=rule.slug, reason=str(reason), kind=reason.kind)
    except Blocked as reason:
        outcome.skip = Skip(rule=rule.slug, reason=str(reason), kind="blocked")
        outcome.blocked = True
    except (CannotCheckError, FileFault) as error:  # a FileFault here means that a file changed during the check
        outcome.skip = Skip(rule=rule.slug, reason="could not be completed", kind="failed")
        outcome.failure = str(error)
    run.found += records

    excluded = exclusion(rule, run.options)
    if excluded is None:
        outcome.findings = [record.finding for record in records]
        return outcome
    # --select can leave out a rule and still cover some of its findings, through `Family.keys`.
    at_selected_keys = [record.finding for record in records if not record.unselected]
    if excluded.kind == "unselected" and at_selected_keys:
        return _Outcome(at_selected_keys)
    hidden_counts = f", with {severity_counts(record.finding for record in records)}" if records else ""
    skip = Skip(rule=rule.slug, reason=f"{excluded}{hidden_counts}", kind=excluded.kind)
    # If the forward pass could not run, the report is incomplete even when its rule is ignored.
    return replace(outcome, skip=skip) if rule.depth == "forward" else _Outcome(skip=skip)


def _record(rule: Rule, problem: Problem | FileFault, run: Run) -> RecordedFinding:
    """Turn a problem into a finding with its file and line, and work out its effect on the engines."""
    hint = problem.hint
    if isinstance(problem, FileFault):
        fields = {"file": problem.file, "line": problem.line, "pointer": problem.pointer}
        # `fix` rewrites the weights and does not copy stray files, which removes most warnings about files.
        fixable = rule.fixable or problem.severity == "warning"
        effect = rule.effect if problem.fatal else None
        subject = problem.file or "the weights files"
    else:
        fields = _finding_fields(problem, run.draft)
        fixable = rule.fixable if problem.fixable is None else problem.fixable
        # The rule's effect applies only to problems that have the rule's own severity.
        default_effect = rule.effect if problem.severity in (None, rule.severity) else None
        effect = None if problem.effect == "none" else problem.effect or default_effect
        whole = "the config" if rule.depth == "config" else "the weights"
        subject = dotted(problem.path) if problem.path else next(iter(problem.tensors), whole)
        container = run.draft.location.config_container
        if container and rule.family.name not in ("files", "target"):
            hint += f" To change a {container.title}, correct the original checkpoint and convert it again."
    tensors = [clip(name, 500) for name in problem.tensors[:_MAX_TENSORS_PER_FINDING]]
    fields |= {"rule": rule.slug, "severity": problem.severity or rule.severity}
    finding = Finding.model_validate(fields | {"message": problem.message, "hint": hint, "tensors": tensors})

    ignored = is_ignored(rule, run.options)
    issue = None
    # An ignored problem is intended, so it counts against an engine only if the draft cannot be loaded or read.
    can_be_read = effect in ("degrades", "unknown") or rule.family is TRAINING_FAMILY
    if effect and not (ignored and can_be_read):
        reason = f"{_EFFECT_REASONS[effect].format(clip(subject))} (see {rule.slug})"
        issue = Issue(effect, reason, None, getattr(problem, "path", None), from_finding=True)
    unselected = is_unselected(rule, finding, run.options)
    hint_after_fix = problem.hint_after_fix if isinstance(problem, Problem) else None
    return RecordedFinding(
        finding, rule.family, rule.depth, issue, rule.engine_topic, fixable, unselected, ignored, hint_after_fix
    )


def _finding_fields(problem: Problem, draft: Checkpoint) -> dict[str, Any]:
    """Return the fields of a finding that say where the problem is, and which values are involved."""
    values = {key: str(value) for key in ("expected", "actual") if (value := getattr(problem, key)) is not None}
    fields = values | {"engine": problem.engine, "file": draft.location.config_name}
    if problem.file:
        return fields | {"file": problem.file, "line": problem.line}
    if problem.path is not None and draft.document:
        return fields | {"line": draft.document.line(problem.path), "pointer": pointer(problem.path)}
    if draft.weights and draft.weights.files and problem.tensors:
        stored = draft.tensors.get(problem.tensors[0])
        return fields | {"file": stored.file if stored else draft.weights.index or draft.weights.files[0]}
    return fields


def _without_restated(outcome: _Outcome, restated: list[Finding]) -> _Outcome:
    """Remove the warnings that engine-verdict has repeated in an error."""
    remaining = [finding for finding in outcome.findings if finding not in restated]
    if outcome.findings and not remaining:
        return _Outcome(skip=Skip(rule=outcome.findings[0].rule, reason="reported by engine-verdict", kind="explained"))
    return replace(outcome, findings=remaining)


def _check_engines(run: Run) -> str | None:
    """Store each engine's verdict in `run.engine_results`. Return an error message if a file could not be read."""
    container = run.draft.location.config_container
    default_keys = (*default_engines(container), *default_engines(run.draft.target_container or container))
    engines = {key: engine_for(key, run.draft.algorithm) for key in (*default_keys, *run.options.engines)}
    has_errors = bool(run.errors)
    flags = Flags(tp=run.options.tp, draft_tokens=run.options.draft_tokens or run.draft.default_draft_tokens)
    inputs = CheckInputs(run.draft, run.rule_issues, has_errors, flags, run.options.command)
    try:
        for key, engine in engines.items():
            run.engine_results[key] = check_engine(engine, inputs)
    except (CannotCheckError, FileFault) as error:
        issues = [Issue("unknown", "cannot be checked, because a file could not be read")]
        run.engine_results = {
            key: EngineResult(engine, issues, issues, None, has_errors) for key, engine in engines.items()
        }
        return str(error)
    return None


def _build_report(run: Run, outcomes: dict[str, _Outcome], read_failure: str | None) -> Report:
    draft = run.draft
    options = run.options
    findings = [finding for outcome in outcomes.values() for finding in outcome.findings]
    failed = any(finding.fails(options.fail_on) for finding in findings)
    incomplete = draft.unsupported or read_failure or _why_incomplete(run, outcomes, failed)
    ok = not failed and not incomplete
    deciding_engines = options.engines or run.engine_results
    return Report(
        source=draft.location.label,
        folder=str(draft.location.folder or "") or None,
        revision=draft.source.revision,
        ok=ok,
        passed_for=[key for key in deciding_engines if ok and run.engine_results[key].serves_with_flags],
        depth=options.depth,
        fail_on=options.fail_on,
        incomplete=incomplete,
        algorithm=draft.algorithm.name if draft.has_config else None,
        contract=draft.contract,
        dialect=draft.parsed.trainer_format.name if draft.has_config else None,
        parameters=draft.parameters,
        findings=sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)),
        passed=[slug for slug, outcome in outcomes.items() if not outcome.findings and not outcome.skip],
        skipped=[outcome.skip for outcome in outcomes.values() if outcome.skip],
        forward=run.forward,
        head_evidence=run.head_evidence,
        training_state=draft.location.is_training_state,
        target=options.target.location.label if options.target else None,
        suggested_target=_suggested_target(run),
        engines={key: engine_result.verdict() for key, engine_result in run.engine_results.items()},
    )


def _suggested_target(run: Run) -> str | None:
    """Return the model card's base_model, if the user gave no target."""
    if run.options.target or not run.options.report_verdicts:
        return None
    with suppress(CannotCheckError):  # the rules about the card have reported that it could not be fetched
        card = run.draft.card
        return next(filter(is_hub_id, card.base_models if card else ()), None)
    return None


def _why_incomplete(run: Run, outcomes: dict[str, _Outcome], failed: bool) -> str | None:
    """Return why the check could not be completed, or None if it was. `failed` says whether the draft has failed."""
    if run.draft.location.is_config_only and run.options.depth != "config":
        return f"--depth {run.options.depth} needs weights, but this is only a config file. Give the draft's folder."
    if failure := next((outcome.failure for outcome in outcomes.values() if outcome.failure), None):
        return failure
    if failed:
        return None
    if blocked := [slug for slug, outcome in outcomes.items() if outcome.blocked]:
        return f"{listing(blocked)} could not run because of an error that is ignored or not selected. Fix that error."
    # At least one of the user's own selected rules must have run. The rules that --target adds do not count here.
    own_selection = replace(run.options, selected_by_flags=())
    rules = rules_for(run.draft.algorithm)
    requested = [
        outcome for slug, outcome in outcomes.items() if outcome.findings or not exclusion(rules[slug], own_selection)
    ]
    if all(outcome.skip for outcome in requested):
        return "None of the selected rules could be completed. Add the --depth or --target that they need."
    return None
