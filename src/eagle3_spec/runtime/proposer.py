"""The base class of every algorithm's torch model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor, nn

from eagle3_spec.errors import CannotCheckError
from eagle3_spec.runtime.layers import Embedding, RMSNorm
from eagle3_spec.spec.draft import DraftSpec

Embed = Callable[[list[int]], Tensor]
"""A function from token ids to their embeddings, of the shape [1, tokens, hidden_size]."""
StepLogits = Callable[[slice], Tensor]
"""A function that returns one draft step's logits for the selected chains, of the shape [chains, draft_vocab_size].

The logits of all chains together could take gigabytes, so the caller asks for a few chains at a time.
"""


class Proposer(nn.Module, ABC):
    """A draft model. This class holds what all drafts share: the embedding table, the final norm and lm_head."""

    d2t: Tensor | None
    layers: nn.ModuleList
    """The decoder layers, which the subclass builds. Each has the modules `self_attn` and `mlp`."""

    def __init__(self, spec: DraftSpec, stored: Collection[str]) -> None:
        """Build the shared modules. `stored` names the checkpoint's tensors, and so says which optional ones exist."""
        super().__init__()
        self.spec = spec
        hidden_size = spec.hidden_size
        self.embed_tokens = Embedding(spec.vocab_size, hidden_size) if "embed_tokens.weight" in stored else None
        self.norm = RMSNorm(hidden_size, spec.rms_norm_eps)
        self.lm_head = nn.Linear(hidden_size, spec.draft_vocab_size, bias=False) if "lm_head.weight" in stored else None
        self.register_buffer("d2t", torch.empty(spec.draft_vocab_size, dtype=torch.int64) if "d2t" in stored else None)

    @abstractmethod
    def propose(
        self, embed: Embed, tokens: list[int], target_states: Tensor, head: Tensor, steps: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Read a prompt and the target's hidden states for that prompt, and then draft `steps` tokens greedily.

        A draft that predicts a whole block in one forward pass drafts no more tokens than it was trained to.

        Yield the logits [rows, vocabulary] and the hidden states of each forward pass.
        """

    def propose_from_every_row(
        self, embed: Embed, tokens: list[int], target_states: Tensor, head: Tensor, steps: int, first_row: int
    ) -> Iterator[StepLogits]:
        """Draft a chain of `steps` tokens from every row of a finished sequence, and yield the logits of each step.

        The probe needs this method. `target_states` has the shape [1, len(tokens) − 1, input_width]. The chain from
        row t may read the target's states up to position t and the tokens up to position t + 1. Its step s, counted
        from 0, predicts the token at position t + 2 + s. Chain 0 starts at `first_row`, and the last chain at the
        last row.

        A step that depends on the token drafted before it gets the sequence's real token instead. The caller ignores
        the steps that run past the end of the sequence. A draft that predicts a whole block in one forward pass
        yields one position of the block for each step.
        """
        raise CannotCheckError(f"The probe does not support {self.spec.algorithm.title} drafts.")

    @property
    def head(self) -> Tensor | None:
        """The weight of lm_head, or None if the draft uses the target's lm_head."""
        module = self.lm_head or (self.embed_tokens if self.spec.tie_word_embeddings else None)
        return None if module is None else module.weight

    def logits(self, normed: Tensor, head: Tensor | None = None) -> Tensor:
        """Return the logits for the output of the final norm. `head` replaces the draft's lm_head."""
        head = self.head if head is None else head
        if head is None:
            raise CannotCheckError("The draft has no lm_head. Pass the target's lm_head weight to `logits`.")
        return nn.functional.linear(normed, head) * self.spec.logit_scale

    def target_ids(self, draft_ids: Tensor) -> Tensor:
        """Convert ids in the draft's vocabulary to ids in the target's vocabulary."""
        return draft_ids if self.d2t is None else draft_ids + self.d2t[draft_ids]
