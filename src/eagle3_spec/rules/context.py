"""What a rule can ask for. If an input is not there, asking for it turns the rule into a recorded skip."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from eagle3_spec.caching import cached_property
from eagle3_spec.checkpoint.draft import Blocked, Checkpoint
from eagle3_spec.checkpoint.target import Target
from eagle3_spec.engines.commandline import Command
from eagle3_spec.engines.flags import DRAFT_TOKENS
from eagle3_spec.engines.issues import Issue, Topic
from eagle3_spec.engines.judge import Judgement
from eagle3_spec.io.sources.base import Progress, Source, no_progress
from eagle3_spec.report.validation import Contract, Depth, FailOn, Finding, Forward, SkipKind
from eagle3_spec.rules.profiles import Profile
from eagle3_spec.spec.config.parse import near_misses
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.paths import ConfigPath
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.stored import FLOATS, GGUF_SCALES, INTEGERS, StoredTensor
from eagle3_spec.spec.tensors.table import Kind

if TYPE_CHECKING:
    from eagle3_spec.io.samples import Sample
    from eagle3_spec.io.scan import Scan
    from eagle3_spec.rules.registry import Family

Fixable = bool | Literal["with --taps"]
"""Whether `fix` mends a problem, or does so only if the user states the trained taps."""


class Skipped(Exception):
    """The rule gives no result, for a reason that does not keep the run from passing."""

    def __init__(self, kind: SkipKind, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


StepFault = Literal["not finite", "token", "input"] | None
"""What is wrong with the logits of a step: they are not finite, or are the same for every token or every input."""
ForwardResult = tuple[Forward, list[StepFault]]


@dataclass(frozen=True)
class Options:
    depth: Depth
    target: Target | None = None
    engines: tuple[str, ...] = ()
    """The keys of the engines that the caller named."""
    tp: int | None = None
    report_verdicts: bool = True
    """False for a command that acts on the verdicts itself, and does not want them as findings."""
    draft_tokens: int = DRAFT_TOKENS
    command: Command | None = None
    """The user's own serving command. Its engine is among those named."""
    contract: Contract | None = None
    profile: Profile | None = None
    expect_parameters: int | None = None
    select: tuple[str, ...] = ()
    ignore: Mapping[str, str] = field(default_factory=dict)
    """Each rule or family with its reason, which may be empty."""
    fail_on: FailOn = "error"
    run_forward: Callable[[Source, Layout], ForwardResult] | None = None
    """The caller provides it, because the rules do not import torch."""
    progress: Progress = no_progress


@dataclass(frozen=True)
class RecordedFinding:
    """A finding, with what its rule declares about it."""

    finding: Finding
    family: "Family"
    depth: Depth
    effect: Issue | None
    explains: Topic | None
    fixable: Fixable
    unselected: bool
    ignored: bool


