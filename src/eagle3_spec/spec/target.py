"""What a target's config says, as far as a draft depends on it."""

import math
import re
from dataclasses import dataclass
from typing import Any

from eagle3_spec.facts.configs import class_defaults, is_built_in
from eagle3_spec.spec.config.fields import DTYPE_ALIASES
from eagle3_spec.spec.config.formats import class_name

# Multimodal models keep their language model's fields one level down.
_NESTINGS = ("thinker_config", "text_config", "language_config", "llm_config")
_CONTEXT_KEYS = ("max_sequence_length", "seq_length", "max_seq_len", "model_max_length", "max_position_embeddings")
EPS_KEYS = ("rms_norm_eps", "layer_norm_eps", "layernorm_epsilon", "norm_eps", "layer_norm_epsilon")
_ROTATED = re.compile(r"quarot|spinquant|hadamard|is_rot_used': True", re.IGNORECASE)
# These three follow the model classes of transformers 5.19.
_ZERO_CENTRED_NORMS = re.compile(r"(recurrent_|vault)?gemma([23](_text)?)?|(qwen3_next|qwen3_5|minimax_m3|step3p).*")
_LOGIT_FACTORS = ("logit_scale", "lm_head_multiplier", "output_multiplier")
_LOGIT_DIVISORS = ("logits_scaling", "logits_mup_width_multiplier")
_KNOWN_LOGIT_KEYS = (*_LOGIT_FACTORS, *_LOGIT_DIVISORS, "final_logit_softcapping", "num_logits_to_keep")
_LOGIT_KEY = re.compile(r"(?!.*(attn|attention|router|gate)).*(logit|(^|_)mup_|output_mult|width_mult|norm_head)")
_NOT_DENSE = re.compile(r"experts|^(linear|mamba|hybrid|ssm|conv)_")
_MAX_LAYERS = 10_000


class NotATarget(Exception):
    """The config lacks the layer count, the width or the vocabulary size."""


@dataclass(frozen=True)
class OutputStage:
    """How a target turns its last layer's state into logits, apart from the weights."""

    norm_eps: float
    norm_offset: int
    """1 if the final norm multiplies by 1 + weight, as Gemma's does."""
    subtracts_mean: bool
    scale: float
    cap: float | None
    unknown_key: str | None
    """A config key that seems to change the logits in a way that is not known."""


@dataclass(frozen=True)
class TargetSpec:
    architecture: str
    model_type: str
    text_type: str
    """The model_type of its language model."""
    layers: int
    hidden_size: int
    vocab_size: int
    heads: int | None
    head_dim: int | None
    dtype: str | None
    context: int
    original_context: int | None
    """Its top-level original_max_position_embeddings."""
    rope_theta: float | None
    rope_scaling: str | None
    token_ids: dict[str, frozenset[int]]
    output: OutputStage
    tied: bool
    may_be_tied: bool
    """The flag is true at some level of the config, or absent: transformers 4 leaves it out where it is true."""
    dense: bool
    """It has neither experts nor recurrent layers."""
    mla: bool
    sparse_attention: bool
    """DeepSeek's kind, with an indexer that picks the positions."""
    quantised: bool
    quantisation_method: str
    rotated: bool
    """Quantised in another basis than the original model's."""
    reads_images: bool
    early_vision_layers: int
    """The first layers, after each of which image features are added."""
    remote_code: bool
    """It has code of its own."""
    built_in: bool
    """transformers 5 has a class for its config, and for that of its language model."""


