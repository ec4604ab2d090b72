"""FP8 weights and their scales."""

from collections.abc import Iterator

from eagle3_spec.rules.registry import Problem, rule
from eagle3_spec.rules.run import Run
from eagle3_spec.spec.names import WEIGHT_SCALES
from eagle3_spec.spec.scales import block_grid, block_shape, scale_of
from eagle3_spec.spec.tensors import FLOATS, FP8
from eagle3_spec.wording import are, show

_AGAIN = "Quantise and export the draft again."


@rule("fp8-scales", "error", "structure")
def fp8_scales(run: Run) -> Iterator[Problem]:
    """Each FP8 matrix has a float scale for the whole, each row or each block, and the config says so.

    Why: An FP8 weight that is loaded without its scale is off by orders of magnitude, silently.
    Mend: Quantise and export the draft again, and keep its quantization_config.
    """
    layout = run.whole_layout
    quantised = {
        name: tensor for name, tensor in layout.tensors.items() if tensor.dtype in FP8 and len(tensor.shape) == 2
    }
    scales = {name: scale_of(layout, name) for name in quantised}
    if bare := [quantised[name].name for name, scale in scales.items() if scale is None]:
        yield Problem(f"{are(bare)} stored in an FP8 dtype, with no weight_scale.", _AGAIN, tensors=bare)
    elif quantised and not layout.spec.quantised and "hf_quant_config.json" not in run.checkpoint.source.names:
        message = "The weights are FP8, but the config has no quantization_config, so no scale would be applied."
        names = [tensor.name for tensor in quantised.values()]
        yield Problem(message, "Restore the quantiser's quantization_config.", ("quantization_config",), names)
    for name, scale in scales.items():
        shape, block = quantised[name].shape, layout.spec.scale_block
        if scale and layout.fits(name) and block_shape(layout.spec, shape, scale.shape) is None:
            expected = show(block_grid(block, shape)) if block else f"one value, or {shape[0]}"
            message = f"{scale.name} has the shape {show(scale.shape)}, which does not fit a {show(shape)} weight."
            yield Problem(message, _AGAIN, None, [scale.name], expected, show(scale.shape))
        elif scale and scale.dtype not in (*FLOATS, "F8_E8M0"):
            yield Problem(f"{scale.name} is {scale.type_name}.", _AGAIN, None, [scale.name], "a float", scale.type_name)


@rule("unused-scales", "warning", "structure")
def unused_scales(run: Run) -> Iterator[Problem]:
    """Each weight scale belongs to an FP8 matrix.

    Why: Beside a wider weight, it cannot be told whether the scale has been applied already.
    Mend: Remove the scales of a dequantised draft.
    """
    layout = run.whole_layout
    used = {
        scale.name
        for name, tensor in layout.tensors.items()
        if tensor.dtype in FP8 and (scale := scale_of(layout, name))
    }
    if spare := [
        scale.name for scale in layout.scales.values() if scale.name.endswith(WEIGHT_SCALES) and scale.name not in used
    ]:
        message = f"{are(spare)} stored beside no FP8 weight, and was not applied."
        yield Problem(message, "Remove the scales if the weights are dequantised already.", tensors=spare)
