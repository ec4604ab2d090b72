"""Rules about quantised weights, their scales, and the config that describes them."""

import math
from collections.abc import Iterator

from eagle3_spec.engines.issues import Effect
from eagle3_spec.engines.quantised import covers_every_layer, ignore_key, ignored_modules, is_ignored
from eagle3_spec.report.validation import Severity
from eagle3_spec.rules.context import Run
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.tensor_names import WEIGHT_SCALES, is_float_scale, layer_of
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.packed import LARGEST_LEVEL, PACKED_INTEGERS, scale_mismatches
from eagle3_spec.spec.tensors.schemes import block_grid, block_shape, scale_of, scheme_mismatch
from eagle3_spec.spec.tensors.stored import FLOAT16_MAX, FLOATS, FP8, GGUF_SCALES, StoredTensor
from eagle3_spec.wording import count, listing, names_are, show

FAMILY = Family("quantisation", keys=("quantization_config",))
_QUANTISE_AGAIN = "Quantise and export the draft again."
_CONFIG_PATH = ("quantization_config",)
_MAX_PLAUSIBLE_WEIGHT = 256  # trained weights stay far below this


def _fp8_matrices(layout: Layout) -> dict[str, StoredTensor]:
    return {name: tensor for name, tensor in layout.tensors.items() if tensor.dtype in FP8 and len(tensor.shape) == 2}


def _packed_matrices(layout: Layout) -> list[StoredTensor]:
    """Return the NVFP4, INT4 and INT8 matrices. GGUF types are left out, because their blocks include the scales."""
    return [tensor for tensor in layout.tensors.values() if tensor.block and tensor.dtype not in GGUF_SCALES]


def _packed_scales(run: Run) -> set[StoredTensor | None]:
    return {run.draft.tensors.get(f"{matrix.name}_scale") for matrix in _packed_matrices(run.draft.layout)}


@Rule("quantisation-config", FAMILY, "error", "structure", effect="degrades", also_in=("config",))
def quantisation_config(run: Run) -> Iterator[Problem]:
    """Checks that quantization_config matches the stored weights.

    Every scale and zero point that the quantisation scheme needs must be stored too.

    Why: The engines build their layers from the config. They silently cast the stored weights to fit, and leave any
    missing scales uninitialised.
    Fix: For a quantised draft, keep the settings that the quantiser wrote. For an unquantised draft, remove any
    settings that were copied from the target.
    """
    layout = run.complete_layout
    settings = run.draft.quantisation
    config_name = "quantization_config" if run.draft.parsed.flat.quantization_config else "hf_quant_config.json"
    if settings and not _fp8_matrices(layout) and not _packed_matrices(layout):
        method = settings.get("quant_method", "modelopt")
        message = f"{config_name} sets the method {show(method)}, but no weight is quantised."
        hint = f"Remove {config_name}. It was probably copied from the target, or left behind after dequantising."
        yield Problem(message, hint, _CONFIG_PATH)
    elif settings and covers_every_layer(settings):
        in_layers = (tensor for name, tensor in layout.tensors.items() if layer_of(name) is not None)
        if unquantised := [tensor.name for tensor in in_layers if len(tensor.shape) == 2 and not tensor.is_quantised]:
            message = (
                f"{config_name} applies to every matrix in the layers, but {names_are(unquantised)} not quantised."
            )
            yield Problem(message, _QUANTISE_AGAIN, _CONFIG_PATH, tensors=unquantised, effect="none")
    if mismatches := list(_config_mismatches(run, config_name)):
        (first, description), *others = mismatches
        more = f" The config does not match {count(len(others), 'other weight')} either." if others else ""
        hint = "Restore the settings that the quantiser wrote. If they are unchanged, quantise the draft again."
        names = [tensor.name for tensor, _ in mismatches]
        # Depending on the mismatch, an engine may crash on a packed matrix or misread it.
        effect: Effect | None = "unknown" if first.block else None
        yield Problem(f"{first.name} {description}.{more}", hint, _CONFIG_PATH, tensors=names, effect=effect)


