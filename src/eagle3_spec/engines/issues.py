"""What can go wrong when an engine serves a draft. Both the rules and the engines use these types."""

from dataclasses import dataclass
from typing import Literal

from eagle3_spec.spec.paths import ConfigPath

Effect = Literal["fails", "degrades", "unknown", "unreadable"]
"""What a problem does to an engine.

- fails: the engine crashes, or rejects the draft.
- degrades: the engine runs without an error, but does not compute what the draft was trained to compute.
- unknown: eagle3-spec cannot tell.
- unreadable: like unknown, and the rest of the draft cannot be checked either.
"""

Topic = Literal[
    "activation",
    "attention",
    "class",
    "context",
    "dtype",
    "embedding",
    "heads",
    "missing ids",
    "mrope",
    "split",
    "target",
    "tensors",
    "taps",
    "tied head",
]
"""The subject of an issue. If a rule's finding already explains that topic, the issue is not reported again."""


@dataclass(frozen=True)
class Issue:
    """One reason why an engine does not serve a draft as it was trained, or may not."""

    effect: Effect
    reason: str
    """The rest of a sentence that starts with the engine's name or with "it", such as "ignores hidden_act"."""
    topic: Topic | None = None
    path: ConfigPath | None = None
    """The config key that the issue is about."""
    from_finding: bool = False
    """Whether the issue comes from a rule's finding rather than from the engine's own checks."""
    fix: str | None = None
    """What to change in the serving command, as a sentence. None if the command is not the cause."""
    assumes_config_taps: bool = False
    """Whether the issue assumes that the config lists the taps that the draft was really trained on."""

    @property
    def is_certain(self) -> bool:
        return self.effect in ("fails", "degrades")


class EngineFailure(Exception):
    """The engine crashes at this point, so the later steps of loading the draft cannot be checked."""

    def __init__(self, reason: str, topic: Topic | None = None, path: ConfigPath | None = None) -> None:
        super().__init__(reason)
        self.issue = Issue("fails", reason, topic, path)
