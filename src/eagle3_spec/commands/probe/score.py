"""Score a draft on one trace, with a chain from every row at once."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from eagle3_spec.algorithms.eagle3.model import Eagle3Draft
from eagle3_spec.commands.probe.settings import FLAGS, Settings
from eagle3_spec.commands.probe.trace import Trace
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.runtime.attention import Cache

Module = TypeVar("Module", bound=nn.Module)
_ROWS_AT_ONCE = 256
# After a step of this relative size, the error that remains is about its square.
_NEWTON_STEPS, _CLOSE_ENOUGH = 6, 0.05


@dataclass(frozen=True)
class Tally:
    rows: int
    total: float


@dataclass(frozen=True)
class Score:
    """Sums over one sequence."""

    hits: list[Tally]
    overlaps: list[Tally]
    """Empty without the target's distribution."""
    rounds: list[Tally]
    """For each chain length from 1 on, the rounds that a server would run and the tokens that they gain."""
    covered: Tally
    """How many of the answer's tokens the draft can propose."""
    greedy: Tally
    """How often the text goes on with the target's first choice."""

    @property
    def accepted(self) -> Tally:
        return self.rounds[-1]


@dataclass(frozen=True)
class Drafter:
    draft: Eagle3Draft
    head: Tensor

    @property
    def tokens(self) -> Tensor:
        """The target's tokens that the draft can propose."""
        return self.draft.target_ids(torch.arange(len(self.head), device=self.head.device))

    def score(self, settings: Settings, trace: Trace, steps: int) -> Score:
        draft, first = self._with_settings(settings), trace.first
        scored = trace.scored.to(self.head.device)[first:]
        hits, overlaps = [], []
        for step, normed in enumerate(self._chain(draft, settings, trace, steps)):
            counted = max(len(trace.choices) - step, 0)
            hit, overlap = self._compare(draft, normed[0, :counted], trace, step)
            mask = scored[:counted] & scored[step : step + counted]
            hits.append((hit, mask))
            if overlap is not None:
                overlaps.append(_tally(overlap, mask))
        runs, answer = _runs(hits), scored.tolist()
        rounds = [_rounds(runs, answer, length) for length in range(1, steps + 1)]
        covered = _tally(torch.isin(trace.tokens[first + 1 :].to(scored.device), self.tokens), scored)
        return Score([_tally(*pair) for pair in hits], overlaps, rounds, covered, _greedy(trace))

    def fit(self, settings: Settings, trace: Trace, step: int) -> float:
        """The mean overlap at this step, from 1, at the draft's best temperature. Without overlap, the agreement."""
        draft, scored = self._with_settings(settings), trace.scored.to(self.head.device)[trace.first :]
        counted = max(len(trace.choices) - step + 1, 0)
        rows = (scored[:counted] & scored[step - 1 : step - 1 + counted]).nonzero()[:, 0]
        *_, normed = self._chain(draft, settings, trace, step)
        total = 0.0
        for part in torch.split(rows, _ROWS_AT_ONCE) if len(rows) else ():
            logits, theirs = (
                draft.logits(normed[0, part], self.head).float(),
                (part + step - 1).to(trace.choices.device),
            )
            if not logits.sum(-1).isfinite().all():  # wrong settings can overflow a 16-bit type
                return 0.0
            if trace.probabilities is None:
                total += float((draft.target_ids(logits.argmax(-1)) == trace.choices[theirs].to(logits.device)).sum())
            else:
                wanted = trace.probabilities.index_select(0, theirs).to(logits)
                total += float(calibrated(logits, wanted).clamp_(max=wanted).sum())
        return total / max(len(rows), 1)

    def _chain(self, draft: Eagle3Draft, settings: Settings, trace: Trace, steps: int) -> Iterator[Tensor]:
        """The head's input at each step, for the chains that start at the first scored row or later."""
        rows, first, cache = len(trace.tokens) - 1, trace.first, Cache()
        embeds, states = self._embeds(settings, trace)[None], trace.joined(settings.taps)[None, :rows].to(self.head)
        pieces = zip(torch.split(embeds[:, 1:], _ROWS_AT_ONCE, 1), torch.split(states, _ROWS_AT_ONCE, 1), strict=True)
        outputs = [draft.step(embedded, draft.fuse(state), cache) for embedded, state in pieces]
        normed, hidden = (torch.cat(parts, 1)[:, first:] for parts in zip(*outputs, strict=True))
        yield normed
        # A later step sees the real rows up to its start, and its own chain.
        visible = torch.ones(rows - first, rows, dtype=torch.bool, device=self.head.device).tril(first)
        for step in range(1, steps):
            visible = torch.cat([visible, torch.eye(rows - first, dtype=torch.bool, device=self.head.device)], 1)
            # Chains that run past the end are fed the sequence's first tokens, and not counted.
            normed, hidden = draft.step(embeds.roll(-1 - step, 1)[:, first:rows], hidden, cache, first + step, visible)
            yield normed

    def _with_settings(self, settings: Settings) -> Eagle3Draft:
        draft, spec = copy.copy(self.draft), self.draft.spec
        flags = {name: getattr(settings, name) for name in FLAGS}
        draft.spec = replace(spec, rope=replace(spec.rope, theta=settings.rope_theta), **flags)
        if settings.removed_part:
            layers = (_with_child(layer, settings.removed_part, _Removed(spec.hidden_size)) for layer in draft.layers)
            return _with_child(draft, "layers", nn.ModuleList(layers))
        return draft

    def _embeds(self, settings: Settings, trace: Trace) -> Tensor:
        like, own = self.draft.norm.weight, self.draft.embed_tokens
        if own is not None and settings.own_embedding:
            return own.weight[trace.tokens.to(like.device)]
        if trace.embeds is None:
            raise CannotCheckError("The draft borrows the target's embedding table. Give a --target with its weights.")
        return trace.embeds.to(like)

    def _compare(self, draft: Eagle3Draft, normed: Tensor, trace: Trace, step: int) -> tuple[Tensor, Tensor | None]:
        hits, overlaps = [], []
        for index, part in enumerate(torch.split(normed, _ROWS_AT_ONCE)):
            rows = slice(start := step + index * _ROWS_AT_ONCE, start + len(part))
            logits = draft.logits(part, self.head).float()
            if not logits.isfinite().all():
                raise CannotCheckError(f"The draft's logits are not finite in {normed.dtype}. Try --dtype float32.")
            hits.append(draft.target_ids(logits.argmax(-1)) == trace.choices[rows].to(logits.device))
            if trace.probabilities is not None:
                overlaps.append(torch.minimum(logits.softmax(-1), trace.probabilities[rows].to(logits)).sum(-1))
        return torch.cat(hits), torch.cat(overlaps) if overlaps else None


