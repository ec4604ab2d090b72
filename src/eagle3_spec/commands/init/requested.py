"""Check the settings that the user requests with --set, and put them in place of init's own choices."""

from collections.abc import Mapping
from dataclasses import replace

from eagle3_spec.algorithms import ALGORITHMS
from eagle3_spec.algorithms.base import Algorithm
from eagle3_spec.algorithms.training import Choice, Config, Trainer
from eagle3_spec.commands.inmemory import as_json
from eagle3_spec.errors import UsageError
from eagle3_spec.spec.draft import MLA_SIZES, STANDARD_ATTENTION_SIZES
from eagle3_spec.spec.paths import ABSENT
from eagle3_spec.wording import clip, listing, printable, suggestion

# Every trainer obeys these keys.
_SHARED_KEYS = ["draft_vocab_size", "intermediate_size", "num_attention_heads", "max_position_embeddings"]
_SHARED_KEYS += ["rope_theta", "rope_scaling", "rms_norm_eps", "hidden_act", "bos_token_id", "eos_token_id"]
_FROM_TARGET = "must equal the target's, because the trainers load the target's embedding table into the draft"
_OWN_DTYPE = "follows the target's, because SGLang needs that. The trainers have options of their own for the dtype"
_NOT_SETTABLE = {
    **dict.fromkeys(("hidden_size", "target_hidden_size", "vocab_size"), _FROM_TARGET),
    **dict.fromkeys(("dtype", "torch_dtype"), _OWN_DTYPE),
    **dict.fromkeys(("mla", "architectures", "model_type"), "follows from the kind of attention. Use --attention"),
    "rope_parameters": "is written as rope_theta and rope_scaling. Set those instead",
}


def checked_settings(settings: object, trainer: Trainer, algorithm: Algorithm, is_mla: bool) -> Config:
    """Return the settings to write. Refuse any that the trainer ignores, or interprets differently from the engines."""
    if not isinstance(settings, Mapping):
        raise UsageError(f"settings must be a mapping, such as {{'rope_theta': 10000}}, not {clip(repr(settings))}.")
    accepted = (*_SHARED_KEYS, *(MLA_SIZES if is_mla else STANDARD_ATTENTION_SIZES), *_options(trainer))
    values = {}
    for key, value in as_json(settings).items():
        if key in accepted:
            values[key] = value
        elif (
            key in trainer.misread_settings
            or key in _NOT_SETTABLE
            or _default_values(algorithm).get(key, ABSENT) != value
        ):
            raise UsageError(printable(_refusal(key, trainer, algorithm, accepted)))
    if len(conflicting := [key for key in trainer.exclusive_options if values.get(key)]) > 1:
        raise UsageError(f"{trainer.title} cannot combine {listing(conflicting)}. Set only one of them.")
    return values


def _options(trainer: Trainer) -> tuple[str, ...]:
    return *trainer.options, *trainer.options_on_request, *trainer.own_settings


def _own_settings(algorithm: Algorithm) -> set[str]:
    """Return the settings that `init` chooses for this algorithm, apart from the number of layers."""
    return {key for trainer in algorithm.trainers.values() for key in trainer.own_settings} - {"num_hidden_layers"}


def _default_values(algorithm: Algorithm) -> Config:
    """Return the default values of the settings. Requesting one of them changes nothing, whatever the trainer."""
    return {name: setting.default for name, setting in algorithm.settings.items()} | {"num_hidden_layers": 1}


def _refusal(key: str, trainer: Trainer, algorithm: Algorithm, accepted: tuple[str, ...]) -> str:
    if key in _NOT_SETTABLE:
        return f"{key} {_NOT_SETTABLE[key]}."
    if "layer_ids" in key or "aux" in key or key == "taps":
        return f"{clip(key)} cannot be set directly. Use --taps, and init writes the layer ids for each engine."
    if key in MLA_SIZES:
        return f"{key} applies only to MLA. Add --attention mla and --trainer torchspec."
    if key in STANDARD_ATTENTION_SIZES:
        return f"MLA ignores {key}. Its sizes are {listing(MLA_SIZES, 5)}."
    others = [name for name, other in algorithm.trainers.items() if key in _options(other)]
    if not others and (titles := [other.title for other in ALGORITHMS if key in _own_settings(other)]):
        return f"{key} applies only to {listing(titles[::-1])} drafts. Remove it, or change --algorithm."
    if not others and key not in _default_values(algorithm):
        known = listing(accepted, len(accepted))
        return f"init cannot set {clip(repr(key))}.{suggestion(key, accepted)} For {trainer.title}, it sets {known}."
    ignores = f"{trainer.title} ignores {key}, so the config would not match the trained weights"
    alternative = f"Remove it, or use --trainer {' or '.join(others)}" if others else "Remove it"
    return f"{trainer.misread_settings.get(key, ignores)}. {alternative}."


def with_requested(choices: list[Choice], settings: Config, trainer: Trainer) -> list[Choice]:
    """Return the choices without the values that the settings replace, followed by the settings themselves."""
    replaced_keys = set(settings)
    if any(settings.get(key) for key in trainer.exclusive_options):  # --like may have copied the other one
        replaced_keys |= set(trainer.exclusive_options)
    remaining = []
    for choice in choices:
        values = {key: value for key, value in choice.values.items() if key not in replaced_keys}
        if values or not choice.values:
            remaining.append(replace(choice, values=values))
    return [*remaining, Choice(settings, "as requested")] if settings else remaining
