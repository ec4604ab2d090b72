"""Say how sure the recommended settings are: which rivals are clearly worse, and which are not."""

from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import pairwise

from eagle3_spec.commands.probe.estimates import pooled
from eagle3_spec.commands.probe.recommend import MIN_HELD_OUT, Recommendation
from eagle3_spec.commands.probe.score import Settings
from eagle3_spec.commands.probe.search import Space, in_order_of, reordered, within_reach
from eagle3_spec.commands.probe.trials import Outcome, Trials, first_affected_step
from eagle3_spec.report.probe import Comparison, Diagnosis
from eagle3_spec.wording import listing, show

Moves = dict[int, Outcome]
"""For each layer, how one tap fares if it alone is moved there."""


def diagnose(
    trials: Trials, space: Space, result: Recommendation, engines: dict[str, Settings], mends: list[str]
) -> Diagnosis:
    best, found, untested = result.best, result.found, _why_untested(trials, result)
    layers = None if untested else space.layers
    moves = [_moves(trials, found, index, layers) for index in range(len(found.taps))] if layers else []
    ranges = _tap_ranges(trials, space, result, moves) if moves else []
    doubts = [untested] if untested else [*_tap_doubts(ranges), *_other_doubts(trials, space, result)]
    lengths = [pooled([score.accepted for score in trials.held_out_scores(item)]) for item in (best, result.present)]
    fit = trials.fit(found, trials.searched)
    return Diagnosis(
        taps=list(best.taps),
        tap_ranges=ranges,
        rope_theta=best.rope_theta,
        norm_before_residual=best.norm_before_residual,
        norm_output=best.norm_output,
        own_embedding=best.own_embedding,
        conclusive=not doubts,
        doubts=doubts,
        mends=mends,
        accept_length=lengths[0].mean if lengths[0].rows else None,
        present_accept_length=lengths[1].mean if lengths[1].rows else None,
        gain_interval=result.gain.interval() if result.gain else None,
        ranking=_ranking(trials, space, result, engines) if trials.held_out else [],
        by_layer=[
            dict(sorted({tap: fit, **{layer: fit + item.gain.mean for layer, item in column.items()}}.items()))
            for tap, column in zip(found.taps, moves, strict=False)
        ],
        searched_sequences=len(trials.searched),
        held_out_sequences=len(trials.held_out),
    )


def _why_untested(trials: Trials, result: Recommendation) -> str | None:
    if len(trials.held_out) < MIN_HELD_OUT:
        return f"Too few sequences were held out to tell. Give at least {2 * MIN_HELD_OUT} distinct ones."
    return "No setting makes this draft agree with the target, so none is advised." if result.is_dead else None


def _moves(trials: Trials, found: Settings, index: int, layers: int) -> Moves:
    """Try the layers within reach of the tap, and then those next to any that is not clearly worse.

    The tap may pass its neighbour here, since that neighbour's own place is uncertain too.
    """
    moves, taps, waiting = Moves(), found.taps, list(within_reach(found.taps[index]))
    while waiting:
        if 0 <= (layer := waiting.pop()) <= layers and layer not in (*moves, taps[index]):
            moves[layer] = trials.compare(replace(found, taps=(*taps[:index], layer, *taps[index + 1 :])), found)
            waiting += [] if moves[layer].is_worse else [layer - 1, layer + 1]
    return moves


def _tap_ranges(trials: Trials, space: Space, result: Recommendation, moves: list[Moves]) -> list[list[int]]:
    """Taps that move together can make up for each other, so whole rivals add their layers too."""
    found = result.found
    close = [rival.taps for rival in space.jumps(found) if not trials.compare(rival, found).is_worse]
    whole = [found.taps, in_order_of(found.taps, result.best.taps), *close]
    ranges = [
        {taps[index] for taps in whole} | {layer for layer, outcome in column.items() if not outcome.is_worse}
        for index, column in enumerate(moves)
    ]
    better = [{layer for layer, item in column.items() if item.is_clear and not item.is_worse} for column in moves]
    # Leave out the layers at which a tap would have to pass its neighbour, unless they fit clearly better.
    for low, high in pairwise(sorted(range(len(ranges)), key=found.taps.__getitem__)):
        ranges[low] = {layer for layer in ranges[low] if layer < max(ranges[high])}
        ranges[high] = {layer for layer in ranges[high] if layer > min(ranges[low])}
    return [sorted(layers | more) for layers, more in zip(ranges, better, strict=True)]


def _tap_doubts(ranges: list[list[int]]) -> Iterator[str]:
    if not ranges:
        yield "The taps were not tested: captured files hold no other layers."
    for number, layers in enumerate(ranges, 1):
        if len(layers) > 1:
            is_run = len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1
            names = f"{layers[0]} to {layers[-1]}" if is_run else listing(map(str, layers), len(layers))
            yield f"For aux state {number}, the probe cannot tell the layers {names} apart."


def _other_doubts(trials: Trials, space: Space, result: Recommendation) -> Iterator[str]:
    best = result.best
    if any(not trials.compare(rival, best).is_worse for rival in reordered(best)):
        yield "The probe cannot rule out another order of the aux states."
    rivals = [rival for field in space.values for rival in space.varied(best, field)]
    if close := [
        words for rival in rivals if not trials.compare(rival, best).is_worse for words in changes(rival, best)
    ]:
        yield f"The probe cannot rule out {' or '.join(close)}."


def changes(new: Settings, old: Settings) -> list[str]:
    """The settings of `new` that differ, in words."""
    changed = (item.name for item in fields(Settings) if getattr(new, item.name) != getattr(old, item.name))
    table = f"the {'draft' if new.own_embedding else 'target'}'s embedding table"
    return [table if name == "own_embedding" else f"{name} {written(new, name)}" for name in changed]


def written(settings: Settings, field: str) -> str:
    value = getattr(settings, field)
    return f"{value:.0f}" if isinstance(value, float) and value.is_integer() else show(value)


def _ranking(trials: Trials, space: Space, result: Recommendation, engines: dict[str, Settings]) -> list[Comparison]:
    present, comparisons = result.present, []
    varied = (rival for field in space.values for rival in space.varied(present, field))
    for settings in dict.fromkeys([present, result.best, *engines.values(), *space.shifted(present, (-1, 1)), *varied]):
        words = changes(settings, present)
        users = " and ".join(name for name, theirs in engines.items() if theirs == settings)
        label = (", ".join(words) or "the config") + (f" (as in {users})" if users else "")
        gain, step = trials.gain(settings, present, trials.held_out), first_affected_step(settings, present)
        interval = gain.interval() if words else None
        comparisons.append(Comparison(reading=label, step=step, gain=gain.mean, interval=interval))
    return sorted(comparisons, key=lambda item: (item.step, -item.gain))
