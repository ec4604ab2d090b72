"""Scan every weight once for NaN, infinity and zeros. The scan tests bit patterns, so it converts no dtype."""

import struct
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_spec.io.arrays import tensor_bytes, tensor_chunks, unpack
from eagle3_spec.io.packed import as_floats, block_scales, unit_of, zero_units
from eagle3_spec.io.sources.base import CHUNK_BYTES, Progress, Source
from eagle3_spec.io.threads import map_large, thread_pool
from eagle3_spec.spec.tensors.stored import BITS, FP8, StoredTensor

Span = tuple[int, int]
"""A range of indices as (start, stop). The index `stop` is not included."""

# Even if four values in five were zero, a run of this length would not occur by chance.
MIN_ZERO_RUN = 128
_TASK_BYTES = 64 * 2**20
# The smallest magnitude that rounds to infinity in float16.
_FLOAT16_OVERFLOW = 65520.0


@dataclass(frozen=True)
class _Limits:
    """Thresholds for one float type, as bit patterns without the sign. Such patterns sort like the magnitudes."""

    infinite: int | None  # None if the type has no infinity
    nan: int
    large: int | None = None
    """The smallest magnitude that overflows float16."""
    negative_zero_is_nan: bool = False


def _bits_of(code: str, value: float) -> int:
    return int.from_bytes(struct.pack(f"<{code}", value), "little")


_LIMITS = {
    "BF16": _Limits(0x7F80, 0x7F81, (_bits_of("f", _FLOAT16_OVERFLOW) >> 16) + 1),
    "F16": _Limits(0x7C00, 0x7C01),
    "F32": _Limits(0x7F80_0000, 0x7F80_0001, _bits_of("f", _FLOAT16_OVERFLOW)),
    "F64": _Limits(0x7FF << 52, (0x7FF << 52) + 1, _bits_of("d", _FLOAT16_OVERFLOW)),
    "F8_E4M3": _Limits(None, 0x7F),
    "F8_E5M2": _Limits(0x7C, 0x7D),
    "F8_E4M3FNUZ": _Limits(None, 0x80, negative_zero_is_nan=True),
    "F8_E5M2FNUZ": _Limits(None, 0x80, negative_zero_is_nan=True),
}


@dataclass
class Tally:
    """The number of values of one kind in a tensor, and where the first of them is."""

    count: int = 0
    first: int | None = None
    """The flat index of the first such value, in row-major order."""

    def add(self, count: int, first: int | None) -> None:
        self.count += count
        self.first = first if self.first is None else self.first

    def add_mask(self, mask: NDArray[np.bool_], offset: int) -> None:
        if count := int(np.count_nonzero(mask)):
            self.add(count, offset + int(mask.argmax()))


@dataclass
class Scan:
    nan: Tally = field(default_factory=Tally)
    infinite: Tally = field(default_factory=Tally)
    large: Tally = field(default_factory=Tally)
    """Values that are finite, but too large for float16."""
    chunks_with_zeros: list[Span] = field(default_factory=list)
    """The element range of each chunk that may have many zeros. Every run of MIN_ZERO_RUN zeros overlaps one."""
    all_zero: bool = True
    any_negative: bool = False
    peak: float = 0.0
    """The largest magnitude in the chunks that have no NaN or infinity."""

    @property
    def is_finite(self) -> bool:
        return not self.nan.count and not self.infinite.count

    def extend(self, later: "Scan") -> None:
        """Add the result for a later part of the same tensor."""
        self.nan.add(later.nan.count, later.nan.first)
        self.infinite.add(later.infinite.count, later.infinite.first)
        self.large.add(later.large.count, later.large.first)
        self.chunks_with_zeros += later.chunks_with_zeros
        self.all_zero &= later.all_zero
        self.any_negative |= later.any_negative
        self.peak = max(self.peak, later.peak)


def scan_tensors(source: Source, tensors: list[StoredTensor], progress: Progress) -> dict[str, Scan]:
    """Scan the floating-point and packed tensors, and return the results by stored tensor name."""
    scanned = [tensor for tensor in tensors if tensor.dtype in _LIMITS or tensor.block]
    for file in dict.fromkeys(tensor.file for tensor in scanned):
        source.path(file)  # any download happens here, once, and not in each thread
    tasks = [
        (source, tensor, start, min(start + _whole_units(tensor, _TASK_BYTES), tensor.nbytes))
        for tensor in scanned
        for start in range(0, tensor.nbytes, _whole_units(tensor, _TASK_BYTES))
    ]
    scans = {tensor.name: Scan() for tensor in scanned}
    done = 0
    total = sum(tensor.nbytes for tensor in scanned)
    with thread_pool() as pool:
        parts = map_large(pool, lambda task: _scan(*task), tasks, lambda task: task[1].nbytes)
        for (_, tensor, start, stop), part in zip(tasks, parts, strict=True):
            scans[tensor.name].extend(part)
            done += stop - start
            progress("Reading weights", done, total)
    return scans


