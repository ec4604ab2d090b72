"""What a serving command sets, in a form that is the same for all engines."""

from dataclasses import dataclass

from eagle3_spec.engines.issues import Issue
from eagle3_spec.spec.draft import Taps
from eagle3_spec.spec.settings import DRAFT_TOKENS


@dataclass(frozen=True)
class Flags:
    """The settings of a serving command. None means that the engine chooses the value.

    The defaults describe the simplest command, which drafts a single chain of tokens.
    """

    method: str | None = None
    """For the flags that `launch` prints, the drafting algorithm that the engine must run."""
    tp: int | None = None
    """The tensor-parallel size."""
    stages: int = 1
    """The pipeline-parallel size."""
    draft_tokens: int | None = DRAFT_TOKENS
    verified_tokens: int | None = None
    """SGLang's --speculative-num-draft-tokens, which also counts the token that the target generates itself."""
    branches: int | None = 1
    """The number of candidate tokens kept at each step (top-k). Above 1, the engine drafts a tree."""
    context: int | None = None
    """The server's context length."""
    allows_longer_context: bool | None = False
    """Whether the context may exceed the models' own limit. None if an unread file or variable may allow that."""
    dtype: str | None = None
    window: int | None = None
    """The draft's sliding window."""
    taps: Taps | None = None
    backend: str | None = None
    """The target's attention backend."""
    prefill_backend: str | None = None
    draft_backend: str | None = None
    cache_type: str | None = None
    """The dtype of the target's KV cache."""
    draft_cache_type: str | None = None
    quantisation: str | None = None
    """vLLM's --quantization, which only old releases apply to the draft."""
    draft_quantisation: str | None = None
    runner: str | None = None
    """vLLM's model runner, V1 or V2, if the command chooses one."""
    remote_code: bool | None = None
    """Whether the command has --trust-remote-code. None skips that check, which does not depend on the draft."""
    uses_own_target_class: bool = True
    """False if the command replaces the engine's own implementation of the target, as --model-impl does."""
    is_complete: bool = True
    """False if an unread file or variable may set more flags, so that a flag which seems missing may be set."""
    serves_draft_alone: bool = False
    """Whether the command is `vllm serve DRAFT`, for which vLLM takes its settings from the draft's config."""
    is_rejected: bool = False
    """Whether the engine's parser rejects the command. The other fields may then differ from what the user meant."""
    command_issues: tuple[Issue, ...] = ()
    """The mistakes in a user's command that do not depend on the draft, and the parts that could not be read."""
    unsupported: tuple[Issue, ...] = ()
    """The flags and values that this release rejects, but that another release may accept."""
    warnings: tuple[Issue, ...] = ()
    """The parts of the command that never reach the engine, but do not stop it from serving the draft."""
    remarks: tuple[str, ...] = ()
    """The assumptions made while reading the command, as sentences without a full stop."""
    unchecked: tuple[str, ...] = ()
    """The names of the valid flags whose effect eagle3-spec does not check."""


@dataclass(frozen=True)
class Serving:
    """The paths or Hub ids of the models that a command serves. A revision is set only if the user pinned one."""

    draft: str | None
    draft_revision: str | None
    target: str | None
    target_revision: str | None
