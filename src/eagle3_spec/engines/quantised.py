"""Compare the matrices that an engine expects to be quantised with those that a draft stores quantised.

Throughout, `settings` is the draft's quantization_config.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.issues import Effect, Issue
from eagle3_spec.spec.tensor_names import WEIGHT_SCALES
from eagle3_spec.spec.tensors.packed import is_nvfp4, weight_groups
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD
from eagle3_spec.wording import clip, listing

_MAX_PATTERN_LENGTH = 100
_PART_OF_A_LAYER = re.compile("layers|midlayer|proj|attn|mlp")


def ignore_key(settings: dict[str, Any]) -> str:
    """Return the key that lists the modules which are not quantised."""
    usual = "ignored_layers" if settings.get("quant_method") == "fp8" else "ignore"
    return next((key for key in (usual, "modules_to_not_convert", "exclude_modules") if settings.get(key)), usual)


def ignored_modules(settings: dict[str, Any]) -> list[str]:
    """Return the names or patterns of the modules that are not quantised."""
    return _patterns(settings.get(ignore_key(settings)))


def _patterns(value: object) -> list[str]:
    return [str(name) for name in value if len(str(name)) < _MAX_PATTERN_LENGTH] if isinstance(value, list) else []


def _is_modelopt(settings: dict[str, Any]) -> bool:
    return "modelopt" in str(settings.get("quant_method", "modelopt"))  # a missing quant_method means ModelOpt


def _selected_modules(settings: dict[str, Any]) -> list[str]:
    """Return the patterns of the modules to quantise. Every method but compressed-tensors quantises each Linear."""
    if settings.get("quant_method") != "compressed-tensors" or not weight_groups(settings):
        return ["Linear"]
    return [name for group in weight_groups(settings) for name in _patterns(group.get("targets"))]


def _matches(pattern: str, module: str) -> bool:
    with suppress(re.error, OverflowError):
        return pattern == module or (pattern.startswith("re:") and bool(re.match(pattern[3:], module)))
    return False


def _mentions_layers(patterns: list[str]) -> bool:
    return any(map(_PART_OF_A_LAYER.search, patterns))


def is_ignored(settings: dict[str, Any], module: str) -> bool:
    """Return whether the ignore list matches a module: by exact name, by `re:` pattern, or by ModelOpt wildcard."""
    names = ignored_modules(settings)
    return any(_matches(name, module) or (_is_modelopt(settings) and fnmatchcase(module, name)) for name in names)


def expects_quantised(settings: dict[str, Any], module: str) -> bool:
    # For ModelOpt, a part of a module's name is enough to ignore it, and lm_head counts as a Linear.
    is_modelopt = _is_modelopt(settings)
    if is_ignored(settings, module) or (is_modelopt and any(name in module for name in ignored_modules(settings))):
        return False
    is_linear = is_modelopt or module != HEAD.removesuffix(".weight")
    return any(_matches(name, module) or (name == "Linear" and is_linear) for name in _selected_modules(settings))


def covers_every_layer(settings: dict[str, Any]) -> bool:
    """Return whether the config says that every matrix of the decoder layers is quantised."""
    return "Linear" in _selected_modules(settings) and not _mentions_layers(ignored_modules(settings))


def omits_layers(settings: dict[str, Any]) -> bool:
    """Return whether the decoder layers appear neither among the config's targets nor in its ignore list."""
    patterns = [*_selected_modules(settings), *ignored_modules(settings)]
    return "Linear" not in patterns and not _mentions_layers(patterns)


def matrices_if_quantised(draft: Checkpoint) -> dict[str, StoredTensor]:
    """Return all the matrices of a quantised draft by their standard names, or nothing for an unquantised draft."""
    if not (draft.quantisation and draft.has_layout and draft.layout.scales):
        return {}
    return {name: tensor for name, tensor in draft.layout.tensors.items() if len(tensor.shape) == 2}