class _Removed(nn.Module):
    """Stands in for a layer's attention or MLP, and adds nothing to the residual stream."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, inputs: Tensor, *_: object) -> Tensor:
        return inputs.new_zeros(*inputs.shape[:-1], self.width)


def _with_child(module: Module, name: str, child: nn.Module) -> Module:
    """Return a copy of the module that shares its weights, with one child replaced."""
    changed = copy.copy(module)
    changed._modules = module._modules | {name: child}
    return changed


def calibrated(logits: Tensor, wanted: Tensor) -> Tensor:
    """The draft's distribution at the one temperature that makes the target's likeliest, found by Newton's method.

    Without this, overlap favours settings that merely sharpen the draft, and KL divergence those that flatten it.
    """
    weights, goal, scale = wanted.sum(-1), float(wanted.flatten() @ logits.flatten()), 1.0
    scaled = torch.empty_like(logits)  # the work is done in place, because it is repeated for every setting
    for _ in range(_NEWTON_STEPS):
        terms = torch.mul(logits, scale, out=scaled).softmax(-1).mul_(logits)
        mean = terms.sum(-1)
        curvature = float(weights @ (terms.mul_(logits).sum(-1) - mean.square()))
        change = (goal - float(weights @ mean)) / max(curvature, 1e-9)
        scale = min(max(scale + change, scale / 2), scale * 2)
        if abs(change) < _CLOSE_ENOUGH * scale:
            break
    return torch.mul(logits, scale, out=scaled).softmax(-1)


def _tally(values: Tensor, mask: Tensor) -> Tally:
    return Tally(int(mask.sum()), float(values[mask].sum()))


def _runs(hits: list[tuple[Tensor, Tensor]]) -> list[int]:
    """For the chain from each row, the drafted tokens that are right before the first miss."""
    counted = nn.utils.rnn.pad_sequence([(hit & mask).int() for hit, mask in hits], batch_first=True)
    return counted.cumprod(0).sum(0).tolist()


def _rounds(runs: list[int], answer: list[bool], length: int) -> Tally:
    """Start each round where the last one ended. It gains the accepted tokens, and one of the target's own."""
    rounds = gained = row = 0
    while row < min(len(runs), len(answer) - 1):
        step = 1
        if answer[row] and answer[row + 1]:  # no round follows an answer's last token
            step += min(runs[row], length)
            rounds, gained = rounds + 1, gained + step
        row += step
    return Tally(rounds, gained)


def _greedy(trace: Trace) -> Tally:
    following = trace.tokens[trace.first + 2 :].cpu()
    return _tally(following == trace.choices[: len(following)].cpu(), trace.scored[trace.first + 1 :].cpu())
