"""The constraints on the RoPE settings. Each is a schema for the object that holds the layer's fields."""

from collections.abc import Iterator
from typing import get_args

from eagle3_spec.spec.config.fields import RopeType
from eagle3_spec.spec.config.models import RopeConfig
from eagle3_spec.spec.rope import ALSO_AT_TOP_LEVEL, NEEDED_KEYS, ROPE_OBJECTS
from eagle3_spec.spec.settings import DEFAULT_THETA
from scripts.export.logic import FALSE, NOT_NULL, NULL, TRUE, all_of, any_of, enum, has, implies, named, none_of, where

TYPE_KEYS = ("rope_type", "type")
UNSCALED = ("default", "mrope")
# An object with none of the known keys counts as absent.
SCALING_IS_SET = has(
    "rope_scaling", {"type": "object", "not": {"propertyNames": {"not": enum(*RopeConfig.model_fields)}}}
)


def in_active_object(schema: dict) -> dict:
    """rope_scaling replaces rope_parameters whole."""
    return {"if": SCALING_IS_SET, "then": where("rope_scaling", schema), "else": where("rope_parameters", schema)}


def active_object_has(key: str, schema: dict) -> dict:
    stated = has(f"rope_parameters.{key}", schema)
    return any_of(has(f"rope_scaling.{key}", schema), all_of(stated, none_of(SCALING_IS_SET)))


def whole_head_rotates() -> dict:
    key = "partial_rotary_factor"
    beside = all_of(none_of(active_object_has(key, NOT_NULL)), where(key, enum(1, None)))
    return any_of(active_object_has(key, enum(1)), beside)


def rope_constraints() -> Iterator[dict]:
    yield named(
        "rope-settings",
        "linear, dynamic, yarn and llama3 have a factor, llama3 has both frequency factors, and longrope both lists.",
        in_active_object({"if": {"type": "object"}, "then": all_of(*_needed_keys())}),
    )
    is_typed = any_of(*map(has, TYPE_KEYS))
    yield named(
        "rope-settings",
        "A RoPE object with a factor other than 1 states its type.",
        in_active_object(implies(has("factor", none_of(enum(1, None))), is_typed)),
    )
    yield named(
        "rope-settings",
        "The RoPE base that is in force is not null.",
        in_active_object(where("rope_theta", NOT_NULL)),
        implies(has("rope_theta", NULL), active_object_has("rope_theta", NOT_NULL)),
    )
    kinds = [UNSCALED, *((kind,) for kind in get_args(RopeType) if kind not in UNSCALED)]
    yield named(
        "rope-conflict",
        "rope_scaling and rope_parameters name one type, and agree on truncate.",
        any_of(*(_in_both(dict.fromkeys(TYPE_KEYS, enum(*names))) for names in kinds)),
        any_of(_in_both({"truncate": TRUE}), _in_both({"truncate": FALSE})),
    )
    yield named(
        "rope-conflict",
        "rope_scaling replaces rope_parameters whole, so it repeats each setting that would be lost.",
        implies(SCALING_IS_SET, *_repeated_keys()),
    )


def _needed_keys() -> Iterator[dict]:
    for kind, keys in NEEDED_KEYS.items():
        is_kind = any_of(*(has(key, enum(kind)) for key in TYPE_KEYS))
        yield implies(is_kind, {"required": list(keys), "properties": dict.fromkeys(keys, NOT_NULL)})


def _in_both(properties: dict) -> dict:
    return {"properties": {name: {"properties": properties} for name in ROPE_OBJECTS}}


def _repeated_keys() -> Iterator[dict]:
    is_scaled = any_of(*(has(f"rope_parameters.{key}", none_of(enum(*UNSCALED))) for key in TYPE_KEYS))
    yield implies(is_scaled, any_of(*(has(f"rope_scaling.{key}") for key in TYPE_KEYS)))
    for key in (key for key in RopeConfig.model_fields if key not in TYPE_KEYS):
        matters = none_of(enum(DEFAULT_THETA, None)) if key == "rope_theta" else NOT_NULL
        places = [f"rope_scaling.{key}", *([key] if key in ALSO_AT_TOP_LEVEL else [])]
        yield implies(has(f"rope_parameters.{key}", matters), any_of(*(has(place, NOT_NULL) for place in places)))
