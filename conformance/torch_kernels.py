"""Plain torch replacements for the attention and quantisation kernels that need a GPU or a scheduler."""

import torch
from torch.nn import functional

# The value of each of the 16 codes of a 4-bit float (E2M1).
_FP4_VALUES = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def attend(q, k, v, scale: float | None = None, window: int | None = None, causal: bool = True):
    """Compute attention on tensors of shape [tokens, heads, head_dim]. The queries are for the last positions.

    With a window, each position sees that many positions, including itself. If it is not causal, it sees as far ahead.
    """
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    mask = ((distance >= 0) | (not causal)) & (distance.abs() < (window or len(k)))
    heads_first = (tensor.transpose(0, 1) for tensor in (q, k, v))
    output = functional.scaled_dot_product_attention(*heads_first, attn_mask=mask, scale=scale, enable_gqa=True)
    return output.transpose(0, 1).flatten(1)


def replace_context_kernels(ops) -> None:
    """Replace the two kernels with which vLLM turns the target's states into a block draft's keys."""

    def rms_norm(output, inputs, weight, eps) -> None:
        if weight.dim() == 2:  # one weight for each layer
            weight = weight[:, None, None]
        output.copy_(functional.rms_norm(inputs.float(), inputs.shape[-1:], eps=eps) * weight)

    def rotary_embedding(positions, keys, _, head_size, cos_sin_cache, is_neox) -> None:
        cos, sin = cos_sin_cache[positions][:, None].float().chunk(2, -1)
        rotary = keys.view(len(keys), -1, head_size)[..., : cos_sin_cache.shape[-1]]
        first, second = rotary.chunk(2, -1) if is_neox else (rotary[..., 0::2], rotary[..., 1::2])
        rotated = first * cos - second * sin, second * cos + first * sin
        first.copy_(rotated[0])
        second.copy_(rotated[1])

    ops.rms_norm = rms_norm
    ops.rotary_embedding = rotary_embedding


def split_heads(head_dim: int, *tensors):
    """Reshape each tensor to [tokens, heads, head_dim]."""
    return (tensor.reshape(len(tensor), -1, head_dim) for tensor in tensors)


def replace_quantised_matmul(*method_classes: type) -> None:
    """Make an engine's quantisation methods dequantise the weight and then multiply in plain torch.

    The engine still decides which matrices are quantised, and still loads the matrices and their scales.
    """

    def apply(self, layer, x, bias=None, **_):
        return functional.linear(x, _dequantise(layer).to(x.dtype), bias)

    for method_class in method_classes:
        method_class.apply = apply
        method_class.process_weights_after_loading = lambda *_: None


def _dequantise(layer) -> torch.Tensor:
    scale = layer.weight_scale.float()
    if hasattr(layer, "weight_packed"):  # INT8 or INT4, stored with half the range added
        raw = layer.weight_packed.view(torch.uint8)
        is_int8 = raw.shape[1] == int(layer.weight_shape[1])
        levels = raw.float() - 128 if is_int8 else _nibbles(raw).float() - 8
    elif layer.weight.dtype == torch.uint8:  # NVFP4
        levels = _FP4_VALUES[_nibbles(layer.weight).long()]
        scale = scale * _scale_of_each_row(layer, layer.weight_scale_2)
    else:  # FP8
        levels = layer.weight.float()
        scale = _scale_of_each_row(layer, scale)
    return (levels.unflatten(1, (scale.shape[1], -1)) * scale[..., None]).flatten(1)


def _nibbles(raw):
    return torch.stack([raw & 15, raw >> 4], -1).flatten(1)


def _scale_of_each_row(layer, scales):
    """Expand the scales of a fused matrix, which has one for each of its parts, to one for each row."""
    return scales.flatten().repeat_interleave(torch.tensor(layer.logical_widths))[:, None]
