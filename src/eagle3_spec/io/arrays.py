"""A stored tensor's elements, in row order, whatever its container and strides."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eagle3_spec.io.faults import truncated
from eagle3_spec.io.source import Source, unreadable
from eagle3_spec.spec.tensors import BITS, StoredTensor

# Small enough to stay in the processor's cache between the read and the work on it.
CHUNK_BYTES = 512 * 1024

_CODES = {
    **dict(zip(("I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"), "bhiqBHIQ", strict=True)),
    **{"BOOL": "B", "F16": "e", "F32": "f", "F64": "d"},
}


def has_numbers(tensor: StoredTensor) -> bool:
    return tensor.dtype in _CODES or tensor.dtype == "BF16"


def unpack(dtype: str, raw: bytes) -> tuple[Any, ...]:
    """Python numbers, which spares the shallow depths the import of numpy."""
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


def read_row(source: Source, tensor: StoredTensor, row: int) -> tuple[Any, ...]:
    """One row of a contiguous matrix, by byte range."""
    length = tensor.nbytes // tensor.shape[0]
    return unpack(tensor.dtype, source.read(tensor.file, tensor.offset + row * length, length))


def chunks(path: Path, tensor: StoredTensor, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
    """The tensor's bytes from `start` to `stop`, through one reused buffer."""
    stop = tensor.nbytes if stop is None else stop
    try:
        if tensor.strides is not None:
            yield from _gathered(path, tensor, start, stop)
            return
        buffer = memoryview(bytearray(min(CHUNK_BYTES, stop - start)))
        with path.open("rb") as file:
            file.seek(tensor.offset + start)
            for position in range(start, stop, CHUNK_BYTES):
                chunk = buffer[: stop - position]
                if file.readinto(chunk) < len(chunk):
                    raise truncated(tensor.file, path.stat().st_size, tensor.offset + tensor.span, exact=False)
                yield chunk
    except OSError as error:
        raise unreadable(tensor.file, error.strerror) from None


def _gathered(path: Path, tensor: StoredTensor, start: int, stop: int) -> Iterator[memoryview]:
    import numpy as np

    width = BITS[tensor.dtype] // 8
    storage = np.memmap(path, f"<u{width}", "r", tensor.offset, (tensor.span // width,))
    strides = [stride * width for stride in tensor.strides or ()]
    view = np.lib.stride_tricks.as_strided(storage, tensor.shape, strides, writeable=False)
    for position in range(start, stop, CHUNK_BYTES):
        yield view.flat[position // width : min(position + CHUNK_BYTES, stop) // width].data.cast("B")
