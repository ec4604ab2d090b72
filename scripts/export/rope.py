"""The cross-field constraints on the RoPE settings. Each is a schema for the object that holds the layer's fields."""

from collections.abc import Iterator
from typing import get_args

from eagle3_spec.spec.config.fields import RopeType
from eagle3_spec.spec.config.models import RopeConfig
from eagle3_spec.spec.rope import ALSO_AT_TOP_LEVEL, NEEDED_KEYS, ROPE_OBJECTS
from eagle3_spec.spec.settings import DEFAULT_THETA
from scripts.export.logic import (
    FALSE,
    NOT_NULL,
    NULL,
    TRUE,
    all_of,
    any_of,
    enum,
    has,
    if_else,
    implies,
    named,
    none_of,
    where,
)

TYPE_KEYS = ("rope_type", "type")
UNSCALED = ("default", "mrope")
# A rope_scaling that has none of the known keys counts as absent.
SCALING_IS_SET = has(
    "rope_scaling", {"type": "object", "not": {"propertyNames": {"not": enum(*RopeConfig.model_fields)}}}
)


def _in_active_object(schema: dict) -> dict:
    """Apply the schema to rope_scaling if that is set, and otherwise to rope_parameters."""
    return if_else(SCALING_IS_SET, where("rope_scaling", schema), where("rope_parameters", schema))


def _active_object_has(key: str, schema: dict) -> dict:
    in_parameters = has(f"rope_parameters.{key}", schema)
    return any_of(has(f"rope_scaling.{key}", schema), all_of(in_parameters, none_of(SCALING_IS_SET)))


def whole_head_rotates() -> dict:
    """Require that the partial_rotary_factor that takes effect is 1 or is not set."""
    key = "partial_rotary_factor"
    at_top_level = all_of(none_of(_active_object_has(key, NOT_NULL)), where(key, enum(1, None)))
    return any_of(_active_object_has(key, enum(1)), at_top_level)


def rope_constraints() -> Iterator[dict]:
    yield named(
        "rope-settings",
        "The RoPE types linear, dynamic, yarn and llama3 must set factor. llama3 must also set low_freq_factor and "
        "high_freq_factor, and longrope must set short_factor and long_factor.",
        _in_active_object(implies({"type": "object"}, *_needed_keys())),
    )
    sets_type = any_of(*map(has, TYPE_KEYS))
    yield named(
        "rope-settings",
        "RoPE settings with a factor other than 1 must set rope_type or type.",
        _in_active_object(implies(has("factor", none_of(enum(1, None))), sets_type)),
    )
    yield named(
        "rope-settings",
        "The rope_theta that takes effect must not be null.",
        _in_active_object(where("rope_theta", NOT_NULL)),
        implies(has("rope_theta", NULL), _active_object_has("rope_theta", NOT_NULL)),
    )
    equivalent_types = [UNSCALED, *((rope_type,) for rope_type in get_args(RopeType) if rope_type not in UNSCALED)]
    yield named(
        "rope-conflict",
        "rope_scaling and rope_parameters must agree on the RoPE type and on truncate.",
        any_of(*(_in_both(dict.fromkeys(TYPE_KEYS, enum(*names))) for names in equivalent_types)),
        any_of(_in_both({"truncate": TRUE}), _in_both({"truncate": FALSE})),
    )
    yield named(
        "rope-conflict",
        "rope_scaling replaces all of rope_parameters, so it must repeat each setting that would otherwise be lost.",
        implies(SCALING_IS_SET, *_repeated_keys()),
    )


def _needed_keys() -> Iterator[dict]:
    for rope_type, keys in NEEDED_KEYS.items():
        has_type = any_of(*(has(key, enum(rope_type)) for key in TYPE_KEYS))
        yield implies(has_type, {"required": list(keys), "properties": dict.fromkeys(keys, NOT_NULL)})


def _in_both(properties: dict) -> dict:
    return {"properties": {name: {"properties": properties} for name in ROPE_OBJECTS}}


def _repeated_keys() -> Iterator[dict]:
    """Yield, for each setting in rope_parameters, the requirement that rope_scaling or the top level has it too."""
    is_scaled = any_of(*(has(f"rope_parameters.{key}", none_of(enum(*UNSCALED))) for key in TYPE_KEYS))
    yield implies(is_scaled, any_of(*(has(f"rope_scaling.{key}") for key in TYPE_KEYS)))
    for key in RopeConfig.model_fields:
        if key in TYPE_KEYS:
            continue
        has_effect = none_of(enum(DEFAULT_THETA, None)) if key == "rope_theta" else NOT_NULL
        paths = [f"rope_scaling.{key}", key] if key in ALSO_AT_TOP_LEVEL else [f"rope_scaling.{key}"]
        yield implies(has(f"rope_parameters.{key}", has_effect), any_of(*(has(path, NOT_NULL) for path in paths)))
