"""Read every weight once. Floats are judged by their bits, so bfloat16 and FP8 need no conversion."""

import struct
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_spec.io.arrays import tensor_bytes, tensor_chunks, unpack
from eagle3_spec.io.packed import as_floats, block_scales, dead_units, unit_of
from eagle3_spec.io.sources.base import CHUNK_BYTES, Progress, Source
from eagle3_spec.io.threads import map_large, thread_pool
from eagle3_spec.spec.tensors.stored import BITS, FP8, GGUF_SCALES, StoredTensor

Span = tuple[int, int]
"""The first index, and the one after the last."""

# Even if four values in five were zero, a run of this length would not occur by chance.
MIN_ZERO_RUN = 128
_TASK_BYTES = 64 * 2**20
# The least magnitude that rounds to infinity in float16.
_FLOAT16_OVERFLOW = 65520.0


@dataclass(frozen=True)
class _Format:
    """Thresholds on a float's bits without the sign. Read as integers, those bits sort as the magnitudes do."""

    infinite: int | None
    nan: int
    large: int | None = None
    negative_zero_is_nan: bool = False


def _bits_of(code: str, value: float) -> int:
    return int.from_bytes(struct.pack(f"<{code}", value), "little")


_FORMATS = {
    "BF16": _Format(0x7F80, 0x7F81, (_bits_of("f", _FLOAT16_OVERFLOW) >> 16) + 1),
    "F16": _Format(0x7C00, 0x7C01),
    "F32": _Format(0x7F80_0000, 0x7F80_0001, _bits_of("f", _FLOAT16_OVERFLOW)),
    "F64": _Format(0x7FF << 52, (0x7FF << 52) + 1, _bits_of("d", _FLOAT16_OVERFLOW)),
    "F8_E4M3": _Format(None, 0x7F),
    "F8_E5M2": _Format(0x7C, 0x7D),
    "F8_E4M3FNUZ": _Format(None, 0x80, negative_zero_is_nan=True),
    "F8_E5M2FNUZ": _Format(None, 0x80, negative_zero_is_nan=True),
}


@dataclass
class Tally:
    count: int = 0
    first: int | None = None
    """The flat index of the first, in row order."""

    def add(self, count: int, first: int | None) -> None:
        self.count += count
        self.first = first if self.first is None else self.first

    def add_mask(self, mask: NDArray[np.bool_], offset: int) -> None:
        if count := int(np.count_nonzero(mask)):
            self.add(count, offset + int(mask.argmax()))


@dataclass
class Scan:
    """What one tensor's values hold."""

    nan: Tally = field(default_factory=Tally)
    infinite: Tally = field(default_factory=Tally)
    large: Tally = field(default_factory=Tally)
    """Values that are finite, but too large for float16."""
    chunks_with_zeros: list[Span] = field(default_factory=list)
    """By flat index. Every run of MIN_ZERO_RUN zeros reaches into one of these."""
    all_zero: bool = True
    any_negative: bool = False
    peak: float = 0.0
    """The largest magnitude, in the chunks without NaN or infinity."""

    @property
    def is_finite(self) -> bool:
        return not self.nan.count and not self.infinite.count

    def extend(self, later: "Scan") -> None:
        for name in ("nan", "infinite", "large"):
            getattr(self, name).add(getattr(later, name).count, getattr(later, name).first)
        self.chunks_with_zeros += later.chunks_with_zeros
        self.all_zero &= later.all_zero
        self.any_negative |= later.any_negative
        self.peak = max(self.peak, later.peak)


def scan_tensors(source: Source, tensors: list[StoredTensor], progress: Progress) -> dict[str, Scan]:
    """Scan the floating-point and the packed tensors, by stored name."""
    floats = [tensor for tensor in tensors if tensor.dtype in _FORMATS or tensor.block]
    for file in dict.fromkeys(tensor.file for tensor in floats):
        source.path(file)  # any download happens here, once, and not in each thread
    tasks = [
        (source, tensor, start, min(start + _whole_units(tensor, _TASK_BYTES), tensor.nbytes))
        for tensor in floats
        for start in range(0, tensor.nbytes, _whole_units(tensor, _TASK_BYTES))
    ]
    scans = {tensor.name: Scan() for tensor in floats}
    done, total = 0, sum(tensor.nbytes for tensor in floats)
    with thread_pool() as pool:
        parts = map_large(pool, lambda task: _scan(*task), tasks, lambda task: task[1].nbytes)
        for (_, tensor, start, stop), part in zip(tasks, parts, strict=True):
            scans[tensor.name].extend(part)
            done += stop - start
            progress("Reading weights", done, total)
    return scans


