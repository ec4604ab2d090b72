"""Score a draft on one sequence, and combine the scores of many sequences into means with confidence intervals."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from eagle3_spec.commands.probe.settings import Settings
from eagle3_spec.commands.probe.trace import Trace
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.report.probe import Interval
from eagle3_spec.runtime.device import dtype_name
from eagle3_spec.runtime.proposer import Proposer, StepLogits

Module = TypeVar("Module", bound=nn.Module)
_ROWS_AT_ONCE = 256
_MAX_NEWTON_STEPS = 6
# Newton's method stops after a relative change below this value. The remaining error is about its square.
_NEWTON_TOLERANCE = 0.05
# The 97.5th percentile of Student's t, by degrees of freedom. Between two entries, the larger t is used.
_STUDENT_T = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 9: 2.262, 11: 2.201, 15: 2.131}
_STUDENT_T |= {23: 2.069, 47: 2.012}


@dataclass(frozen=True)
class Tally:
    """A sum over one sequence, and the number of values in that sum."""

    count: int
    total: float


@dataclass(frozen=True)
class Score:
    """The draft's results on one sequence. Each list has one entry for each draft step."""

    hits: list[Tally]
    """How often the draft and the target pick the same token."""
    overlaps: list[Tally]
    """The chance that a sampled draft token is accepted: Σ min(draft, target). Empty without target probabilities."""
    rounds: list[Tally]
    """If a server stopped drafting at this step, its rounds (`count`) and the tokens that they generate (`total`)."""
    covered: Tally
    """How many of the answer's tokens are in the draft's vocabulary."""
    greedy: Tally
    """How often the next token of the text is the target's most likely token."""

    @property
    def accept_length(self) -> Tally:
        return self.rounds[-1]


