"""Compute statistics on a sample of a weight, to tell trained values from implausible ones."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from eagle3_spec.io.arrays import spread, tensor_ranges
from eagle3_spec.io.packed import Values, unpack_rows
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.tensors.stored import StoredTensor

# A sample has up to this many rows and columns. The rows are read in blocks of consecutive rows.
_ROWS = 256
_COLUMNS = 1024
_BLOCK_ROWS = 16
# The share of non-zero values that `non_randomness` needs, and the share that `true_dtype` needs.
MIN_DENSITY = 0.6
_MIN_DENSITY_FOR_DTYPE = 0.8
# The smallest matrix for which `non_randomness` is measured.
_MIN_SIDE = 128
_MIN_ELEMENTS = 2**17
# The number of non-zero values that `grid` and `true_dtype` need.
_MIN_VALUES = 64
# Limits on the ratio of the upper to the lower quartile of the magnitudes, and on their median.
_NARROW_RATIO = 1.5
_USUAL_RATIOS = (2, 20)
_WIDE_RATIO = 300
_TINY_MEDIAN = 1e-7
_USUAL_MEDIANS = (1e-4, 30)
_BELOW_FP8_PRECISION = 2**20 - 1  # all but the first three of float32's 23 fraction bits
# In random values, powers of two are at most this many times as common as the values that `_rounding` compares.
_MOST_BY_CHANCE = 1.5

Columns = NDArray[np.int64]


@dataclass(frozen=True)
class Sample:
    rms: float
    evenness: float
    """The mean magnitude divided by the RMS: 0.8 for a normal distribution, and 1 if all magnitudes are equal."""
    not_positive: float
    """The share of the values that are zero or negative."""
    non_randomness: float | None
    """How far a matrix is from random values, in standard errors. None if the matrix is too small or too sparse."""
    rounding: float
    """The evidence that the weight was trained in pure bfloat16, in standard errors."""
    density: float
    """The share of the values that are not zero."""
    has_equal_rows: bool
    true_dtype: str | None
    """The other 16-bit dtype, if the bits make sense in that dtype but not in the one that the file declares."""
    grid: str | None
    """The string "FP8" or "integer", if every value is exactly representable as such a number."""

    @property
    def training_score(self) -> float | None:
        """The strongest evidence that the weight was trained, in standard errors."""
        return None if self.non_randomness is None else max(self.non_randomness, self.rounding)


def read_rows(source: Source, tensor: StoredTensor, rows: Iterable[int], columns: Columns | None = None) -> Values:
    """Return these rows of a floating-point or packed tensor as float32. A vector counts as one row."""
    # Up to _BLOCK_ROWS consecutive rows share one read. For consecutive rows, row minus index is constant.
    groups = groupby(enumerate(rows), lambda numbered: (numbered[1] - numbered[0], numbered[0] // _BLOCK_ROWS))
    runs = [[row for _, row in group] for _, group in groups]
    if tensor.block:
        unpacked = (unpack_rows(source, tensor, run[0], run[-1] + 1) for run in runs)
        return np.concatenate([block if columns is None else block.take(columns, 1) for block in unpacked])
    width = tensor.shape[-1]
    dtype = np.dtype("<u2" if tensor.dtype == "BF16" else tensor.type_name)
    row_size = width * dtype.itemsize
    blocks = []
    for raw in tensor_ranges(source, tensor, [(run[0] * row_size, (run[-1] + 1) * row_size) for run in runs]):
        block = np.frombuffer(raw, dtype).reshape(-1, width)
        blocks.append(block if columns is None else block.take(columns, 1))
    if tensor.dtype != "BF16":
        return np.concatenate(blocks, dtype=np.float32)
    bits = np.concatenate(blocks, dtype=np.uint32)
    bits <<= 16  # a bfloat16 is the upper half of a float32
    return bits.view(np.float32)


def sample_of(source: Source, tensor: StoredTensor) -> Sample:
    """Read evenly spaced rows and columns of the tensor, and return their statistics."""
    width = tensor.shape[-1]
    height = tensor.elements // width
    starts = (block * _BLOCK_ROWS for block in spread(math.ceil(height / _BLOCK_ROWS), _ROWS // _BLOCK_ROWS))
    rows = [row for start in starts for row in range(start, min(start + _BLOCK_ROWS, height))]
    values = read_rows(source, tensor, rows, np.array(spread(width, _COLUMNS)))
    peak = float(max(values.max(), -values.min())) or 1.0
    not_positive = float(np.count_nonzero(values <= 0) / values.size)
    rounding = 0.0 if tensor.block else _rounding(values)
    has_equal_rows = len(values) > 1 and bool((values == values[0]).all())

    subsample = values[::_BLOCK_ROWS].ravel()
    nonzero = subsample[subsample != 0]
    grid = _grid(nonzero) if len(nonzero) >= _MIN_VALUES else None
    # Pruning leaves only large values. They hardly vary, so they would look like a mislabelled dtype.
    can_check_dtype = len(nonzero) >= max(_MIN_VALUES, _MIN_DENSITY_FOR_DTYPE * len(subsample))
    true_dtype = _true_dtype(nonzero) if can_check_dtype else None

    values /= peak  # so that squares and fourth powers cannot overflow
    rms = float(np.sqrt(np.einsum("ij,ij", values, values) / values.size))
    is_large = min(values.shape) >= _MIN_SIDE and tensor.elements >= _MIN_ELEMENTS
    density = float(np.count_nonzero(values != 0) / values.size)
    # Pruning removes the evidence of a short training run, so a sparse matrix is not measured.
    non_randomness = _non_randomness(values) if is_large and density > MIN_DENSITY else None
    evenness = float(np.abs(values, out=values).mean()) / (rms or 1.0)
    return Sample(
        rms * peak, evenness, not_positive, non_randomness, rounding, density, has_equal_rows, true_dtype, grid
    )


def _true_dtype(values: Values) -> str | None:
    """Return the dtype that the bits really have, if float16 and bfloat16 were mixed up.

    float16 bits that are read as bfloat16 give tiny values that vary hugely. In the opposite case, they hardly vary.
    """
    ratio, median = _quartile_ratio_and_median(values)
    reinterpreted: NDArray[np.floating]
    with np.errstate(all="ignore"):
        if ratio > _WIDE_RATIO and median < _TINY_MEDIAN:
            dtype = "float16"
            reinterpreted = (values.view(np.uint32) >> 16).astype(np.uint16).view(np.float16)
        elif ratio < _NARROW_RATIO:
            dtype = "bfloat16"
            reinterpreted = (values.astype(np.float16).view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        else:
            return None
        ratio, median = _quartile_ratio_and_median(reinterpreted.astype(np.float32))
    is_usual = _USUAL_RATIOS[0] < ratio < _USUAL_RATIOS[1] and _USUAL_MEDIANS[0] < median < _USUAL_MEDIANS[1]
    return dtype if is_usual else None


def _quartile_ratio_and_median(values: Values) -> tuple[float, float]:
    """Return the upper quartile of the magnitudes divided by the lower one, and their median.

    The ratio is 3.6 for normal values, and 3 for uniform ones.
    """
    magnitudes = np.sort(np.abs(values))
    lower, median, upper = (float(magnitudes[quarter * len(values) // 4]) for quarter in (1, 2, 3))
    return upper / max(lower, 1e-300), median


def _grid(values: Values) -> str | None:
    if (values == np.rint(values)).all():
        return "integer"
    return None if (values.view(np.uint32) & _BELOW_FP8_PRECISION).any() else "FP8"


def _rounding(values: Values) -> float:
    """Return the evidence of pure bfloat16 training, in standard errors.

    Without float32 master weights, small updates leave weights stuck at powers of two, where the spacing between
    values doubles. So count the powers of two, and compare them with the next representable value or, for values on
    a coarse grid, with 1.5 times a power of two. In random values, these are about equally common.
    """
    fractions = values.view(np.uint32) & 0x7F_FFFF  # the fraction bits, which are all 0 in a power of two
    powers = np.count_nonzero(fractions == 0) - np.count_nonzero(values == 0)
    comparable = max(np.count_nonzero(fractions == fraction) for fraction in (0x01_0000, 0x40_0000))
    return float((powers - _MOST_BY_CHANCE * comparable) / math.sqrt(powers + _MOST_BY_CHANCE**2 * comparable + 1))


def _non_randomness(values: Values) -> float:
    """Return how far the matrix is from random values, in standard errors.

    Training makes the rows differ in norm, makes the columns differ in norm, and correlates the rows. This returns the
    strongest of the three signals. The top singular value is not enough, because in many trained value projections
    it is the same as in a random matrix.
    """
    # An orthogonal initialisation would give a large negative number.
    return max(*_norm_variation(values), _row_correlation(values), 0.0)


def _norm_variation(values: Values) -> list[float]:
    """Return how much more the norms of the columns and of the rows vary than by chance, in standard errors."""
    squares = np.square(values)
    fourth_moment = float(np.einsum("ij,ij->i", squares, squares).sum()) / squares.size
    variance_of_squares = fourth_moment - float(squares.mean()) ** 2 or 1.0
    signals = []
    for axis, length in enumerate(values.shape):
        means = squares.mean(axis)
        signals.append((float(means.var(ddof=1)) * length / variance_of_squares - 1) / math.sqrt(2 / len(means)))
    return signals


def _row_correlation(values: Values) -> float:
    """Return how far the mean squared cosine between the rows exceeds chance, in standard errors."""
    rows, columns = values.shape
    gram = (values @ values.T).astype(np.float64)
    inverse_squared_norms = 1 / np.maximum(gram.diagonal(), 1e-30)
    squared_cosines = float(np.square(gram, out=gram) @ inverse_squared_norms @ inverse_squared_norms)
    mean_square_cosine = (squared_cosines - rows) / (rows * (rows - 1))
    return float((mean_square_cosine * columns - 1) * rows / 2)
