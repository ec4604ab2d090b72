"""A profile is a JSON Schema that pins one model's config, with its parameter count beside it."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagle3_spec.errors import UsageError
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.jsondoc import read_json
from eagle3_spec.io.locate import Location, SourceLike, config_in_memory
from eagle3_spec.io.sources.local import LocalSource
from eagle3_spec.spec import schemas
from eagle3_spec.spec.paths import ABSENT, ConfigPath, dotted, lookup, walk
from eagle3_spec.wording import clip, suggestion

if TYPE_CHECKING:
    from jsonschema import ValidationError

COUNTS_KEY = "x-parameters"
_COUNTS = ("total", "weights", "vocab_maps")
_MAX_EXAMPLE_DEPTH = 4


@dataclass(frozen=True)
class Deviation:
    path: ConfigPath
    expected: Any
    """ABSENT unless the profile pins one value."""
    actual: Any
    reason: str


@dataclass(frozen=True)
class Profile:
    name: str
    schema: dict[str, Any]

    @property
    def counts(self) -> dict[str, int]:
        return dict(self.schema.get(COUNTS_KEY, {}))

    def deviations(self, config: dict[str, Any]) -> list[Deviation]:
        from jsonschema import Draft202012Validator
        from referencing import Registry
        from referencing.exceptions import Unresolvable

        # An empty registry: no $ref is ever fetched.
        validator = Draft202012Validator(self.schema, registry=Registry())
        try:
            found = [item for error in validator.iter_errors(config) for item in _deviations(error)]
        except (Unresolvable, RecursionError):
            raise UsageError(f"The profile {self.name} has a $ref that leads nowhere, or in a circle.") from None
        by_place = {item.path: item for item in sorted(found, key=lambda item: item.expected is not ABSENT)}
        return list(by_place.values())

    def example(self) -> dict[str, Any]:
        """A config made of the profile's pinned values and defaults."""
        config = self._example(self.schema, _MAX_EXAMPLE_DEPTH)
        return config if isinstance(config, dict) else {}

    def as_config_file(self) -> Location:
        return config_in_memory(f"The config made from the profile {self.name}", self.example())

    def _example(self, schema: Any, depth: int) -> Any:
        if not isinstance(schema, dict) or depth < 0:
            return ABSENT
        for key in ("const", "default"):
            if key in schema:
                return schema[key]
        if schema.get("enum"):
            return ABSENT if schema["enum"][0] is None else schema["enum"][0]
        if "$ref" in schema:
            return self._example(lookup(self.schema, tuple(schema["$ref"].split("/")[1:])), depth - 1)
        members = {key: self._example(part, depth - 1) for key, part in schema.get("properties", {}).items()}
        return {key: value for key, value in members.items() if value is not ABSENT} or ABSENT


def _deviations(error: "ValidationError") -> list[Deviation]:
    path: ConfigPath = tuple(error.absolute_path)
    schema: Any = error.schema
    if error.validator != "required":
        pinned = schema.get("const", ABSENT) if isinstance(schema, dict) else ABSENT
        return [Deviation(path, pinned, error.instance, clip(error.message))]
    absent = [key for key in schema["required"] if lookup(error.instance, (key,)) is ABSENT]
    values = {key: lookup(schema, ("properties", key, "const")) for key in absent}
    return [Deviation((*path, key), value, ABSENT, "it is required") for key, value in values.items()]


def is_profile(given: object) -> bool:
    """Whether this names a profile, and not a draft or its config."""
    if not isinstance(given, str | os.PathLike):
        return False
    if (name := os.fsdecode(given)) in schemas.PROFILES:
        return True
    with suppress(FileFault):
        if name.endswith(".json") and os.path.isfile(name):  # noqa: PTH113
            return bool(_read(name).keys() & {"properties", "x-profile-version", COUNTS_KEY})
    return False


def _read(name: str) -> dict[str, Any]:
    return read_json(LocalSource(Path(name).parent), Path(name).name).data


def load_profile(given: SourceLike) -> Profile:
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"A profile is a name or the path of a JSON Schema file, not {clip(repr(given))}.")
    name = os.fsdecode(given)
    if name in schemas.PROFILES:
        return Profile(name, schemas.schema(name))
    if not os.path.isfile(name):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        known = ", ".join(schemas.PROFILES)
        close = suggestion(name, schemas.PROFILES)
        raise UsageError(f"{name} is neither a file nor a built-in profile ({known}).{close}")
    try:
        schema = _read(name)
    except FileFault as fault:
        raise UsageError(f"The profile cannot be read: {fault.message} {fault.hint}") from None
    _check(name, schema)
    return Profile(name, schema)


def _check(name: str, schema: dict[str, Any]) -> None:
    from jsonschema import Draft202012Validator, SchemaError

    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        where = dotted(tuple(error.absolute_path))
        raise UsageError(f"The profile {name} is not a JSON Schema, at {where}: {clip(error.message)}") from None
    if schema.get("x-profile-version", 1) != 1:
        raise UsageError(f"The profile {name} has an x-profile-version other than 1. Upgrade eagle3-spec.")
    counts = schema.get(COUNTS_KEY, {})
    if not isinstance(counts, dict) or not all(key in _COUNTS and type(n) is int for key, n in counts.items()):
        raise UsageError(f"In the profile {name}, {COUNTS_KEY} takes whole numbers under {', '.join(_COUNTS)}.")
    if not counts and not set(schema) & set(Draft202012Validator.VALIDATORS) - {"type", "format"}:
        raise UsageError(f"The profile {name} pins nothing. See `eagle3-spec schema {schemas.PROFILES[0]}`.")
    for path, value in walk(schema):
        if path[-1:] in (("$ref",), ("$dynamicRef",)) and isinstance(value, str):
            _check_reference(name, schema, value)


def _check_reference(name: str, schema: dict[str, Any], reference: str) -> None:
    from jsonschema import Draft202012Validator, SchemaError
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    if not reference.startswith("#"):
        raise UsageError(f"The profile {name} refers to {clip(reference)}. Nothing is fetched: put it under $defs.")
    try:
        with suppress(Unresolvable):  # it may be relative to an inner $id; if not, validation reports it
            resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
            Draft202012Validator.check_schema(resolver.lookup(reference).contents)
    except (SchemaError, AttributeError, TypeError, ValueError):
        hint = "Point it at a schema under $defs."
        raise UsageError(f"In the profile {name}, the $ref {clip(reference)} leads to no schema. {hint}") from None
