"""Detect drafts that may be valid, but that the tensor table does not describe. Their tensors cannot be checked."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from eagle3_spec.spec.tensor_names import Name, TensorNames
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.packed import NVFP4, NVFP4_GROUP, Tensors, nvfp4_group
from eagle3_spec.spec.tensors.schemes import contradicts_method, unsupported_scheme
from eagle3_spec.spec.tensors.stored import BITS, INTEGERS, StoredTensor
from eagle3_spec.spec.tensors.table import tensor_table
from eagle3_spec.wording import listing

_OTHER_PACKING = (".qweight", ".weight_packed", ".absmax", ".SCB", ".weight_g_idx", ".pre_quant_scale")
_IN_LAYER = re.compile(r"(?:layers|blk)\.[0-9]+\.(.+?)(?:\.weight|(?<!norm)\.bias)?")  # an RMSNorm has no bias
# Parts of the target that trainers save with the draft because they need them to compute the loss.
_TRAINING_ONLY = re.compile(r"(.*\.)?(verifier|target)_(lm_head|norm|head|model)\..*")


def unmerged_adapter(files: Iterable[str], tensors: Iterable[str]) -> str | None:
    """Return a message if the draft has an adapter, which shows in PEFT's file name or in LoRA's tensor names."""
    adapter_files = [name for name in files if name.startswith("adapter_model.")]
    names = adapter_files or [name for name in tensors if ".lora_" in name]
    if not names:
        return None
    return (
        f"The draft has an adapter ({listing(names, 2)}). eagle3-spec does not support adapters, and no engine applies "
        "an adapter to a draft. Merge the adapter into the weights, or remove it if it has already been merged."
    )


def unknown_weights(layout: Layout) -> str | None:
    """Describe the stored weights that belong to no known module of a draft, if there are any.

    The draft may need such a weight. In that case, no engine serves the draft as it was trained.
    """
    names = layout.spec.names
    candidates = [tensor for tensor in layout.unknown if not is_training_only(tensor)]
    layer_modules = _layer_modules(layout) if candidates else set()
    prefixes = {"", "model.", *(names.split(tensor.name).prefix for tensor in layout.tensors.values())}
    unknown = [
        tensor.name
        for tensor in candidates
        if not _has_known_module(names.split(tensor.name), names, prefixes, layer_modules)
    ]
    # The unknown weights may be a flag's missing tensors under wrong names. The rules report that case.
    missing_for_flags = [
        name for group in layout.contradicted_flags.values() for name in group if name not in layout.tensors
    ]
    if len(unknown) <= len(missing_for_flags):
        return None
    return f"the unknown weight{'s' * (len(unknown) > 1)} {listing(unknown, 3)}"


def is_training_only(tensor: StoredTensor) -> bool:
    """Return whether the tensor is training state that the draft does not use, such as a step counter."""
    is_counter = tensor.dtype in INTEGERS and tensor.elements == 1
    return is_counter or _TRAINING_ONLY.fullmatch(tensor.name) is not None


def _has_known_module(name: Name, names: TensorNames, prefixes: set[str], layer_modules: set[str]) -> bool:
    """Return whether an unexpected tensor belongs to a known module, as an extra bias does. A rule reports it."""
    if name.prefix not in prefixes:
        return False
    in_layer = _IN_LAYER.fullmatch(name.canonical)
    return in_layer[1] in layer_modules if in_layer else names.is_top_level(name.canonical)


def _layer_modules(layout: Layout) -> set[str]:
    """Return the name of every module that a layer can have, under any config."""
    spec = replace(layout.spec, num_hidden_layers=1, qk_norm=True, q_lora_rank=1)
    names = [name for mla in (False, True) for name in tensor_table(replace(spec, mla=mla))]
    names += [*spec.trainer_format.tensor_names, "layers.0.self_attn.qkv_proj", "layers.0.mlp.gate_up_proj"]
    return {match[1] for name in names if (match := _IN_LAYER.fullmatch(name))}


def unsupported_storage(settings: Mapping[str, Any], tensors: Tensors) -> str | None:
    """Describe how the draft stores its weights, if that format is not supported."""
    if (scheme := unsupported_scheme(settings)) and not contradicts_method(settings, tensors):
        return f"a quantisation scheme that is not supported ({scheme})"
    if any(_has_unknown_packing(name, tensors) for name in tensors):
        return "weights in a packed format other than ModelOpt's NVFP4 and the INT4 and INT8 of compressed-tensors"
    if (size := nvfp4_group(settings)) != NVFP4_GROUP and any(_has_groups_of(size, name, tensors) for name in tensors):
        return f"NVFP4 weights in groups of {size}"
    fused = ("qkv_proj.weight_scale", "gate_up_proj.weight_scale")
    if any(name.endswith(fused) and tensor.shape in ((2,), (3,)) for name, tensor in tensors.items()):
        return "a separate scale for each part of a fused projection"
    return None


def _has_groups_of(size: int, name: str, tensors: Tensors) -> bool:
    matrix = tensors[name]
    scale = tensors.get(f"{name}_scale")
    return matrix.dtype == NVFP4 and scale is not None and scale.elements * size == matrix.elements


def _has_unknown_packing(name: str, tensors: Tensors) -> bool:
    """Return whether a tensor is packed in an unsupported format. A matrix in a supported format has a `block`."""
    if (tensor := tensors[name]).block:
        return False
    has_scale = tensor.dtype in INTEGERS and f"{name}_scale" in tensors
    return name.endswith(_OTHER_PACKING) or BITS[tensor.dtype] < 8 or has_scale
