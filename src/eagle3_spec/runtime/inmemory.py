"""Present a torch module or a state dict as a safetensors file, so that it can be validated without being saved."""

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

_SAFETENSORS_DTYPES = {f"torch.{name}": code for code, name in TORCH_NAMES.items()}
# The prefixes that DDP, DeepSpeed, torch.compile, FSDP, activation checkpointing and Lightning add to tensor names.
_WRAPPER_PREFIXES = re.compile(
    r"(?:^|(?<=\.))(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."
)
# SpecForge's training module keeps the draft in an attribute named draft_model.
_SPECFORGE_PREFIX = re.compile(r"(?:.*\.)?draft_model\.")
_GATHER_HINT = (
    "Gather the full state dict on all ranks, as you would to save it, and then pass it on one rank. For FSDP, call "
    "torch.distributed.checkpoint.state_dict.get_model_state_dict with full_state_dict=True."
)


def draft_tensors(weights: object) -> dict[str, Tensor]:
    """Return the draft's tensors, with the prefixes of training wrappers removed from their names."""
    state = _state_dict_of(weights) if isinstance(weights, torch.nn.Module) else weights
    if not isinstance(state, Mapping):
        raise UsageError(f"weights must be a torch module or a state dict, not a {type(weights).__name__}.")
    entries = [(str(key), value) for key, value in state.items() if not str(key).endswith("_extra_state")]
    if nested := [repr(key) for key, value in entries if isinstance(value, Mapping)]:
        raise UsageError(f"weights has nested dictionaries under {listing(nested)}. Pass only the draft's state dict.")
    if any(_SPECFORGE_PREFIX.match(str(key)) for key in state):
        entries = [(key, value) for key, value in entries if _SPECFORGE_PREFIX.match(key)]
    tensors: dict[str, Tensor] = {}
    for key, value in entries:
        name = _WRAPPER_PREFIXES.sub("", _SPECFORGE_PREFIX.sub("", key, 1))
        if name in tensors:
            hint = "Pass the tensors of one draft only."
            raise UsageError(f"weights contains {clip(name)} twice, under different prefixes. {hint}")
        tensors[name] = _readable_tensor(clip(key), value)
    if not tensors:
        raise UsageError(f"weights has no tensors. With FSDP, only rank 0 may have received them. {_GATHER_HINT}")
    # A draft may prefix its layers with "model.", but never lm_head. If every name has the prefix, a wrapper added it.
    is_wrapped = f"model.{HEAD}" in tensors and all(name.startswith("model.") for name in tensors)
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()} if is_wrapped else tensors


def _state_dict_of(module: torch.nn.Module) -> dict[str, object]:
    """Return the entries of the module's state dict that transformers would save."""
    # FSDP's state_dict() waits for all ranks, so it would hang in a hook that runs on only one rank.
    if any(type(part).__name__ == "FullyShardedDataParallel" for part in module.modules()):
        raise UsageError(f"The module is sharded by FSDP. {_GATHER_HINT}")
    unsaved = [name for part in module.modules() for name in getattr(part, "_keys_to_ignore_on_save", None) or ()]
    state = module.state_dict(keep_vars=True)
    return {key: value for key, value in state.items() if not any(f".{key}".endswith(f".{name}") for name in unsaved)}


def _readable_tensor(name: str, value: object) -> Tensor:
    """Check that the value is a tensor whose data is all in this process, and return it detached."""
    if not isinstance(value, Tensor):
        raise UsageError(f"In weights, {name} is a {type(value).__name__}, not a torch tensor. Remove that entry.")
    if torch.nn.parameter.is_lazy(value):
        raise UsageError(f"{name} has not been initialised. Run the module once, or load its weights.")
    if value.is_meta:
        hint = "Load the weights, or pass only the config."
        raise UsageError(f"{name} is on the meta device, so it has no values. {hint}")
    # DeepSpeed's ZeRO-3 replaces each sharded parameter with an empty tensor.
    is_sharded = type(value).__name__ in ("DTensor", "ShardedTensor") or "_flat_param" in name or value.shape == (0,)
    if is_sharded:
        raise UsageError(f"{name} is sharded, so this process holds only a part of it. {_GATHER_HINT}")
    if str(value.dtype) not in _SAFETENSORS_DTYPES or value.layout != torch.strided:
        raise UsageError(f"{name} is a {value.layout} tensor of {value.dtype}, which safetensors cannot store.")
    extents = ((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    last_index = value.storage_offset() + sum(extents)
    if value.numel() and value.untyped_storage().nbytes() < (last_index + 1) * value.itemsize:
        problem = f"The memory of {name} has been freed, as FSDP and offloading do between steps."
        raise UsageError(f"{problem} {_GATHER_HINT}")
    return value.detach()


class TensorSource(Source):
    """A checkpoint with a config and one safetensors file, whose bytes are read from the tensors on demand."""

    def __init__(self, config: bytes, tensors: dict[str, Tensor]) -> None:
        described = [
            StoredTensor(name, _SAFETENSORS_DTYPES[str(t.dtype)], tuple(t.shape), "", 0) for name, t in tensors.items()
        ]
        ordered = aligned_order(sorted(described, key=lambda stored: stored.name))
        header = torch.frombuffer(bytearray(header_bytes(ordered, {"format": "pt"})), dtype=torch.uint8)
        self._config = config
        self._parts = [header, *(tensors[stored.name] for stored in ordered)]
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
        """Yield this byte range of the file, with one piece for each tensor that the range touches."""
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            base = self._starts[index]
            end = min(stop, self._starts[index + 1])
            yield _bytes_of(self._parts[index], start - base, end - base)
            start = end


def _bytes_of(tensor: Tensor, start: int, stop: int) -> memoryview:
    """Return a range of the tensor's bytes.

    A contiguous CPU tensor is not copied. For any other tensor, only the rows that contain the range are copied.
    """
    rows = tensor.view(-1) if tensor.is_contiguous() else tensor  # in a flat view, each element is a row
    row_bytes = rows.nbytes // len(rows)
    first = start // row_bytes
    part = rows[first : -(-stop // row_bytes)]
    if not (part.is_cpu and part.stride() == (1,)):
        part = torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part).view(-1)
    return part.view(torch.uint8).numpy().data[start - first * row_bytes : stop - first * row_bytes]
