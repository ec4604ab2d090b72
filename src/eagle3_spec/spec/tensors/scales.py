"""The scales of FP8 weights."""

import math

from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.tensor_names import WEIGHT_SCALES
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.stored import StoredTensor


def scale_of(layout: Layout, weight: str) -> StoredTensor | None:
    """The weight's scale. Both weight_scale and weight_scale_inv are factors, in spite of the name."""
    names = (weight.removesuffix("weight") + suffix for suffix in WEIGHT_SCALES)
    return next((layout.scales[name] for name in names if name in layout.scales), None)


def block_shape(spec: DraftSpec, weight: tuple[int, ...], scale: tuple[int, ...]) -> tuple[int, int] | None:
    """The rows and columns that one scale covers, or None if the scale does not fit the weight."""
    rows, columns = weight
    if len(scale) == 4 and scale[1::2] == (1, 1) and all(scale):  # ModelOpt's blocks, which its config does not size
        blocks = ((128, 128), (max(rows // scale[0], 1), max(columns // scale[2], 1)))
        return next((block for block in blocks if block_grid(block, weight) == scale[::2]), None)
    if spec.scale_block:
        return spec.scale_block if scale == block_grid(spec.scale_block, weight) else None
    if scale in ((rows,), (rows, 1)):
        return 1, columns
    return (rows, columns) if math.prod(scale) == 1 else None


def block_grid(block: tuple[int, int], weight: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.ceil(length / step) for length, step in zip(weight, block, strict=True))
