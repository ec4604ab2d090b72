"""Check a config against its model, and keep what can be read, so that one run reports everything."""

import difflib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pydantic import BaseModel, ValidationError

from eagle3_spec.spec.config.fields import ConfigModel
from eagle3_spec.spec.config.formats import LAYER_KEY, TrainerFormat
from eagle3_spec.spec.config.models import DraftConfig, DraftFields, LayerConfig
from eagle3_spec.spec.paths import ABSENT, ConfigPath, lookup, replaced, walk

# A required field that cannot be read gets one of these, so that the others can be checked. No rule trusts them.
# The sizes are the defaults of transformers' Llama config, which an engine would use for a missing one.
_PLACEHOLDERS: dict[str, Any] = {
    **{"model_type": "llama", "num_hidden_layers": 1},
    **{"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "vocab_size": 32000},
    **{"speculators_config": {"proposal_methods": [], "verifier": {}}},
    **{"proposal_methods": [], "verifier": {}, LAYER_KEY: {}},
}
_SYNONYMS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "swish": "silu"}
_STRICT_FLOATS = ("rms_norm_eps", "initializer_range")
# What a value must be, by the type of pydantic's error. The braces are filled from the error's context.
_REQUIREMENTS = {
    **{"int_type": "an integer", "float_type": "a number", "bool_type": "a boolean", "string_type": "a string"},
    **{"list_type": "a list", "dict_type": "an object", "model_type": "an object", "none_required": "null or absent"},
    **{"literal_error": "{expected}", "value_error": "{error}"},
    "greater_than": "greater than {gt:,.15g}",
    "greater_than_equal": "at least {ge:,.15g}",
    "less_than_equal": "at most {le:,.15g}",
    "too_short": "a list of {min_length:,} or more items",
    "too_long": "a list of at most {max_length:,} items",
}


@dataclass(frozen=True)
class Violation:
    path: ConfigPath
    value: Any
    """ABSENT if a required field is missing."""
    requirement: str
    """What the value should be, such as 'an integer'."""
    wrong_type: bool
    """The value has the wrong type, or is not one of the field's choices. False if it is only out of range."""
    correction: Any = ABSENT
    """The value that was plainly intended, such as 4096 for "4096"."""


@dataclass(frozen=True)
class ParsedConfig:
    data: dict[str, Any]
    """The file's own content."""
    trainer_format: TrainerFormat
    model: DraftFields
    flat: DraftConfig
    violations: list[Violation]
    unreadable: frozenset[str]
    """Keys whose values were dropped or replaced by placeholders, and the objects around them."""

    def path_of(self, key: str | int, *inner: str | int) -> ConfigPath:
        """Where a key of the flat layout stands, or would stand, in this file."""
        stated_in_layer_only = self.data.get(str(key)) is None and lookup(self.data, (LAYER_KEY, key)) is not ABSENT
        in_layer = key not in self.trainer_format.top_level_keys or (
            key in LayerConfig.model_fields and stated_in_layer_only
        )
        return (LAYER_KEY, key, *inner) if self.trainer_format.nested and in_layer else (key, *inner)

    def has_key(self, key: str) -> bool:
        return lookup(self.data, self.path_of(key)) is not ABSENT

    def mistyped_values(self) -> Iterator[tuple[ConfigPath, Any, Any]]:
        """Each value that could be read but has the wrong type: its place, the given value and the right one."""
        for path, value in walk(self.model.model_dump(exclude_unset=True, exclude={"quantization_config"})):
            given = lookup(self.data, path)
            is_tolerated = type(given) is int and type(value) is float and path[-1] not in _STRICT_FLOATS
            differs = type(given) is not type(value) or given != value
            if differs and not is_tolerated and isinstance(given, str | int | float):
                yield path, given, value


def parse_config(data: dict[str, Any], trainer_format: TrainerFormat, placeholders: Mapping[str, Any]) -> ParsedConfig:
    """`placeholders` has a value for each required field that is particular to the algorithm."""
    violations = violations_of(trainer_format.model, data)
    usable, dropped = _salvage(trainer_format.model, data, violations, {**_PLACEHOLDERS, **placeholders})
    model = trainer_format.model.model_validate(usable)
    unreadable = frozenset(step for path in dropped for step in path if isinstance(step, str))
    return ParsedConfig(data, trainer_format, model, model.flattened(), violations, unreadable)


