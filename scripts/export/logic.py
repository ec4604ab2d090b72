"""Small functions that build JSON Schema conditions. In a path, a dot separates the parts of a nested key."""

import re

NULL = {"type": "null"}
NOT_NULL = {"not": NULL}
TRUE = {"const": True}
FALSE = {"const": False}
TRUTHY = {"not": {"enum": [None, False, 0, "", [], {}]}}


def where(path: str, schema: dict) -> dict:
    """Require that the value at this path matches the schema, if there is such a value."""
    key, _, rest = path.partition(".")
    return {"properties": {key: where(rest, schema) if rest else schema}}


def has(path: str, schema: dict | None = None) -> dict:
    """Require that there is a value at this path, and that it matches the schema."""
    key, _, rest = path.partition(".")
    inner = {"type": "object"} | has(rest, schema) if rest else schema
    return {"required": [key]} | ({"properties": {key: inner}} if inner else {})


def all_of(*schemas: dict) -> dict:
    return {"allOf": list(schemas)} if len(schemas) > 1 else schemas[0]


def any_of(*schemas: dict) -> dict:
    return {"anyOf": list(schemas)} if len(schemas) > 1 else schemas[0]


def none_of(*schemas: dict) -> dict:
    return {"not": any_of(*schemas)}


def implies(condition: dict, *consequences: dict) -> dict:
    return {"if": condition, "then": all_of(*consequences)}


def if_else(condition: dict, then: dict, otherwise: dict) -> dict:
    return {"if": condition, "then": then, "else": otherwise}


def enum(*values: object) -> dict:
    return {"enum": list(values)}


def containing(pattern: str) -> dict:
    """Require a string that contains the pattern, ignoring case. JSON Schema has no flag for ignoring case."""
    return {"type": "string", "pattern": re.sub("[a-z]", lambda letter: f"[{letter[0].upper()}{letter[0]}]", pattern)}


def first_class(schema: dict) -> dict:
    """Require that the first name in architectures matches the schema. The engines ignore any other names."""
    return has("architectures", {"prefixItems": [schema]})


def named(rule: str, description: str, *schemas: dict) -> dict:
    """Return one entry of a schema's allOf. Its title is the rule that makes the same check in the library."""
    return {"title": rule, "description": description} | all_of(*schemas)
