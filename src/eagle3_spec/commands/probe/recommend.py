"""Decide which of the search's changes the evidence supports, and whether they are worth making."""

from dataclasses import dataclass

from eagle3_spec.commands.probe.estimates import Estimate, gain, pooled
from eagle3_spec.commands.probe.score import Settings
from eagle3_spec.commands.probe.search import Space, in_order_of, is_same_order, search, with_setting
from eagle3_spec.commands.probe.trials import Trials
from eagle3_spec.report.probe import WORTH_HAVING

MIN_HELD_OUT = 4
# A draft that agrees on fewer rows than this may do so by proposing common tokens, whatever it is fed.
DEAD_BELOW = 0.1


@dataclass(frozen=True)
class Recommendation:
    present: Settings
    found: Settings
    """What fits the searched sequences best."""
    best: Settings
    """The same, but with each present value that does not fit clearly worse."""
    is_dead: bool
    """Even the found settings predict almost nothing."""
    gain: Estimate | None
    """In accept length, on the held-out sequences, if `best` is not `present`."""
    is_advised: bool


def recommend(trials: Trials, present: Settings, space: Space) -> Recommendation:
    found = search(trials, present, space)
    agreement = pooled([score.hits[0] for score in trials.held_out_scores(found)])
    is_dead = agreement.rows > 0 and agreement.mean < DEAD_BELOW
    best = present if is_dead or len(trials.held_out) < MIN_HELD_OUT else _least_change(trials, present, found, space)
    # A draft that was trained for one step only may fit either value better, so here only the accept length counts.
    unchanged = with_setting(best, "norm_output", present.norm_output)
    if best != unchanged and not _is_worth_making(trials, best, unchanged):
        best = unchanged
    if best == present:
        return Recommendation(present, found, best, is_dead, None, False)
    return Recommendation(
        present, found, best, is_dead, _gain(trials, best, present), _is_worth_making(trials, best, present)
    )


def _least_change(trials: Trials, present: Settings, found: Settings, space: Space) -> Settings:
    def undone(best: Settings, candidates: list[Settings]) -> Settings:
        return next((item for item in candidates if not trials.compare(item, found).is_worse), best)

    best = found
    for field in (*space.values, "taps"):
        best = undone(best, [with_setting(best, field, getattr(present, field))])
    for index, tap in enumerate(in_order_of(best.taps, present.taps)):
        best = undone(best, [item for item in space.moved(best, index, [tap]) if is_same_order(item, best)])
    return best


def _gain(trials: Trials, new: Settings, old: Settings) -> Estimate:
    return gain(*([score.accepted for score in trials.held_out_scores(settings)] for settings in (new, old)))


def _is_worth_making(trials: Trials, new: Settings, old: Settings) -> bool:
    gained, length = _gain(trials, new, old), pooled([score.accepted for score in trials.held_out_scores(old)])
    return gained.margin is not None and gained.mean > max(gained.margin, WORTH_HAVING * length.mean)
