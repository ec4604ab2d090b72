"""What a validation returns."""

from typing import Literal, get_args

from pydantic import Field

from eagle3_spec.errors import CannotCheckError, InvalidCheckpointError
from eagle3_spec.report.base import Record, Result, Text
from eagle3_spec.version import __version__
from eagle3_spec.wording import printable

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
    return DEPTHS.index(depth) >= DEPTHS.index(needed)


class Finding(Record):
    """One cause, with its place and its mend."""

    rule: str = Field(description="The slug of the rule that found it.")
    severity: Severity = Field(description="error: broken. warning: may well go wrong. note: worth knowing.")
    message: Text = Field(description="What is wrong.")
    hint: Text = Field(description="How to mend it.")
    file: Text | None = Field(default=None, description="The file, relative to the checkpoint's folder.")
    line: int | None = Field(default=None, description="The line in that file, from 1.")
    pointer: Text | None = Field(default=None, description="The JSON Pointer of the config field.")
    tensors: list[Text] = Field(default=[], description="The tensors concerned, by their stored names.")
    engine: str | None = Field(default=None, description="The engine, where only one is affected.")
    expected: Text | None = Field(default=None, description="The value that was expected, as text.")
    actual: Text | None = Field(default=None, description="The value that was found, as text.")

    def fails(self, fail_on: FailOn) -> bool:
        """Whether this finding is at or above the given severity."""
        return SEVERITIES.index(self.severity) <= SEVERITIES.index(fail_on)


class Skip(Record):
    """A rule that gave no result."""

    rule: str = Field(description="The rule's slug.")
    reason: Text = Field(description="Why it was not checked.")
    kind: SkipKind | None = Field(
        default=None,
        description="depth, target, option: it needs one that was not given. unavailable: the target lacks what it "
        "needs. blocked: a fault keeps it from running. explained: other findings give the cause. cut-short: it found "
        "too much to list. failed: it could not be carried out. ignored, unselected: it does not count. Null in a "
        "report that was stored without this key.",
    )


class Parameters(Record):
    """Element counts, derived from the config. Optional tensors count when they are stored."""

    total: int = Field(description="Weights and vocabulary maps together.")
    weights: int = Field(description="Elements of the floating-point tensors, without quantisation scales.")
    vocab_maps: int = Field(description="Elements of d2t and t2d.")
    stored: int | None = Field(default=None, description="Elements in the files, where they were read.")
    assumed: str | None = Field(default=None, description="What was assumed for want of the files.")


class Forward(Record):
    """A forward pass that ran to its end."""

    device: str = Field(description="The device that it ran on.")
    dtype: str = Field(description="The type that it computed in.")
    steps: int = Field(description="Chained draft steps after the prefill.")
    weights: int = Field(description="The torch module's own count of its parameters.")
    stand_ins: list[str] = Field(default=[], description="The target's tensors that seeded rows replaced.")


class Verdict(Record):
    """What one engine version does with the draft, under its default flags or those of the command that was given."""

    version: str = Field(description="The engine's release, or the commit that was read.")
    evidence: Evidence = Field(description="run: checked against the engine's own loader. source: only read.")
    verdict: VerdictName = Field(description="fails: it raises. degrades: it runs, silently not as intended.")
    taps: list[int] | None = Field(default=None, description="The taps that it captures, where that is known.")
    reasons: list[Text] = Field(default=[], description="Why it fails or degrades.")
    undecided: list[Text] = Field(default=[], description="What the files given do not decide.")
    flags_mend: bool = Field(default=False, description="The flags that launch prints mend every reason.")
    caveats: list[Text] = Field(default=[], description="Where it does not hold, such as on some GPUs.")
    works_from: str | None = Field(
        default=None, description="The first later release that serves it, if this one cannot."
    )
    unchecked_flags: list[Text] = Field(
        default=[], description="The valid flags in the given command whose effect was not checked, without values."
    )


class Report(Result):
    """The result of validating one EAGLE-3 draft checkpoint."""

    report_version: Literal[1] = Field(default=1, description="The version of this format.")
    tool_version: str = Field(default=__version__, description="The release of eagle3-spec that wrote it.")
    source: Text = Field(description="The checkpoint, as it was given.")
    folder: Text | None = Field(default=None, description="The folder of the findings' files. Null for the Hub.")
    revision: str | None = Field(default=None, description="The commit that was read, for a Hub source.")
    ok: bool = Field(description="The depth was reached, with no finding at or above fail_on.")
    passed_for: list[str] | None = Field(
        default=None,
        description="The keys in `engines` for which the draft passed, if need be with the flags that launch prints. "
        "Empty without a target, and if it did not pass. Null in a report that was stored without this key.",
    )
    depth: Depth = Field(description="The depth that was asked for, or the source's default.")
    fail_on: FailOn = Field(default="error", description="The lowest severity that fails the run.")
    incomplete: Text | None = Field(default=None, description="Why a check could not be carried out.")
    contract: Contract | None = Field(default=None, description="The lowest contract that the config meets.")
    dialect: str | None = Field(default=None, description="The producer whose conventions the files show.")
    parameters: Parameters | None = Field(default=None, description="Null where the config gives no count.")
    findings: list[Finding] = Field(default=[], description="Errors first, then warnings, then notes.")
    passed: list[str] = Field(default=[], description="The rules that ran and found nothing.")
    skipped: list[Skip] = Field(default=[], description="What was not checked, and why.")
    forward: Forward | None = Field(default=None, description="Null unless a forward pass ran.")
    head_evidence: float | None = Field(
        default=None, description="By how many standard errors the head fits its map better than a shifted one."
    )
    target: Text | None = Field(default=None, description="The target, as it was given.")
    engines: dict[str, Verdict] = Field(default={}, description="sglang, vllm, and any other that was named.")

    @property
    def failures(self) -> list[Finding]:
        """The findings at or above `fail_on`."""
        return [finding for finding in self.findings if finding.fails(self.fail_on)]

    def raise_for_errors(self) -> None:
        """Raise `InvalidCheckpointError` if the draft failed, or `CannotCheckError` if it is undecided."""
        if self.failures:
            lines = [f"{self.source} failed validation:"]
            lines += [f"  {item.rule}: {item.message} {item.hint}" for item in self.failures]
            raise InvalidCheckpointError("\n".join(map(printable, lines)), self)
        if self.incomplete:
            raise CannotCheckError(printable(self.incomplete), self)
