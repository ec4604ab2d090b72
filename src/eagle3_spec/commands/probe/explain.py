"""Write the notes of a probe's report: the likely causes of a low accept length, and what to do about them."""

from collections.abc import Iterator
from typing import Any

from eagle3_spec.commands.probe.diagnose import diagnose
from eagle3_spec.commands.probe.recommend import MIN_HELD_OUT, TOO_FEW_SEQUENCES, Recommendation, advise_fix, recommend
from eagle3_spec.commands.probe.request import Request
from eagle3_spec.commands.probe.score import Scorer
from eagle3_spec.commands.probe.search import SearchSpace, Trials, has_same_tap_order
from eagle3_spec.commands.probe.settings import Settings, settings_in_engines, variant_in_config
from eagle3_spec.commands.probe.trace import Trace, TraceStore
from eagle3_spec.report.probe import COMMAND_INTRO, MIN_AGREEMENT, Diagnosis
from eagle3_spec.rules.runner import CheckResult
from eagle3_spec.spec.draft import ascending
from eagle3_spec.spec.settings import DEFAULT_THETA
from eagle3_spec.spec.tensors.table import EMBEDDING
from eagle3_spec.wording import listing

_COMMON_THETAS = (DEFAULT_THETA, 1e6)
# Agreement is how often the draft's first token is the target's choice. Coverage is the fraction of the answer tokens
# that the draft's vocabulary contains. If either is below its threshold, the report calls the accept length low.
_LOW_AGREEMENT = 0.25
_LOW_COVERAGE = 0.5
_GAIN_WORTH_MENTIONING = 0.1
_WEIGHT_RULES = ("untrained", "weight-scale", "norm-values", "copied-tensor", "head-mismatch")


class Explainer:
    """The search for better settings on the stored traces, and the explanations that follow from its result."""

    def __init__(
        self, validated: CheckResult, request: Request, scorer: Scorer, traces: TraceStore, current: Settings
    ) -> None:
        self.validated = validated
        self.request = request
        self.in_config = variant_in_config(validated).settings
        in_engines = settings_in_engines(validated)
        self.in_engines = {title: settings for title, settings in in_engines if _can_run(settings, current, traces[0])}
        self.space = self._search_space(current, _has_two_embedding_tables(validated, scorer, traces[0]))
        self.trials = Trials(scorer, traces, request.steps, validated.options.progress)
        self.recommendation = recommend(self.trials, current, self.space, validated.draft.algorithm.needs_attention)
        self.advice = None
        if self.recommendation.is_worth_applying:
            self.advice = advise_fix(validated, self.in_config, self.recommendation, request.engine)

    def _search_space(self, current: Settings, has_two_tables: bool) -> SearchSpace:
        """Return the settings to try. Only --diagnose tries other layers and other RoPE bases."""
        switches = ["own_embedding", *current.flags] if has_two_tables else list(current.flags)
        values: dict[str, list[Any]] = {name: [True, False] for name in switches}
        if not self.request.diagnose:
            return SearchSpace(None, [], values)
        target = self.request.target.spec
        values["rope_theta"] = sorted({current.rope_theta, target.rope_theta or DEFAULT_THETA, *_COMMON_THETAS})
        known_taps = [self.validated.draft.algorithm.default_taps(target), self.in_config.taps]
        known_taps = [taps for taps in (*known_taps, *(settings.taps for settings in self.in_engines.values())) if taps]
        return SearchSpace(target.layers if self.request.hidden_states is None else None, known_taps, values)

    def diagnosis(self) -> Diagnosis:
        commands = [self.advice.command] if self.advice and self.advice.command else []
        return diagnose(self.trials, self.space, self.recommendation, self.in_engines, commands)

    def notes(self, agreement: float, coverage: float, has_passed: bool) -> list[str]:
        """Return the notes on likely causes. If other settings are recommended, the last note names them."""
        is_low = agreement < _LOW_AGREEMENT or coverage < _LOW_COVERAGE or not has_passed
        causes = list(_causes_in_files(self.validated, coverage)) if is_low else []
        if self.advice:
            cause = _cause_in_settings(self.recommendation)
            if self.advice.command and not self.request.diagnose:  # a diagnosis has its own field for the command
                cause += f" {COMMAND_INTRO} {self.advice.command}"
            return [*causes, *self.advice.caveats, *self._untested_assumptions(), cause]
        if part := self.recommendation.useless_part:
            causes.append(
                f"A likely cause is that the weights of the {part} are damaged or untrained: the draft predicts about "
                f"as well without its {part}, or better. If the draft is fully trained, a converter may have swapped, "
                "transposed or reordered those weights. Compare the draft with its training checkpoint, using "
                "`eagle3-spec diff`."
            )
        causes += unproven_gain(self.recommendation)
        if not is_low:
            return causes
        causes += _cause_in_engine(self.validated, self.request.engine)
        return causes or [self._unknown_cause(agreement)]

    def _untested_assumptions(self) -> Iterator[str]:
        """Yield a warning for each thing that the `fix` command assumes and the probe could not test."""
        keeps_order = has_same_tap_order(self.recommendation.recommended, self.recommendation.current)
        if self.request.hidden_states and not keeps_order:
            yield (
                "The files of captured hidden states, rather than the draft, may have the layers in the wrong order. "
                "Check that the files store the lowest layer first."
            )
        engine_taps = {ascending(result.taps) for result in self.validated.engine_results.values() if result.taps}
        if self.space.target_layers is None and engine_taps - {ascending(self.in_config.taps)}:
            yield (
                "At least one engine uses other taps than the config lists. After `fix`, the engines will use the "
                f"config's taps. Those taps were not tested. {self._how_to_test_taps()}"
            )

    def _unknown_cause(self, agreement: float) -> str:
        if len(self.trials.held_out) < MIN_HELD_OUT:
            return f"The accept length is low. {TOO_FEW_SEQUENCES}"
        if agreement < MIN_AGREEMENT:
            problem = "The draft predicts almost nothing"
            suspects = "The weights may be untrained or damaged, or trained for another vocabulary map or target."
        else:
            problem = "The accept length is low"
            suspects = (
                "The draft may have been trained too little, on different text, or for another target. A conversion "
                "may also have damaged its weights."
            )
        tried = "the config flags or the order of the aux hidden states"
        if self.space.target_layers is None:
            return f"{problem}, and changing {tried} does not clearly help. {suspects} {self._how_to_test_taps()}"
        return f"{problem}, and changing the taps, {tried} does not clearly help. {suspects}"

    def _how_to_test_taps(self) -> str:
        without_files = " and without --hidden-states" if self.request.hidden_states else ""
        return f"To test the taps, run the probe with --diagnose{without_files}."


