"""Tell a supported EAGLE-3 draft from other kinds of model, and from variants that eagle3-spec cannot check."""

import re
from typing import Any

from eagle3_spec.algorithms.eagle3.config import ConfigV2
from eagle3_spec.algorithms.eagle3.formats import GGUF_ARCHITECTURE, format_of
from eagle3_spec.algorithms.eagle3.tensors import NAMES
from eagle3_spec.facts.releases import load_release
from eagle3_spec.spec.config import gguf
from eagle3_spec.spec.config.formats import class_name, is_speculators
from eagle3_spec.spec.config.models import DRAFT_MODEL_TYPES
from eagle3_spec.spec.paths import lookup
from eagle3_spec.spec.tensor_names import layer_of
from eagle3_spec.spec.tensors.packed import Tensors
from eagle3_spec.wording import clip, listing, show

_FULL_MODEL = "a full model, such as the target"
_EAGLE_1 = "an EAGLE-1 or EAGLE-2 draft"
BY_NAME = {
    "medusa": "a set of Medusa heads",
    "dspark": "a DSpark draft",
    "dflash": "a DFlash draft",
    "mtp|nextn": "a multi-token prediction (MTP) head",
    "eagle[4-9]": "a draft of a later EAGLE generation",
    "mlp_?speculator|^mlp$": "an MLP speculator",
}
BY_KEY = {"medusa_num_heads": "medusa", "markov_rank": "dspark", "dflash_config": "dflash"}
EAGLE_3_KEYS = ("draft_vocab_size", "eagle_config", "eagle_aux_hidden_state_layer_ids")

# Older releases of SpecForge, TorchSpec and AngelSlim wrote these names for the Llama layer and the MLA layer.
_FORMER_CLASSES = ["Qwen2ForCausalLMEagle3", "DeepseekV3ForCausalLMEagle3", "DeepSeekForCausalLMEagle3"]
_FORMER_CLASSES += ["Eagle3LLamaforCausalLM"]
_KEYS_OF_TRANSFORMERS = ("transformers_version", "_name_or_path")
_MLA_KEYS = ("mla_use_nope", "mla_use_output_gate")


def other_model_kind(config: dict[str, Any], tensors: Tensors) -> str | None:
    """What the files seem to be, or None if they are an EAGLE-3 draft."""
    if (architecture := config.get(gguf.ARCHITECTURE)) is not None:
        return _by_architecture(str(architecture))
    labels = labels_of(config)
    labels += [label for key, label in BY_KEY.items() if config.get(key) and not _claims_eagle3(labels)]
    for pattern, kind in BY_NAME.items():
        if any(re.search(pattern, label) for label in labels):
            return kind
    if config.get("speculators_model_type") == "eagle":
        return _EAGLE_1
    names = {NAMES.split(name).canonical for name in tensors}
    if "hidden_norm.weight" in tensors and "block_size" in config:
        return BY_NAME["dflash"]
    if any(name.endswith("hidden_norm.weight") or name in ("d2t", "t2d") for name in names):
        return None
    claimed = _claims_eagle3(labels) or is_speculators(config) or any(key in config for key in EAGLE_3_KEYS)
    return _by_tensors(names, tensors) or (None if claimed else _by_config(config))


def labels_of(config: dict[str, Any]) -> list[str]:
    labels = [class_name(config), config.get("model_type"), config.get("speculators_model_type")]
    return [label.lower() for label in labels if isinstance(label, str)]


def _by_architecture(name: str) -> str | None:
    if name == GGUF_ARCHITECTURE.name:
        return None
    kinds = (kind for pattern, kind in BY_NAME.items() if re.search(pattern, name))
    return f"{next(kinds, 'another model')} in GGUF, with the architecture {show(name)}"


def _claims_eagle3(labels: list[str]) -> bool:
    return any("eagle3" in label or "peagle" in label for label in labels)


def _by_tensors(names: set[str], tensors: Tensors) -> str | None:
    if any("medusa" in name for name in names):
        return BY_NAME["medusa"]
    if any(name.endswith("eh_proj.weight") for name in names):
        return BY_NAME["mtp|nextn"]
    fc = next((tensor for name, tensor in tensors.items() if NAMES.split(name).canonical == "fc.weight"), None)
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
    if any(NAMES.split(name).canonical.startswith(("lm_head.down", "lm_head.up")) for name in tensors):
        return "a factored head"
    eagle = config.get("eagle_config")
    if isinstance(eagle, dict) and (eagle.get("eh_proj_before_attn") or eagle.get("next_layer_regular") is False):
        return "a layer form that only TensorRT-LLM has"
    return _unknown_attention(config, tensors) or _unknown_layer(config)


def _unknown_attention(config: dict[str, Any], tensors: Tensors) -> str | None:
    if config.get("kv_lora_rank") and (keys := [key for key in _MLA_KEYS if config.get(key)]):
        return f"{listing(keys)} in its attention"
    shapes = {NAMES.split(name).canonical: tensor.shape for name, tensor in tensors.items()}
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
