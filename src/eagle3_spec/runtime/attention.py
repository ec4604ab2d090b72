"""Grouped-query and latent (MLA) attention with RoPE, over a key/value cache."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from eagle3_spec.runtime.layers import RMSNorm
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.rope import Rope, amplitude, frequencies


class Rotation:
    """RoPE at the given positions. It is computed on each call, so the model has no buffer for it."""

    def __init__(self, rope: Rope, width: int, positions: Tensor, length: int) -> None:
        inv_freq = torch.tensor(frequencies(rope, width, length), dtype=torch.float32, device=positions.device)
        angles = positions[:, None].float() * inv_freq
        self.width = width
        self.cos, self.sin = angles.cos() * amplitude(rope), angles.sin() * amplitude(rope)

    def __call__(self, x: Tensor, adjacent: bool = False) -> Tensor:
        """Rotate the first channels of [B, heads, T, d]: k with k + width/2, or with `adjacent` k with k + 1."""
        rotary, rest = x[..., : self.width], x[..., self.width :]
        a, b = (rotary[..., 0::2], rotary[..., 1::2]) if adjacent else rotary.chunk(2, -1)
        rotated = torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1)
        return torch.cat([rotated.to(x.dtype), rest], -1)


class Cache:
    """The keys and values of every row so far, and the rows' positions."""

    def __init__(self) -> None:
        self.rows = 0
        self.positions: Tensor | None = None
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def add_positions(self, positions: Tensor) -> Tensor:
        self.rows += len(positions)
        self.positions = positions if self.positions is None else torch.cat([self.positions, positions])
        return self.positions

    def add(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if layer in self._layers:
            old_keys, old_values = self._layers[layer]
            keys, values = torch.cat([old_keys, keys], -2), torch.cat([old_values, values], -2)
        self._layers[layer] = keys, values
        return keys, values


@dataclass(frozen=True)
class Context:
    """What one layer's attention needs to know about the rows."""

    layer: int
    cache: Cache
    rotate: Rotation
    visible: Tensor
    """[new rows, all rows]"""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        keys, values = self.cache.add(self.layer, keys, values)
        group = queries.shape[1] // keys.shape[1]
        keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, self.visible, scale=scale)
        return mixed.transpose(1, 2).flatten(2)


def _heads(x: Tensor, number: int) -> Tensor:
    """[B, T, heads × d] to [B, heads, T, d]."""
    return torch.unflatten(x, -1, (number, -1)).transpose(1, 2)


class GroupedAttention(nn.Module):
    def __init__(self, spec: DraftSpec, inputs: int, output_bias: bool) -> None:
        super().__init__()
        self.heads, self.kv_heads, width = spec.num_attention_heads, spec.num_key_value_heads, spec.head_dim
        self.scale = width**-0.5
        self.q_proj = nn.Linear(inputs, self.heads * width, spec.attention_bias)
        self.k_proj = nn.Linear(inputs, self.kv_heads * width, spec.attention_bias)
        self.v_proj = nn.Linear(inputs, self.kv_heads * width, spec.attention_bias)
        self.o_proj = nn.Linear(self.heads * width, spec.hidden_size, output_bias)
        self.q_norm = RMSNorm(width, spec.rms_norm_eps) if spec.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(width, spec.rms_norm_eps) if spec.qk_norm else nn.Identity()

    def forward(self, x: Tensor, context: Context) -> Tensor:
        queries = context.rotate(self.q_norm(_heads(self.q_proj(x), self.heads)))
        keys = context.rotate(self.k_norm(_heads(self.k_proj(x), self.kv_heads)))
        values = _heads(self.v_proj(x), self.kv_heads)
        output: Tensor = self.o_proj(context.attend(queries, keys, values, self.scale))
        return output


class LatentAttention(nn.Module):
    def __init__(self, spec: DraftSpec, inputs: int, output_bias: bool) -> None:
        super().__init__()
        self.spec = spec
        heads, nope_dim, rope_dim = spec.num_attention_heads, spec.qk_nope_head_dim, spec.qk_rope_head_dim
        self.scale = (nope_dim + rope_dim) ** -0.5 * spec.attention_scale
        if spec.q_lora_rank is None:
            self.q_proj = nn.Linear(inputs, heads * (nope_dim + rope_dim), bias=False)
        else:
            self.q_a_proj = nn.Linear(inputs, spec.q_lora_rank, spec.attention_bias)
            self.q_a_layernorm = RMSNorm(spec.q_lora_rank, spec.rms_norm_eps)
            self.q_b_proj = nn.Linear(spec.q_lora_rank, heads * (nope_dim + rope_dim), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(inputs, spec.kv_lora_rank + rope_dim, spec.attention_bias)
        self.kv_a_layernorm = RMSNorm(spec.kv_lora_rank, spec.rms_norm_eps)
        self.kv_b_proj = nn.Linear(spec.kv_lora_rank, heads * (nope_dim + spec.v_head_dim), bias=False)
        self.o_proj = nn.Linear(heads * spec.v_head_dim, spec.hidden_size, output_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        spec = self.spec
        heads, nope_dim, rank = spec.num_attention_heads, spec.qk_nope_head_dim, spec.kv_lora_rank
        flat = self.q_proj(x) if spec.q_lora_rank is None else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        queries = _heads(flat, heads)
        queries = torch.cat([queries[..., :nope_dim], context.rotate(queries[..., nope_dim:], adjacent=True)], -1)
        compressed = self.kv_a_proj_with_mqa(x)
        expanded = _heads(self.kv_b_proj(self.kv_a_layernorm(compressed[..., :rank])), heads)
        # All heads share one rotary key.
        shared = context.rotate(compressed[:, None, :, rank:], adjacent=True).expand(-1, heads, -1, -1)
        keys = torch.cat([expanded[..., :nope_dim], shared], -1)
        output: Tensor = self.o_proj(context.attend(queries, keys, expanded[..., nope_dim:], self.scale))
        return output
