"""The report that `probe` returns."""

from typing import Literal

from pydantic import Field

from eagle3_spec.report.base import Record, Result, Text
from eagle3_spec.version import __version__

Interval = tuple[float, float]
MIN_GAIN = 0.02
"""The probe recommends a change only if the accept length rises by more than this fraction."""
MIN_AGREEMENT = 0.1
"""Below this top-1 agreement at step 1, a draft predicts almost nothing. Guessing common tokens can score as much."""
REPORTED_FLAGS = ("norm_before_residual", "norm_output")
"""The config flags that have a field of the same name in `Diagnosis`."""
COMMAND_INTRO = "To write a corrected copy, run:"
"""In a note, the rest of the text after these words is a `fix` command."""


class Step(Record):
    """The results for one draft step. Each step gets the sequence's real tokens as its input.

    For a server, a step counts only in the rounds in which all earlier steps were accepted.
    """

    rows: int = Field(description="The number of tokens that were scored at this step.")
    top1: float = Field(description="Top-1 agreement: the fraction of rows where draft and target pick the same token.")
    top1_interval: Interval | None = Field(
        description="The 95% confidence interval of top1. Null if there is only one sequence."
    )
    overlap: float | None = Field(
        description="The chance of acceptance when sampling at temperature 1: the mean sum of min(p, q) over the "
        "target's and the draft's probabilities. Null if the target's probabilities are not available."
    )
    overlap_interval: Interval | None = Field(description="The 95% confidence interval of overlap.")
    accept_length: float | None = Field(default=None, description="The accept length if drafting stops at this step.")


def first_step_agreement(steps: list[Step], accept_length: float) -> float:
    """Return the first step's top-1 agreement. Without counts by step, assume that it has all the accepted tokens."""
    return steps[0].top1 if steps else accept_length - 1


class Comparison(Record):
    """How well other settings fit the same weights, measured on the held-out sequences."""

    reading: str = Field(description="How this alternative differs from the current settings.")
    step: int = Field(description="The draft step at which the fit is compared.")
    gain: float = Field(
        description="The change in fit from the current settings. The fit is the overlap after the draft's logits are "
        "scaled by the one temperature that best matches the target, which stays at temperature 1."
    )
    interval: Interval | None = Field(description="The 95% confidence interval of gain, paired by sequence.")


class Diagnosis(Record):
    """The settings that fit the weights best. A current value is kept unless it fits clearly worse."""

    taps: list[int] = Field(description="The taps, in the order in which fc reads them.")
    tap_ranges: list[list[int]] = Field(
        default=[],
        description="For each tap, the layers that fit about as well as the best layer. Empty if the taps were not "
        "tested.",
    )
    rope_theta: float = Field(description="The RoPE base.")
    norm_before_residual: bool = Field(description="The value for the config key norm_before_residual.")
    norm_output: bool = Field(description="The value for the config key norm_output.")
    own_embedding: bool | None = Field(
        default=None, description="True if the draft uses its own embedding table, and false if it uses the target's."
    )
    conclusive: bool = Field(description="True if every alternative that was tried fits clearly worse.")
    doubts: list[str] = Field(description="The reasons why the diagnosis is not conclusive.")
    mends: list[Text] = Field(
        description="The `fix` command that applies these settings. Empty unless the accept length rises by more than "
        "2% and the rise is statistically significant."
    )
    accept_length: float | None = Field(description="The accept length with these settings, on the held-out sequences.")
    present_accept_length: float | None = Field(
        description="The accept length with the current settings, on the same sequences."
    )
    gain_interval: Interval | None = Field(
        default=None,
        description="The 95% confidence interval of the difference between the two accept lengths. Null if no setting "
        "changes.",
    )
    ranking: list[Comparison] = Field(description="The alternatives that were tried, sorted by step, best fit first.")
    by_layer: list[dict[int, float]] = Field(
        description="For each tap, the fit at each layer when only that tap is moved."
    )
    searched_sequences: int = Field(description="The number of sequences that were used to search for the settings.")
    held_out_sequences: int = Field(description="The number of sequences that were held out to confirm the result.")


class Group(Record):
    """The results for the prompts of one category."""

    sequences: int = Field(description="The number of sequences in the category.")
    rounds: int = Field(description="The number of draft-and-verify rounds.")
    accept_length: float | None = Field(description="The accept length. Null if no answer needed a round.")
    accept_length_interval: Interval | None = Field(description="The 95% confidence interval of accept_length.")
    coverage: float | None = Field(
        description="The fraction of the answer tokens that are in the draft's vocabulary. Null for a server."
    )


class ContextRange(Record):
    """The results for the rounds whose context length (the prompt and the answer so far) is in one range.

    A server reports only whole requests, so each request counts at the context length in the middle of its answer.
    """

    min_tokens: int = Field(description="The shortest context length in the range.")
    max_tokens: int = Field(description="The longest context length in the range.")
    sequences: int = Field(description="The number of sequences that have rounds in the range.")
    rounds: int = Field(description="The number of draft-and-verify rounds.")
    accept_length: float = Field(description="The accept length.")
    accept_length_interval: Interval | None = Field(description="The 95% confidence interval of accept_length.")


