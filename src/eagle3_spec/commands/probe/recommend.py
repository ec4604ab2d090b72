"""Decide which of the search's changes the evidence supports, and whether they are worth making."""

from dataclasses import dataclass

from eagle3_spec.commands.probe.estimates import Estimate, gain, pooled
from eagle3_spec.commands.probe.search import Space, in_order_of, is_same_order, search
from eagle3_spec.commands.probe.settings import Settings
from eagle3_spec.commands.probe.trials import Trials
from eagle3_spec.report.probe import WORTH_HAVING

MIN_HELD_OUT = 4
TOO_FEW = f"There are too few sequences to try other settings. Give at least {2 * MIN_HELD_OUT} distinct ones."
# A draft that agrees on fewer rows than this may do so by proposing common tokens, whatever it is fed.
DEAD_BELOW = 0.1


@dataclass(frozen=True)
class Recommendation:
    present: Settings
    best_fit: Settings
    """What fits the searched sequences best."""
    recommended: Settings
    """The same, but with each present value that does not fit clearly worse."""
    is_dead: bool
    """Even the settings that fit best predict almost nothing."""
    gain: Estimate | None
    """In accept length, on the held-out sequences, if `recommended` is not `present`."""
    is_advised: bool


def recommend(trials: Trials, present: Settings, space: Space) -> Recommendation:
    if len(trials.held_out) < MIN_HELD_OUT:
        return Recommendation(present, present, present, False, None, False)
    best_fit = search(trials, present, space)
    is_dead = pooled([score.hits[0] for score in trials.held_out_scores(best_fit)]).mean < DEAD_BELOW
    chosen = present if is_dead else _with_norm_output(trials, _least_change(trials, present, best_fit, space))
    if chosen == present:
        return Recommendation(present, best_fit, present, is_dead, None, False)
    # The held-out sequences had a say in which present values to keep, but none in the search. So both must gain.
    searched = best_fit.with_value("norm_output", chosen.norm_output)
    is_advised = all(_is_worth_making(trials, settings, present) for settings in (chosen, searched))
    return Recommendation(present, best_fit, chosen, is_dead, _gain(trials, chosen, present), is_advised)


def _least_change(trials: Trials, present: Settings, best_fit: Settings, space: Space) -> Settings:
    def undone(kept: Settings, candidates: list[Settings]) -> Settings:
        return next((item for item in candidates if not trials.compare(item, best_fit).is_worse), kept)

    kept = undone(best_fit, [present])
    for field in (*space.first_step_fields, "taps"):
        kept = undone(kept, [kept.with_value(field, getattr(present, field))])
    for index, tap in enumerate(in_order_of(kept.taps, present.taps)):
        kept = undone(kept, [item for item in space.moved(kept, index, [tap]) if is_same_order(item, kept)])
    return kept


def _with_norm_output(trials: Trials, settings: Settings) -> Settings:
    """A draft that was trained for one step only may fit either value better, so the accept length must rise too."""
    flipped = settings.with_value("norm_output", not settings.norm_output)
    is_better = trials.compare(flipped, settings, trials.searched).is_better
    return flipped if is_better and _is_worth_making(trials, flipped, settings) else settings


def _gain(trials: Trials, new: Settings, old: Settings) -> Estimate:
    return gain(*([score.accepted for score in trials.held_out_scores(settings)] for settings in (new, old)))


def _is_worth_making(trials: Trials, new: Settings, old: Settings) -> bool:
    gained, length = _gain(trials, new, old), pooled([score.accepted for score in trials.held_out_scores(old)])
    return gained.margin is not None and gained.mean > max(gained.margin, WORTH_HAVING * length.mean)
