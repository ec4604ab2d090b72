"""Packed matrices in a checkpoint: ModelOpt's NVFP4, and the INT4 and INT8 of compressed-tensors."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from eagle3_spec.spec.tensors.stored import FLOATS, StoredTensor
from eagle3_spec.wording import show

Tensors = Mapping[str, StoredTensor]
ReadShape = Callable[[StoredTensor], tuple[int, ...] | None]

NVFP4, SIGNED_INT8, NVFP4_GROUP = "NVFP4", "scaled int8", 16
PACKED_INTEGERS = {"INT4": 4, "INT8": 8}
"""Each is stored with half its range added, from the low bits of an int32 up."""
INTEGER_BITS = PACKED_INTEGERS | {SIGNED_INT8: 8}
LARGEST_LEVEL = {NVFP4: 6} | {kind: 2 ** (bits - 1) for kind, bits in INTEGER_BITS.items()}
_BLOCKS = {NVFP4: (2, 1), "INT4": (2, 1), "INT8": (1, 1), SIGNED_INT8: (1, 1)}


def schemes(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The groups of a compressed-tensors config that quantise weights."""
    groups = settings.get("config_groups")
    listed = groups.values() if isinstance(groups, dict) else ()
    return [group for group in listed if isinstance(group, dict) and isinstance(group.get("weights"), dict)]


def as_matrices(tensors: Tensors, settings: Mapping[str, Any], read_shape: ReadShape) -> dict[str, StoredTensor]:
    """The tensors, with each packed one under its matrix's name and shape."""
    found = (_as_matrix(tensor, tensors, settings, read_shape) or tensor for tensor in tensors.values())
    return {tensor.name: tensor for tensor in found}


def _as_matrix(
    tensor: StoredTensor, tensors: Tensors, settings: Mapping[str, Any], read_shape: ReadShape
) -> StoredTensor | None:
    name = tensor.name.removesuffix("_packed")
    if len(tensor.shape) != 2 or not name.endswith(".weight") or not all(tensor.shape) or tensor.strides:
        return None
    rows, columns = tensor.shape
    if name != tensor.name and tensor.dtype == "I32" and name not in tensors:
        stated = read_shape(tensors[f"{name}_shape"]) if f"{name}_shape" in tensors else None
        if (bits := _bits(columns, stated, settings)) is None:
            return None
        kind, columns = f"INT{bits}", columns * 32 // bits
    elif name == tensor.name and tensor.dtype == "U8" and (f"{name}_scale_2" in tensors or is_nvfp4(settings)):
        kind, columns = NVFP4, 2 * columns
    elif name == tensor.name and tensor.dtype == "I8" and settings.get("quant_method") == "compressed-tensors":
        kind = SIGNED_INT8
    else:
        return None
    matrix = replace(tensor, name=name, dtype=kind, shape=(rows, columns), block=_BLOCKS[kind])
    parts = (tensors.get(f"{name}_{suffix}") for suffix in ("scale", "scale_2" if kind == NVFP4 else "zero_point"))
    return matrix if any(scale_faults(matrix, tensors)) else replace(matrix, scales=tuple(filter(None, parts)))


def is_nvfp4(settings: Mapping[str, Any]) -> bool:
    return str(settings.get("quant_algo")).upper().endswith("NVFP4")


def nvfp4_group(settings: Mapping[str, Any]) -> int:
    sizes = [item.get("group_size") for item in (settings, *(group["weights"] for group in schemes(settings)))]
    return next((size for size in sizes if type(size) is int and size > 0), NVFP4_GROUP)


def _bits(words: int, stated: tuple[int, ...] | None, settings: Mapping[str, Any]) -> int | None:
    """From the matrix's own weight_shape, or else from the config. None for other sizes, and for padded rows."""
    width = stated[-1] if stated else 0
    if fitting := [bits for bits in (4, 8) if math.ceil(width * bits / 32) == words]:
        return next((bits for bits in fitting if width * bits == 32 * words), None)
    listed = [group["weights"].get("num_bits") for group in schemes(settings)]
    return next((bits for bits in (4, 8) if bits in listed), None)


def scale_faults(matrix: StoredTensor, tensors: Tensors) -> Iterator[tuple[str, str]]:
    """Each of the matrix's scales that is missing or does not fit, and the rest of a sentence on it."""
    (rows, columns), name = matrix.shape, f"{matrix.name}_scale"
    if (scale := tensors.get(name)) is None:
        yield name, "is missing"
    elif matrix.dtype == NVFP4:
        yield from _expect(scale, ("F8_E4M3",), (rows, math.ceil(columns / NVFP4_GROUP)))
        second = tensors.get(f"{name}_2")
        yield from _expect(second, FLOATS, (), (1,)) if second else [(f"{name}_2", "is missing")]
    else:
        groups = scale.shape[-1] if scale.shape and scale.shape[-1] and columns % scale.shape[-1] == 0 else 1
        yield from _expect(scale, FLOATS, (rows, groups), (1,), ())
        if zero := tensors.get(f"{matrix.name}_zero_point"):
            is_packed = matrix.dtype in PACKED_INTEGERS and zero.dtype != "I8"
            height = math.ceil(rows * INTEGER_BITS[matrix.dtype] / 32)
            yield from _expect(zero, ("I32", "I8"), (height, groups) if is_packed else scale.shape)


def _expect(tensor: StoredTensor, types: Any, *shapes: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    if tensor.shape not in shapes or tensor.strides:
        yield tensor.name, f"has the shape {show(tensor.shape)}, not {show(shapes[0])}"
    elif tensor.dtype not in types:
        yield tensor.name, f"is stored as {tensor.type_name}, not as {next(iter(types))}"