@dataclass(frozen=True)
class Scorer:
    """A loaded draft that can be scored with different settings."""

    draft: Proposer
    head: Tensor
    """The weight of lm_head, which may come from the target."""

    @property
    def draft_vocab(self) -> Tensor:
        """The target's ids of the tokens in the draft's vocabulary."""
        return self.draft.target_ids(torch.arange(len(self.head), device=self.head.device))

    def score(self, settings: Settings, trace: Trace, steps: int) -> Score:
        device = self.head.device
        hits = []
        accepted = []
        overlaps = []
        for step, logits_of in enumerate(self._propose(settings, trace, steps)):
            counted = trace.scored_chains(step).to(device)
            is_hit, overlap = self._compare_with_target(logits_of, len(counted), trace, step)
            hits.append(_tally(is_hit, counted))
            accepted.append(is_hit & counted)
            if overlap is not None:
                overlaps.append(_tally(overlap, counted))
        runs = _accepted_runs(accepted)
        is_answer = trace.scored[trace.first_row :].to(device)
        rounds = [_count_rounds(runs, is_answer.tolist(), drafted) for drafted in range(1, steps + 1)]
        is_covered = torch.isin(trace.tokens[trace.first_row + 1 :].to(device), self.draft_vocab)
        return Score(hits, overlaps, rounds, _tally(is_covered, is_answer), _count_greedy_tokens(trace))

    def fit(self, settings: Settings, trace: Trace, step: int) -> float:
        """Return the mean overlap at one draft step (the first is 1), with the draft at its best temperature.

        Return the top-1 agreement instead if the target's probabilities are not available.
        """
        chains = trace.scored_chains(step - 1).to(self.head.device).nonzero()[:, 0]
        *_, logits_of = self._propose(settings, trace, step)
        if not len(chains):
            return 0.0
        total = 0.0
        for chunk in torch.split(chains, _ROWS_AT_ONCE):
            logits = logits_of(chunk)
            target_rows = (chunk + step - 1).to(trace.predictions.device)
            if not logits.sum(-1).isfinite().all():  # wrong settings can overflow a 16-bit dtype
                return 0.0
            if trace.probabilities is None:
                predictions = trace.predictions[target_rows].to(logits.device)
                total += float((self.draft.target_ids(logits.argmax(-1)) == predictions).sum())
            else:
                target_probabilities = trace.probabilities.index_select(0, target_rows).to(logits)
                total += float(calibrated(logits, target_probabilities).clamp_(max=target_probabilities).sum())
        return total / len(chains)

    def _propose(self, settings: Settings, trace: Trace, steps: int) -> Iterator[StepLogits]:
        embed = partial(self._embed, settings, trace)
        states = trace.states_at(settings.taps)[None, :-1].to(self.head)
        draft = self._with_settings(settings)
        return draft.propose_from_every_row(embed, trace.tokens.tolist(), states, self.head, steps, trace.first_row)

    def _with_settings(self, settings: Settings) -> Proposer:
        """Return a copy of the draft that has these settings and shares the weights."""
        draft = copy.copy(self.draft)
        spec = draft.spec
        draft.spec = replace(spec, rope=replace(spec.rope, theta=settings.rope_theta), **settings.flags)
        if settings.removed_part:
            layers = (_with_child(layer, settings.removed_part, _Zeros(spec.hidden_size)) for layer in draft.layers)
            return _with_child(draft, "layers", nn.ModuleList(layers))
        return draft

    def _embed(self, settings: Settings, trace: Trace, tokens: list[int]) -> Tensor:
        """Return the tokens' embeddings. Of the target's table, only the rows for the trace's tokens are available."""
        if self.draft.embed_tokens is not None and settings.own_embedding:
            return self.draft.embed_tokens.weight[tokens][None]
        if trace.embeds is None:
            raise CannotCheckError("The draft uses the target's embedding table. Pass a --target that has its weights.")
        positions = {token: position for position, token in enumerate(trace.tokens.tolist())}
        return trace.embeds[[positions[token] for token in tokens]][None].to(self.head)

    def _compare_with_target(
        self, logits_of: StepLogits, chains: int, trace: Trace, step: int
    ) -> tuple[Tensor, Tensor | None]:
        """Return for each chain whether the draft picks the target's token at this step, and the overlap."""
        hits = []
        overlaps = []
        for start in range(0, max(chains, 1), _ROWS_AT_ONCE):  # without any chain, one empty chunk is compared
            stop = min(start + _ROWS_AT_ONCE, chains)
            logits = logits_of(slice(start, stop))
            if not logits.isfinite().all():
                dtype = dtype_name(self.head.dtype)
                raise CannotCheckError(f"The draft's logits are NaN or infinite in {dtype}. Try --dtype float32.")
            target_rows = slice(start + step, stop + step)
            hits.append(self.draft.target_ids(logits.argmax(-1)) == trace.predictions[target_rows].to(logits.device))
            if trace.probabilities is not None:
                overlaps.append(torch.minimum(logits.softmax(-1), trace.probabilities[target_rows].to(logits)).sum(-1))
        return torch.cat(hits), torch.cat(overlaps) if overlaps else None


