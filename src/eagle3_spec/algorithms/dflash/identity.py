"""Recognise a DFlash or DSpark draft, and name the related drafts that eagle3-spec does not support."""

import re
from collections.abc import Collection
from typing import Any

from eagle3_spec.algorithms.dflash.spec import OPTIONS_KEY
from eagle3_spec.facts.releases import load_release
from eagle3_spec.spec.config import gguf
from eagle3_spec.spec.config.formats import LAYER_KEY, class_name, is_speculators, type_labels
from eagle3_spec.spec.tensors.packed import Tensors
from eagle3_spec.wording import clip

DFLASH_CLASS = "DFlashDraftModel"
DSPARK_CLASS = "DSparkDraftModel"
DEEPSPEC_CLASS = "Qwen3DSparkModel"
TRANSFORMERS_CLASS = "MuseGlimmerAssistantModel"
TRANSFORMERS_TYPE = "muse_glimmer_assistant"
_CLASSES = (DFLASH_CLASS, DSPARK_CLASS, DEEPSPEC_CLASS, TRANSFORMERS_CLASS, "DFlashSpeculator", "DSparkSpeculator")
_MASK_EMBEDDING_FILE = "mask_embedding.pt"

# The algorithms that build on DFlash. Each has a regular expression for its class, its config keys and its tensors.
_RELATED_ALGORITHMS = {
    "DFlash2": r"dflash2|^(conv_kernel_size|selector_rank)$|(attention|mlp)_conv\.|candidate_selector\.",
    "Domino": r"domino|prefix_gru\.",
    "DSpine": "dspine",
    "XPress": "xpress",
    "DFly": "dfly",
    "LiLiCorr": "lilicorr",
}
_FAMILY_LABEL = re.compile("|".join(("dflash", "dspark", "muse_?glimmer_?assistant", *_RELATED_ALGORITHMS)), re.I)
# The config keys that change the layers, each with the value at which it has no effect and a description.
_UNSUPPORTED_KEYS: dict[str, tuple[object, str]] = {
    "attention_sink_bias": (False, "attention sinks"),
    "add_swa_attention_sink_bias": (False, "attention sinks"),
    "attention_value_scale": (1, "scaled attention values"),
    "use_gemma_norm": (False, "Gemma's norms"),
    "use_hc": (False, "hyper-connections"),
    "mtp_t1_residual": (False, "a residual connection from a multi-token prediction head"),
    "output_multiplier": (1, "scaled logits"),
    "final_logit_softcapping": (0, "capped logits"),
    "use_aux_hidden_state": (True, "no aux hidden states"),
}
_EXPERT_KEYS = ("num_experts", "n_routed_experts", "num_local_experts")


def _all_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config's values that are not null, including those in dflash_config and in speculators' layer."""
    parts = (config.get(LAYER_KEY), config, config.get(OPTIONS_KEY))
    return {key: value for part in parts if isinstance(part, dict) for key, value in part.items() if value is not None}


def algorithm_name(config: dict[str, Any], tensors: Tensors) -> str | None:
    """Return dflash or dspark if the files are such a draft or a variant of one, and otherwise None."""
    labels = " ".join([*type_labels(config), str(config.get(gguf.ARCHITECTURE, ""))])
    has_block_tensors = "hidden_norm.weight" in tensors and "block_size" in config  # EAGLE-3's is inside its layer
    if "eagle" in labels and not has_block_tensors:
        return None
    if not (_FAMILY_LABEL.search(labels) or config.get(OPTIONS_KEY) or config.get("markov_rank") or has_block_tensors):
        return None
    keys = _all_keys(config)
    has_heads = any("markov_head." in name or "confidence_head." in name for name in tensors)
    if has_heads or keys.get("markov_rank") or keys.get("enable_confidence_head"):
        return "dspark"
    # DeepSpec uses its DSpark class for DFlash too, with both heads turned off.
    is_dflash_from_deepspec = class_name(config) == DEEPSPEC_CLASS and keys.get("markov_rank") == 0
    return "dspark" if "dspark" in labels and not is_dflash_from_deepspec else "dflash"


def unsupported_variant(title: str, config: dict[str, Any], tensors: Tensors, files: Collection[str]) -> str | None:
    """Describe the draft if it is not a plain DFlash or DSpark draft. `title` is the name of one of those two."""
    if gguf.ARCHITECTURE in config:
        return "a DFlash or DSpark draft in a GGUF file"
    keys = _all_keys(config)
    enabled_keys = [key for key, value in keys.items() if value]
    signs = [*type_labels(config), str(keys.get("projector_type", "")), *enabled_keys, *tensors]
    for name, pattern in _RELATED_ALGORITHMS.items():
        if any(map(re.compile(pattern).search, signs)):
            return f"{'an' if name == 'XPress' else 'a'} {name} draft"
    difference = _other_layers(config, keys, tensors) or _other_options(keys, tensors) or _other_class(config)
    if not difference and _MASK_EMBEDDING_FILE in files:
        difference = f"its own embedding for the mask token ({_MASK_EMBEDDING_FILE})"
    return difference and f"a {title} draft with {difference}"


def _other_layers(config: dict[str, Any], keys: dict[str, Any], tensors: Tensors) -> str | None:
    model_type = str(keys.get("model_type"))
    if model_type.startswith("deepseek_v4"):
        return "DeepSeek-V4's layers"
    # A trainer may copy the target's keys into a config for dense Qwen3 layers, so these keys alone prove nothing.
    has_dense_config = model_type in ("qwen3", "llama") and not _other_class(config)
    has_mla_config = "mla" in str([keys.get("attention_mode"), keys.get("attention_modes")]).lower()
    has_mla_config |= bool(keys.get("kv_lora_rank")) and not (has_dense_config and tensors)
    if has_mla_config or any("kv_a_proj" in name for name in tensors):
        return "multi-head latent attention (MLA)"
    has_dense_mlp = any(name.endswith("mlp.down_proj.weight") for name in tensors)
    has_moe_config = any(map(keys.get, _EXPERT_KEYS)) and not has_dense_mlp
    if has_moe_config or any(".experts." in name for name in tensors):
        return "mixture-of-experts (MoE) layers"
    return None


def _other_options(keys: dict[str, Any], tensors: Tensors) -> str | None:
    for key, (plain_value, description) in _UNSUPPORTED_KEYS.items():
        if keys.get(key, plain_value) != plain_value:
            return f"{description} ({key})"
    if any(name.endswith("attention_sink_bias") for name in tensors):
        return "attention sinks"
    if (projector := keys.get("projector_type", "dflash")) not in ("dflash", "dspark"):
        return f"the projector_type {clip(str(projector))}"
    return "the Markov head rnn_hidden" if keys.get("markov_head_type") == "rnn_hidden" else None


def _other_class(config: dict[str, Any]) -> str | None:
    """Describe an unknown model class. A rule reports a missing class, and that of a target or of EAGLE-3."""
    name = class_name(config)
    if not name or name.lower() in map(str.lower, _CLASSES) or (is_speculators(config) and "Speculator" in name):
        return None
    release = load_release("vllm")
    return None if name in (*release.targets, *release.refused, *release.draft_classes) else f"the class {clip(name)}"
