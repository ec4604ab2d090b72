"""Quantised weights, their scales, and the settings that describe them."""

import math
from collections.abc import Iterator

from eagle3_spec.engines.quantised import covers_every_layer, ignore_key, ignored_modules, is_ignored
from eagle3_spec.report.validation import Severity
from eagle3_spec.rules.context import Run
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.tensor_names import WEIGHT_SCALES, is_float_scale, layer_of
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.packed import LARGEST_LEVEL, PACKED_INTEGERS, scale_faults
from eagle3_spec.spec.tensors.scales import block_grid, block_shape, scale_of
from eagle3_spec.spec.tensors.schemes import scheme_fault
from eagle3_spec.spec.tensors.stored import FLOAT16_MAX, FLOATS, FP8, GGUF_SCALES, StoredTensor
from eagle3_spec.wording import are, count, listing, show

FAMILY = Family("quantisation", keys=("quantization_config",))
_QUANTISE_AGAIN = "Quantise and export the draft again."
_PLACE = ("quantization_config",)
# Trained weights stay far below this.
_SUSPECT_WEIGHT = 256


def _quantised(layout: Layout) -> dict[str, StoredTensor]:
    return {name: tensor for name, tensor in layout.tensors.items() if tensor.dtype in FP8 and len(tensor.shape) == 2}


def _packed(run: Run) -> list[StoredTensor]:
    """A GGUF's blocks hold their own scales, and need no settings."""
    return [tensor for tensor in run.draft.layout.tensors.values() if tensor.block and tensor.dtype not in GGUF_SCALES]


def _packed_scales(run: Run) -> list[StoredTensor | None]:
    return [run.draft.tensors.get(f"{tensor.name}_scale") for tensor in _packed(run)]


def _config_faults(run: Run, where: str) -> Iterator[tuple[StoredTensor, str]]:
    """Yield each quantised matrix that the config does not describe, with the rest of a sentence about it."""
    settings, layout = run.draft.quantisation, run.draft.layout
    stored = {tensor.name: tensor for tensor in layout.scales.values()}
    plain = {f"{layout.spec.names.split(name).canonical}.weight" for name in ignored_modules(settings)}
    for tensor in (*_quantised(layout).values(), *_packed(run)):
        name = layout.spec.names.split(tensor.name).canonical
        # The engines' names for fc and the head differ, so the verdicts say whether those two are ignored.
        if layer_of(name) is not None and (name in plain or is_ignored(settings, tensor.name.removesuffix(".weight"))):
            yield tensor, f"is quantised, but {where} lists it under {ignore_key(settings)}"
        elif layout.fits(name) and (fault := scheme_fault(tensor, stored, settings, where)):
            yield tensor, fault


@Rule("quantisation-config", FAMILY, "error", "structure", effect="degrades", also_in=("config",))
def quantisation_config(run: Run) -> Iterator[Problem]:
    """The quantization_config describes the stored weights, and each scale and zero point that it needs is stored.

    Why: The engines build their layers from the config. They silently cast what they load, and run on scales that
    they never loaded.
    Fix: Keep the quantiser's settings with a quantised draft, and remove the target's from a plain one.
    """
    layout = run.complete_layout
    where = "quantization_config" if run.draft.parsed.flat.quantization_config else "hf_quant_config.json"
    if run.draft.quantisation and not _quantised(layout) and not _packed(run):
        method = run.draft.quantisation.get("quant_method", "modelopt")
        message = f"{where} names {show(method)}, but no weight is quantised."
        hint = f"Remove {where}. It was probably copied from the target, or left in a dequantised draft."
        yield Problem(message, hint, _PLACE)
    elif run.draft.quantisation and covers_every_layer(run.draft.quantisation):
        in_layers = (tensor for name, tensor in layout.tensors.items() if layer_of(name) is not None)
        if plain := [tensor.name for tensor in in_layers if len(tensor.shape) == 2 and not tensor.is_quantised]:
            message = f"{where} covers every matrix of the layers, but {are(plain)} not quantised."
            yield Problem(message, _QUANTISE_AGAIN, _PLACE, tensors=plain, effect="none")
    if faults := list(_config_faults(run, where)):
        tensor, fault = faults[0]
        more = f" The config does not describe {count(len(faults) - 1, 'other weight')} either." if faults[1:] else ""
        hint = f"Restore the settings that the quantiser wrote. If these are its own, {_QUANTISE_AGAIN.lower()}"
        names = [tensor.name for tensor, _ in faults]
        # Whether an engine crashes on a packed matrix or misreads it depends on the fault.
        yield Problem(
            f"{tensor.name} {fault}.{more}", hint, _PLACE, tensors=names, effect="unknown" if tensor.block else None
        )


