"""The settings that a draft takes from its target: sizes, tokens, type, context and RoPE."""

from typing import Any

from pydantic import ValidationError

from eagle3_spec.algorithms.training import Choice
from eagle3_spec.engines import engine_for
from eagle3_spec.errors import UsageError
from eagle3_spec.spec.config.models import RopeConfig
from eagle3_spec.spec.target import EPS_KEYS, TargetSpec, auto_dtype, rope_settings, stated_size, token_set
from eagle3_spec.wording import clip, listing, show

_NUMBERS = ("max_position_embeddings", "num_attention_heads", "head_dim", *EPS_KEYS)
_OBJECTS = ("rope_scaling", "rope_parameters")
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


def check_types(text: dict[str, Any]) -> None:
    """A value of the wrong type would be taken for an absent one, and the draft would get a default."""
    if isinstance(theta := rope_settings(text).get("rope_theta") or text.get("rope_theta"), str):
        raise UsageError(f"The target's rope_theta is {show(theta)}, but should be a number. Correct its config.")
    for keys, kind, wanted in ((_NUMBERS, int | float, "a number"), (_OBJECTS, dict, "an object")):
        if key := next((key for key in keys if not isinstance(text.get(key), kind | None)), None):
            raise UsageError(f"The target's {key} is {show(text[key])}, but should be {wanted}. Correct its config.")


def sizes(target: TargetSpec) -> Choice:
    values = {"hidden_size": target.hidden_size, "vocab_size": target.vocab_size}
    return Choice(values, "the draft reads the target's hidden states and shares its embedding table")


def tokens(target: TargetSpec, text: dict[str, Any]) -> Choice:
    values: dict[str, Any] = {}
    for key in ("bos_token_id", "eos_token_id"):
        ids = sorted(token for token in token_set(text.get(key)) if 0 <= token < target.vocab_size)
        values[key] = ids if len(ids) > 1 and key == "eos_token_id" else next(iter(ids), None)
    return Choice(values, "as in the target" + (", as far as it states valid ids" if None in values.values() else ""))


def dtype(target: TargetSpec) -> Choice:
    """SGLang fails unless it runs both models in one type, and under --dtype auto it may not use the stated one."""
    runs_in = engine_for("sglang").forced_dtype(target) or auto_dtype(target.dtype, target.model_type)
    if target.dtype in ("bfloat16", "float16", "float32") and auto_dtype(target.dtype, "llama") == runs_in:
        return Choice({"dtype": target.dtype}, "as in the target")
    return Choice(
        {"dtype": "float16" if runs_in == "float16" else "bfloat16"}, "the type that SGLang runs the target in"
    )


def epsilon(target: TargetSpec, text: dict[str, Any]) -> Choice:
    is_stated = any(text.get(key) for key in EPS_KEYS)
    reason = "as in the target" if is_stated else "the usual value, since the target states none"
    return Choice({"rms_norm_eps": target.output.norm_eps}, reason)


def positions(target: TargetSpec, text: dict[str, Any]) -> list[Choice]:
    # Gemma has one RoPE for its sliding layers and one for the others. A draft attends to the whole context.
    full = rope_settings(text).get("full_attention")
    theta = target.rope_theta or (stated_size(full, "rope_theta") if isinstance(full, dict) else None)
    base = Choice({"rope_theta": float(theta)}, "as in the target") if theta and theta > 1 else _no_base()
    scaling = _scaling(target, text)
    context = Choice({"max_position_embeddings": target.context}, "the target's context, which SGLang demands")
    return [context, base, scaling]


def _no_base() -> Choice:
    return Choice(
        {"rope_theta": _LONG_CONTEXT_THETA}, "the target states no single base, and this one suits long contexts"
    )


def _scaling(target: TargetSpec, text: dict[str, Any]) -> Choice:
    kind, none = target.rope_scaling, {"rope_scaling": None}
    if kind is None:
        return Choice(none, "the target has no RoPE scaling")
    if (values := _carried(kind, target, text)) is None:
        return Choice(none, f"trainers and engines do not all compute the target's {clip(kind)} scaling alike")
    subject = f"rope_scaling {kind} with factor {values['factor']:g}"
    stated, reason = rope_settings(text), "as in the target, in the keys that every engine reads alike"
    if values["factor"] != stated["factor"]:
        reason = f"raised from the target's {show(stated['factor'])}, so that vLLM serves the whole context"
    if dropped := [key for key in ("attention_factor", "truncate") if key in stated]:
        reason += f", so without {listing(dropped)}"
    return Choice({"rope_scaling": values}, reason, subject)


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
