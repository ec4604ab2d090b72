"""Tell which producer wrote a config, and map every dialect to the one DraftSpec."""

from typing import Any

from eagle3_spec.spec.config import ConfigV2, EagleConfig
from eagle3_spec.spec.draft import Dialect, DraftSpec
from eagle3_spec.spec.parse import ParsedConfig
from eagle3_spec.spec.pointers import Place, lookup, walk
from eagle3_spec.spec.rope import active_key, resolve_rope

IDS_KEY = "eagle_aux_hidden_state_layer_ids"
ANGELSLIM_IDS_KEY = "aux_hidden_states_layer_ids"
DTYPE_ALIASES = {"half": "float16", "float": "float32", "double": "float64"}

_MODELOPT_KEYS = ("use_input_layernorm_in_first_layer", "use_last_layernorm", "use_mtp_layernorm")
_FOLLOWERS = ("num_key_value_heads", "head_dim", "draft_vocab_size", "target_hidden_size")
# Where a config class of transformers has a fixed default in place of Llama's derived one.
_CLASS_DEFAULTS = {
    "qwen2": {"num_key_value_heads": 32},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
}


def dialect_of(parsed: ParsedConfig) -> Dialect:
    data, name = parsed.data, parsed.flat.architectures[0]
    eagle = data.get("eagle_config")
    if parsed.nested:
        return "speculators"
    if "_torchspec_version" in data:
        return "torchspec"
    if isinstance(eagle, dict) and any(key in eagle for key in _MODELOPT_KEYS):
        return "modelopt"
    if ANGELSLIM_IDS_KEY in data or (name.endswith("Eagle3LlamaForCausalLM") and "target_model_type" in data):
        return "angelslim"
    return "eagle" if name == "LlamaForCausalLM" else "specforge"


