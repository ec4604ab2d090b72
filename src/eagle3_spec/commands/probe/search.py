"""The settings that can be tried, and the search for those that fit the weights best."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

from eagle3_spec.commands.probe.settings import LATER_STEP_FLAGS, Settings
from eagle3_spec.commands.probe.trials import Trials
from eagle3_spec.spec.draft import Taps

REACH = 3
_MAX_ROUNDS, _MAX_PERMUTED = 8, 4


@dataclass(frozen=True)
class Space:
    layers: int | None
    """The target's, or None if only the present taps were captured."""
    starts: list[Taps]
    """Taps that are worth trying wherever the search stands."""
    values: dict[str, list[Any]]
    """For each other field of `Settings`, the values to try."""

    @property
    def first_step_fields(self) -> list[str]:
        return [field for field in self.values if field not in LATER_STEP_FLAGS]

    def _with_taps(self, settings: Settings, candidates: Iterable[Taps]) -> list[Settings]:
        if (layers := self.layers) is None:
            return []
        valid = (taps for taps in candidates if min(taps) >= 0 and max(taps) <= layers and taps != settings.taps)
        return [replace(settings, taps=taps) for taps in valid if len(set(taps)) == len(settings.taps)]

    def shifted(self, settings: Settings, distances: Iterable[int]) -> list[Settings]:
        return self._with_taps(settings, (tuple(tap + by for tap in settings.taps) for by in distances))

    def moved(self, settings: Settings, index: int, layers: Iterable[int]) -> list[Settings]:
        taps = settings.taps
        return self._with_taps(settings, ((*taps[:index], layer, *taps[index + 1 :]) for layer in layers))

    def jumps(self, settings: Settings) -> list[Settings]:
        return [*self.shifted(settings, (-2, -1, 1, 2)), *self._with_taps(settings, self.starts)]

    def varied(self, settings: Settings, field: str) -> list[Settings]:
        others = (value for value in self.values[field] if value != getattr(settings, field))
        return [settings.with_value(field, value) for value in others]


def _ranks(taps: Taps) -> list[int]:
    return [sorted(taps).index(tap) for tap in taps]


def is_same_order(one: Settings, other: Settings) -> bool:
    return _ranks(one.taps) == _ranks(other.taps)


def in_order_of(model: Taps, taps: Taps) -> Taps:
    return tuple(sorted(taps)[rank] for rank in _ranks(model))


def within_reach(tap: int) -> range:
    return range(tap - REACH, tap + REACH + 1)


def reordered(settings: Settings) -> list[Settings]:
    taps = settings.taps
    orders = permutations(taps) if len(taps) <= _MAX_PERMUTED else [taps[::-1], tuple(sorted(taps))]
    return [replace(settings, taps=order) for order in orders if order != taps]


def search(trials: Trials, present: Settings, space: Space) -> Settings:
    """One wrong setting can hide the effect of another, so each round decides all of them again."""
    best, seen = present, set[Settings]()
    while best not in seen and len(seen) < _MAX_ROUNDS:
        seen.add(best)
        best = _best_of(trials, best, [*space.jumps(best), *reordered(best)])
        for field in space.first_step_fields:
            best = _best_of(trials, best, space.varied(best, field))
        for index in reversed(range(len(best.taps))):  # the late taps matter most
            best = _best_of(trials, best, space.moved(best, index, within_reach(best.taps[index])))
    return best


def _best_of(trials: Trials, best: Settings, candidates: list[Settings]) -> Settings:
    """Another order of the taps is so unusual that it takes a clear gain."""
    gains = {best: 0.0}
    for item in candidates:
        outcome = trials.compare(item, best, trials.searched)
        if outcome.is_clear or is_same_order(item, best):
            gains[item] = outcome.gain.mean
    return max(gains, key=gains.__getitem__)
