"""Read a checkpoint's tensors into a state dict."""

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

_VALUES_AT_ONCE = 2**20


def stored_dtype(layout: Layout) -> torch.dtype:
    """Return the dtype that most of the weights have. Computing in that dtype avoids converted copies."""
    sizes: Counter[str] = Counter()
    for tensor in layout.tensors.values():
        # A quantised GGUF has float32 norms, but unpacking its matrices to float32 would take twice the memory.
        if tensor.dtype in GGUF_SCALES:
            sizes["bfloat16"] += tensor.elements
        elif tensor.dtype in FLOATS:
            sizes[tensor.type_name] += tensor.elements
    dtype: torch.dtype = getattr(torch, sizes.most_common(1)[0][0] if sizes else "bfloat16")
    return dtype


def read_tensor(source: Source, tensor: StoredTensor) -> Tensor:
    """Read one tensor by its byte range. A .bin file is read the same way, so no pickle is ever loaded."""
    raw = torch.frombuffer(source.buffer(tensor.file, tensor.offset, tensor.span), dtype=torch.uint8)
    dtype = getattr(torch, tensor.type_name)
    flat = (raw.clone() if raw.data_ptr() % dtype.itemsize else raw).view(dtype)  # cloning aligns the data
    return flat.view(tensor.shape) if tensor.strides is None else flat.as_strided(tensor.shape, tensor.strides)


def state_dict(
    source: Source, layout: Layout, device: torch.device, dtype: torch.dtype, unread: Collection[str]
) -> dict[str, Tensor]:
    """Return the tensors that the model uses, dequantised and with fused projections split.

    The tensors named in `unread` are left on the meta device, for `StreamedWeights` to read later.
    """
    state: dict[str, Tensor] = {}
    for name, stored in layout.tensors.items():
        if name == "t2d" or not layout.table[name].used:  # only training uses t2d
            continue
        if name in unread:
            state[name] = torch.empty(stored.shape, dtype=dtype, device="meta")
            continue
        tensor = _unpacked(source, stored, dtype) if stored.block else read_tensor(source, stored)
        tensor = _as_trained(layout.spec, name, tensor)
        if stored.dtype in FP8 and (scale := scale_of(layout, name)):
            block = block_shape(layout.spec, stored.shape, scale.shape)
            tensor = _scaled(tensor, read_tensor(source, scale), block)
        tensor = tensor.to(device, torch.int64 if name == "d2t" else dtype)
        state |= {part: tensor[rows.start : rows.stop] for part, rows in unfused(layout.spec, name, len(tensor))}
    return state


def _unpacked(source: Source, stored: StoredTensor, dtype: torch.dtype) -> Tensor:
    """Dequantise a packed matrix a few rows at a time, to avoid a float32 copy of the whole matrix."""
    result = torch.empty(stored.shape, dtype=dtype, device="cpu")
    step = max(_VALUES_AT_ONCE // stored.shape[1], 1)
    for start in range(0, len(result), step):
        stop = min(start + step, len(result))
        result[start:stop] = torch.from_numpy(unpack_rows(source, stored, start, stop))
    return result


def _as_trained(spec: DraftSpec, name: str, tensor: Tensor) -> Tensor:
    """Undo a converter's changes: absolute ids in d2t, and interleaved rows in q_proj and k_proj."""
    if name == "d2t" and spec.trainer_format.absolute_d2t:
        return tensor - torch.arange(len(tensor), device="cpu")
    if name.endswith(("q_proj.weight", "k_proj.weight")) and spec.trainer_format.interleaved_qk:
        return tensor.view(-1, spec.head_dim // 2, 2, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
    return tensor


def _scaled(weight: Tensor, scale: Tensor, block: tuple[int, int] | None) -> Tensor:
    """Multiply an FP8 matrix by its scales. Each scale covers one `block` of rows and columns."""
    rows, columns = weight.shape
    height, width = block or (rows, columns)
    grid = scale.float().reshape(block_grid((height, width), (rows, columns)))
    result = weight.float()
    for index, band in enumerate(torch.split(result, height)):
        band *= grid[index].repeat_interleave(width)[:columns]
    return result
