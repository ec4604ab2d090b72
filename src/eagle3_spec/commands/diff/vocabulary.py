"""How the tokens that a draft can propose have moved, and whether the rows of its head moved with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from eagle3_spec.caching import cached_property
from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.commands.diff.matrices import Matrix
from eagle3_spec.commands.diff.tensors import row_distance, stored_as
from eagle3_spec.io.arrays import spread, tensor_bytes
from eagle3_spec.report.diff import TensorChange, VocabularyChange

T = TypeVar("T")
_SAMPLED_ROWS = 256


def map_change(a: Checkpoint, b: Checkpoint, name: str) -> TensorChange | None:
    """d2t is compared as offsets, although a GGUF stores the tokens themselves."""
    one, other = a.layout.tensors.get(name), b.layout.tensors.get(name)
    change = stored_as(one, other)
    if change.status == "same" and _entries(a, name) != _entries(b, name):
        return change.model_copy(update={"status": "changed", "relative_change": None})
    return change if one or other else None


def _entries(draft: Checkpoint, name: str) -> object:
    tensor = draft.layout.tensors[name]
    return getattr(draft.maps, name) or tensor_bytes(draft.source, tensor, 0, tensor.nbytes)


def meant_tokens(draft: Checkpoint) -> Sequence[int] | None:
    """The token that each row of the head was trained for. None if the maps do not show it."""
    maps, spec = draft.maps, draft.from_weights
    if "d2t" not in draft.layout.tensors:
        return maps.kept or None if spec.reduced else range(spec.vocab_size)
    if not maps.d2t or (spec.reduced and maps.mask_is_uniform and not any(maps.d2t)):  # the trainer's placeholders
        return None
    tokens = maps.d2t if maps.holds_absolute_ids else maps.targets
    return tokens if maps.is_token_list(tokens) else None


def _sample(items: Sequence[T]) -> list[T]:
    return [items[index] for index in spread(len(items), _SAMPLED_ROWS)] if items else []


@dataclass(frozen=True)
class Vocabularies:
    a: Sequence[int]
    b: Sequence[int]
    heads: tuple[Matrix, Matrix] | None
    """None unless both drafts have a head, of one width and with a row for each token."""

    @cached_property
    def _rows_in_a(self) -> dict[int, int]:
        return {token: row for row, token in enumerate(self.a)}

    @cached_property
    def reassigned(self) -> list[int]:
        """The rows that stand for another token in B."""
        return [row for row, (old, new) in enumerate(zip(self.a, self.b, strict=False)) if old != new]

    def change(self) -> VocabularyChange:
        kept = [(self._rows_in_a[token], row) for row, token in enumerate(self.b) if token in self._rows_in_a]
        head = row_distance(*self.heads, _sample(kept)).relative if self.heads and kept else None
        return VocabularyChange(
            kept=len(kept),
            moved=sum(old != new for old, new in kept),
            added=len(self.b) - len(kept),
            removed=len(self.a) - len(kept),
            head_change=head if head is not None and head < float("inf") else None,
        )

    def staleness(self) -> float | None:
        """How far B's reassigned rows are from A's rows in the same place, over how far from A's rows for their tokens.

        It is near 0 if the head was not reordered, and 1 or more if it was. For a token that A lacks, any other row
        shows how far apart two tokens' rows are.
        """
        if not self.heads or not (rows := _sample(self.reassigned)):
            return None
        own = [(self._rows_in_a.get(self.b[row], (row + len(self.a) // 2) % len(self.a)), row) for row in rows]
        in_place, by_token = row_distance(*self.heads, zip(rows, rows, strict=True)), row_distance(*self.heads, own)
        return float((in_place.change / by_token.change) ** 0.5) if by_token.change else None
