"""Work out how long a request can be before vLLM stops drafting for it.

Based on vLLM's config/speculative.py and its model runners.
"""

from collections.abc import Iterator

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.issues import Issue
from eagle3_spec.facts.releases import Release
from eagle3_spec.spec.rope import Rope

# For these RoPE types, max_position_embeddings changes only the length of the RoPE table, and not its frequencies.
_EXTENSIBLE = ("default", "linear", "llama3")


def drafting_limit(release: Release, draft: Checkpoint, max_model_len: int | None) -> int | None:
    """Return the request length beyond which the draft may not work, or None if it works for the whole context."""
    if draft.target is None:
        return None
    context = served_context(release, draft, max_model_len)
    limit = _rope_table_length(release, draft, context)
    may_use_v1_runner = "v1-runner-unless-dense" in release.features and not draft.target.dense
    if may_use_v1_runner or "extends-positions" not in release.features:
        limit = min(limit, _draft_max_model_len(release, draft))
    return limit if limit < context else None


def context_issues(release: Release, draft: Checkpoint, max_model_len: int | None) -> Iterator[Issue]:
    """Report the `drafting_limit`. The problem is certain only if the draft's RoPE table is too short."""
    if (limit := drafting_limit(release, draft, max_model_len)) is None:
        return
    context = served_context(release, draft, max_model_len)
    is_certain = _rope_table_length(release, draft, context) < context
    if is_certain:
        reason = (
            f"can draft only for sequences of up to {limit:,} tokens, but max_model_len is {context:,}. "
            "A single longer request stops drafting for the whole batch, or overruns the draft's RoPE table"
        )
    else:
        reason = (
            f"stops drafting for the whole batch once a request is longer than {limit:,} tokens, "
            "if it chooses its V1 model runner for this target"
        )
    path = draft.from_weights.path_of("max_position_embeddings")
    yield Issue("degrades" if is_certain else "unknown", reason, path=path, fix=f"Set --max-model-len {limit}.")


def served_context(release: Release, draft: Checkpoint, max_model_len: int | None) -> int:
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
