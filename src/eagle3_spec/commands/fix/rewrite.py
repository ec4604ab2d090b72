"""The draft that fix is rewriting: its config and tensors so far, and what has changed."""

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
    """`fix` cannot express or cannot decide something. The arguments are the reasons, as sentences."""


@dataclass(frozen=True)
class OutputTensor:
    """A tensor of the copy."""

    tensor: StoredTensor
    """The tensor in the source."""
    data: bytes | None = None
    """Its new bytes, if they are not the source's."""
    blocks: tuple[int, ...] | None = None
    """If each row's equal blocks are reordered: for each new place, the block's old one."""


@dataclass
class Rewrite:
    draft: Checkpoint
    engines: list[Engine]
    stated_taps: Taps | None
    """The trained taps, if the user gave them."""
    error_topics: set[Topic]
    """The topics of the draft's errors. These are mended even if every named engine would accept them."""
    config: dict[str, Any]
    tensors: dict[str, OutputTensor]
    """By their names in the output."""
    changes: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """The source's files and folders that are not copied."""

    def set(self, path: ConfigPath, value: Any, why: str) -> None:
        """Change a config value, or with ABSENT remove it."""
        old = lookup(self.config, path)
        if old == value and type(old) is type(value):
            return
        self.config = replaced(self.config, path, value)
        before, after = ("absent" if item is ABSENT else show(item) for item in (old, value))
        self.changes.append(f"{dotted(path)}: {before} → {after} ({why})")
