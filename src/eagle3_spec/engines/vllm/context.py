"""Work out how long a request can be before vLLM stops drafting for it.

Based on vLLM's config/speculative.py and its model runners.
"""

from dataclasses import dataclass

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.issues import Issue
from eagle3_spec.facts.releases import Release
from eagle3_spec.spec.rope import Rope

# For these RoPE types, max_position_embeddings changes only the length of the RoPE table, and not its frequencies.
_EXTENSIBLE = ("default", "linear", "llama3")


@dataclass(frozen=True)
class DraftingLimit:
    """A request length, shorter than the server's context, beyond which the draft may not work."""

    length: int
    server_context: int
    is_certain: bool
    """False if the limit applies only when vLLM chooses its V1 model runner."""

    def issue(self, draft: Checkpoint) -> Issue:
        if self.is_certain:
            reason = (
                f"can draft only for sequences of up to {self.length:,} tokens, but max_model_len is "
                f"{self.server_context:,}. A single longer request stops drafting for the whole batch, or "
                "overruns the draft's RoPE table"
            )
        else:
            reason = (
                f"stops drafting for the whole batch once a request is longer than {self.length:,} tokens, "
                "if it chooses its V1 model runner for this target"
            )
        path = draft.from_weights.path_of("max_position_embeddings")
        fix = f"Set --max-model-len {self.length}."
        return Issue("degrades" if self.is_certain else "unknown", reason, path=path, fix=fix)


def drafting_limit(release: Release, draft: Checkpoint, max_model_len: int | None) -> DraftingLimit | None:
    """Return the draft's limit on this server, or None if the draft works for the server's whole context."""
    if draft.target is None:
        return None
    context = served_context(release, draft, max_model_len)
    length = table_length = _rope_table_length(release, draft, context)
    may_use_v1_runner = "v1-runner-unless-dense" in release.features and not draft.target.dense
    if may_use_v1_runner or "extends-positions" not in release.features:
        length = min(length, _draft_max_model_len(release, draft))
    return DraftingLimit(length, context, is_certain=table_length < context) if length < context else None


def served_context(release: Release, draft: Checkpoint, max_model_len: int | None) -> int:
    """Return the server's context length, given the value of --max-model-len."""
    target = draft.target
    if target and target.rope_scaling == "longrope" and "long-rope-throughout" in release.features:
        max_model_len = max_model_len or target.original_context  # the default is the length before the extension
    context = max_model_len or (target.context if target else draft.from_weights.rope.max_length)
    return min(context, server_limit(release, draft) or context)


def server_limit(release: Release, draft: Checkpoint) -> int | None:
    """Return the length to which vLLM automatically lowers the server's context for this draft, if it does."""
    rope = draft.from_weights.rope
    if "rope-limit" not in release.features or rope.kind in _EXTENSIBLE:
        return None
    if rope.kind == "yarn" and "yarn-limit" in release.features:
        return _yarn_length(rope)
    return _draft_max_model_len(release, draft)


def _yarn_length(rope: Rope) -> int:
    return int(rope.original_length * rope.factor)


def _draft_max_model_len(release: Release, draft: Checkpoint) -> int:
    """Return the max_model_len that vLLM derives from the draft's config."""
    rope = draft.from_weights.rope
    if rope.kind == "longrope" and "long-rope-throughout" in release.features:
        return draft.parsed.flat.original_max_position_embeddings or rope.max_length
    if rope.kind == "yarn" and "rope-limit" not in release.features:
        return _yarn_length(rope)
    return int(rope.max_length * rope.factor) if rope.kind in ("linear", "dynamic") else rope.max_length


def _rope_table_length(release: Release, draft: Checkpoint, context: int) -> int:
    """Return the number of positions in the draft's RoPE table, on a server with this context length."""
    rope = draft.from_weights.rope
    if rope.kind == "yarn" or (draft.from_weights.mla and rope.kind != "default"):
        return _yarn_length(rope)
    positions = rope.max_length
    if "extends-positions" in release.features and (rope.kind in _EXTENSIBLE or "rope-limit" not in release.features):
        positions = max(positions, context)
    is_stretched = rope.kind == "dynamic" and not rope.options.alpha and "dynamic-rope" not in release.features
    return int(positions * rope.factor) if is_stretched or rope.kind == "linear" else positions
