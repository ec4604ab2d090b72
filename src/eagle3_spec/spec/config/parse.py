"""Check a config against its model. Invalid fields are corrected or dropped, so that one run reports every problem."""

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

# A required field that is missing or invalid gets a placeholder, so that the other fields can still be checked.
# No rule relies on these values. The sizes are the defaults of transformers' LlamaConfig, as an engine would use.
_PLACEHOLDERS: dict[str, Any] = {
    **{"model_type": "llama", "num_hidden_layers": 1},
    **{"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "vocab_size": 32000},
    **{"speculators_config": {"proposal_methods": [], "verifier": {}}},
    **{"proposal_methods": [], "verifier": {}, LAYER_KEY: {}},
}
_SYNONYMS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "swish": "silu"}
# transformers rejects an integer in these fields, but accepts one in other float fields.
_STRICT_FLOATS = ("rms_norm_eps", "initializer_range")
# The requirement that each type of pydantic error reports. The braces are filled from the error's context.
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
    """A field that is missing, has the wrong type, or is out of range."""

    path: ConfigPath
    value: Any
    """The value in the file, or ABSENT if a required field is missing."""
    requirement: str
    """What the value should be, such as 'an integer'."""
    wrong_type: bool
    """Whether the value has the wrong type or is not one of the allowed choices. False if it is only out of range."""
    correction: Any = ABSENT
    """The value that was clearly intended, such as 4096 for "4096". ABSENT if there is none."""


@dataclass(frozen=True)
class ParsedConfig:
    data: dict[str, Any]
    """The JSON exactly as it is in the file."""
    trainer_format: TrainerFormat
    model: DraftFields
    """The usable values, in the model of the trainer format."""
    flat: DraftConfig
    """The same values as a standard config."""
    violations: list[Violation]
    invalid_keys: frozenset[str]
    """The keys whose values were dropped or replaced by placeholders, and the keys of the objects that hold them."""

    def path_of(self, key: str | int, *inner: str | int) -> ConfigPath:
        """Return the path at which this file has, or would have, a key of the standard config."""
        if not self.trainer_format.is_speculators:
            return (key, *inner)
        # A few keys, such as dtype, are valid at both levels. The nested one counts if the top level does not set it.
        is_set_only_in_layer = self.data.get(str(key)) is None and lookup(self.data, (LAYER_KEY, key)) is not ABSENT
        if key not in self.trainer_format.top_level_keys or (is_set_only_in_layer and key in LayerConfig.model_fields):
            return (LAYER_KEY, key, *inner)
        return (key, *inner)

    def has_key(self, key: str) -> bool:
        return lookup(self.data, self.path_of(key)) is not ABSENT

    def mistyped_values(self) -> Iterator[tuple[ConfigPath, Any, Any]]:
        """Yield (path, value in the file, correct value) for each value that is usable but has the wrong type."""
        for path, value in walk(self.model.model_dump(exclude_unset=True, exclude={"quantization_config"})):
            in_file = lookup(self.data, path)
            is_tolerated = type(in_file) is int and type(value) is float and path[-1] not in _STRICT_FLOATS
            differs = type(in_file) is not type(value) or in_file != value
            if differs and not is_tolerated and isinstance(in_file, str | int | float):
                yield path, in_file, value


def parse_config(data: dict[str, Any], trainer_format: TrainerFormat, placeholders: Mapping[str, Any]) -> ParsedConfig:
    """Check each field of a config. `placeholders` has a value for each required field that the algorithm adds."""
    violations = violations_of(trainer_format.model, data)
    valid_data, dropped = _make_valid(trainer_format.model, data, violations, {**_PLACEHOLDERS, **placeholders})
    model = trainer_format.model.model_validate(valid_data)
    unreadable = frozenset(step for path in dropped for step in path if isinstance(step, str))
    return ParsedConfig(data, trainer_format, model, model.flattened(), violations, unreadable)


def violations_of(model: type[ConfigModel], data: dict[str, Any]) -> list[Violation]:
    """Return one violation for each invalid field, even if pydantic reports several list items or union branches."""
    by_field: dict[ConfigPath, Violation] = {}
    try:
        model.model_validate(data)
    except ValidationError as failure:
        for error in failure.errors(include_url=False, include_input=False):
            error_type = error["type"]
            path = error["loc"] if error_type == "missing" else _path_in_data(data, error["loc"])
            earlier = by_field.get(_field_path(path))
            if earlier is None or len(path) > len(earlier.path):  # keep the most specific error
                value = lookup(data, path)
                requirement = _REQUIREMENTS.get(error_type, "valid").format(**error.get("ctx", {})).replace("'", '"')
                wrong_type = error_type.endswith("_type") or error_type == "literal_error"
                correction = _correction(value, error_type, requirement)
                by_field[_field_path(path)] = Violation(path, value, requirement, wrong_type, correction)
    return list(by_field.values())


