"""Find the patterns of zeros that suggest a damaged weight: whole rows, whole columns and long runs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from eagle3_spec.io.arrays import tensor_bytes
from eagle3_spec.io.packed import unit_of, zero_units
from eagle3_spec.io.scan import MIN_ZERO_RUN, Scan, Span, value_mask
from eagle3_spec.io.sources.base import CHUNK_BYTES, Source
from eagle3_spec.spec.tensors.packed import PACKED_INTEGERS
from eagle3_spec.spec.tensors.stored import BITS, StoredTensor

# With fewer values than this, a row or a column of a sparse matrix can be all zeros by chance.
_MIN_LENGTH = 32
# So many rows are enough to show that an intact matrix has no zero column. This is below _MIN_LENGTH.
_FIRST_ROWS = 8
# In a matrix with at least _SPARSE_SHARE zeros, it takes _MIN_SPARSE_COLUMNS adjacent zero columns to count as damage.
_SPARSE_SHARE = 0.4
_MIN_SPARSE_COLUMNS = 8


@dataclass(frozen=True)
class Zeros:
    """The zero rows, zero columns and runs of zeros in one tensor. Each list is in ascending order."""

    rows: list[Span]
    columns: list[Span]
    runs: list[Span]
    """The long runs of zeros that neither zero rows nor zero columns explain, as indices into the flattened tensor."""

    def __bool__(self) -> bool:
        return bool(self.rows or self.columns or self.runs)


def find_zeros(source: Source, tensor: StoredTensor, scan: Scan, is_scale: bool = False) -> Zeros:
    """Find the zeros in a tensor, by rereading only the rows in which the scan saw zeros.

    A vector counts as one row. With `is_scale`, even a very short row counts, because it scales a whole row of weights.
    """
    width = tensor.shape[-1]
    height = tensor.elements // width
    columns = _zero_columns(source, tensor, height) if height >= _MIN_LENGTH else np.zeros(width, bool)
    rows = np.zeros(height, bool)
    runs = []
    for first_row, is_zero in _zero_masks(source, tensor, _suspect_rows(scan, width, height)):
        is_zero_row: NDArray[np.bool_] = np.asarray(is_zero.all(1))
        rows[first_row : first_row + len(is_zero)] = is_zero_row
        outside_zero_columns = is_zero & (~columns | is_zero_row[:, None])
        spans = _spans(outside_zero_columns.ravel(), min(width, MIN_ZERO_RUN), keep_ends=True)
        runs += [(first_row * width + start, first_row * width + stop) for start, stop in spans]
    # Very short rows, such as those of a low-rank matrix, count only if together they make a long run.
    zero_rows = _spans(rows, 1 if is_scale or width >= _MIN_LENGTH else -(-MIN_ZERO_RUN // width))
    return Zeros(zero_rows, _spans(columns), [run for run in _merge_spans(runs) if _is_damage(source, tensor, run)])


def zero_shares(source: Source, tensor: StoredTensor, zeros: Zeros) -> NDArray[np.float64]:
    """Return the share of zeros in each row, leaving out the zero rows and the zero columns."""
    width = tensor.shape[-1]
    zero_columns = sum(stop - start for start, stop in zeros.columns)
    masks = _zero_masks(source, tensor, [(0, tensor.elements // width)])
    counts = np.concatenate([np.count_nonzero(is_zero, axis=1) for _, is_zero in masks])
    return np.asarray((counts[counts < width] - zero_columns) / max(width - zero_columns, 1))


def _is_damage(source: Source, tensor: StoredTensor, run: Span) -> bool:
    """Return whether a run of zeros is long, and is explained neither by zero rows nor by quantisation."""
    start, stop = run
    width = tensor.shape[-1]
    first_whole_row = -(-start // width)
    whole_rows = max(stop // width - first_whole_row, 0)
    # In a sparse matrix, a few zeros next to a zero row are there by chance.
    if stop - start < MIN_ZERO_RUN or stop - start - whole_rows * width <= _MIN_LENGTH:
        return False
    # One outlier can make the rest of its row round to the integer 0. Unlike damage, that is not stored as zero bytes.
    middle = (start + stop) // 2 * tensor.nbytes // tensor.elements
    return tensor.dtype not in PACKED_INTEGERS or not any(tensor_bytes(source, tensor, middle, middle + 1))


def _suspect_rows(scan: Scan, width: int, height: int) -> list[Span]:
    """Return the rows to reread. They include a margin, because a run may extend beyond the chunk that showed it."""
    widened = ((start - MIN_ZERO_RUN, stop + MIN_ZERO_RUN) for start, stop in scan.chunks_with_zeros)
    return _merge_spans([(max(start // width, 0), min(stop // width + 1, height)) for start, stop in widened])


def _zero_columns(source: Source, tensor: StoredTensor, height: int) -> NDArray[np.bool_]:
    """Return a mask of the zero columns. For an intact matrix, this stops after the first few rows."""
    columns = np.ones(tensor.shape[-1], bool)
    zeros = 0
    for _, is_zero in _zero_masks(source, tensor, [(0, _FIRST_ROWS), (_FIRST_ROWS, height)]):
        columns &= is_zero.all(0)
        zeros += int(np.count_nonzero(is_zero))
        if not columns.any():
            return columns
    if zeros >= _SPARSE_SHARE * tensor.elements:  # pruning can remove a weak column from every row
        for start, stop in _spans(columns):
            columns[start:stop] = stop - start >= _MIN_SPARSE_COLUMNS
    return columns


def _zero_masks(source: Source, tensor: StoredTensor, rows: list[Span]) -> Iterator[tuple[int, NDArray[np.bool_]]]:
    """Read these rows in blocks, and yield (index of the first row, mask of the zeros) for each block."""
    width = tensor.shape[-1]
    row_size = tensor.nbytes * width // tensor.elements
    step = max(CHUNK_BYTES // (2 * width), 1)
    for start, stop in rows:
        for first_row in range(start, stop, step):
            raw = tensor_bytes(source, tensor, first_row * row_size, min(first_row + step, stop) * row_size)
            if tensor.block:
                is_zero = np.repeat(zero_units(tensor, raw), unit_of(tensor)[0])
            else:
                is_zero = np.frombuffer(raw, f"<u{BITS[tensor.dtype] // 8}") & value_mask(tensor.dtype) == 0
            yield first_row, is_zero.reshape(-1, width)


def _spans(mask: NDArray[np.bool_], shortest: int = 1, keep_ends: bool = False) -> list[Span]:
    """Return the runs of true values. `keep_ends` keeps short runs at either end, which may continue elsewhere."""
    starts, stops = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).T
    kept = (stops - starts >= shortest) | (keep_ends & ((starts == 0) | (stops == len(mask))))
    return list(zip(starts[kept].tolist(), stops[kept].tolist(), strict=True))


def _merge_spans(spans: list[Span]) -> list[Span]:
    """Merge the sorted spans that touch or overlap."""
    merged: list[Span] = []
    for start, stop in spans:
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], stop
        else:
            merged.append((start, stop))
    return merged
