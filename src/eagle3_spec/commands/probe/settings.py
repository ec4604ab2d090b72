"""The settings of a draft that the probe varies."""

from dataclasses import dataclass, fields, replace
from typing import Any

from eagle3_spec.spec.draft import Meaning, Taps
from eagle3_spec.wording import show


@dataclass(frozen=True)
class Settings:
    """What the probe varies: a part of a draft's `Meaning`, and whose embedding table is used."""

    taps: Taps
    rope_theta: float
    norm_before_residual: bool
    norm_output: bool
    own_embedding: bool
    removed_part: str | None = None
    """The module of each decoder layer whose output is replaced by zeros, to test whether the draft needs it."""

    @classmethod
    def of(cls, meaning: Meaning, own_embedding: bool) -> "Settings":
        flags = meaning.norm_before_residual, meaning.norm_output
        return cls(meaning.taps or (), meaning.rope_theta, *flags, own_embedding)

    def with_value(self, field: str, value: Any) -> "Settings":
        return replace(self, **{field: value})

    def changed_fields(self, old: "Settings") -> list[str]:
        return [item.name for item in fields(self) if getattr(self, item.name) != getattr(old, item.name)]

    def changes(self, old: "Settings") -> list[str]:
        """The values that differ from the old ones, in words."""
        table = f"the {'draft' if self.own_embedding else 'target'}'s embedding table"
        return [
            table if name == "own_embedding" else f"{name} {self.written(name)}" for name in self.changed_fields(old)
        ]

    def written(self, field: str) -> str:
        value = getattr(self, field)
        return f"{value:.0f}" if isinstance(value, float) and value.is_integer() else show(value)
