"""Multiply by large matrices straight from their files, so that the forward check on a CPU needs little memory."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from eagle3_spec.io.sources.base import Source
from eagle3_spec.runtime.state import stored_dtype
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, unfused

BAND_BYTES = 128 * 2**20


def streamable(source: Source, layout: Layout) -> list[str]:
    """Name the matrices that are larger than a band, and that lie in a file exactly as the model uses them."""
    spec, type_name = layout.spec, str(stored_dtype(layout)).removeprefix("torch.")

    def is_used_as_stored(name: str, tensor: StoredTensor) -> bool:
        is_permuted = spec.trainer_format.interleaved_qk and name.endswith(("q_proj.weight", "k_proj.weight"))
        is_fused = [part for part, _ in unfused(spec, name, tensor.shape[0])] != [name]
        return tensor.type_name == type_name and not (tensor.strides or is_permuted or is_fused)

    matrices = {name: item for name, item in layout.tensors.items() if len(item.shape) == 2 and name != EMBEDDING}
    large = (name for name, item in matrices.items() if item.nbytes > BAND_BYTES and source.path(item.file))
    return [name for name in large if layout.table[name].used and is_used_as_stored(name, matrices[name])]


class StreamedWeights(TorchFunctionMode):
    """Within this context, a linear layer whose weight was left on the meta device reads it in bands of rows."""

    def __init__(self, draft: nn.Module, source: Source, layout: Layout, names: Collection[str]) -> None:
        super().__init__()
        self._source = source
        self._stored = {id(draft.get_parameter(name)): layout.tensors[name] for name in names}
        row_bytes = (tensor.nbytes // tensor.shape[0] for tensor in self._stored.values())
        self._buffer = torch.empty(max([BAND_BYTES, *row_bytes]), dtype=torch.uint8, device="cpu")

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is nn.functional.linear and id(args[1]) in self._stored:
            return self._linear(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        stored, outputs = self._stored[id(weight)], []
        row_bytes = stored.nbytes // len(weight)
        step = len(self._buffer) // row_bytes
        for first in range(0, len(weight), step):
            rows = min(step, len(weight) - first)
            band = self._buffer[: rows * row_bytes]
            self._source.read_into(stored.file, stored.offset + first * row_bytes, band.numpy().data)
            own_bias = None if bias is None else bias[first : first + rows]
            outputs.append(nn.functional.linear(inputs, band.view(weight.dtype).view(rows, -1), own_bias))
        return torch.cat(outputs, -1)
