"""The model that a probe measures: the one that the config means, or the one that an engine builds from it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from eagle3_spec.commands.probe.settings import Settings
from eagle3_spec.engines.checks import captured_taps
from eagle3_spec.engines.issues import EngineFailure
from eagle3_spec.engines.loading import load_tensors
from eagle3_spec.engines.verdicts import Judgement
from eagle3_spec.errors import CannotCheckError, InvalidCheckpointError
from eagle3_spec.rules.runner import CheckResult
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD, tensor_table
from eagle3_spec.wording import printable


@dataclass(frozen=True)
class ModelVariant:
    layout: Layout
    settings: Settings
    borrowed_head: str | None
    """The target's tensor that serves as the head, if one does."""


def meant_reading(checked: CheckResult) -> ModelVariant:
    layout, spec = checked.draft.layout, checked.draft.from_weights
    has_table = EMBEDDING in layout.tensors
    has_head = HEAD in layout.tensors or (has_table and spec.tie_word_embeddings)
    borrowed = None if has_head else EMBEDDING if spec.tie_word_embeddings else HEAD
    return ModelVariant(layout, Settings.of(spec, has_table), borrowed)


def engine_reading(checked: CheckResult, judgement: Judgement) -> ModelVariant:
    """As the engine reads the draft under the flags that `launch` prints."""
    draft, engine, issues = checked.draft, judgement.engine, judgement.issues_with_flags
    if failure := next((issue for issue in issues if issue.effect == "fails"), None):
        message = f"{engine.label} would not serve this draft, so there is nothing to measure: it {failure.reason}."
        raise InvalidCheckpointError(printable(f"{message} Run `validate --engine` for the mend."), checked.report)
    flags = judgement.needed_flags
    in_engine = replace(engine.build(draft, flags), taps=captured_taps(engine, draft, flags))
    tensors = load_tensors(engine, draft, in_engine, engine.parameters(draft, in_engine))
    table, head = (engine.borrows(name, draft, in_engine, name in tensors) for name in (EMBEDDING, HEAD))
    layout = replace(draft.layout, spec=in_engine, table=tensor_table(in_engine, tensors), tensors=tensors)
    borrowed = [name for name, lender in ((EMBEDDING, table), (HEAD, head)) if lender]
    needed = [name for name, row in layout.table.items() if row.required or name in (*tensors, EMBEDDING, HEAD)]
    is_whole = all(layout.fits(name) for name in needed if name not in (*borrowed, "t2d"))
    other_faults = [issue for issue in engine.other_issues(draft, in_engine, flags) if issue.effect == "degrades"]
    if other_faults or not is_whole or (head and in_engine.reduced) or not in_engine.uses_taps:
        reason = next(iter(other_faults or issues), None)
        detail = f"it {reason.reason}" if reason else "its tensors differ from the stored ones"
        raise CannotCheckError(printable(f"The probe cannot reproduce how {engine.label} loads this draft: {detail}."))
    return ModelVariant(layout, Settings.of(in_engine, table is None), head)


def engine_settings(checked: CheckResult) -> Iterator[tuple[str, Settings]]:
    """The settings of each engine that can build the draft."""
    draft = checked.draft
    for judgement in checked.judgements.values():
        engine = judgement.engine
        with suppress(EngineFailure):
            in_engine = engine.build(draft, judgement.needed_flags)
            own = EMBEDDING in draft.layout.tensors and engine.borrows(EMBEDDING, draft, in_engine, True) is None
            yield engine.title, Settings.of(replace(in_engine, taps=judgement.taps), own)


def reading_notes(checked: CheckResult, engine: str | None) -> Iterator[str]:
    """Where the measured draft may not be the one that is served."""
    for key, judgement in checked.judgements.items():
        issues, label = judgement.issues_with_flags, judgement.engine.label
        decided = "; it ".join(issue.reason for issue in issues if issue.is_decided)
        if key == engine:
            yield from (f"{label} {issue.reason}." for issue in issues)
        elif engine is None and any(issue.effect == "fails" for issue in issues):
            yield f"{label} would not serve this draft: it {decided}."
        elif engine is None and decided:
            yield f"These figures do not hold for {label}: it {decided}. Measure that with --engine {key}."
