"""Measure whether a draft's lm_head matches its vocabulary map and the target's lm_head, from a sample of rows."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.io.arrays import spread
from eagle3_spec.io.packed import Values
from eagle3_spec.io.samples import read_rows
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.tensors.stored import FLOATS, StoredTensor
from eagle3_spec.spec.tensors.table import FC, FINAL_NORM, HEAD

# The sample consists of this many pairs of adjacent rows.
PAIRS = 128
# docs/evidence.md gives the measurements behind these thresholds.
_MIN_MISPLACED = 4
_SAME_ROW_COSINE = 0.8
_OTHER_ROW_COSINE = 0.55
_MIN_NONZERO_SHARE = 0.9
# These limit how much is read.
_FC_COLUMNS = 768
_SEARCHED_COLUMNS = 512
_SEARCHED_TOKENS = 64
_ROWS_PER_READ = 1024


@dataclass(frozen=True)
class Match:
    """One measure of how similar the rows of the draft's lm_head are to the target's rows."""

    above_chance: float
    """The typical cosine of a draft row with its token's target row, minus its cosine with the neighbour's row."""
    evidence: float
    """The same difference, in standard errors."""


@dataclass(frozen=True)
class Misplaced:
    """A row of lm_head that matches the target's row for `true_token`, although the map assigns it another token."""

    row: int
    true_token: int


@dataclass(frozen=True)
class HeadMatch:
    direct: list[Match]
    """Comparisons of the Gram matrices, then of the rows. Only the first works for an lm_head trained from scratch."""
    through_fc: list[Match]
    """For each aux hidden state, the comparison after projecting the rows back through the final norm and fc."""
    misplaced: list[Misplaced]

    @property
    def has_misplaced_rows(self) -> bool:
        return len(self.misplaced) >= _MIN_MISPLACED

    @property
    def evidence(self) -> float:
        return max(match.evidence for match in (*self.direct, *self.through_fc))