def _config_mismatches(run: Run, config_name: str) -> Iterator[tuple[StoredTensor, str]]:
    """Yield each quantised matrix that does not match the config, with a clause to follow the matrix's name."""
    settings = run.draft.quantisation
    layout = run.draft.layout
    scales = {tensor.name: tensor for tensor in layout.scales.values()}
    # quantization_config lists the modules that must stay unquantised.
    ignored_names = {f"{layout.spec.names.split(name).canonical}.weight" for name in ignored_modules(settings)}
    for tensor in (*_fp8_matrices(layout).values(), *_packed_matrices(layout)):
        name = layout.spec.names.split(tensor.name).canonical
        # fc and lm_head are left to the engines' verdicts, because each engine has its own names for them.
        is_in_layer = layer_of(name) is not None
        if is_in_layer and (name in ignored_names or is_ignored(settings, tensor.name.removesuffix(".weight"))):
            yield tensor, f"is quantised, but {config_name} lists it under {ignore_key(settings)}"
        elif layout.fits(name) and (description := scheme_mismatch(tensor, scales, settings, config_name)):
            yield tensor, description


@Rule("fp8-scales", FAMILY, "error", "structure", effect="degrades", also_in=("tensors",))
def fp8_scales(run: Run) -> Iterator[Problem]:
    """Checks that each FP8 matrix has a floating-point scale of the right shape.

    The scale can be per tensor, per row or per block.

    Why: An FP8 weight that is loaded without its scale is wrong by orders of magnitude, and no error is raised.
    Fix: Quantise and export the draft again.
    """
    layout = run.complete_layout
    scales = {name: scale_of(layout, name) for name in _fp8_matrices(layout)}
    if unscaled := layout.stored_names(name for name, scale in scales.items() if scale is None):
        yield Problem(f"{names_are(unscaled)} stored as FP8, with no weight_scale.", _QUANTISE_AGAIN, tensors=unscaled)
    misshapen = {
        scale: layout.table[name].shape
        for name, scale in scales.items()
        if scale and layout.fits(name) and block_shape(layout.spec, layout.table[name].shape, scale.shape) is None
    }
    if misshapen:
        first, weight_shape = next(iter(misshapen.items()))
        block = layout.spec.scale_block
        expected = show(block_grid(block, weight_shape)) if block else f"one value, or {weight_shape[0]}"
        message = f"{first.name} has the shape {show(first.shape)}, which does not fit a {show(weight_shape)} weight."
        hint = f"{_QUANTISE_AGAIN} If the scales are per block, first check weight_block_size in quantization_config."
        names = [scale.name for scale in misshapen]
        yield Problem(message, hint, tensors=names, expected=expected, actual=show(first.shape))
    packed = _packed_scales(run)
    float_scales = [scale for scale in layout.scales.values() if is_float_scale(scale.name) and scale not in packed]
    if names := [scale.name for scale in float_scales if scale.dtype not in (*FLOATS, "F8_E8M0")]:
        yield Problem(f"{listing(names)} must have a floating-point dtype.", _QUANTISE_AGAIN, tensors=names)
    if names := [scale.name for scale in layout.scales.values() if "input_scale" in scale.name and scale.elements != 1]:
        yield Problem(f"{listing(names)} must contain exactly one value.", _QUANTISE_AGAIN, tensors=names)


