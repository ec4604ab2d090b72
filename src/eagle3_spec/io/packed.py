"""Dequantise packed matrices: GGUF's block types, NVFP4, INT4 and INT8."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_spec.io.arrays import row_range_bytes
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.tensors.packed import INTEGER_BITS, NVFP4, PACKED_INTEGERS, UNPACKED_INT8
from eagle3_spec.spec.tensors.stored import FP8, GGUF_SCALES, TORCH_NAMES, StoredTensor

Values = NDArray[np.float32]

# The value of each 4-bit NVFP4 code.
_E2M1 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)


@cache
def _fp8_values(dtype: str) -> Values:
    """Return a table of the value of each of the 256 bytes in this FP8 type."""
    mantissa_bits = 3 if "E4" in dtype else 2
    bias = 2 ** (6 - mantissa_bits) - (0 if "FNUZ" in dtype else 1)
    exponent, mantissa = np.divmod(np.arange(128), 2**mantissa_bits)
    # A zero exponent marks a subnormal number, which has no leading 1.
    magnitudes = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if dtype == "F8_E5M2":
        magnitudes[0x7C] = np.inf
        magnitudes[0x7D:] = np.nan
    values = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    values[[0x80] if "FNUZ" in dtype else [0x7F, 0xFF]] = np.nan
    return values


def as_floats(dtype: str, raw: bytes) -> Values:
    if dtype == "BF16":  # a bfloat16 is the upper half of a float32
        wide: NDArray[np.uint32] = np.left_shift(np.frombuffer(raw, "<u2"), 16, dtype=np.uint32)
        return wide.view(np.float32)
    if dtype in FP8:
        return _fp8_values(dtype)[np.frombuffer(raw, np.uint8)]
    return np.frombuffer(raw, TORCH_NAMES[dtype]).astype(np.float32)


def unpack_rows(source: Source, tensor: StoredTensor, start: int, stop: int) -> Values:
    """Return the dequantised values of rows `start` to `stop` of a packed matrix."""
    raw = np.frombuffer(row_range_bytes(source, tensor, start, stop), np.uint8).reshape(stop - start, -1)
    if tensor.dtype in GGUF_SCALES:
        import gguf  # slow to import

        with np.errstate(all="ignore"):
            values: Values = gguf.quants.dequantize(raw, gguf.GGMLQuantizationType[tensor.dtype])
        return values
    # After the scale comes NVFP4's global scale, or the zero points of an asymmetric integer matrix.
    scale, *extras = tensor.scales
    has_one_scale = len(scale.shape) < 2
    scale_rows = (0, 1) if has_one_scale else (start, stop)
    factors = as_floats(scale.dtype, row_range_bytes(source, scale, *scale_rows))
    if tensor.dtype == NVFP4:
        values = _E2M1[_nibbles(raw)]
        factors = factors * as_floats(extras[0].dtype, row_range_bytes(source, extras[0], 0, 1))
    else:
        values = _integers(tensor.dtype, raw).astype(np.float32)
    groups = values.reshape(len(factors), -1)  # a view, so changing it changes `values`
    if extras and tensor.dtype != NVFP4:
        groups -= _zero_points(source, tensor, *scale_rows).reshape(-1, 1)
    groups *= factors[:, None]
    return values


def _nibbles(raw: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.stack([raw & 15, raw >> 4], -1).reshape(len(raw), -1)


def _integers(dtype: str, raw: NDArray[np.uint8]) -> NDArray[np.int16]:
    if dtype == UNPACKED_INT8:
        return raw.view(np.int8).astype(np.int16)
    bits = PACKED_INTEGERS[dtype]
    return (_nibbles(raw) if bits == 4 else raw).astype(np.int16) - np.int16(2 ** (bits - 1))  # stored with an offset


def _zero_points(source: Source, tensor: StoredTensor, start: int, stop: int) -> NDArray[Any]:
    """Return the zero points of these rows. Packed zero points run down the columns, not along the rows."""
    zero_points = tensor.scales[1]
    if zero_points.dtype == "I8":
        return np.frombuffer(row_range_bytes(source, zero_points, start, stop), np.int8)
    per_word = 32 // INTEGER_BITS[tensor.dtype]
    words = np.frombuffer(row_range_bytes(source, zero_points, start // per_word, -(-stop // per_word)), "<i4")
    by_column = np.ascontiguousarray(words.reshape(-1, zero_points.shape[1]).T).view(np.uint8)
    return _integers(tensor.dtype, by_column).T[start % per_word :][: stop - start]


def unit_of(tensor: StoredTensor) -> tuple[int, int]:
    """Return (number of values, number of bytes) for one unit of a packed matrix.

    A unit is the group of values that can be checked together without dequantising. A row consists of whole units.
    """
    assert tensor.block is not None
    if tensor.dtype in GGUF_SCALES:
        return tensor.block
    row_bytes = tensor.nbytes // tensor.shape[0]
    size = next(size for size in (8, 4, 2, 1) if row_bytes % size == 0)
    return size * tensor.block[0], size


def block_scales(tensor: StoredTensor, raw: bytes) -> list[NDArray[np.uint16]]:
    """Return the bits, without the sign, of each float16 scale that is stored inside the tensor's blocks.

    Only these scales can be NaN or infinite. The list is empty for a type that keeps its scales in other tensors.
    """
    if tensor.dtype not in GGUF_SCALES:
        return []
    _, block_bytes = unit_of(tensor)
    blocks = np.frombuffer(raw, "<u2").reshape(-1, block_bytes // 2)
    return [blocks[:, position] & 0x7FFF for position in GGUF_SCALES[tensor.dtype]]


def zero_units(tensor: StoredTensor, raw: bytes) -> NDArray[np.bool_]:
    """Return a mask of the units whose values are all zero, or whose bytes are all zero."""
    if scales := block_scales(tensor, raw):
        return np.asarray(np.bitwise_or.reduce(scales) == 0, bool)
    _, unit_bytes = unit_of(tensor)
    units = np.frombuffer(raw, f"<u{unit_bytes}")
    if tensor.dtype == NVFP4:  # clear the sign bits, because NVFP4 has a negative zero
        units = units & int.from_bytes(b"\x77" * unit_bytes)
    is_zero = np.asarray(units == 0, bool)
    if tensor.dtype in PACKED_INTEGERS:  # these are stored with an offset, so the value 0 is 0x8 or 0x80
        is_zero |= units == int.from_bytes((b"\x88" if tensor.dtype == "INT4" else b"\x80") * unit_bytes)
    return is_zero
