"""The target's hidden states and predictions for one sequence, which a draft is scored against."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from eagle3_spec.spec.draft import Taps


@dataclass(frozen=True)
class Trace:
    """What the target computed for one sequence of N tokens.

    A row is one prediction of the draft, so there are N − 1 rows. At row t, the draft reads the target's hidden
    states at position t and the token at position t + 1. Its prediction is compared with the target's at t + 1.
    """

    tokens: Tensor
    """The token ids, of the shape [N]."""
    scored: Tensor
    """A mask of the shape [N − 1] that is true for the rows to score. These are usually the rows of the answer."""
    taps: Tensor
    """The taps that `states` contains, in order."""
    states: Tensor
    """The hidden states, of the shape [taps, N, the target's hidden size]."""
    predictions: Tensor
    """The target's most likely token for each row from `first_row` on.

    If the target's logits are not available, these are the sequence's own next tokens, and the last row has none.
    """
    embeds: Tensor | None = None
    """The tokens' embeddings from the target's table, of the shape [N, the target's hidden size]."""
    probabilities: Tensor | None = None
    """The target's probabilities of the tokens in the draft's vocabulary, for the same rows as `predictions`."""

    @property
    def first_row(self) -> int:
        """The first row that is scored."""
        return int(self.scored.int().argmax())

    @property
    def is_finite(self) -> bool:
        tensors = (self.states, self.embeds, self.probabilities)
        return all(bool(tensor.isfinite().all()) for tensor in tensors if tensor is not None)

    def states_at(self, taps: Taps) -> Tensor:
        """Return the hidden states of these taps, concatenated in the given order."""
        available = self.taps.tolist()
        return torch.cat([self.states[available.index(tap)] for tap in taps], -1)

    def scored_chains(self, step: int) -> Tensor:
        """Return a mask of the chains that count at this draft step. Steps are counted from 0.

        One chain of draft tokens starts at each row from `first_row` on. A chain counts if both its first row and the
        row that it has reached are scored. The mask leaves out the chains that have run past the end of the sequence.
        """
        scored = self.scored[self.first_row :]
        chains = max(len(self.predictions) - step, 0)
        return scored[:chains] & scored[step : step + chains]


class TraceStore:
    """A list of traces that is kept on disk, so that memory use does not grow with the number of traces."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: list[Path] = []

    def __len__(self) -> int:
        return len(self._paths)

    def add(self, trace: Trace) -> None:
        self._folder.mkdir(exist_ok=True)
        self._paths.append(self._folder / str(len(self)))
        tensors = {name: tensor.cpu() for name, tensor in vars(trace).items() if tensor is not None}
        # safetensors rejects tensors that share memory or are not contiguous.
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        save_file(copies, self._paths[-1])

    def __getitem__(self, index: int) -> Trace:
        return Trace(**load_file(self._paths[index]))
