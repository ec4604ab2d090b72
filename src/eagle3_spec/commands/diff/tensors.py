"""How far each tensor has moved. The values are streamed in bands, so memory does not grow with the draft."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from eagle3_spec.commands.diff.matrices import Matrix
from eagle3_spec.io.packed import Values
from eagle3_spec.io.sources.base import Progress
from eagle3_spec.io.threads import map_large, thread_pool
from eagle3_spec.report.diff import Status, TensorChange
from eagle3_spec.spec.tensors.stored import StoredTensor

# A band of each draft stays in the processor's cache.
_BAND_VALUES = 2**17
_BANDS_IN_A_TASK = 256
_TINY = 1e-30


@dataclass(frozen=True)
class Distance:
    squared_norm: float = 0.0
    """The sum of the squares of A's values."""
    change: float = 0.0
    """The sum of the squares of the differences."""
    squared_norm_b: float = 0.0
    """The sum of the squares of B's values."""

    def __add__(self, other: "Distance") -> "Distance":
        return Distance(
            self.squared_norm + other.squared_norm,
            self.change + other.change,
            self.squared_norm_b + other.squared_norm_b,
        )

    @property
    def relative(self) -> float:
        return math.sqrt(self.change / self.squared_norm) if self.squared_norm else float(self.change != 0)

    @property
    def cosine(self) -> float:
        """The cosine between A's and B's values. NaN if either is all zeros, or if the change is infinite."""
        norms = math.sqrt(self.squared_norm * self.squared_norm_b)
        is_defined = norms and math.isfinite(self.change)
        return (self.squared_norm + self.squared_norm_b - self.change) / (2 * norms) if is_defined else math.nan


def distance(a: Values, b: Values) -> Distance:
    """It is infinite if a value that is not finite stands in only one of the two."""
    with np.errstate(all="ignore"):
        one, difference = a.reshape(-1), (b - a).reshape(-1)
        squared_norm, change = float(one.dot(one)), float(difference.dot(difference))
        if math.isfinite(squared_norm + change) and squared_norm > _TINY and (change > _TINY or not difference.any()):
            return Distance(squared_norm, change, float(b.reshape(-1).dot(b.reshape(-1))) if change else squared_norm)
        # Some value is not finite, or its square lies beyond float32's range.
        is_equal = (a == b) | (np.isnan(a) & np.isnan(b))
        change = float(np.square(np.where(is_equal, 0, b.astype(float) - a)).sum())
        squared_norm, squared_norm_b = (
            float(np.square(side[np.isfinite(side)].astype(float)).sum()) for side in (a, b)
        )
    return Distance(squared_norm, change if math.isfinite(change) else math.inf, squared_norm_b)


def row_distance(a: Matrix, b: Matrix, pairs: Iterable[tuple[int, int]]) -> Distance:
    """Between each of these rows of A and its partner in B."""
    return sum((distance(a.rows(i, i + 1), b.rows(j, j + 1)) for i, j in pairs), Distance())


def tensor_distances(a: dict[str, Matrix], b: dict[str, Matrix], progress: Progress) -> dict[str, Distance]:
    """Measure each tensor that has the same shape in both drafts."""
    return _distances(
        {name: (a[name], b[name]) for name in a if name in b and a[name].shape == b[name].shape}, progress
    )


def tensor_changes(
    a: dict[str, Matrix], b: dict[str, Matrix], distances: dict[str, Distance]
) -> dict[str, TensorChange]:
    return {name: _change(a.get(name), b.get(name), distances.get(name)) for name in a | b}


def checksum(matrix: Matrix) -> bytes:
    """Sum the values' bits and their squares, which gives the same result for the same values in any order."""

    def sums(starts: range) -> NDArray[np.uint64]:
        total = np.zeros(2, np.uint64)  # the sums wrap around, which does not depend on their order either
        for start in starts:
            rows = matrix.rows(start, min(start + starts.step, matrix.height))
            bits = (rows + np.float32(0)).view(np.uint32).ravel().astype(np.uint64)  # adding zero turns -0 into +0
            total += np.array([bits.sum(), bits.dot(bits)])
        return total

    with thread_pool() as pool:
        parts = map_large(pool, sums, _tasks(matrix, matrix), lambda _: matrix.tensor.nbytes)
        return bytes(sum(parts, np.zeros(2, np.uint64)).data)


def _change(a: Matrix | None, b: Matrix | None, moved: Distance | None) -> TensorChange:
    change = stored_as(*(replace(item.tensor, shape=item.shape) if item else None for item in (a, b)))
    if moved is None or not moved.change:
        return change
    relative = moved.relative if math.isfinite(moved.change) else None
    return change.model_copy(update={"status": "changed", "relative_change": relative})


def stored_as(a: StoredTensor | None, b: StoredTensor | None) -> TensorChange:
    """All that the types and shapes show. Two tensors of one shape are taken to be the same."""
    status: Status = "only_b" if a is None else "only_a"
    if a and b:
        status = "same" if a.shape == b.shape else "shape"
    return TensorChange(
        status=status,
        relative_change=0 if status == "same" else None,
        dtype_a=a.type_name if a else None,
        dtype_b=b.type_name if b else None,
        shape_a=list(a.shape) if a else None,
        shape_b=list(b.shape) if b else None,
    )


def _distances(pairs: dict[str, tuple[Matrix, Matrix]], progress: Progress) -> dict[str, Distance]:
    tasks = [(name, bands) for name, pair in pairs.items() for bands in _tasks(*pair)]
    sums = dict.fromkeys(pairs, Distance())
    with thread_pool() as pool:
        parts = map_large(
            pool, lambda task: _measure(*pairs[task[0]], task[1]), tasks, lambda task: pairs[task[0]][0].tensor.nbytes
        )
        for done, ((name, _), part) in enumerate(zip(tasks, parts, strict=True), 1):
            sums[name] += part
            progress("Comparing weights", done, len(tasks))
    return sums


def _tasks(a: Matrix, b: Matrix) -> list[range]:
    """For each task, the first row of each of its bands."""
    if not a.width:
        return []
    unit = math.lcm(a.head_rows, b.head_rows)
    starts = range(0, a.height, max(_BAND_VALUES // (a.width * unit), 1) * unit)
    return [starts[index : index + _BANDS_IN_A_TASK] for index in range(0, len(starts), _BANDS_IN_A_TASK)]


def _measure(a: Matrix, b: Matrix, starts: range) -> Distance:
    if a.is_plain_bfloat16 and b.is_plain_bfloat16:
        rows = starts[0], min(starts[-1] + starts.step, a.height)
        return sum(map(distance, a.bfloat16_chunks(*rows), b.bfloat16_chunks(*rows)), Distance())
    bands = ((start, min(start + starts.step, a.height)) for start in starts)
    return sum((distance(a.rows(*band), b.rows(*band)) for band in bands), Distance())
