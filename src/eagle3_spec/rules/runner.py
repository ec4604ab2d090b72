"""Run the rules in order, and put the report together."""

from dataclasses import dataclass, field
from itertools import islice

from eagle3_spec.checkpoint import Checkpoint
from eagle3_spec.engines import ALWAYS_SHOWN, ENGINES
from eagle3_spec.engines.judge import refusal
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.faults import FileFault
from eagle3_spec.report import SEVERITIES, Finding, Report, Skip, Verdict, reaches
from eagle3_spec.rules.registry import RULES, Blocked, Problem, Rule, Skipped
from eagle3_spec.rules.run import Options, Run
from eagle3_spec.rules.selection import Selection
from eagle3_spec.spec.pointers import pointer
from eagle3_spec.wording import clip, count, listing

_MOST_FINDINGS = 100
_MOST_TENSORS = 1000


@dataclass
class _Outcome:
    findings: list[Finding] = field(default_factory=list)
    skipped: str | None = None
    incomplete: str | None = None


def run_rules(checkpoint: Checkpoint, options: Options, selection: Selection) -> Report:
    return complete(Run(checkpoint, options), selection)


def complete(run: Run, selection: Selection) -> Report:
    """For callers that go on to use the run's judgements."""
    checkpoint, options = run.checkpoint, run.options
    checkpoint.read_headers()
    outcomes = {}
    for rule in RULES.values():
        outcome = _apply(rule, run)
        run.findings += outcome.findings
        outcomes[rule.slug] = _selected(rule, outcome, selection)
    findings = [finding for outcome in outcomes.values() for finding in outcome.findings]
    failed = any(finding.fails(selection.fail_on) for finding in findings)
    incomplete = checkpoint.uncovered or _lacks_weights(checkpoint, options) or _incomplete(outcomes, failed)
    return Report(
        source=checkpoint.location.label,
        folder=str(checkpoint.location.folder or "") or None,
        revision=checkpoint.source.revision,
        ok=not failed and not incomplete,
        depth=options.depth,
        fail_on=selection.fail_on,
        incomplete=incomplete,
        contract=checkpoint.parsed.contract if checkpoint.parsed else None,
        dialect=checkpoint.declared.dialect if checkpoint.declared else None,
        parameters=checkpoint.parameters,
        findings=sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)),
        passed=[slug for slug, outcome in outcomes.items() if not outcome.findings and not outcome.skipped],
        skipped=[Skip(rule=slug, reason=outcome.skipped) for slug, outcome in outcomes.items() if outcome.skipped],
        forward=run.forward,
        target=options.target.location.label if options.target else None,
        engines=_verdicts(run),
    )


def _verdicts(run: Run) -> dict[str, Verdict]:
    try:
        return {key: judgement.verdict() for key, judgement in run.judgements.items()}
    except (CannotCheckError, FileFault) as error:  # the rule engine-verdict has recorded it
        keys = (*ALWAYS_SHOWN, *run.options.engines)
        return {key: refusal(ENGINES[key], [], str(error)).verdict() for key in keys}


def _apply(rule: Rule, run: Run) -> _Outcome:
    outcome = _Outcome()
    try:
        if not reaches(run.options.depth, rule.depth):
            raise Skipped(f"needs depth {rule.depth}")
        if causes := run.errors_from(rule.after):
            raise Blocked(f"{listing(causes)} failed")
        for problem in islice(rule.check(run), _MOST_FINDINGS):
            outcome.findings.append(_finding(rule, problem, run.checkpoint))
        if len(outcome.findings) == _MOST_FINDINGS:
            outcome.skipped = f"stopped after {_MOST_FINDINGS} findings"
    except Skipped as reason:
        outcome.skipped = str(reason)
    except Blocked as reason:
        outcome.skipped, outcome.incomplete = str(reason), ""
    except (CannotCheckError, FileFault) as error:  # a FileFault here: the file changed while it was read
        outcome.skipped, outcome.incomplete = "could not be carried out", str(error)
    return outcome


def _selected(rule: Rule, outcome: _Outcome, selection: Selection) -> _Outcome:
    if (reason := selection.exclusion(rule)) is None:
        return outcome
    hidden = f", with {count(len(outcome.findings), 'finding')}" if outcome.findings else ""
    # A forward pass that did not run is a depth that was not reached, whatever was selected.
    return _Outcome([], reason + hidden, outcome.incomplete if rule.depth == "forward" else None)


def _lacks_weights(checkpoint: Checkpoint, options: Options) -> str | None:
    if checkpoint.location.lone_config and options.depth != "config":
        return f"Depth {options.depth} needs weights, and this is a lone config. Give the draft's folder."
    return None


def _incomplete(outcomes: dict[str, _Outcome], failed: bool) -> str | None:
    if cause := next((outcome.incomplete for outcome in outcomes.values() if outcome.incomplete), None):
        return cause
    if not failed and all(outcome.skipped and outcome.incomplete is None for outcome in outcomes.values()):
        return "No rule that counts could run. Select others, or give the depth and the options that they need."
    blocked = [slug for slug, outcome in outcomes.items() if outcome.incomplete is not None]
    if failed or not blocked:
        return None
    return f"{listing(blocked)} could not run because of an error that is ignored or not selected. Mend that error."


def _finding(rule: Rule, problem: Problem | FileFault, checkpoint: Checkpoint) -> Finding:
    tensors = [clip(name, 500) for name in problem.tensors[:_MOST_TENSORS]]
    common = {"rule": rule.slug, "message": problem.message, "hint": problem.hint, "tensors": tensors}
    if isinstance(problem, FileFault):
        place = {"file": problem.file, "line": problem.line, "pointer": problem.pointer}
        return Finding.model_validate(common | place | {"severity": problem.severity})
    values = {key: str(value) for key in ("expected", "actual") if (value := getattr(problem, key)) is not None}
    rest = {"severity": problem.severity or rule.severity, "engine": problem.engine}
    return Finding.model_validate(common | _place(problem, checkpoint) | values | rest)


def _place(problem: Problem, checkpoint: Checkpoint) -> dict[str, object]:
    document, weights = checkpoint.document, checkpoint.weights
    if problem.place is not None and document:
        return {
            "file": document.file,
            "line": document.line(problem.place),
            "pointer": pointer(problem.place),
        }
    if weights and weights.files and problem.tensors:
        stored = weights.tensors.get(problem.tensors[0])
        return {"file": stored.file if stored else weights.index or weights.files[0]}
    return {"file": checkpoint.location.config_name}
