"""A checkpoint's tensors as a state dict."""

from collections import Counter
from collections.abc import Collection

import torch
from torch import Tensor

from eagle3_spec.io.packed import unpack_rows
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.schemes import block_grid, block_shape, scale_of
from eagle3_spec.spec.tensors.stored import FLOATS, FP8, GGUF_SCALES, StoredTensor
from eagle3_spec.spec.tensors.table import unfused

_BAND_VALUES = 2**20


def stored_dtype(layout: Layout) -> torch.dtype:
    """The type that most of the weights have, so that they need no converted copy."""
    sizes: Counter[str] = Counter()
    for tensor in layout.tensors.values():
        # A GGUF's norms are float32 whatever its matrices are, and its blocks would take twice the memory in that.
        if tensor.dtype in GGUF_SCALES:
            sizes["bfloat16"] += tensor.elements
        elif tensor.dtype in FLOATS:
            sizes[tensor.type_name] += tensor.elements
    dtype: torch.dtype = getattr(torch, sizes.most_common(1)[0][0] if sizes else "bfloat16")
    return dtype


def read_tensor(source: Source, tensor: StoredTensor) -> Tensor:
    """The container's reader has found the bytes, so no pickle is ever loaded."""
    raw = torch.frombuffer(source.buffer(tensor.file, tensor.offset, tensor.span), dtype=torch.uint8)
    dtype = getattr(torch, tensor.type_name)
    flat = (raw.clone() if raw.data_ptr() % dtype.itemsize else raw).view(dtype)  # a copy is aligned
    return flat.view(tensor.shape) if tensor.strides is None else flat.as_strided(tensor.shape, tensor.strides)


def state_dict(
    source: Source, layout: Layout, device: torch.device, dtype: torch.dtype, unread: Collection[str]
) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for name, stored in layout.tensors.items():
        if name == "t2d" or not layout.table[name].used:  # t2d serves training only
            continue
        if name in unread:
            state[name] = torch.empty(stored.shape, dtype=dtype, device="meta")
            continue
        tensor = _unpacked(source, stored, dtype) if stored.block else read_tensor(source, stored)
        tensor = _as_trained(layout.spec, name, tensor)
        if stored.dtype in FP8 and (scale := scale_of(layout, name)):
            block = block_shape(layout.spec, stored.shape, scale.shape)
            tensor = _dequantised(tensor, read_tensor(source, scale), block)
        tensor = tensor.to(device, torch.int64 if name == "d2t" else dtype)
        state |= {part: tensor[rows.start : rows.stop] for part, rows in unfused(layout.spec, name, len(tensor))}
    return state


def _unpacked(source: Source, stored: StoredTensor, dtype: torch.dtype) -> Tensor:
    """In bands, so that no float32 copy of the whole matrix is made."""
    result, step = torch.empty(stored.shape, dtype=dtype, device="cpu"), max(_BAND_VALUES // stored.shape[1], 1)
    for start in range(0, len(result), step):
        stop = min(start + step, len(result))
        result[start:stop] = torch.from_numpy(unpack_rows(source, stored, start, stop))
    return result


def _as_trained(spec: DraftSpec, name: str, tensor: Tensor) -> Tensor:
    """Undo what a converter has changed."""
    if name == "d2t" and spec.trainer_format.absolute_d2t:
        return tensor - torch.arange(len(tensor), device="cpu")
    if name.endswith(("q_proj.weight", "k_proj.weight")) and spec.trainer_format.interleaved_qk:
        return tensor.view(-1, spec.head_dim // 2, 2, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
    return tensor


def _dequantised(weight: Tensor, scale: Tensor, block: tuple[int, int] | None) -> Tensor:
    rows, columns = weight.shape
    height, width = block or (rows, columns)
    grid = scale.float().reshape(block_grid((height, width), (rows, columns)))
    result = weight.float()
    for index, band in enumerate(torch.split(result, height)):
        band *= grid[index].repeat_interleave(width)[:columns]
    return result
