"""The values of packed matrices: GGUF's block types, NVFP4, INT4 and INT8."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_spec.io.arrays import tensor_bytes
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.tensors.packed import INTEGER_BITS, NVFP4, PACKED_INTEGERS, SIGNED_INT8
from eagle3_spec.spec.tensors.stored import FP8, GGUF_SCALES, TORCH_NAMES, StoredTensor

Values = NDArray[np.float32]
Mask = NDArray[np.bool_]

_E2M1 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)


@cache
def _fp8_values(dtype: str) -> Values:
    """The value of each byte."""
    bits = 3 if "E4" in dtype else 2
    bias = 2 ** (6 - bits) - (0 if "FNUZ" in dtype else 1)
    exponent, mantissa = np.divmod(np.arange(128), 2**bits)
    # A zero exponent marks a subnormal number, which has no leading 1.
    sizes = ((exponent > 0) + mantissa / 2**bits) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if dtype == "F8_E5M2":
        sizes[0x7C], sizes[0x7D:] = np.inf, np.nan
    values = np.concatenate([sizes, -sizes]).astype(np.float32)
    values[[0x80] if "FNUZ" in dtype else [0x7F, 0xFF]] = np.nan
    return values


def as_floats(dtype: str, raw: bytes) -> Values:
    if dtype == "BF16":  # the upper half of a float32
        wide: NDArray[np.uint32] = np.left_shift(np.frombuffer(raw, "<u2"), 16, dtype=np.uint32)
        return wide.view(np.float32)
    if dtype in FP8:
        return _fp8_values(dtype)[np.frombuffer(raw, np.uint8)]
    return np.frombuffer(raw, TORCH_NAMES[dtype]).astype(np.float32)


def unpack_rows(source: Source, tensor: StoredTensor, start: int, stop: int) -> Values:
    raw = np.frombuffer(_row_bytes(source, tensor, start, stop), np.uint8).reshape(stop - start, -1)
    if tensor.dtype in GGUF_SCALES:
        import gguf  # slow to import

        with np.errstate(all="ignore"):
            values: Values = gguf.quants.dequantize(raw, gguf.GGMLQuantizationType[tensor.dtype])
        return values
    scale, *others = tensor.scales
    is_one = len(scale.shape) < 2  # one scale for the whole matrix
    factors = as_floats(scale.dtype, _row_bytes(source, scale, *((0, 1) if is_one else (start, stop))))
    if tensor.dtype == NVFP4:
        levels = _E2M1[_nibbles(raw)]
        factors = factors * as_floats(others[0].dtype, _row_bytes(source, others[0], 0, 1))
    else:
        levels = _integers(tensor.dtype, raw).astype(np.float32)
    groups = levels.reshape(len(factors), -1)
    if others and tensor.dtype != NVFP4:
        groups -= _zero_points(source, tensor, *((0, 1) if is_one else (start, stop))).reshape(-1, 1)
    groups *= factors[:, None]
    return levels


def _row_bytes(source: Source, tensor: StoredTensor, start: int, stop: int) -> bytes:
    length = tensor.nbytes // (tensor.shape[0] if tensor.shape else 1)
    return tensor_bytes(source, tensor, start * length, stop * length)


def _nibbles(raw: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.stack([raw & 15, raw >> 4], -1).reshape(len(raw), -1)


def _integers(kind: str, raw: NDArray[np.uint8]) -> NDArray[np.int16]:
    if kind == SIGNED_INT8:
        return raw.view(np.int8).astype(np.int16)
    bits = PACKED_INTEGERS[kind]
    return (_nibbles(raw) if bits == 4 else raw).astype(np.int16) - np.int16(1 << bits - 1)


def _zero_points(source: Source, tensor: StoredTensor, start: int, stop: int) -> NDArray[Any]:
    """Where they are packed, it is down the columns."""
    zero = tensor.scales[1]
    if zero.dtype == "I8":
        return np.frombuffer(_row_bytes(source, zero, start, stop), np.int8)
    per_word = 32 // INTEGER_BITS[tensor.dtype]
    words = np.frombuffer(_row_bytes(source, zero, start // per_word, -(-stop // per_word)), "<i4")
    by_column = np.ascontiguousarray(words.reshape(-1, zero.shape[1]).T).view(np.uint8)
    return _integers(tensor.dtype, by_column).T[start % per_word :][: stop - start]


def unit_of(tensor: StoredTensor) -> tuple[int, int]:
    """The values and the bytes that are judged together, without unpacking them. A row holds whole units."""
    assert tensor.block is not None
    if tensor.dtype in GGUF_SCALES:
        return tensor.block
    row_bytes = tensor.nbytes // tensor.shape[0]
    size = next(size for size in (8, 4, 2, 1) if row_bytes % size == 0)
    return size * tensor.block[0], size


def block_scales(tensor: StoredTensor, raw: bytes) -> list[NDArray[np.uint16]]:
    """The bits, without the sign, of the float16 scales in each GGUF block. Only they can be NaN or infinite."""
    halves = np.frombuffer(raw, "<u2").reshape(-1, unit_of(tensor)[1] // 2)
    return [halves[:, place] & 0x7FFF for place in GGUF_SCALES[tensor.dtype]]


def dead_units(tensor: StoredTensor, raw: bytes) -> Mask:
    """The units whose values are all zero, or whose bytes are."""
    if tensor.dtype in GGUF_SCALES:
        return np.asarray(np.bitwise_or.reduce(block_scales(tensor, raw)) == 0, bool)
    words = np.frombuffer(raw, f"<u{(size := unit_of(tensor)[1])}")
    if tensor.dtype == NVFP4:  # it has a negative zero
        words = words & int.from_bytes(b"\x77" * size)
    dead = np.asarray(words == 0, bool)
    if tensor.dtype in PACKED_INTEGERS:
        dead |= words == int.from_bytes((b"\x88" if tensor.dtype == "INT4" else b"\x80") * size)
    return dead