@dataclass
class Run:
    draft: Checkpoint
    options: Options
    found: list[RecordedFinding] = field(default_factory=list)
    """Everything found so far, whether or not it counts."""
    judgements: dict[str, Judgement] = field(default_factory=dict)
    """For the default engines and the named ones. Empty until they have read the draft."""
    forward: Forward | None = None
    head_evidence: float | None = None
    restated: list[Finding] = field(default_factory=list)
    """The warnings that a later error has repeated. The report leaves them out, so that one cause gives one finding."""

    @property
    def gating_engines(self) -> tuple[str, ...]:
        """The engines that the caller named, or else all that were judged."""
        return self.options.engines or tuple(self.judgements)

    @property
    def errors(self) -> list[RecordedFinding]:
        """The errors that the user has not chosen to ignore."""
        return [item for item in self.found if item.finding.severity == "error" and not item.ignored]

    def errors_from(self, *names: str) -> list[str]:
        """The rules among these slugs and families that have found an error which keeps later checks from running.

        An ignored error in the values keeps nothing from running. Other errors do, whether they are ignored or not.
        """
        errors = (item for item in self.found if item.finding.severity == "error")
        blocking = (item for item in errors if not (item.ignored and item.depth == "values"))
        slugs = (item.finding.rule for item in blocking if item.finding.rule in names or item.family.name in names)
        return list(dict.fromkeys(slugs))

    def spec_from_config(self, *fields: str) -> DraftSpec:
        """The config's own spec. The rule is blocked if another finds one of these fields wrong."""
        layout = self.draft.layout if self.draft.has_layout else None
        items = [*layout.implied, *layout.weakly_implied] if layout else []
        wrong = self.draft.parsed.unreadable | {other.field for item in items for other in (item, *item.alternatives)}
        if names := [name for name in fields if name in wrong]:
            raise until_corrected(names[0])
        return self.draft.from_config

    def spec_from_weights(self, *fields: str) -> DraftSpec:
        """The spec as the weights correct it. The rule is blocked if one of these fields is still uncertain."""
        implied = self.draft.layout.implied if self.draft.has_layout else []
        corrected = {item.field for item in implied if not item.alternatives}
        self.spec_from_config(*(name for name in fields if name not in corrected))
        return self.draft.from_weights

    @property
    def target(self) -> TargetSpec:
        if self.draft.target is None:
            raise Skipped("target", "no target was given")
        return self.draft.target

    def misspelling(self, path: ConfigPath) -> ConfigPath | None:
        """The unknown key that was probably meant to stand at this place."""
        misses = near_misses(self.draft.parsed.model, self.draft.parsed.data)
        return next((miss.path for miss in misses if (*miss.path[:-1], miss.intended) == path), None)

    @property
    def complete_layout(self) -> Layout:
        """For rules that conclude something from a tensor's absence."""
        self.need_every_file()
        return self.draft.layout

    def need_every_file(self) -> None:
        if self.draft.weights is None or not self.draft.weights.complete or self.draft.other_model_kind:
            raise self.draft.blocked()

    def need_every_byte(self) -> None:
        """A rule calls this last, so that it reports on what could be read but does not count as passed."""
        self.need_every_file()
        if len(self._intact) < len(self.draft.tensors):
            raise Blocked("a file is damaged")

    @cached_property
    def _intact(self) -> list[StoredTensor]:
        return list(filter(self.draft.is_intact, self.draft.tensors.values()))

    @cached_property
    def scans(self) -> dict[str, "Scan"]:
        """What each intact tensor's values hold, by stored name."""
        from eagle3_spec.io.scan import scan_tensors  # numpy is slow to import

        if self.draft.weights is None or self.draft.other_model_kind:
            raise self.draft.blocked()
        return scan_tensors(self.draft.source, self._intact, self.options.progress)

    def weights_of_kind(self, *kinds: Kind) -> list[StoredTensor]:
        """The float and packed tensors that the draft computes with, if they are intact and have the right shape."""
        layout = self.draft.layout
        names = (name for name, row in layout.table.items() if row.used and row.kind in kinds and layout.fits(name))
        return [layout.tensors[name] for name in names if layout.tensors[name].name in self.scans]

    @cached_property
    def samples(self) -> dict[str, "Sample"]:
        """Statistics of each matrix and norm that is not FP8 and has no NaN or infinity, by stored name."""
        from eagle3_spec.io.samples import sample_of  # numpy is slow to import

        tensors = filter(self._has_values, self.weights_of_kind("matrix", "norm"))
        return {item.name: sample_of(self.draft.source, item) for item in tensors}

    def _has_values(self, tensor: StoredTensor) -> bool:
        parts = (part for part in (tensor, *tensor.scales) if part.dtype not in INTEGERS)
        is_finite = all(part.name in self.scans and self.scans[part.name].is_finite for part in parts)
        is_whole = bool(tensor.scales) and all(map(self.draft.is_intact, tensor.scales))
        return is_finite and (tensor.dtype in FLOATS or tensor.dtype in GGUF_SCALES or is_whole)

    def need_json_config(self) -> None:
        """Skip a rule about how SGLang, vLLM or transformers read config.json, if the draft has no such file."""
        if container := self.draft.location.config_container:
            raise Skipped("explained", f"it does not concern a {container.title}")


def until_corrected(key: str) -> Blocked:
    return Blocked(f"skipped until {key} is corrected")