def _path_in_data(data: Any, location: ConfigPath) -> ConfigPath:
    """Return the config path for a pydantic error's location, which also contains the names of union branches."""
    path: ConfigPath = ()
    for step in location:
        if lookup(data, (*path, step)) is not ABSENT:
            path = (*path, step)
    return path


def _field_path(path: ConfigPath) -> ConfigPath:
    """Return the path without any list indices at its end."""
    return _field_path(path[:-1]) if path and isinstance(path[-1], int) else path


def _correction(value: Any, error_type: str, requirement: str) -> Any:
    if isinstance(value, str) and error_type == "list_type" and value.isidentifier():
        return [value]
    if isinstance(value, str) and error_type == "literal_error":
        normalised = value.strip().lower().removeprefix("torch.")
        choice = _SYNONYMS.get(normalised, normalised)
        return choice if f'"{choice}"' in requirement else ABSENT
    if error_type == "bool_type" and value in (0, 1):
        return bool(value)
    if isinstance(value, str) and error_type in ("int_type", "float_type", "bool_type") and len(value) < 40:
        with suppress(ValueError):
            number = json.loads(value.lower())
            if isinstance(number, int | float) and isinstance(number, bool) == (error_type == "bool_type"):
                return number
    return ABSENT


def _make_valid(
    model: type[ConfigModel], data: dict[str, Any], violations: list[Violation], placeholders: Mapping[str, Any]
) -> tuple[dict[str, Any], list[ConfigPath]]:
    """Return a valid copy of the config, and the paths that were dropped or replaced by placeholders."""
    dropped: list[ConfigPath] = []
    while violations:
        for violation in violations:
            if violation.correction is not ABSENT:
                data = replaced(data, violation.path, violation.correction)
                continue
            field = _field_path(violation.path)
            if len(field) > 3:  # the field is inside a list of objects, so drop the whole list in one step
                field = field[:2]
            # An invalid field is dropped. If it is required, the next pass finds it missing and adds the placeholder.
            is_missing = violation.value is ABSENT and field == violation.path
            data = replaced(data, field, placeholders[str(field[-1])] if is_missing else ABSENT)
            dropped.append(field)
        violations = violations_of(model, data)
    return data, dropped


_MAX_KEYS = 2000
_MIN_SIMILARITY = 0.86
# Keys that real targets and trainers use. They look like typos of our keys, but are not.
_NOT_TYPOS = (
    *("moe_intermediate_size", "intermediate_size_mlp", "org_vocab_size", "logits_scaling", "qk_head_dim"),
    *("num_target_layers", "num_global_key_value_heads", "num_linear_key_value_heads", "attn_factor", "modal_type"),
    *("mrope_interleaved", "attention_out_bias", "layer_norm_eps", "rope_local_theta", "use_qkv_bias"),
    *("swa_num_attention_heads", "swa_num_key_value_heads", "swa_head_dim", "swa_v_head_dim", "swa_rope_theta"),
    *("sliding_window_size", "partial_rotary_factors", "mtp_num_hidden_layers", "attention_head_dim"),
)


@dataclass(frozen=True)
class NearMiss:
    """An unknown key that looks like a typo of a known key."""

    path: ConfigPath
    intended: str


def near_misses(model: BaseModel, data: dict[str, Any], path: ConfigPath = ()) -> Iterator[NearMiss]:
    """Yield each likely typo among the keys of a config, including those in nested objects."""
    known_keys = type(model).model_fields
    for key, value in islice(data.items(), _MAX_KEYS):
        if key not in known_keys:
            if intended := _intended_key(key, list(known_keys), data):
                yield NearMiss((*path, key), intended)
        elif isinstance(inner := getattr(model, key), BaseModel) and isinstance(value, dict):
            yield from near_misses(inner, value, (*path, key))


def _intended_key(key: str, known_keys: list[str], siblings: dict[str, Any]) -> str | None:
    if key in _NOT_TYPOS or len(key) > 64:
        return None
    normalised = key.strip().lower().replace("-", "_")
    if anagrams := [name for name in known_keys if sorted(name) == sorted(normalised)]:
        return anagrams[0]
    closest = next(iter(difflib.get_close_matches(normalised, known_keys, n=1, cutoff=_MIN_SIMILARITY)), None)
    # Models have many special tokens whose names differ by a letter, such as eod_token_id and eos_token_id.
    if closest and key.endswith("_token_id") and (closest in siblings or len(key) == len(closest)):
        return None
    return closest
