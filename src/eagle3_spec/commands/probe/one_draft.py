"""Everything that a probe does for one draft: check it, load it, collect its scores, and build its report."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from eagle3_spec.commands.probe.explain import Explainer, engine_notes
from eagle3_spec.commands.probe.groups import category_groups, context_ranges, group_notes, mean_prompt_tokens
from eagle3_spec.commands.probe.request import Request
from eagle3_spec.commands.probe.score import Score, Scorer
from eagle3_spec.commands.probe.settings import variant_in_config, variant_in_engine
from eagle3_spec.commands.probe.statistics import pooled_mean
from eagle3_spec.commands.probe.trace import TraceStore
from eagle3_spec.commands.probe_reports import weights_id
from eagle3_spec.engines import engine_for
from eagle3_spec.errors import CannotCheckError, InvalidCheckpointError, UsageError
from eagle3_spec.report.probe import MIN_AGREEMENT, ProbeReport, Step
from eagle3_spec.rules.runner import CheckResult
from eagle3_spec.runtime.device import dtype_name
from eagle3_spec.runtime.load import build_draft
from eagle3_spec.spec.draft import Taps, ascending
from eagle3_spec.wording import count, show

# The accept length is exact only if the target wrote the text with greedy decoding. If less than this fraction of the
# tokens match that, the report has a note.
_MIN_GREEDY_FRACTION = 0.9


class DraftProbe:
    def __init__(self, validated: CheckResult, request: Request) -> None:
        self.validated = validated
        self.location = validated.draft.location
        self.scores: list[Score] = []
        self._request = request
        in_config = variant_in_config(validated)
        self._variant = variant_in_engine(validated, request.engine) if request.engine else in_config
        self.settings = self._variant.settings
        self.config_taps = in_config.settings.taps
        self.parameters = sum(tensor.elements for tensor in self._variant.layout.tensors.values())
        self._weights_id = weights_id(validated.draft)
        self._device = ""
        self._dtype = ""

    def load(
        self,
        device: torch.device,
        dtype: torch.dtype | None,
        target_table: Callable[[str], Tensor],
        target_embedding: Callable[[int], Tensor | None],
    ) -> Scorer:
        """Load the draft. The functions return the target's embedding table or lm_head, and one token's embedding."""
        draft = build_draft(self.validated.draft.source, self._variant.layout, device, dtype)
        head = target_table(self._variant.head_from_target) if self._variant.head_from_target else draft.head
        assert head is not None
        self._device = str(device)
        self._dtype = dtype_name(draft.norm.weight.dtype)
        embeddings = {token: target_embedding(token) for token in draft.spec.fixed_input_tokens}
        available = {token: embedding for token, embedding in embeddings.items() if embedding is not None}
        return Scorer(draft, head.to(draft.norm.weight), available)

    def check_captured_taps(self, assumed: Taps) -> None:
        """Check that the captured files have the draft's taps. Without --captured-taps, they contain `assumed`."""
        captured = self._request.captured_taps
        required = self.settings.taps
        engine = self._request.engine
        subject = f"{engine_for(engine).label} would capture" if engine else "The config lists"
        if captured is None and ascending(required) != ascending(assumed):
            raise CannotCheckError(
                f"{subject} the taps {show(required)}, but the files are assumed to contain {show(assumed)}. List the "
                "taps that the files contain with --captured-taps."
            )
        if captured is not None and not set(required) <= set(captured):
            raise InvalidCheckpointError(
                f"{subject} the taps {show(required)}, but the captured files contain the taps {show(captured)}. If "
                "the draft was trained on these files, correct its config with `eagle3-spec fix --taps`. Otherwise "
                "capture the hidden states again at the draft's taps.",
                self.validated.report,
            )

    def report(self, shared_notes: list[str]) -> ProbeReport:
        """Return the measurements. `shared_notes` are about the target and the text, and so apply to every draft."""
        request = self._request
        scores = self.scores
        accept_length = pooled_mean([score.accept_length for score in scores])
        steps = [_summarise_step(scores, index) for index in range(request.steps)]
        if not accept_length.count or not steps[-1].rows:
            raise UsageError(
                f"No answer is long enough for --steps {request.steps}. Provide longer answers, or lower --steps."
            )
        counts = [score.counts for score in scores]
        groups = category_groups(counts)
        contexts = context_ranges(counts)
        notes = [ambiguity] if (ambiguity := self.validated.draft.from_weights.taps_ambiguity) else []
        notes += engine_notes(self.validated, request.engine)
        notes += [*shared_notes, *self._notes_on_answers(), *group_notes(groups, contexts)]
        generated = int(sum(score.accept_length.total for score in scores))
        return ProbeReport(
            source=self.location.label,
            target=request.target.location.label,
            algorithm=self.validated.draft.algorithm.name,
            weights_id=self._weights_id,
            engine=engine_for(request.engine).label if request.engine else None,
            ok=accept_length.mean >= (request.min_accept_length or 0) and steps[0].top1 >= MIN_AGREEMENT,
            min_accept_length=request.min_accept_length,
            device=self._device,
            dtype=self._dtype,
            taps=list(self.settings.taps),
            settings={"rope_theta": self.settings.rope_theta} | self.settings.flags,
            sequences=len(scores),
            steps=steps,
            accept_length=accept_length.mean,
            accept_length_interval=accept_length.interval(1, request.steps + 1),
            accept_rows=steps[-1].rows,
            rounds=accept_length.count,
            accepted=generated - accept_length.count,  # in each round, one token comes from the target
            coverage=pooled_mean([sequence.covered for sequence in counts if sequence.covered]).mean,
            mean_prompt_tokens=mean_prompt_tokens(counts),
            groups=groups,
            contexts=contexts,
            notes=notes,
        )

    def _notes_on_answers(self) -> Iterator[str]:
        logged = [score for score in self.scores if score.is_logged_answer]
        greedy = pooled_mean([score.greedy for score in logged or self.scores])
        is_greedy = "are the tokens that the target would pick with greedy decoding"
        if logged:
            yield (
                f"The accept length is approximate, because the probe scored {count(len(logged), 'logged answer')}. "
                f"Logged answers may differ from the target's own: {greedy.mean:.0%} of their tokens {is_greedy}. To "
                "let the target answer, add --regenerate."
            )
        elif greedy.count and greedy.mean < _MIN_GREEDY_FRACTION:
            yield f"The accept length is approximate, because only {greedy.mean:.0%} of the answer tokens {is_greedy}."

    def with_explanations(self, report: ProbeReport, scorer: Scorer, stored: TraceStore) -> ProbeReport:
        """Try other settings on the stored traces, and add the likely causes of a low accept length to the report."""
        request = self._request
        first_step = report.steps[0]
        if request.diagnose and first_step.overlap is None:
            raise CannotCheckError(
                "--diagnose ranks settings by overlap, which needs the target's lm_head and the hidden state of its "
                "last layer. Capture the last layer too and pass a --target with weights, or remove --diagnose."
            )
        notes = list(report.notes)
        if request.diagnose and len(self.scores) > len(stored):
            notes.append(f"The diagnosis used {count(len(stored), 'distinct sequence')}.")
        explainer = Explainer(self.validated, request, scorer, stored, self.settings)
        notes += explainer.notes(first_step.top1, report.coverage or 0, report.ok)
        diagnosis = explainer.diagnosis() if request.diagnose else None
        return ProbeReport.model_validate(dict(report) | {"notes": notes, "diagnosis": diagnosis})


def _summarise_step(scores: list[Score], index: int) -> Step:
    top1 = pooled_mean([score.hits[index] for score in scores])
    has_overlap = all(score.overlaps for score in scores)
    overlap = pooled_mean([score.overlaps[index] for score in scores]) if has_overlap else None
    return Step(
        rows=top1.count,
        top1=top1.mean,
        top1_interval=top1.interval(0, 1),
        overlap=overlap.mean if overlap else None,
        overlap_interval=overlap.interval(0, 1) if overlap else None,
        accept_length=pooled_mean([score.rounds[index] for score in scores]).mean,
    )
