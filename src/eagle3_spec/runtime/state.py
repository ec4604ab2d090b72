"""A checkpoint's tensors as a state dict. They stay views of the mapped file unless they must change."""

import mmap
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from eagle3_spec.io.source import Source
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.layout import Layout
from eagle3_spec.spec.names import layer_of
from eagle3_spec.spec.scales import block_shape, scale_of
from eagle3_spec.spec.tensors import FLOATS, FP8, StoredTensor


def stored_dtype(layout: Layout) -> torch.dtype:
    """The type that most of the weights have, so that they need no converted copy."""
    sizes: Counter[str] = Counter()
    for tensor in layout.tensors.values():
        if tensor.dtype in FLOATS:
            sizes[tensor.type_name] += tensor.elements
    dtype: torch.dtype = getattr(torch, sizes.most_common(1)[0][0] if sizes else "bfloat16")
    return dtype


def tensor_reader(source: Source) -> Callable[[StoredTensor], Tensor]:
    @cache
    def opened(file: str) -> Any:
        if file.endswith(".safetensors"):  # through the library that the engines use
            return safe_open(source.path(file), framework="pt")
        with source.path(file).open("rb") as stream:  # never through torch.load
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)

    def read(tensor: StoredTensor) -> Tensor:
        if tensor.file.endswith(".safetensors"):
            loaded: Tensor = opened(tensor.file).get_tensor(tensor.name)
            return loaded
        raw = torch.frombuffer(opened(tensor.file), dtype=torch.uint8, count=tensor.span, offset=tensor.offset)
        flat = raw.view(getattr(torch, tensor.type_name))
        return flat.view(tensor.shape) if tensor.strides is None else flat.as_strided(tensor.shape, tensor.strides)

    return read


def state_dict(source: Source, layout: Layout, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    read = tensor_reader(source)
    state: dict[str, Tensor] = {}
    for name, stored in layout.tensors.items():
        if name == "t2d" or not layout.table[name].used:  # t2d serves training only
            continue
        tensor = read(stored)
        if stored.dtype in FP8 and (scale := scale_of(layout, name)):
            tensor = _dequantised(tensor, read(scale), block_shape(layout.spec, stored.shape, scale.shape))
        tensor = tensor.to(device, torch.int64 if name == "d2t" else dtype)
        state.update(_module_names(layout.spec, name, tensor))
    return state


def _dequantised(weight: Tensor, scale: Tensor, block: tuple[int, int] | None) -> Tensor:
    rows, columns = weight.shape
    height, width = block or (rows, columns)
    grid = scale.float().reshape(-(-rows // height), -(-columns // width))
    result = weight.float()
    for index, band in enumerate(torch.split(result, height)):
        band *= grid[index].repeat_interleave(width)[:columns]
    return result


def _module_names(spec: DraftSpec, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Split fused projections, and give a later layer's one norm its one name."""
    if ".qkv_proj." in name:
        keys = spec.num_key_value_heads * spec.head_dim
        parts = tensor.tensor_split([len(tensor) - 2 * keys, len(tensor) - keys])
        yield from ((name.replace("qkv", part), piece) for part, piece in zip("qkv", parts, strict=True))
    elif ".gate_up_proj." in name:
        halves = zip(("gate", "up"), tensor.chunk(2), strict=True)
        yield from ((name.replace("gate_up", part), piece) for part, piece in halves)
    else:
        yield name.replace("hidden_norm", "input_layernorm") if layer_of(name) else name, tensor
