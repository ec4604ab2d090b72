"""The EAGLE-3 draft. It is written without the tensor table, so that each checks the other."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from eagle3_spec.errors import CannotCheckError
from eagle3_spec.runtime.attention import Cache, Context, GroupedAttention, LatentAttention, Rotation
from eagle3_spec.runtime.layers import MLP, Embedding, RMSNorm
from eagle3_spec.spec.draft import DraftSpec


class DecoderLayer(nn.Module):
    def __init__(self, spec: DraftSpec, first: bool, output_bias: bool) -> None:
        super().__init__()
        width, eps = spec.hidden_size, spec.rms_norm_eps
        self.input_layernorm = RMSNorm(width, eps)
        self.hidden_norm = RMSNorm(width, eps) if first else None
        attention = LatentAttention if spec.mla else GroupedAttention
        self.self_attn = attention(spec, 2 * width if first else width, output_bias)
        self.post_attention_layernorm = RMSNorm(width, eps)
        self.mlp = MLP(spec)

    def forward(self, embeds: Tensor, hidden: Tensor, context: Context, norm_before_residual: bool) -> Tensor:
        if self.hidden_norm is None:
            inputs = self.input_layernorm(hidden)
        else:
            normed = self.hidden_norm(hidden)
            inputs = torch.cat([self.input_layernorm(embeds), normed], -1)
            hidden = normed if norm_before_residual else hidden
        hidden = hidden + self.self_attn(inputs, context)
        output: Tensor = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return output


class Draft(nn.Module):
    """`stored` names the optional tensors that the checkpoint has."""

    d2t: Tensor | None

    def __init__(self, spec: DraftSpec, stored: Collection[str]) -> None:
        super().__init__()
        self.spec = spec
        width, eps, fused = spec.hidden_size, spec.rms_norm_eps, spec.use_aux_hidden_state
        self.embed_tokens = Embedding(spec.vocab_size, width) if "embed_tokens.weight" in stored else None
        self.input_norm = RMSNorm(spec.input_width, eps) if fused and spec.norm_before_fc else nn.Identity()
        states = spec.num_aux_hidden_states if fused and spec.fc_norm else 0
        self.fc_norm = nn.ModuleList(RMSNorm(spec.target_hidden_size, eps) for _ in range(states))
        self.fc = nn.Linear(spec.input_width, width, spec.bias) if fused else nn.Identity()
        self.layers = nn.ModuleList(
            DecoderLayer(spec, index == 0, spec.attention_bias or f"layers.{index}.self_attn.o_proj.bias" in stored)
            for index in range(spec.num_hidden_layers)
        )
        self.norm = RMSNorm(width, eps)
        self.lm_head = nn.Linear(width, spec.draft_vocab_size, bias=False) if "lm_head.weight" in stored else None
        self.register_buffer("d2t", torch.empty(spec.draft_vocab_size, dtype=torch.int64) if "d2t" in stored else None)

    def forward(self, input_embeds: Tensor, aux_hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """The first step, at positions 0 to T−1: the logits, and the state for the next step."""
        normed, next_state = self.step(input_embeds, self.fuse(aux_hidden_states), Cache())
        return self.logits(normed), next_state

    def fuse(self, aux_hidden_states: Tensor) -> Tensor:
        """Project the target's states, joined lowest layer first, to the draft's width."""
        states = self.input_norm(aux_hidden_states)
        if self.fc_norm:
            parts = states.chunk(len(self.fc_norm), -1)
            states = torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], -1)
        fused: Tensor = self.fc(states)
        return fused

    def step(
        self, embeds: Tensor, hidden: Tensor, cache: Cache, start: int | None = None, visible: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run new rows through the layers, and return the head's input and the state for the next step.

        By default the rows continue the cached ones, causally. `start` gives their first position instead, and
        `visible` [new rows, all rows] what each may attend to.
        """
        start = cache.rows if start is None else start
        end = start + hidden.shape[1]
        positions = torch.arange(start, end, device=hidden.device)
        distance = positions[:, None] - cache.add_positions(positions)
        visible = distance >= 0 if visible is None else visible
        rotate = Rotation(self.spec.rope, self.spec.rotary_width, positions, end)
        for index, layer in enumerate(self.layers):
            window = self.spec.windows.get(index)
            mask = visible if window is None else visible & (distance < window)
            hidden = layer(embeds, hidden, Context(index, cache, rotate, mask), self.spec.norm_before_residual)
        normed = self.norm(hidden)
        return normed, normed if self.spec.norm_output else hidden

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