def _whole_units(tensor: StoredTensor, most: int) -> int:
    return most - most % unit_of(tensor)[1] if tensor.block else most


def _scan_packed(source: Source, tensor: StoredTensor, start: int, stop: int) -> Scan:
    (values, size), scan, step = unit_of(tensor), Scan(), _whole_units(tensor, CHUNK_BYTES)
    for first in range(start, stop, step):
        raw, offset = tensor_bytes(source, tensor, first, min(first + step, stop)), first // size * values
        dead = dead_units(tensor, raw)
        scan.all_zero &= bool(dead.all())
        if dead.any():
            scan.chunks_with_zeros.append((offset, offset + len(dead) * values))
        if tensor.dtype in GGUF_SCALES and (worst := np.maximum.reduce(block_scales(tensor, raw))).max() >= 0x7C00:
            _classify(np.repeat(worst, values), _FORMATS["F16"], scan, offset)
    return scan


def _scan(source: Source, tensor: StoredTensor, start: int, stop: int) -> Scan:
    if tensor.block:
        return _scan_packed(source, tensor, start, stop)
    form, width = _FORMATS[tensor.dtype], BITS[tensor.dtype] // 8
    sign, first_suspect = 1 << (8 * width - 1), form.large or form.infinite or form.nan
    unsigned, signed = np.dtype(f"<u{width}"), np.dtype(f"<i{width}")
    scan, offset, peak = Scan(), start // width, 0
    word_mask = np.full(8 // width, value_mask(tensor.dtype), unsigned).view("<u8")[0]
    has_short_rows = tensor.shape[-1:] < (MIN_ZERO_RUN,)
    for chunk in tensor_chunks(source, tensor, start, stop):
        bits = np.frombuffer(chunk, unsigned)
        # Read as unsigned, the maximum is the largest negative value; as signed, the largest positive one.
        negative, positive = int(bits.max()) - sign, int(bits.view(signed).max())
        scan.all_zero &= max(negative, positive) <= 0
        if has_short_rows or _may_hold_a_run(bits, word_mask):
            scan.chunks_with_zeros.append((offset, offset + len(bits)))
        scan.any_negative |= negative > 0
        if max(negative, positive) < (form.infinite or form.nan):
            peak = max(peak, negative, positive)
        if form.negative_zero_is_nan:
            scan.nan.add_mask(bits == sign, offset)
        elif max(negative, positive) >= first_suspect:
            _classify(bits & (sign - 1), form, scan, offset)
        offset += len(bits)
    scan.peak = _magnitude(tensor.dtype, peak)
    return scan


def value_mask(dtype: str) -> int:
    """The bits that are clear in a zero. In FP8, underflow keeps the sign, so only +0 counts as a trace of damage."""
    return 0xFF if dtype in FP8 else 2 ** (BITS[dtype] - 1) - 1


def _may_hold_a_run(bits: NDArray[Any], mask: np.uint64) -> bool:
    """Test eight bytes in every 56 values. A long run covers such a place, even if a chunk's end cuts it in two."""
    words = bits[: len(bits) // 8 * 8].view("<u8")[:: 7 * bits.itemsize]
    return len(bits) < MIN_ZERO_RUN or int(np.count_nonzero(words & mask)) < len(words)


def _magnitude(dtype: str, bits: int) -> float:
    raw = bits.to_bytes(BITS[dtype] // 8, "little")
    return float((as_floats if dtype in FP8 else unpack)(dtype, raw)[0])


def _classify(magnitudes: NDArray[Any], form: _Format, scan: Scan, offset: int) -> None:
    scan.nan.add_mask(magnitudes >= form.nan, offset)
    if form.infinite:
        scan.infinite.add_mask(magnitudes == form.infinite, offset)
        if form.large:
            scan.large.add_mask((magnitudes >= form.large) & (magnitudes < form.infinite), offset)
