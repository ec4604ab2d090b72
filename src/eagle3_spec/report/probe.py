"""What a probe returns."""

from typing import Literal

from pydantic import Field

from eagle3_spec.report.base import Record, Result, Text
from eagle3_spec.version import __version__

Interval = tuple[float, float]


class Step(Record):
    """One draft step, fed with the sequence's own tokens."""

    rows: int = Field(description="The rows scored.")
    top1: float = Field(description="The share of rows where the draft's first choice is the target's.")
    top1_interval: Interval | None = Field(description="95%, over sequences. Null for one sequence.")
    overlap: float | None = Field(description="The mean sum of min(p, q). Null without the target's distribution.")
    overlap_interval: Interval | None = Field(description="95%, over sequences.")
    accept_length: float | None = Field(default=None, description="The accept length of a chain that ends here.")


class Comparison(Record):
    """Another reading of the same weights against the config's, on the sequences that the search did not use."""

    reading: str = Field(description="What differs from the config.")
    step: int = Field(description="The draft step whose overlap is compared.")
    gain: float = Field(description="Its overlap less the config's, averaged over sequences.")
    interval: Interval | None = Field(description="95%, paired sequence by sequence.")


class Diagnosis(Record):
    """The settings that fit the weights best. A change that the held-out sequences do not bear out is not made."""

    taps: list[int] = Field(description="The taps.")
    rope_theta: float = Field(description="The RoPE base.")
    norm_before_residual: bool = Field(description="The flag of that name.")
    norm_output: bool = Field(description="The flag of that name.")
    conclusive: bool = Field(description="All of this holds on sequences that the search did not use.")
    doubts: list[str] = Field(description="Why it is not conclusive.")
    mends: list[Text] = Field(description="The command or config changes to make. Empty if the config is right.")
    accept_length: float | None = Field(description="With those mends, on the held-out sequences.")
    present_accept_length: float | None = Field(description="Without them, on the same sequences.")
    ranking: list[Comparison] = Field(description="Readings that were tried, by step and then the best first.")
    by_layer: list[dict[int, float]] = Field(description="For each tap, the overlap when it alone is moved to a layer.")
    searched_sequences: int = Field(description="The sequences that the search used.")
    held_out_sequences: int = Field(description="The sequences that it did not.")


class ProbeReport(Result):
    """How often a target accepts an EAGLE-3 draft's tokens."""

    probe_version: Literal[1] = Field(default=1, description="The version of this format.")
    tool_version: str = Field(default=__version__, description="The release of eagle3-spec that wrote it.")
    source: Text = Field(description="The draft, as it was given.")
    target: Text = Field(description="The target, as it was given.")
    ok: bool = Field(description="The accept length reaches the minimum, if one was given.")
    min_accept_length: float | None = Field(description="That minimum.")
    device: str = Field(description="Where the draft ran.")
    dtype: str = Field(description="The type that it computed in.")
    taps: list[int] = Field(description="The taps that the config means, with which it was measured.")
    sequences: int = Field(description="The sequences scored.")
    steps: list[Step] = Field(description="The first draft step, then each later one.")
    accept_length: float = Field(description="1 + accepted / rounds, as a server counts it for a greedy chain.")
    accept_length_interval: Interval | None = Field(description="95%, over sequences.")
    accept_rows: int = Field(description="The rows that a whole chain starts from.")
    rounds: int | None = Field(default=None, description="The rounds. Each starts where the last one ended.")
    accepted: int | None = Field(default=None, description="The drafted tokens that the target accepts in them.")
    coverage: float | None = Field(default=None, description="The share of the answers' tokens that can be drafted.")
    notes: list[Text] = Field(description="What these inputs do and do not allow.")
    diagnosis: Diagnosis | None = Field(default=None, description="Null unless it was asked for.")
