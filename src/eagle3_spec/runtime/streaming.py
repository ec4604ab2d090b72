"""Read large matrices from their files during the forward pass, so that the check needs little memory on a CPU."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from eagle3_spec.io.sources.base import Source
from eagle3_spec.runtime.device import dtype_name
from eagle3_spec.runtime.state import stored_dtype
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, unfused

BAND_BYTES = 128 * 2**20
"""The size of a band: the rows of a matrix that are read and multiplied at one time."""


def streamable(source: Source, layout: Layout) -> list[str]:
    """Return the names of the matrices that are larger than a band and can be used without any conversion."""
    spec = layout.spec
    type_name = dtype_name(stored_dtype(layout))

    def is_used_as_stored(name: str, tensor: StoredTensor) -> bool:
        is_interleaved = spec.trainer_format.interleaved_qk and name.endswith(("q_proj.weight", "k_proj.weight"))
        is_fused = [part for part, _ in unfused(spec, name, tensor.shape[0])] != [name]
        return tensor.type_name == type_name and not (tensor.strides or is_interleaved or is_fused)

    names = []
    for name, tensor in layout.tensors.items():
        is_large_matrix = layout.table[name].kind == "matrix" and name != EMBEDDING and tensor.nbytes > BAND_BYTES
        if is_large_matrix and source.path(tensor.file) and layout.table[name].used and is_used_as_stored(name, tensor):
            names.append(name)
    return names


class StreamedWeights(TorchFunctionMode):
    """A context manager in which the linear layers with the given names read their weights one band at a time."""

    def __init__(self, draft: nn.Module, source: Source, layout: Layout, names: Collection[str]) -> None:
        super().__init__()
        self._source = source
        self._stored_by_id = {id(draft.get_parameter(name)): layout.tensors[name] for name in names}
        row_bytes = (tensor.nbytes // tensor.shape[0] for tensor in self._stored_by_id.values())
        self._buffer = torch.empty(max([BAND_BYTES, *row_bytes]), dtype=torch.uint8, device="cpu")

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is nn.functional.linear and id(args[1]) in self._stored_by_id:
            return self._linear(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        stored = self._stored_by_id[id(weight)]
        outputs = []
        row_bytes = stored.nbytes // len(weight)
        band_rows = len(self._buffer) // row_bytes
        for first in range(0, len(weight), band_rows):
            rows = min(band_rows, len(weight) - first)
            band = self._buffer[: rows * row_bytes]
            self._source.read_into(stored.file, stored.offset + first * row_bytes, band.numpy().data)
            band_bias = None if bias is None else bias[first : first + rows]
            outputs.append(nn.functional.linear(inputs, band.view(weight.dtype).view(rows, -1), band_bias))
        return torch.cat(outputs, -1)
