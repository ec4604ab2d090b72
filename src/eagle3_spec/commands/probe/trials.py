"""Compare settings of a draft on the same sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from eagle3_spec.commands.probe.estimates import Estimate, paired
from eagle3_spec.commands.probe.score import Drafter, Score
from eagle3_spec.commands.probe.settings import Settings
from eagle3_spec.commands.probe.trace import TraceStore
from eagle3_spec.io.sources.base import Progress

# A comparison ends after this many sequences if it is clear by then.
_EARLY_STOPS = (8, 16, 32)
# About three standard errors, since many settings are compared, and each more than once.
_MARGINS = 1.5
# Below this share of the fit, what remains of the statistic's bias could decide, however many sequences there are.
_LEAST_SHARE = 0.005
_USUAL_TRIALS_PER_SEQUENCE = 20


@dataclass(frozen=True)
class Outcome:
    """How much better some settings fit than others."""

    gain: Estimate
    is_clear: bool

    @property
    def is_worse(self) -> bool:
        return self.is_clear and self.gain.mean < 0

    @property
    def is_better(self) -> bool:
        return self.is_clear and self.gain.mean > 0


class Trials:
    """The search uses every other sequence. The rest are held out."""

    def __init__(self, drafter: Drafter, traces: TraceStore, steps: int, progress: Progress) -> None:
        self._drafter, self._traces, self._steps, self._progress = drafter, traces, steps, progress
        self.searched, self.held_out = range(0, len(traces), 2), range(1, len(traces), 2)
        self._fits: dict[tuple[Settings, int, int], float] = {}
        self.held_out_scores = cache(self._held_out_scores)

    def _fit(self, settings: Settings, step: int, index: int) -> float:
        if (key := (settings, step, index)) not in self._fits:
            done = len(self._fits)
            self._progress(
                "Trying other settings", done, max(_USUAL_TRIALS_PER_SEQUENCE * len(self._traces), done + 50)
            )
            self._fits[key] = self._drafter.fit(settings, self._traces[index], step)
        return self._fits[key]

    def fit(self, settings: Settings, sequences: Sequence[int], step: int = 1) -> float:
        return sum(self._fit(settings, step, index) for index in sequences) / max(len(sequences), 1)

    def gain(self, new: Settings, old: Settings, sequences: Sequence[int]) -> Estimate:
        step = first_affected_step(new, old)
        return paired(self._fit(new, step, index) - self._fit(old, step, index) for index in sequences)

    def compare(self, new: Settings, old: Settings, sequences: Sequence[int] | None = None) -> Outcome:
        """By default on all the sequences, as far as they are needed."""
        sequences = [*self.searched, *self.held_out] if sequences is None else sequences
        for number in (*_EARLY_STOPS, len(sequences)):
            gain = self.gain(new, old, used := sequences[:number])
            least = _LEAST_SHARE * self.fit(old, used, first_affected_step(new, old))
            if gain.margin is None:
                continue
            if abs(gain.mean) > max(_MARGINS * gain.margin, least):
                return Outcome(gain, True)
            if abs(gain.mean) + gain.margin / 2 < least:  # more sequences would hardly make it clear
                break
        return Outcome(gain, False)

    def confirms(self, new: Settings, old: Settings) -> bool:
        """Whether `new` fits better on the held-out sequences alone. This tests one change, so 95% is enough."""
        gain = self.gain(new, old, self.held_out)
        least = _LEAST_SHARE * self.fit(old, self.held_out, first_affected_step(new, old))
        return gain.margin is not None and gain.mean > max(gain.margin, least)

    def _held_out_scores(self, settings: Settings) -> list[Score]:
        return [self._drafter.score(settings, self._traces[index], self._steps) for index in self.held_out]


def first_affected_step(one: Settings, other: Settings) -> int:
    """norm_output has no effect on the first step."""
    return 1 if one.norm_output == other.norm_output else 2
