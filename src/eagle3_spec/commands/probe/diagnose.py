"""Test the search's result on held-out sequences, and turn it into advice."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from eagle3_spec.commands.probe import search
from eagle3_spec.commands.probe.estimates import pooled
from eagle3_spec.commands.probe.score import Settings
from eagle3_spec.commands.probe.search import FLAGS, Scorer, with_setting
from eagle3_spec.report.probe import Comparison, Diagnosis
from eagle3_spec.spec.draft import Taps
from eagle3_spec.spec.rope import DEFAULT_THETA
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.wording import show

_SEARCHED = ("taps", "rope_theta", *FLAGS)
_COMMON_THETAS = (DEFAULT_THETA, 1e6)
_MIN_HELD_OUT = 4
# Below this overlap, the draft predicts almost nothing under any setting.
_MIN_OVERLAP = 0.05


@dataclass(frozen=True)
class Setup:
    present: Settings
    layers: int | None
    """The target's, or None where only the present taps are at hand."""
    target: TargetSpec
    engines: dict[str, Settings]
    steps: int
    fix_command: Callable[[Taps], str]

    @property
    def thetas(self) -> list[float]:
        return sorted({self.present.rope_theta, self.target.rope_theta or DEFAULT_THETA, *_COMMON_THETAS})


def diagnose(setup: Setup, searching: Scorer, held_out: Scorer) -> Diagnosis:
    present = setup.present
    starts = [setup.target.default_taps, *(settings.taps for settings in setup.engines.values())]
    found = search.search(searching, present, setup.layers, starts, setup.thetas)
    best, doubts = found, []
    for field in _changed(found, present):
        if not _is_confirmed(setup, held_out, found, with_setting(found, field, getattr(present, field))):
            best = with_setting(best, field, getattr(present, field))
            doubts.append(f"The search preferred {_setting(found, field)}, but held-out sequences do not confirm it.")
    doubts += _doubts(setup, best, held_out)
    lengths = [pooled([score.accepted for score in held_out.scores(item, setup.steps)]) for item in (best, present)]
    return Diagnosis(
        taps=list(best.taps),
        rope_theta=best.rope_theta,
        norm_before_residual=best.norm_before_residual,
        norm_output=best.norm_output,
        conclusive=not doubts,
        doubts=doubts,
        mends=[_mend(setup, best, field) for field in _changed(best, present)],
        accept_length=lengths[0].mean if lengths[0].rows else None,
        present_accept_length=lengths[1].mean if lengths[1].rows else None,
        ranking=_ranking(setup, found, held_out) if len(held_out.traces) else [],
        by_layer=_by_layer(setup, best, searching),
        searched_sequences=len(searching.traces),
        held_out_sequences=len(held_out.traces),
    )


def _is_confirmed(setup: Setup, held_out: Scorer, new: Settings, old: Settings) -> bool:
    """A change that affects only the later steps must also raise the accept length."""
    if new.norm_output != old.norm_output:
        steps = max(setup.steps, 2)
        longer, shorter = (pooled([score.accepted for score in held_out.scores(item, steps)]) for item in (new, old))
        if longer.mean <= shorter.mean:
            return False
    return held_out.gain(new, old).is_positive


def _changed(new: Settings, old: Settings) -> list[str]:
    return [field for field in _SEARCHED if getattr(new, field) != getattr(old, field)]


def _value(settings: Settings, field: str) -> str:
    value = getattr(settings, field)
    return f"{value:.0f}" if isinstance(value, float) and value.is_integer() else show(value)


def _setting(settings: Settings, field: str) -> str:
    return f"{field} {_value(settings, field)}"


def _mend(setup: Setup, best: Settings, field: str) -> str:
    if field == "taps":
        return setup.fix_command(best.taps)
    where = ", wherever it stands" if field == "rope_theta" else ""
    if field == "norm_before_residual" and best.norm_before_residual:
        where = ", and serve with vLLM: SGLang ignores it"
    return f"In config.json, set {field} to {_value(best, field)}{where}."


def _doubts(setup: Setup, best: Settings, held_out: Scorer) -> Iterator[str]:
    if len(held_out.traces) < _MIN_HELD_OUT:
        yield f"Too few sequences were held out to tell. Give at least {2 * _MIN_HELD_OUT} distinct ones."
    elif held_out.overlap(best) < _MIN_OVERLAP:
        yield "No setting makes this draft agree with the target. Suspect its map, its weights or the target."
    else:
        yield from _tap_doubts(setup, best, held_out)
        yield from _theta_doubts(setup, best, held_out)
        for flag in FLAGS:
            if held_out.gain(other := with_setting(best, flag, not getattr(best, flag)), best).is_positive:
                yield f"The held-out sequences prefer {_setting(other, flag)}."


def _tap_doubts(setup: Setup, best: Settings, held_out: Scorer) -> Iterator[str]:
    if (layers := setup.layers) is None:
        yield "The taps were not tested: captured files hold no other layers."
        return
    shifts = search.all_shifted(best.taps, layers, (-1, 1))
    moves = [taps for index in range(len(best.taps)) for taps in search.one_moved(best.taps, index, layers, 1)]
    gains = {taps: held_out.gain(replace(best, taps=taps), best) for taps in (*shifts, *moves) if taps != best.taps}
    if close := [taps for taps, gain in gains.items() if gain.mean >= 0 or (taps in shifts and not gain.is_negative)]:
        yield f"The probe cannot tell the taps {show(best.taps)} from {show(close[0])}."


def _theta_doubts(setup: Setup, best: Settings, held_out: Scorer) -> Iterator[str]:
    """If the config has the target's base, only a clearly better one is a doubt. Otherwise any close one is."""
    presumed = best.rope_theta == setup.present.rope_theta == setup.target.rope_theta
    for theta in setup.thetas:
        gain = held_out.gain(other := replace(best, rope_theta=theta), best)
        if theta != best.rope_theta and (gain.is_positive if presumed else not gain.is_negative):
            yield f"The probe cannot tell {_setting(best, 'rope_theta')} from {_value(other, 'rope_theta')} here."
            return


def _ranking(setup: Setup, found: Settings, held_out: Scorer) -> list[Comparison]:
    present = setup.present
    shifts = search.all_shifted(present.taps, setup.layers, (-1, 1)) if setup.layers else []
    candidates = [
        *(found, *setup.engines.values()),
        *(replace(present, taps=taps) for taps in shifts),
        *(replace(present, rope_theta=theta) for theta in setup.thetas),
        *(with_setting(present, flag, not getattr(present, flag)) for flag in FLAGS),
    ]
    comparisons = []
    for settings in dict.fromkeys([present, *candidates]):
        words = [_setting(settings, field) for field in _changed(settings, present)]
        words += ["the target's embedding"] if settings.own_embedding != present.own_embedding else []
        users = " and ".join(name for name, theirs in setup.engines.items() if theirs == settings)
        label = (", ".join(words) or "the config") + (f" (as in {users})" if users else "")
        gain, step = held_out.gain(settings, present), search.first_affected_step(settings, present)
        interval = gain.interval() if words else None
        comparisons.append(Comparison(reading=label, step=step, gain=gain.mean, interval=interval))
    return sorted(comparisons, key=lambda item: (item.step, -item.gain))


def _by_layer(setup: Setup, best: Settings, searching: Scorer) -> list[dict[int, float]]:
    if (layers := setup.layers) is None:
        return []
    moves = (search.one_moved(best.taps, index, layers, search.REACH) for index in range(len(best.taps)))
    return [{t[index]: searching.overlap(replace(best, taps=t)) for t in moved} for index, moved in enumerate(moves)]
