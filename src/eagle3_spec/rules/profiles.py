"""Load and apply profiles. A profile is a JSON Schema that pins one model's config values and parameter counts."""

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
from eagle3_spec.wording import clip, listing, show, suggestion

if TYPE_CHECKING:
    from jsonschema import ValidationError

COUNTS_KEY = "x-parameters"
_COUNTS = ("total", "weights", "vocab_maps")
_MAX_EXAMPLE_DEPTH = 4


@dataclass(frozen=True)
class Deviation:
    """A config value that the profile does not allow."""

    path: ConfigPath
    expected: Any
    """The value that the profile requires, or ABSENT if it allows more than one."""
    actual: Any
    reason: str


@dataclass(frozen=True)
class Profile:
    """A loaded profile. `name` is a built-in profile's name, or the path that the user gave."""

    name: str
    schema: dict[str, Any]

    @property
    def counts(self) -> dict[str, int]:
        return dict(self.schema.get(COUNTS_KEY, {}))

    def deviations(self, config: dict[str, Any]) -> list[Deviation]:
        """Return the config's deviations from the profile, at most one for each key."""
        from jsonschema import Draft202012Validator
        from referencing import Registry
        from referencing.exceptions import Unresolvable

        # The empty registry keeps jsonschema from downloading a $ref.
        validator = Draft202012Validator(self.schema, registry=Registry())
        try:
            deviations = [deviation for error in validator.iter_errors(config) for deviation in _deviations(error)]
        except (Unresolvable, RecursionError):
            raise UsageError(f"The profile {self.name} has a $ref that cannot be resolved, or is circular.") from None
        # The dict keeps each key's last deviation, so sort those that name the expected value to the end.
        deviations.sort(key=lambda deviation: deviation.expected is not ABSENT)
        return list({deviation.path: deviation for deviation in deviations}.values())

    def example(self) -> dict[str, Any]:
        """Build a config from the profile's pinned values and defaults."""
        config = self._example(self.schema, _MAX_EXAMPLE_DEPTH)
        return config if isinstance(config, dict) else {}

    def as_config_file(self) -> Location:
        """Return the example config as a file in memory, which can be checked like any other config."""
        return config_in_memory(f"The config made from the profile {self.name}", self.example())

    def _example(self, schema: Any, depth: int) -> Any:
        """Return a value for one node of the schema, or ABSENT. `depth` stops a circular $ref."""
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
    """Convert one error of jsonschema. An error about required keys gives a deviation for each missing key."""
    path: ConfigPath = tuple(error.absolute_path)
    schema: Any = error.schema
    if error.validator != "required":
        pinned = schema.get("const", ABSENT) if isinstance(schema, dict) else ABSENT
        reason = error.message
        if error.validator == "enum":  # jsonschema's own message shows the choices as Python values
            reason = f"the value must be one of {show(error.validator_value)}"
        return [Deviation(path, pinned, error.instance, clip(reason))]
    absent = [key for key in schema["required"] if lookup(error.instance, (key,)) is ABSENT]
    values = {key: lookup(schema, ("properties", key, "const")) for key in absent}
    return [Deviation((*path, key), value, ABSENT, "the key is required") for key, value in values.items()]


def is_profile(source: object) -> bool:
    """Return whether the argument names a profile, rather than a draft or a draft's config."""
    if not isinstance(source, str | os.PathLike):
        return False
    if (name := os.fsdecode(source)) in schemas.PROFILES:
        return True
    with suppress(FileFault):
        if name.endswith(".json") and os.path.isfile(name):  # noqa: PTH113
            return bool(_read(name).keys() & {"properties", "x-profile-version", COUNTS_KEY})
    return False


def _read(name: str) -> dict[str, Any]:
    return read_json(LocalSource(Path(name).parent), Path(name).name).data


def load_profile(source: SourceLike) -> Profile:
    """Load a built-in profile by name, or a JSON Schema file by path. Raise UsageError if it is not valid."""
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"A profile must be a name or the path of a JSON Schema file, not {clip(repr(source))}.")
    name = os.fsdecode(source)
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
    _check_schema(name, schema)
    return Profile(name, schema)


def _check_schema(name: str, schema: dict[str, Any]) -> None:
    from jsonschema import Draft202012Validator, SchemaError

    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        where = dotted(tuple(error.absolute_path))
        raise UsageError(f"The profile {name} is not a valid JSON Schema at {where}: {clip(error.message)}") from None
    if schema.get("x-profile-version", 1) != 1:
        raise UsageError(f"The profile {name} has an x-profile-version other than 1. Upgrade eagle3-spec.")
    counts = schema.get(COUNTS_KEY, {})
    if not isinstance(counts, dict) or not all(key in _COUNTS and type(n) is int for key, n in counts.items()):
        raise UsageError(f"In the profile {name}, {COUNTS_KEY} may only have integers for {listing(_COUNTS)}.")
    constraining_keywords = set(Draft202012Validator.VALIDATORS) - {"type", "format"}
    if not counts and constraining_keywords.isdisjoint(schema):
        example = f"`eagle3-spec schema {schemas.PROFILES[0]}`"
        raise UsageError(f"The profile {name} does not require any value. Run {example} to see an example.")
    for path, value in walk(schema):
        if path[-1:] in (("$ref",), ("$dynamicRef",)) and isinstance(value, str):
            _check_reference(name, schema, value)


def _check_reference(name: str, schema: dict[str, Any], reference: str) -> None:
    from jsonschema import Draft202012Validator, SchemaError
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    if not reference.startswith("#"):
        hint = "Copy that schema under $defs, because external references are never fetched."
        raise UsageError(f"The profile {name} has a $ref to {clip(reference)}. {hint}")
    try:
        # A reference that does not resolve here may be relative to an inner $id. If not, `deviations` reports it.
        with suppress(Unresolvable):
            resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
            Draft202012Validator.check_schema(resolver.lookup(reference).contents)
    except (SchemaError, AttributeError, TypeError, ValueError):
        hint = "Point it at a schema under $defs."
        raise UsageError(f"In the profile {name}, the $ref {clip(reference)} points at no schema. {hint}") from None
