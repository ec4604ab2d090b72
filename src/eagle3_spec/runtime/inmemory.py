"""A module or a state dict as a Source: a safetensors file whose bytes are read from the tensors on demand."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate

import torch
from torch import Tensor

from eagle3_spec.errors import UsageError
from eagle3_spec.io.containers.safetensors import aligned_order, header_bytes
from eagle3_spec.io.locate import CONFIG, WEIGHTS
from eagle3_spec.io.sources.base import CHUNK_BYTES, Source
from eagle3_spec.spec.tensors.stored import TORCH_NAMES, StoredTensor
from eagle3_spec.spec.tensors.table import HEAD
from eagle3_spec.wording import clip, listing

_CODES = {f"torch.{name}": code for code, name in TORCH_NAMES.items()}
# What DDP, DeepSpeed, torch.compile, FSDP, activation checkpointing and Lightning put into a name.
_WRAPPERS = re.compile(
    r"(?:^|(?<=\.))(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."
)
# SpecForge trains a module that holds the draft under this name.
_HOLDER = re.compile(r"(?:.*\.)?draft_model\.")
_GATHER = (
    "Gather the full state dict on every rank first, as for saving, and pass that on one rank. For FSDP, call "
    "torch.distributed.checkpoint.state_dict.get_model_state_dict with full_state_dict=True."
)


def draft_tensors(weights: object) -> dict[str, Tensor]:
    """The draft's tensors, under the names that the unwrapped draft would save."""
    state = _state_of(weights) if isinstance(weights, torch.nn.Module) else weights
    if not isinstance(state, Mapping):
        raise UsageError(f"weights must be a torch module or a state dict, not a {type(weights).__name__}.")
    if inner := [repr(key) for key, value in state.items() if isinstance(value, Mapping) and not _is_extra(str(key))]:
        raise UsageError(f"weights holds dictionaries, under {listing(inner)}. Pass the one that is the state dict.")
    tensors: dict[str, Tensor] = {}
    is_held = any(_HOLDER.match(str(key)) for key in state)
    for key, value in ((str(key), value) for key, value in state.items()):
        if _is_extra(key) or (is_held and not _HOLDER.match(key)):
            continue
        if (name := _WRAPPERS.sub("", _HOLDER.sub("", key, 1) if is_held else key)) in tensors:
            raise UsageError(f"weights holds {clip(name)} twice, under different prefixes. Pass one draft's tensors.")
        tensors[name] = _whole(clip(key), value)
    if not tensors:
        raise UsageError(f"weights holds no tensors. Under FSDP, only rank 0 may have got them. {_GATHER}")
    # A draft's own "model." never covers the head. One that covers everything is a wrapper's, as in Lightning.
    is_wrapped = f"model.{HEAD}" in tensors and all(name.startswith("model.") for name in tensors)
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()} if is_wrapped else tensors


def _is_extra(key: str) -> bool:
    return key.endswith("_extra_state")


def _state_of(module: torch.nn.Module) -> dict[str, object]:
    # Its state_dict() waits for the other ranks, and would hang a hook that runs on one.
    if any(type(part).__name__ == "FullyShardedDataParallel" for part in module.modules()):
        raise UsageError(f"The module is sharded by FSDP. {_GATHER}")
    unsaved = [name for part in module.modules() for name in getattr(part, "_keys_to_ignore_on_save", None) or ()]
    state = module.state_dict(keep_vars=True)
    return {key: value for key, value in state.items() if not any(f".{key}".endswith(f".{name}") for name in unsaved)}


def _whole(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise UsageError(f"In weights, {name} is a {type(value).__name__}, and not a torch tensor. Remove it.")
    if torch.nn.parameter.is_lazy(value):
        raise UsageError(f"{name} has not been initialised. Run the module once, or load its weights.")
    if value.is_meta:
        raise UsageError(
            f"{name} is on the meta device, so it has no values. Load the weights, or pass the config alone."
        )
    # DeepSpeed's ZeRO-3 leaves an empty tensor in a parameter's place.
    is_sharded = type(value).__name__ in ("DTensor", "ShardedTensor") or "_flat_param" in name or value.shape == (0,)
    if is_sharded:
        raise UsageError(f"{name} is sharded, so this process holds only a part of it. {_GATHER}")
    if str(value.dtype) not in _CODES or value.layout != torch.strided:
        raise UsageError(f"{name} is a {value.layout} tensor of {value.dtype}, which safetensors cannot store.")
    last = value.storage_offset() + sum(
        (size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True)
    )
    if value.numel() and value.untyped_storage().nbytes() < (last + 1) * value.itemsize:
        raise UsageError(f"The memory of {name} has been freed, as FSDP and offloading do between steps. {_GATHER}")
    return value.detach()


class TensorSource(Source):
    def __init__(self, config: bytes, tensors: dict[str, Tensor]) -> None:
        described = [StoredTensor(name, _CODES[str(t.dtype)], tuple(t.shape), "", 0) for name, t in tensors.items()]
        ordered = aligned_order(sorted(described, key=lambda item: item.name))
        header = torch.frombuffer(bytearray(header_bytes(ordered, {"format": "pt"})), dtype=torch.uint8)
        self._config, self._parts = config, [header, *(tensors[item.name] for item in ordered)]
        self._starts = [0, *accumulate(part.nbytes for part in self._parts)]

    @property
    def names(self) -> list[str]:
        return [CONFIG, WEIGHTS]

    def size(self, name: str) -> int:
        return len(self._config) if name == CONFIG else self._starts[-1]

    def read(self, name: str, start: int, length: int) -> bytes:
        if name == CONFIG:
            return self._config[start : start + length]
        return b"".join(self._pieces(start, start + length))

    def chunks(self, name: str, start: int, stop: int) -> Iterator[memoryview]:
        return (self.buffer(name, at, min(CHUNK_BYTES, stop - at)) for at in range(start, stop, CHUNK_BYTES))

    def buffer(self, name: str, start: int, length: int) -> memoryview:
        pieces = list(self._pieces(start, start + length)) if name == WEIGHTS else []
        return pieces[0] if len(pieces) == 1 else super().buffer(name, start, length)

    def _pieces(self, start: int, stop: int) -> Iterator[memoryview]:
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            base, end = self._starts[index], min(stop, self._starts[index + 1])
            yield _bytes_of(self._parts[index], start - base, end - base)
            start = end


def _bytes_of(tensor: Tensor, start: int, stop: int) -> memoryview:
    """A view, if the tensor is contiguous and on the CPU. Otherwise only the rows that hold these bytes are copied."""
    rows = tensor.view(-1) if tensor.is_contiguous() else tensor
    row_bytes = rows.nbytes // len(rows)
    first = start // row_bytes
    part = rows[first : -(-stop // row_bytes)]
    if not (part.is_cpu and part.stride() == (1,)):
        part = torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part).view(-1)
    return part.view(torch.uint8).numpy().data[start - first * row_bytes : stop - first * row_bytes]
