"""What a probe returns."""

from typing import Literal

from pydantic import Field

from eagle3_spec.report.base import Record, Result, Text
from eagle3_spec.version import __version__

Interval = tuple[float, float]
WORTH_HAVING = 0.02
"""A change is advised only if it raises the accept length by more than this share."""
MIN_AGREEMENT = 0.1
"""A draft whose first step agrees on fewer rows predicts almost nothing. Proposing common tokens can reach this."""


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
    step: int = Field(description="The draft step whose fit is compared.")
    gain: float = Field(description="Its fit less the config's. The fit is the overlap at the best temperature.")
    interval: Interval | None = Field(description="95%, paired sequence by sequence.")


class Diagnosis(Record):
    """The settings that fit the weights best. A present value is kept unless it fits clearly worse."""

    taps: list[int] = Field(description="The taps, in the order in which fc reads them.")
    tap_ranges: list[list[int]] = Field(
        default=[], description="For each tap, the layers that cannot be told from the best. Empty if none was tested."
    )
    rope_theta: float = Field(description="The RoPE base.")
    norm_before_residual: bool = Field(description="The flag of that name.")
    norm_output: bool = Field(description="The flag of that name.")
    own_embedding: bool | None = Field(default=None, description="The draft's own table is used, not the target's.")
    conclusive: bool = Field(description="Every rival within reach fits clearly worse.")
    doubts: list[str] = Field(description="Why it is not conclusive.")
    mends: list[Text] = Field(description="The command to run. Empty unless the gain is real and worth having.")
    accept_length: float | None = Field(description="With these settings, on the held-out sequences.")
    present_accept_length: float | None = Field(description="With the present ones, on the same sequences.")
    gain_interval: Interval | None = Field(default=None, description="95%, of the difference. Null without a change.")
    ranking: list[Comparison] = Field(description="Readings that were tried, by step and then the best first.")
    by_layer: list[dict[int, float]] = Field(description="For each tap, the fit if it alone is moved.")
    searched_sequences: int = Field(description="The sequences that the search used.")
    held_out_sequences: int = Field(description="The sequences that it did not.")


class ProbeReport(Result):
    """How often a target accepts an EAGLE-3 draft's tokens."""

    probe_version: Literal[1] = Field(default=1, description="The version of this format.")
    tool_version: str = Field(default=__version__, description="The release of eagle3-spec that wrote it.")
    source: Text = Field(description="The draft, as it was given.")
    target: Text = Field(description="The target, as it was given.")
    engine: str | None = Field(default=None, description="The engine whose reading was measured. Null: the config's.")
    ok: bool = Field(
        description="The first step agrees on at least 10% of the rows, and the accept length reaches any minimum."
    )
    min_accept_length: float | None = Field(description="That minimum.")
    device: str = Field(description="Where the draft ran.")
    dtype: str = Field(description="The type that it computed in.")
    taps: list[int] = Field(description="The taps with which it was measured.")
    sequences: int = Field(description="The sequences scored.")
    steps: list[Step] = Field(description="The first draft step, then each later one.")
    accept_length: float = Field(description="1 + accepted / rounds, as a server counts it for a greedy chain.")
    accept_length_interval: Interval | None = Field(description="95%, over sequences.")
    accept_rows: int = Field(description="The rows that a whole chain starts from.")
    rounds: int | None = Field(default=None, description="The rounds. Each starts where the last one ended.")
    accepted: int | None = Field(default=None, description="The drafted tokens that the target accepts in them.")
    coverage: float | None = Field(default=None, description="The share of the answers' tokens that can be drafted.")
    notes: list[Text] = Field(description="Limits of these inputs, engines that differ, and likely causes.")
    diagnosis: Diagnosis | None = Field(default=None, description="Null unless it was asked for.")
