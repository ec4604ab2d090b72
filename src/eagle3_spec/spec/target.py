"""Read the parts of a target's config that matter to its draft."""

import math
import re
from dataclasses import dataclass
from typing import Any

from eagle3_spec.facts.configs import class_defaults, is_built_in
from eagle3_spec.spec.config.fields import DTYPE_ALIASES
from eagle3_spec.spec.config.formats import class_name

# A multimodal config has its language model's fields in one of these objects.
_NESTED_CONFIGS = ("thinker_config", "text_config", "language_config", "llm_config")
_CONTEXT_KEYS = ("max_sequence_length", "seq_length", "max_seq_len", "model_max_length", "max_position_embeddings")
EPS_KEYS = ("rms_norm_eps", "layer_norm_eps", "layernorm_epsilon", "norm_eps", "layer_norm_epsilon")
_ROTATED = re.compile(r"quarot|spinquant|hadamard|is_rot_used': True", re.IGNORECASE)
# The next three constants were taken from the model classes of transformers 5.19.
_ZERO_CENTRED_NORMS = re.compile(r"(recurrent_|vault)?gemma([23](_text)?)?|(qwen3_next|qwen3_5|minimax_m3|step3p).*")
_LOGIT_FACTORS = ("logit_scale", "lm_head_multiplier", "output_multiplier")
_LOGIT_DIVISORS = ("logits_scaling", "logits_mup_width_multiplier")
_KNOWN_LOGIT_KEYS = (*_LOGIT_FACTORS, *_LOGIT_DIVISORS, "final_logit_softcapping", "num_logits_to_keep")
# A key that seems to change the output logits, as opposed to those of the attention or of a router.
_LOGIT_KEY = re.compile(r"(?!.*(attn|attention|router|gate)).*(logit|(^|_)mup_|output_mult|width_mult|norm_head)")
_NOT_DENSE = re.compile(r"experts|^(linear|mamba|hybrid|ssm|conv)_")
_MAX_LAYERS = 10_000


class NotATarget(Exception):
    """The config has no usable layer count, hidden size or vocabulary size."""


@dataclass(frozen=True)
class OutputStage:
    """The settings with which a target turns its last hidden state into logits."""

    norm_eps: float
    norm_offset: int
    """1 if the final norm multiplies by 1 + weight, as Gemma's does. Otherwise 0."""
    subtracts_mean: bool
    """Whether the final norm is a LayerNorm instead of an RMSNorm."""
    scale: float
    """The factor that multiplies the logits."""
    cap: float | None
    """The value of final_logit_softcapping."""
    unknown_key: str | None
    """A config key that seems to change the logits in a way that eagle3-spec does not know."""


@dataclass(frozen=True)
class TargetCache:
    """The part of a target's KV cache that grows with the context."""

    layers: int
    """The number of layers that attend to the whole context."""
    kv_heads: int
    values_per_kv_head: int
    """The number of values that one layer caches for one token and one key/value head."""

    @property
    def values_per_token(self) -> int:
        return self.layers * self.kv_heads * self.values_per_kv_head


@dataclass(frozen=True)
class TargetSpec:
    """The sizes and features of a target model."""

    architecture: str
    model_type: str
    text_type: str
    """The model_type of the language model, which is nested in a multimodal config."""
    layers: int
    hidden_size: int
    vocab_size: int
    heads: int | None
    head_dim: int | None
    cache: TargetCache | None
    """None if the config does not give the attention's sizes."""
    dtype: str | None
    context: int
    original_context: int | None
    """The top-level original_max_position_embeddings."""
    rope_theta: float | None
    rope_scaling: str | None
    """The scaling type, such as yarn. None if RoPE is not scaled."""
    token_ids: dict[str, frozenset[int]]
    padding_ids: frozenset[int]
    output: OutputStage
    tied: bool
    """Whether tie_word_embeddings is true."""
    may_be_tied: bool
    """Whether tie_word_embeddings is true at any level of the config, or is missing from an unquantised model.

    transformers 4 leaves the key out if it is true.
    """
    dense: bool
    """Whether the model has neither experts nor recurrent layers."""
    mla: bool
    sparse_attention: bool
    """Whether the model has DeepSeek's sparse attention, in which an indexer selects the positions."""
    quantised: bool
    quantisation_method: str
    rotated: bool
    """Whether the quantiser rotated the hidden states into another basis, as QuaRot and SpinQuant do."""
    reads_images: bool
    early_vision_layers: int
    """The number of layers at the start of the model after which image features are added."""
    remote_code: bool
    """Whether the config points to custom model code with auto_map."""
    built_in: bool
    """Whether transformers 5 has config classes for the model and for its language model."""


