"""The vocabulary maps: d2t holds offsets, and t2d is a mask over the target's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count

from eagle3_spec.caching import cached_property

MAP_FILES, MAP_IN_FILE = ("eagle_meta.pt", "eagle3_meta.pt"), "selected_token_ids"
"""Where NeMo Automodel keeps the token of each row of the head, beside its weights."""
# A smaller map can make sense both as token ids and as offsets by chance.
_MIN_TOKENS = 32


@dataclass(frozen=True)
class VocabMaps:
    vocab_size: int
    d2t: Sequence[int] | None
    t2d: Sequence[object] | None

    @cached_property
    def targets(self) -> list[int]:
        """The target token of each draft token, as the engines compute it."""
        return [index + offset for index, offset in enumerate(self.d2t or ())]

    @cached_property
    def kept(self) -> list[int]:
        return list(compress(count(), self.t2d or ()))

    @property
    def mask_is_uniform(self) -> bool:
        return self.t2d is not None and len(self.kept) in (0, len(self.t2d))

    def is_token_list(self, ids: Sequence[int]) -> bool:
        return min(ids) >= 0 and max(ids) < self.vocab_size and len(set(ids)) == len(ids)

    @cached_property
    def holds_absolute_ids(self) -> bool:
        """Whether d2t makes sense as token ids and does not as offsets."""
        if not self.d2t or not self.is_token_list(self.d2t):
            return False
        if self.t2d is not None and not self.mask_is_uniform:
            return sorted(self.d2t) == self.kept and sorted(self.targets) != self.kept
        # In a small map, one invalid entry is more likely damage than a sign of absolute ids.
        invalid = len(self.targets) - len({token for token in self.targets if 0 <= token < self.vocab_size})
        return invalid > 0 and (invalid > 1 or len(self.d2t) >= _MIN_TOKENS)

    @property
    def is_ambiguous(self) -> bool:
        """Whether d2t makes sense both as token ids and as offsets, and there is no t2d to decide."""
        if not self.d2t or self.t2d is not None or len(self.d2t) < _MIN_TOKENS:
            return False
        return self.is_token_list(self.d2t) and self.is_token_list(self.targets)
