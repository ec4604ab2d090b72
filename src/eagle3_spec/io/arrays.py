"""Read a stored tensor's bytes or values in row-major order, whatever its container and strides."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any

from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.sources.base import CHUNK_BYTES, Range, Source
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.stored import BITS, StoredTensor
from eagle3_spec.spec.vocab import VocabMaps

_STRUCT_CODES = {
    **dict(zip(("I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"), "bhiqBHIQ", strict=True)),
    **{"BOOL": "B", "F16": "e", "F32": "f", "F64": "d"},
}
_MAX_MAP_BYTES = 16_000_000


def can_unpack(tensor: StoredTensor) -> bool:
    return tensor.dtype in _STRUCT_CODES or tensor.dtype == "BF16"


def is_within_file(source: Source, tensor: StoredTensor) -> bool:
    return tensor.offset + tensor.span <= source.size(tensor.file)


def unpack(dtype: str, raw: bytes) -> tuple[Any, ...]:
    """Decode bytes into Python numbers. This avoids numpy, which is not imported at depths config and structure."""
    if dtype == "BF16":  # a bfloat16 is the upper half of a float32
        as_float32 = bytearray(2 * len(raw))
        as_float32[2::4], as_float32[3::4] = raw[0::2], raw[1::2]
        return unpack("F32", bytes(as_float32))
    return struct.unpack(f"<{len(raw) * 8 // BITS[dtype]}{_STRUCT_CODES[dtype]}", raw)


def read_vector(source: Source, tensor: StoredTensor) -> tuple[Any, ...]:
    """Return all values of a small tensor, which must be one-dimensional or contiguous."""
    values = unpack(tensor.dtype, source.read(tensor.file, tensor.offset, tensor.span))
    if tensor.strides is None:
        return values
    return tuple(values[index * tensor.strides[0]] for index in range(tensor.elements))


def spread(total: int, most: int) -> list[int]:
    """Return up to `most` evenly spaced indices below `total`."""
    return sorted({total * index // most for index in range(most)})


def row_bytes(source: Source, tensor: StoredTensor, rows: Iterable[int]) -> bytes:
    """Return the concatenated bytes of these rows of a matrix."""
    row_size = tensor.nbytes // tensor.shape[0]
    return b"".join(tensor_ranges(source, tensor, [(row * row_size, (row + 1) * row_size) for row in rows]))


def row_range_bytes(source: Source, tensor: StoredTensor, start: int, stop: int) -> bytes:
    """Return the bytes of the rows from `start` to `stop`. A scalar counts as one row."""
    row_size = tensor.nbytes // (tensor.shape[0] if tensor.shape else 1)
    return tensor_bytes(source, tensor, start * row_size, stop * row_size)


def tensor_ranges(source: Source, tensor: StoredTensor, ranges: list[Range]) -> Iterator[bytes]:
    """Yield the bytes of each range. Positions count from the start of the tensor."""
    if tensor.strides is None:
        in_file = [(tensor.offset + start, tensor.offset + stop) for start, stop in ranges]
        return source.read_ranges(tensor.file, in_file)
    return (tensor_bytes(source, tensor, start, stop) for start, stop in ranges)


def tensor_chunks(source: Source, tensor: StoredTensor, start: int, stop: int) -> Iterator[bytes | memoryview]:
    """Yield the tensor's bytes from `start` to `stop` in chunks. Each chunk may be overwritten by the next one."""
    if tensor.strides is None:
        yield from source.chunks(tensor.file, tensor.offset + start, tensor.offset + stop)
        return
    import numpy as np

    item_size = BITS[tensor.dtype] // 8
    storage = np.frombuffer(source.shared_buffer(tensor.file, tensor.offset, tensor.span), f"<u{item_size}")
    byte_strides = [stride * item_size for stride in tensor.strides]
    view = np.lib.stride_tricks.as_strided(storage, tensor.shape, byte_strides, writeable=False)
    for position in range(start, stop, CHUNK_BYTES):
        yield view.flat[position // item_size : min(position + CHUNK_BYTES, stop) // item_size].data.cast("B")


def tensor_bytes(source: Source, tensor: StoredTensor, start: int, stop: int) -> bytes:
    if tensor.strides is None:
        return source.read(tensor.file, tensor.offset + start, stop - start)
    return b"".join(map(bytes, tensor_chunks(source, tensor, start, stop)))


def same_bytes(source: Source, first: StoredTensor, second: StoredTensor) -> bool:
    chunks = (map(bytes, tensor_chunks(source, tensor, 0, tensor.nbytes)) for tensor in (first, second))
    return first.nbytes == second.nbytes and all(a == b for a, b in zip(*chunks, strict=True))


def read_maps(source: Source, layout: Layout) -> VocabMaps:
    """Read the vocabulary maps d2t and t2d. Leave out a map that is missing, has a wrong shape or has fractions."""
    d2t, t2d = (_read_map(source, layout, name) for name in ("d2t", "t2d"))
    if d2t and layout.spec.trainer_format.absolute_d2t:
        d2t = tuple(token - index for index, token in enumerate(d2t))
    vocab_size = layout.spec.vocab_size
    if t2d is None and (mask := layout.tensors.get("t2d")):
        # t2d and the config disagree on the vocabulary size, and either may be right. A rule reports the mismatch.
        vocab_size = max(vocab_size, mask.elements)
    return VocabMaps(vocab_size, d2t, t2d if t2d and set(t2d) <= {0, 1} else None)


def _read_map(source: Source, layout: Layout, name: str) -> tuple[Any, ...] | None:
    if not layout.fits(name) or not can_unpack(tensor := layout.tensors[name]):
        return None
    if tensor.span > _MAX_MAP_BYTES:
        raise CannotCheckError(f"The vocabulary map {name} has {tensor.elements:,} entries, which is too many to read.")
    values = read_vector(source, tensor)
    if not isinstance(values[0], float):
        return values
    return tuple(map(int, values)) if all(map(float.is_integer, values)) else None
