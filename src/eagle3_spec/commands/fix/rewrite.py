"""The state that the steps of `fix` share: the copy's config and tensors so far, and the list of changes."""

from dataclasses import dataclass, field
from typing import Any

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.issues import Topic
from eagle3_spec.spec.draft import Taps
from eagle3_spec.spec.paths import ABSENT, ConfigPath, dotted, lookup, replaced
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.wording import show


class Refusal(Exception):
    """Raised if `fix` cannot write a correct copy, or would have to guess. Each argument is one reason."""


class EngineRefusal(Refusal):
    """Raised if the copy is valid, but an engine would not serve it. Each issue is (the engine's label, a reason)."""

    def __init__(self, issues: list[tuple[str, str]]) -> None:
        problem = "would still not serve the copy as it was trained"
        super().__init__(*(f"{label} {problem}: it {reason}." for label, reason in issues))
        self.issues = issues


@dataclass(frozen=True)
class OutputTensor:
    """A tensor of the copy."""

    tensor: StoredTensor
    """The source's tensor that it is copied from."""
    data: bytes | None = None
    """New bytes that replace the source's."""
    block_order: tuple[int, ...] | None = None
    """A new order for the equal blocks in each row: block i of the copy is block `block_order[i]` of the source."""


@dataclass
class Rewrite:
    """A copy of a draft while `fix` is changing it."""

    draft: Checkpoint
    """The source, which never changes."""
    engines: list[Engine]
    """The engine releases that must serve the copy."""
    requested_taps: Taps | None
    """The taps that --taps or --reorder-fc asks for, in ascending order."""
    error_topics: set[Topic]
    """What the source's errors are about, such as "tensors". These are fixed even if all `engines` tolerate them."""
    config: dict[str, Any]
    tensors: dict[str, OutputTensor]
    """The copy's tensors, by their names in the copy."""
    changes: list[str] = field(default_factory=list)
    """One line for each change, with its reason in brackets."""
    left_out: list[str] = field(default_factory=list)
    """The source's files and folders that are not copied."""

    def set(self, path: ConfigPath, value: Any, reason: str) -> None:
        """Set a config value and record the change, unless it has that value already. `ABSENT` removes the key."""
        old = lookup(self.config, path)
        if old == value and type(old) is type(value):
            return
        self.config = replaced(self.config, path, value)
        self.changes.append(describe_change(path, old, value, reason))


def describe_change(path: ConfigPath, old: object, new: object, reason: str) -> str:
    """Return a line for the list of changes, such as "head_dim: not set → 128 (to match the weights)"."""
    before = "not set" if old is ABSENT else show(old)
    after = "removed" if new is ABSENT else show(new)
    return f"{dotted(path)}: {before} → {after} ({reason})"