def quantisation_issues(draft: Checkpoint, modules: Mapping[str, str | None], is_strict: bool) -> Iterator[Issue]:
    """Yield an issue wherever the engine's idea of what is quantised differs from the checkpoint.

    `modules` has the engine's module names for fc and lm_head, or None for a matrix that it never quantises.
    `is_strict` says whether the engine crashes on a tensor that it has no parameter for.
    """
    settings = draft.quantisation
    matrices = matrices_if_quantised(draft)
    for name, module in modules.items():
        if (tensor := matrices.get(name)) is None:
            continue
        is_expected = module is not None and expects_quantised(settings, module)
        if is_expected and not tensor.is_quantised:
            reason = f"expects {tensor.name} to be quantised, because quantization_config does not ignore {module}"
            yield Issue(_mismatch_effect(settings, tensor, is_strict), reason, path=("quantization_config",))
        elif tensor.is_quantised and not is_expected:
            cause = f"quantization_config does not apply to {module}" if module else "it never quantises that matrix"
            reason = f"expects {tensor.name} to be unquantised, because {cause}"
            yield Issue(_mismatch_effect(settings, tensor, is_strict), reason)
    if settings.get("quant_method") == "fp8" and matrices:
        yield from _fp8_issues(draft)
    if EMBEDDING in matrices and matrices[EMBEDDING].is_quantised:
        yield Issue("unknown", "cannot be checked, because the draft's embedding table is quantised")
    layer_matrices = [tensor for name, tensor in matrices.items() if name.startswith("layers.")]
    yield from _layer_issues(settings, layer_matrices, is_strict)


def _mismatch_effect(settings: dict[str, Any], tensor: StoredTensor, is_strict: bool) -> Effect:
    """Return what happens if the tensor is quantised and the engine expects it not to be, or the other way round."""
    # A quantised matrix has scale tensors, and a packed matrix has its own name. A strict loader crashes on those.
    has_unknown_name = tensor.is_quantised or settings.get("format") == "pack-quantized"
    # An NVFP4 matrix has the usual name but half the usual number of columns, which every loader rejects.
    return "fails" if (is_strict and has_unknown_name) or is_nvfp4(settings) else "degrades"


def _fp8_issues(draft: Checkpoint) -> Iterator[Issue]:
    """Check the keys and the scale tensors that the engines need for the quant_method fp8."""
    settings = draft.quantisation
    if "activation_scheme" not in settings:
        reason = "crashes because quantization_config has no activation_scheme"
        yield Issue("fails", reason, path=("quantization_config",))
    has_blocks = bool(settings.get("weight_block_size"))
    expected = "a weight_scale_inv for each block" if has_blocks else "one weight_scale for each matrix"
    for scale in draft.layout.scales.values():
        fits = scale.name.endswith("_inv") == has_blocks and (has_blocks or scale.elements == 1)
        if scale.name.endswith(WEIGHT_SCALES) and not fits:
            yield Issue("unknown", f"may not load {clip(scale.name)}, because with this config it expects {expected}")
            return


def _layer_issues(settings: dict[str, Any], matrices: list[StoredTensor], is_strict: bool) -> Iterator[Issue]:
    selected = _selected_modules(settings)
    selects_all = "Linear" in selected
    selects_by_name = not selects_all and _mentions_layers(selected)
    # If the config selects layers by name, any matrix may be wrong. Otherwise all or none must be quantised.
    suspects = [tensor for tensor in matrices if selects_by_name or tensor.is_quantised != selects_all]
    if not suspects:
        return
    first = suspects[0]
    if covers_every_layer(settings):
        reason = f"expects every matrix of the decoder layers to be quantised, but {first.name} is not"
        yield Issue(_mismatch_effect(settings, first, is_strict), reason)
    elif selects_by_name or _mentions_layers(ignored_modules(settings)):
        # Each engine has its own names for a draft's layers, so we cannot tell what a list of names matches.
        names = listing((tensor.name for tensor in suspects), 1)
        yield Issue("unknown", f"may use other module names than quantization_config does for {names}")
    else:
        reason = f"expects {first.name} to be unquantised, because quantization_config does not apply to it"
        yield Issue(_mismatch_effect(settings, first, is_strict), reason)
