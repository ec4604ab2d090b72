"""Means with 95% intervals. Rows of one sequence resemble each other, so the sequence is the unit."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from eagle3_spec.commands.probe.score import Tally
from eagle3_spec.report.probe import Interval

# Student's t at 97.5%, by degrees of freedom. Between two entries the larger value is used.
_T = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 9: 2.262, 11: 2.201, 15: 2.131}
_T |= {23: 2.069, 47: 2.012}


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None
    rows: int

    def interval(self, lowest: float = -math.inf, highest: float = math.inf) -> Interval | None:
        if self.margin is None:
            return None
        return max(self.mean - self.margin, lowest), min(self.mean + self.margin, highest)


def pooled(tallies: Sequence[Tally]) -> Estimate:
    """The mean over all rows, with the standard error of a ratio of sums."""
    used = [tally for tally in tallies if tally.rows]
    rows, freedom = sum(tally.rows for tally in used), len(used) - 1
    mean = sum(tally.total for tally in used) / max(rows, 1)
    if freedom < 1:
        return Estimate(mean, None, rows)
    error = math.sqrt(sum((tally.total - mean * tally.rows) ** 2 for tally in used) * len(used) / freedom) / rows
    return Estimate(mean, error * _T[max(known for known in _T if known <= freedom)], rows)


def paired(differences: Iterable[float]) -> Estimate:
    """The mean of differences within each sequence, to which easy and hard sequences add no noise."""
    return pooled([Tally(1, difference) for difference in differences])


def gain(new: Sequence[Tally], old: Sequence[Tally]) -> Estimate:
    """The difference of two pooled means over the same sequences, whose numbers of rows may differ."""
    high, low = pooled(new), pooled(old)
    shares = (
        (a.total - high.mean * a.rows) / max(high.rows, 1) - (b.total - low.mean * b.rows) / max(low.rows, 1)
        for a, b in zip(new, old, strict=True)
    )
    return paired(high.mean - low.mean + len(new) * share for share in shares)
