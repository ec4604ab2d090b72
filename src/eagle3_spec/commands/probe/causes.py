"""Name the likely cause of a low figure."""

from collections.abc import Iterator

from eagle3_spec.commands.probe.recommend import Recommendation
from eagle3_spec.commands.probe.search import is_same_order
from eagle3_spec.rules.runner import CheckResult
from eagle3_spec.spec.draft import ascending
from eagle3_spec.wording import listing

LOW_COVERAGE = 0.5
_GAIN_WORTH_MENTIONING = 0.1
_WEIGHT_RULES = ("untrained", "weight-scale", "norm-values", "copied-tensor", "head-mismatch")


def file_causes(checked: CheckResult, coverage: float) -> Iterator[str]:
    """The causes that no setting mends."""
    if coverage < LOW_COVERAGE:
        fact = f"the vocabulary map, which covers only {coverage:.0%} of the answers' tokens"
        cause = "d2t is stale or belongs to another tokenizer, or the draft was trained on another kind of text"
        yield f"A likely cause is {fact}: {cause}."
    for finding in checked.report.findings:
        if finding.rule in _WEIGHT_RULES and (finding.severity != "note" or len(finding.tensors) > 1):
            yield f"A likely cause is in the weights ({finding.rule}). {finding.message}"


def engine_cause(checked: CheckResult, engine: str | None) -> Iterator[str]:
    if engine and any(issue.is_decided for issue in checked.judgements[engine].issues_with_flags):
        label = checked.judgements[engine].engine.label
        yield f"A likely cause is that {label} misreads the draft. Compare without --engine, and then run `fix`."


def setting_cause(result: Recommendation) -> str:
    new, old = result.recommended, result.present
    names = {"own_embedding": "the embedding table"}
    causes = [names.get(field, field) for field in new.changed_fields(old) if field != "taps"]
    if not is_same_order(new, old):
        causes.append("the order of the aux states")
    if ascending(new.taps) != ascending(old.taps):
        causes.append("the taps")
    assert result.gain is not None
    effect = f"with {listing(new.changes(old), 5)}, the accept length rises by {result.gain.mean:.2f}"
    return f"A likely cause is {listing(causes, 6)}: {effect} on held-out sequences."


def unproven_gain(result: Recommendation) -> Iterator[str]:
    """Mention settings that fit better and seem to accept more tokens, although the gain is not sure."""
    if result.gain and result.gain.mean > _GAIN_WORTH_MENTIONING:
        fact = f"The draft fits better with {listing(result.recommended.changes(result.present), 5)}."
        gain = f"The accept length rose by {result.gain.mean:.2f}, but on too little text to be sure."
        yield f"{fact} {gain} Run --diagnose with more or longer prompts."


def damaged_weights(part: str) -> str:
    return (
        f"A likely cause is that the weights of the {part} are damaged or untrained: removing the {part} does not make "
        "the predictions noticeably worse. If the draft is fully trained, a converter may have swapped, transposed or "
        "reordered those weights. Compare the draft with its training checkpoint, using `eagle3-spec diff`."
    )


def unknown_cause(is_dead: bool, tried_taps: bool, has_captured_states: bool) -> str:
    tried = f"Other {'taps, ' if tried_taps else ''}flags and orders of the aux states do not clearly help."
    untried = "" if tried_taps else f" {how_to_test_taps(has_captured_states)}"
    if is_dead:
        suspects = "Its weights may be untrained or damaged, or trained for another vocabulary map or target."
        return f"The draft predicts almost nothing. {tried} {suspects}{untried}"
    suspects = "The draft may have had too little training, or training on other text or for another target."
    return f"The accept length is low. {tried} {suspects} A conversion may also have damaged its weights.{untried}"


def how_to_test_taps(has_captured_states: bool) -> str:
    return f"To test the taps, run --diagnose{' without --hidden-states' if has_captured_states else ''}."
