"""Run one probe: load a validated draft, score it on every sequence, and build the report."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from eagle3_spec.checkpoint.target import Target
from eagle3_spec.commands.probe.captured import CapturedTarget
from eagle3_spec.commands.probe.explain import Explainer, engine_notes
from eagle3_spec.commands.probe.live import LiveTarget
from eagle3_spec.commands.probe.prompts import Prompt
from eagle3_spec.commands.probe.score import Score, Scorer, pooled_mean
from eagle3_spec.commands.probe.settings import variant_in_config, variant_in_engine
from eagle3_spec.commands.probe.target_tables import TargetTables
from eagle3_spec.commands.probe.trace import Trace, TraceStore
from eagle3_spec.engines import engine_for
from eagle3_spec.errors import CannotCheckError, InvalidCheckpointError, UsageError
from eagle3_spec.report.probe import MIN_AGREEMENT, ProbeReport, Step
from eagle3_spec.rules.runner import CheckResult
from eagle3_spec.runtime.device import choose_device, device_failures, dtype_name
from eagle3_spec.runtime.load import build_draft
from eagle3_spec.runtime.state import read_tensor
from eagle3_spec.spec.draft import Taps, ascending
from eagle3_spec.spec.tensors.table import EMBEDDING
from eagle3_spec.wording import count, show

# The number of sequences that are stored for trying other settings.
_MAX_STORED = 24
_MAX_STORED_FOR_DIAGNOSIS = 64
# The accept length is exact only if the target wrote the text with greedy decoding. If less than this fraction of the
# tokens match that, the report has a note.
_MIN_GREEDY_FRACTION = 0.9


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `probe_checkpoint`, after they have been checked."""

    target: Target
    prompts: list[Prompt]
    hidden_states: Path | None
    captured_taps: Taps | None
    steps: int
    diagnose: bool
    min_accept_length: float | None
    device: str
    dtype: str | None
    trust_remote_code: bool
    engine: str | None


def run_probe(validated: CheckResult, request: Request) -> ProbeReport:
    device = choose_device(request.device)
    with device_failures(device), torch.inference_mode(), tempfile.TemporaryDirectory(prefix="eagle3-spec-") as scratch:
        return _Probe(validated, request, device, Path(scratch)).report()


