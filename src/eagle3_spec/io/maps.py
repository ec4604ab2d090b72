"""Read the vocabulary maps, by byte range."""

from typing import Any

from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.arrays import has_numbers, read_vector
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.vocab import VocabMaps

_MAX_BYTES = 16_000_000


def read_maps(source: Source, layout: Layout) -> VocabMaps:
    """A map that is absent, misshapen or not made of whole numbers is left out."""
    d2t, t2d = (_read(source, layout, name) for name in ("d2t", "t2d"))
    if d2t and layout.spec.trainer_format.absolute_d2t:
        d2t = tuple(token - index for index, token in enumerate(d2t))
    vocab_size = layout.spec.vocab_size
    if t2d is None and (mask := layout.tensors.get("t2d")):
        # The mask and the config disagree, which is reported elsewhere. Either may be right.
        vocab_size = max(vocab_size, mask.elements)
    return VocabMaps(vocab_size, d2t, t2d if t2d and set(t2d) <= {0, 1} else None)


def _read(source: Source, layout: Layout, name: str) -> tuple[Any, ...] | None:
    if not layout.fits(name) or not has_numbers(tensor := layout.tensors[name]):
        return None
    if tensor.span > _MAX_BYTES:
        raise CannotCheckError(f"{name} has {tensor.elements:,} entries, more than eagle3-spec reads of a map.")
    values = read_vector(source, tensor)
    if not isinstance(values[0], float):
        return values
    return tuple(map(int, values)) if all(map(float.is_integer, values)) else None
