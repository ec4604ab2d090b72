"""Recognise packed matrices: ModelOpt's NVFP4, and the INT4 and INT8 formats of compressed-tensors."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from eagle3_spec.spec.tensors.stored import FLOATS, StoredTensor
from eagle3_spec.wording import show

Tensors = Mapping[str, StoredTensor]
ReadShape = Callable[[StoredTensor], tuple[int, ...] | None]
"""A function that reads the contents of a weight_shape tensor."""

NVFP4 = "NVFP4"
NVFP4_GROUP = 16
UNPACKED_INT8 = "scaled int8"
"""Plain int8 values with a scale, as opposed to "INT8", which is packed into int32."""
PACKED_INTEGERS = {"INT4": 4, "INT8": 8}
"""The bits per value. A value is stored unsigned, offset by 2**(bits − 1). An int32 is filled from its low bits."""
INTEGER_BITS = PACKED_INTEGERS | {UNPACKED_INT8: 8}
LARGEST_LEVEL = {NVFP4: 6} | {packed_type: 2 ** (bits - 1) for packed_type, bits in INTEGER_BITS.items()}
"""The largest magnitude that a value of each type can have before it is scaled."""
_BLOCKS = {NVFP4: (2, 1), "INT4": (2, 1), "INT8": (1, 1), UNPACKED_INT8: (1, 1)}
"""The `StoredTensor.block` of each type: a number of values, and the number of bytes that hold them."""


def weight_groups(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the config_groups of a compressed-tensors config that quantise weights."""
    groups = settings.get("config_groups")
    candidates = groups.values() if isinstance(groups, dict) else ()
    return [group for group in candidates if isinstance(group, dict) and isinstance(group.get("weights"), dict)]


def as_matrices(tensors: Tensors, settings: Mapping[str, Any], read_shape: ReadShape) -> dict[str, StoredTensor]:
    """Return the tensors, with each packed tensor given the name and the shape of the matrix that it encodes."""
    converted = (_as_matrix(tensor, tensors, settings, read_shape) or tensor for tensor in tensors.values())
    return {tensor.name: tensor for tensor in converted}


def _as_matrix(
    tensor: StoredTensor, tensors: Tensors, settings: Mapping[str, Any], read_shape: ReadShape
) -> StoredTensor | None:
    """Return the matrix that a packed tensor encodes, or None if the tensor is not in a known packed format."""
    name = tensor.name.removesuffix("_packed")
    if len(tensor.shape) != 2 or not name.endswith(".weight") or not all(tensor.shape) or tensor.strides:
        return None
    rows, columns = tensor.shape
    if name != tensor.name and tensor.dtype == "I32" and name not in tensors:
        weight_shape = read_shape(tensors[f"{name}_shape"]) if f"{name}_shape" in tensors else None
        if (bits := _bits_per_value(columns, weight_shape, settings)) is None:
            return None
        packed_type = f"INT{bits}"
        columns = columns * 32 // bits
    elif name == tensor.name and tensor.dtype == "U8" and (f"{name}_scale_2" in tensors or is_nvfp4(settings)):
        packed_type = NVFP4
        columns *= 2
    elif name == tensor.name and tensor.dtype == "I8" and settings.get("quant_method") == "compressed-tensors":
        packed_type = UNPACKED_INT8
    else:
        return None
    matrix = replace(tensor, name=name, dtype=packed_type, shape=(rows, columns), block=_BLOCKS[packed_type])
    if any(scale_mismatches(matrix, tensors)):
        return matrix
    suffixes = ("scale", "scale_2") if packed_type == NVFP4 else ("scale", "zero_point")
    scales = (tensors.get(f"{name}_{suffix}") for suffix in suffixes)
    return replace(matrix, scales=tuple(filter(None, scales)))


def is_nvfp4(settings: Mapping[str, Any]) -> bool:
    return str(settings.get("quant_algo")).upper().endswith("NVFP4")


def nvfp4_group(settings: Mapping[str, Any]) -> int:
    """Return the number of NVFP4 values that share one scale."""
    sizes = [part.get("group_size") for part in (settings, *(group["weights"] for group in weight_groups(settings)))]
    return next((size for size in sizes if type(size) is int and size > 0), NVFP4_GROUP)


def _bits_per_value(
    int32_columns: int, weight_shape: tuple[int, ...] | None, settings: Mapping[str, Any]
) -> int | None:
    """Return 4 or 8, from the matrix's weight_shape or else from the config.

    Return None for any other number of bits, and if the rows are padded.
    """
    width = weight_shape[-1] if weight_shape else 0
    if possible := [bits for bits in (4, 8) if math.ceil(width * bits / 32) == int32_columns]:
        unpadded = (bits for bits in possible if width * bits == 32 * int32_columns)
        return next(unpadded, None)
    configured = [group["weights"].get("num_bits") for group in weight_groups(settings)]
    return next((bits for bits in (4, 8) if bits in configured), None)


def scale_mismatches(matrix: StoredTensor, tensors: Tensors) -> Iterator[tuple[str, str]]:
    """Yield (tensor name, rest of a sentence) for each scale of a packed matrix that is missing or does not match."""
    rows, columns = matrix.shape
    name = f"{matrix.name}_scale"
    if (scale := tensors.get(name)) is None:
        yield name, "is missing"
    elif matrix.dtype == NVFP4:
        yield from _check_scale(scale, ("F8_E4M3",), (rows, math.ceil(columns / NVFP4_GROUP)))
        if global_scale := tensors.get(f"{name}_2"):
            yield from _check_scale(global_scale, FLOATS, (), (1,))
        else:
            yield f"{name}_2", "is missing"
    else:
        # The scale's own width gives the number of groups in a row, if that width divides the matrix's columns.
        groups = scale.shape[-1] if scale.shape and scale.shape[-1] and columns % scale.shape[-1] == 0 else 1
        yield from _check_scale(scale, FLOATS, (rows, groups), (1,), ())
        if zero_point := tensors.get(f"{matrix.name}_zero_point"):
            is_packed = matrix.dtype in PACKED_INTEGERS and zero_point.dtype != "I8"
            height = math.ceil(rows * INTEGER_BITS[matrix.dtype] / 32)
            yield from _check_scale(zero_point, ("I32", "I8"), (height, groups) if is_packed else scale.shape)


def _check_scale(tensor: StoredTensor, types: Collection[str], *shapes: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    if tensor.shape not in shapes or tensor.strides:
        yield tensor.name, f"has the shape {show(tensor.shape)}, but should have {show(shapes[0])}"
    elif tensor.dtype not in types:
        yield tensor.name, f"is stored as {tensor.type_name}, but should be {next(iter(types))}"