class Standing(Record):
    """A draft's place among several drafts that were measured on the same sequences."""

    rank: int = Field(description="1 for the draft with the highest accept length.")
    difference: float = Field(description="This draft's accept length minus that of the best draft.")
    difference_interval: Interval | None = Field(
        description="The 95% confidence interval of difference, paired by sequence. Null for the best draft."
    )


class Server(Record):
    """The running server that was measured."""

    counted_from: Literal["replies", "metrics"] = Field(
        description="`replies` if the server reported the counts of each request. `metrics` if they are the changes in "
        "its Prometheus counters."
    )
    temperature: float = Field(description="The sampling temperature of the requests.")
    draft_steps: int | None = Field(description="The number of draft steps in each round, if the server reports it.")
    topk: int = Field(description="The number of branches at each draft step. 1 means a chain.")
    tree_tokens: int | None = Field(description="For a tree, the number of tokens that the target verifies in a round.")


class ProbeReport(Result):
    """How often a target accepts a draft's tokens."""

    probe_version: Literal[1] = Field(default=1, description="The version of this format.")
    tool_version: str = Field(default=__version__, description="The release of eagle3-spec that wrote the report.")
    source: Text = Field(description="The path or Hub repository of the draft, or the URL of the server.")
    target: Text = Field(description="The path or Hub repository of the target, or the server's name for it.")
    algorithm: str | None = Field(
        default=None,
        description="The drafting algorithm: eagle3, dflash or dspark. Null in older reports, and if a server does "
        "not report it.",
    )
    weights_id: str | None = Field(
        default=None,
        description="A hash of a part of the draft's weights, by which a model card recognises the draft's report. "
        "Null for a server.",
    )
    engine: str | None = Field(
        default=None,
        description="The engine whose way of loading the draft was measured. Null if the draft was measured with the "
        "settings in config.json.",
    )
    ok: bool = Field(
        description="True if the top-1 agreement at step 1 is at least 10%, and the accept length reaches "
        "min_accept_length if that is set."
    )
    min_accept_length: float | None = Field(description="The accept length that was required, or null.")
    device: str = Field(description="The device on which the draft ran. Empty for a server.")
    dtype: str = Field(description="The dtype in which the draft ran. Empty for a server.")
    taps: list[int] = Field(
        description="The taps that were used. Tap t is the target's hidden state after t layers. Empty for a server."
    )
    settings: dict[Text, bool | float] = Field(
        default={}, description="The RoPE base and the config flags that were used. Empty for a server."
    )
    sequences: int = Field(description="The number of sequences that were scored.")
    steps: list[Step] = Field(description="The results for each draft step, in order.")
    accept_length: float = Field(
        description="The mean number of tokens generated per round with greedy decoding: 1 + accepted / rounds, as a "
        "server counts it."
    )
    accept_length_interval: Interval | None = Field(description="The 95% confidence interval of accept_length.")
    accept_rows: int = Field(description="The number of positions that are followed by enough text to score all steps.")
    rounds: int | None = Field(
        default=None, description="The number of draft-and-verify rounds. Each round starts where the last one ended."
    )
    accepted: int | None = Field(default=None, description="The number of draft tokens accepted in those rounds.")
    coverage: float | None = Field(
        default=None, description="The fraction of the answer tokens that are in the draft's vocabulary."
    )
    mean_prompt_tokens: int | None = Field(default=None, description="The mean length of the prompts, in tokens.")
    groups: dict[Text, Group] = Field(
        default={}, description="The results for each category. Empty if no prompt has a category."
    )
    contexts: list[ContextRange] = Field(default=[], description="The results by context length, shortest first.")
    standing: Standing | None = Field(default=None, description="The draft's rank. Null if it was measured alone.")
    server: Server | None = Field(default=None, description="The server. Null unless --server was given.")
    notes: list[Text] = Field(
        description="In order: the limits of the measurement, engines that load the draft differently, and "
        "likely causes of a low accept length."
    )
    diagnosis: Diagnosis | None = Field(default=None, description="The result of --diagnose. Null without that flag.")


class Unmeasured(Record):
    """A draft that could not be measured."""

    source: Text = Field(description="The path or Hub repository of the draft.")
    broken: bool = Field(description="True if the draft has an error. False if something else prevented the probe.")
    reason: Text = Field(description="The error message.")


class Ranking(Result):
    """Several drafts, measured on the same sequences. The command's JSON output has one line for each of `reports`."""

    ranking_version: Literal[1] = Field(default=1, description="The version of this format.")
    ok: bool = Field(description="True if every draft was measured, and every report is ok.")
    reports: list[ProbeReport] = Field(description="The report of each draft, starting with the best.")
    unmeasured: list[Unmeasured] = Field(description="The drafts that could not be measured.")