class _Probe:
    def __init__(self, validated: CheckResult, request: Request, device: torch.device, scratch: Path) -> None:
        """Load the draft. Load the target too, unless its hidden states come from captured files."""
        self.validated = validated
        self.request = request
        self.device = device
        self.scratch = scratch
        self.progress = validated.options.progress
        in_config = variant_in_config(validated)
        variant = variant_in_engine(validated, request.engine) if request.engine else in_config
        self.config_taps = in_config.settings.taps
        self.settings = variant.settings
        self.notes = [ambiguity] if (ambiguity := validated.draft.from_weights.taps_ambiguity) else []
        self.notes += engine_notes(validated, request.engine)

        dtype_name = request.dtype or ("float32" if device.type == "cpu" else None)
        dtype = getattr(torch, dtype_name) if dtype_name else None
        self.live = None
        if request.hidden_states is None:
            draft_parameters = None
            if request.device == "auto":
                draft_parameters = sum(tensor.elements for tensor in variant.layout.tensors.values())
            self.live = LiveTarget(request.target, device, draft_parameters, dtype, request.trust_remote_code)
            dtype = self.live.model.dtype
        draft = build_draft(validated.draft.source, variant.layout, device, dtype)
        head = self._target_table(variant.head_from_target) if variant.head_from_target else draft.head
        assert head is not None
        self.scorer = Scorer(draft, head.to(draft.norm.weight))

    def _target_table(self, name: str) -> Tensor:
        """Return the target's embedding table or lm_head."""
        target = self.request.target
        if self.live:
            model = self.live.model
            module = model.get_input_embeddings() if name == EMBEDDING else model.get_output_embeddings()
            if not module.weight.is_meta:  # an offloaded weight has no values, so it is read from its file below
                return torch.as_tensor(module.weight)
        table = target.shared_tensor(name)
        if table is None or target.location.hub:
            raise CannotCheckError(
                "The draft uses the target's lm_head. Pass a local --target folder that contains it."
            )
        return read_tensor(target.location.source, table)

    def _traces(self) -> Iterator[Trace]:
        request = self.request
        spec = request.target.spec
        if self.live:
            taps = tuple(range(spec.layers + 1)) if request.diagnose else self.settings.taps
            return self.live.traces(request.prompts, taps, self.scorer.draft_vocab, self.progress)
        assert request.hidden_states is not None
        captured_taps = self._captured_taps()
        tables = TargetTables(request.target, self.scratch, self.device, self.progress)
        captured = CapturedTarget(request.hidden_states, spec, tables, self.notes)
        return captured.traces(captured_taps, self.scorer.draft_vocab, self.progress)

    def _captured_taps(self) -> Taps:
        """Return the taps in the captured files, and check that they include the taps that the draft reads."""
        captured = self.request.captured_taps
        required = self.settings.taps
        if captured is None and ascending(required) != ascending(self.config_taps):
            raise CannotCheckError(
                f"The engine would capture the taps {show(required)}, but the config lists {show(self.config_taps)}. "
                "List the taps that the files contain with --captured-taps."
            )
        if captured is None:
            self.notes.append(
                "The captured files do not record their layers. The results assume the draft's taps, "
                f"{show(self.config_taps)}. Pass --captured-taps to check this."
            )
            return self.config_taps
        if not set(required) <= set(captured):
            engine = self.request.engine
            subject = f"{engine_for(engine).label} would capture" if engine else "The config lists"
            raise InvalidCheckpointError(
                f"{subject} the taps {show(required)}, but the captured files contain the taps {show(captured)}. If "
                "the draft was trained on these files, correct its config with `eagle3-spec fix --taps`. Otherwise "
                "capture the hidden states again at the draft's taps.",
                self.validated.report,
            )
        return captured

    def _score_all_sequences(self) -> tuple[list[Score], TraceStore]:
        """Return the score of each sequence, and the traces that were stored for trying other settings."""
        scores = []
        stored = TraceStore(self.scratch / "traces")
        max_stored = _MAX_STORED_FOR_DIAGNOSIS if self.request.diagnose else _MAX_STORED
        seen: set[int] = set()
        for trace in self._traces():
            if not trace.is_finite:
                raise CannotCheckError(
                    "The target's hidden states or probabilities are NaN or infinite. Check the target's weights. If "
                    "the target overflows a 16-bit dtype, try --dtype float32."
                )
            scores.append(self.scorer.score(self.settings, trace, self.request.steps))
            # A sequence is stored only once. Otherwise the search could use a copy of a held-out sequence.
            key = hash(tuple(trace.tokens.tolist()))
            if len(seen) < max_stored and key not in seen:
                stored.add(trace)
            seen.add(key)
        if duplicates := len(scores) - len(seen):
            cause = f"the input has {count(duplicates, 'duplicate sequence')}"
            self.notes.append(f"The confidence intervals are too narrow, because {cause}.")
        self.live = None  # free the target's memory, because trying other settings needs only the traces
        return scores, stored

    def report(self) -> ProbeReport:
        request = self.request
        scores, stored = self._score_all_sequences()
        accept_length = pooled_mean([score.accept_length for score in scores])
        coverage = pooled_mean([score.covered for score in scores]).mean
        steps = [_summarise_step(scores, index) for index in range(request.steps)]
        if not accept_length.count or not steps[-1].rows:
            raise UsageError(
                f"No answer is long enough for --steps {request.steps}. Provide longer answers, or lower --steps."
            )
        if request.diagnose and steps[0].overlap is None:
            raise CannotCheckError(
                "--diagnose ranks settings by overlap, which needs the target's lm_head and the hidden state of its "
                "last layer. Capture the last layer too and pass a --target with weights, or remove --diagnose."
            )
        greedy = pooled_mean([score.greedy for score in scores])
        if greedy.count and greedy.mean < _MIN_GREEDY_FRACTION:
            self.notes.append(
                f"The accept length is approximate, because only {greedy.mean:.0%} of the answer tokens are the tokens "
                "that the target would pick with greedy decoding."
            )
        if request.diagnose and len(scores) > len(stored):
            self.notes.append(f"The diagnosis used {count(len(stored), 'distinct sequence')}.")
        ok = accept_length.mean >= (request.min_accept_length or 0) and steps[0].top1 >= MIN_AGREEMENT
        explainer = Explainer(self.validated, request, self.scorer, stored, self.settings)
        self.notes += explainer.notes(steps[0].top1, coverage, ok)
        generated = int(sum(score.accept_length.total for score in scores))
        return ProbeReport(
            source=self.validated.draft.location.label,
            target=request.target.location.label,
            engine=engine_for(request.engine).label if request.engine else None,
            ok=ok,
            min_accept_length=request.min_accept_length,
            device=str(self.device),
            dtype=dtype_name(self.scorer.head.dtype),
            taps=list(self.settings.taps),
            sequences=len(scores),
            steps=steps,
            accept_length=accept_length.mean,
            accept_length_interval=accept_length.interval(1, request.steps + 1),
            accept_rows=steps[-1].rows,
            rounds=accept_length.count,
            accepted=generated - accept_length.count,  # in each round, one token comes from the target
            coverage=coverage,
            diagnosis=explainer.diagnosis() if request.diagnose else None,
            notes=self.notes,
        )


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
