"""Compare the tokens that two drafts can propose, and check that the rows of lm_head moved with their tokens."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from eagle3_spec.caching import cached_property
from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.commands.diff.tensors import Matrix, header_change, row_distance
from eagle3_spec.io.arrays import spread, tensor_bytes
from eagle3_spec.report.diff import TensorChange, VocabularyChange
from eagle3_spec.report.validation import Finding
from eagle3_spec.rules.diff import STALE_HEAD
from eagle3_spec.spec.tensors.table import HEAD, MAPS
from eagle3_spec.wording import count

T = TypeVar("T")
_SAMPLED_ROWS = 256
# Below these values of `Vocabularies._movement`, lm_head is reported as stale: its rows still follow A's map.
_STALE_ERROR_BELOW = 0.25
_STALE_WARNING_BELOW = 0.75


def map_changes(a: Checkpoint, b: Checkpoint) -> dict[str, TensorChange]:
    """Compare d2t and t2d, if either draft stores them."""
    changes = {}
    for name in MAPS:
        in_a = _stored_map(a, name)
        in_b = _stored_map(b, name)
        if in_a or in_b:
            change = header_change(in_a, in_b)
            if change.status == "same" and _map_entries(a, name) != _map_entries(b, name):
                change = change.model_copy(update={"status": "changed", "relative_change": None})
            changes[name] = change
    return changes


def _stored_map(draft: Checkpoint, name: str) -> Matrix | None:
    tensor = draft.layout.tensors.get(name)
    return Matrix(draft.source, tensor, tensor.shape) if tensor else None


def _map_entries(draft: Checkpoint, name: str) -> object:
    """Return a map's entries, or its raw bytes if they are invalid. d2t is always offsets here, even for a GGUF."""
    tensor = draft.layout.tensors[name]
    return getattr(draft.maps, name) or tensor_bytes(draft.source, tensor, 0, tensor.nbytes)


@dataclass(frozen=True)
class Vocabularies:
    """For each draft, the target token that each row of lm_head stands for."""

    tokens_a: Sequence[int]
    tokens_b: Sequence[int]
    heads: tuple[Matrix, Matrix] | None
    """A's and B's lm_head. None unless both exist, have the same hidden size, and have one row for each token."""

    @cached_property
    def _row_in_a(self) -> dict[int, int]:
        return {token: row for row, token in enumerate(self.tokens_a)}

    def change(self) -> VocabularyChange:
        kept = [(self._row_in_a[token], row) for row, token in enumerate(self.tokens_b) if token in self._row_in_a]
        head_change = row_distance(*self.heads, _sample(kept)).relative if self.heads and kept else math.nan
        return VocabularyChange(
            kept=len(kept),
            moved=sum(row_a != row_b for row_a, row_b in kept),
            added=len(self.tokens_b) - len(kept),
            removed=len(self.tokens_a) - len(kept),
            head_change=head_change if math.isfinite(head_change) else None,
        )

    def stale_head_findings(self) -> Iterator[Finding]:
        """Yield a finding if B's map assigns new tokens to rows of lm_head that have stayed as they were in A."""
        token_pairs = zip(self.tokens_a, self.tokens_b, strict=False)
        reassigned_rows = [row for row, (token_a, token_b) in enumerate(token_pairs) if token_a != token_b]
        movement = self._movement(_sample(reassigned_rows))
        if movement is not None and movement < _STALE_WARNING_BELOW:
            is_certain = movement < _STALE_ERROR_BELOW
            yield STALE_HEAD.finding(
                f"B's vocabulary map (d2t) assigns a different token to {count(len(reassigned_rows), 'row')} of "
                f"lm_head, but B's lm_head {'still has' if is_certain else 'is still closest to'} A's rows in their "
                "old order. The rows can match only one of the two maps.",
                "Restore A's d2t and t2d if A is correct. To keep the new map instead, reorder the rows of lm_head to "
                "match it, and train the rows of the new tokens.",
                severity=None if is_certain else "warning",
                tensors=[HEAD, "d2t"],
            )

    def _movement(self, rows: list[int]) -> float | None:
        """Return about 0 if these rows of B's lm_head stayed in place, and 1 or more if they moved with their tokens.

        The value is the distance to A's rows at the same indices, divided by the distance to A's rows for the same
        tokens. It is None if the distances cannot be measured.
        """
        if not self.heads or not rows:
            return None
        size = len(self.tokens_a)
        # If A lacks the token, any other row will do: it shows how far apart the rows of two tokens are.
        same_token = [(self._row_in_a.get(self.tokens_b[row], (row + size // 2) % size), row) for row in rows]
        by_index = row_distance(*self.heads, zip(rows, rows, strict=True)).squared_change
        by_token = row_distance(*self.heads, same_token).squared_change
        return math.sqrt(by_index / by_token) if by_token else None


def compare_vocabularies(
    a: Checkpoint, b: Checkpoint, head_a: Matrix | None, head_b: Matrix | None
) -> Vocabularies | None:
    """Return both drafts' vocabularies, or None if a draft has no usable vocabulary map."""
    tokens_a = _trained_tokens(a)
    tokens_b = _trained_tokens(b)
    if not tokens_a or not tokens_b:
        return None
    if not head_a or not head_b or head_a.width != head_b.width:
        return Vocabularies(tokens_a, tokens_b, None)
    has_row_per_token = head_a.height == len(tokens_a) and head_b.height == len(tokens_b)
    return Vocabularies(tokens_a, tokens_b, (head_a, head_b) if has_row_per_token else None)


def _trained_tokens(draft: Checkpoint) -> Sequence[int] | None:
    """Return the target token that each row of lm_head was trained for, or None if the maps do not show that."""
    maps = draft.maps
    spec = draft.from_weights
    if "d2t" not in draft.layout.tensors:
        return (maps.kept or None) if spec.has_reduced_vocab else range(spec.vocab_size)
    if not maps.d2t:
        return None
    if spec.has_reduced_vocab and maps.mask_is_uniform and not any(maps.d2t):  # the trainer never filled in the maps
        return None
    tokens = maps.d2t if maps.holds_absolute_ids else maps.targets
    return tokens if maps.is_token_list(tokens) else None


def _sample(items: Sequence[T]) -> list[T]:
    return [items[index] for index in spread(len(items), _SAMPLED_ROWS)] if items else []
