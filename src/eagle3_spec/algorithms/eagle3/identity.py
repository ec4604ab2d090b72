"""Distinguish a supported EAGLE-3 draft from other kinds of model, and from variants that cannot be checked."""

import re
from typing import Any

from eagle3_spec.algorithms.eagle3.config import ConfigV2
from eagle3_spec.algorithms.eagle3.formats import GGUF_ARCHITECTURE, format_of
from eagle3_spec.algorithms.eagle3.tensors import NAMES
from eagle3_spec.facts.releases import load_release
from eagle3_spec.spec.config import gguf
from eagle3_spec.spec.config.formats import class_name, is_speculators, type_labels
from eagle3_spec.spec.config.models import DRAFT_MODEL_TYPES
from eagle3_spec.spec.paths import lookup
from eagle3_spec.spec.tensor_names import layer_of
from eagle3_spec.spec.tensors.packed import Tensors
from eagle3_spec.wording import clip, listing, show

_FULL_MODEL = "a full model, such as the target"
_EAGLE_1 = "an EAGLE-1 or EAGLE-2 draft"
OTHER_DRAFTS = {
    "medusa": "a set of Medusa heads",
    "mtp|nextn": "a multi-token prediction (MTP) head",
    "eagle[4-9]": "a draft of a later EAGLE generation",
    "mlp_?speculator|^mlp$": "an MLP speculator",
}
"""The other kinds of draft model. Each has a regular expression for its class or model_type, and a description."""
EAGLE3_KEYS = ("draft_vocab_size", "eagle_config", "eagle_aux_hidden_state_layer_ids")

# Older releases of SpecForge, TorchSpec and AngelSlim wrote these names for the Llama layer and the MLA layer.
_FORMER_CLASSES = (
    *("Qwen2ForCausalLMEagle3", "Eagle3LLamaforCausalLM"),
    *("DeepseekV3ForCausalLMEagle3", "DeepSeekForCausalLMEagle3"),
)
_TRANSFORMERS_METADATA = ("transformers_version", "_name_or_path")
_UNSUPPORTED_MLA_KEYS = ("mla_use_nope", "mla_use_output_gate")


def other_model_kind(config: dict[str, Any], tensors: Tensors) -> str | None:
    """Describe the kind of model that the files seem to be, or return None if they are an EAGLE-3 draft."""
    if (architecture := config.get(gguf.ARCHITECTURE)) is not None:
        return _kind_from_gguf(str(architecture))
    labels = type_labels(config)
    if config.get("medusa_num_heads") and not _claims_eagle3(labels):
        labels.append("medusa")
    if kind := _other_draft_kind(labels):
        return kind
    if config.get("speculators_model_type") == "eagle":
        return _EAGLE_1
    names = {NAMES.split(name).canonical for name in tensors}
    if any(name.endswith("hidden_norm.weight") or name in ("d2t", "t2d") for name in names):
        return None
    if description := _kind_from_tensors(names, tensors):
        return description
    claims_eagle3 = _claims_eagle3(labels) or is_speculators(config) or any(key in config for key in EAGLE3_KEYS)
    return None if claims_eagle3 else _kind_from_layer_count(config)


def _kind_from_gguf(name: str) -> str | None:
    if name == GGUF_ARCHITECTURE.name:
        return None
    return f"{_other_draft_kind([name]) or 'another model'} in GGUF, with the architecture {show(name)}"


def _other_draft_kind(labels: list[str]) -> str | None:
    kinds = (kind for pattern, kind in OTHER_DRAFTS.items() for label in labels if re.search(pattern, label))
    return next(kinds, None)


def _claims_eagle3(labels: list[str]) -> bool:
    return any("eagle3" in label or "peagle" in label for label in labels)


def _kind_from_tensors(names: set[str], tensors: Tensors) -> str | None:
    """Describe the model if its tensors show that it is not an EAGLE-3 draft. `names` are the canonical names."""
    if any("medusa" in name for name in names):
        return OTHER_DRAFTS["medusa"]
    if any(name.endswith("eh_proj.weight") for name in names):
        return OTHER_DRAFTS["mtp|nextn"]
    fc = next((tensor for name, tensor in tensors.items() if NAMES.split(name).canonical == "fc.weight"), None)
    if fc is None:
        return _FULL_MODEL if len({layer_of(name) for name in names} - {None}) > 1 else None
    # In EAGLE-1 and EAGLE-2, fc combines the token embedding with a single hidden state.
    has_two_inputs = len(fc.shape) == 2 and fc.shape[1] == 2 * fc.shape[0]
    return _EAGLE_1 if has_two_inputs and "norm.weight" not in names else None