@Rule("fp8-scales", FAMILY, "error", "structure", effect="degrades", also_in=("tensors",))
def fp8_scales(run: Run) -> Iterator[Problem]:
    """Each FP8 matrix has a float scale for the whole, for each row, or for each block.

    Why: An FP8 weight that is loaded without its scale is off by orders of magnitude, silently.
    Fix: Quantise and export the draft again.
    """
    layout = run.complete_layout
    scales = {name: scale_of(layout, name) for name in _quantised(layout)}
    if bare := layout.stored_names(name for name, scale in scales.items() if scale is None):
        yield Problem(f"{are(bare)} stored in an FP8 dtype, with no weight_scale.", _QUANTISE_AGAIN, tensors=bare)
    misfits = {
        scale: layout.table[name].shape
        for name, scale in scales.items()
        if scale and layout.fits(name) and block_shape(layout.spec, layout.table[name].shape, scale.shape) is None
    }
    if misfits:
        (scale, weight), block = next(iter(misfits.items())), layout.spec.scale_block
        expected = show(block_grid(block, weight)) if block else f"one value, or {weight[0]}"
        message = f"{scale.name} has the shape {show(scale.shape)}, which does not fit a {show(weight)} weight."
        hint = f"{_QUANTISE_AGAIN} For block scales, first check weight_block_size in quantization_config."
        tensors = [scale.name for scale in misfits]
        yield Problem(message, hint, tensors=tensors, expected=expected, actual=show(scale.shape))
    own = [item for item in layout.scales.values() if is_float_scale(item.name) and item not in _packed_scales(run)]
    if invalid := [scale.name for scale in own if scale.dtype not in (*FLOATS, "F8_E8M0")]:
        message = f"{listing(invalid)} must be floating point, as every scale is."
        yield Problem(message, _QUANTISE_AGAIN, tensors=invalid)
    if invalid := [item.name for item in layout.scales.values() if "input_scale" in item.name and item.elements != 1]:
        yield Problem(f"{listing(invalid)} must hold one value.", _QUANTISE_AGAIN, tensors=invalid)


@Rule("packed-scales", FAMILY, "error", "structure", effect="unknown", also_in=("tensors",))
def packed_scales(run: Run) -> Iterator[Problem]:
    """Each NVFP4, INT4 or INT8 matrix has its scales, and any zero points and weight_shape fit it.

    Why: Without them its values mean nothing, and an engine may run on scales that it never loaded.
    Fix: Quantise and export the draft again.
    """
    run.need_every_file()
    tensors = run.draft.tensors
    faults = [fault for matrix in _packed(run) for fault in scale_faults(matrix, tensors)]
    for matrix in _packed(run):
        if (stated := tensors.get(f"{matrix.name}_shape")) and run.draft.stated_shape(stated) != matrix.shape:
            faults.append((stated.name, f"does not hold the packed matrix's shape, {show(matrix.shape)}"))
        elif not stated and matrix.dtype in PACKED_INTEGERS:
            faults.append((f"{matrix.name}_shape", "is missing"))
    if faults:
        more = f" The same rule fails for {count(len(faults) - 1, 'more tensor')}." if faults[1:] else ""
        yield Problem(f"{' '.join(faults[0])}.{more}", _QUANTISE_AGAIN, tensors=[name for name, _ in faults])


@Rule("unused-scales", FAMILY, "warning", "structure", also_in=("tensors",))
def unused_scales(run: Run) -> Iterator[Problem]:
    """Each weight scale belongs to a quantised matrix.

    Why: Beside a wider weight, it cannot be told whether the scale has been applied already.
    Fix: Remove the scales of a dequantised draft.
    """
    layout = run.complete_layout
    used = {scale_of(layout, name) for name in _quantised(layout)} | {*_packed_scales(run)}
    if spare := [t.name for t in layout.scales.values() if t.name.endswith(WEIGHT_SCALES) and t not in used]:
        message = f"{are(spare)} stored beside no quantised weight, and was not applied."
        yield Problem(message, "Remove the scales if the weights are dequantised already.", tensors=spare)


@Rule("scale-values", FAMILY, "error", "values", effect="degrades", also_in=("values",))
def scale_values(run: Run) -> Iterator[Problem]:
    """Scales are not negative, and keep the weights within float16. Weights above 256 are a warning.

    Such weights are an error if their scale is exactly 1.

    Why: An inverted scale, or one that was never calibrated, makes every weight wrong by the same factor.
    Fix: Quantise and export the draft again. The stored weight times its scale must give the original.
    """
    layout, scans = run.draft.layout, run.scans
    run.need_every_byte()
    if negative := [t.name for t in layout.scales.values() if t.name in scans and scans[t.name].any_negative]:
        yield Problem(f"There are negative values in {listing(negative)}.", _QUANTISE_AGAIN, tensors=negative)
    peaks = {
        scale.name: scans[tensor.name].peak * scans[scale.name].peak
        for name, tensor in _quantised(layout).items()
        if (scale := scale_of(layout, name)) and scale.name in scans
    }
    for tensor in (tensor for tensor in _packed(run) if tensor.scales):
        factors = [scans[scale.name].peak for scale in tensor.scales if scale.name in scans]
        peaks[tensor.scales[len(factors) - 1].name] = math.prod(factors) * LARGEST_LEVEL[tensor.dtype]
    if large := {name: peak for name, peak in peaks.items() if peak > _SUSPECT_WEIGHT}:
        worst = max(large.values())
        is_unset = any(scans[name].peak == 1 for name in large if name in scans)
        cause = "A scale of exactly 1 was never calibrated, or was lost." if is_unset else "The scale may be inverted."
        message = f"With {listing(large)}, the weights reach up to {worst:.3g}. {cause}"
        severity: Severity | None = None if is_unset or worst > FLOAT16_MAX else "warning"
        yield Problem(message, _QUANTISE_AGAIN, tensors=list(large), severity=severity)
