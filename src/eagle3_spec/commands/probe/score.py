"""Score a draft on one sequence."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from eagle3_spec.caching import cached_property
from eagle3_spec.commands.probe.groups import SequenceCounts, by_context
from eagle3_spec.commands.probe.settings import Settings
from eagle3_spec.commands.probe.statistics import Tally
from eagle3_spec.commands.probe.trace import Trace, rows_at_once
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.runtime.device import dtype_name
from eagle3_spec.runtime.proposer import Proposer, StepLogits

Module = TypeVar("Module", bound=nn.Module)
_MAX_NEWTON_STEPS = 6
# Newton's method stops after a relative change below this value. The remaining error is about its square.
_NEWTON_TOLERANCE = 0.05


@dataclass(frozen=True)
class Score:
    """The draft's results on one sequence. Each list has one entry for each draft step."""

    hits: list[Tally]
    """How often the draft and the target pick the same token."""
    overlaps: list[Tally]
    """The chance that a sampled draft token is accepted: Σ min(draft, target). Empty without target probabilities."""
    rounds: list[Tally]
    """If a server stopped drafting at this step, its rounds (`count`) and the tokens that they generate (`total`)."""
    counts: SequenceCounts
    """The rounds and the coverage with all draft steps, for the groups of the report."""
    greedy: Tally
    """How often the next token of the text is the target's most likely token."""
    is_logged_answer: bool

    @property
    def accept_length(self) -> Tally:
        return self.rounds[-1]


@dataclass(frozen=True)
class Scorer:
    """A loaded draft that can be scored with different settings."""

    draft: Proposer
    head: Tensor
    """The weight of lm_head, which may come from the target."""
    fixed_embeddings: Mapping[int, Tensor] = field(default_factory=dict)
    """The target's embeddings of the tokens that the draft reads even if the text does not have them."""

    @cached_property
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
            accepted.append(is_hit & trace.scored_chains(step, trace.lookahead).to(device))
            if overlap is not None:
                overlaps.append(_tally(overlap, counted))
        runs = _accepted_runs(accepted)
        is_answer = trace.scored[trace.first_row :].to(device)
        by_steps = [_server_rounds(runs, is_answer.tolist(), drafted) for drafted in range(1, steps + 1)]
        rounds = [Tally(len(generated), sum(generated.values())) for generated in by_steps]
        # At row t, the server has t + 2 tokens: the draft reads the token at position t + 1.
        contexts = by_context((trace.first_row + row + 2, Tally(1, tokens)) for row, tokens in by_steps[-1].items())
        is_covered = torch.isin(trace.tokens[trace.first_row + 1 :].to(device), self.draft_vocab)
        counts = SequenceCounts(
            trace.category, trace.first_row + 1, rounds[-1], contexts, _tally(is_covered, is_answer)
        )
        return Score(hits, overlaps, rounds, counts, _count_greedy_tokens(trace), trace.is_logged_answer)

    def fit(self, settings: Settings, trace: Trace, step: int) -> float:
        """Return the mean overlap at one draft step (the first is 1), with the draft at its best temperature.

        Return the top-1 agreement instead if the target's probabilities are not available.
        """
        counted = trace.scored_chains(step - 1).to(self.head.device)
        *_, logits_of = self._propose(settings, trace, step)
        total = 0.0
        for chains in self._chunks(len(counted)):
            if not (mask := counted[chains]).any():
                continue
            logits = logits_of(chains)[mask]
            target_rows = slice(chains.start + step - 1, chains.stop + step - 1)
            if not logits.sum(-1).isfinite().all():  # wrong settings can overflow a 16-bit dtype
                return 0.0
            if trace.probabilities is None:
                predictions = trace.predictions[target_rows].to(logits.device)[mask]
                total += float((self.draft.target_ids(logits.argmax(-1)) == predictions).sum())
            else:
                target_probabilities = trace.probabilities.read(target_rows, self.draft_vocab).to(logits)[mask]
                total += float(calibrated(logits, target_probabilities).clamp_(max=target_probabilities).sum())
        return total / max(int(counted.sum()), 1)

    def _chunks(self, chains: int) -> list[slice]:
        """Split the chains into chunks whose logits need little memory. Without any chain, there is one empty chunk."""
        size = rows_at_once(len(self.head))
        return [slice(start, min(start + size, chains)) for start in range(0, max(chains, 1), size)]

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
        if all(token in self.fixed_embeddings for token in tokens):
            return torch.stack([self.fixed_embeddings[token] for token in tokens])[None].to(self.head)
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
        for chunk in self._chunks(chains):
            logits = logits_of(chunk)
            if not logits.isfinite().all():
                dtype = dtype_name(self.head.dtype)
                raise CannotCheckError(f"The draft's logits are NaN or infinite in {dtype}. Try --dtype float32.")
            target_rows = slice(chunk.start + step, chunk.stop + step)
            hits.append(self.draft.target_ids(logits.argmax(-1)) == trace.predictions[target_rows].to(logits.device))
            if trace.probabilities is not None:
                target_probabilities = trace.probabilities.read(target_rows, self.draft_vocab).to(logits)
                overlaps.append(torch.minimum(logits.softmax(-1), target_probabilities).sum(-1))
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


def _server_rounds(runs: list[int], is_answer: list[bool], steps: int) -> dict[int, int]:
    """Return the rounds that a server would run on this sequence: for each round's row, the tokens that it generates.

    A round generates the accepted draft tokens plus one token from the target. The next round starts after those.
    """
    generated = {}
    row = 0
    while row < min(len(runs), len(is_answer) - 1):
        if is_answer[row] and is_answer[row + 1]:  # no round follows the last token of an answer
            generated[row] = 1 + min(runs[row], steps)
        row += generated.get(row, 1)
    return generated


def _count_greedy_tokens(trace: Trace) -> Tally:
    next_tokens = trace.tokens[trace.first_row + 2 :].cpu()
    return _tally(next_tokens == trace.predictions[: len(next_tokens)].cpu(), trace.scored[trace.first_row + 1 :].cpu())
