"""Search for the settings under which the draft's distribution overlaps most with the target's.

Top-1 agreement cannot see a tap that is off by one, and KL divergence prefers wrong taps.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from eagle3_spec.commands.probe.estimates import Estimate, gain, pooled
from eagle3_spec.commands.probe.score import Drafter, Score, Settings
from eagle3_spec.commands.probe.trace import TraceStore
from eagle3_spec.io.sources.base import Progress
from eagle3_spec.spec.draft import Taps

FLAGS = ("norm_before_residual", "norm_output")
REACH = 3
_MAX_ROUNDS = 3
_USUAL_CANDIDATES = 150


class Scorer:
    """Scores of settings on one set of sequences, each computed once."""

    def __init__(self, drafter: Drafter, traces: TraceStore, task: str, progress: Progress) -> None:
        self._drafter, self.traces, self._task, self._progress = drafter, traces, task, progress
        self._scores: dict[tuple[Settings, int], list[Score]] = {}

    def scores(self, settings: Settings, steps: int) -> list[Score]:
        if (settings, steps) not in self._scores:
            self._progress(self._task, len(self._scores), max(_USUAL_CANDIDATES, len(self._scores) + 10))
            self._scores[settings, steps] = [self._drafter.score(settings, trace, steps) for trace in self.traces]
        return self._scores[settings, steps]

    def overlap(self, settings: Settings) -> float:
        return pooled([score.overlaps[0] for score in self.scores(settings, 1)]).mean

    def gain(self, new: Settings, old: Settings) -> Estimate:
        step = first_affected_step(new, old)
        return gain(*([score.overlaps[-1] for score in self.scores(settings, step)] for settings in (new, old)))


def first_affected_step(one: Settings, other: Settings) -> int:
    """norm_output has no effect on the first step."""
    return 1 if one.norm_output == other.norm_output else 2


def with_setting(settings: Settings, field: str, value: Any) -> Settings:
    return replace(settings, **{field: value})


def _valid(candidates: Iterable[Taps], layers: int) -> list[Taps]:
    return [taps for taps in candidates if len(set(taps)) == len(taps) and min(taps) >= 0 and max(taps) <= layers]


def all_shifted(taps: Taps, layers: int, distances: Iterable[int]) -> list[Taps]:
    return _valid((tuple(tap + by for tap in taps) for by in distances), layers)


def one_moved(taps: Taps, index: int, layers: int, reach: int) -> list[Taps]:
    """The taps with one of them moved by up to `reach` layers, or by none. It never passes its neighbour."""
    moved = ((*taps[:index], taps[index] + by, *taps[index + 1 :]) for by in range(-reach, reach + 1))
    return [item for item in _valid(moved, layers) if _order(item) == _order(taps)]


def _order(taps: Taps) -> list[int]:
    return sorted(range(len(taps)), key=taps.__getitem__)


def search(scorer: Scorer, present: Settings, layers: int | None, starts: list[Taps], thetas: list[float]) -> Settings:
    """`layers` is None where the taps cannot be changed. A change must be clear on these sequences to count."""
    best = present
    # A wrong flag can hide the effect of the taps, and wrong taps that of the base. So each round decides all again.
    for _ in range(_MAX_ROUNDS):
        before = best
        for field in (*FLAGS, "taps", "rope_theta"):
            unchanged = with_setting(best, field, getattr(present, field))
            if field == "taps":
                candidates = [_hill_climb(scorer, unchanged, layers, [*starts, best.taps]) if layers else unchanged]
            else:
                values = thetas if field == "rope_theta" else (True, False)
                candidates = [with_setting(best, field, value) for value in values]
            best = _clearly_best(scorer, unchanged, candidates)
        if best == before:
            break
    return best


def _clearly_best(scorer: Scorer, old: Settings, candidates: list[Settings]) -> Settings:
    new = max(candidates, key=lambda item: scorer.gain(item, old).mean)
    return new if scorer.gain(new, old).is_positive else old


def _hill_climb(scorer: Scorer, settings: Settings, layers: int, starts: list[Taps]) -> Settings:
    def best_of(candidates: list[Taps]) -> Taps:
        return max(candidates, key=lambda taps: scorer.overlap(replace(settings, taps=taps)))

    others = _valid((item for item in starts if len(item) == len(settings.taps)), layers)
    taps = best_of([settings.taps, *all_shifted(settings.taps, layers, (-2, -1, 1, 2)), *others])
    while True:
        before = taps
        for index in range(len(taps)):
            taps = best_of([taps, *one_moved(taps, index, layers, REACH)])
        if taps == before:
            return replace(settings, taps=taps)
