"""Measure whether a draft's head belongs to its vocabulary map and its target, from a sample of their rows."""

from dataclasses import dataclass

import numpy as np

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.io.arrays import spread
from eagle3_spec.io.samples import Values, read_rows
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.tensors.stored import FLOATS, StoredTensor
from eagle3_spec.spec.tensors.table import FC, FINAL_NORM, HEAD

PAIRS = 128
_FC_COLUMNS = 768
_MIN_NONZERO_ROWS = 0.9


@dataclass(frozen=True)
class Match:
    """How like the target's rows the head's rows are, under one statistic."""

    excess: float
    """The typical similarity under the draft's map, less that under the map shifted by one."""
    evidence: float
    """That excess, in standard errors."""


@dataclass(frozen=True)
class HeadMatch:
    direct: list[Match]
    """The rows' cosine, which shows a copied head, and their Gram matrices, which also show a head from scratch."""
    through_fc: list[Match]
    """For each aux state, the cosine after pulling the rows back through the final norm and that block of fc."""

    @property
    def evidence(self) -> float:
        return max(match.evidence for match in (*self.direct, *self.through_fc))


def match_head(draft: Checkpoint, tokens: list[int], target: Source, table: StoredTensor) -> HeadMatch | None:
    """`tokens` holds the target's token for each row, and `table` is the target's head. None if that is damaged."""
    rows = [2 * pair + side for pair in spread(len(tokens) // 2, PAIRS) for side in (0, 1)]
    own = read_rows(draft.source, draft.layout.tensors[HEAD], rows)
    theirs = read_rows(target, table, [tokens[row] for row in rows])
    if not np.isfinite(theirs).all() or theirs.any(1).mean() < _MIN_NONZERO_ROWS:
        return None
    direct = [_match(_gram(own), _gram(theirs))]
    if own.shape == theirs.shape:
        direct.append(_match(own, theirs))
    return HeadMatch(direct, _through_fc(draft, own, theirs))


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
    centred = rows - rows.mean(0)
    unit: Values = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-30)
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