def _kind_from_layer_count(config: dict[str, Any]) -> str:
    """Guess the kind of model for a config that has no sign of EAGLE-3."""
    text_config = config.get("text_config")
    layers = (text_config if isinstance(text_config, dict) else config).get("num_hidden_layers", config.get("n_layer"))
    if not isinstance(layers, int):
        return "some other JSON file, with no draft's fields in it"
    return _EAGLE_1 if layers == 1 else _FULL_MODEL


def unsupported_structure(config: dict[str, Any], tensors: Tensors) -> str | None:
    """Describe a part of the draft that the tensor table has no rows for, if there is one.

    The text completes the sentence "This is an EAGLE-3 variant with ...".
    """
    labels = " ".join(type_labels(config))
    steps = lookup(config, ("eagle_config", "parallel_draft_step"))
    has_parallel_steps = isinstance(steps, int) and steps > 1
    has_parallel_tensors = any("mask_hidden" in name or "parallel_draft_heads" in name for name in tensors)
    if "peagle" in labels or config.get("parallel_drafting") is True or has_parallel_steps or has_parallel_tensors:
        return "parallel drafting (P-EAGLE)"
    has_dense_mlp = any(name.endswith("mlp.down_proj.weight") for name in tensors)
    if any(".experts." in name for name in tensors) or ("moe" in class_name(config).lower() and not has_dense_mlp):
        return "a mixture-of-experts layer"
    if any(NAMES.split(name).canonical.startswith(("lm_head.down", "lm_head.up")) for name in tensors):
        return "an lm_head that is factored into two matrices"
    eagle_config = config["eagle_config"] if isinstance(config.get("eagle_config"), dict) else {}
    if eagle_config.get("eh_proj_before_attn") or eagle_config.get("next_layer_regular") is False:
        return "a type of layer that only TensorRT-LLM supports"
    return _unsupported_attention(config, tensors) or _unsupported_layer(config)


def _unsupported_attention(config: dict[str, Any], tensors: Tensors) -> str | None:
    if config.get("kv_lora_rank") and (keys := [key for key in _UNSUPPORTED_MLA_KEYS if config.get(key)]):
        return f"{listing(keys)} in its attention"
    shapes = {NAMES.split(name).canonical: tensor.shape for name, tensor in tensors.items()}
    query, output, norm = (
        shapes.get(f"layers.0.self_attn.{name}.weight", ()) for name in ("q_proj", "o_proj", "q_norm")
    )
    # A gate doubles the rows of q_proj. A norm for each head has head_dim values, and not one for each row of q_proj.
    if config.get("attn_output_gate") and len(output) == 2 and query[:1] == (2 * output[1],):
        return "an output gate inside q_proj"
    if norm and norm == query[:1] and config.get("num_attention_heads") != 1:
        return "one query norm over all heads"
    return None


def _unsupported_layer(config: dict[str, Any]) -> str | None:
    """Describe the draft's layer if the config does not select a layer that eagle3-spec knows."""
    name = class_name(config)
    trainer_format = format_of(config)
    if trainer_format.embeds_in_each_layer and config.get("num_hidden_layers", 1) != 1:
        return "several layers that each read the token embeddings"
    if trainer_format.is_speculators or name in (*trainer_format.classes, *_FORMER_CLASSES):
        return None
    releases = [load_release(engine) for engine in ("sglang", "vllm")]
    if any(name.lower() in map(str.lower, release.draft_classes) for release in releases):
        return None
    # Some trainers copy the target's class name into the draft. In that case, model_type shows which layer they built.
    if name and not any(name in (*release.targets, *release.refused) for release in releases):
        return f"the unknown class {clip(name)}"
    model_type = config.get("model_type")
    if isinstance(model_type, str) and model_type not in DRAFT_MODEL_TYPES:
        return f"the unknown model_type {clip(model_type)} and no draft class in architectures"
    if name:
        return None
    keys = [key for key in config if key not in (*ConfigV2.model_fields, *_TRANSFORMERS_METADATA)]
    if not keys:
        return None
    return f"no class in architectures, and unknown keys that may change its layer ({listing(map(clip, keys))})"
