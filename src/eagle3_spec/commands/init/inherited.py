"""The settings that a draft takes from its target: sizes, tokens, type, context and RoPE."""

from typing import Any

from pydantic import ValidationError

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.checkpoint.target import Target
from eagle3_spec.commands.init.choice import Choice
from eagle3_spec.engines import engine_for
from eagle3_spec.io.locate import config_in_memory
from eagle3_spec.spec.config.models import RopeConfig
from eagle3_spec.spec.target import TargetSpec, auto_dtype, rope_settings, stated_size, token_set
from eagle3_spec.wording import clip

_LONG_CONTEXT_THETA = 1e6
# The types that both trainers and both engines compute alike, each with its keys and their defaults.
_CARRIED: dict[str, dict[str, float | None]] = {
    "linear": {"factor": None},
    "llama3": {"factor": None, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {"factor": None, "beta_fast": 32.0, "beta_slow": 1.0},
}
# YaRN's usual amplitude, in the one spelling that every release reads alike. On a Llama layer it scales the attention
# scores as much as DeepSeek's mscale_all_dim of 1 does on an MLA layer.
_USUAL_YARN = {"mscale": 1.0, "mscale_all_dim": 0.0}


def sizes(target: TargetSpec) -> Choice:
    values = {"hidden_size": target.hidden_size, "vocab_size": target.vocab_size}
    return Choice(values, "the draft reads the target's hidden states and shares its embedding table")


def tokens(target: TargetSpec, text: dict[str, Any]) -> Choice:
    values: dict[str, Any] = {}
    for key in ("bos_token_id", "eos_token_id"):
        ids = sorted(token for token in token_set(text.get(key)) if 0 <= token < target.vocab_size)
        values[key] = ids if len(ids) > 1 and key == "eos_token_id" else next(iter(ids), None)
    return Choice(values, "as in the target")


def numerics(target: Target) -> Choice:
    spec = target.spec
    forced = engine_for("sglang").forced_dtype(Checkpoint(config_in_memory("", {}), False, target))
    runs_in = forced or auto_dtype(spec.dtype, spec.model_type)
    is_stated = auto_dtype(spec.dtype, "llama") == runs_in and spec.dtype in ("bfloat16", "float16", "float32")
    dtype = spec.dtype if is_stated else runs_in if runs_in == "float16" else "bfloat16"
    reason = "as in the target" if is_stated else "the type that SGLang runs the target in, and the target's epsilon"
    values = {"dtype": dtype, "torch_dtype": dtype, "rms_norm_eps": spec.output.norm_eps}
    return Choice(values, reason, f"dtype {dtype} and rms_norm_eps {spec.output.norm_eps:g}")


def positions(target: TargetSpec, text: dict[str, Any]) -> list[Choice]:
    # Gemma has one RoPE for its sliding layers and one for the others. A draft attends to the whole context.
    own = rope_settings({"rope_scaling": rope_settings(text).get("full_attention")})
    theta = target.rope_theta or stated_size(own, "rope_theta")
    base = Choice({"rope_theta": float(theta)}, "as in the target") if theta and theta > 1 else _no_base()
    scaling = _scaling(target, text)
    context = Choice({"max_position_embeddings": target.context}, "the target's context, which SGLang demands")
    return [context, base, scaling]


def _no_base() -> Choice:
    return Choice({"rope_theta": _LONG_CONTEXT_THETA}, "the target states no base, and this one suits long contexts")


def _scaling(target: TargetSpec, text: dict[str, Any]) -> Choice:
    kind, none = target.rope_scaling, {"rope_scaling": None}
    if kind is None:
        return Choice(none, "the target scales no positions")
    if (values := _carried(kind, target, text)) is None:
        return Choice(none, f"trainers and engines do not all compute the target's {clip(kind)} scaling alike")
    subject = f"rope_scaling {kind} with factor {values['factor']:g}"
    return Choice({"rope_scaling": values}, "as in the target, in the keys that every engine reads alike", subject)


def _carried(kind: str, target: TargetSpec, text: dict[str, Any]) -> dict[str, Any] | None:
    """The scaling, with every default stated, or None if it cannot be carried over."""
    stated = rope_settings(text)
    values = {key: stated.get(key) or default for key, default in _CARRIED.get(kind, {}).items()}
    try:
        factor = RopeConfig.model_validate(values).factor
    except ValidationError:
        return None
    if not factor:
        return None
    key = "original_max_position_embeddings"
    original = stated_size(stated, key) or stated_size(text, key) or target.context
    if kind == "yarn":  # vLLM serves no position beyond original × factor
        values |= _USUAL_YARN | {"factor": max(factor, target.context / original)}
    scaling = {"rope_type": kind} | {name: float(value or 0) for name, value in values.items()}
    return scaling if kind == "linear" else scaling | {key: original}
