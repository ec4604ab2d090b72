"""Run the target once, and score one draft or several on its traces."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch
from torch import Tensor

from eagle3_spec.commands.probe.captured import CapturedTarget
from eagle3_spec.commands.probe.live import LiveTarget
from eagle3_spec.commands.probe.one_draft import DraftProbe
from eagle3_spec.commands.probe.request import Request
from eagle3_spec.commands.probe.score import Scorer
from eagle3_spec.commands.probe.statistics import pooled_gain
from eagle3_spec.commands.probe.target_tables import TargetTables
from eagle3_spec.commands.probe.trace import Trace, TraceStore
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.locate import unchanged
from eagle3_spec.report.probe import ProbeReport, Standing
from eagle3_spec.rules.runner import CheckResult
from eagle3_spec.runtime.device import choose_device, device_failures
from eagle3_spec.runtime.state import read_tensor
from eagle3_spec.spec.tensors.table import EMBEDDING
from eagle3_spec.wording import count, show

# The number of sequences that are stored for trying other settings.
_MAX_STORED = 24
_MAX_STORED_FOR_DIAGNOSIS = 64
# When several drafts are ranked, traces are collected on disk up to this size. Then each draft is loaded in turn.
_MAX_WAITING_BYTES = 4 * 2**30

SkipOnError = Callable[[str], AbstractContextManager[None]]
"""Takes a draft's name. Returns a context manager that records that draft's error and lets the others continue."""


def probe_one(validated: CheckResult, request: Request) -> ProbeReport:
    probe = DraftProbe(validated, request)
    if request.hidden_states:
        probe.check_captured_taps(probe.config_taps)
    with unchanged(probe.location), _run([probe], request) as run:
        scorer = run.load(probe)
        stored = TraceStore(run.scratch)
        max_stored = _MAX_STORED_FOR_DIAGNOSIS if request.diagnose else _MAX_STORED
        for trace, is_new in run.traces([probe], scorer.draft_vocab):
            probe.scores.append(scorer.score(probe.settings, trace, request.steps))
            # A sequence is stored only once. Otherwise the search could use a copy of a held-out sequence.
            if is_new and len(stored) < max_stored:
                stored.add(trace)
            del trace  # free its memory before the target runs again
        run.live = None  # free the target's memory, because trying other settings needs only the traces
        return probe.with_explanations(probe.report(run.notes), scorer, stored)


def probe_several(drafts: list[CheckResult], request: Request, skip_on_error: SkipOnError) -> list[ProbeReport]:
    """Return the reports of the drafts that could be measured, best first. Only one draft is in memory at a time."""
    probes: list[DraftProbe] = []
    for validated in drafts:
        with skip_on_error(validated.draft.location.label):
            probe = DraftProbe(validated, request)
            if request.hidden_states:
                probe.check_captured_taps([*probes, probe][0].config_taps)
            probes.append(probe)
    if not probes:
        return []
    with _run(probes, request) as run:

        def for_each_draft(task: str, action: Callable[[DraftProbe, Scorer], None]) -> None:
            """Load each draft in turn and apply the action. Remove the drafts for which that fails."""
            succeeded = []
            for done, probe in enumerate(probes):
                request.progress(task, done, len(probes))
                with skip_on_error(probe.location.label):
                    with unchanged(probe.location), device_failures(run.device):
                        action(probe, run.load(probe))
                    succeeded.append(probe)
            probes[:] = succeeded

        def score_waiting(probe: DraftProbe, scorer: Scorer) -> None:
            probe.scores += (scorer.score(probe.settings, trace, request.steps) for trace in waiting)

        vocabularies: list[Tensor] = []
        for_each_draft("Loading the drafts", lambda _, scorer: vocabularies.append(scorer.draft_vocab))
        waiting = TraceStore(run.scratch)
        for trace, _ in run.traces(probes, torch.cat(vocabularies)) if probes else ():
            waiting.add(trace)
            if waiting.nbytes > _MAX_WAITING_BYTES:
                for_each_draft("Scoring the drafts", score_waiting)
                waiting = TraceStore(run.scratch)
        for_each_draft("Scoring the drafts", score_waiting)
        return _ranked(probes, run.notes)


def _ranked(probes: list[DraftProbe], notes: list[str]) -> list[ProbeReport]:
    results = [(probe.report(notes), [score.accept_length for score in probe.scores]) for probe in probes]
    results.sort(key=lambda result: -result[0].accept_length)
    reports = []
    for rank, (report, accept_lengths) in enumerate(results, 1):
        best_report, best_accept_lengths = results[0]
        standing = Standing(
            rank=rank,
            difference=report.accept_length - best_report.accept_length,
            difference_interval=pooled_gain(accept_lengths, best_accept_lengths).interval() if rank > 1 else None,
        )
        reports.append(report.model_copy(update={"standing": standing}))
    return reports


@contextmanager
def _run(probes: list[DraftProbe], request: Request) -> Iterator["_Run"]:
    device = choose_device(request.device)
    with (
        unchanged(request.target.location),
        device_failures(device),
        torch.inference_mode(),
        tempfile.TemporaryDirectory(prefix="eagle3-spec-") as scratch,
    ):
        yield _Run(request, device, Path(scratch), max(probe.parameters for probe in probes))


class _Run:
    """What all drafts of a probe share: the device, the target, and the notes about the target and the text."""

    def __init__(self, request: Request, device: torch.device, scratch: Path, draft_parameters: int) -> None:
        """Load the target, unless its hidden states come from captured files."""
        self.device = device
        self.scratch = scratch
        self.notes: list[str] = []
        self._request = request
        dtype_name = request.dtype or ("float32" if device.type == "cpu" else None)
        self._dtype = getattr(torch, dtype_name) if dtype_name else None
        self.live = None
        if request.hidden_states is None:
            self.live = LiveTarget(request, device, draft_parameters, self._dtype, self.notes)
            self._dtype = self.live.model.dtype

    def load(self, probe: DraftProbe) -> Scorer:
        return probe.load(self.device, self._dtype, self._target_table, self._target_embedding)

    def _target_embedding(self, token: int) -> Tensor | None:
        """Return the target's embedding of one token, or None if the target has no weights."""
        if self.live:
            model = self.live.model
            return torch.as_tensor(model.get_input_embeddings()(torch.tensor(token, device=model.device)))
        tables = TargetTables(self._request.target, self.scratch, self.device, self._request.progress)
        rows = tables.embed(torch.tensor([token]))
        return None if rows is None else rows[0]

    def _target_table(self, name: str) -> Tensor:
        """Return the target's embedding table or lm_head."""
        target = self._request.target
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

    def traces(self, probes: list[DraftProbe], draft_tokens: Tensor) -> Iterator[tuple[Trace, bool]]:
        """Yield (trace, is_new). `draft_tokens` has every token that one of the drafts can propose."""
        seen: set[int] = set()
        total = 0
        for trace in self._unchecked_traces(probes, torch.unique(draft_tokens)):
            if not trace.is_finite:
                raise CannotCheckError(
                    "The target's hidden states or probabilities are NaN or infinite. Check the target's weights. If "
                    "the target overflows a 16-bit dtype, try --dtype float32."
                )
            key = hash(tuple(trace.tokens.tolist()))
            yield trace, key not in seen
            del trace
            seen.add(key)
            total += 1
        if duplicates := total - len(seen):
            cause = f"the input has {count(duplicates, 'duplicate sequence')}"
            self.notes.append(f"The confidence intervals are too narrow, because {cause}.")

    def _unchecked_traces(self, probes: list[DraftProbe], draft_vocab: Tensor) -> Iterator[Trace]:
        request = self._request
        spec = request.target.spec
        if self.live:
            taps = (
                range(spec.layers + 1) if request.diagnose else {tap for probe in probes for tap in probe.settings.taps}
            )
            return self.live.traces(tuple(sorted(taps)), draft_vocab, self.scratch)
        assert request.hidden_states is not None
        if request.captured_taps is None:
            self.notes.append(
                "The captured files do not record their layers. The results assume the draft's taps, "
                f"{show(probes[0].config_taps)}. Pass --captured-taps to check this."
            )
        tables = TargetTables(request.target, self.scratch, self.device, request.progress)
        captured = CapturedTarget(request.hidden_states, spec, tables, self.notes)
        return captured.traces(request.captured_taps or probes[0].config_taps, draft_vocab, request.progress)
