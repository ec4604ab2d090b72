"""Statistics of a sample of a weight, which tell trained values from implausible ones."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from eagle3_spec.io.arrays import spread, tensor_ranges
from eagle3_spec.io.packed import unpack_rows
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.tensors.stored import StoredTensor

ROWS, COLUMNS, _BLOCK = 256, 1024, 16
MIN_DENSITY, _MIN_UNPRUNED = 0.6, 0.8
_MIN_SIDE, _MIN_ELEMENTS, _MIN_JUDGED_VALUES = 128, 2**17, 64
_NARROW_RATIO, _USUAL_RATIOS, _WIDE_RATIO = 1.5, (2, 20), 300
_TINY_MEDIAN, _USUAL_MEDIANS = 1e-7, (1e-4, 30)
_BELOW_FP8_PRECISION = 2**20 - 1  # all but the first three of float32's 23 fraction bits
_MOST_BY_CHANCE = 1.5
Values = NDArray[np.float32]
Columns = NDArray[np.int64]


@dataclass(frozen=True)
class Sample:
    rms: float
    evenness: float
    """The mean magnitude over the root mean square: 0.8 for normal values, and 1 if all are of one size."""
    not_positive: float
    """The share of the values that are zero or negative."""
    structure: float | None
    """How far a matrix is from independent draws, in standard errors. None if it is too small or too sparse."""
    rounding: float
    """The trace of training in pure bfloat16, in standard errors."""
    density: float
    """The share of the values that are not zero."""
    has_equal_rows: bool
    true_dtype: str | None
    """The other 16-bit type, if the bits are implausible as they are labelled and plausible in that type."""
    grid: str | None
    """The word FP8 or integer, if every value is exactly such a number."""

    @property
    def training_score(self) -> float | None:
        return None if self.structure is None else max(self.structure, self.rounding)


def read_rows(source: Source, tensor: StoredTensor, rows: Iterable[int], columns: Columns | None = None) -> Values:
    """These rows of a float or a packed tensor. A vector counts as one row."""
    # Up to _BLOCK consecutive rows share one read.
    groups = groupby(enumerate(rows), lambda item: (item[1] - item[0], item[0] // _BLOCK))
    runs = [[row for _, row in group] for _, group in groups]
    if tensor.block:
        unpacked = (unpack_rows(source, tensor, run[0], run[-1] + 1) for run in runs)
        return np.concatenate([block if columns is None else block.take(columns, 1) for block in unpacked])
    width, dtype = tensor.shape[-1], np.dtype("<u2" if tensor.dtype == "BF16" else tensor.type_name)
    length, blocks = width * dtype.itemsize, []
    for raw in tensor_ranges(source, tensor, [(run[0] * length, (run[-1] + 1) * length) for run in runs]):
        block = np.frombuffer(raw, dtype).reshape(-1, width)
        blocks.append(block if columns is None else block.take(columns, 1))
    stored = np.concatenate(blocks)
    if tensor.dtype == "BF16":  # the upper half of a float32
        stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    return stored.astype(np.float32, copy=False)


def sample_of(source: Source, tensor: StoredTensor) -> Sample:
    height, width = tensor.elements // tensor.shape[-1], tensor.shape[-1]
    starts = (block * _BLOCK for block in spread(math.ceil(height / _BLOCK), ROWS // _BLOCK))
    rows = [row for start in starts for row in range(start, min(start + _BLOCK, height))]
    values = read_rows(source, tensor, rows, np.array(spread(width, COLUMNS)))
    peak, not_positive = float(max(values.max(), -values.min())) or 1.0, np.count_nonzero(values <= 0) / values.size
    rounding = 0.0 if tensor.block else _rounding(values)
    has_equal_rows = len(values) > 1 and bool((values == values[0]).all())
    one_row_a_block = values[::_BLOCK].ravel()
    nonzero = one_row_a_block[one_row_a_block != 0]
    grid = _grid(nonzero) if len(nonzero) >= _MIN_JUDGED_VALUES else None
    # Pruning leaves only large values, which hardly vary either.
    is_judged = len(nonzero) >= max(_MIN_JUDGED_VALUES, _MIN_UNPRUNED * len(one_row_a_block))
    true_dtype = _true_dtype(nonzero) if is_judged else None
    values /= peak  # so that no power of it overflows
    rms = float(np.sqrt(np.einsum("ij,ij", values, values) / values.size))
    is_large = min(values.shape) >= _MIN_SIDE and tensor.elements >= _MIN_ELEMENTS
    # Pruning wipes out the signs of light training.
    density = np.count_nonzero(values != 0) / values.size
    structure = _structure(values) if is_large and density > MIN_DENSITY else None
    evenness = float(np.abs(values).mean()) / (rms or 1.0)
    return Sample(
        rms * peak, evenness, float(not_positive), structure, rounding, float(density), has_equal_rows, true_dtype, grid
    )


def _true_dtype(values: Values) -> str | None:
    """Read as bfloat16, float16 values are tiny and vary hugely. The other way round, they hardly vary."""
    ratio = _quartile_ratio(values)
    other: NDArray[np.floating]
    with np.errstate(all="ignore"):
        if ratio > _WIDE_RATIO and np.median(np.abs(values)) < _TINY_MEDIAN:
            name, other = "float16", (values.view(np.uint32) >> 16).astype(np.uint16).view(np.float16)
        elif ratio < _NARROW_RATIO:
            name, other = (
                "bfloat16",
                (values.astype(np.float16).view(np.uint16).astype(np.uint32) << 16).view(np.float32),
            )
        else:
            return None
        other = np.abs(other.astype(np.float32))
        is_usual = _USUAL_RATIOS[0] < _quartile_ratio(other) < _USUAL_RATIOS[1]
        return name if is_usual and _USUAL_MEDIANS[0] < np.median(other) < _USUAL_MEDIANS[1] else None


def _quartile_ratio(values: Values) -> float:
    """The upper quartile of the magnitudes over the lower one. It is 3.6 for normal values, and 3 for uniform ones."""
    magnitudes = np.sort(np.abs(values))
    return float(magnitudes[3 * len(values) // 4]) / max(float(magnitudes[len(values) // 4]), 1e-300)


def _grid(values: Values) -> str | None:
    if (values == np.rint(values)).all():
        return "integer"
    return None if (values.view(np.uint32) & _BELOW_FP8_PRECISION).any() else "FP8"


def _rounding(values: Values) -> float:
    """Without a float32 copy, small updates leave weights stuck at the powers of two, where the spacing doubles.

    Random values are a power of two hardly more often than the next value, or, on a coarse grid, than 1.5 times one.
    """
    fractions = values.view(np.uint32) & 0x7F_FFFF
    powers = np.count_nonzero(fractions == 0) - np.count_nonzero(values == 0)
    others = max(np.count_nonzero(fractions == fraction) for fraction in (0x01_0000, 0x40_0000))
    return float((powers - _MOST_BY_CHANCE * others) / math.sqrt(powers + _MOST_BY_CHANCE**2 * others + 1))


def _structure(values: Values) -> float:
    """Training correlates the rows, and makes rows and columns differ in length. Take the clearest of the three signs.

    The top singular value alone would not do: many trained value projections have that of a random matrix.
    """
    squares = np.square(values)
    fourth_moment = float(np.einsum("ij,ij->i", squares, squares).sum()) / squares.size
    scatter, signs = fourth_moment - float(squares.mean()) ** 2 or 1.0, []
    for axis, length in enumerate(values.shape):
        means = squares.mean(axis)
        signs.append((float(means.var(ddof=1)) * length / scatter - 1) / np.sqrt(2 / len(means)))
    rows, columns = values.shape
    gram = (values @ values.T).astype(np.float64)
    lengths = np.maximum(gram.diagonal(), 1e-30)
    mean_square_cosine = (float((gram**2 / np.outer(lengths, lengths)).sum()) - rows) / (rows * (rows - 1))
    signs.append((mean_square_cosine * columns - 1) * rows / 2)
    return max(float(max(signs)), 0.0)  # an orthogonal initialisation lies far below chance
