"""The quantisation schemes that are supported, and what each one requires of a stored matrix.

The requirements come from the quantisation classes of vLLM and SGLang, and from compressed-tensors.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.tensor_names import WEIGHT_SCALES, is_scale
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.packed import (
    NVFP4,
    NVFP4_GROUP,
    PACKED_INTEGERS,
    UNPACKED_INT8,
    Tensors,
    nvfp4_group,
    weight_groups,
)
from eagle3_spec.spec.tensors.stored import FLOATS, FP8, StoredTensor
from eagle3_spec.wording import show

FLOAT8 = "FP8"
COMPRESSED_TENSORS = "compressed-tensors"
_MODELOPT_METHODS = ("modelopt", "modelopt_fp8", "modelopt_fp4")
# These methods store special tensors, such as qweight. So they did not produce a matrix that we can read.
_WITH_SPECIAL_TENSORS = ("gptq", "gptq_marlin", "awq", "awq_marlin", "bitsandbytes", "auto-round", "mxfp4")
# These methods always quantise some weights, so they did not produce a checkpoint of plain floats.
_ALWAYS_QUANTISED = (*_MODELOPT_METHODS, "fp8", "fbgemm_fp8", "w4afp8", "w8a8_int8", "w8a8_fp8", "quark")
_UNPACKED_FORMATS = {"int-quantized", "float-quantized", "naive-quantized"}
_STRATEGIES = {
    FLOAT8: ("tensor", "channel", "block"),
    "INT4": ("channel", "group"),
    "INT8": ("channel", "group"),
    UNPACKED_INT8: ("tensor", "channel"),
}
# The stored type for each (type, num_bits, format) in a compressed-tensors config.
_STORED_TYPES = {
    ("float", 8, "float-quantized"): FLOAT8,
    ("float", 8, "naive-quantized"): FLOAT8,
    ("int", 4, "pack-quantized"): "INT4",
    ("int", 8, "pack-quantized"): "INT8",
    ("int", 8, "int-quantized"): UNPACKED_INT8,
}


@dataclass(frozen=True)
class Scheme:
    """One way of quantising matrices, as a config describes it. A config may have several."""

    stored_type: str
    strategy: str | None = None
    """What one scale covers: tensor, channel, group or block. None if the config does not say."""
    group_size: int | None = None
    has_zero_points: bool = False
    has_input_scale: bool | None = False
    """Whether the activations have a calibrated scale. None if the engines accept such a scale but do not need it."""
    has_input_zero_point: bool = False


class _Unsupported(Exception):
    """An exception whose message names the part of the quantisation config that is not supported."""


def unsupported_scheme(settings: Mapping[str, Any]) -> str | None:
    """Describe the part of a quantisation config that is not supported, if there is one."""
    try:
        list(_read_schemes(settings))
    except _Unsupported as error:
        return str(error)
    return None


def _read_schemes(settings: Mapping[str, Any]) -> Iterator[Scheme]:
    method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else None)
    if method == "fp8":
        if (activations := settings.get("activation_scheme")) not in ("static", "dynamic", None):
            raise _Unsupported(f"the activation_scheme {show(activations)}")
        yield Scheme(FLOAT8, has_input_scale=None if activations is None else activations == "static")
    elif method in _MODELOPT_METHODS:
        yield _modelopt_scheme(settings)
    elif method == COMPRESSED_TENSORS:
        yield from _compressed_tensors_schemes(settings)
    elif settings:
        raise _Unsupported(f"the quant_method {show(method)}" if method else "no quant_method")


def _modelopt_scheme(settings: Mapping[str, Any]) -> Scheme:
    groups = weight_groups(settings)
    is_weight_only = bool(groups) and not any(group.get("input_activations") for group in groups)
    by_algorithm = {
        "FP8": Scheme(FLOAT8, "tensor", has_input_scale=True),
        "FP8_PER_CHANNEL_PER_TOKEN": Scheme(FLOAT8, "channel"),
        "FP8_PB_WO": Scheme(FLOAT8, "block"),
        "NVFP4": Scheme(NVFP4, "group", nvfp4_group(settings), has_input_scale=None if is_weight_only else True),
        "W4A16_NVFP4": Scheme(NVFP4, "group", nvfp4_group(settings), has_input_scale=None),
    }
    if (name := str(settings.get("quant_algo")).upper()) not in by_algorithm:
        raise _Unsupported(f"ModelOpt's quant_algo {show(settings.get('quant_algo'))}")
    return by_algorithm[name]


def _compressed_tensors_schemes(settings: Mapping[str, Any]) -> Iterator[Scheme]:
    sparsity = settings.get("sparsity_config")
    if settings.get("transform_config"):
        raise _Unsupported("a transform_config")
    if isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
        raise _Unsupported(f"the sparsity format {show(sparsity['format'])}")
    if not (groups := weight_groups(settings)):
        raise _Unsupported("no config_groups that quantise weights")
    return (_group_scheme(group, str(group.get("format") or settings.get("format"))) for group in groups)


def _group_scheme(group: Mapping[str, Any], storage_format: str) -> Scheme:
    """Read one of the config_groups of a compressed-tensors config."""
    weights = group["weights"]
    inputs = group.get("input_activations") or {}
    number_type = str(weights.get("type", "int"))
    bits = weights.get("num_bits", 8)
    stored_type = _STORED_TYPES.get((number_type, bits, storage_format)) if type(bits) is int else None
    if stored_type is None:
        raise _Unsupported(f"{show(bits)}-bit {show(number_type)} weights in the format {show(storage_format)}")
    strategy = _strategy(weights)
    size = weights.get("group_size")
    is_symmetric = weights.get("symmetric", True) is True
    if strategy not in _STRATEGIES[stored_type] or (strategy == "group" and not (type(size) is int and size > 0)):
        raise _Unsupported(f"{stored_type} weights with the strategy {show(strategy)} and the group_size {show(size)}")
    if not is_symmetric and stored_type in (FLOAT8, UNPACKED_INT8):
        raise _Unsupported(f"{stored_type} weights that are not symmetric")
    if group.get("output_activations") or weights.get("dynamic") or weights.get("actorder") in ("group", "dynamic"):
        raise _Unsupported("quantised outputs, dynamic weights or reordered groups")
    _check_activations(stored_type, number_type, inputs)
    is_static = bool(inputs) and not inputs.get("dynamic")
    return Scheme(
        stored_type,
        strategy,
        size,
        has_zero_points=not is_symmetric,
        has_input_scale=is_static,
        has_input_zero_point=is_static and inputs.get("symmetric") is False,
    )


def _strategy(arguments: Mapping[str, Any]) -> Any:
    """Return the strategy. If none is set, infer it from the group size, as compressed-tensors does."""
    size = arguments.get("group_size")
    if strategy := arguments.get("strategy"):
        return strategy
    if size is None:
        return "tensor"
    return "channel" if size == -1 else "group"


def _check_activations(stored_type: str, number_type: str, inputs: Any) -> None:
    """Raise `_Unsupported` unless the engines can run these weights with these activations.

    Packed integers need unquantised activations, and int8 weights need int8 activations. FP8 weights work with FP8 or
    unquantised activations.
    """
    if not inputs and stored_type != UNPACKED_INT8:
        return
    if isinstance(inputs, dict) and stored_type in (FLOAT8, UNPACKED_INT8):
        strategies = ("token", "tensor", "group") if inputs.get("dynamic") else ("tensor",)
        has_same_type = inputs.get("type", "int") == number_type and inputs.get("num_bits", 8) == 8
        if has_same_type and _strategy(inputs) in strategies:
            return
    raise _Unsupported(f"{stored_type} weights with the input_activations {show(inputs)}")


def contradicts_method(settings: Mapping[str, Any], tensors: Tensors) -> bool:
    """Return whether the tensors clearly were not quantised with the unsupported scheme that the config names.

    The usual cause is a config that was copied from a quantised target.
    """
    method = settings.get("quant_method")
    matrices = [tensor for tensor in tensors.values() if len(tensor.shape) > 1 and not is_scale(tensor.name)]
    if not matrices:
        return False
    if method in _WITH_SPECIAL_TENSORS:
        return all(tensor.dtype in FLOATS or tensor.is_quantised for tensor in matrices)
    has_packed_integers = any(tensor.dtype in PACKED_INTEGERS for tensor in matrices)
    formats = [str(group.get("format") or settings.get("format")) for group in weight_groups(settings)]
    if method == COMPRESSED_TENSORS and has_packed_integers and formats and set(formats) <= _UNPACKED_FORMATS:
        return True
    is_compressed = method == COMPRESSED_TENSORS and bool(formats) and settings.get("format") != "dense"
    is_plain = all(tensor.dtype in FLOATS for tensor in matrices) and not any(map(is_scale, tensors))
    return is_plain and (method in _ALWAYS_QUANTISED or is_compressed)


def scheme_mismatch(matrix: StoredTensor, tensors: Tensors, settings: Mapping[str, Any], where: str) -> str | None:
    """Describe how a quantised matrix contradicts the config, or return None if it does not.

    The text completes a sentence that starts with the matrix's name. `where` names the config key or file that holds
    the settings.
    """
    stored_type = FLOAT8 if matrix.dtype in FP8 else matrix.dtype
    if not settings:
        return f"is stored as {stored_type}, but the config has no quantization_config, so its scales would be ignored"
    try:
        configured = list(_read_schemes(settings))
    except _Unsupported:
        configured = []
    if not (candidates := [scheme for scheme in configured if scheme.stored_type == stored_type]):
        types = " and ".join(sorted({scheme.stored_type for scheme in configured}))
        described = f"{types} weights" if types else f"another format of {show(settings.get('quant_method'))}"
        return f"is stored as {stored_type}, but {where} describes {described}"
    problems = [next(_mismatches(scheme, matrix, tensors, where), None) for scheme in candidates]
    return None if None in problems else problems[0]


def _mismatches(scheme: Scheme, matrix: StoredTensor, tensors: Tensors, where: str) -> Iterator[str]:
    """Yield each way in which the stored scales of a matrix differ from what the scheme needs."""
    module = matrix.name.removesuffix("weight")
    scale = tensors.get(f"{module}weight_scale") if matrix.dtype in FP8 else next(iter(matrix.scales), None)
    if scale and not _fits_strategy(scheme, matrix, scale):  # other rules report a scale that is missing
        size = f" and the group_size {scheme.group_size}" if scheme.strategy == "group" else ""
        yield f"has scales of the shape {show(scale.shape)}, but {where} has the strategy {scheme.strategy}{size}"
    if matrix.dtype in FP8 and scheme.strategy and not scale and f"{module}weight_scale_inv" in tensors:
        yield f"has a weight_scale_inv, but the engines load only weight_scale for the scheme in {where}"
    # For each tensor: whether the scheme needs it, and how a message describes a scheme that does or does not.
    needs = {
        "weight_zero_point": (scheme.has_zero_points, "asymmetric weights", "symmetric weights"),
        "input_scale": (scheme.has_input_scale, "static activations", "activations that are dynamic or not quantised"),
        "input_zero_point": (scheme.has_input_zero_point, "asymmetric activations", "no asymmetric activations"),
    }
    for name, (is_needed, if_needed, if_not) in needs.items():
        is_stored = module + name in tensors
        if is_needed and not is_stored:
            yield f"has no {name}, but {where} describes {if_needed}, so the engines would leave it uninitialised"
        elif is_needed is False and is_stored and (scale or matrix.dtype in FP8):
            yield f"has a stored {name}, but {where} describes {if_not}, so the engines do not load it"


def _fits_strategy(scheme: Scheme, matrix: StoredTensor, scale: StoredTensor) -> bool:
    rows, columns = matrix.shape
    if scheme.strategy == "group":
        return scale.shape == (rows, math.ceil(columns / (scheme.group_size or NVFP4_GROUP)))
    if scheme.strategy == "block":  # the rule fp8-scales checks the block size
        return len(scale.shape) > 1
    return scheme.strategy is None or scale.elements == (rows if scheme.strategy == "channel" else 1)


def scale_of(layout: Layout, weight: str) -> StoredTensor | None:
    """Return an FP8 weight's scale. Despite its name, weight_scale_inv multiplies the weight, as weight_scale does."""
    names = (weight.removesuffix("weight") + suffix for suffix in WEIGHT_SCALES)
    return next((layout.scales[name] for name in names if name in layout.scales), None)


def block_shape(spec: DraftSpec, weight: tuple[int, ...], scale: tuple[int, ...]) -> tuple[int, int] | None:
    """Return the rows and columns that one scale covers, or None if the scale's shape does not match the weight's."""
    rows, columns = weight
    # ModelOpt stores block scales with four axes, and its config does not give the block size.
    if len(scale) == 4 and scale[1::2] == (1, 1) and all(scale):
        blocks = ((128, 128), (max(rows // scale[0], 1), max(columns // scale[2], 1)))
        return next((block for block in blocks if block_grid(block, weight) == scale[::2]), None)
    if spec.scale_block:
        return spec.scale_block if scale == block_grid(spec.scale_block, weight) else None
    if scale in ((rows,), (rows, 1)):
        return 1, columns
    return (rows, columns) if math.prod(scale) == 1 else None


def block_grid(block: tuple[int, int], weight: tuple[int, ...]) -> tuple[int, ...]:
    """Return the number of blocks along each axis of a weight."""
    return tuple(math.ceil(length / step) for length, step in zip(weight, block, strict=True))
