"""Choose each setting of a new draft, with a reason for the user. The algorithm's `Trainer` chooses the taps.

`reference` is the draft that --like names. `target_config` is the part of the target's config.json that describes
its language model.
"""

import math
from typing import Any

from pydantic import ValidationError

from eagle3_spec.algorithms.training import FROM_TARGET, Choice, Config, Reference, Trainer
from eagle3_spec.commands.init.attention import max_tensor_parallel, mla_attention, standard_attention
from eagle3_spec.engines import engine_for
from eagle3_spec.errors import UsageError
from eagle3_spec.spec.config.models import RopeConfig
from eagle3_spec.spec.target import EPS_KEYS, TargetSpec, auto_dtype, first_positive_int, rope_settings, token_set
from eagle3_spec.wording import clip, listing, printable, show

_NUMBER_KEYS = ("max_position_embeddings", "num_attention_heads", "head_dim", *EPS_KEYS)
_OBJECT_KEYS = ("rope_scaling", "rope_parameters")
_OPTION_TITLES = {"mla": "MLA attention", "sliding_window": "sliding window", "num_hidden_layers": "extra layers"}

_USUAL_DRAFT_VOCAB_SIZE = 32_000

_LONG_CONTEXT_THETA = 1e6
# The types of RoPE scaling that both trainers and both engines compute in the same way, with their keys and defaults.
_PORTABLE_SCALING: dict[str, dict[str, float | None]] = {
    "linear": {"factor": None},
    "llama3": {"factor": None, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {"factor": None, "beta_fast": 32.0, "beta_slow": 1.0},
}
# YaRN's usual attention scaling, written with the only keys that all engine releases read alike. mscale_all_dim is 0 on
# purpose: a Llama layer then scales its attention scores as much as DeepSeek's MLA layer does with the value 1.
_USUAL_YARN = {"mscale": 1.0, "mscale_all_dim": 0.0}


def choose_settings(
    target: TargetSpec,
    target_config: Config,
    reference: Reference | None,
    trainer: Trainer,
    draft_vocab_size: int | None,
    is_mla: bool,
) -> list[Choice]:
    """Return the choices for every setting except the taps, in the order in which `init` prints them."""
    _check_value_types(target_config)
    return [
        Choice(
            {"hidden_size": target.hidden_size, "vocab_size": target.vocab_size},
            f"{FROM_TARGET}, because the draft reads the target's hidden states and shares its embedding table",
        ),
        _draft_vocab_size(target, draft_vocab_size, reference, trainer),
        (mla_attention if is_mla else standard_attention)(target, target_config, reference),
        _intermediate_size(target, target_config, reference),
        *(_reference_options(reference, trainer, is_mla) if reference else ()),
        Choice({"max_position_embeddings": target.context}, "the target's context length, which SGLang requires"),
        _rope_theta(target, target_config),
        _rope_scaling(target, target_config, is_mla),
        _dtype(target),
        _rms_norm_eps(target, target_config),
        _special_tokens(target, target_config),
    ]


def _check_value_types(target_config: Config) -> None:
    """Reject a value of the wrong type, which would otherwise be silently replaced by a default."""

    def reject(key: str, value: object, expected: str) -> UsageError:
        return UsageError(f"The target's {key} is {show(value)}, but should be {expected}. Correct its config.")

    theta = rope_settings(target_config).get("rope_theta") or target_config.get("rope_theta")
    if isinstance(theta, str):
        raise reject("rope_theta", theta, "a number")
    for key in _NUMBER_KEYS:
        if not isinstance(target_config.get(key), int | float | None):
            raise reject(key, target_config[key], "a number")
    for key in _OBJECT_KEYS:
        if not isinstance(target_config.get(key), dict | None):
            raise reject(key, target_config[key], "an object")


def _draft_vocab_size(
    target: TargetSpec, requested: int | None, reference: Reference | None, trainer: Trainer
) -> Choice:
    if requested and requested > target.vocab_size:
        raise UsageError(f"The target has only {target.vocab_size:,} tokens. Choose a smaller draft vocabulary.")
    if trainer.needs_full_vocabulary:
        if requested not in (None, target.vocab_size):
            raise UsageError(
                f"{trainer.title} trains this kind of draft only with the full vocabulary. Use --trainer speculators."
            )
        return Choice({"draft_vocab_size": target.vocab_size}, str(trainer.full_vocabulary_reason))
    if requested:
        size = requested
        reason = "as requested"
    elif reference:
        size = reference.spec.draft_vocab_size if reference.spec.has_reduced_vocab else target.vocab_size
        reason = f"copied from {reference.name}"
    elif trainer.full_vocabulary_reason:
        return Choice({"draft_vocab_size": target.vocab_size}, trainer.full_vocabulary_reason)
    else:
        size = _USUAL_DRAFT_VOCAB_SIZE
        reason = "the usual size, which keeps lm_head small and still covers most text"
    if size >= target.vocab_size:
        reason = (
            "the target's full vocabulary. If the trainer still saves d2t and t2d, run `eagle3-spec fix` afterwards"
        )
    return Choice({"draft_vocab_size": min(size, target.vocab_size)}, reason)


def _intermediate_size(target: TargetSpec, target_config: Config, reference: Reference | None) -> Choice:
    if reference:
        return Choice({"intermediate_size": reference.spec.intermediate_size}, f"copied from {reference.name}")
    has_experts = any("expert" in key and first_positive_int(target_config, key) for key in target_config)
    preferred = first_positive_int(
        target_config, "intermediate_size_mlp", "intermediate_size", "ffn_hidden_size", "n_inner"
    )
    # In a mixture of experts, a small intermediate_size is the size of one expert.
    if preferred and (not has_experts or preferred >= 2 * target.hidden_size):
        reason = "copied from the target's dense layers" if has_experts else FROM_TARGET
    else:
        preferred = 3 * target.hidden_size
        reason = "three times the hidden size, because the target's config gives no size for a dense MLP"
    gpus = max_tensor_parallel(target)
    size = math.ceil(preferred / gpus) * gpus
    if size != preferred:
        reason += f", rounded up so that it splits over {gpus} GPUs"
    return Choice({"intermediate_size": size}, reason)


def _reference_options(reference: Reference, trainer: Trainer, is_mla: bool) -> list[Choice]:
    """Copy the options that the reference adds to a plain one-layer Llama draft, if the trainer supports them."""
    spec = reference.spec
    options = {key: getattr(spec, key) for key in spec.layer_flags() if getattr(spec, key)}
    if spec.windows:
        options["sliding_window"] = max(spec.windows.values())
    if is_mla:
        options.pop("mla", None)
    if spec.num_hidden_layers > 1:
        options["num_hidden_layers"] = spec.num_hidden_layers
    options = {key: value for key, value in options.items() if key not in (*trainer.own_settings, *trainer.fixed_flags)}
    kept = {key: value for key, value in options.items() if key in trainer.options}
    conflicting = [key for key in trainer.exclusive_options if key in kept]
    for key in conflicting[1:]:  # the trainer supports only one of these at a time
        del kept[key]
    choices = [Choice(kept, f"copied from {reference.name}")] if kept else []
    not_copied = [key for key in options if key not in kept]
    on_request = [
        key for key in not_copied if key in trainer.options_on_request or (key == "mla" and trainer.trains_mla)
    ]
    unsupported = [key for key in not_copied if key not in on_request]
    causes = {
        f"init cannot configure this for {trainer.title}": unsupported,
        "init adds this only if you request it with --set or --attention": on_request,
    }
    for cause, keys in causes.items():
        if keys:
            titles = listing((_OPTION_TITLES.get(key, key) for key in keys), len(keys))
            choices.append(Choice({}, f"not copied from {reference.name}, because {cause}", titles))
    return choices


def _rope_theta(target: TargetSpec, target_config: Config) -> Choice:
    theta = target.rope_theta
    # Gemma has separate RoPE settings for its sliding and full-attention layers. A draft uses full attention.
    if not theta and isinstance(full_attention := rope_settings(target_config).get("full_attention"), dict):
        theta = first_positive_int(full_attention, "rope_theta")
    if theta and theta > 1:
        return Choice({"rope_theta": float(theta)}, FROM_TARGET)
    reason = "a value that suits long contexts, because the target's config has no single rope_theta"
    return Choice({"rope_theta": _LONG_CONTEXT_THETA}, reason)


def _rope_scaling(target: TargetSpec, target_config: Config, is_mla: bool) -> Choice:
    rope_type = target.rope_scaling
    if rope_type is None:
        return Choice({"rope_scaling": None}, "the target has no RoPE scaling")
    scaling = _portable_scaling(rope_type, target, target_config, is_mla)
    if scaling is None:
        reason = f"the trainers and engines do not all compute the target's {clip(rope_type)} scaling in the same way"
        return Choice({"rope_scaling": None}, reason)
    in_target = rope_settings(target_config)
    if scaling["factor"] == in_target["factor"]:
        reason = f"{FROM_TARGET}, using the keys that every engine reads in the same way"
    else:
        reason = f"raised from the target's factor {show(in_target['factor'])}, so that vLLM serves the full context"
    if dropped := [key for key in ("attention_factor", "truncate") if key in in_target]:
        reason += f". This leaves out the target's {listing(dropped)}"
    return Choice({"rope_scaling": scaling}, reason, f"rope_scaling {rope_type} with factor {scaling['factor']:g}")


def requested_scaling(requested: object, target: TargetSpec, is_mla: bool) -> object:
    """Return the rope_scaling from --set with every default written out, because SpecForge has no defaults for them."""
    if not isinstance(requested, dict):
        return requested  # null is valid, and validating the config reports any other value
    values = {key: value for key, value in requested.items() if key not in ("rope_type", "type")}
    rope_type = str(requested.get("rope_type", requested.get("type")))
    scaling = _portable_scaling(rope_type, target, {"rope_scaling": requested}, is_mla)
    if scaling is None:
        types = "yarn" if is_mla else " or ".join(_PORTABLE_SCALING)
        raise UsageError(
            f"rope_scaling needs a factor, and a rope_type of {types}. The trainers and the engines do not all compute "
            "other types in the same way."
        )
    if unknown := [key for key in values if key not in scaling]:
        raise UsageError(printable(f"Not every trainer reads {listing(unknown)} in rope_scaling. Remove that key."))
    return scaling | values


def _portable_scaling(rope_type: str, target: TargetSpec, target_config: Config, is_mla: bool) -> dict[str, Any] | None:
    """Return the target's rope_scaling with every default written out, or None if the draft cannot use it."""
    in_target = rope_settings(target_config)
    values = {key: in_target.get(key) or default for key, default in _PORTABLE_SCALING.get(rope_type, {}).items()}
    try:
        factor = RopeConfig.model_validate(values).factor
    except ValidationError:
        return None
    if not factor or (is_mla and rope_type != "yarn"):  # in an MLA layer, the engines treat every scaling as YaRN
        return None
    length_key = "original_max_position_embeddings"
    original_length = (
        first_positive_int(in_target, length_key) or first_positive_int(target_config, length_key) or target.context
    )
    if rope_type == "yarn":  # vLLM serves no position beyond original_length × factor
        values |= (_mla_yarn(in_target) if is_mla else _USUAL_YARN) | {
            "factor": max(factor, target.context / original_length)
        }
    scaling = {"rope_type": rope_type} | {key: float(value or 0) for key, value in values.items()}
    return scaling if rope_type == "linear" else scaling | {length_key: original_length}


def _mla_yarn(in_target: Config) -> Config:
    """Return YaRN's attention scaling for an MLA layer. Both keys get one value, as in DeepSeek's configs."""
    mscale = in_target.get("mscale_all_dim")
    is_usable = isinstance(mscale, int | float) and 0 < mscale <= 1
    return dict.fromkeys(_USUAL_YARN, mscale if is_usable else 1.0)


def _dtype(target: TargetSpec) -> Choice:
    # SGLang crashes unless both models run in the same dtype, and it may not run the target in its config's dtype.
    target_runs_in = engine_for("sglang").forced_dtype(target) or auto_dtype(target.dtype, target.model_type)
    is_usual = target.dtype in ("bfloat16", "float16", "float32")
    if is_usual and auto_dtype(target.dtype, "llama") == target_runs_in:  # the draft is a Llama model
        return Choice({"dtype": target.dtype}, FROM_TARGET)
    dtype = "float16" if target_runs_in == "float16" else "bfloat16"
    return Choice({"dtype": dtype}, "the dtype that SGLang runs the target in")


def _rms_norm_eps(target: TargetSpec, target_config: Config) -> Choice:
    is_set = any(target_config.get(key) for key in EPS_KEYS)
    reason = FROM_TARGET if is_set else "the usual value, because the target's config does not set one"
    return Choice({"rms_norm_eps": target.output.norm_eps}, reason)


def _special_tokens(target: TargetSpec, target_config: Config) -> Choice:
    values: dict[str, Any] = {}
    for key in ("bos_token_id", "eos_token_id"):
        ids = sorted(token for token in token_set(target_config.get(key)) if 0 <= token < target.vocab_size)
        values[key] = ids if len(ids) > 1 and key == "eos_token_id" else next(iter(ids), None)
    if None in values.values():
        return Choice(values, f"{FROM_TARGET}, with null where its config has no valid id")
    return Choice(values, FROM_TARGET)
