"""The EAGLE-3 draft. It is written without the tensor table, so that each checks the other."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from eagle3_spec.algorithms.eagle3.spec import Eagle3Spec
from eagle3_spec.runtime.attention import Cache, Context, GroupedAttention, LatentAttention, Rotation
from eagle3_spec.runtime.layers import MLP, RMSNorm
from eagle3_spec.runtime.proposer import Embed, Proposer


class DecoderLayer(nn.Module):
    def __init__(self, spec: Eagle3Spec, first: bool, output_bias: bool) -> None:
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


class Eagle3Draft(Proposer):
    """`stored` names the optional tensors that the checkpoint has."""

    spec: Eagle3Spec

    def __init__(self, spec: Eagle3Spec, stored: Collection[str]) -> None:
        super().__init__(spec, stored)
        width, eps, fused = spec.hidden_size, spec.rms_norm_eps, spec.use_aux_hidden_state
        self.input_norm = RMSNorm(spec.input_width, eps) if fused and spec.norm_before_fc else nn.Identity()
        states = spec.num_aux_hidden_states if fused and spec.fc_norm else 0
        self.fc_norm = nn.ModuleList(RMSNorm(spec.target_hidden_size, eps) for _ in range(states))
        self.fc = nn.Linear(spec.input_width, width, spec.bias) if fused else nn.Identity()
        self.layers = nn.ModuleList(
            DecoderLayer(spec, index == 0, spec.attention_bias or f"layers.{index}.self_attn.o_proj.bias" in stored)
            for index in range(spec.num_hidden_layers)
        )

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

    def propose(
        self, embed: Embed, tokens: list[int], target_states: Tensor, head: Tensor, steps: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        cache, hidden = Cache(), self.fuse(target_states)
        for _ in range(1 + steps):
            normed, next_state = self.step(embed(tokens), hidden, cache)
            logits = self.logits(normed, head)[0].float()
            yield logits, next_state
            tokens = [int(self.target_ids(logits[-1].argmax()))]
            hidden = next_state[:, -1:]
