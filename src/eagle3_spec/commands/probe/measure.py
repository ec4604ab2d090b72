"""One probe, from a validated draft to its report."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from eagle3_spec.algorithms.eagle3.model import Eagle3Draft
from eagle3_spec.commands.probe.captured import CapturedTarget
from eagle3_spec.commands.probe.estimates import pooled
from eagle3_spec.commands.probe.explain import Explainer
from eagle3_spec.commands.probe.live import LiveTarget
from eagle3_spec.commands.probe.request import Request
from eagle3_spec.commands.probe.score import Drafter, Score
from eagle3_spec.commands.probe.tables import TargetTables
from eagle3_spec.commands.probe.trace import Trace, TraceStore
from eagle3_spec.commands.probe.variant import engine_reading, meant_reading, reading_notes
from eagle3_spec.engines import engine_for
from eagle3_spec.errors import CannotCheckError, InvalidCheckpointError, UsageError
from eagle3_spec.report.probe import MIN_AGREEMENT, ProbeReport, Step
from eagle3_spec.rules.runner import CheckResult
from eagle3_spec.runtime.device import choose_device, device_failures
from eagle3_spec.runtime.load import build_draft
from eagle3_spec.runtime.state import read_tensor
from eagle3_spec.spec.draft import Taps, ascending
from eagle3_spec.spec.tensors.table import EMBEDDING
from eagle3_spec.wording import count, show

# The sequences that are kept for trying other settings, with --diagnose and without.
MAX_DIAGNOSED, _MAX_RETRIED = 64, 24
_MOSTLY_GREEDY = 0.9


def run_probe(checked: CheckResult, request: Request) -> ProbeReport:
    device = choose_device(request.device)
    with device_failures(device), torch.inference_mode(), tempfile.TemporaryDirectory(prefix="eagle3-spec-") as scratch:
        return _Probe(checked, request, device, Path(scratch)).report()


class _Probe:
    def __init__(self, checked: CheckResult, request: Request, device: torch.device, scratch: Path) -> None:
        self.checked, self.request, self.device, self.scratch = checked, request, device, scratch
        self.meant = meant_reading(checked)
        reading = engine_reading(checked, checked.judgements[request.engine]) if request.engine else self.meant
        self.notes = [doubt] if (doubt := checked.draft.from_weights.taps_doubt) else []
        self.notes += reading_notes(checked, request.engine)
        name = request.dtype or ("float32" if device.type == "cpu" else None)
        dtype = getattr(torch, name) if name else None
        self.live, self.progress, self.present = None, checked.options.progress, reading.settings
        if request.hidden_states is None:
            parameters = (
                sum(tensor.elements for tensor in reading.layout.tensors.values()) if request.device == "auto" else None
            )
            self.live = LiveTarget(request.target, device, parameters, dtype, request.trust_remote_code)
            dtype = self.live.model.dtype
        draft = build_draft(checked.draft.source, reading.layout, device, dtype)
        head = self._target_table(reading.borrowed_head) if reading.borrowed_head else draft.head
        assert head is not None and isinstance(draft, Eagle3Draft)
        self.drafter = Drafter(draft, head.to(draft.norm.weight))

    def _target_table(self, name: str) -> Tensor:
        target = self.request.target
        if self.live:
            model = self.live.model
            module = model.get_input_embeddings() if name == EMBEDDING else model.get_output_embeddings()
            if not module.weight.is_meta:
                return torch.as_tensor(module.weight)
        if (table := target.table(name)) is None or target.location.hub:
            raise CannotCheckError("The draft borrows the target's head. Give a --target folder that has it.")
        return read_tensor(target.location.source, table)

    def _traces(self) -> Iterator[Trace]:
        request, spec = self.request, self.request.target.spec
        draft_tokens = self.drafter.tokens
        if self.live:
            taps = tuple(range(spec.layers + 1)) if request.diagnose else self.present.taps
            return self.live.traces(request.prompts, taps, draft_tokens, self.progress)
        assert request.hidden_states is not None
        captured_taps = self._captured_taps()
        tables = TargetTables(request.target, self.scratch, self.device, self.progress)
        captured = CapturedTarget(request.hidden_states, spec, tables, self.notes)
        return captured.traces(captured_taps, draft_tokens, self.progress)

    def _captured_taps(self) -> Taps:
        """The taps that the captured files hold. They must include those that the draft is measured with."""
        captured = self.request.captured_taps
        required = self.present.taps
        in_config = self.meant.settings.taps
        if captured is None and ascending(required) != ascending(in_config):
            cause = f"The engine would capture the taps {show(required)}, but the config lists {show(in_config)}."
            raise CannotCheckError(f"{cause} Say which taps the files hold with --captured-taps.")
        if captured is None:
            self.notes.append(
                f"The captured files do not record their layers. The results assume the draft's taps, "
                f"{show(in_config)}. Pass --captured-taps to check this."
            )
            return in_config
        if not {*required} <= {*captured}:
            reader = (
                f"{engine_for(self.request.engine).label} would capture" if self.request.engine else "The config lists"
            )
            raise InvalidCheckpointError(
                f"{reader} the taps {show(required)}, but the captured files hold the taps {show(captured)}. If the "
                "draft was trained on these files, correct its config with `eagle3-spec fix --taps`. Otherwise "
                "capture the states again at the draft's taps.",
                self.checked.report,
            )
        return captured

    def _measure(self) -> tuple[list[Score], TraceStore]:
        request, scores, kept = self.request, [], TraceStore(self.scratch / "traces")
        seen: set[int] = set()
        for trace in self._traces():
            if not trace.is_finite:
                hint = "Check the target's weights. If it overflows a 16-bit type, try --dtype float32."
                raise CannotCheckError(f"The target's states or probabilities are NaN or infinite. {hint}")
            scores.append(self.drafter.score(self.present, trace, request.steps))
            key = hash(tuple(trace.tokens.tolist()))  # a sequence that is kept twice would not be held out
            if len(seen) < (MAX_DIAGNOSED if request.diagnose else _MAX_RETRIED) and key not in seen:
                kept.add(trace)
            seen.add(key)
        if repeats := len(scores) - len(seen):
            self.notes.append(f"The intervals are too narrow, because {count(repeats, 'sequence')} repeated another.")
        self.live = None  # trying other settings does not need the target
        return scores, kept

    def report(self) -> ProbeReport:
        request, (scores, kept) = self.request, self._measure()
        accepted = pooled([score.accepted for score in scores])
        steps, coverage = [_step(scores, n) for n in range(request.steps)], pooled([s.covered for s in scores]).mean
        if not accepted.rows or not steps[-1].rows:
            raise UsageError(f"No answer is long enough for --steps {request.steps}. Give longer ones, or lower it.")
        if request.diagnose and steps[0].overlap is None:
            raise CannotCheckError(
                "--diagnose ranks by overlap, which needs the target's head and its last layer's state."
            )
        if (greedy := pooled([score.greedy for score in scores])).rows and greedy.mean < _MOSTLY_GREEDY:
            fact = f"Only {greedy.mean:.0%} of the text is the target's first choice"
            self.notes.append(f"{fact}, so the accept length is approximate.")
        if request.diagnose and len(scores) > len(kept):
            self.notes.append(f"The diagnosis used {count(len(kept), 'distinct sequence')}.")
        ok = accepted.mean >= (request.min_accept_length or 0) and steps[0].top1 >= MIN_AGREEMENT
        explainer = Explainer(self.checked, request, self.drafter, kept, self.present)
        self.notes += explainer.notes(steps[0].top1, coverage, ok)
        return ProbeReport(
            source=self.checked.draft.location.label,
            target=request.target.location.label,
            engine=engine_for(request.engine).label if request.engine else None,
            ok=ok,
            min_accept_length=request.min_accept_length,
            device=str(self.device),
            dtype=str(self.drafter.head.dtype).removeprefix("torch."),
            taps=list(self.present.taps),
            sequences=len(scores),
            steps=steps,
            accept_length=accepted.mean,
            accept_length_interval=accepted.interval(1, request.steps + 1),
            accept_rows=steps[-1].rows,
            rounds=accepted.rows,
            accepted=int(sum(score.accepted.total for score in scores)) - accepted.rows,
            coverage=coverage,
            diagnosis=explainer.diagnosis() if request.diagnose else None,
            notes=self.notes,
        )


def _step(scores: list[Score], index: int) -> Step:
    top1 = pooled([score.hits[index] for score in scores])
    overlap = pooled([score.overlaps[index] for score in scores]) if all(score.overlaps for score in scores) else None
    return Step(
        rows=top1.rows,
        top1=top1.mean,
        top1_interval=top1.interval(0, 1),
        overlap=overlap.mean if overlap else None,
        overlap_interval=overlap.interval(0, 1) if overlap else None,
        accept_length=pooled([score.rounds[index] for score in scores]).mean,
    )
