"""Compute the fields of a `DraftSpec` from a parsed config, in any trainer format."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from eagle3_spec.facts.configs import class_defaults
from eagle3_spec.spec.config.fields import DTYPE_ALIASES
from eagle3_spec.spec.config.models import DraftConfig
from eagle3_spec.spec.config.parse import ParsedConfig
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.paths import ABSENT, ConfigPath, lookup, walk
from eagle3_spec.spec.rope import UNSCALED_YARN, Rope, active_key, resolve_rope
from eagle3_spec.spec.settings import Setting

_COPIED = ("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_DERIVED_SIZES = ("num_key_value_heads", "head_dim", "draft_vocab_size", "target_hidden_size")
# Qwen's config classes ignore sliding_window unless use_sliding_window is true.
QWEN_TYPES = ("qwen2", "qwen3")


def decoder_fields(parsed: ParsedConfig, spec_class: type[DraftSpec], *, qk_norm: bool, mla: bool) -> dict[str, Any]:
    """Return the `DraftSpec` fields that all algorithms share. The caller selects the layer with the two flags."""
    config = parsed.flat
    dtype = config.dtype or config.torch_dtype
    sizes = _configured_sizes(parsed, mla)
    hinted_flags = {"qk_norm": config.model_type == "qwen3" or config.use_qk_norm, "mla": config.kv_lora_rank}
    required_flags = {"qk_norm": qk_norm, "mla": mla}
    copied: dict[str, Any] = {key: getattr(config, key) for key in _COPIED}
    copied |= read_settings(parsed, spec_class) | required_flags
    return dict(
        **copied,
        trainer_format=parsed.trainer_format,
        architecture=config.architectures[0],
        dtype=DTYPE_ALIASES.get(dtype, dtype) if dtype else None,
        num_key_value_heads=sizes["num_key_value_heads"] or config.num_attention_heads,
        head_dim=sizes["head_dim"] or max(config.hidden_size // config.num_attention_heads, 1),
        draft_vocab_size=config.draft_vocab_size or config.vocab_size,
        target_hidden_size=config.target_hidden_size or config.hidden_size,
        q_lora_rank=config.q_lora_rank,
        kv_lora_rank=config.kv_lora_rank or 512,
        qk_nope_head_dim=config.qk_nope_head_dim or 128,
        qk_rope_head_dim=config.qk_rope_head_dim or 64,
        v_head_dim=config.v_head_dim or 128,
        rope=_trained_rope(parsed, mla),
        windows={} if parsed.trainer_format.ignores_window else configured_windows(config),
        quantised=bool(config.quantization_config),
        scale_block=_scale_block(config),
        optional_flags=frozenset(flag for flag in hinted_flags if hinted_flags[flag] and not required_flags[flag]),
        paths=_field_paths(parsed, spec_class),
        defaulted=_defaulted_fields(parsed, sizes),
    )


def read_settings(
    parsed: ParsedConfig, spec_class: type[DraftSpec], is_read: Callable[[ConfigPath], bool] = lambda _: True
) -> dict[str, Any]:
    """Return the value of each of `field_settings`. To imitate an engine that ignores some keys, pass `is_read`."""
    values = {}
    for row in spec_class.field_settings():
        key = _deciding_key(parsed, row, filter(is_read, row.keys))
        values[row.name] = _value_at(parsed, row, key) if key else row.default
    return values


def _deciding_key(parsed: ParsedConfig, row: Setting, keys: Iterable[ConfigPath]) -> ConfigPath | None:
    """Return the first of the keys that sets this setting, or None if the default applies."""
    ignored_values = (None,) if row.first_key_decides else (None, row.default)
    return next((key for key in keys if _value_at(parsed, row, key) not in ignored_values), None)


def _value_at(parsed: ParsedConfig, row: Setting, key: ConfigPath) -> Any:
    """Return the config's value for a key, or None if the key is missing or its value has the wrong type."""
    value: Any = parsed.flat
    for step in key:
        value = getattr(value, str(step), ABSENT)
    if value is ABSENT and key[0] not in parsed.invalid_keys:
        value = lookup(parsed.data, parsed.path_of(*key))  # the config model has no field for this key
        if type(value) is int and type(row.default) is float and abs(value) < 2**53:
            value = float(value)
    return value if type(value) is row.value_type else None