def _whole_units(tensor: StoredTensor, nbytes: int) -> int:
    """Round a number of bytes down, so that it does not split a unit of a packed matrix."""
    return nbytes - nbytes % unit_of(tensor)[1] if tensor.block else nbytes


def _scan_packed(source: Source, tensor: StoredTensor, start: int, stop: int) -> Scan:
    unit_values, unit_bytes = unit_of(tensor)
    step = _whole_units(tensor, CHUNK_BYTES)
    scan = Scan()
    for position in range(start, stop, step):
        raw = tensor_bytes(source, tensor, position, min(position + step, stop))
        offset = position // unit_bytes * unit_values
        is_zero = zero_units(tensor, raw)
        scan.all_zero &= bool(is_zero.all())
        if is_zero.any():
            scan.chunks_with_zeros.append((offset, offset + len(is_zero) * unit_values))
        if scales := block_scales(tensor, raw):
            largest = np.maximum.reduce(scales)
            if largest.max() >= _LIMITS["F16"].infinite:
                _count_special_values(np.repeat(largest, unit_values), _LIMITS["F16"], scan, offset)
    return scan


def _scan(source: Source, tensor: StoredTensor, start: int, stop: int) -> Scan:
    """Scan the bytes from `start` to `stop` of one tensor."""
    if tensor.block:
        return _scan_packed(source, tensor, start, stop)
    limits = _LIMITS[tensor.dtype]
    item_size = BITS[tensor.dtype] // 8
    sign = 1 << (8 * item_size - 1)
    first_non_finite = limits.infinite or limits.nan
    first_special = limits.large or first_non_finite
    unsigned, signed = np.dtype(f"<u{item_size}"), np.dtype(f"<i{item_size}")
    word_mask = np.full(8 // item_size, value_mask(tensor.dtype), unsigned).view("<u8")[0]
    has_short_rows = tensor.shape[-1:] < (MIN_ZERO_RUN,)  # _may_have_zero_run could miss such a row of zeros
    scan = Scan()
    offset = start // item_size
    peak = 0
    for chunk in tensor_chunks(source, tensor, start, stop):
        bits = np.frombuffer(chunk, unsigned)
        # The unsigned maximum is the negative value of largest magnitude. The signed maximum is the largest positive.
        negative, positive = int(bits.max()) - sign, int(bits.view(signed).max())
        largest = max(negative, positive)
        scan.all_zero &= largest <= 0
        if has_short_rows or _may_have_zero_run(bits, word_mask):
            scan.chunks_with_zeros.append((offset, offset + len(bits)))
        scan.any_negative |= negative > 0
        if largest < first_non_finite:
            peak = max(peak, largest)
        if limits.negative_zero_is_nan:
            scan.nan.add_mask(bits == sign, offset)
        elif largest >= first_special:
            _count_special_values(bits & (sign - 1), limits, scan, offset)
        offset += len(bits)
    decode = as_floats if tensor.dtype in FP8 else unpack  # as_floats would overflow on a large float64
    scan.peak = float(decode(tensor.dtype, peak.to_bytes(item_size, "little"))[0])
    return scan


def value_mask(dtype: str) -> int:
    """Return the mask of the bits that must be clear for a value to count as zero.

    In FP8, small negative values underflow to -0, so only +0 can be a sign of damage.
    """
    return 0xFF if dtype in FP8 else 2 ** (BITS[dtype] - 1) - 1


def _may_have_zero_run(bits: NDArray[Any], mask: np.uint64) -> bool:
    """Return whether the chunk may hold part of a long run of zeros. It samples one 8-byte word every 56 values.

    A run of MIN_ZERO_RUN zeros always covers a tested position, even if the run is split between two chunks.
    """
    words = bits[: len(bits) // 8 * 8].view("<u8")[:: 7 * bits.itemsize]
    return len(bits) < MIN_ZERO_RUN or int(np.count_nonzero(words & mask)) < len(words)


def _count_special_values(magnitudes: NDArray[Any], limits: _Limits, scan: Scan, offset: int) -> None:
    scan.nan.add_mask(magnitudes >= limits.nan, offset)
    if limits.infinite:
        scan.infinite.add_mask(magnitudes == limits.infinite, offset)
        if limits.large:
            scan.large.add_mask((magnitudes >= limits.large) & (magnitudes < limits.infinite), offset)
