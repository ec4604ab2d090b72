"""What can go wrong when an engine serves a draft. The rules and the engines share these terms."""

from dataclasses import dataclass
from typing import Literal

from eagle3_spec.spec.paths import ConfigPath

Effect = Literal["fails", "degrades", "unknown", "unreadable"]
"""What a finding does to every engine. unreadable is like unknown, but leaves too little to go on reading the draft."""

Topic = Literal[
    "activation",
    "attention",
    "class",
    "context",
    "dtype",
    "embedding",
    "heads",
    "mrope",
    "split",
    "target",
    "tensors",
    "taps",
    "tied head",
]
"""The subject of an issue. If a finding explains that topic, the issue is not reported a second time."""


@dataclass(frozen=True)
class Issue:
    """One way in which an engine departs from what the draft means."""

    effect: Effect
    reason: str
    """The rest of a sentence that starts with the engine's name, such as "ignores norm_output"."""
    topic: Topic | None = None
    path: ConfigPath | None = None
    from_finding: bool = False
    fix: str | None = None
    """What to change in the serving command, as a sentence. None if no flag is the cause."""
    trusts_taps: bool = False
    """It is a fault only if the config states the taps that were trained."""

    @property
    def is_decided(self) -> bool:
        return self.effect in ("fails", "degrades")


class EngineFailure(Exception):
    """The engine raises at this point, so nothing that would follow is known."""

    def __init__(self, reason: str, topic: Topic | None = None, path: ConfigPath | None = None) -> None:
        super().__init__(reason)
        self.issue = Issue("fails", reason, topic, path)
