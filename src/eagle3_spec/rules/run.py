"""What the rules can ask for. An input that is not there turns the asking rule into a recorded skip."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from eagle3_spec.checkpoint import Checkpoint
from eagle3_spec.engines import ALWAYS_SHOWN, ENGINES
from eagle3_spec.engines.case import Case
from eagle3_spec.engines.judge import Judgement, judge, refusal
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.maps import read_maps
from eagle3_spec.io.source import Progress, Source, no_progress
from eagle3_spec.profiles import Profile
from eagle3_spec.report import Contract, Depth, Finding, Forward
from eagle3_spec.rules.registry import RULES, Blocked, Skipped
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.keys import near_misses
from eagle3_spec.spec.layout import Layout
from eagle3_spec.spec.maps import VocabMaps
from eagle3_spec.spec.parse import ParsedConfig
from eagle3_spec.spec.pointers import Place
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.spec.tensors import StoredTensor
from eagle3_spec.target import Target

if TYPE_CHECKING:
    from eagle3_spec.io.scan import Scan


@dataclass(frozen=True)
class StepResult:
    finite: bool
    flat: bool
    """Every token got the same logit."""
    deaf: bool
    """Every row got the same logits."""


@dataclass(frozen=True)
class ForwardResult:
    summary: Forward
    steps: list[StepResult]
    """The prefill first."""


@dataclass(frozen=True)
class Options:
    depth: Depth
    contract: Contract | None = None
    profile: Profile | None = None
    expect_parameters: int | None = None
    run_forward: Callable[[Source, Layout], ForwardResult] | None = None
    """Handed in from above, since the rules do not import torch."""
    progress: Progress = no_progress
    target: Target | None = None
    engines: tuple[str, ...] = ()
    """The keys of the engines whose verdicts gate the run."""
    tp: int | None = None


@dataclass
class Run:
    checkpoint: Checkpoint
    options: Options
    findings: list[Finding] = field(default_factory=list)
    """Everything found so far, whether or not the caller selected it."""
    forward: Forward | None = None

    def _lacking(self, what: str) -> Blocked:
        if self.checkpoint.look_alike:
            return Blocked("this is not an EAGLE-3 draft")
        if self.checkpoint.document is None:
            return Blocked("the config could not be read")
        if self.checkpoint.location.lone_config and not self.checkpoint.uncovered:
            return Blocked("a lone config has no weights")
        return Blocked("this variant is not covered" if self.checkpoint.uncovered else f"{what} could not be read")

    @property
    def parsed(self) -> ParsedConfig:
        if self.checkpoint.parsed is None:
            raise self._lacking("the config")
        return self.checkpoint.parsed

    @property
    def declared(self) -> DraftSpec:
        if self.checkpoint.declared is None:
            raise self._lacking("the config")
        return self.checkpoint.declared

    def trusted(self, *fields: str) -> DraftSpec:
        """The config's own spec, provided that no other rule has found fault with these fields."""
        layout = self.checkpoint.layout
        items = [*layout.implied, *layout.readings] if layout else []
        implied = {rival.field for item in items for rival in (item, *item.rivals)}
        if doubted := [name for name in fields if name in self.parsed.unreadable or name in implied]:
            raise Blocked(f"{doubted[0]} is in doubt")
        return self.declared

    def best_spec(self, *fields: str) -> DraftSpec:
        """The spec with what the weights imply put right, provided that these fields are then certain."""
        layout = self.checkpoint.layout
        settled = {item.field for item in layout.implied if not item.rivals} if layout else set()
        declared = self.trusted(*(name for name in fields if name not in settled))
        return layout.spec if layout else declared

    @property
    def target(self) -> TargetSpec:
        if self.options.target is None:
            raise Skipped("no target was given")
        return self.options.target.spec

    @cached_property
    def case(self) -> Case:
        maps = None
        with suppress(Blocked, CannotCheckError):  # the map rules say why
            maps = self.maps
        return Case(self.checkpoint, self.parsed, self.declared, self.options.target, self.findings, maps)

    @cached_property
    def judgements(self) -> dict[str, Judgement]:
        """To be asked for after the other rules, whose findings the engines' readers use."""
        checkpoint, engines = self.checkpoint, {key: ENGINES[key] for key in (*ALWAYS_SHOWN, *self.options.engines)}
        if checkpoint.parsed is None or checkpoint.uncovered or (checkpoint.weights and not checkpoint.layout):
            errors = [finding.rule for finding in self.findings if finding.severity == "error"]
            return {key: refusal(engine, errors, "this variant is not covered") for key, engine in engines.items()}
        return {key: judge(engine, self.case) for key, engine in engines.items()}

    def misspelling(self, place: Place) -> Place | None:
        """The unknown key that was probably meant to stand at this place."""
        misses = near_misses(self.parsed.model, self.parsed.data)
        return next((miss.place for miss in misses if (*miss.place[:-1], miss.meant) == place), None)

    @property
    def layout(self) -> Layout:
        if self.checkpoint.layout is None:
            raise self._lacking("the weights")
        return self.checkpoint.layout

    @property
    def whole_layout(self) -> Layout:
        """For rules that conclude something from a tensor's absence."""
        layout = self.layout
        self.need_every_file()
        return layout

    def need_every_file(self) -> None:
        weights = self.checkpoint.weights
        if weights is None or not weights.complete or self.checkpoint.look_alike:
            raise self._lacking("the weights")

    def need_every_byte(self, tensors: list[StoredTensor]) -> None:
        if not all(map(self.checkpoint.is_whole, tensors)):
            raise Blocked("a file is damaged")

    @cached_property
    def maps(self) -> VocabMaps:
        self.need_every_byte([self.layout.tensors[name] for name in ("d2t", "t2d") if name in self.layout.tensors])
        return read_maps(self.checkpoint.source, self.layout)

    @property
    def stored(self) -> list[StoredTensor]:
        if self.checkpoint.weights is None or self.checkpoint.look_alike:
            raise self._lacking("the weights")
        return list(self.checkpoint.weights.tensors.values())

    @cached_property
    def scans(self) -> dict[str, "Scan"]:
        from eagle3_spec.io.scan import scan_tensors  # numpy is slow to import

        whole = [tensor for tensor in self.stored if self.checkpoint.is_whole(tensor)]
        return scan_tensors(self.checkpoint.source, whole, self.options.progress)

    def errors_from(self, names: tuple[str, ...]) -> list[str]:
        """The rules among these slugs and families that have found an error."""
        slugs = dict.fromkeys(finding.rule for finding in self.findings if finding.severity == "error")
        return [slug for slug in slugs if slug in names or RULES[slug].family in names]
