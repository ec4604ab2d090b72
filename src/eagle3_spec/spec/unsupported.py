"""Spot the drafts that may be sound, but that the tensor table does not describe. Nothing is vouched for in them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from eagle3_spec.facts.releases import load_release
from eagle3_spec.spec.config.dialects import class_name, format_of
from eagle3_spec.spec.config.models import DRAFT_MODEL_TYPES, ConfigV2
from eagle3_spec.spec.identity import Tensors, labels_of
from eagle3_spec.spec.paths import lookup
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.names import split_name
from eagle3_spec.spec.tensors.packed import NVFP4, NVFP4_GROUP, nvfp4_group
from eagle3_spec.spec.tensors.schemes import contradicts_method, read_quantisation
from eagle3_spec.spec.tensors.stored import BITS, INTEGERS, StoredTensor
from eagle3_spec.spec.tensors.table import tensor_table
from eagle3_spec.wording import clip, listing

_OTHER_PACKING = (".qweight", ".weight_packed", ".absmax", ".SCB", ".weight_g_idx", ".pre_quant_scale")
_IN_LAYER = re.compile(r"(?:layers|blk)\.[0-9]+\.(.+?)(?:\.weight|(?<!norm)\.bias)?")  # an RMSNorm has no bias
_TOP_LEVEL = re.compile(r"(fc|lm_head|embed_tokens|norm|input_norm|fc_norm\.[0-9]+)\.(weight|bias)|d2t|t2d")
# Parts of the target that trainers keep in order to compute the loss.
_TRAINING_ONLY = re.compile(r"(.*\.)?(verifier|target)_(lm_head|norm|head|model)\..*")
# Older releases of SpecForge, TorchSpec and AngelSlim wrote these names for the Llama layer and the MLA layer.
_FORMER_CLASSES = ["Qwen2ForCausalLMEagle3", "DeepseekV3ForCausalLMEagle3", "DeepSeekForCausalLMEagle3"]
_FORMER_CLASSES += ["Eagle3LLamaforCausalLM"]
_KEYS_OF_TRANSFORMERS = ("transformers_version", "_name_or_path")
_MLA_KEYS = ("mla_use_nope", "mla_use_output_gate")


def unsupported_structure(config: dict[str, Any], tensors: Tensors) -> str | None:
    """The part of the model that the tensor table does not describe, if there is one."""
    labels = " ".join(labels_of(config))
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
    return _unknown_attention(config, tensors) or _unknown_layer(config)


def _unknown_attention(config: dict[str, Any], tensors: Tensors) -> str | None:
    if config.get("kv_lora_rank") and (keys := [key for key in _MLA_KEYS if config.get(key)]):
        return f"{listing(keys)} in its attention"
    shapes = {split_name(name).canonical: tensor.shape for name, tensor in tensors.items()}
    query, output, norm = (
        shapes.get(f"layers.0.self_attn.{name}.weight", ()) for name in ("q_proj", "o_proj", "q_norm")
    )
    if config.get("attn_output_gate") and len(output) == 2 and query[:1] == (2 * output[1],):
        return "an output gate inside q_proj"
    if norm and norm == query[:1] and config.get("num_attention_heads") != 1:
        return "one query norm over all heads"
    return None


def _unknown_layer(config: dict[str, Any]) -> str | None:
    name, trainer_format = class_name(config), format_of(config)
    if trainer_format.embeds_in_each_layer and config.get("num_hidden_layers", 1) != 1:
        return "several layers that each read the token embeddings"
    if trainer_format.nested or name in (*trainer_format.classes, *_FORMER_CLASSES):
        return None
    releases = [load_release(engine) for engine in ("sglang", "vllm")]
    if any(name.lower() in map(str.lower, release.draft_classes) for release in releases):
        return None
    # Some trainers copy the target's class name. Then model_type shows which layer they built.
    if name and not any(name in (*release.targets, *release.refused) for release in releases):
        return f"the unknown class {clip(name)}"
    model_type = config.get("model_type")
    if isinstance(model_type, str) and model_type not in DRAFT_MODEL_TYPES:
        return f"no draft class, and the layer of the model_type {clip(model_type)}"
    keys = [] if name else [key for key in config if key not in (*ConfigV2.model_fields, *_KEYS_OF_TRANSFORMERS)]
    return f"no class, and a layer that may depend on {listing(map(clip, keys))}" if keys else None


def unmerged_adapter(files: Iterable[str], tensors: Iterable[str]) -> str | None:
    """Describe an adapter in the draft's folder, which is told by PEFT's file name or by LoRA's tensor names."""
    names = [name for name in files if name.startswith("adapter_model.")] or [
        name for name in tensors if ".lora_" in name
    ]
    if not names:
        return None
    return (
        f"The draft has an adapter ({listing(names, 2)}). eagle3-spec does not cover adapters, and no engine applies "
        "one to a draft. Merge it into the weights, or remove it if it has been merged already."
    )