def _can_run(settings: Settings, current: Settings, trace: Trace) -> bool:
    """Return whether the trace contains the hidden states and the embeddings that these settings need."""
    has_states = len(settings.taps) == len(current.taps) and set(settings.taps) <= set(trace.taps.tolist())
    return has_states and (settings.own_embedding or trace.embeds is not None)


def _has_two_embedding_tables(validated: CheckResult, scorer: Scorer, trace: Trace) -> bool:
    """Return whether the draft and the target have different embedding tables of the same hidden size."""
    draft_table = scorer.draft.embed_tokens
    if draft_table is None or trace.embeds is None or trace.embeds.shape[1] != draft_table.weight.shape[1]:
        return False
    similarity = validated.draft.similarity(EMBEDDING)
    return not (similarity and similarity.same)


def engine_notes(validated: CheckResult, measured_engine: str | None) -> Iterator[str]:
    """Yield a note for each way in which an engine loads the draft differently from config.json."""
    for key, engine_result in validated.engine_results.items():
        issues = engine_result.issues_despite_flags
        label = engine_result.engine.label
        reasons = "; it ".join(issue.reason for issue in issues if issue.is_certain)
        if key == measured_engine:
            yield from (f"{label} {issue.reason}." for issue in issues)
        elif measured_engine is None and any(issue.effect == "fails" for issue in issues):
            yield f"{label} would not serve this draft: it {reasons}."
        elif measured_engine is None and reasons:
            yield f"These results do not apply to {label}: it {reasons}. To measure that engine, add --engine {key}."


def _causes_in_files(validated: CheckResult, coverage: float) -> Iterator[str]:
    """Yield the likely causes that no change of settings can fix."""
    if coverage < _LOW_COVERAGE:
        yield (
            f"A likely cause is the vocabulary map, which covers only {coverage:.0%} of the answer tokens. Check "
            "whether d2t is out of date or belongs to another tokenizer, or whether the draft was trained on a "
            "different kind of text. `eagle3-spec vocab` lists the missing tokens."
        )
    for finding in validated.report.findings:
        if finding.rule in _WEIGHT_RULES and (finding.severity != "note" or len(finding.tensors) > 1):
            yield f"A likely cause is in the weights (rule {finding.rule}). {finding.message}"


def _cause_in_engine(validated: CheckResult, engine: str | None) -> Iterator[str]:
    if engine and any(issue.is_certain for issue in validated.engine_results[engine].issues_despite_flags):
        yield (
            f"A likely cause is that {validated.engine_results[engine].engine.label} loads the draft incorrectly. "
            "Run the probe without --engine to compare, and then run `eagle3-spec fix`."
        )


def _cause_in_settings(result: Recommendation) -> str:
    new, old = result.recommended, result.current
    names = [name for name in new.changed_names(old) if name != "taps"]
    causes = ["the embedding table" if name == "own_embedding" else name for name in names]
    if not has_same_tap_order(new, old):
        causes.append("the order of the aux hidden states")
    if ascending(new.taps) != ascending(old.taps):
        causes.append("the taps (the target layers that the draft reads)")
    assert result.gain is not None
    return (
        f"The draft could do better. A likely cause is {listing(causes, 6)}: with "
        f"{listing(new.describe_changes(old), 5)}, the accept length rises by {result.gain.mean:.2f} on "
        "held-out sequences."
    )


def unproven_gain(result: Recommendation) -> Iterator[str]:
    """Yield a note if other settings seem to raise the accept length, but the gain may be noise."""
    if result.gain and result.gain.mean > _GAIN_WORTH_MENTIONING:
        yield (
            f"The draft may do better with {listing(result.recommended.describe_changes(result.current), 5)}. The "
            f"accept length rose by {result.gain.mean:.2f}, but there is too little text to be sure. Run the probe "
            "with --diagnose and with more or longer prompts."
        )
