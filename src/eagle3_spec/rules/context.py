"""The inputs of a rule: the draft, the user's options, and the findings so far.

If a rule asks for an input that is not available, `Skipped` or `Blocked` is raised, and the runner records the rule as
skipped. So a rule does not have to test for missing inputs itself.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from eagle3_spec.caching import cached_property
from eagle3_spec.checkpoint.draft import Blocked, Checkpoint
from eagle3_spec.checkpoint.target import Target
from eagle3_spec.engines.commandline import Command
from eagle3_spec.engines.issues import Issue, Topic
from eagle3_spec.engines.verdicts import EngineResult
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
"""Whether `eagle3-spec fix` can fix a problem. "with --taps" means only if the user gives the trained taps."""

StepFault = Literal["not finite", "token", "input"] | None
"""What is wrong with one step's logits: they are not finite, or are the same for every token, or for every input."""
ForwardResult = tuple[Forward, list[StepFault]]


class Skipped(Exception):
    """Raised when a rule has no result. Unlike with `Blocked`, the draft can still pass.

    The reason is printed after the rule's name, as in "target-rope: no target was given".
    """

    def __init__(self, kind: SkipKind, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


def blocked_by_key(key: str) -> Blocked:
    """Return the exception for a rule that needs a config value which another rule reports as wrong."""
    return Blocked(f"{key} must be corrected first")


@dataclass(frozen=True)
class Options:
    """What the caller wants checked. Most fields are options of `eagle3-spec validate`."""

    depth: Depth
    target: Target | None = None
    engines: tuple[str, ...] = ()
    """The engines that the caller named, such as "vllm@0.11.0"."""
    tp: int | None = None
    report_verdicts: bool = True
    """Whether engine-verdict and the rules about the model card run. Only `validate` needs them."""
    draft_tokens: int | None = None
    """The number of tokens to draft in each round. None means the draft's default."""
    command: Command | None = None
    """The user's own serving command. Its engine must also be in `engines`."""
    contract: Contract | None = None
    profile: Profile | None = None
    expect_parameters: int | None = None
    select: tuple[str, ...] = ()
    """The selected rules and families. Without any, every rule counts."""
    selected_by_flags: tuple[str, ...] = ()
    """The names that other options add to `select`. For example, --target adds the family `target`."""
    ignore: Mapping[str, str] = field(default_factory=dict)
    """The ignored rules and families, each with the user's reason, which may be empty."""
    fail_on: FailOn = "error"
    run_forward: Callable[[Source, Layout], ForwardResult] | None = None
    """The function that runs the forward pass. The caller provides it, because the rules must not import torch."""
    progress: Progress = no_progress


@dataclass(frozen=True)
class RecordedFinding:
    """A finding, with the details that later rules and the commands need but the report does not show."""

    finding: Finding
    family: "Family"
    depth: Depth
    effect: Issue | None
    """The issue that this finding causes in every engine."""
    engine_topic: Topic | None
    fixable: Fixable
    unselected: bool
    """Whether --select leaves the finding out of the report."""
    ignored: bool
    hint_after_fix: str | None = None


@dataclass
class Run:
    """One check of one draft while it is in progress. Every rule receives it as its only argument."""

    draft: Checkpoint
    options: Options
    found: list[RecordedFinding] = field(default_factory=list)
    """All findings so far, including ignored and unselected ones."""
    engine_results: dict[str, EngineResult] = field(default_factory=dict)
    """The results for the default and the named engines. Only a family with `needs_verdicts` can rely on them."""
    forward: Forward | None = None
    head_evidence: float | None = None
    restated: list[Finding] = field(default_factory=list)
    """Warnings that engine-verdict has repeated in an error. The report omits them, so one cause gives one finding."""

    @property
    def errors(self) -> list[RecordedFinding]:
        """The errors that the user has not chosen to ignore."""
        return [record for record in self.found if record.finding.severity == "error" and not record.ignored]

    @property
    def rule_issues(self) -> tuple[Issue, ...]:
        """The effects of the findings so far, which apply to every engine."""
        return tuple(record.effect for record in self.found if record.effect)

    def errors_from(self, *names: str) -> list[str]:
        """Return the slugs of the rules that have found an error, among the named rules and families.

        An ignored error counts too, unless its rule is about the weights' values: such a draft can still be loaded.
        """
        errors = (record for record in self.found if record.finding.severity == "error")
        blocking = (error for error in errors if not (error.ignored and error.depth == "values"))
        slugs = (error.finding.rule for error in blocking if error.finding.rule in names or error.family.name in names)
        return list(dict.fromkeys(slugs))

    def spec_from_config(self, *fields: str) -> DraftSpec:
        """Return the draft as its config describes it.

        Block the rule if one of the given fields is invalid in the config, or if the weights imply another value.
        """
        wrong_fields = set(self.draft.parsed.invalid_keys)
        if self.draft.has_layout:
            for implied in (*self.draft.layout.implied, *self.draft.layout.weakly_implied):
                wrong_fields.update(candidate.field for candidate in (implied, *implied.alternatives))
        for name in fields:
            if name in wrong_fields:
                raise blocked_by_key(name)
        return self.draft.from_config

    def spec_from_weights(self, *fields: str) -> DraftSpec:
        """Return the draft with any wrong sizes corrected from its weights.

        Block the rule if one of the given fields is wrong, and the weights do not show the right value.
        """
        implied_values = self.draft.layout.implied if self.draft.has_layout else []
        corrected = {implied.field for implied in implied_values if not implied.alternatives}
        self.spec_from_config(*(name for name in fields if name not in corrected))  # only to block the rule
        return self.draft.from_weights

    @property
    def target(self) -> TargetSpec:
        """The target model. Using this property skips the rule if no target was given."""
        if self.draft.target is None:
            raise Skipped("target", "no target was given")
        return self.draft.target

    def misspelling(self, path: ConfigPath) -> ConfigPath | None:
        """Return the unknown config key that looks like a typo of the given key, if there is one."""
        misses = near_misses(self.draft.parsed.model, self.draft.parsed.data)
        return next((miss.path for miss in misses if (*miss.path[:-1], miss.intended) == path), None)

    @property
    def complete_layout(self) -> Layout:
        """The tensor layout, for a rule that reports missing tensors. It blocks the rule if a file was not read."""
        self.require_all_files()
        return self.draft.layout

    @property
    def _is_other_model(self) -> bool:
        return bool(self.draft.other_model_kind or self.draft.unsupported_variant)

    def require_all_files(self) -> None:
        """Block the rule unless the header of every weights file was read."""
        if self.draft.weights is None or not self.draft.weights.complete or self._is_other_model:
            raise self.draft.blocked()

    def require_intact_files(self) -> None:
        """Block the rule unless every tensor's values can be read.

        Call this at the end of a rule. The rule then reports on the readable tensors, but does not count as passed.
        """
        self.require_all_files()
        if len(self._intact_tensors) < len(self.draft.tensors):
            raise Blocked("a weights file is damaged")

    def require_json_config(self) -> None:
        """Skip a rule about how SGLang, vLLM or transformers read config.json, if the draft has no such file."""
        if container := self.draft.location.config_container:
            raise Skipped("explained", f"does not apply to a {container.title}")

    @cached_property
    def _intact_tensors(self) -> list[StoredTensor]:
        return list(filter(self.draft.is_intact, self.draft.tensors.values()))

    @cached_property
    def scans(self) -> dict[str, "Scan"]:
        """The statistics of all the values of each intact floating-point or packed tensor, by stored name."""
        from eagle3_spec.io.scan import scan_tensors  # numpy is slow to import

        if self.draft.weights is None or self._is_other_model:
            raise self.draft.blocked()
        return scan_tensors(self.draft.source, self._intact_tensors, self.options.progress)

    def weights_of_kind(self, *kinds: Kind) -> list[StoredTensor]:
        """Return the weights of these kinds that the draft uses, leaving out any that are damaged or misshapen."""
        layout = self.draft.layout
        names = (name for name, row in layout.table.items() if row.used and row.kind in kinds and layout.fits(name))
        return [layout.tensors[name] for name in names if layout.tensors[name].name in self.scans]

    @cached_property
    def samples(self) -> dict[str, "Sample"]:
        """The statistics of a sample of each matrix and norm that `_can_sample` accepts, by stored name."""
        from eagle3_spec.io.samples import sample_of  # numpy is slow to import

        tensors = filter(self._can_sample, self.weights_of_kind("matrix", "norm"))
        return {tensor.name: sample_of(self.draft.source, tensor) for tensor in tensors}

    def _can_sample(self, tensor: StoredTensor) -> bool:
        """Return whether the values are finite and can be decoded. FP8 is never decoded."""
        float_parts = (part for part in (tensor, *tensor.scales) if part.dtype not in INTEGERS)
        is_finite = all(part.name in self.scans and self.scans[part.name].is_finite for part in float_parts)
        has_intact_scales = bool(tensor.scales) and all(map(self.draft.is_intact, tensor.scales))
        return is_finite and (tensor.dtype in FLOATS or tensor.dtype in GGUF_SCALES or has_intact_scales)
