"""Read both drafts' weights as float32, and measure how much each tensor has changed.

The weights are streamed a few rows at a time, so memory use does not grow with the size of the draft.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.io.arrays import tensor_bytes, tensor_chunks
from eagle3_spec.io.packed import Values, as_floats, unpack_rows
from eagle3_spec.io.sources.base import Progress, Source
from eagle3_spec.io.threads import map_large, thread_pool
from eagle3_spec.report.diff import Status, TensorChange
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.schemes import block_grid, block_shape, scale_of
from eagle3_spec.spec.tensors.stored import BITS, FP8, StoredTensor
from eagle3_spec.spec.tensors.table import MAPS, unfused

# A band is the (start, stop) of the rows that are read at one time. Both drafts' bands together fit the CPU cache.
_Band = tuple[int, int]
_BAND_VALUES = 2**17
_BANDS_PER_TASK = 256
# The number of bfloat16 values that are converted at one time. More would not fit the CPU cache as float32.
_CHUNK_VALUES = 2**18
# A float32 sum of squares below this may have lost its precision to underflow.
_MIN_EXACT_SUM = 1e-30


class Fp8Scale(NamedTuple):
    """The scale tensor of an FP8 weight."""

    tensor: StoredTensor
    block: tuple[int, int]
    """The number of rows and columns of the weight that share one scale value."""


@dataclass(frozen=True)
class Matrix:
    """A weight whose rows can be read as float32, however it is stored. A vector counts as one column."""

    source: Source
    tensor: StoredTensor
    shape: tuple[int, ...]
    first_row: int = 0
    """The row at which this weight starts in a fused tensor, such as qkv_proj."""
    interleaved_rows: int = 1
    """The size of each group of interleaved rows: head_dim for q_proj and k_proj in a GGUF, and otherwise 1.

    The start and stop that are passed to `rows()` must be multiples of this.
    """
    scale: Fp8Scale | None = None

    @property
    def height(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def is_readable(self) -> bool:
        return bool(self.tensor.block) or (BITS[self.tensor.dtype] >= 8 and self.tensor.dtype not in ("C64", "F8_E8M0"))

    @property
    def is_plain_bfloat16(self) -> bool:
        return self.tensor.dtype == "BF16" and self.interleaved_rows == 1

    def rows(self, start: int, stop: int) -> Values:
        """Return these rows, dequantised and in the Hugging Face row order."""
        first = self.first_row + start
        last = self.first_row + stop
        if self.tensor.block:
            values = unpack_rows(self.source, self.tensor, first, last)
        else:
            row_bytes = self.width * BITS[self.tensor.dtype] // 8
            raw = tensor_bytes(self.source, self.tensor, first * row_bytes, last * row_bytes)
            values = as_floats(self.tensor.dtype, raw)
        values = values.reshape(stop - start, self.width)
        if self.scale:
            values *= self._scale_factors(self.scale, first, last)
        if self.interleaved_rows > 1:
            values = values.reshape(-1, self.interleaved_rows // 2, 2, self.width).swapaxes(1, 2).reshape(values.shape)
        return values

    def bfloat16_chunks(self, start: int, stop: int) -> Iterator[Values]:
        """Yield these rows in flat chunks, twice as fast as `rows`. Each chunk overwrites the previous one."""
        first_byte, last_byte = (2 * (self.first_row + row) * self.width for row in (start, stop))
        buffer = np.empty(_CHUNK_VALUES, np.uint32)
        for chunk in tensor_chunks(self.source, self.tensor, first_byte, last_byte):
            for first in range(0, len(chunk) // 2, _CHUNK_VALUES):
                bits = np.frombuffer(chunk, "<u2")[first : first + _CHUNK_VALUES]
                yield np.left_shift(bits, 16, dtype=np.uint32, out=buffer[: len(bits)]).view(np.float32)

    def _scale_factors(self, scale: Fp8Scale, first: int, last: int) -> Values:
        """Return the scale of each value in these rows of the stored tensor."""
        block_rows, block_columns = scale.block
        scale_rows = np.arange(first, last) // block_rows
        row_bytes = scale.tensor.nbytes // block_grid(scale.block, self.tensor.shape)[0]
        raw = tensor_bytes(self.source, scale.tensor, scale_rows[0] * row_bytes, (scale_rows[-1] + 1) * row_bytes)
        grid = as_floats(scale.tensor.dtype, raw).reshape(scale_rows[-1] + 1 - scale_rows[0], -1)
        return np.asarray(grid[scale_rows - scale_rows[0]].repeat(block_columns, 1)[:, : self.width], np.float32)


def matrices_of(draft: Checkpoint) -> dict[str, Matrix]:
    """Return the draft's tensors by canonical name, without the vocabulary maps, the scales and any unused copies."""
    layout = draft.layout
    matrices = {
        layout.spec.names.split(tensor.name).canonical: Matrix(draft.source, tensor, tensor.shape)
        for tensor in layout.unknown
    }
    for name in layout.tensors:
        if name not in MAPS and layout.table[name].used:
            matrices.update(_unfused_matrices(draft.source, layout, name))
    return matrices