@Rule("packed-scales", FAMILY, "error", "structure", effect="unknown", also_in=("tensors",))
def packed_scales(run: Run) -> Iterator[Problem]:
    """Checks that each NVFP4, INT4 or INT8 matrix has the scales that it needs.

    Any zero points and weight_shape must match the matrix too.

    Why: Packed values cannot be decoded without their scales, and an engine may silently use uninitialised ones.
    Fix: Quantise and export the draft again.
    """
    matrices = _packed_matrices(run.complete_layout)
    tensors = run.draft.tensors
    problems = [problem for matrix in matrices for problem in scale_mismatches(matrix, tensors)]
    for matrix in matrices:
        shape_tensor = tensors.get(f"{matrix.name}_shape")
        if shape_tensor and run.draft.stored_weight_shape(shape_tensor) != matrix.shape:
            problems.append((shape_tensor.name, f"does not match the packed matrix's shape, {show(matrix.shape)}"))
        elif not shape_tensor and matrix.dtype in PACKED_INTEGERS:
            problems.append((f"{matrix.name}_shape", "is missing"))
    if problems:
        (first, description), *others = problems
        more = f" There is also a problem with {count(len(others), 'other tensor')}." if others else ""
        yield Problem(f"{first} {description}.{more}", _QUANTISE_AGAIN, tensors=[name for name, _ in problems])


@Rule("unused-scales", FAMILY, "warning", "structure", also_in=("tensors",))
def unused_scales(run: Run) -> Iterator[Problem]:
    """Checks that each weight scale belongs to a quantised matrix.

    Why: If an unquantised weight has a scale, there is no way to tell whether the scale has already been applied.
    Fix: Remove the scales when you dequantise a draft.
    """
    layout = run.complete_layout
    used = {scale_of(layout, name) for name in _fp8_matrices(layout)} | _packed_scales(run)
    weight_scales = (scale for scale in layout.scales.values() if scale.name.endswith(WEIGHT_SCALES))
    if unused := [scale.name for scale in weight_scales if scale not in used]:
        message = f"{names_are(unused)} not used, because there is no quantised weight to scale."
        yield Problem(message, "Remove the scales if the weights are already dequantised.", tensors=unused)


@Rule("scale-values", FAMILY, "error", "values", effect="degrades", also_in=("values",))
def scale_values(run: Run) -> Iterator[Problem]:
    """Checks that quantisation scales are not negative, and give weights of a plausible size.

    Scaled weights above 256 are a warning. They are an error if they overflow float16, or if their scale is exactly 1.

    Why: A scale that is inverted, or was never calibrated, makes every weight wrong by the same factor.
    Fix: Quantise and export the draft again. The stored weight times its scale must give the original weight.
    """
    layout = run.draft.layout
    scans = run.scans
    run.require_intact_files()
    scale_names = [scale.name for scale in layout.scales.values() if scale.name in scans]
    if negative := [name for name in scale_names if scans[name].any_negative]:
        yield Problem(f"There are negative values in {listing(negative)}.", _QUANTISE_AGAIN, tensors=negative)
    # The largest weight that each scale can produce, by the scale's name.
    peaks = {
        scale.name: scans[tensor.name].peak * scans[scale.name].peak
        for name, tensor in _fp8_matrices(layout).items()
        if (scale := scale_of(layout, name)) and scale.name in scans
    }
    for matrix in _packed_matrices(layout):
        if matrix.scales:
            # A matrix has one scale, or two that multiply. An integer zero point may follow, but has no scan.
            factors = [scans[scale.name].peak for scale in matrix.scales if scale.name in scans]
            peaks[matrix.scales[len(factors) - 1].name] = math.prod(factors) * LARGEST_LEVEL[matrix.dtype]
    if too_large := {name: peak for name, peak in peaks.items() if peak > _MAX_PLAUSIBLE_WEIGHT}:
        largest = max(too_large.values())
        scale_is_1 = any(scans[name].peak == 1 for name in too_large if name in scans)
        cause = "A scale of exactly 1 was never calibrated, or was lost" if scale_is_1 else "The scale may be inverted"
        message = f"Scaling by {listing(too_large)} gives weights of up to {largest:.3g}, which is too large. {cause}."
        severity: Severity | None = None if scale_is_1 or largest > FLOAT16_MAX else "warning"
        yield Problem(message, _QUANTISE_AGAIN, tensors=list(too_large), severity=severity)
