"""Small pieces of JSON Schema, from which the constraints are put together."""

import re

NULL, NOT_NULL = {"type": "null"}, {"not": {"type": "null"}}
TRUE, FALSE = {"const": True}, {"const": False}
TRUTHY = {"not": {"enum": [None, False, 0, "", [], {}]}}


def where(path: str, schema: dict) -> dict:
    """If there is a value at this dotted path, it meets the schema."""
    key, _, rest = path.partition(".")
    return {"properties": {key: where(rest, schema) if rest else schema}}


def has(path: str, schema: dict | None = None) -> dict:
    """There is a value at this dotted path, and it meets the schema."""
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


def enum(*values: object) -> dict:
    return {"enum": list(values)}


def containing(pattern: str) -> dict:
    """A string that holds the pattern in any case. JSON Schema's patterns have no flag for that."""
    return {"type": "string", "pattern": re.sub("[a-z]", lambda letter: f"[{letter[0].upper()}{letter[0]}]", pattern)}


def first_class(schema: dict) -> dict:
    """The engines read only the first name in architectures."""
    return has("architectures", {"prefixItems": [schema]})


def named(rule: str, description: str, *schemas: dict) -> dict:
    """One entry of a schema's allOf, titled with the rule that checks the same in the library."""
    return {"title": rule, "description": description} | all_of(*schemas)
