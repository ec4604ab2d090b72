"""A GGUF's metadata as a flat config, and the names of its tensors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from eagle3_spec.wording import show

ARCHITECTURE = "general.architecture"
_TAPS = "target_layers"
TOKENS, TOKENIZER = "tokenizer.ggml.tokens", "tokenizer.ggml.model"
PRE_TOKENIZER = "tokenizer.ggml.pre"
BPE_TOKENIZERS = ("gpt2", "hybriddna", "whitespace")
"""The tokenizer models that use the pre-tokenizer which the file names."""
_REQUIRED = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "target_hidden_size": "target_hidden_size",
}
KEYS = _REQUIRED | {
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "vocab_size": "vocab_size",
    "rope_theta": "rope.freq_base",
}
"""Each config key, and the metadata key that stands for it after the architecture's name."""
_ROPE_KEYS = {"factor": "factor", "original_max_position_embeddings": "original_context_length"}
_ROPE_KEYS |= {key: f"yarn_{key}" for key in ("beta_fast", "beta_slow", "truncate")}
_ROPE_KEYS |= {"attention_factor": "yarn_attn_factor"}

TARGET_MODULES = {"token_embd": "embed_tokens", "output": "lm_head", "output_norm": "norm"}
"""The modules that a draft and its target both have, by their names in a GGUF."""
_LAYER = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_LAYER |= {f"attn_{part}": f"self_attn.{part[0]}_proj" for part in ("q", "k", "v", "output")}
_LAYER |= {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
_UINT32 = [name for key, name in KEYS.items() if key.endswith(("size", "heads", "layers", "dim", "embeddings"))]
_UINT32 += ["attention.value_length", "rope.dimension_count", "rope.scaling.original_context_length"]
_TYPES = dict.fromkeys(_UINT32, "uint32") | {"rope.scaling.type": "string", _TAPS: "array of int32"}
_TYPES |= dict.fromkeys((KEYS["rms_norm_eps"], KEYS["rope_theta"], "rope.scaling.factor"), "float32")
_PER_LAYER = ("feed_forward_length", "attention.head_count", "attention.head_count_kv")


@dataclass(frozen=True)
class Architecture:
    """How llama.cpp stores the drafts of one algorithm."""

    name: str
    """The value of general.architecture, and the prefix of the model's own metadata keys."""
    model_class: str
    """The class of the checkpoints that such a file is converted from."""
    flags: tuple[str, ...]
    """The algorithm's boolean settings, which have the same names in the metadata as in a config."""
    tensor_names: Mapping[str, str]
    """The tensor table's name for each name in the file."""

    @property
    def taps_key(self) -> str:
        return f"{self.name}.{_TAPS}"


def tensor_names(own_modules: Mapping[str, str]) -> dict[str, str]:
    """Return the tensor table's name for each name in a draft's GGUF, given the algorithm's own modules."""
    layer = {f"blk.0.{theirs}": f"layers.0.{ours}" for theirs, ours in _LAYER.items()}
    modules = {**TARGET_MODULES, **layer, **own_modules}
    names = {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in modules.items()}
    return names | {name: name for name in ("fc.weight", "d2t")}


def lacking_keys(metadata: Mapping[str, Any], draft: Architecture) -> list[str]:
    """The keys that llama.cpp needs in a draft, and that are not there."""
    return [key for name in (*_REQUIRED.values(), _TAPS) if (key := f"{draft.name}.{name}") not in metadata]


def metadata_faults(metadata: Mapping[str, Any], types: Mapping[str, str], draft: Architecture) -> Iterator[str]:
    """What llama.cpp refuses in a draft's metadata, and a config could not show. Each is a clause."""
    prefix = f"{draft.name}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    for name, wanted in (_TYPES | dict.fromkeys(draft.flags, "bool")).items():
        found = types.get(prefix + name, wanted)
        is_integer_list = found in ("array of int32", "array of uint32")
        if found != wanted and not (is_integer_list and name in (*_PER_LAYER, _TAPS)):
            yield f"{prefix}{name} has the type {found}, but llama.cpp needs {wanted}"
            return
    if (kind := own.get("rope.scaling.type", "none")) not in ("none", "linear", "yarn", "longrope"):
        yield f"{prefix}rope.scaling.type is {show(kind)}, which llama.cpp does not know"
    if type(heads := own.get("attention.head_count")) is int and heads:
        default = own.get("embedding_length", 0) // heads
        size = own.get("attention.key_length", default)
        for name, absent in (("attention.value_length", default), ("rope.dimension_count", size)):
            if own.get(name, absent) != size:
                yield f"{prefix}{name} is {own.get(name, 'absent')}, but should equal the head size, {size}"


def config_of(
    metadata: Mapping[str, Any],
    draft: Architecture | None = None,
    shapes: Mapping[str, tuple[int, ...]] | None = None,
    rope_divisors: Sequence[float] | None = None,
) -> dict[str, Any]:
    """In `metadata`, the number of tokens stands for their list."""
    architecture = str(metadata.get(ARCHITECTURE, ""))
    prefix = f"{architecture}."
    own = {key.removeprefix(prefix): _short(value) for key, value in metadata.items() if key.startswith(prefix)}
    config = {key: own[name] for key, name in KEYS.items() if name in own} | {ARCHITECTURE: architecture}
    config |= {"vocab_size": metadata[TOKENS]} if TOKENS in metadata else {}  # llama.cpp counts the tokens
    config |= _rope(own, rope_divisors)
    if draft is None:
        return config | {"architectures": [architecture]}
    keys = {draft.taps_key: _TAPS} | {flag: flag for flag in draft.flags}
    config |= {key: own[name] for key, name in keys.items() if name in own}
    rows = (size for name in ("d2t", "output.weight") for size in (shapes or {}).get(name, ()))
    drafted = next(rows, config.get("vocab_size"))
    config |= {key: metadata[key] for key in (TOKENIZER, PRE_TOKENIZER) if key in metadata}
    stated = {"architectures": [draft.model_class], "model_type": "llama", "draft_vocab_size": drafted}
    return {"rope_theta": 10000.0} | config | stated


def _short(value: Any) -> Any:
    """A float32 as the decimal that it was written from."""
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _rope(own: Mapping[str, Any], divisors: Sequence[float] | None) -> dict[str, Any]:
    """Llama 3's scaling is stored as a divisor for each frequency, which is what longrope has too."""
    if divisors:
        factors = {key: list(map(_short, divisors)) for key in ("short_factor", "long_factor")}
        return {"rope_scaling": {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0} | factors}
    options = {key: own[name] for key, end in _ROPE_KEYS.items() if (name := f"rope.scaling.{end}") in own}
    kind = own.get("rope.scaling.type", "linear")
    return {"rope_scaling": {"rope_type": kind} | options} if options and kind in ("linear", "yarn") else {}