def _unfused_matrices(source: Source, layout: Layout, name: str) -> Iterator[tuple[str, Matrix]]:
    """Yield (name, matrix) for a stored tensor, or for each of its parts if it is fused."""
    tensor = layout.tensors[name]
    spec = layout.spec
    whole = Matrix(source, tensor, tensor.shape)
    if not layout.fits(name):  # a tensor of the wrong shape cannot be split or scaled
        yield name, whole
        return
    scale = scale_of(layout, name) if tensor.dtype in FP8 and len(tensor.shape) == 2 else None
    if scale and (block := block_shape(spec, tensor.shape, scale.shape)):
        whole = replace(whole, scale=Fp8Scale(scale, block))
    is_q_or_k = name.endswith(("q_proj.weight", "k_proj.weight"))
    if is_q_or_k and spec.trainer_format.interleaved_qk and spec.head_dim % 2 == 0:
        whole = replace(whole, interleaved_rows=spec.head_dim)
    for part_name, rows in unfused(spec, name, whole.height):
        yield part_name, replace(whole, shape=(len(rows), *tensor.shape[1:]), first_row=rows.start)


def whole_head_rows(rows: int, a: Matrix, b: Matrix) -> int:
    """Round a number of rows down to whole attention heads of both matrices, but not to zero."""
    unit = math.lcm(a.interleaved_rows, b.interleaved_rows)
    return max(rows // unit, 1) * unit


@dataclass(frozen=True)
class Distance:
    """Sums of squares that describe how far B's values are from A's. The distances of a tensor's parts add up."""

    squared_norm_a: float = 0.0
    squared_change: float = 0.0
    squared_norm_b: float = 0.0

    def __add__(self, other: "Distance") -> "Distance":
        return Distance(
            self.squared_norm_a + other.squared_norm_a,
            self.squared_change + other.squared_change,
            self.squared_norm_b + other.squared_norm_b,
        )

    @property
    def relative(self) -> float:
        """The relative change ‖B − A‖ / ‖A‖. If A is all zeros, any change counts as 1."""
        if not self.squared_norm_a:
            return float(self.squared_change != 0)
        return math.sqrt(self.squared_change / self.squared_norm_a)

    @property
    def cosine(self) -> float:
        """The cosine similarity of A and B. It is NaN if either is all zeros, or if the change is infinite."""
        norms = math.sqrt(self.squared_norm_a * self.squared_norm_b)
        if not norms or not math.isfinite(self.squared_change):
            return math.nan
        return (self.squared_norm_a + self.squared_norm_b - self.squared_change) / (2 * norms)

    def has_same_norm(self, tolerance: float) -> bool:
        """Return whether the squared norms of A and B agree within this relative tolerance."""
        is_close = math.isclose(self.squared_norm_a, self.squared_norm_b, rel_tol=tolerance)
        return is_close and math.isfinite(self.squared_change)


def distance(a: Values, b: Values) -> Distance:
    """Return the distance between two arrays. It is infinite if one has a NaN or infinity where the other does not."""
    with np.errstate(all="ignore"):
        flat_a = a.reshape(-1)
        difference = (b - a).reshape(-1)
        squared_norm_a = float(flat_a.dot(flat_a))
        change = float(difference.dot(difference))
        has_overflowed = not math.isfinite(squared_norm_a + change)
        has_underflowed = squared_norm_a <= _MIN_EXACT_SUM or (change <= _MIN_EXACT_SUM and difference.any())
        if not has_overflowed and not has_underflowed:
            flat_b = b.reshape(-1)
            return Distance(squared_norm_a, change, float(flat_b.dot(flat_b)) if change else squared_norm_a)

        # A value is not finite, or its square is outside the range of float32. Compute again in float64.
        is_equal = (a == b) | (np.isnan(a) & np.isnan(b))
        change = float(np.square(np.where(is_equal, 0, b.astype(float) - a)).sum())
        squared_norm_a, squared_norm_b = (
            float(np.square(values[np.isfinite(values)].astype(float)).sum()) for values in (a, b)
        )
    return Distance(squared_norm_a, change if math.isfinite(change) else math.inf, squared_norm_b)


def row_distance(a: Matrix, b: Matrix, row_pairs: Iterable[tuple[int, int]]) -> Distance:
    """Return the total distance over pairs of (row in A, row in B)."""
    return sum((distance(a.rows(i, i + 1), b.rows(j, j + 1)) for i, j in row_pairs), Distance())


def tensor_distances(a: dict[str, Matrix], b: dict[str, Matrix], progress: Progress) -> dict[str, Distance]:
    """Return the distance for each tensor that has the same shape in both drafts. The work is spread over threads."""
    totals = {name: Distance() for name in a if name in b and a[name].shape == b[name].shape}
    tasks = [(name, bands) for name in totals for bands in _bands_by_task(a[name], b[name])]

    def measure(task: tuple[str, list[_Band]]) -> Distance:
        name, bands = task
        in_a = a[name]
        in_b = b[name]
        if in_a.is_plain_bfloat16 and in_b.is_plain_bfloat16:
            rows = bands[0][0], bands[-1][1]
            return sum(map(distance, in_a.bfloat16_chunks(*rows), in_b.bfloat16_chunks(*rows)), Distance())
        return sum((distance(in_a.rows(*band), in_b.rows(*band)) for band in bands), Distance())

    with thread_pool() as pool:
        parts = map_large(pool, measure, tasks, lambda task: a[task[0]].tensor.nbytes)
        for done, ((name, _), part) in enumerate(zip(tasks, parts, strict=True), 1):
            totals[name] += part
            progress("Comparing weights", done, len(tasks))
    return totals


def _bands_by_task(a: Matrix, b: Matrix) -> list[list[_Band]]:
    """Split the rows into bands, and group the bands into tasks for the thread pool."""
    if not a.width:
        return []
    rows = whole_head_rows(_BAND_VALUES // a.width, a, b)
    bands = [(start, min(start + rows, a.height)) for start in range(0, a.height, rows)]
    return [bands[index : index + _BANDS_PER_TASK] for index in range(0, len(bands), _BANDS_PER_TASK)]


def checksum(matrix: Matrix) -> bytes:
    """Return a checksum that does not depend on the order of the values.

    It reads each value's bit pattern as an integer, and takes the sum and the sum of squares of those integers.
    """

    def band_sums(bands: list[_Band]) -> NDArray[np.uint64]:
        total = np.zeros(2, np.uint64)  # the sums may wrap around, which gives the same result in any order
        for band in bands:
            rows = matrix.rows(*band)
            bits = (rows + np.float32(0)).view(np.uint32).ravel().astype(np.uint64)  # adding zero turns -0 into +0
            total += np.array([bits.sum(), bits.dot(bits)])
        return total

    with thread_pool() as pool:
        parts = map_large(pool, band_sums, _bands_by_task(matrix, matrix), lambda _: matrix.tensor.nbytes)
        return bytes(sum(parts, np.zeros(2, np.uint64)).data)


def tensor_changes(
    a: dict[str, Matrix], b: dict[str, Matrix], distances: dict[str, Distance]
) -> dict[str, TensorChange]:
    changes = {}
    for name in a | b:
        change = header_change(a.get(name), b.get(name))
        if (measured := distances.get(name)) and measured.squared_change:
            relative = measured.relative if math.isfinite(measured.squared_change) else None
            change = change.model_copy(update={"status": "changed", "relative_change": relative})
        changes[name] = change
    return changes


def header_change(a: Matrix | None, b: Matrix | None) -> TensorChange:
    """Compare only the dtypes and shapes. The status is "same" if the shapes agree, whatever the values are."""
    status: Status = "only_b" if a is None else "only_a"
    if a and b:
        status = "same" if a.shape == b.shape else "shape"
    return TensorChange(
        status=status,
        relative_change=0 if status == "same" else None,
        dtype_a=a.tensor.type_name if a else None,
        dtype_b=b.tensor.type_name if b else None,
        shape_a=list(a.shape) if a else None,
        shape_b=list(b.shape) if b else None,
    )
