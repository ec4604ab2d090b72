"""Measure whether a draft's head belongs to its vocabulary map and its target, from a sample of their rows."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.io.arrays import spread
from eagle3_spec.io.samples import Values, read_rows
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.tensors.stored import FLOATS, StoredTensor
from eagle3_spec.spec.tensors.table import FC, FINAL_NORM, HEAD

PAIRS = 128
# docs/weights.md gives the measurements behind these thresholds.
_MIN_MISPLACED = 4
_SAME_ROW, _OTHER_ROW = 0.8, 0.55
_FC_COLUMNS, _SEARCHED_COLUMNS, _SEARCHED_TOKENS, _BAND_ROWS = 768, 512, 64, 1024
_MIN_NONZERO_ROWS = 0.9


@dataclass(frozen=True)
class Match:
    """How like the target's rows the head's rows are, under one statistic."""

    excess: float
    """The typical similarity under the draft's map, less that under the map shifted by one."""
    evidence: float
    """That excess, in standard errors."""


@dataclass(frozen=True)
class Misplaced:
    """A row of the head that is the target's row for one token, although the map gives it another."""

    row: int
    true_token: int


@dataclass(frozen=True)
class HeadMatch:
    direct: list[Match]
    """The rows' cosine, which shows a copied head, and their Gram matrices, which also show a head from scratch."""
    through_fc: list[Match]
    """For each aux state, the cosine after pulling the rows back through the final norm and that block of fc."""
    misplaced: list[Misplaced]
    """Those that were found for the sampled tokens."""

    @property
    def has_misplaced_rows(self) -> bool:
        return len(self.misplaced) >= _MIN_MISPLACED

    @property
    def evidence(self) -> float:
        return max(match.evidence for match in (*self.direct, *self.through_fc))


def match_head(
    draft: Checkpoint, tokens: list[int], target: Source, table: StoredTensor, sure_evidence: float
) -> HeadMatch | None:
    """`tokens` holds the target's token for each row, and `table` is the target's head. None if that is damaged."""
    rows = [2 * pair + side for pair in spread(len(tokens) // 2, PAIRS) for side in (0, 1)]
    own = read_rows(draft.source, draft.layout.tensors[HEAD], rows)
    theirs = read_rows(target, table, [tokens[row] for row in rows])
    if not np.isfinite(theirs).all() or theirs.any(1).mean() < _MIN_NONZERO_ROWS:
        return None
    direct = [_match(_gram(own), _gram(theirs))]
    if own.shape == theirs.shape:
        direct.append(_match(own, theirs))
    match = HeadMatch(direct, _through_fc(draft, own, theirs), [])
    if own.shape != theirs.shape:
        return match
    cosines = (_unit(own) * _unit(theirs)).sum(1)
    # A head that fits its map without resembling the target's was trained from scratch, and has no such rows.
    if match.evidence >= sure_evidence and np.count_nonzero(cosines > _SAME_ROW) < _MIN_MISPLACED:
        return match
    lost = [rows[index] for index in np.flatnonzero(cosines < _OTHER_ROW)]
    return replace(match, misplaced=_find_misplaced(draft, tokens, target, table, lost, theirs.mean(0)))


def _find_misplaced(
    draft: Checkpoint, tokens: list[int], target: Source, table: StoredTensor, lost: list[int], centre: Values
) -> list[Misplaced]:
    """Search the whole head for the target's rows of the tokens whose own rows, `lost`, do not resemble them."""
    if len(lost) < _MIN_MISPLACED:
        return []
    head, columns = draft.layout.tensors[HEAD], np.array(spread(table.shape[1], _SEARCHED_COLUMNS))

    def directions(source: Source, tensor: StoredTensor, rows: Iterable[int]) -> Values:
        return _normalised(read_rows(source, tensor, rows, columns) - centre[columns])

    wanted = [tokens[lost[index]] for index in spread(len(lost), _SEARCHED_TOKENS)]
    theirs = directions(target, table, wanted)
    bands = (range(start, min(start + _BAND_ROWS, len(tokens))) for start in range(0, len(tokens), _BAND_ROWS))
    cosines = np.concatenate([directions(draft.source, head, band) @ theirs.T for band in bands])
    best_rows, best = cosines.argmax(0).tolist(), cosines.max(0)
    # Similar tokens have similar rows, so the row must also be clearly further from the token that the map gives it.
    as_mapped = directions(draft.source, head, best_rows) * directions(
        target, table, [tokens[row] for row in best_rows]
    )
    is_misplaced = (best > _SAME_ROW) & (best - as_mapped.sum(1) > _SAME_ROW - _OTHER_ROW)
    return [Misplaced(best_rows[index], wanted[index]) for index in np.flatnonzero(is_misplaced)]


def _through_fc(draft: Checkpoint, own: Values, theirs: Values) -> list[Match]:
    """The residual stream carries fc's output to the head, and the late states lie close to the target's head."""
    layout, width = draft.layout, theirs.shape[1]
    if not all(layout.fits(name) and layout.tensors[name].dtype in FLOATS for name in (FC, FINAL_NORM)):
        return []
    fc, norm = layout.tensors[FC], read_rows(draft.source, layout.tensors[FINAL_NORM], [0])
    columns = np.array(spread(fc.shape[1], _FC_COLUMNS))
    pulled = (own * norm) @ read_rows(draft.source, fc, range(fc.shape[0]), columns)
    blocks = (columns // width == block for block in range(fc.shape[1] // width if layout.table[FC].used else 0))
    return [_match(pulled[:, inside], theirs[:, columns[inside] % width]) for inside in blocks]


def _unit(rows: Values) -> Values:
    """Centre the rows, since all rows of a head share a direction, and give each the length one."""
    return _normalised(rows - rows.mean(0))


def _normalised(rows: Values) -> Values:
    unit: Values = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    return unit


def _gram(rows: Values) -> Values:
    """Each row's cosines with the rows of the other pairs."""
    unit, pair = _unit(rows), np.arange(len(rows)) // 2
    gram: Values = (unit @ unit.T) * (pair[:, None] != pair)
    return gram


def _match(own: Values, theirs: Values) -> Match:
    """Neighbouring tokens resemble each other, so the null gives each row the token of its neighbour in the map."""
    own, theirs = _unit(own), _unit(theirs)
    neighbours = theirs[np.arange(len(theirs)) ^ 1]
    by_pair = np.sort((own * (theirs - neighbours)).sum(1).reshape(-1, 2).mean(1))
    # A stale map is still right for some rows. A trimmed mean, with Yuen's standard error, is not swayed by them.
    kept = by_pair[len(by_pair) // 5 : -(len(by_pair) // 5)]
    error = float(by_pair.clip(kept[0], kept[-1]).std(ddof=1)) * len(by_pair) ** 0.5 / len(kept)
    return Match(float(kept.mean()), float(kept.mean()) / error if error > 0 else 0.0)
