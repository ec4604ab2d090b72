"""What a serving command sets, in terms that all engines share."""

from dataclasses import dataclass

from eagle3_spec.engines.issues import Issue
from eagle3_spec.spec.draft import Taps

DRAFT_TOKENS = 3


@dataclass(frozen=True)
class Flags:
    """The defaults are those of the plainest command that serves a chain of tokens. None leaves it to the engine."""

    tp: int | None = None
    stages: int = 1
    """The pipeline-parallel size."""
    draft_tokens: int | None = DRAFT_TOKENS
    branches: int | None = 1
    """The candidates that are kept at each step. Above 1, the draft is a tree."""
    context: int | None = None
    allows_longer_context: bool | None = False
    """None if a file or a variable may allow it."""
    dtype: str | None = None
    window: int | None = None
    taps: Taps | None = None
    backend: str | None = None
    prefill_backend: str | None = None
    draft_backend: str | None = None
    cache_type: str | None = None
    draft_cache_type: str | None = None
    quantisation: str | None = None
    """vLLM's --quantization, which only old releases apply to the draft."""
    draft_quantisation: str | None = None
    runner: str | None = None
    """vLLM's model runner, V1 or V2, if the command chooses one."""
    remote_code: bool | None = None
    """Whether the target's own code may run. None where that is not judged, since it does not depend on the draft."""
    own_target_class: bool = True
    """False if the command chooses another implementation of the target than the engine's own."""
    is_complete: bool = True
    """False if a file or a variable may set more flags, so that no absent flag is known to be absent."""
    is_refused: bool = False
    """The engine stops while it parses the command, so the other fields may not be what the user means."""
    faults: tuple[Issue, ...] = ()
    """What is wrong in a user's command whatever the draft, or cannot be read from it."""
    unsupported: tuple[Issue, ...] = ()
    """The flags and values in it that this release refuses, and that another release may take."""
    warnings: tuple[Issue, ...] = ()
    """What the user has written that never reaches the engine, if the draft is served all the same."""
    remarks: tuple[str, ...] = ()
    """What was assumed in reading it, as sentences without their full stop."""
    unchecked: tuple[str, ...] = ()
    """The names of the valid flags in it whose effect is not judged."""


@dataclass(frozen=True)
class Serving:
    """What a command serves. A revision is set if the user pinned one."""

    draft: str | None
    draft_revision: str | None
    target: str | None
    target_revision: str | None