def target_spec(config: dict[str, Any], side_settings: dict[str, Any] | None = None) -> TargetSpec:
    """`side_settings` say how it is quantised, if a file beside the config does."""
    text = language_model(config)
    layers = stated_size(text, "num_hidden_layers", "num_layers", "n_layer") or _listed_layers(text)
    width, vocabulary = stated_size(text, "hidden_size", "n_embd"), stated_size(text, "vocab_size")
    if not (layers and width and vocabulary) or layers > _MAX_LAYERS:
        raise NotATarget
    heads = stated_size(text, "num_attention_heads", "n_head")
    dtype = text.get("dtype") or text.get("torch_dtype")
    settings = (side_settings or {}) | _object(text, "quantization_config")
    deepstack = _object(text, "vision_config").get("deepstack_visual_indexes")
    return TargetSpec(
        architecture=class_name(config),
        model_type=str(config.get("model_type", "")),
        text_type=str(text.get("model_type", "")),
        layers=layers,
        hidden_size=width,
        vocab_size=vocabulary,
        heads=heads,
        head_dim=stated_size(text, "head_dim") or (width // heads if heads else None),
        dtype=DTYPE_ALIASES.get(dtype, dtype) if isinstance(dtype, str) else None,
        context=context_length(text),
        original_context=stated_size(text, "original_max_position_embeddings"),
        rope_theta=_number(rope_settings(text).get("rope_theta")) or _number(text.get("rope_theta")),
        rope_scaling=None if (kind := _rope_kind(text)) in ("default", "mrope") else kind,
        token_ids={key: token_set(text.get(key)) for key in ("bos_token_id", "eos_token_id")},
        output=_output_stage(text, width),
        tied=bool(text.get("tie_word_embeddings")),
        may_be_tied=bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings", not settings)),
        dense=not any(value and _NOT_DENSE.search(key) for key, value in text.items()),
        mla=bool(text.get("kv_lora_rank")),
        sparse_attention=bool(text.get("index_topk")),
        quantised=bool(settings),
        quantisation_method=str(settings.get("quant_method", "")),
        rotated=bool(_ROTATED.search(str(settings))),
        reads_images=bool(_object(text, "vision_config")),
        early_vision_layers=len(deepstack) if isinstance(deepstack, list) else 0,
        remote_code=bool(config.get("auto_map")),
        built_in=is_built_in(config.get("model_type")) and is_built_in(text.get("model_type")),
    )


def language_model(config: dict[str, Any]) -> dict[str, Any]:
    """Its keys from every level, over the defaults of its config class."""
    text = dict(config)
    for key in _NESTINGS:
        text |= {name: value for name, value in _object(text, key).items() if value is not None}
    # A config that states none of the three sizes is more likely a mistake than a model of the default size.
    is_sized = stated_size(text, "num_hidden_layers", "hidden_size", "vocab_size")
    return class_defaults(text.get("model_type")) | text if is_sized else text


def _listed_layers(text: dict[str, Any]) -> int | None:
    """A hybrid may only list the kind of each layer."""
    lists = (text.get(key) for key in ("layers_block_type", "hybrid_override_pattern", "layer_types"))
    return next((len(kinds) for kinds in lists if isinstance(kinds, list | str)), None)


def _output_stage(text: dict[str, Any], width: int) -> OutputStage:
    kind = str(text.get("model_type"))
    factors, divisors = ([_number(text.get(key)) or 1 for key in keys] for keys in (_LOGIT_FACTORS, _LOGIT_DIVISORS))
    scale = math.prod(factors) / math.prod(divisors)
    if kind.startswith("hyperclovax"):  # it multiplies by logits_scaling
        scale = 1 / scale
    if kind.startswith("minicpm"):
        scale = (_number(text.get("dim_model_base")) or width) / width
    suspects = (key for key, value in text.items() if value and _LOGIT_KEY.match(key))
    return OutputStage(
        norm_eps=next((eps for key in EPS_KEYS if (eps := _number(text.get(key)))), 1e-6),
        norm_offset=int(bool(text.get("use_gemma_norm") or _ZERO_CENTRED_NORMS.fullmatch(kind))),
        subtracts_mean=kind.startswith("cohere") and not text.get("rms_norm_eps"),
        scale=scale,
        cap=_number(text.get("final_logit_softcapping")),
        unknown_key=next((key for key in suspects if key not in _KNOWN_LOGIT_KEYS), None),
    )


def context_length(config: dict[str, Any]) -> int:
    """The longest context of a target or a draft, as SGLang derives it."""
    config = config if stated_size(config, *_CONTEXT_KEYS) else class_defaults(config.get("model_type")) | config
    rope = rope_settings(config)
    # Gemma 3's config class files the scaling under its full-attention layers, where the engines do not look.
    stretches = _rope_kind(config) in ("linear", "dynamic") and not str(config.get("model_type")).startswith("gemma3")
    factor = _number(rope.get("factor")) if stretches and "original_max_position_embeddings" not in rope else None
    return int((stated_size(config, *_CONTEXT_KEYS, "n_positions") or 2048) * (factor or 1))


def auto_dtype(dtype: str | None, model_type: str) -> str:
    """The type that a model runs in under `--dtype auto`, for the dtype in its config."""
    if dtype in (None, "float32"):
        return "bfloat16" if model_type.startswith("gemma") else "float16"
    return str(dtype)


def token_set(value: Any) -> frozenset[int]:
    """The ids in a config value. Some converters write an id as a float, such as 1.0."""
    items = value if isinstance(value, list) else [value]
    return frozenset(
        int(item) for item in items if isinstance(item, int) or (isinstance(item, float) and item.is_integer())
    )


def _object(config: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := config.get(key), dict) else {}


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    return _object(config, "rope_scaling") or _object(config, "rope_parameters")


def _rope_kind(config: dict[str, Any]) -> str:
    return str(rope_settings(config).get("rope_type", rope_settings(config).get("type", "default")))


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 < value < 1e18 else None


def stated_size(config: dict[str, Any], *keys: str) -> int | None:
    return next((int(number) for key in keys if (number := _number(config.get(key)))), None)
