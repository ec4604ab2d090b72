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
    if fitting := [bits for bits in range(1, 9) if math.ceil(width * bits / 32) == words]:
        return next((bits for bits in fitting if bits in (4, 8) and width * bits == 32 * words), None)
    listed = [group["weights"].get("num_bits") for group in schemes(settings)]
    return next((bits for bits in (4, 8) if listed and listed == [bits] * len(listed)), None)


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


def config_faults(matrix: StoredTensor, settings: Mapping[str, Any], where: str) -> Iterator[str]:
    """Where the quantiser's settings do not describe the matrix, as the rest of a sentence on it."""
    groups, stored = schemes(settings), f"is stored as {matrix.dtype}"
    if not settings:
        yield f"{stored}, but the config has no quantization_config"
    elif matrix.dtype == NVFP4:
        if "FP4" not in str(settings).upper():
            yield f"{stored}, but {where} does not name that format"
        elif matrix.scales and (size := nvfp4_group(settings)) != NVFP4_GROUP:
            yield f"has a scale for every {NVFP4_GROUP} values, but {where} has the group_size {size}"
    elif settings.get("quant_method") != "compressed-tensors" or not groups:
        yield f"{stored}, but {where} lacks the quant_method compressed-tensors or its config_groups"
    elif not (stated := [group["weights"] for group in groups if _has_format(group, settings, matrix.dtype)]):
        yield f"{stored}, which does not match num_bits, type or format in {where}"
    elif matrix.scales and not any(_describes(scheme, matrix) for scheme in stated):
        zeros = "with" if matrix.scales[1:] else "without"
        found = f"scales of the shape {show(matrix.scales[0].shape)} {zeros} zero points"
        yield f"has {found}, which does not match group_size or symmetric in {where}"


def _has_format(group: Mapping[str, Any], settings: Mapping[str, Any], kind: str) -> bool:
    weights, is_packed = group["weights"], (group.get("format") or settings.get("format")) == "pack-quantized"
    is_integer = weights.get("type", "int") == "int" and weights.get("num_bits") == INTEGER_BITS[kind]
    return is_integer and is_packed == (kind in PACKED_INTEGERS)


def _describes(scheme: Mapping[str, Any], matrix: StoredTensor) -> bool:
    scale, size = matrix.scales[0], scheme.get("group_size")
    groups = math.ceil(matrix.shape[1] / size) if type(size) is int and size > 0 else 1
    return (scale.shape or (1,))[-1] == groups and (scheme.get("symmetric") is not False or bool(matrix.scales[1:]))
