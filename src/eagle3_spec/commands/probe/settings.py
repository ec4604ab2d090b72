"""The settings that the probe varies, and their values in config.json and in each engine."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from eagle3_spec.engines.checks import captured_taps
from eagle3_spec.engines.issues import EngineFailure
from eagle3_spec.engines.loading import load_tensors
from eagle3_spec.errors import CannotCheckError, InvalidCheckpointError
from eagle3_spec.rules.runner import CheckResult
from eagle3_spec.spec.draft import DraftSpec, Taps
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD, tensor_table
from eagle3_spec.wording import printable, show


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One combination of the settings that the probe varies. None of them changes the shape of a tensor."""

    taps: Taps
    rope_theta: float
    own_embedding: bool
    """True if the draft uses its own embedding table, and false if it uses the target's."""
    flag_values: tuple[tuple[str, bool], ...] = ()
    """The name and value of each config flag that `fix --set` can change. A tuple keeps the class hashable."""
    later_step_flags: tuple[str, ...] = field(default=(), compare=False)
    """The names of the flags that have no effect on the first draft step."""
    removed_part: str | None = None
    """A module of the decoder layers whose output is replaced by zeros, to test whether that module helps."""

    @classmethod
    def from_spec(cls, spec: DraftSpec, own_embedding: bool) -> "Settings":
        flags = [row for row in spec.field_settings() if row.settable_by_fix and isinstance(row.default, bool)]
        return cls(
            taps=spec.taps or (),
            rope_theta=spec.rope.theta,
            own_embedding=own_embedding,
            flag_values=tuple((row.name, getattr(spec, row.name)) for row in flags),
            later_step_flags=tuple(row.name for row in flags if not row.affects_first_step),
        )

    @property
    def flags(self) -> dict[str, Any]:
        return dict(self.flag_values)

    def value(self, name: str) -> Any:
        """Return the value of a flag or a field."""
        return self.flags[name] if name in self.flags else getattr(self, name)

    def with_value(self, name: str, value: Any) -> "Settings":
        """Return a copy with one flag or field changed."""
        if name in self.flags:
            return replace(self, flag_values=tuple((self.flags | {name: value}).items()))
        return replace(self, **{name: value})

    def changed_names(self, old: "Settings") -> list[str]:
        names = ("taps", "rope_theta", *self.flags, "own_embedding", "removed_part")
        return [name for name in names if self.value(name) != old.value(name)]

    def describe_changes(self, old: "Settings") -> list[str]:
        """Return a phrase for each value that differs from `old`, such as "rope_theta 10000"."""
        table = f"the {'draft' if self.own_embedding else 'target'}'s embedding table"
        names = self.changed_names(old)
        return [table if name == "own_embedding" else f"{name} {self.format_value(name)}" for name in names]

    def format_value(self, name: str) -> str:
        value = self.value(name)
        return f"{value:.0f}" if isinstance(value, float) and value.is_integer() else show(value)

    def comparison_step(self, other: "Settings") -> int:
        """Return the draft step at which to compare the two: 2 if they differ in a later-step flag, and otherwise 1."""
        return 2 if any(self.value(name) != other.value(name) for name in self.later_step_flags) else 1


@dataclass(frozen=True)
class ModelVariant:
    """The model that is measured: the draft as config.json describes it, or as an engine builds it."""

    layout: Layout
    settings: Settings
    head_from_target: str | None
    """The name of the target's tensor that is used as lm_head, or None if the draft has its own."""


def variant_in_config(validated: CheckResult) -> ModelVariant:
    layout = validated.draft.layout
    spec = validated.draft.from_weights
    has_embedding = EMBEDDING in layout.tensors
    settings = Settings.from_spec(spec, has_embedding)
    if HEAD in layout.tensors or (has_embedding and spec.tie_word_embeddings):
        return ModelVariant(layout, settings, None)
    return ModelVariant(layout, settings, EMBEDDING if spec.tie_word_embeddings else HEAD)


def variant_in_engine(validated: CheckResult, engine_key: str) -> ModelVariant:
    """Return the model that the engine builds when it is started with the flags that `launch` prints."""
    draft = validated.draft
    engine_result = validated.engine_results[engine_key]
    engine = engine_result.engine
    issues = engine_result.issues_despite_flags
    if failure := next((issue for issue in issues if issue.effect == "fails"), None):
        message = f"{engine.label} would not serve this draft, so there is nothing to measure: it {failure.reason}."
        hint = "Run `eagle3-spec validate` with the same --engine to see how to fix this."
        raise InvalidCheckpointError(printable(f"{message} {hint}"), validated.report)
    flags = engine_result.needed_flags
    spec = replace(engine.build(draft, flags), taps=captured_taps(engine, draft, flags))
    tensors = load_tensors(engine, draft, spec, engine.parameters(draft, spec))
    layout = replace(draft.layout, spec=spec, table=tensor_table(spec, tensors), tensors=tensors)

    # For each of the two tables, the name of the target's tensor that the engine uses instead, or None.
    from_target = {name: engine.target_tensor_for(name, draft, spec, name in tensors) for name in (EMBEDDING, HEAD)}
    needed = [name for name, row in layout.table.items() if row.required or name in (*tensors, EMBEDDING, HEAD)]
    has_all_tensors = all(layout.fits(name) for name in needed if name != "t2d" and not from_target.get(name))
    other_problems = [issue for issue in engine.other_issues(draft, spec, flags) if issue.effect == "degrades"]
    # The target's lm_head has rows for the full vocabulary.
    has_wrong_head = from_target[HEAD] and spec.has_reduced_vocab
    if other_problems or not has_all_tensors or has_wrong_head or not spec.uses_taps:
        cause = next(iter(other_problems or issues), None)
        detail = f"it {cause.reason}" if cause else "the engine's tensors differ from the checkpoint's"
        raise CannotCheckError(printable(f"The probe cannot reproduce how {engine.label} loads this draft: {detail}."))
    return ModelVariant(layout, Settings.from_spec(spec, from_target[EMBEDDING] is None), from_target[HEAD])


def settings_in_engines(validated: CheckResult) -> Iterator[tuple[str, Settings]]:
    """Yield (engine title, settings) for each engine that can build the draft."""
    draft = validated.draft
    for engine_result in validated.engine_results.values():
        engine = engine_result.engine
        with suppress(EngineFailure):
            spec = engine.build(draft, engine_result.needed_flags)
            own_embedding = (
                EMBEDDING in draft.layout.tensors and engine.target_tensor_for(EMBEDDING, draft, spec, True) is None
            )
            yield engine.title, Settings.from_spec(replace(spec, taps=engine_result.taps), own_embedding)
