"""A reader of schemas/tensors/v1.json that follows the file's own `format` section, and imports nothing from src/."""

import json
import operator
import re
from pathlib import Path

TABLE = json.loads((Path(__file__).parents[2] / "schemas/tensors/v1.json").read_text("utf-8"))
OPERATORS = {
    **{"+": operator.add, "*": operator.mul, "//": operator.floordiv, "==": operator.eq, "<": operator.lt},
    "not": operator.not_,
    "and": lambda *values: next((value for value in values if not value), values[-1]),
    "or": lambda *values: next((value for value in values if value), values[-1]),
    "length": lambda value: len(value or ()),
}


def shapes(config, condition, stored=()):
    """Return the shape of each tensor for which the condition ("allowed", "required" or "usual") is true."""
    config = TABLE["defaults"] | TABLE["defaults_by_model_type"].get(config["model_type"], {}) | config

    def value(expression):
        match expression:
            case str():
                return value(TABLE["variables"][expression])
            case ["key", *path]:
                node = config
                for step in path:
                    node = node.get(step) if isinstance(node, dict) else node and node[step]
                return node
            case ["has", *path, last]:
                return last in (value(["key", *path]) or {})
            case ["matches", pattern, text]:
                return bool(re.search(pattern, value(text), re.IGNORECASE))
            case ["stored", ending]:
                return any(name.endswith(ending) for name in stored)
            case [name, *arguments]:
                return OPERATORS[name](*map(value, arguments))
        return expression

    return {
        row["name"].format(i=index): tuple(map(value, row["shape"]))
        for row in TABLE["tensors"]
        if value(row[condition])
        for index in range(*map(value, row.get("index", [1])))
    }


def canonical(name):
    """Translate a stored tensor name into its name in the table."""
    name = name.removeprefix(TABLE["optional_prefix"])
    return next((new + name[len(old) :] for old, new in TABLE["aliases"].items() if name.startswith(old)), name)
