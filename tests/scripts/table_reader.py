"""A reader of the exported tensor tables that follows their own `format` section, and imports nothing from src/."""

import json
import operator
import re
from itertools import chain
from pathlib import Path

EAGLE3_TABLE, DFLASH_TABLE = (
    json.loads((Path(__file__).parents[2] / "schemas" / name / "v1.json").read_text("utf-8"))
    for name in ("tensors", "dflash-tensors")
)
OPERATORS = {
    **{"+": operator.add, "*": operator.mul, "//": operator.floordiv, "==": operator.eq, "<": operator.lt},
    "not": operator.not_,
    "length": lambda value: len(value or ()),
}


def shapes(config, condition, stored=(), table=EAGLE3_TABLE):
    """Return the shape of each tensor for which the condition ("allowed", "required" or "usual") is true."""
    config = table["defaults"] | table["defaults_by_model_type"].get(config["model_type"], {}) | config

    def value(expression):
        match expression:
            case str():
                return value(table["variables"][expression])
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
            case ["and" | "or" as name, *others, last]:
                deciding = (result for result in map(value, others) if bool(result) == (name == "or"))
                return next(chain(deciding, map(value, [last])))
            case [name, *arguments]:
                return OPERATORS[name](*map(value, arguments))
        return expression

    return {
        row["name"].format(i=index): tuple(map(value, row["shape"]))
        for row in table["tensors"]
        if value(row[condition])
        for index in range(*map(value, row.get("index", [1])))
    }


def canonical(name, table=EAGLE3_TABLE):
    """Translate a stored tensor name into its name in the table."""
    name = name.removeprefix(table["optional_prefix"])
    return next((new + name[len(old) :] for old, new in table["aliases"].items() if name.startswith(old)), name)