def _configured_sizes(parsed: ParsedConfig, mla: bool) -> dict[str, Any]:
    """Return each of `_DERIVED_SIZES` as the config or its class sets it, or None if it must be derived."""
    config = parsed.flat
    # Some config classes have a fixed default, such as Qwen3's head_dim. An MLA layer does not use those sizes.
    defaults = {} if mla else class_defaults(config.model_type)
    return {key: getattr(config, key) or (None if parsed.has_key(key) else defaults.get(key)) for key in _DERIVED_SIZES}


def _defaulted_fields(parsed: ParsedConfig, sizes: dict[str, Any]) -> frozenset[str]:
    config = parsed.flat
    # The derived sizes and rope_theta can also get a value from elsewhere, so a missing key is not enough for them.
    unset = {key for key, value in sizes.items() if value is None}
    unset |= set(type(config).model_fields) - config.model_fields_set - {*_DERIVED_SIZES, "rope_theta"}
    if not (resolve_rope(config).options.rope_theta or config.rope_theta):
        unset.add("rope_theta")
    return frozenset(unset)


def _trained_rope(parsed: ParsedConfig, mla: bool) -> Rope:
    """Return the config's RoPE settings, without YaRN's attention scaling if the trainer does not apply it."""
    rope = resolve_rope(parsed.flat)
    if parsed.trainer_format.ignores_yarn_scale and rope.kind == "yarn" and mla:
        return replace(rope, options=rope.options.model_copy(update=UNSCALED_YARN))
    return rope


def configured_windows(config: DraftConfig) -> dict[int, int]:
    """Return the window size that the config gives each sliding-window layer, by layer index."""
    is_qwen = config.model_type in QWEN_TYPES
    if not config.sliding_window or (is_qwen and not config.use_sliding_window):
        return {}
    if config.layer_types:
        sliding = [index for index, name in enumerate(config.layer_types) if name == "sliding_attention"]
    else:
        first_sliding = (config.max_window_layers or 0) if is_qwen else 0
        sliding = list(range(first_sliding, config.num_hidden_layers)) if config.use_sliding_window else []
    return dict.fromkeys(sliding, config.sliding_window)


def _scale_block(config: DraftConfig) -> tuple[int, int] | None:
    """Return the number of rows and columns that one scale covers, if quantization_config sets it."""
    for path, value in walk(config.quantization_config):
        is_block_key = path[-1:] in (("weight_block_size",), ("block_structure",))
        is_pair = isinstance(value, list) and len(value) == 2
        if is_block_key and is_pair and all(type(size) is int and size > 0 for size in value):
            return value[0], value[1]
        if path[-1:] == ("weights",) and isinstance(value, dict) and value.get("strategy") == "group":
            size = value.get("group_size")  # a group is a block of one row
            return (1, size) if type(size) is int and size > 0 else None
    return None


def _field_paths(parsed: ParsedConfig, spec_class: type[DraftSpec]) -> dict[str, ConfigPath]:
    config = parsed.flat
    paths = {key: parsed.path_of(key) for key in type(config).model_fields}
    paths["mla"] = paths["qk_norm"] = parsed.path_of(parsed.trainer_format.class_key)
    for row in spec_class.field_settings():
        if row.keys:
            usual_key = (row.name,) if (row.name,) in row.keys else row.keys[0]
            key = _deciding_key(parsed, row, row.keys) or usual_key
            paths[row.name] = parsed.path_of(*key)
    if config.torch_dtype and not config.dtype:
        paths["dtype"] = paths["torch_dtype"]
    if resolve_rope(config).options.rope_theta:
        paths["rope_theta"] = parsed.path_of(active_key(config), "rope_theta")
    return paths
