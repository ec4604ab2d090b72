"""Say how sure the recommended settings are: which rivals are clearly worse, and which are not."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from eagle3_spec.commands.probe.estimates import pooled
from eagle3_spec.commands.probe.recommend import MIN_HELD_OUT, TOO_FEW, Recommendation
from eagle3_spec.commands.probe.search import Space, in_order_of, reordered, within_reach
from eagle3_spec.commands.probe.settings import Settings
from eagle3_spec.commands.probe.trials import Outcome, Trials, first_affected_step
from eagle3_spec.report.probe import Comparison, Diagnosis
from eagle3_spec.wording import listing

Ranges = list[list[int]]
Moves = dict[int, Outcome]
"""For each layer, how one tap fares if it alone is moved there."""


def diagnose(
    trials: Trials, space: Space, result: Recommendation, engines: dict[str, Settings], mends: list[str]
) -> Diagnosis:
    chosen, best_fit, untested = result.recommended, result.best_fit, _why_untested(trials, result)
    layers = None if untested else space.layers
    moves = [_moves(trials, best_fit, index, layers) for index in range(len(best_fit.taps))] if layers else []
    ranges = _tap_ranges(trials, space, result, moves) if moves else []
    doubts = [untested] if untested else list(_doubts(trials, space, chosen, moves, ranges))
    lengths = [pooled([score.accepted for score in trials.held_out_scores(item)]) for item in (chosen, result.present)]
    fit = trials.fit(best_fit, trials.searched)
    return Diagnosis(
        taps=list(chosen.taps),
        tap_ranges=ranges,
        rope_theta=chosen.rope_theta,
        norm_before_residual=chosen.norm_before_residual,
        norm_output=chosen.norm_output,
        own_embedding=chosen.own_embedding,
        conclusive=not doubts,
        doubts=doubts,
        mends=mends,
        accept_length=lengths[0].mean if lengths[0].rows else None,
        present_accept_length=lengths[1].mean if lengths[1].rows else None,
        gain_interval=result.gain.interval() if result.gain else None,
        ranking=_ranking(trials, space, result, engines) if trials.held_out else [],
        by_layer=[
            dict(sorted({tap: fit, **{layer: fit + item.gain.mean for layer, item in column.items()}}.items()))
            for tap, column in zip(best_fit.taps, moves, strict=False)
        ],
        searched_sequences=len(trials.searched),
        held_out_sequences=len(trials.held_out),
    )


def _why_untested(trials: Trials, result: Recommendation) -> str | None:
    if len(trials.held_out) < MIN_HELD_OUT:
        return TOO_FEW
    if result.useless_part:
        return f"The weights of the {result.useless_part} may be damaged, so no setting is advised."
    return "No setting makes this draft agree with the target, so none is advised." if result.is_dead else None


def _moves(trials: Trials, best_fit: Settings, index: int, layers: int) -> Moves:
    """Try the layers within reach of the tap, and then those next to any that is not clearly worse.

    The tap may pass its neighbour here, since that neighbour's own place is uncertain too.
    """
    moves, taps, waiting = Moves(), best_fit.taps, list(within_reach(best_fit.taps[index]))
    while waiting:
        if 0 <= (layer := waiting.pop()) <= layers and layer not in (*moves, taps[index]):
            moves[layer] = trials.compare(replace(best_fit, taps=(*taps[:index], layer, *taps[index + 1 :])), best_fit)
            waiting += [] if moves[layer].is_worse else [layer - 1, layer + 1]
    return moves


def _tap_ranges(trials: Trials, space: Space, result: Recommendation, moves: list[Moves]) -> Ranges:
    """Taps that move together can make up for each other, so whole rivals add their layers too."""
    best_fit = result.best_fit
    close = [rival.taps for rival in space.jumps(best_fit) if not trials.compare(rival, best_fit).is_worse]
    whole = [best_fit.taps, in_order_of(best_fit.taps, result.recommended.taps), *close]
    ranges = [
        {taps[index] for taps in whole} | {layer for layer, outcome in column.items() if not outcome.is_worse}
        for index, column in enumerate(moves)
    ]
    better = [{layer for layer, item in column.items() if item.is_better} for column in moves]
    # Leave out the layers at which a tap would have to pass its neighbour, unless they fit clearly better.
    for low, high in pairwise(sorted(range(len(ranges)), key=best_fit.taps.__getitem__)):
        ranges[low] = {layer for layer in ranges[low] if layer < max(ranges[high])}
        ranges[high] = {layer for layer in ranges[high] if layer > min(ranges[low])}
    return [sorted(layers | more) for layers, more in zip(ranges, better, strict=True)]


def _has_crossing(moves: list[Moves], ranges: Ranges) -> bool:
    """Whether a tap fits about as well at or beyond its neighbour's layer."""
    pairs = zip(moves, ranges, strict=True)
    return any(not item.is_worse and layer not in layers for column, layers in pairs for layer, item in column.items())


def _tap_doubts(ranges: Ranges) -> Iterator[str]:
    if not ranges:
        yield "The taps were not tested: captured files hold no other layers."
    for number, layers in enumerate(ranges, 1):
        if len(layers) > 1:
            is_run = len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1
            names = f"{layers[0]} to {layers[-1]}" if is_run else listing(map(str, layers), len(layers))
            yield f"For aux state {number}, the probe cannot tell the layers {names} apart."


def _doubts(trials: Trials, space: Space, chosen: Settings, moves: list[Moves], ranges: Ranges) -> Iterator[str]:
    yield from _tap_doubts(ranges)
    if _has_crossing(moves, ranges) or any(not trials.compare(rival, chosen).is_worse for rival in reordered(chosen)):
        yield "The probe cannot rule out another order of the aux states."
    for rival in (rival for field in space.values for rival in space.varied(chosen, field)):
        outcome, words = trials.compare(rival, chosen), listing(rival.changes(chosen))
        if outcome.is_better:
            yield f"The draft fits better with {words}, but that was not shown to raise the accept length."
        elif not outcome.is_worse:
            yield f"The probe cannot rule out {words}."


def _ranking(trials: Trials, space: Space, result: Recommendation, engines: dict[str, Settings]) -> list[Comparison]:
    present, comparisons = result.present, []
    varied = (rival for field in space.values for rival in space.varied(present, field))
    shifted = space.shifted(present, (-1, 1))
    for settings in dict.fromkeys([present, result.recommended, *engines.values(), *shifted, *varied]):
        words = settings.changes(present)
        users = " and ".join(name for name, theirs in engines.items() if theirs == settings)
        label = (", ".join(words) or "the config") + (f" (as in {users})" if users else "")
        gain, step = trials.gain(settings, present, trials.held_out), first_affected_step(settings, present)
        interval = gain.interval() if words else None
        comparisons.append(Comparison(reading=label, step=step, gain=gain.mean, interval=interval))
    return sorted(comparisons, key=lambda item: (item.step, -item.gain))
