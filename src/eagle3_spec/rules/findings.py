"""Turn a rule's problem into a finding with its file and line, and into its effect on the engines."""

from typing import Any

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.issues import Effect, Issue
from eagle3_spec.io.faults import FileFault
from eagle3_spec.report.validation import Finding
from eagle3_spec.rules.context import RecordedFinding, Run
from eagle3_spec.rules.registry import Problem, Rule
from eagle3_spec.rules.selection import is_ignored, is_unselected
from eagle3_spec.spec.paths import dotted, pointer
from eagle3_spec.wording import clip

_MAX_TENSORS = 1000
_REASONS: dict[Effect, str] = {
    "fails": "fails on an error in {}",
    "degrades": "does not notice the error in {}",
    "unknown": "cannot be judged because of a fault in {}",
    "unreadable": "cannot be judged because of a fault in {}",
}


def record(rule: Rule, problem: Problem | FileFault, run: Run) -> RecordedFinding:
    if isinstance(problem, FileFault):
        fields = {"file": problem.file, "line": problem.line, "pointer": problem.pointer}
        # `fix` writes the weights anew and leaves stray files out, which ends most warnings about files.
        fixable = rule.fixable or problem.severity == "warning"
        effect = rule.effect if problem.fatal else None
        subject = problem.file or "the weights files"
    else:
        fields = _fields(problem, run.draft)
        inherited = rule.effect if problem.severity in (None, rule.severity) else None
        effect = None if problem.effect == "none" else problem.effect or inherited
        fixable = rule.fixable if problem.fixable is None else problem.fixable
        subject = dotted(problem.path) if problem.path else next(iter(problem.tensors), "the weights")
    fields |= {"rule": rule.slug, "severity": problem.severity or rule.severity}
    tensors = [clip(name, 500) for name in problem.tensors[:_MAX_TENSORS]]
    is_edit = isinstance(problem, Problem) and rule.family.name not in ("files", "target")
    hint = problem.hint
    if is_edit and (container := run.draft.location.config_container):
        hint += f" To change a {container.title}, correct its checkpoint and convert that again."
    finding = Finding.model_validate(fields | {"message": problem.message, "hint": hint, "tensors": tensors})
    reason = f"{_REASONS[effect].format(clip(subject))} (see {rule.slug})" if effect else ""
    issue = Issue(effect, reason, None, getattr(problem, "path", None), from_finding=True) if effect else None
    ignored = is_ignored(rule, run.options)
    # The user may know that the draft was meant to be like this. But an engine that cannot load it still cannot.
    if ignored and effect in ("degrades", "unknown"):
        issue = None
    unselected = is_unselected(rule, finding, run.options)
    return RecordedFinding(finding, rule.family, rule.depth, issue, rule.explains, fixable, unselected, ignored)


def _fields(problem: Problem, draft: Checkpoint) -> dict[str, Any]:
    values = {key: str(value) for key in ("expected", "actual") if (value := getattr(problem, key)) is not None}
    fields = values | {"engine": problem.engine, "file": draft.location.config_name}
    if problem.path is not None and draft.document:
        return fields | {"line": draft.document.line(problem.path), "pointer": pointer(problem.path)}
    if draft.weights and draft.weights.files and problem.tensors:
        stored = draft.tensors.get(problem.tensors[0])
        return fields | {"file": stored.file if stored else draft.weights.index or draft.weights.files[0]}
    return fields
