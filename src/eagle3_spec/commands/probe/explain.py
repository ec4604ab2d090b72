"""Explain a probe's figure, by trying other settings on the sequences that were kept."""

from collections.abc import Iterator
from typing import Any

from eagle3_spec.commands.probe.causes import (
    LOW_COVERAGE,
    damaged_weights,
    engine_cause,
    file_causes,
    how_to_test_taps,
    setting_cause,
    unknown_cause,
    unproven_gain,
)
from eagle3_spec.commands.probe.diagnose import diagnose
from eagle3_spec.commands.probe.fix_command import mend_for
from eagle3_spec.commands.probe.recommend import MIN_HELD_OUT, TOO_FEW, recommend
from eagle3_spec.commands.probe.request import Request
from eagle3_spec.commands.probe.score import Drafter
from eagle3_spec.commands.probe.search import Space, is_same_order
from eagle3_spec.commands.probe.settings import FLAGS, Settings
from eagle3_spec.commands.probe.trace import Trace, TraceStore
from eagle3_spec.commands.probe.trials import Trials
from eagle3_spec.commands.probe.variant import engine_settings, meant_reading
from eagle3_spec.report.probe import MIN_AGREEMENT, Diagnosis
from eagle3_spec.rules.runner import CheckResult
from eagle3_spec.spec.draft import ascending
from eagle3_spec.spec.settings import DEFAULT_THETA
from eagle3_spec.spec.tensors.table import EMBEDDING

_COMMON_THETAS = (DEFAULT_THETA, 1e6)
# Below this agreement at the first step, the figure counts as low even without a minimum.
_LOW_AGREEMENT = 0.25


class Explainer:
    def __init__(
        self, checked: CheckResult, request: Request, drafter: Drafter, kept: TraceStore, present: Settings
    ) -> None:
        self.checked, self.request, self.meant = checked, request, meant_reading(checked).settings
        self.engines = {name: item for name, item in engine_settings(checked) if _can_run(item, present, kept[0])}
        self.space = self._space(present, _has_two_tables(checked, drafter, kept[0]))
        self.trials = Trials(drafter, kept, request.steps, checked.options.progress)
        self.result = recommend(self.trials, present, self.space)
        self.mend = mend_for(checked, self.meant, self.result, request.engine) if self.result.is_advised else None

    def _space(self, present: Settings, has_two_tables: bool) -> Space:
        request, target = self.request, self.request.target.spec
        flags = [*(["own_embedding"] if has_two_tables else []), *FLAGS]
        values: dict[str, list[Any]] = {name: [True, False] for name in flags}
        if not request.diagnose:
            return Space(None, [], values)
        values["rope_theta"] = sorted({present.rope_theta, target.rope_theta or DEFAULT_THETA, *_COMMON_THETAS})
        starts = [
            self.checked.draft.algorithm.default_taps(target),
            self.meant.taps,
            *(settings.taps for settings in self.engines.values()),
        ]
        return Space(target.layers if request.hidden_states is None else None, starts, values)

    def notes(self, agreement: float, coverage: float, reaches_minimum: bool) -> list[str]:
        is_low = agreement < _LOW_AGREEMENT or coverage < LOW_COVERAGE or not reaches_minimum
        causes = [*file_causes(self.checked, coverage)] if is_low else []
        if mend := self.mend:
            command = f" To mend it: {mend.command}" if mend.command and not self.request.diagnose else ""
            return [*causes, *mend.caveats, *self._untested(), setting_cause(self.result) + command]
        causes += [damaged_weights(self.result.useless_part)] if self.result.useless_part else []
        causes += unproven_gain(self.result)
        causes += engine_cause(self.checked, self.request.engine) if is_low else ()
        if causes or not is_low:
            return causes
        if len(self.trials.held_out) < MIN_HELD_OUT:
            return [f"The accept length is low. {TOO_FEW}"]
        return [
            unknown_cause(agreement < MIN_AGREEMENT, self.space.layers is not None, bool(self.request.hidden_states))
        ]

    def _untested(self) -> Iterator[str]:
        """What the advice takes on trust."""
        new, old = self.result.recommended, self.result.present
        if self.request.hidden_states and not is_same_order(new, old):
            yield "The captured files may be the ones in the wrong order. Check that they hold the lowest layer first."
        read = {ascending(item.taps) for item in self.checked.judgements.values() if item.taps}
        if self.space.layers is None and read - {ascending(self.meant.taps)}:
            fact = "The engines do not all read the config's taps, and `fix` will make them"
            yield f"{fact}. Those taps were not tested. {how_to_test_taps(bool(self.request.hidden_states))}"

    def diagnosis(self) -> Diagnosis:
        mends = [self.mend.command] if self.mend and self.mend.command else []
        return diagnose(self.trials, self.space, self.result, self.engines, mends)


def _can_run(settings: Settings, present: Settings, trace: Trace) -> bool:
    """Whether the trace holds the states and the embeddings that these settings read."""
    has_states = len(settings.taps) == len(present.taps) and set(settings.taps) <= set(trace.taps.tolist())
    return has_states and (settings.own_embedding or trace.embeds is not None)


def _has_two_tables(checked: CheckResult, drafter: Drafter, trace: Trace) -> bool:
    """Whether the draft stores an embedding table for which the target's, a different one, could stand in."""
    own = drafter.draft.embed_tokens
    if own is None or trace.embeds is None or trace.embeds.shape[1] != own.weight.shape[1]:
        return False
    similarity = checked.draft.similarity(EMBEDDING)
    return not (similarity and similarity.same)