def target_spec(config: dict[str, Any], side_settings: dict[str, Any] | None = None) -> TargetSpec:
    """Read a target's config. `side_settings` are the quantisation settings from a separate file, if there is one."""
    text = language_model(config)  # in this module, `text` is the config of the text model
    layers = first_positive_int(text, "num_hidden_layers", "num_layers", "n_layer") or _listed_layers(text)
    hidden_size = first_positive_int(text, "hidden_size", "n_embd")
    vocab_size = first_positive_int(text, "vocab_size")
    if not (layers and hidden_size and vocab_size) or layers > _MAX_LAYERS:
        raise NotATarget
    scaling_type = _scaling_type(text)
    heads = first_positive_int(text, "num_attention_heads", "n_head")
    head_dim = first_positive_int(text, "head_dim") or (hidden_size // heads if heads else None)
    dtype = text.get("dtype") or text.get("torch_dtype")
    quantisation = (side_settings or {}) | _object(text, "quantization_config")
    early_vision = _object(text, "vision_config").get("deepstack_visual_indexes")
    return TargetSpec(
        architecture=class_name(config),
        model_type=str(config.get("model_type", "")),
        text_type=str(text.get("model_type", "")),
        layers=layers,
        hidden_size=hidden_size,
        vocab_size=vocab_size,
        heads=heads,
        head_dim=head_dim,
        cache=_cache(text, layers, heads, head_dim) if heads and head_dim else None,
        dtype=DTYPE_ALIASES.get(dtype, dtype) if isinstance(dtype, str) else None,
        context=context_length(text),
        original_context=first_positive_int(text, "original_max_position_embeddings"),
        rope_theta=_positive_number(rope_settings(text).get("rope_theta")) or _positive_number(text.get("rope_theta")),
        rope_scaling=None if scaling_type in ("default", "mrope") else scaling_type,
        token_ids={key: token_set(text.get(key)) for key in ("bos_token_id", "eos_token_id")},
        padding_ids=token_set(text.get("pad_token_id")),
        output=_output_stage(text, hidden_size),
        tied=bool(text.get("tie_word_embeddings")),
        may_be_tied=bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings", not quantisation)),
        dense=not any(value and _NOT_DENSE.search(key) for key, value in text.items()),
        mla=bool(text.get("kv_lora_rank")),
        sparse_attention=bool(text.get("index_topk")),
        quantised=bool(quantisation),
        quantisation_method=str(quantisation.get("quant_method", "")),
        rotated=bool(_ROTATED.search(str(quantisation))),
        reads_images=bool(_object(text, "vision_config")),
        early_vision_layers=len(early_vision) if isinstance(early_vision, list) else 0,
        remote_code=bool(config.get("auto_map")),
        built_in=is_built_in(config.get("model_type")) and is_built_in(text.get("model_type")),
    )


def language_model(config: dict[str, Any]) -> dict[str, Any]:
    """Return the language model's keys, merged from every level of the config and from its class's defaults."""
    text = dict(config)
    for key in _NESTED_CONFIGS:
        text |= {name: value for name, value in _object(text, key).items() if value is not None}
    # A config without any size is probably the wrong file, so it gets no defaults that would make it look valid.
    has_sizes = first_positive_int(text, "num_hidden_layers", "hidden_size", "vocab_size")
    return class_defaults(text.get("model_type")) | text if has_sizes else text


def _listed_layers(text: dict[str, Any]) -> int | None:
    """Count the layers of a hybrid model whose config only lists the type of each layer."""
    lists = (text.get(key) for key in ("layers_block_type", "hybrid_override_pattern", "layer_types"))
    return next((len(types) for types in lists if isinstance(types, list | str)), None)


def _cache(text: dict[str, Any], layers: int, heads: int, head_dim: int) -> TargetCache:
    cache_layers = _full_attention_layers(text, layers)
    if rank := first_positive_int(text, "kv_lora_rank"):  # MLA caches the latent and one rotary key
        return TargetCache(cache_layers, 1, rank + (first_positive_int(text, "qk_rope_head_dim") or 0))
    kv_heads = first_positive_int(text, "num_key_value_heads", "num_attention_groups") or heads
    return TargetCache(cache_layers, kv_heads, 2 * head_dim)


def _full_attention_layers(text: dict[str, Any], layers: int) -> int:
    """Count the layers that attend to the whole context. If none does, every layer counts."""
    keys = ("layer_types", "layers_block_type", "hybrid_override_pattern", "hybrid_layer_pattern")
    kinds = next((text[key] for key in keys if text.get(key)), None)
    if not isinstance(kinds, list | str):
        return layers
    return sum(kind in ("full_attention", "attention", "*", 0) for kind in kinds[:layers]) or layers


def _output_stage(text: dict[str, Any], hidden_size: int) -> OutputStage:
    model_type = str(text.get("model_type"))
    factor = math.prod(_positive_number(text.get(key)) or 1 for key in _LOGIT_FACTORS)
    divisor = math.prod(_positive_number(text.get(key)) or 1 for key in _LOGIT_DIVISORS)
    scale = factor / divisor
    if model_type.startswith("hyperclovax"):  # this model multiplies by logits_scaling instead of dividing
        scale = 1 / scale
    if model_type.startswith("minicpm"):
        scale = (_positive_number(text.get("dim_model_base")) or hidden_size) / hidden_size
    logit_keys = (key for key, value in text.items() if value and _LOGIT_KEY.match(key))
    return OutputStage(
        norm_eps=next((eps for key in EPS_KEYS if (eps := _positive_number(text.get(key)))), 1e-6),
        norm_offset=int(bool(text.get("use_gemma_norm") or _ZERO_CENTRED_NORMS.fullmatch(model_type))),
        subtracts_mean=model_type.startswith("cohere") and not text.get("rms_norm_eps"),
        scale=scale,
        cap=_positive_number(text.get("final_logit_softcapping")),
        unknown_key=next((key for key in logit_keys if key not in _KNOWN_LOGIT_KEYS), None),
    )


def context_length(config: dict[str, Any]) -> int:
    """Return the maximum context length of a target or a draft, computed as SGLang does."""
    if not first_positive_int(config, *_CONTEXT_KEYS):
        config = class_defaults(config.get("model_type")) | config
    length = first_positive_int(config, *_CONTEXT_KEYS, "n_positions") or 2048
    rope = rope_settings(config)
    is_extended = _scaling_type(config) in ("linear", "dynamic") and "original_max_position_embeddings" not in rope
    # Gemma 3's config class moves the scaling into the settings of its full-attention layers, which the engines skip.
    if is_extended and not str(config.get("model_type")).startswith("gemma3"):
        return int(length * (_positive_number(rope.get("factor")) or 1))
    return length


def auto_dtype(dtype: str | None, model_type: str) -> str:
    """Return the dtype that `--dtype auto` selects for a model whose config has this dtype."""
    if dtype in (None, "float32"):
        return "bfloat16" if model_type.startswith("gemma") else "float16"
    return str(dtype)


def token_set(value: Any) -> frozenset[int]:
    """Return the token ids in a config value. Some converters write an id as a float, such as 1.0."""
    ids = value if isinstance(value, list) else [value]
    return frozenset(
        int(token) for token in ids if isinstance(token, int) or (isinstance(token, float) and token.is_integer())
    )


def _object(config: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := config.get(key), dict) else {}


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    return _object(config, "rope_scaling") or _object(config, "rope_parameters")


def _scaling_type(config: dict[str, Any]) -> str:
    return str(rope_settings(config).get("rope_type", rope_settings(config).get("type", "default")))


def _positive_number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 < value < 1e18 else None


def first_positive_int(config: dict[str, Any], *keys: str) -> int | None:
    """Return the value of the first of these keys that holds a positive number."""
    return next((int(number) for key in keys if (number := _positive_number(config.get(key)))), None)
