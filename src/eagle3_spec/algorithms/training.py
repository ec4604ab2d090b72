"""What `init` needs to know about a trainer, and the choices that make up a new config."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from eagle3_spec.spec.draft import DraftSpec, Taps
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.wording import listing, show

if TYPE_CHECKING:
    from eagle3_spec.checkpoint.target import Target

Config = dict[str, Any]


@dataclass(frozen=True)
class Choice:
    """One decision about the new config, with its reason."""

    values: dict[str, Any]
    """By their keys in the flat layout."""
    reason: str
    subject: str | None = None
    """What to show before the reason, if not the keys and their values."""

    def __str__(self) -> str:
        subject = self.subject or listing(f"{key} {show(value)}" for key, value in self.values.items())
        return f"{subject}: {self.reason}."


@dataclass(frozen=True)
class Reference:
    """The draft or profile that `--like` names."""

    name: str
    spec: DraftSpec


@dataclass(frozen=True)
class Trainer:
    title: str
    options: tuple[str, ...]
    """The settings beyond the classic draft that it trains as the engines serve them."""
    sglang: str | None
    """The release of SGLang that it captures the target's states with, and that therefore numbers its taps."""
    tap_count: int | None
    """The only number of taps that it can train on, if it has one."""
    layout: Callable[[Config, "Target"], Config]
    """Arrange the chosen values as the trainer's config."""
    choose_taps: Callable[[TargetSpec, Taps | None, Reference | None, "Trainer"], list[Choice]]
    """Choose the taps, given any that the user asked for, and write them under the trainer's keys."""
    exclusive_options: tuple[str, ...] = ()
    """Options that cannot be combined. If the reference has several, the first is kept."""
