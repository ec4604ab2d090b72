"""What a validation returns."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Literal, get_args

from pydantic import Field

from eagle3_spec.errors import CannotCheckError, InvalidCheckpointError
from eagle3_spec.report.base import Record, Result, Text
from eagle3_spec.version import __version__
from eagle3_spec.wording import count, printable

Severity = Literal["error", "warning", "note"]
Depth = Literal["config", "structure", "values", "forward"]
FailOn = Literal["error", "warning"]
VerdictName = Literal["ok", "fails", "degrades", "unknown"]
Evidence = Literal["run", "source"]
Contract = Literal["v1", "v2"]
SkipKind = Literal[
    "depth", "target", "option", "unavailable", "blocked", "explained", "cut-short", "failed", "ignored", "unselected"
]

SEVERITIES: tuple[Severity, ...] = get_args(Severity)
DEPTHS: tuple[Depth, ...] = get_args(Depth)


def reaches(depth: Depth, needed: Depth) -> bool:
    """Return whether `depth` is at least as deep as `needed`."""
    return DEPTHS.index(depth) >= DEPTHS.index(needed)


class Finding(Record):
    """One problem: what is wrong, where it is, and how to fix it."""

    rule: str = Field(description="The name of the rule that found the problem.")
    severity: Severity = Field(
        description="error: the draft is broken. warning: it may well go wrong. note: for information."
    )
    message: Text = Field(description="What is wrong.")
    hint: Text = Field(description="How to fix it.")
    file: Text | None = Field(default=None, description="The file, relative to the checkpoint's folder.")
    line: int | None = Field(default=None, description="The line in that file, counted from 1.")
    pointer: Text | None = Field(default=None, description="The JSON Pointer of the config field.")
    tensors: list[Text] = Field(default=[], description="The affected tensors, by their stored names.")
    engine: str | None = Field(default=None, description="The engine, if only one is affected.")
    expected: Text | None = Field(default=None, description="The value that was expected, as text.")
    actual: Text | None = Field(default=None, description="The value that was found, as text.")

    def fails(self, fail_on: FailOn) -> bool:
        """Return whether this finding is at or above the given severity."""
        return SEVERITIES.index(self.severity) <= SEVERITIES.index(fail_on)


def severity_counts(findings: Iterable[Finding]) -> str:
    """Count the findings, as in "1 error, 2 warnings"."""
    found = Counter(finding.severity for finding in findings)
    return ", ".join(count(found[severity], severity) for severity in SEVERITIES if found[severity]) or "no findings"


class Skip(Record):
    """A rule that did not run, or did not finish."""

    rule: str = Field(description="The rule's name.")
    reason: Text = Field(description="Why the rule was skipped.")
    kind: SkipKind | None = Field(
        default=None,
        description="The kind of reason. depth, target, option: the rule needs a greater depth, a target or a flag. "
        "unavailable: the data that it needs is not available. blocked: another error prevents it. explained: other "
        "findings give the cause. cut-short: it found too much to list. failed: it could not be completed. ignored, "
        "unselected: the user excluded it. Null in an older report.",
    )

    @property
    def hides_findings(self) -> bool:
        """Whether the rule found something that the report leaves out. `reason` then ends with the count."""
        return re.search(r", with .*\d (error|warning|note)s?$", self.reason) is not None


class Parameters(Record):
    """The parameter count that the config implies. An optional tensor is counted if it is stored."""

    total: int = Field(description="Weights and vocabulary maps together.")
    weights: int = Field(description="Elements of the floating-point tensors, without quantisation scales.")
    vocab_maps: int = Field(description="Elements of d2t and t2d.")
    stored: int | None = Field(default=None, description="Elements in the weights files, if those were read.")
    assumed: str | None = Field(default=None, description="The tensors that were assumed, if no weights were read.")


class Forward(Record):
    """A completed forward pass."""

    device: str = Field(description="The device that it ran on.")
    dtype: str = Field(description="The dtype that it computed in.")
    steps: int = Field(description="The number of draft steps after the prefill. 0 for a block, which needs none.")
    weights: int = Field(description="The torch module's own count of its parameters.")
    stand_ins: list[str] = Field(default=[], description="The target's tensors that were replaced by random values.")


class Verdict(Record):
    """What one engine release does with the draft, with its default flags or with those of the user's command."""

    version: str = Field(description="The engine's release, or the commit whose source was read.")
    evidence: Evidence = Field(
        description="run: confirmed with the engine's own loader. source: based on its source code."
    )
    verdict: VerdictName = Field(
        description="fails: the engine crashes. degrades: it runs, but not as the draft was trained."
    )
    taps: list[int] | None = Field(
        default=None, description="The taps that the engine reads from the target, if known."
    )
    reasons: list[Text] = Field(default=[], description="Why the engine fails or degrades.")
    undecided: list[Text] = Field(default=[], description="What could not be determined from the given files.")
    flags_mend: bool = Field(
        default=False, description="True if the flags from `eagle3-spec launch` solve every problem in `reasons`."
    )
    caveats: list[Text] = Field(default=[], description="Limits of the verdict, such as a crash on some GPUs.")
    works_from: str | None = Field(
        default=None, description="The first later release that serves the draft, if this one does not."
    )
    unchecked_flags: list[Text] = Field(
        default=[], description="The names of the valid flags in the user's command whose effect was not checked."
    )


