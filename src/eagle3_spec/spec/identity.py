"""Tell an EAGLE-3 draft from its look-alikes, and spot the variants that the contract does not cover."""

import re
from collections.abc import Mapping
from typing import Any

from eagle3_spec.spec.config.dialects import class_name
from eagle3_spec.spec.config.speculators import is_speculators
from eagle3_spec.spec.pointers import lookup
from eagle3_spec.spec.tensors.names import layer_of, split_name
from eagle3_spec.spec.tensors.stored import BITS, INTEGERS, StoredTensor

Tensors = Mapping[str, StoredTensor]

_FULL_MODEL = "a full model, such as the target"
_EAGLE_1 = "an EAGLE-1 or EAGLE-2 draft"
_BY_NAME = {
    "medusa": "a set of Medusa heads",
    "dspark": "a DSpark draft",
    "dflash": "a DFlash draft",
    "mtp|nextn": "a multi-token prediction (MTP) head",
    "eagle[4-9]": "a draft of a later EAGLE generation",
    "mlp_?speculator|^mlp$": "an MLP speculator",
}
_BY_KEY = {"medusa_num_heads": "medusa", "markov_rank": "dspark", "dflash_config": "dflash"}
_EAGLE_3_KEYS = ("draft_vocab_size", "eagle_config", "eagle_aux_hidden_state_layer_ids")
_PACKED_SUFFIXES = (".qweight", ".weight_packed", ".weight_scale_2", ".absmax", ".SCB")
_PACKED_METHODS = re.compile("gptq|awq|bitsandbytes|fp4|int4|int8|int-quantized|pack-quantized|gguf", re.I)


def look_alike(config: dict[str, Any], tensors: Tensors) -> str | None:
    """What the files seem to be, or None if they are an EAGLE-3 draft."""
    labels = _labels(config)
    labels += [label for key, label in _BY_KEY.items() if config.get(key) and not _claims_eagle3(labels)]
    for pattern, kind in _BY_NAME.items():
        if any(re.search(pattern, label) for label in labels):
            return kind
    if config.get("speculators_model_type") == "eagle":
        return _EAGLE_1
    names = {split_name(name).canonical for name in tensors}
    if "hidden_norm.weight" in tensors and "block_size" in config:
        return _BY_NAME["dflash"]
    if any(name.endswith("hidden_norm.weight") or name in ("d2t", "t2d") for name in names):
        return None
    claimed = _claims_eagle3(labels) or is_speculators(config) or any(key in config for key in _EAGLE_3_KEYS)
    return _by_tensors(names, tensors) or (None if claimed else _by_config(config))


def uncovered_structure(config: dict[str, Any], tensors: Tensors) -> str | None:
    """The part of the model that the tensor table does not describe, if there is one."""
    labels = " ".join(_labels(config))
    steps = lookup(config, ("eagle_config", "parallel_draft_step"))
    parallel = "peagle" in labels or config.get("parallel_drafting") is True or (isinstance(steps, int) and steps > 1)
    if parallel or any("mask_hidden" in name or "parallel_draft_heads" in name for name in tensors):
        return "parallel drafting (P-EAGLE)"
    has_dense_mlp = any(name.endswith("mlp.down_proj.weight") for name in tensors)
    if any(".experts." in name for name in tensors) or ("moe" in class_name(config).lower() and not has_dense_mlp):
        return "a mixture-of-experts layer"
    if any(split_name(name).canonical.startswith(("lm_head.down", "lm_head.up")) for name in tensors):
        return "a factored head"
    eagle = config.get("eagle_config")
    if isinstance(eagle, dict) and (eagle.get("eh_proj_before_attn") or eagle.get("next_layer_regular") is False):
        return "a layer form that only TensorRT-LLM has"
    return None


def uncovered_storage(config: dict[str, Any], tensors: Tensors) -> str | None:
    """The way of storing weights that the tensor table does not describe, if the draft uses one."""
    if _is_packed(config, tensors):
        return "packed or integer-quantised weights"
    fused = ("qkv_proj.weight_scale", "gate_up_proj.weight_scale")
    if any(name.endswith(fused) and tensor.shape in ((2,), (3,)) for name, tensor in tensors.items()):
        return "a scale for each part of a fused projection"
    return None


def _labels(config: dict[str, Any]) -> list[str]:
    labels = [class_name(config), config.get("model_type"), config.get("speculators_model_type")]
    return [label.lower() for label in labels if isinstance(label, str)]


def _claims_eagle3(labels: list[str]) -> bool:
    return any("eagle3" in label or "peagle" in label for label in labels)


def _by_tensors(names: set[str], tensors: Tensors) -> str | None:
    if any("medusa" in name for name in names):
        return _BY_NAME["medusa"]
    if any(name.endswith("eh_proj.weight") for name in names):
        return _BY_NAME["mtp|nextn"]
    fc = next((tensor for name, tensor in tensors.items() if split_name(name).canonical == "fc.weight"), None)
    if fc is None:
        return _FULL_MODEL if len({layer_of(name) for name in names} - {None}) > 1 else None
    reads_two_states = len(fc.shape) == 2 and fc.shape[1] == 2 * fc.shape[0]
    return _EAGLE_1 if reads_two_states and "norm.weight" not in names else None


def _by_config(config: dict[str, Any]) -> str:
    inner = config.get("text_config")
    layers = (inner if isinstance(inner, dict) else config).get("num_hidden_layers", config.get("n_layer"))
    if not isinstance(layers, int):
        return "some other JSON file, with no draft's fields in it"
    return _EAGLE_1 if layers == 1 else _FULL_MODEL


def _is_packed(config: dict[str, Any], tensors: Tensors) -> bool:
    if not tensors:
        settings = config.get("quantization_config")
        keys = ("quant_method", "quant_algo", "format")
        return isinstance(settings, dict) and any(_PACKED_METHODS.search(str(settings.get(key))) for key in keys)
    return any(
        name.endswith(_PACKED_SUFFIXES)
        or BITS[tensor.dtype] < 8
        or (tensor.dtype in INTEGERS and f"{name}_scale" in tensors)
        for name, tensor in tensors.items()
    )
