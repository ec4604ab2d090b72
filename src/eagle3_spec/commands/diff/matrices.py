"""A draft's tensors as rows of plain values, under the tensor table's names, however they are stored."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.io.arrays import tensor_bytes, tensor_chunks
from eagle3_spec.io.packed import Values, as_floats, unpack_rows
from eagle3_spec.io.sources.base import CHUNK_BYTES, Source
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.scales import block_grid, block_shape, scale_of
from eagle3_spec.spec.tensors.stored import BITS, FP8, StoredTensor
from eagle3_spec.spec.tensors.table import MAPS, unfused


@dataclass(frozen=True)
class Matrix:
    """A vector counts as one column."""

    source: Source
    tensor: StoredTensor
    shape: tuple[int, ...]
    first_row: int = 0
    """Where it starts in a fused tensor."""
    head_rows: int = 1
    """Above 1 for q and k in a GGUF, which reorders each head's rows. Only whole heads can then be read."""
    scale: tuple[StoredTensor, tuple[int, int]] | None = None
    """An FP8 weight's scale, and the rows and columns that each of its values covers."""

    @property
    def height(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def is_readable(self) -> bool:
        return bool(self.tensor.block) or (BITS[self.tensor.dtype] >= 8 and self.tensor.dtype not in ("C64", "F8_E8M0"))

    def rows(self, start: int, stop: int) -> Values:
        tensor, first, last = self.tensor, self.first_row + start, self.first_row + stop
        if tensor.block:
            values = unpack_rows(self.source, tensor, first, last)
        else:
            length = self.width * BITS[tensor.dtype] // 8
            values = as_floats(tensor.dtype, tensor_bytes(self.source, tensor, first * length, last * length))
        values = values.reshape(stop - start, self.width)
        if self.scale:
            values *= self._factors(*self.scale, first, last)
        if self.head_rows > 1:
            values = values.reshape(-1, self.head_rows // 2, 2, self.width).swapaxes(1, 2).reshape(values.shape)
        return values

    @property
    def is_plain_bfloat16(self) -> bool:
        return self.tensor.dtype == "BF16" and self.head_rows == 1

    def bfloat16_chunks(self, start: int, stop: int) -> Iterator[Values]:
        """The same rows as flat pieces in one array, which is twice as fast. Each is valid until the next comes."""
        first, last = (2 * (self.first_row + row) * self.width for row in (start, stop))
        wide = np.empty(CHUNK_BYTES // 2, np.uint32)
        for chunk in tensor_chunks(self.source, self.tensor, first, last):
            halves = np.frombuffer(chunk, "<u2")
            yield np.left_shift(halves, 16, dtype=np.uint32, out=wide[: len(halves)]).view(np.float32)

    def _factors(self, scale: StoredTensor, block: tuple[int, int], first: int, last: int) -> Values:
        indices, length = np.arange(first, last) // block[0], scale.nbytes // block_grid(block, self.tensor.shape)[0]
        raw = tensor_bytes(self.source, scale, indices[0] * length, (indices[-1] + 1) * length)
        grid = as_floats(scale.dtype, raw).reshape(indices[-1] + 1 - indices[0], -1)
        return np.asarray(grid[indices - indices[0]].repeat(block[1], 1)[:, : self.width], np.float32)


def matrices_of(draft: Checkpoint) -> dict[str, Matrix]:
    """Everything but the vocabulary maps, the scales, and the copies that the draft does not compute with."""
    layout = draft.layout
    used = (name for name in layout.tensors if name not in MAPS and layout.table[name].used)
    known = dict(pair for name in used for pair in _parts(draft.source, layout, name))
    return {
        layout.spec.names.split(item.name).canonical: Matrix(draft.source, item, item.shape) for item in layout.unknown
    } | known


def _parts(source: Source, layout: Layout, name: str) -> Iterator[tuple[str, Matrix]]:
    tensor, spec = layout.tensors[name], layout.spec
    whole = Matrix(source, tensor, tensor.shape)
    if not layout.fits(name):
        yield name, whole
        return
    scale = scale_of(layout, name) if tensor.dtype in FP8 and len(tensor.shape) == 2 else None
    if scale and (block := block_shape(spec, tensor.shape, scale.shape)):
        whole = replace(whole, scale=(scale, block))
    if (
        spec.trainer_format.interleaved_qk
        and name.endswith(("q_proj.weight", "k_proj.weight"))
        and spec.head_dim % 2 == 0
    ):
        whole = replace(whole, head_rows=spec.head_dim)
    for part, rows in unfused(spec, name, whole.height):
        yield part, replace(whole, shape=(len(rows), *tensor.shape[1:]), first_row=rows.start)