class _Zeros(nn.Module):
    """A replacement for a layer's attention or MLP that adds nothing to the residual stream."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size

    def forward(self, inputs: Tensor, *_: object) -> Tensor:
        return inputs.new_zeros(*inputs.shape[:-1], self.hidden_size)


def _with_child(module: Module, name: str, child: nn.Module) -> Module:
    """Return a copy of the module that shares its weights, with one child replaced."""
    changed = copy.copy(module)
    changed._modules = module._modules | {name: child}
    return changed


def calibrated(logits: Tensor, target_probabilities: Tensor) -> Tensor:
    """Return the draft's probabilities at the temperature that minimises the cross-entropy with the target.

    All rows share one temperature, which Newton's method finds. Without this calibration, the overlap would favour
    settings that only make the draft more confident, and the KL divergence those that make it less confident.
    """
    row_weights = target_probabilities.sum(-1)
    # At the best temperature, the expected logit under the draft's probabilities equals that under the target's.
    goal = float(target_probabilities.flatten() @ logits.flatten())
    scale = 1.0  # the inverse of the temperature
    scaled = torch.empty_like(logits)  # this buffer is reused, because the search calls this function very often
    for _ in range(_MAX_NEWTON_STEPS):
        terms = torch.mul(logits, scale, out=scaled).softmax(-1).mul_(logits)
        mean = terms.sum(-1)
        curvature = float(row_weights @ (terms.mul_(logits).sum(-1) - mean.square()))
        change = (goal - float(row_weights @ mean)) / max(curvature, 1e-9)
        scale = min(max(scale + change, scale / 2), scale * 2)
        if abs(change) < _NEWTON_TOLERANCE * scale:
            break
    return torch.mul(logits, scale, out=scaled).softmax(-1)


def _tally(values: Tensor, mask: Tensor) -> Tally:
    return Tally(int(mask.sum()), float(values[mask].sum()))


def _accepted_runs(accepted_by_step: list[Tensor]) -> list[int]:
    """Return for each chain the number of correct draft tokens before the first wrong token."""
    accepted = nn.utils.rnn.pad_sequence([step.int() for step in accepted_by_step], batch_first=True)
    return accepted.cumprod(0).sum(0).tolist()


def _count_rounds(runs: list[int], is_answer: list[bool], steps: int) -> Tally:
    """Count the rounds that a server would run on this sequence, and the tokens that they generate.

    A round generates the accepted draft tokens plus one token from the target. The next round starts after those.
    """
    rounds = generated = row = 0
    while row < min(len(runs), len(is_answer) - 1):
        advance = 1
        if is_answer[row] and is_answer[row + 1]:  # no round follows the last token of an answer
            advance += min(runs[row], steps)
            rounds += 1
            generated += advance
        row += advance
    return Tally(rounds, generated)


def _count_greedy_tokens(trace: Trace) -> Tally:
    next_tokens = trace.tokens[trace.first_row + 2 :].cpu()
    return _tally(next_tokens == trace.predictions[: len(next_tokens)].cpu(), trace.scored[trace.first_row + 1 :].cpu())


@dataclass(frozen=True)
class Estimate:
    """A mean over `count` values."""

    mean: float
    margin: float | None
    """Half the width of the 95% confidence interval. None if there are fewer than two sequences."""
    count: int

    def interval(self, lowest: float = -math.inf, highest: float = math.inf) -> Interval | None:
        if self.margin is None:
            return None
        return max(self.mean - self.margin, lowest), min(self.mean + self.margin, highest)


def pooled_mean(tallies: Sequence[Tally]) -> Estimate:
    """Return the mean over the values of all sequences.

    The values within a sequence are correlated, so the interval treats each sequence as one sample. It uses the
    standard error of a ratio of sums.
    """
    used = [tally for tally in tallies if tally.count]
    count = sum(tally.count for tally in used)
    mean = sum(tally.total for tally in used) / max(count, 1)
    degrees_of_freedom = len(used) - 1
    if degrees_of_freedom < 1:
        return Estimate(mean, None, count)
    squares = sum((tally.total - mean * tally.count) ** 2 for tally in used)
    standard_error = math.sqrt(squares * len(used) / degrees_of_freedom) / count
    t = _STUDENT_T[max(degrees for degrees in _STUDENT_T if degrees <= degrees_of_freedom)]
    return Estimate(mean, standard_error * t, count)


def paired_mean(differences: Iterable[float]) -> Estimate:
    """Return the mean of one difference per sequence. Pairing removes the noise from easy and hard sequences."""
    return pooled_mean([Tally(1, difference) for difference in differences])


def pooled_gain(new: Sequence[Tally], old: Sequence[Tally]) -> Estimate:
    """Return the difference between two pooled means over the same sequences. The counts may differ."""
    new_mean = pooled_mean(new)
    old_mean = pooled_mean(old)

    def influence(tally: Tally, estimate: Estimate) -> float:
        """Return how far one sequence moves the pooled mean. These sum to 0, so they affect only the margin."""
        return (tally.total - estimate.mean * tally.count) / max(estimate.count, 1)

    influences = (influence(a, new_mean) - influence(b, old_mean) for a, b in zip(new, old, strict=True))
    return paired_mean(new_mean.mean - old_mean.mean + len(new) * value for value in influences)
