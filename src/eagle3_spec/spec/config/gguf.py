"""Translate a GGUF's metadata into a standard config, and its tensor names into those of the tensor table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from eagle3_spec.wording import show

ARCHITECTURE = "general.architecture"
TOKENS = "tokenizer.ggml.tokens"
TOKENIZER = "tokenizer.ggml.model"
PRE_TOKENIZER = "tokenizer.ggml.pre"
BPE_TOKENIZERS = ("gpt2", "hybriddna", "whitespace")
"""The tokenizer models for which llama.cpp uses the pre-tokenizer that the file names."""

# The metadata keys below are written without their prefix, which is the name of the architecture.
_TAPS = "target_layers"
_REQUIRED_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "target_hidden_size": "target_hidden_size",
}
KEYS = _REQUIRED_KEYS | {
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "vocab_size": "vocab_size",
    "rope_theta": "rope.freq_base",
}
"""The metadata key for each config key."""
_ROPE_KEYS = {
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    **{key: f"rope.scaling.yarn_{key}" for key in ("beta_fast", "beta_slow", "truncate")},
    "attention_factor": "rope.scaling.yarn_attn_factor",
}
_TYPES = {
    **{name: "uint32" for key, name in KEYS.items() if key not in ("rms_norm_eps", "rope_theta")},
    **dict.fromkeys(("attention.value_length", "rope.dimension_count"), "uint32"),
    "rope.scaling.original_context_length": "uint32",
    "rope.scaling.type": "string",
    _TAPS: "array of int32",
    **dict.fromkeys((KEYS["rms_norm_eps"], KEYS["rope_theta"], "rope.scaling.factor"), "float32"),
}
_MAY_BE_LISTS = ("feed_forward_length", "attention.head_count", "attention.head_count_kv", _TAPS)

TARGET_MODULES = {"token_embd": "embed_tokens", "output": "lm_head", "output_norm": "norm"}
"""The modules that both a draft and its target have: the name in a GGUF, and the name in transformers."""
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part[0]}_proj" for part in ("q", "k", "v", "output")},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


@dataclass(frozen=True)
class Architecture:
    """How llama.cpp stores the drafts of one algorithm."""

    name: str
    """The value of general.architecture, and the prefix of the model's own metadata keys."""
    model_class: str
    """The model class of the checkpoints that such a GGUF is converted from."""
    flags: tuple[str, ...]
    """The algorithm's boolean settings, which have the same names in the metadata as in a config."""
    tensor_names: Mapping[str, str]
    """A map from the tensor names in the file to those in the tensor table."""

    @property
    def taps_key(self) -> str:
        return f"{self.name}.{_TAPS}"


def tensor_names(algorithm_modules: Mapping[str, str]) -> dict[str, str]:
    """Map each tensor name in a draft's GGUF to its name in the tensor table."""
    layer = {f"blk.0.{in_gguf}": f"layers.0.{in_table}" for in_gguf, in_table in _LAYER_MODULES.items()}
    modules = {**TARGET_MODULES, **layer, **algorithm_modules}
    names = {f"{in_gguf}.weight": f"{in_table}.weight" for in_gguf, in_table in modules.items()}
    return names | {name: name for name in ("fc.weight", "d2t")}


def missing_metadata_keys(metadata: Mapping[str, Any], draft: Architecture) -> list[str]:
    required = (f"{draft.name}.{name}" for name in (*_REQUIRED_KEYS.values(), _TAPS))
    return [key for key in required if key not in metadata]


def metadata_errors(metadata: Mapping[str, Any], types: Mapping[str, str], draft: Architecture) -> Iterator[str]:
    """Yield a clause for each metadata value that llama.cpp rejects and that the config rules cannot see."""
    prefix = f"{draft.name}."
    values = _values_under(prefix, metadata)
    for name, expected_type in (_TYPES | dict.fromkeys(draft.flags, "bool")).items():
        actual_type = types.get(prefix + name, expected_type)
        is_allowed_list = name in _MAY_BE_LISTS and actual_type in ("array of int32", "array of uint32")
        if actual_type != expected_type and not is_allowed_list:
            yield f"{prefix}{name} has the type {actual_type}, but llama.cpp needs {expected_type}"
            return  # the checks below rely on the types
    scaling = values.get("rope.scaling.type", "none")
    if scaling not in ("none", "linear", "yarn", "longrope"):
        yield f"{prefix}rope.scaling.type is {show(scaling)}, which llama.cpp does not know"
    heads = values.get("attention.head_count")
    if type(heads) is int and heads:
        default_size = values.get("embedding_length", 0) // heads
        head_size = values.get("attention.key_length", default_size)
        for name, default in (("attention.value_length", default_size), ("rope.dimension_count", head_size)):
            if values.get(name, default) != head_size:
                yield f"{prefix}{name} is {values.get(name, 'absent')}, but should equal the head size, {head_size}"


def config_of(
    metadata: Mapping[str, Any],
    draft: Architecture | None = None,
    shapes: Mapping[str, tuple[int, ...]] | None = None,
    rope_divisors: Sequence[float] | None = None,
) -> dict[str, Any]:
    """Translate a GGUF's metadata into a standard config. `draft` is None if the file is not a draft.

    `metadata[TOKENS]` must be the number of tokens instead of their list.
    """
    architecture = str(metadata.get(ARCHITECTURE, ""))
    values = {key: _round_float32(value) for key, value in _values_under(f"{architecture}.", metadata).items()}
    config = {key: values[name] for key, name in KEYS.items() if name in values} | {ARCHITECTURE: architecture}
    if TOKENS in metadata:  # llama.cpp takes the vocabulary size from the token list
        config["vocab_size"] = metadata[TOKENS]
    config |= _rope_scaling(values, rope_divisors)
    if draft is None:
        return config | {"architectures": [architecture]}
    draft_keys = {draft.taps_key: _TAPS} | {flag: flag for flag in draft.flags}  # config key: metadata key
    config |= {key: values[name] for key, name in draft_keys.items() if name in values}
    config |= {key: metadata[key] for key in (TOKENIZER, PRE_TOKENIZER) if key in metadata}
    # The metadata has no draft_vocab_size, so it comes from the first axis of d2t or of lm_head.
    lengths = (length for name in ("d2t", "output.weight") for length in (shapes or {}).get(name, ()))
    draft_vocab_size = next(lengths, config.get("vocab_size"))
    config |= {"architectures": [draft.model_class], "model_type": "llama", "draft_vocab_size": draft_vocab_size}
    return {"rope_theta": 10000.0} | config


def _values_under(prefix: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _round_float32(value: Any) -> Any:
    """Round a float32 to the decimal that it was converted from, such as 1e-05."""
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _rope_scaling(values: Mapping[str, Any], divisors: Sequence[float] | None) -> dict[str, Any]:
    """Return the config's rope_scaling entry, or an empty dict if RoPE is not scaled."""
    if divisors:
        # A GGUF stores Llama 3's scaling as one divisor for each frequency. In a config, longrope does the same.
        factors = {key: list(map(_round_float32, divisors)) for key in ("short_factor", "long_factor")}
        return {"rope_scaling": {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0} | factors}
    options = {key: values[name] for key, name in _ROPE_KEYS.items() if name in values}
    scaling = values.get("rope.scaling.type", "linear")
    return {"rope_scaling": {"rope_type": scaling} | options} if options and scaling in ("linear", "yarn") else {}
