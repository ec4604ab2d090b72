"""How long a request may be before vLLM stops drafting for it. From config/speculative.py and the model runners."""

from collections.abc import Iterator

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import Issue
from eagle3_spec.facts.releases import Release

# With these types, max_position_embeddings changes only the length of the RoPE table, and not its frequencies.
_EXTENSIBLE = ("default", "linear", "llama3")


def server_limit(release: Release, draft: Checkpoint) -> int | None:
    """The length to which vLLM shortens the server's context for this draft, if it does so by itself."""
    rope = draft.from_weights.rope
    if "rope-limit" not in release.features or rope.kind in _EXTENSIBLE:
        return None
    if rope.kind == "yarn" and "yarn-limit" in release.features:
        return int(rope.original_length * rope.factor)
    return _declared_length(release, draft)


def _declared_length(release: Release, draft: Checkpoint) -> int:
    """The draft's own max_model_len."""
    rope = draft.from_weights.rope
    if rope.kind == "longrope" and "long-rope-throughout" in release.features:
        return draft.parsed.flat.original_max_position_embeddings or rope.max_length
    if rope.kind == "yarn" and "rope-limit" not in release.features:
        return int(rope.original_length * rope.factor)
    return int(rope.max_length * rope.factor) if rope.kind in ("linear", "dynamic") else rope.max_length


def _table_length(release: Release, draft: Checkpoint, context: int) -> int:
    """The positions in the draft's RoPE table, on a server with this context."""
    rope, positions = draft.from_weights.rope, draft.from_weights.rope.max_length
    if rope.kind == "yarn" or (draft.from_weights.mla and rope.kind != "default"):
        return int(rope.original_length * rope.factor)
    if "extends-positions" in release.features and (rope.kind in _EXTENSIBLE or "rope-limit" not in release.features):
        positions = max(positions, context)
    is_stretched = rope.kind == "dynamic" and not rope.options.alpha and "dynamic-rope" not in release.features
    return int(positions * rope.factor) if is_stretched or rope.kind == "linear" else positions


def context_issues(release: Release, draft: Checkpoint, flags: Flags) -> Iterator[Issue]:
    if (longest := usable_context(release, draft, flags.context)) is None:
        return
    context, path = served_context(release, draft, flags.context), draft.from_weights.path_of("max_position_embeddings")
    fix = f"Set --max-model-len {longest}."
    if _table_length(release, draft, context) < context:
        reason = f"can draft only up to {longest:,} tokens, although max_model_len is {context:,}"
        effect = "a single longer request stops drafting for the whole batch, or overruns the draft's RoPE table"
        yield Issue("degrades", f"{reason}, so {effect}", path=path, fix=fix)
    else:
        reason = f"stops drafting for the whole batch once a request is longer than {longest:,} positions"
        yield Issue("unknown", f"{reason}, if it chooses its V1 model runner for this target", path=path, fix=fix)


def served_context(release: Release, draft: Checkpoint, asked: int | None) -> int:
    """The server's max_model_len. For a target with longrope, that is by default its context before the extension."""
    target = draft.target
    if target and target.rope_scaling == "longrope" and "long-rope-throughout" in release.features:
        asked = asked or target.original_context
    context = asked or (target.context if target else draft.from_weights.rope.max_length)
    return min(context, server_limit(release, draft) or context)


def usable_context(release: Release, draft: Checkpoint, asked: int | None) -> int | None:
    """The longest request for which the draft is sure to work. None if that is the server's whole context."""
    if draft.target is None:
        return None
    context = served_context(release, draft, asked)
    longest = _table_length(release, draft, context)
    may_use_v1_runner = "v1-runner-unless-dense" in release.features and not draft.target.dense
    if may_use_v1_runner or "extends-positions" not in release.features:
        longest = min(longest, _declared_length(release, draft))
    return longest if longest < context else None
