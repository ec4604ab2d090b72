"""Which matrices of a quantised draft an engine quantises, against those that are stored so."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.issues import Effect, Issue
from eagle3_spec.spec.tensor_names import WEIGHT_SCALES
from eagle3_spec.spec.tensors.packed import is_nvfp4, schemes
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD
from eagle3_spec.wording import clip, listing

_MAX_PATTERN = 100
_PART_OF_A_LAYER = re.compile("layers|midlayer|proj|attn|mlp")


def ignore_key(settings: dict[str, Any]) -> str:
    """The key that lists the modules which are not quantised."""
    usual = "ignored_layers" if settings.get("quant_method") == "fp8" else "ignore"
    return next((key for key in (usual, "modules_to_not_convert", "exclude_modules") if settings.get(key)), usual)


def ignored_modules(settings: dict[str, Any]) -> list[str]:
    return _names(settings.get(ignore_key(settings)))


def _names(listed: object) -> list[str]:
    return [str(name) for name in listed if len(str(name)) < _MAX_PATTERN] if isinstance(listed, list) else []


def _is_modelopt(settings: dict[str, Any]) -> bool:
    return "modelopt" in str(settings.get("quant_method", "modelopt"))


def _targets(settings: dict[str, Any]) -> list[str]:
    """Only compressed-tensors lists what it quantises. The others take every Linear."""
    if settings.get("quant_method") != "compressed-tensors" or not schemes(settings):
        return ["Linear"]
    return [name for group in schemes(settings) for name in _names(group.get("targets"))]


def _matches(pattern: str, module: str) -> bool:
    with suppress(re.error, OverflowError):
        return pattern == module or (pattern.startswith("re:") and bool(re.match(pattern[3:], module)))
    return False


def is_ignored(settings: dict[str, Any], module: str) -> bool:
    """As the engines match: exactly for fp8, by pattern for compressed-tensors, by wildcard for ModelOpt."""
    names = ignored_modules(settings)
    return any(_matches(name, module) or (_is_modelopt(settings) and fnmatchcase(module, name)) for name in names)


def is_quantised(settings: dict[str, Any], module: str) -> bool:
    """For ModelOpt, a part of the name is enough to ignore a module, and the head counts as a Linear."""
    is_modelopt = _is_modelopt(settings)
    if is_ignored(settings, module) or (is_modelopt and any(name in module for name in ignored_modules(settings))):
        return False
    is_linear = is_modelopt or module != HEAD.removesuffix(".weight")
    return any(_matches(name, module) or (name == "Linear" and is_linear) for name in _targets(settings))


def matrices_if_quantised(draft: Checkpoint) -> dict[str, StoredTensor]:
    """The matrices of a quantised draft, by their names in the table. Empty for any other draft."""
    if not (draft.quantisation and draft.has_layout and draft.layout.scales):
        return {}
    return {name: tensor for name, tensor in draft.layout.tensors.items() if len(tensor.shape) == 2}


def quantisation_issues(draft: Checkpoint, modules: Mapping[str, str | None], is_strict: bool) -> Iterator[Issue]:
    """`modules` has the engine's names for fc and the head, with None for one that it never quantises.

    A strict engine raises for a tensor that it has no parameter for.
    """
    settings, stored = draft.quantisation, matrices_if_quantised(draft)
    for name, module in ((name, module) for name, module in modules.items() if name in stored):
        tensor, is_wanted = stored[name], module is not None and is_quantised(settings, module)
        if is_wanted and not tensor.is_quantised:
            reason = f"expects {tensor.name} to be quantised, because the config does not ignore {module}"
            yield Issue(_effect(settings, is_strict and _is_packed(settings)), reason, path=("quantization_config",))
        elif tensor.is_quantised and not is_wanted:
            cause = f"the config does not cover {module}" if module else "it never quantises that matrix"
            yield Issue(_effect(settings, is_strict), f"expects {tensor.name} to be plain, because {cause}")
    if settings.get("quant_method") == "fp8" and stored:
        yield from _fp8_method_issues(draft)
    if EMBEDDING in stored and stored[EMBEDDING].is_quantised:
        yield Issue("unknown", "cannot be judged on a quantised embedding table")
    yield from _layer_issues(settings, [item for name, item in stored.items() if name.startswith("layers.")], is_strict)


def _fp8_method_issues(draft: Checkpoint) -> Iterator[Issue]:
    """Under the method fp8, the engines load one weight_scale for each matrix, or a weight_scale_inv for each block."""
    settings = draft.quantisation
    if "activation_scheme" not in settings:
        yield Issue("fails", "needs the key activation_scheme in quantization_config", path=("quantization_config",))
    has_blocks = bool(settings.get("weight_block_size"))
    for scale in (scale for scale in draft.layout.scales.values() if scale.name.endswith(WEIGHT_SCALES)):
        if scale.name.endswith("_inv") != has_blocks or not (has_blocks or scale.elements == 1):
            form = "a weight_scale_inv for each block" if has_blocks else "one weight_scale for each matrix"
            yield Issue("unknown", f"is not known to load {clip(scale.name)}, because this config calls for {form}")
            return


def omits_layers(draft: Checkpoint) -> bool:
    """Whether the config lists what it quantises, and neither that list nor the ignored ones mention the layers."""
    names = [*_targets(draft.quantisation), *ignored_modules(draft.quantisation)]
    return "Linear" not in names and not any(map(_PART_OF_A_LAYER.search, names))


def covers_every_layer(settings: dict[str, Any]) -> bool:
    """Whether the config calls for every matrix of the decoder layers to be quantised."""
    return "Linear" in _targets(settings) and not any(map(_PART_OF_A_LAYER.search, ignored_modules(settings)))


def _is_packed(settings: dict[str, Any]) -> bool:
    return settings.get("format") == "pack-quantized"


def _effect(settings: dict[str, Any], raises: bool) -> Effect:
    """An NVFP4 matrix has the plain one's name and half its width, which every loader notices."""
    return "fails" if raises or is_nvfp4(settings) else "degrades"


def _layer_issues(settings: dict[str, Any], stored: list[StoredTensor], is_strict: bool) -> Iterator[Issue]:
    """Each engine has its own names for a draft's layers, so a list that mentions one decides nothing."""
    targets, covers_all = _targets(settings), "Linear" in _targets(settings)
    names_layers = not covers_all and any(map(_PART_OF_A_LAYER.search, targets))
    if not (mismatched := [tensor.name for tensor in stored if tensor.is_quantised != covers_all or names_layers]):
        return
    if names_layers or any(map(_PART_OF_A_LAYER.search, ignored_modules(settings))):
        yield Issue("unknown", f"may not know {listing(mismatched, 1)} by the name that quantization_config uses")
    elif covers_all:
        reason = f"quantises every layer matrix, but {mismatched[0]} is stored plain"
        yield Issue(_effect(settings, is_strict and _is_packed(settings)), reason)
    else:
        yield Issue(
            _effect(settings, is_strict), f"expects {mismatched[0]} to be plain, because the config does not cover it"
        )
