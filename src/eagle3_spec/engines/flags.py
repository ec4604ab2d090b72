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
    allows_longer_context: bool = False
    dtype: str | None = None
    window: int | None = None
    taps: Taps | None = None
    backend: str | None = None
    draft_backend: str | None = None
    draft_quantisation: str | None = None
    remote_code: bool | None = None
    """Whether the target's own code may run. None where that is not judged, since it does not depend on the draft."""
    own_target_class: bool = True
    """False if the command chooses another implementation of the target than the engine's own."""
    is_complete: bool = True
    """False if a file or a variable may set more flags, so that no absent flag is known to be absent."""
    settings: tuple[str, ...] = ()
    """The keys of vLLM's --speculative-config."""
    faults: tuple[Issue, ...] = ()
    """What is wrong in a user's command whatever the draft, or cannot be read from it."""


@dataclass(frozen=True)
class Serving:
    """What a command serves. A revision is set if the user pinned one."""

    draft: str | None
    draft_revision: str | None
    target: str | None
    target_revision: str | None
