"""A stored tensor's elements, in row order, whatever its container and strides."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any

from eagle3_spec.io.sources.base import CHUNK_BYTES, Range, Source
from eagle3_spec.spec.tensors.stored import BITS, StoredTensor

_CODES = {
    **dict(zip(("I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"), "bhiqBHIQ", strict=True)),
    **{"BOOL": "B", "F16": "e", "F32": "f", "F64": "d"},
}


def has_numbers(tensor: StoredTensor) -> bool:
    return tensor.dtype in _CODES or tensor.dtype == "BF16"


def unpack(dtype: str, raw: bytes) -> tuple[Any, ...]:
    """Decode without numpy, which depths config and structure do not import."""
    if dtype == "BF16":  # the upper half of a float32
        wide = bytearray(2 * len(raw))
        wide[2::4], wide[3::4] = raw[0::2], raw[1::2]
        return unpack("F32", bytes(wide))
    return struct.unpack(f"<{len(raw) * 8 // BITS[dtype]}{_CODES[dtype]}", raw)


def read_vector(source: Source, tensor: StoredTensor) -> tuple[Any, ...]:
    """A small tensor of one dimension, or a contiguous one of any, by byte range."""
    values = unpack(tensor.dtype, source.read(tensor.file, tensor.offset, tensor.span))
    if tensor.strides is None:
        return values
    return tuple(values[index * tensor.strides[0]] for index in range(tensor.elements))


def spread(total: int, most: int) -> list[int]:
    """Up to `most` indices, evenly spaced."""
    return sorted({total * index // most for index in range(most)})


def row_bytes(source: Source, tensor: StoredTensor, rows: Iterable[int]) -> bytes:
    """These rows of a matrix, one after another."""
    length = tensor.nbytes // tensor.shape[0]
    return b"".join(tensor_ranges(source, tensor, [(row * length, (row + 1) * length) for row in rows]))


def tensor_ranges(source: Source, tensor: StoredTensor, ranges: list[Range]) -> Iterator[bytes]:
    if tensor.strides is None:
        return source.read_ranges(
            tensor.file, [(tensor.offset + start, tensor.offset + stop) for start, stop in ranges]
        )
    return (tensor_bytes(source, tensor, start, stop) for start, stop in ranges)


def tensor_chunks(source: Source, tensor: StoredTensor, start: int, stop: int) -> Iterator[bytes | memoryview]:
    """The tensor's bytes from `start` to `stop`. Each piece is valid only until the next is asked for."""
    if tensor.strides is None:
        yield from source.chunks(tensor.file, tensor.offset + start, tensor.offset + stop)
        return
    import numpy as np

    width = BITS[tensor.dtype] // 8
    storage = np.frombuffer(source.shared_buffer(tensor.file, tensor.offset, tensor.span), f"<u{width}")
    view = np.lib.stride_tricks.as_strided(storage, tensor.shape, [n * width for n in tensor.strides], writeable=False)
    for position in range(start, stop, CHUNK_BYTES):
        yield view.flat[position // width : min(position + CHUNK_BYTES, stop) // width].data.cast("B")


def tensor_bytes(source: Source, tensor: StoredTensor, start: int, stop: int) -> bytes:
    if tensor.strides is None:
        return source.read(tensor.file, tensor.offset + start, stop - start)
    return b"".join(map(bytes, tensor_chunks(source, tensor, start, stop)))


def same_bytes(source: Source, one: StoredTensor, other: StoredTensor) -> bool:
    chunks = (map(bytes, tensor_chunks(source, tensor, 0, tensor.nbytes)) for tensor in (one, other))
    return one.nbytes == other.nbytes and all(mine == theirs for mine, theirs in zip(*chunks, strict=True))
