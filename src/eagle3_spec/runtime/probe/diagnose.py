"""Hold the search's result against sequences that it did not use, and say what follows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from eagle3_spec.probe_report import Comparison, Diagnosis
from eagle3_spec.runtime.probe import search
from eagle3_spec.runtime.probe.estimates import pooled
from eagle3_spec.runtime.probe.score import Reading
from eagle3_spec.runtime.probe.search import FLAGS, Bench, having
from eagle3_spec.runtime.probe.trace import Taps
from eagle3_spec.spec.rope import DEFAULT_THETA
from eagle3_spec.wording import show

_SEARCHED = ("taps", "rope_theta", *FLAGS)
_COMMON_THETAS = (DEFAULT_THETA, 1e6)
_FEWEST_HELD_OUT = 4
# Below this, the draft predicts next to nothing however it is read.
_LEAST_OVERLAP = 0.05


@dataclass(frozen=True)
class Question:
    present: Reading
    layers: int | None
    """The target's, or None where only the present taps are at hand."""
    default_taps: Taps
    target_theta: float | None
    engines: dict[str, Reading]
    steps: int
    fix_command: Callable[[Taps], str]

    @property
    def thetas(self) -> list[float]:
        return sorted({self.present.rope_theta, self.target_theta or DEFAULT_THETA, *_COMMON_THETAS})


def diagnose(question: Question, searching: Bench, held_out: Bench) -> Diagnosis:
    present = question.present
    starts = [question.default_taps, *(reading.taps for reading in question.engines.values())]
    found = search.search(searching, present, question.layers, starts, question.thetas)
    best, doubts = found, []
    for field in _changed(found, present):
        if not _holds(question, held_out, found, having(found, field, getattr(present, field))):
            best = having(best, field, getattr(present, field))
            doubts.append(
                f"The search preferred {_setting(found, field)}, but the held-out sequences do not bear that out."
            )
    doubts += _doubts(question, best, held_out)
    lengths = [pooled([score.accepted for score in held_out.scores(item, question.steps)]) for item in (best, present)]
    return Diagnosis(
        taps=list(best.taps),
        rope_theta=best.rope_theta,
        norm_before_residual=best.norm_before_residual,
        norm_output=best.norm_output,
        conclusive=not doubts,
        doubts=doubts,
        mends=[_mend(question, best, field) for field in _changed(best, present)],
        accept_length=lengths[0].mean if lengths[0].rows else None,
        present_accept_length=lengths[1].mean if lengths[1].rows else None,
        ranking=_ranking(question, found, held_out) if len(held_out.traces) else [],
        by_layer=_by_layer(question, best, searching),
        searched_sequences=len(searching.traces),
        held_out_sequences=len(held_out.traces),
    )


def _holds(question: Question, held_out: Bench, new: Reading, old: Reading) -> bool:
    """A change that acts on later steps alone must also lengthen the chain."""
    if new.norm_output != old.norm_output:
        steps = max(question.steps, 2)
        longer, shorter = (pooled([score.accepted for score in held_out.scores(item, steps)]) for item in (new, old))
        if longer.mean <= shorter.mean:
            return False
    return held_out.gain(new, old).is_positive


def _changed(new: Reading, old: Reading) -> list[str]:
    return [field for field in _SEARCHED if getattr(new, field) != getattr(old, field)]


def _value(reading: Reading, field: str) -> str:
    value = getattr(reading, field)
    return f"{value:.0f}" if isinstance(value, float) and value.is_integer() else show(value)


def _setting(reading: Reading, field: str) -> str:
    return f"{field} {_value(reading, field)}"


def _mend(question: Question, best: Reading, field: str) -> str:
    if field == "taps":
        return question.fix_command(best.taps)
    where = ", wherever it stands" if field == "rope_theta" else ""
    if field == "norm_before_residual" and best.norm_before_residual:
        where = ", and serve with vLLM: SGLang ignores it"
    return f"In config.json, set {field} to {_value(best, field)}{where}."


def _doubts(question: Question, best: Reading, held_out: Bench) -> Iterator[str]:
    if len(held_out.traces) < _FEWEST_HELD_OUT:
        yield f"Too few sequences were held out to tell. Give at least {2 * _FEWEST_HELD_OUT} distinct ones."
    elif held_out.overlap(best) < _LEAST_OVERLAP:
        yield "No reading makes this draft agree with the target. Suspect its map, its weights or the target."
    else:
        yield from _tap_doubts(question, best, held_out)
        yield from _theta_doubts(question, best, held_out)
        for flag in FLAGS:
            if held_out.gain(other := having(best, flag, not getattr(best, flag)), best).is_positive:
                yield f"The held-out sequences prefer {_setting(other, flag)}."


def _tap_doubts(question: Question, best: Reading, held_out: Bench) -> Iterator[str]:
    if (layers := question.layers) is None:
        yield "The taps were not tested: captured files hold no other layers."
        return
    shifts = search.all_shifted(best.taps, layers, (-1, 1))
    moves = [taps for index in range(len(best.taps)) for taps in search.one_moved(best.taps, index, layers, 1)]
    gains = {taps: held_out.gain(replace(best, taps=taps), best) for taps in (*shifts, *moves) if taps != best.taps}
    if rivals := [taps for taps, gain in gains.items() if gain.mean >= 0 or (taps in shifts and not gain.is_negative)]:
        yield f"It cannot tell the taps {show(best.taps)} from {show(rivals[0])}."


def _theta_doubts(question: Question, best: Reading, held_out: Bench) -> Iterator[str]:
    """The target's own base is the presumption, and any other must beat every rival."""
    presumed = best.rope_theta == question.present.rope_theta == question.target_theta
    for theta in question.thetas:
        gain = held_out.gain(rival := replace(best, rope_theta=theta), best)
        if theta != best.rope_theta and (gain.is_positive if presumed else not gain.is_negative):
            yield f"It cannot tell {_setting(best, 'rope_theta')} from {_value(rival, 'rope_theta')} on these prompts."
            return


def _ranking(question: Question, found: Reading, held_out: Bench) -> list[Comparison]:
    present = question.present
    shifts = search.all_shifted(present.taps, question.layers, (-1, 1)) if question.layers else []
    readings = [
        *(found, *question.engines.values()),
        *(replace(present, taps=taps) for taps in shifts),
        *(replace(present, rope_theta=theta) for theta in question.thetas),
        *(having(present, flag, not getattr(present, flag)) for flag in FLAGS),
    ]
    comparisons = []
    for reading in dict.fromkeys([present, *readings]):
        words = [_setting(reading, field) for field in _changed(reading, present)]
        words += ["the target's embedding"] if reading.own_embedding != present.own_embedding else []
        users = " and ".join(name for name, theirs in question.engines.items() if theirs == reading)
        label = (", ".join(words) or "the config") + (f" (as in {users})" if users else "")
        gain, step = held_out.gain(reading, present), search.telling_step(reading, present)
        comparisons.append(
            Comparison(reading=label, step=step, gain=gain.mean, interval=gain.interval() if words else None)
        )
    return sorted(comparisons, key=lambda item: (item.step, -item.gain))


def _by_layer(question: Question, best: Reading, searching: Bench) -> list[dict[int, float]]:
    if (layers := question.layers) is None:
        return []
    return [
        {
            taps[index]: searching.overlap(replace(best, taps=taps))
            for taps in search.one_moved(best.taps, index, layers, search.REACH)
        }
        for index in range(len(best.taps))
    ]
