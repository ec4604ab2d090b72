"""Decide which of the search's changes the evidence supports, and whether they are worth making."""

from dataclasses import dataclass

from eagle3_spec.commands.probe.estimates import Estimate, gain, pooled
from eagle3_spec.commands.probe.search import Space, in_order_of, is_same_order, search
from eagle3_spec.commands.probe.settings import Settings
from eagle3_spec.commands.probe.trials import Trials
from eagle3_spec.report.probe import MIN_AGREEMENT, WORTH_HAVING

MIN_HELD_OUT = 4
TOO_FEW = f"There are too few sequences to try other settings. Give at least {2 * MIN_HELD_OUT} distinct ones."
# In the sound drafts that were measured, removing the attention costs well over this share of the fit.
_LEAST_SHARE_OF_ATTENTION = 0.1


@dataclass(frozen=True)
class Recommendation:
    present: Settings
    best_fit: Settings
    """What fits the searched sequences best."""
    recommended: Settings
    """The same, but with only those changes that the held-out sequences confirm."""
    is_dead: bool
    """Even the settings that fit best predict almost nothing."""
    gain: Estimate | None
    """In accept length, on the held-out sequences, if `recommended` is not `present`."""
    is_advised: bool
    useless_part: str | None = None
    """The part, MLP or attention, that can be removed with little or no loss, which suggests damaged weights."""


def recommend(trials: Trials, present: Settings, space: Space) -> Recommendation:
    if len(trials.held_out) < MIN_HELD_OUT:
        return Recommendation(present, present, present, False, None, False)
    best_fit = search(trials, present, space)
    is_dead = pooled([score.hits[0] for score in trials.held_out_scores(best_fit)]).mean < MIN_AGREEMENT
    # Other settings can make up for a little of the damage in the weights, but they are not the cause.
    useless_part = None if is_dead else _useless_part(trials, best_fit)
    if useless_part or is_dead:
        return Recommendation(present, best_fit, present, is_dead, None, False, useless_part)
    chosen = _with_norm_output(trials, _confirmed_changes(trials, present, best_fit, space))
    if chosen == present:
        return Recommendation(present, best_fit, present, is_dead, None, False)
    # The held-out sequences had a say in which present values to keep, but none in the search. So both must gain.
    searched = best_fit.with_value("norm_output", chosen.norm_output)
    is_advised = all(_is_worth_making(trials, settings, present) for settings in (chosen, searched))
    return Recommendation(present, best_fit, chosen, is_dead, _gain(trials, chosen, present), is_advised)


def _useless_part(trials: Trials, settings: Settings) -> str | None:
    """Remove the MLP and the attention in turn.

    The latest token's embedding enters the layer only through the attention, so removing a working attention must hurt.
    """
    without_mlp, without_attention = (settings.with_value("removed_part", part) for part in ("mlp", "self_attn"))
    if trials.confirms(without_mlp, settings):
        return "MLP"
    loss, fit = trials.gain(settings, without_attention, trials.held_out), trials.fit(settings, trials.held_out)
    return "attention" if loss.mean + (loss.margin or 0) < _LEAST_SHARE_OF_ATTENTION * fit else None


def _confirmed_changes(trials: Trials, present: Settings, best_fit: Settings, space: Space) -> Settings:
    """Undo each of the search's changes that does not also fit better on the held-out sequences."""

    def undone(kept: Settings, candidates: list[Settings]) -> Settings:
        return next((item for item in candidates if item == kept or not trials.confirms(kept, item)), kept)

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
