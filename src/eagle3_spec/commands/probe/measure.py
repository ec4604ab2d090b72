"""One probe, from a validated draft to its report."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from eagle3_spec.checkpoint.target import Target
from eagle3_spec.commands.fix.plan import try_fix
from eagle3_spec.commands.probe.captured import CapturedTarget
from eagle3_spec.commands.probe.diagnose import Setup, diagnose
from eagle3_spec.commands.probe.estimates import pooled
from eagle3_spec.commands.probe.live import LiveTarget
from eagle3_spec.commands.probe.prompts import Prompt
from eagle3_spec.commands.probe.score import Drafter, Score, Settings
from eagle3_spec.commands.probe.search import Scorer
from eagle3_spec.commands.probe.tables import TargetTables
from eagle3_spec.commands.probe.trace import Trace, TraceStore
from eagle3_spec.engines import DEFAULT_ENGINES
from eagle3_spec.engines.issues import EngineFailure
from eagle3_spec.errors import CannotCheckError, UsageError
from eagle3_spec.report.probe import Diagnosis, ProbeReport, Step
from eagle3_spec.rules.runner import Checked
from eagle3_spec.runtime.device import choose_device, device_failures
from eagle3_spec.runtime.load import build_draft
from eagle3_spec.runtime.state import read_tensor
from eagle3_spec.spec.draft import Taps
from eagle3_spec.spec.taps import ascending
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD
from eagle3_spec.wording import count, shell_join

MAX_DIAGNOSED = 64
_MOSTLY_GREEDY = 0.9
_LOW_COVERAGE = 0.5


@dataclass(frozen=True)
class Request:
    target: Target
    prompts: list[Prompt]
    hidden_states: Path | None
    steps: int
    diagnose: bool
    min_accept_length: float | None
    device: str
    dtype: str | None
    trust_remote_code: bool


def run_probe(checked: Checked, request: Request) -> ProbeReport:
    device = choose_device(request.device)
    with device_failures(device), torch.inference_mode(), tempfile.TemporaryDirectory(prefix="eagle3-spec-") as scratch:
        return _Probe(checked, request, device, Path(scratch)).report()


class _Probe:
    def __init__(self, checked: Checked, request: Request, device: torch.device, scratch: Path) -> None:
        self.checked, self.request, self.device, self.scratch = checked, request, device, scratch
        self.notes = [doubt] if (doubt := checked.draft.spec.taps_doubt) else []
        spec, name = checked.draft.spec, request.dtype or ("float32" if device.type == "cpu" else None)
        dtype = getattr(torch, name) if name else None
        self.live, self.progress = None, checked.options.progress
        if request.hidden_states is None:
            self.live = LiveTarget(request.target, device, request.device == "auto", dtype, request.trust_remote_code)
            dtype = self.live.model.dtype
        draft = build_draft(checked.draft.source, checked.draft.layout, device, dtype)
        head = draft.head if draft.head is not None else self._borrowed_head().to(draft.norm.weight)
        self.drafter = Drafter(draft, head)
        self.present = Settings.of(spec.meaning(), own_embedding=draft.embed_tokens is not None)

    def _borrowed_head(self) -> Tensor:
        tied, target = self.checked.draft.spec.tie_word_embeddings, self.request.target
        if self.live:
            module = self.live.model.get_input_embeddings() if tied else self.live.model.get_output_embeddings()
            if not module.weight.is_meta:
                return torch.as_tensor(module.weight)
        if (table := target.table(EMBEDDING if tied else HEAD)) is None or target.location.hub:
            raise CannotCheckError("The draft borrows the target's head. Give a --target folder that has it.")
        return read_tensor(target.location.source, table)

    def _traces(self) -> Iterator[Trace]:
        request, spec = self.request, self.request.target.spec
        draft_tokens = self.drafter.tokens
        if self.live:
            taps = tuple(range(spec.layers + 1)) if request.diagnose else self.present.taps
            return self.live.traces(request.prompts, taps, draft_tokens, self.progress)
        assert request.hidden_states is not None
        tables = TargetTables(request.target, self.scratch, self.device, self.progress)
        captured = CapturedTarget(request.hidden_states, spec, tables, self.notes)
        return captured.traces(self.present.taps, draft_tokens, self.progress)

    def report(self) -> ProbeReport:
        request, scores = self.request, []
        splits = TraceStore(self.scratch / "search"), TraceStore(self.scratch / "held-out")
        seen: set[int] = set()
        for trace in self._traces():
            scores.append(self.drafter.score(self.present, trace, request.steps))
            key = hash(tuple(trace.tokens.tolist()))  # a sequence that is in both splits would not be held out
            if request.diagnose and len(seen) < MAX_DIAGNOSED and key not in seen:
                splits[len(seen) % 2].add(trace)
                seen.add(key)
        self.live = None  # the search does not need the target
        accepted = pooled([score.accepted for score in scores])
        steps, coverage = [_step(scores, n) for n in range(request.steps)], pooled([s.covered for s in scores]).mean
        if not accepted.rows or not steps[-1].rows:
            raise UsageError(f"No answer is long enough for {request.steps} steps. Give longer ones, or fewer --steps.")
        if (greedy := pooled([score.greedy for score in scores])).rows and greedy.mean < _MOSTLY_GREEDY:
            fact = f"Only {greedy.mean:.0%} of the text is the target's first choice"
            self.notes.append(f"{fact}, so the accept length is approximate.")
        if coverage < _LOW_COVERAGE:
            cause = "d2t is stale or belongs to another tokenizer, or the draft was trained on another kind of text"
            self.notes.append(f"The draft can propose only {coverage:.0%} of the answers' tokens. Its {cause}.")
        return ProbeReport(
            source=self.checked.draft.location.label,
            target=request.target.location.label,
            ok=accepted.mean >= (request.min_accept_length or 0),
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
            diagnosis=self._diagnosis(scores, *splits) if request.diagnose else None,
            notes=self.notes,
        )

    def _diagnosis(self, scores: list[Score], searching: TraceStore, held_out: TraceStore) -> Diagnosis:
        request, target = self.request, self.request.target.spec
        if not all(score.overlaps for score in scores):
            raise CannotCheckError(f"--diagnose ranks by overlap. {self.notes[-1]}")
        layers = target.layers if request.hidden_states is None else None
        if len(scores) > len(searching) + len(held_out):
            self.notes.append(f"The diagnosis used {count(len(searching) + len(held_out), 'distinct sequence')}.")
        engines = dict(self._engine_settings(layers))
        setup = Setup(self.present, layers, target, engines, request.steps, self._fix_command)
        tasks = ((searching, "Trying other settings"), (held_out, "Checking on held-out sequences"))
        return diagnose(setup, *(Scorer(self.drafter, traces, task, self.progress) for traces, task in tasks))

    def _engine_settings(self, layers: int | None) -> Iterator[tuple[str, Settings]]:
        draft, present = self.checked.draft, self.present
        for judgement in self.checked.judgements.values():
            engine, taps = judgement.engine, judgement.taps or ()
            with suppress(EngineFailure):  # an engine that fails on the config has no settings
                built = engine.build(draft, with_flags=True)
                own = present.own_embedding and engine.borrows(EMBEDDING, draft, built, is_stored=True) is None
                if taps == present.taps or (layers and len(taps) == len(present.taps)):
                    yield engine.title, Settings.of(replace(built.meaning(), taps=taps), own)

    def _fix_command(self, taps: Taps) -> str:
        source, target = self.checked.draft.location, self.request.target.location
        folder = Path(source.hub.repo.partition("/")[2] if source.hub else str(source.folder))
        out = f"{folder.relative_to(Path.cwd()) if Path.cwd() in folder.parents else folder}-fixed"
        words = ["eagle3-spec", "fix", source.label, out, "--target", target.label, "--taps", ",".join(map(str, taps))]
        working = [key for key in DEFAULT_ENGINES if try_fix(self.checked, (key,), ascending(taps))]
        return shell_join([*words, *(["--engine", working[0]] if len(working) == 1 else [])])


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
