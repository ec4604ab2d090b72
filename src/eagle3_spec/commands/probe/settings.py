"""The settings of a draft that the probe varies."""

from dataclasses import dataclass, replace
from typing import Any

from eagle3_spec.algorithms.eagle3.spec import Eagle3Settings
from eagle3_spec.spec.draft import DraftSpec, Taps
from eagle3_spec.wording import show

FLAGS = [row.name for row in Eagle3Settings.plain_settings() if row.can_be_set and row.default is False]
"""The flags that the probe tries both ways: those that `fix --set` can correct."""
LATER_STEP_FLAGS = [row.name for row in Eagle3Settings.plain_settings() if not row.affects_first_step]
_VARIED = ("taps", "rope_theta", *FLAGS, "own_embedding", "removed_part")


@dataclass(frozen=True, kw_only=True)
class Settings(Eagle3Settings):
    """What the probe varies. Of a draft's plain settings, only those in `FLAGS` are filled in."""

    taps: Taps
    rope_theta: float
    own_embedding: bool
    removed_part: str | None = None
    """The module of each decoder layer whose output is replaced by zeros, to test whether the draft needs it."""

    @classmethod
    def of(cls, spec: DraftSpec, own_embedding: bool) -> "Settings":
        flags = {name: getattr(spec, name) for name in FLAGS}
        return cls(taps=spec.taps or (), rope_theta=spec.rope.theta, own_embedding=own_embedding, **flags)

    def with_value(self, field: str, value: Any) -> "Settings":
        return replace(self, **{field: value})

    def changed_fields(self, old: "Settings") -> list[str]:
        return [name for name in _VARIED if getattr(self, name) != getattr(old, name)]

    def changes(self, old: "Settings") -> list[str]:
        """The values that differ from the old ones, in words."""
        table = f"the {'draft' if self.own_embedding else 'target'}'s embedding table"
        return [
            table if name == "own_embedding" else f"{name} {self.written(name)}" for name in self.changed_fields(old)
        ]

    def written(self, field: str) -> str:
        value = getattr(self, field)
        return f"{value:.0f}" if isinstance(value, float) and value.is_integer() else show(value)