def violations_of(model: type[ConfigModel], data: dict[str, Any]) -> list[Violation]:
    """One violation per field, however many items or union branches pydantic objects to."""
    found: dict[ConfigPath, Violation] = {}
    try:
        model.model_validate(data)
    except ValidationError as error:
        for item in error.errors(include_url=False, include_input=False):
            kind = item["type"]
            path = item["loc"] if kind == "missing" else _existing(data, item["loc"])
            requirement = _REQUIREMENTS.get(kind, "valid").format(**item.get("ctx", {})).replace("'", '"')
            value, wrong_type = lookup(data, path), kind.endswith("_type") or kind == "literal_error"
            earlier = found.get(_field(path))
            if earlier is None or len(path) > len(earlier.path):
                correction = _correction(value, kind, requirement)
                found[_field(path)] = Violation(path, value, requirement, wrong_type, correction)
    return list(found.values())


def _existing(data: Any, location: ConfigPath) -> ConfigPath:
    """Drop the names of union branches, which pydantic mixes into its locations."""
    path: ConfigPath = ()
    for step in location:
        if lookup(data, (*path, step)) is not ABSENT:
            path = (*path, step)
    return path


def _field(path: ConfigPath) -> ConfigPath:
    """The place without any list indices at its end."""
    return _field(path[:-1]) if path and isinstance(path[-1], int) else path


def _correction(value: Any, kind: str, requirement: str) -> Any:
    if isinstance(value, str) and kind == "list_type" and value.isidentifier():
        return [value]
    if isinstance(value, str) and kind == "literal_error":
        plain = value.strip().lower().removeprefix("torch.")
        choice = _SYNONYMS.get(plain, plain)
        return choice if f'"{choice}"' in requirement else ABSENT
    if kind == "bool_type" and value in (0, 1):
        return bool(value)
    if isinstance(value, str) and kind in ("int_type", "float_type", "bool_type") and len(value) < 40:
        with suppress(ValueError):
            number = json.loads(value.lower())
            if isinstance(number, int | float) and isinstance(number, bool) == (kind == "bool_type"):
                return number
    return ABSENT


def _salvage(
    model: type[ConfigModel], data: dict[str, Any], violations: list[Violation], placeholders: Mapping[str, Any]
) -> tuple[dict[str, Any], list[ConfigPath]]:
    """Each pass mends or drops every field at fault, so a few passes leave a valid config."""
    dropped: list[ConfigPath] = []
    while violations:
        for violation in violations:
            if violation.correction is not ABSENT:
                data = replaced(data, violation.path, violation.correction)
                continue
            field = _field(violation.path)
            if len(field) > 3:  # inside a list of objects: give up the list, however long it is
                field = field[:2]
            is_required = violation.value is ABSENT and field == violation.path
            data = replaced(data, field, placeholders[str(field[-1])] if is_required else ABSENT)
            dropped.append(field)
        violations = violations_of(model, data)
    return data, dropped


_MAX_KEYS = 2000
_MIN_SIMILARITY = 0.86
# Real keys of targets and trainers that resemble ours.
_FOREIGN = (
    *("moe_intermediate_size", "intermediate_size_mlp", "org_vocab_size", "logits_scaling", "qk_head_dim"),
    *("num_target_layers", "num_global_key_value_heads", "num_linear_key_value_heads", "attn_factor", "modal_type"),
    *("mrope_interleaved", "attention_out_bias", "layer_norm_eps", "rope_local_theta", "use_qkv_bias"),
    *("swa_num_attention_heads", "swa_num_key_value_heads", "swa_head_dim", "swa_v_head_dim", "swa_rope_theta"),
    *("sliding_window_size", "partial_rotary_factors", "mtp_num_hidden_layers", "attention_head_dim"),
)


@dataclass(frozen=True)
class NearMiss:
    path: ConfigPath
    intended: str


def near_misses(model: BaseModel, data: dict[str, Any], path: ConfigPath = ()) -> Iterator[NearMiss]:
    known = type(model).model_fields
    for key, value in islice(data.items(), _MAX_KEYS):
        if key not in known:
            if intended := _intended_key(key, list(known), data):
                yield NearMiss((*path, key), intended)
        elif isinstance(inner := getattr(model, key), BaseModel) and isinstance(value, dict):
            yield from near_misses(inner, value, (*path, key))


def _intended_key(key: str, known: list[str], siblings: dict[str, Any]) -> str | None:
    if key in _FOREIGN or len(key) > 64:
        return None
    plain = key.strip().lower().replace("-", "_")
    if reordered := [name for name in known if sorted(name) == sorted(plain)]:
        return reordered[0]
    close = next(iter(difflib.get_close_matches(plain, known, n=1, cutoff=_MIN_SIMILARITY)), None)
    # Models have many special tokens whose names differ by a letter, such as eod_token_id and eos_token_id.
    if close and key.endswith("_token_id") and (close in siblings or len(key) == len(close)):
        return None
    return close