def unknown_weights(layout: Layout) -> str | None:
    """Name the stored weights that belong to no module which any config gives the draft.

    The draft may compute with such a weight, and then no engine serves it as it was trained.
    """
    candidates = [tensor for tensor in layout.unknown if not is_bookkeeping(tensor)]
    known = _layer_modules(layout) if candidates else set()
    prefixes = {"", "model.", *(split_name(tensor.name).prefix for tensor in layout.tensors.values())}
    strange = [tensor.name for tensor in candidates if not _has_known_module(tensor.name, prefixes, known)]
    if len(strange) <= sum(name not in layout.tensors for names in layout.flags.values() for name in names):
        return None  # they may be the misnamed tensors of a flag, which the rules report
    return f"the unknown weight{'s' * (len(strange) > 1)} {listing(strange, 3)}"


def is_bookkeeping(tensor: StoredTensor) -> bool:
    """Whether trainers are known to store this beside a draft that does not compute with it."""
    is_counter = tensor.dtype in INTEGERS and tensor.elements == 1
    return is_counter or _TRAINING_ONLY.fullmatch(tensor.name) is not None


def _has_known_module(stored: str, prefixes: set[str], layer_modules: set[str]) -> bool:
    """Whether this is a surplus tensor of a known module, such as a bias, which the rules report."""
    name = split_name(stored)
    if name.prefix not in prefixes:
        return False
    in_layer = _IN_LAYER.fullmatch(name.canonical)
    return in_layer[1] in layer_modules if in_layer else _TOP_LEVEL.fullmatch(name.canonical) is not None


def _layer_modules(layout: Layout) -> set[str]:
    spec = replace(layout.spec, num_hidden_layers=1, qk_norm=True, q_lora_rank=1)
    names = [name for mla in (False, True) for name in tensor_table(replace(spec, mla=mla))]
    names += [*spec.trainer_format.tensor_names, "layers.0.self_attn.qkv_proj", "layers.0.mlp.gate_up_proj"]
    return {found[1] for name in names if (found := _IN_LAYER.fullmatch(name))}


def unsupported_storage(settings: Mapping[str, Any], tensors: Tensors) -> str | None:
    """The way of storing weights that is not known, if the draft uses one. Known packed matrices have a `block`."""
    if (scheme := read_quantisation(settings).unsupported) and not contradicts_method(settings, tensors):
        return f"a quantisation scheme that is not supported ({scheme})"
    if any(_is_packed_otherwise(name, tensors) for name in tensors):
        return "weights in a packed format other than ModelOpt's NVFP4 and the INT4 and INT8 of compressed-tensors"
    if (size := nvfp4_group(settings)) != NVFP4_GROUP and any(_has_groups_of(size, name, tensors) for name in tensors):
        return f"NVFP4 weights in groups of {size}"
    fused = ("qkv_proj.weight_scale", "gate_up_proj.weight_scale")
    if any(name.endswith(fused) and tensor.shape in ((2,), (3,)) for name, tensor in tensors.items()):
        return "a scale for each part of a fused projection"
    return None


def _has_groups_of(size: int, name: str, tensors: Tensors) -> bool:
    matrix, scale = tensors[name], tensors.get(f"{name}_scale")
    return matrix.dtype == NVFP4 and scale is not None and scale.elements * size == matrix.elements


def _is_packed_otherwise(name: str, tensors: Tensors) -> bool:
    if (tensor := tensors[name]).block:
        return False
    has_scale = tensor.dtype in INTEGERS and f"{name}_scale" in tensors
    return name.endswith(_OTHER_PACKING) or BITS[tensor.dtype] < 8 or has_scale
