"""The target's states and predictions on one sequence, against which a draft is scored."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from eagle3_spec.spec.draft import Taps


@dataclass(frozen=True)
class Trace:
    """Row t pairs the states at position t with token t + 1, and is scored against the target at position t + 1."""

    tokens: Tensor
    """[N]"""
    scored: Tensor
    """[N − 1], true for the rows that count."""
    taps: Tensor
    states: Tensor
    """[taps, N, Ht]"""
    choices: Tensor
    """The target's first choice for each row, from the first scored one on. It may stop one row early."""
    embeds: Tensor | None = None
    """[N, Ht], from the target's table."""
    probabilities: Tensor | None = None
    """The target's probabilities for the same rows, of the draft's tokens only."""

    @property
    def first(self) -> int:
        return int(self.scored.int().argmax())

    @property
    def is_finite(self) -> bool:
        tensors = (self.states, self.embeds, self.probabilities)
        return all(bool(tensor.isfinite().all()) for tensor in tensors if tensor is not None)

    def joined(self, taps: Taps) -> Tensor:
        held = self.taps.tolist()
        return torch.cat([self.states[held.index(tap)] for tap in taps], -1)


class TraceStore:
    """Traces on disk, read back one at a time, so that memory does not grow with their number."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: list[Path] = []

    def __len__(self) -> int:
        return len(self._paths)

    def add(self, trace: Trace) -> None:
        self._folder.mkdir(exist_ok=True)
        self._paths.append(self._folder / str(len(self)))
        tensors = {name: tensor.cpu() for name, tensor in vars(trace).items() if tensor is not None}
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        save_file(copies, self._paths[-1])

    def __getitem__(self, index: int) -> Trace:
        return Trace(**load_file(self._paths[index]))
