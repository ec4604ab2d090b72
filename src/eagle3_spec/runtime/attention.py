"""Grouped-query and latent (MLA) attention with RoPE, over a key/value cache."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from eagle3_spec.runtime.layers import RMSNorm
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.rope import Rope, amplitude, frequencies


class Rotation:
    """RoPE for the given positions. Each forward pass builds a new one, so the model needs no buffer for RoPE."""

    def __init__(self, rope: Rope, width: int, positions: Tensor, length: int, adjacent: bool = False) -> None:
        inv_freq = torch.tensor(frequencies(rope, width, length), dtype=torch.float32, device=positions.device)
        angles = positions[:, None].float() * inv_freq
        self.width = width
        self.length = length
        self.adjacent = adjacent
        self.cos = angles.cos() * amplitude(rope)
        self.sin = angles.sin() * amplitude(rope)

    def __call__(self, x: Tensor, adjacent: bool = False) -> Tensor:
        """Rotate the first `width` channels of x, which has the shape [batch, heads, tokens, head_dim].

        Channel k is paired with channel k + width/2, as in Llama, or with channel k + 1 if either `adjacent` is true.
        """
        rotary, rest = x[..., : self.width], x[..., self.width :]
        a, b = (rotary[..., 0::2], rotary[..., 1::2]) if adjacent or self.adjacent else rotary.chunk(2, -1)
        rotated = torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1)
        return torch.cat([rotated.to(x.dtype), rest], -1)


class Cache:
    """The KV cache: the keys, values and positions of all rows so far. A row is one token of the input."""

    def __init__(self) -> None:
        self.rows = 0
        self.positions: Tensor | None = None
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def first_rows(self, rows: int) -> "Cache":
        """Return a cache that shares the first `rows` rows of this one. Adding rows to it does not change this one."""
        assert self.positions is not None
        cache = Cache()
        cache.add_positions(self.positions[:rows])
        for layer, (keys, values) in self._layers.items():
            cache.add(layer, keys[..., :rows, :], values[..., :rows, :])
        return cache

    def add_positions(self, positions: Tensor) -> Tensor:
        """Append the positions of the new rows, and return the positions of all rows."""
        self.rows += len(positions)
        self.positions = positions if self.positions is None else torch.cat([self.positions, positions])
        return self.positions

    def add(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append the keys and values of the new rows, and return the keys and values of all rows."""
        if layer in self._layers:
            old_keys, old_values = self._layers[layer]
            keys, values = torch.cat([old_keys, keys], -2), torch.cat([old_values, values], -2)
        self._layers[layer] = keys, values
        return keys, values


@dataclass(frozen=True)
class Context:
    """The inputs of one layer's attention, apart from the hidden states."""

    layer: int
    cache: Cache
    rotate: Rotation
    visible: Tensor
    """The attention mask, of the shape [new rows, all rows]. True means that the new row may attend to the row."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Cache the new keys and values, and return the attention output of all heads, concatenated."""
        return attend(queries, *self.cache.add(self.layer, keys, values), self.visible, scale)


def attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float) -> Tensor:
    """Return the attention output of all heads, concatenated. Consecutive query heads share a key/value head."""
    group = queries.shape[1] // keys.shape[1]
    keys = keys.repeat_interleave(group, 1)
    values = values.repeat_interleave(group, 1)
    attended = functional.scaled_dot_product_attention(queries, keys, values, visible, scale=scale)
    return attended.transpose(1, 2).flatten(2)


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """Reshape [batch, tokens, heads × head_dim] to [batch, heads, tokens, head_dim]."""
    return torch.unflatten(x, -1, (heads, -1)).transpose(1, 2)


class GroupedAttention(nn.Module):
    """Grouped-query attention, as in Llama and Qwen3."""

    def __init__(self, spec: DraftSpec, in_features: int, output_bias: bool) -> None:
        super().__init__()
        self.heads = spec.num_attention_heads
        self.kv_heads = spec.num_key_value_heads
        head_dim = spec.head_dim
        self.scale = head_dim**-0.5
        self.q_proj = nn.Linear(in_features, self.heads * head_dim, spec.attention_bias)
        self.k_proj = nn.Linear(in_features, self.kv_heads * head_dim, spec.attention_bias)
        self.v_proj = nn.Linear(in_features, self.kv_heads * head_dim, spec.attention_bias)
        self.o_proj = nn.Linear(self.heads * head_dim, spec.hidden_size, output_bias)
        self.q_norm = RMSNorm(head_dim, spec.rms_norm_eps) if spec.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(head_dim, spec.rms_norm_eps) if spec.qk_norm else nn.Identity()

    def queries(self, x: Tensor, rotate: Rotation) -> Tensor:
        return rotate(self.q_norm(_split_heads(self.q_proj(x), self.heads)))

    def keys_and_values(self, x: Tensor, rotate: Rotation) -> tuple[Tensor, Tensor]:
        keys = rotate(self.k_norm(_split_heads(self.k_proj(x), self.kv_heads)))
        return keys, _split_heads(self.v_proj(x), self.kv_heads)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        queries = self.queries(x, context.rotate)
        keys, values = self.keys_and_values(x, context.rotate)
        output: Tensor = self.o_proj(context.attend(queries, keys, values, self.scale))
        return output


class LatentAttention(nn.Module):
    """Multi-head latent attention (MLA), as in DeepSeek-V3."""

    def __init__(self, spec: DraftSpec, in_features: int, output_bias: bool) -> None:
        super().__init__()
        self.spec = spec
        heads = spec.num_attention_heads
        nope_dim = spec.qk_nope_head_dim  # the channels that RoPE does not rotate
        rope_dim = spec.qk_rope_head_dim
        self.scale = (nope_dim + rope_dim) ** -0.5 * spec.attention_scale
        if spec.q_lora_rank is None:
            self.q_proj = nn.Linear(in_features, heads * (nope_dim + rope_dim), bias=False)
        else:
            self.q_a_proj = nn.Linear(in_features, spec.q_lora_rank, spec.attention_bias)
            self.q_a_layernorm = RMSNorm(spec.q_lora_rank, spec.rms_norm_eps)
            self.q_b_proj = nn.Linear(spec.q_lora_rank, heads * (nope_dim + rope_dim), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(in_features, spec.kv_lora_rank + rope_dim, spec.attention_bias)
        self.kv_a_layernorm = RMSNorm(spec.kv_lora_rank, spec.rms_norm_eps)
        self.kv_b_proj = nn.Linear(spec.kv_lora_rank, heads * (nope_dim + spec.v_head_dim), bias=False)
        self.o_proj = nn.Linear(heads * spec.v_head_dim, spec.hidden_size, output_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        spec = self.spec
        heads = spec.num_attention_heads
        nope_dim = spec.qk_nope_head_dim
        rank = spec.kv_lora_rank
        flat = self.q_proj(x) if spec.q_lora_rank is None else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        queries = _split_heads(flat, heads)
        queries = torch.cat([queries[..., :nope_dim], context.rotate(queries[..., nope_dim:], adjacent=True)], -1)
        compressed = self.kv_a_proj_with_mqa(x)
        expanded = _split_heads(self.kv_b_proj(self.kv_a_layernorm(compressed[..., :rank])), heads)
        # All heads share one rotary key.
        rotary_key = context.rotate(compressed[:, None, :, rank:], adjacent=True).expand(-1, heads, -1, -1)
        keys = torch.cat([expanded[..., :nope_dim], rotary_key], -1)
        output: Tensor = self.o_proj(context.attend(queries, keys, expanded[..., nope_dim:], self.scale))
        return output
