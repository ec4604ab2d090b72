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


class Proposer(nn.Module, ABC):
    """A draft model. It holds the parts that all drafts share: the embedding table, the final norm and the head."""

    d2t: Tensor | None

    def __init__(self, spec: DraftSpec, stored: Collection[str]) -> None:
        """`stored` names the tensors that the checkpoint has, which decides whether the optional ones are built."""
        super().__init__()
        self.spec = spec
        width = spec.hidden_size
        self.embed_tokens = Embedding(spec.vocab_size, width) if "embed_tokens.weight" in stored else None
        self.norm = RMSNorm(width, spec.rms_norm_eps)
        self.lm_head = nn.Linear(width, spec.draft_vocab_size, bias=False) if "lm_head.weight" in stored else None
        self.register_buffer("d2t", torch.empty(spec.draft_vocab_size, dtype=torch.int64) if "d2t" in stored else None)

    @abstractmethod
    def propose(
        self, embed: Embed, tokens: list[int], target_states: Tensor, head: Tensor, steps: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Read a prompt with the target's states for it, and then draft `steps` tokens greedily.

        Yield the logits [rows, vocabulary] and the hidden states of each forward pass.
        """

    @property
    def head(self) -> Tensor | None:
        """The output matrix, unless the draft borrows the target's."""
        module = self.lm_head or (self.embed_tokens if self.spec.tie_word_embeddings else None)
        return None if module is None else module.weight

    def logits(self, normed: Tensor, head: Tensor | None = None) -> Tensor:
        head = self.head if head is None else head
        if head is None:
            raise CannotCheckError("This draft stores no lm_head: its logits need the target's head.")
        return nn.functional.linear(normed, head) * self.spec.logit_scale

    def target_ids(self, draft_ids: Tensor) -> Tensor:
        return draft_ids if self.d2t is None else draft_ids + self.d2t[draft_ids]