def draft_spec(parsed: ParsedConfig) -> DraftSpec:
    config = parsed.flat
    eagle = config.eagle_config or EagleConfig()
    dtype = config.dtype or config.torch_dtype
    sizes = _stated_sizes(parsed)
    qk_norm, mla = _has_qk_norm(parsed), _is_mla(config)
    allowed = {"qk_norm": config.model_type == "qwen3" or config.use_qk_norm, "mla": config.kv_lora_rank}
    demanded = {"qk_norm": qk_norm, "mla": mla}
    return DraftSpec(
        dialect=dialect_of(parsed),
        architecture=config.architectures[0],
        model_type=config.model_type,
        dtype=DTYPE_ALIASES.get(dtype, dtype) if dtype else None,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_hidden_layers=config.num_hidden_layers,
        num_attention_heads=config.num_attention_heads,
        num_key_value_heads=sizes["num_key_value_heads"] or config.num_attention_heads,
        head_dim=sizes["head_dim"] or max(config.hidden_size // config.num_attention_heads, 1),
        vocab_size=config.vocab_size,
        draft_vocab_size=config.draft_vocab_size or config.vocab_size,
        target_hidden_size=config.target_hidden_size or config.hidden_size,
        num_aux_hidden_states=next(iter(aux_counts(parsed).values()), 3),
        use_aux_hidden_state=eagle.use_aux_hidden_state,
        fc_norm=bool(config.fc_norm or config.use_aux_norm),
        norm_before_fc=bool(config.norm_before_fc if eagle.norm_before_fc is None else eagle.norm_before_fc),
        norm_output=bool(config.norm_output),
        norm_before_residual=bool(config.norm_before_residual),
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        bias=bool(config.bias),
        qk_norm=qk_norm,
        tie_word_embeddings=config.tie_word_embeddings,
        mla=mla,
        q_lora_rank=config.q_lora_rank,
        kv_lora_rank=config.kv_lora_rank or 512,
        qk_nope_head_dim=config.qk_nope_head_dim or 128,
        qk_rope_head_dim=config.qk_rope_head_dim or 64,
        v_head_dim=config.v_head_dim or 128,
        rms_norm_eps=config.rms_norm_eps,
        logit_scale=config.logit_scale or 1.0,
        rope=resolve_rope(config),
        windows=_windows(config),
        quantised=bool(config.quantization_config),
        scale_block=_scale_block(config),
        nested_ids=_ids(eagle.eagle_aux_hidden_state_layer_ids),
        top_level_ids=_ids(config.eagle_aux_hidden_state_layer_ids) or _fallback_ids(parsed),
        angelslim_ids=_ids(config.aux_hidden_states_layer_ids),
        undecided=frozenset(flag for flag, on in allowed.items() if on and not demanded[flag]),
        places=_places(parsed),
        defaulted=_defaulted(parsed, sizes),
    )


def id_lists(parsed: ParsedConfig) -> dict[Place, list[int]]:
    """Every list of aux ids that the config holds."""
    eagle = parsed.flat.eagle_config or EagleConfig()
    lists: dict[Place, list[int] | None] = {
        ("eagle_config", IDS_KEY): eagle.eagle_aux_hidden_state_layer_ids,
        (IDS_KEY,): parsed.flat.eagle_aux_hidden_state_layer_ids,
        (ANGELSLIM_IDS_KEY,): parsed.flat.aux_hidden_states_layer_ids,
    }
    return {place: ids for place, ids in lists.items() if ids}


def aux_counts(parsed: ParsedConfig) -> dict[Place, int]:
    """Every statement of the number of aux states, the deciding one first."""
    eagle = parsed.flat.eagle_config or EagleConfig()
    counts: dict[Place, int | None] = {("num_aux_hidden_states",): parsed.flat.num_aux_hidden_states}
    counts |= {place: len(ids) for place, ids in id_lists(parsed).items()}
    counts[("eagle_config", "num_aux_hidden_states")] = eagle.num_aux_hidden_states
    return {place: number for place, number in counts.items() if number}


def _ids(ids: list[int] | None) -> tuple[int, ...] | None:
    return tuple(ids) if ids else None


def _fallback_ids(parsed: ParsedConfig) -> tuple[int, ...] | None:
    """Other drafters' keys, which vLLM reads in place of absent top-level ids."""
    for place, shift in ((parsed.place("target_layer_ids"), 1), (parsed.place("eagle_config", "layer_ids"), 0)):
        ids = lookup(parsed.data, place)
        if isinstance(ids, list) and ids and all(type(index) is int for index in ids):
            return tuple(index + shift for index in ids)
    return None


def _stated_sizes(parsed: ParsedConfig) -> dict[str, Any]:
    fixed = _CLASS_DEFAULTS.get(parsed.flat.model_type, {})
    return {key: getattr(parsed.flat, key) or (None if parsed.states(key) else fixed.get(key)) for key in _FOLLOWERS}


def _defaulted(parsed: ParsedConfig, sizes: dict[str, Any]) -> frozenset[str]:
    config = parsed.flat
    unset = {key for key, value in sizes.items() if value is None}
    unset |= set(ConfigV2.model_fields) - config.model_fields_set - {*_FOLLOWERS, "rope_theta"}
    if not (resolve_rope(config).options.rope_theta or config.rope_theta):
        unset.add("rope_theta")
    return frozenset(unset)


def _has_qk_norm(parsed: ParsedConfig) -> bool:
    """Whether vLLM, the one engine with a Qwen3-style draft class, would build that class."""
    if parsed.nested:
        return parsed.flat.model_type == "qwen3"
    return parsed.flat.architectures[0] in ("Eagle3Qwen3ForCausalLM", "Qwen3ForCausalLM")


def _is_mla(config: ConfigV2) -> bool:
    """Under a Llama class name, kv_lora_rank may be a leftover from the target's config."""
    name = config.architectures[0].lower()
    return "deepseek" in name or (config.kv_lora_rank is not None and "llama" not in name)


def _windows(config: ConfigV2) -> dict[int, int]:
    if not config.sliding_window:
        return {}
    if config.layer_types:
        sliding = [index for index, kind in enumerate(config.layer_types) if kind == "sliding_attention"]
    else:
        first = (config.max_window_layers or 0) if config.model_type in _CLASS_DEFAULTS else 0
        sliding = list(range(first, config.num_hidden_layers)) if config.use_sliding_window else []
    return dict.fromkeys(sliding, config.sliding_window)


def _scale_block(config: ConfigV2) -> tuple[int, int] | None:
    for place, value in walk(config.quantization_config):
        named = place[-1:] in (("weight_block_size",), ("block_structure",))
        if named and isinstance(value, list) and len(value) == 2 and all(type(n) is int and n > 0 for n in value):
            return value[0], value[1]
        if place[-1:] == ("weights",) and isinstance(value, dict) and value.get("strategy") == "group":
            size = value.get("group_size")
            return (1, size) if type(size) is int and size > 0 else None
    return None


def _places(parsed: ParsedConfig) -> dict[str, Place]:
    config = parsed.flat
    places = {key: parsed.place(key) for key in ConfigV2.model_fields}
    places["num_aux_hidden_states"] = next(
        iter(aux_counts(parsed)), (IDS_KEY,) if parsed.nested else ("eagle_config", IDS_KEY)
    )
    places["use_aux_hidden_state"] = ("eagle_config", "use_aux_hidden_state")
    places["mla"] = places["qk_norm"] = parsed.place("model_type" if parsed.nested else "architectures")
    if config.eagle_config and config.eagle_config.norm_before_fc is not None:
        places["norm_before_fc"] = ("eagle_config", "norm_before_fc")
    if config.use_aux_norm and not config.fc_norm:
        places["fc_norm"] = ("use_aux_norm",)
    if config.torch_dtype and not config.dtype:
        places["dtype"] = places["torch_dtype"]
    if resolve_rope(config).options.rope_theta:
        places["rope_theta"] = parsed.place(active_key(config), "rope_theta")
    return places
