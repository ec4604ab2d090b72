"""Plain torch in place of the kernels that need a GPU or a scheduler."""

from functools import partial

import torch
from torch.nn import functional

_E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def attend(q, k, v, scale: float | None = None, window: int | None = None):
    """Causal attention on [tokens, heads, width]. A position sees `window` positions, its own included."""
    back = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    mask = (back >= 0) & (back < (window or len(k)))
    heads_first = (tensor.transpose(0, 1) for tensor in (q, k, v))
    mixed = functional.scaled_dot_product_attention(*heads_first, attn_mask=mask, scale=scale, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)


def by_head(head_dim: int, *tensors):
    return (tensor.reshape(len(tensor), -1, head_dim) for tensor in tensors)


def _dequantised(layer) -> torch.Tensor:
    scale = layer.weight_scale.float()
    if hasattr(layer, "weight_packed"):  # INT4 or INT8, with half the range added
        raw, width = layer.weight_packed.view(torch.uint8), int(layer.weight_shape[1])
        levels = raw.float() - 128 if raw.shape[1] == width else _nibbles(raw).float() - 8
    elif layer.weight.dtype == torch.uint8:  # NVFP4
        levels, scale = _E2M1[_nibbles(layer.weight).long()], scale * _by_row(layer, layer.weight_scale_2)
    else:
        levels, scale = layer.weight.float(), _by_row(layer, scale)
    return (levels.unflatten(1, (scale.shape[1], -1)) * scale[..., None]).flatten(1)


def _nibbles(raw):
    return torch.stack([raw & 15, raw >> 4], -1).flatten(1)


def _by_row(layer, scales):
    """A fused matrix has one scale for each of its parts."""
    return scales.flatten().repeat_interleave(torch.tensor(layer.logical_widths))[:, None]


def dequantise_in_each_product(*methods: type) -> None:
    """The engine still decides which matrices are quantised, and loads them and their scales."""

    def apply(self, layer, x, bias=None, **_):
        return functional.linear(x, _dequantised(layer).to(x.dtype), bias)

    for method in methods:
        method.apply, method.process_weights_after_loading = apply, lambda *_: None


def count_layers(model: torch.nn.Module) -> None:
    """Make each layer add one to a state that starts at zero, so that a captured state holds its own tap."""
    for name, tensor in model.state_dict().items():
        adds_one = type(model.get_submodule(name.rpartition(".")[0])).__name__.startswith(("GemmaRMS", "Gemma3RMS"))
        tensor.fill_(1 if ("norm" in name and not adds_one) or "layer_scalar" in name else 0)
    for name, module in model.named_modules():
        kind = name.rpartition(".")[2]
        if kind in ("mlp", "block_sparse_moe", "linear_attn", "self_attn", "attn"):
            returns_weights = "attn" in kind and hasattr(module, "attention_dropout")  # as in transformers
            module.forward = partial(_constant, int("attn" not in kind), returns_weights)


def _constant(value: int, in_pair: bool, *tensors, **named):
    states = (item for item in (*tensors, *named.values()) if torch.is_tensor(item) and item.is_floating_point())
    output = torch.full_like(next(states), value)
    return (output, None) if in_pair else output


def judged_capture(states) -> dict:
    """States that do not count up are not those of the residual stream."""
    values = torch.cat(list(states), -1) if isinstance(states, list | tuple) else states
    taps = [round(float(part.float().mean())) for part in values.split(64, -1)]
    return {"verdict": "fails" if len(taps) != 3 else "ok" if len({*taps}) == 3 else "degrades", "taps": taps}
