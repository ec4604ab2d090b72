"""The parts of a target that captured states still need, read by byte range."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from eagle3_spec.checkpoint.target import Target
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.arrays import row_bytes
from eagle3_spec.io.sources.base import Progress
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, FINAL_NORM, HEAD
from eagle3_spec.wording import clip

_BLOCK_BYTES = 32 * 2**20
_NOT_REBUILT = "so its logits cannot be rebuilt from captured states. Probe without --hidden-states."


class TargetTables:
    def __init__(self, target: Target, scratch: Path, device: torch.device, progress: Progress) -> None:
        self._target, self._scratch, self._device, self._progress = target, scratch, device, progress
        self.embedding, self.head, self.norm = (target.table(name) for name in (EMBEDDING, HEAD, FINAL_NORM))
        self._has_bias = cache(target.has_bias)

    def _rows(self, table: StoredTensor, start: int, stop: int) -> Tensor:
        length = table.nbytes // table.shape[0]
        raw = self._target.location.source.read(table.file, table.offset + start * length, (stop - start) * length)
        return _tensor(table, raw)

    def embed(self, tokens: Tensor) -> Tensor | None:
        if (table := self.embedding) is None:
            return None
        wanted, places = torch.unique(tokens, return_inverse=True)
        raw = row_bytes(self._target.location.source, table, wanted.tolist())
        return _tensor(table, raw)[places]

    def normed(self, states: Tensor) -> Tensor | None:
        """The target's final norm."""
        if self.norm is None:
            return None
        self._refuse_bias(FINAL_NORM, "final norm")
        stage, states = self._target.spec.output, states.float()
        states = states - states.mean(-1, keepdim=True) if stage.subtracts_mean else states
        weight = self._rows(self.norm, 0, self.norm.shape[0]).float() + stage.norm_offset
        return states * torch.rsqrt(states.square().mean(-1, keepdim=True) + stage.norm_eps) * weight

    def _refuse_bias(self, name: str, what: str) -> None:
        if self._has_bias(name):
            raise CannotCheckError(f"The target's {what} has a bias, {_NOT_REBUILT}")

    def distribution(self, final: Tensor, draft_tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The target's choices, and its probabilities of the draft's tokens. The head passes through in blocks."""
        self._refuse_bias(HEAD, "head")
        if key := self._target.spec.output.unknown_key:
            raise CannotCheckError(f"The effect of the target's {clip(key)} is not known, {_NOT_REBUILT}")
        stage, final, kept = (
            self._target.spec.output,
            final.to(self._device, torch.float32),
            draft_tokens.to(self._device),
        )
        picked = final.new_empty(len(final), len(kept))
        totals, peaks, choices = [], [], []
        for start, block in self._head_blocks():
            logits = final @ block.to(final).T * stage.scale
            logits = stage.cap * torch.tanh(logits / stage.cap) if stage.cap else logits
            inside = (kept >= start) & (kept < start + len(block))
            picked[:, inside] = logits[:, kept[inside] - start]
            totals.append(logits.logsumexp(-1))
            peaks.append(logits.amax(-1))
            choices.append(logits.argmax(-1) + start)
        best = torch.stack(choices).gather(0, torch.stack(peaks).argmax(0, keepdim=True))[0]
        return best, (picked - torch.stack(totals).logsumexp(0)[:, None]).exp()

    def _head_blocks(self) -> Iterator[tuple[int, Tensor]]:
        assert self.head is not None
        rows = self.head.shape[0]
        step = max(_BLOCK_BYTES * rows // self.head.nbytes, 1)
        for start in range(0, rows, step):
            copy = self._scratch / f"head-{start}"
            if copy.exists():
                yield start, torch.load(copy, weights_only=True)
                continue
            block = self._rows(self.head, start, min(start + step, rows))
            if self._target.location.hub:  # every sequence needs it again
                torch.save(block, copy)
                self._progress("Fetching the target's head", start + len(block), rows)
            yield start, block


def _tensor(table: StoredTensor, raw: bytes) -> Tensor:
    return torch.frombuffer(bytearray(raw), dtype=getattr(torch, table.type_name)).view(-1, *table.shape[1:])