def match_head(
    draft: Checkpoint, tokens: list[int], target: Source, target_head: StoredTensor, strong_evidence: float
) -> HeadMatch | None:
    """Compare the draft's lm_head with the target's. Return None if the target's rows are damaged.

    `tokens` holds the target token of each draft row. Evidence of at least `strong_evidence` proves a match.
    """
    rows = [2 * pair + side for pair in spread(len(tokens) // 2, PAIRS) for side in (0, 1)]
    draft_rows = read_rows(draft.source, draft.layout.tensors[HEAD], rows)
    target_rows = read_rows(target, target_head, [tokens[row] for row in rows])
    if not np.isfinite(target_rows).all() or target_rows.any(1).mean() < _MIN_NONZERO_SHARE:
        return None
    gram_match = _match(_gram(draft_rows), _gram(target_rows))
    through_fc = _through_fc(draft, draft_rows, target_rows)
    if draft_rows.shape != target_rows.shape:
        return HeadMatch([gram_match], through_fc, [])
    match = HeadMatch([gram_match, _match(draft_rows, target_rows)], through_fc, [])
    cosines = (_centred_unit(draft_rows) * _centred_unit(target_rows)).sum(1)
    # If lm_head matches the map but its rows differ from the target's, it was trained from scratch. It then has no
    # copied rows that could be misplaced.
    if match.evidence >= strong_evidence and np.count_nonzero(cosines > _SAME_ROW_COSINE) < _MIN_MISPLACED:
        return match
    dissimilar = [rows[index] for index in np.flatnonzero(cosines < _OTHER_ROW_COSINE)]
    misplaced = _find_misplaced(draft, tokens, target, target_head, dissimilar, target_rows.mean(0))
    return replace(match, misplaced=misplaced)


def _find_misplaced(
    draft: Checkpoint, tokens: list[int], target: Source, target_head: StoredTensor, dissimilar: list[int], mean: Values
) -> list[Misplaced]:
    """For the token of each `dissimilar` row, look for the target's row elsewhere in the draft's lm_head."""
    if len(dissimilar) < _MIN_MISPLACED:
        return []
    head = draft.layout.tensors[HEAD]
    columns = np.array(spread(target_head.shape[1], _SEARCHED_COLUMNS))

    def directions(source: Source, tensor: StoredTensor, rows: Iterable[int]) -> Values:
        return _normalised(read_rows(source, tensor, rows, columns) - mean[columns])

    searched_tokens = [tokens[dissimilar[index]] for index in spread(len(dissimilar), _SEARCHED_TOKENS)]
    target_rows = directions(target, target_head, searched_tokens)
    parts = (range(start, min(start + _ROWS_PER_READ, len(tokens))) for start in range(0, len(tokens), _ROWS_PER_READ))
    cosines = np.concatenate([directions(draft.source, head, rows) @ target_rows.T for rows in parts])
    best_rows = cosines.argmax(0).tolist()
    best_cosines = cosines.max(0)
    # Similar tokens have similar rows, so the row must also be clearly less similar to the token that it is mapped to.
    mapped_tokens = [tokens[row] for row in best_rows]
    as_mapped = (directions(draft.source, head, best_rows) * directions(target, target_head, mapped_tokens)).sum(1)
    is_misplaced = (best_cosines > _SAME_ROW_COSINE) & (best_cosines - as_mapped > _SAME_ROW_COSINE - _OTHER_ROW_COSINE)
    return [Misplaced(best_rows[index], searched_tokens[index]) for index in np.flatnonzero(is_misplaced)]


def _through_fc(draft: Checkpoint, draft_rows: Values, target_rows: Values) -> list[Match]:
    """Project the draft's rows back through the final norm and each block of fc, and compare them with the target's.

    This works because the residual stream carries fc's output to lm_head, and the target's late hidden states are
    close to the input of the target's own lm_head.
    """
    layout = draft.layout
    hidden_size = target_rows.shape[1]
    if not all(layout.fits(name) and layout.tensors[name].dtype in FLOATS for name in (FC, FINAL_NORM)):
        return []
    fc = layout.tensors[FC]
    norm = read_rows(draft.source, layout.tensors[FINAL_NORM], [0])
    columns = np.array(spread(fc.shape[1], _FC_COLUMNS))
    projected = (draft_rows * norm) @ read_rows(draft.source, fc, range(fc.shape[0]), columns)
    block_count = fc.shape[1] // hidden_size if layout.table[FC].used else 0
    blocks = (columns // hidden_size == block for block in range(block_count))
    return [_match(projected[:, in_block], target_rows[:, columns[in_block] % hidden_size]) for in_block in blocks]


def _centred_unit(rows: Values) -> Values:
    """Subtract the mean row, because all rows of an lm_head share one direction, and scale each row to length 1."""
    return _normalised(rows - rows.mean(0))


def _normalised(rows: Values) -> Values:
    unit: Values = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    return unit


def _gram(rows: Values) -> Values:
    """Return the Gram matrix: the cosine between every two rows, but 0 for rows of the same pair."""
    unit = _centred_unit(rows)
    pair = np.arange(len(rows)) // 2
    gram: Values = (unit @ unit.T) * (pair[:, None] != pair)
    return gram


def _match(draft_rows: Values, target_rows: Values) -> Match:
    """Measure how much more each draft row resembles its own token's target row than its neighbour's.

    The neighbour in the map is the baseline, because neighbouring tokens have similar rows even under a wrong map.
    """
    draft_rows, target_rows = _centred_unit(draft_rows), _centred_unit(target_rows)
    neighbours = target_rows[np.arange(len(target_rows)) ^ 1]  # the other row of each pair
    by_pair = np.sort((draft_rows * (target_rows - neighbours)).sum(1).reshape(-1, 2).mean(1))
    # An outdated map is still right for some rows. A trimmed mean, with Yuen's standard error, ignores those rows.
    kept = by_pair[len(by_pair) // 5 : -(len(by_pair) // 5)]
    error = float(by_pair.clip(kept[0], kept[-1]).std(ddof=1)) * len(by_pair) ** 0.5 / len(kept)
    return Match(float(kept.mean()), float(kept.mean()) / error if error > 0 else 0.0)
