"""The types through which an algorithm tells `init` how to write a config for each of its trainers."""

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
    """One decision about the new config. `str()` gives the line that `init` prints for it."""

    values: Config
    """The chosen values, by their keys in a standard config."""
    reason: str
    subject: str | None = None
    """The text to print before the reason. By default, that is the keys and their values."""

    def __str__(self) -> str:
        subject = self.subject or listing(f"{key} {show(value)}" for key, value in self.values.items())
        return f"{subject}: {self.reason}."


@dataclass(frozen=True)
class Reference:
    """The existing draft or profile that `--like` names."""

    name: str
    spec: DraftSpec


@dataclass(frozen=True, kw_only=True)
class Trainer:
    title: str
    build_config: Callable[[Config, "Target"], Config]
    """A function that arranges the chosen values in the trainer's config format."""
    choose_taps: Callable[[TargetSpec, Taps | None, Reference | None, "Trainer"], list[Choice]]
    """A function that chooses the taps, or checks the user's, and returns them under the trainer's keys."""
    options: tuple[str, ...]
    """The optional settings that the trainer supports, and that mean the same to it as to the engines."""
    exclusive_options: tuple[str, ...] = ()
    """Options that cannot be combined. If the reference has several of them, only the first is kept."""
    sglang_version: str | None = None
    """The SGLang release that the trainer runs the target in, if any. That release decides what the layer ids mean."""
    tap_count: int | None = None
    """The number of taps that the trainer requires, or None if it supports any number."""
