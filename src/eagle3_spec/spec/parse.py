"""Hold a config against its contract, and salvage what can be read so that one run reports everything."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from eagle3_spec.report import Contract
from eagle3_spec.spec.config import ConfigV1, ConfigV2, LayerConfig
from eagle3_spec.spec.fields import ConfigModel
from eagle3_spec.spec.pointers import ABSENT, Place, lookup, replaced
from eagle3_spec.spec.speculators import LAYER_KEY, TOP_LEVEL_KEYS, SpeculatorsConfig, is_speculators

# Required fields that cannot be read get these, so that the others can be checked. No rule trusts them.
_PLACEHOLDERS: dict[str | int, Any] = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "speculators_model_type": "eagle3",
    "speculators_config": {"proposal_methods": [], "verifier": {}},
    "proposal_methods": [],
    "verifier": {},
    LAYER_KEY: {},
}
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


@dataclass(frozen=True)
class Violation:
    place: Place
    value: Any
    """ABSENT where a required field is missing."""
    demand: str
    """What the value should be, such as 'a valid integer'."""
    meant: Any = ABSENT
    """What it plainly stands for, such as 4096 for "4096"."""


@dataclass(frozen=True)
class ParsedConfig:
    data: dict[str, Any]
    """The file's own content."""
    model: ConfigV2 | SpeculatorsConfig
    flat: ConfigV2
    violations: list[Violation]
    unreadable: frozenset[str]
    """Keys whose values were dropped or replaced by placeholders, and the objects around them."""

    @property
    def nested(self) -> bool:
        return isinstance(self.model, SpeculatorsConfig)

    def place(self, key: str, *inner: str) -> Place:
        """Where a key of the flat layout stands, or would stand, in this file."""
        in_layer = key not in TOP_LEVEL_KEYS or (
            key in LayerConfig.model_fields
            and self.data.get(key) is None
            and lookup(self.data, (LAYER_KEY, key)) is not ABSENT
        )
        return (LAYER_KEY, key, *inner) if self.nested and in_layer else (key, *inner)

    def states(self, key: str) -> bool:
        return lookup(self.data, self.place(key)) is not ABSENT

    @property
    def contract(self) -> Contract | None:
        if self.violations:
            return None
        return "v2" if self.nested or violations_of(ConfigV1, self.data) else "v1"


def parse_config(data: dict[str, Any]) -> ParsedConfig:
    kind = SpeculatorsConfig if is_speculators(data) else ConfigV2
    violations = violations_of(kind, data)
    usable, dropped = _salvage(kind, data, violations)
    model = kind.model_validate(usable)
    flat = model.flattened() if isinstance(model, SpeculatorsConfig) else model
    unreadable = frozenset(step for place in dropped for step in place if isinstance(step, str))
    return ParsedConfig(data, model, flat, violations, unreadable)


def violations_of(model: type[ConfigModel], data: dict[str, Any]) -> list[Violation]:
    """One violation per field, however many items or union branches pydantic objects to."""
    try:
        model.model_validate(data)
    except ValidationError as error:
        found: dict[Place, Violation] = {}
        for item in error.errors(include_url=False, include_input=False):
            place = item["loc"] if item["type"] == "missing" else _existing(data, item["loc"])
            value = lookup(data, place)
            violation = Violation(
                place, value, _demand(item["type"], item["msg"]), _meant(value, item["type"], item["msg"])
            )
            earlier = found.get(_field(place))
            if earlier is None or len(place) > len(earlier.place):
                found[_field(place)] = violation
        return list(found.values())
    return []


def _existing(data: Any, location: Place) -> Place:
    """Drop the names of union branches, which pydantic mixes into its locations."""
    place: Place = ()
    for step in location:
        if lookup(data, (*place, step)) is not ABSENT:
            place = (*place, step)
    return place


def _field(place: Place) -> Place:
    return _field(place[:-1]) if place and isinstance(place[-1], int) else place


def _demand(kind: str, message: str) -> str:
    if kind in ("model_type", "dict_type"):
        return "be an object"
    if kind == "none_required":
        return "be null or absent"
    demand = message.partition("should ")[2] or "be present"
    return demand.replace(" after validation", "").replace("a valid ", "of type ").replace("'", '"')


def _meant(value: Any, kind: str, message: str) -> Any:
    if isinstance(value, str) and kind == "list_type" and value.isidentifier():
        return [value]
    if isinstance(value, str) and kind == "literal_error":
        plain = value.strip().lower().removeprefix("torch.")
        choice = _SHORT_DTYPES.get(plain, plain)
        return choice if f"'{choice}'" in message else ABSENT
    if kind == "bool_type" and value in (0, 1):
        return bool(value)
    if isinstance(value, str) and kind in ("int_type", "float_type", "bool_type") and len(value) < 40:
        with suppress(ValueError):
            meant = json.loads(value.lower())
            if isinstance(meant, int | float) and isinstance(meant, bool) == (kind == "bool_type"):
                return meant
    return ABSENT


def _salvage(
    model: type[ConfigModel], data: dict[str, Any], violations: list[Violation]
) -> tuple[dict[str, Any], list[Place]]:
    """Each pass mends or drops every field at fault, so a few passes leave a valid config."""
    dropped: list[Place] = []
    while violations:
        for violation in violations:
            if violation.meant is not ABSENT:
                data = replaced(data, violation.place, violation.meant)
                continue
            field = _field(violation.place)
            if len(field) > 3:  # inside a list of objects: give up the list, however long it is
                field = field[:2]
            data = replaced(data, field, _PLACEHOLDERS[field[-1]] if _is_needed(violation, field) else ABSENT)
            dropped.append(field)
        violations = violations_of(model, data)
    return data, dropped


def _is_needed(violation: Violation, field: Place) -> bool:
    return violation.value is ABSENT and field == violation.place
