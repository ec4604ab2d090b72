"""Find the zeros that damage leaves in a weight: whole rows, whole columns and long runs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from eagle3_spec.io.arrays import tensor_bytes
from eagle3_spec.io.packed import dead_units, unit_of
from eagle3_spec.io.scan import MIN_ZERO_RUN, Scan, Span, value_mask
from eagle3_spec.io.sources.base import CHUNK_BYTES, Source
from eagle3_spec.spec.tensors.packed import PACKED_INTEGERS
from eagle3_spec.spec.tensors.stored import BITS, StoredTensor

# With fewer values than this, a row or a column of a sparse matrix can be all zeros by chance.
_MIN_LINE = 32
_SPARSE_SHARE, _MIN_SPARSE_COLUMNS = 0.4, 8


@dataclass(frozen=True)
class Zeros:
    """Each list holds spans in ascending order."""

    rows: list[Span]
    columns: list[Span]
    runs: list[Span]
    """By flat index: the long runs that begin or end within a row, and that are not made of zero columns."""

    def __bool__(self) -> bool:
        return bool(self.rows or self.columns or self.runs)


def find_zeros(source: Source, tensor: StoredTensor, scan: Scan, is_scale: bool = False) -> Zeros:
    """Read again only the rows in which the scan saw zeros. A vector counts as one row.

    A row of scales stands for a whole row of weights, however short it is.
    """
    width = tensor.shape[-1]
    height = tensor.elements // width
    columns = _zero_columns(source, tensor, height) if height >= _MIN_LINE else np.zeros(width, bool)
    rows, runs = np.zeros(height, bool), []
    for first, zero in _zero_masks(source, tensor, _suspect_rows(scan, width, height)):
        whole: NDArray[np.bool_] = np.asarray(zero.all(1) & (is_scale or width >= _MIN_LINE))
        rows[first : first + len(zero)] = whole
        found = _spans((zero & (~columns | whole[:, None])).ravel(), min(width, MIN_ZERO_RUN), keep_ends=True)
        runs += [(first * width + start, first * width + stop) for start, stop in found]
    ragged = [run for run in _joined(runs) if _overhang(run, width) > _MIN_LINE and run[1] - run[0] >= MIN_ZERO_RUN]
    return Zeros(_spans(rows), _spans(columns), [run for run in ragged if not _is_rounded(source, tensor, run)])


def zero_shares(source: Source, tensor: StoredTensor, zeros: Zeros) -> NDArray[np.float64]:
    """For each row that is not all zeros, the share of zeros among its values outside the zero columns."""
    width = tensor.shape[-1]
    lost = sum(stop - start for start, stop in zeros.columns)
    masks = _zero_masks(source, tensor, [(0, tensor.elements // width)])
    counts = np.concatenate([np.count_nonzero(zero, axis=1) for _, zero in masks])
    return np.asarray((counts[counts < width] - lost) / max(width - lost, 1))


def _is_rounded(source: Source, tensor: StoredTensor, run: Span) -> bool:
    """Beside an outlier, most of a row may round to the integer zero. Unlike damage, that leaves no zero bytes."""
    middle = sum(run) // 2 * tensor.nbytes // tensor.elements
    return tensor.dtype in PACKED_INTEGERS and any(tensor_bytes(source, tensor, middle, middle + 1))


def _overhang(run: Span, width: int) -> int:
    """The part of a run that lies outside whole rows. In a sparse matrix, a few zeros border any zero row."""
    start, stop = run
    whole_rows = max(stop // width + (-start // width), 0)
    return stop - start - whole_rows * width


def _suspect_rows(scan: Scan, width: int, height: int) -> list[Span]:
    """A run may reach a little beyond the chunk in which the scan noticed it."""
    widened = ((start - MIN_ZERO_RUN, stop + MIN_ZERO_RUN) for start, stop in scan.chunks_with_zeros)
    return _joined([(max(start // width, 0), min(stop // width + 1, height)) for start, stop in widened])


def _zero_columns(source: Source, tensor: StoredTensor, height: int) -> NDArray[np.bool_]:
    """A sound matrix shows a value in every column within its first rows, so little of it is read."""
    columns, zeros = np.ones(tensor.shape[-1], bool), 0
    for _, zero in _zero_masks(source, tensor, [(0, height)]):
        columns &= zero.all(0)
        zeros += int(np.count_nonzero(zero))
        if not columns.any():
            return columns
    if zeros >= _SPARSE_SHARE * tensor.elements:  # pruning can remove a weak column from every row
        for start, stop in _spans(columns):
            columns[start:stop] = stop - start >= _MIN_SPARSE_COLUMNS
    return columns


def _zero_masks(source: Source, tensor: StoredTensor, rows: list[Span]) -> Iterator[tuple[int, NDArray[np.bool_]]]:
    """Blocks of these rows: the index of the first, and where the block is zero."""
    width = tensor.shape[-1]
    length, step = tensor.nbytes * width // tensor.elements, max(CHUNK_BYTES // (2 * width), 1)
    for start, stop in rows:
        for first in range(start, stop, step):
            raw = tensor_bytes(source, tensor, first * length, min(first + step, stop) * length)
            if tensor.block:
                zero = np.repeat(dead_units(tensor, raw), unit_of(tensor)[0])
            else:
                zero = np.frombuffer(raw, f"<u{BITS[tensor.dtype] // 8}") & value_mask(tensor.dtype) == 0
            yield first, zero.reshape(-1, width)


def _spans(mask: NDArray[np.bool_], shortest: int = 1, keep_ends: bool = False) -> list[Span]:
    """The runs of true values. With `keep_ends`, a short one stays if it may go on in the next or the last block."""
    starts, stops = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).T
    kept = (stops - starts >= shortest) | (keep_ends & ((starts == 0) | (stops == len(mask))))
    return list(zip(starts[kept].tolist(), stops[kept].tolist(), strict=True))


def _joined(spans: list[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, stop in spans:
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], stop
        else:
            joined.append((start, stop))
    return joined