class Report(Result):
    """The result of validating one draft checkpoint."""

    report_version: Literal[1] = Field(default=1, description="The version of this format.")
    tool_version: str = Field(default=__version__, description="The release of eagle3-spec that wrote it.")
    source: Text = Field(description="The checkpoint, as it was given.")
    folder: Text | None = Field(default=None, description="The folder of the findings' files. Null for the Hub.")
    revision: str | None = Field(default=None, description="The commit that was read, for a Hub source.")
    ok: bool = Field(description="True if the check was completed with no finding at or above fail_on.")
    passed_for: list[str] | None = Field(
        default=None,
        description="The engines for which the draft passed, if they are started as `eagle3-spec launch` says. "
        "Empty without a target, or if the draft did not pass. Null in an older report.",
    )
    depth: Depth = Field(description="The depth that was asked for, or the source's default.")
    fail_on: FailOn = Field(default="error", description="The lowest severity that fails the run.")
    incomplete: Text | None = Field(default=None, description="Why a check could not be completed.")
    algorithm: str | None = Field(
        default=None,
        description="The drafting algorithm: eagle3, dflash or dspark. Null for other models and in older reports.",
    )
    contract: Contract | None = Field(
        default=None, description="The lowest schema version that the config meets. Null unless the draft is EAGLE-3."
    )
    dialect: str | None = Field(default=None, description="The trainer format of the config.")
    parameters: Parameters | None = Field(
        default=None, description="The parameter count. Null if the config is too broken."
    )
    findings: list[Finding] = Field(default=[], description="Errors first, then warnings, then notes.")
    passed: list[str] = Field(default=[], description="The rules that ran and found nothing.")
    skipped: list[Skip] = Field(default=[], description="What was not checked, and why.")
    forward: Forward | None = Field(default=None, description="The forward pass. Null if none ran.")
    head_evidence: float | None = Field(
        default=None,
        description="A z-score for how much more lm_head's rows resemble the target's rows for the same tokens than "
        "chance would give. Near 0 means no match, and 6 or more is a clear match. Null if it was not measured.",
    )
    training_state: bool = Field(
        default=False,
        description="True for a SpecForge training state. No engine loads it, so the verdicts apply to its export.",
    )
    target: Text | None = Field(default=None, description="The target, as it was given.")
    suggested_target: Text | None = Field(
        default=None,
        description="If no target was given, the base_model in the draft's model card. It was not fetched.",
    )
    engines: dict[str, Verdict] = Field(default={}, description="The verdicts of sglang, vllm and any named engine.")

    @property
    def failures(self) -> list[Finding]:
        """The findings at or above `fail_on`."""
        return [finding for finding in self.findings if finding.fails(self.fail_on)]

    def raise_for_errors(self) -> None:
        """Raise `InvalidCheckpointError` if the draft failed, or `CannotCheckError` if the check is incomplete."""
        if self.failures:
            lines = [f"{self.source} failed validation:"]
            lines += [f"  {item.rule}: {item.message} {item.hint}" for item in self.failures]
            raise InvalidCheckpointError("\n".join(map(printable, lines)), self)
        if self.incomplete:
            raise CannotCheckError(printable(self.incomplete), self)
