"""Read, change and print the values in a JSON document by their paths."""

from collections.abc import Iterator, Mapping
from typing import Any

ConfigPath = tuple[str | int, ...]
"""The keys and list indices that lead to a value."""
ABSENT: Any = object()
"""The marker for a missing key. It differs from None, which is JSON's null."""


def pointer(path: ConfigPath) -> str:
    """Format a path as an RFC 6901 JSON Pointer."""
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


def dotted(path: ConfigPath) -> str:
    """Format a path for a message, such as rope_scaling.short_factor[0]."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")


def lookup(data: Any, path: ConfigPath) -> Any:
    """Return the value at a path, or ABSENT."""
    for step in path:
        if isinstance(data, dict):
            data = data.get(step, ABSENT)
        elif isinstance(data, list) and isinstance(step, int) and step < len(data):
            data = data[step]
        else:
            return ABSENT
    return data


def replaced(data: Any, path: ConfigPath, value: Any) -> Any:
    """Return a copy of the data with the value at a path replaced, or removed if `value` is ABSENT."""
    if not path:
        return value
    copy = data.copy() if isinstance(data, dict | list) else {}
    new = replaced(lookup(copy, path[:1]), path[1:], value)
    key: Any = path[0]
    if new is not ABSENT:
        copy[key] = new
    elif lookup(copy, path[:1]) is not ABSENT:
        del copy[key]
    return copy


def walk(data: Any, path: ConfigPath = ()) -> Iterator[tuple[ConfigPath, Any]]:
    """Yield (path, value) for every value in the data, including the objects and lists."""
    yield path, data
    if isinstance(data, dict | list):
        for step, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from walk(value, (*path, step))


def first_conflict(
    values: Mapping[ConfigPath, object],
) -> tuple[tuple[ConfigPath, object], tuple[ConfigPath, object]] | None:
    """Return the first (path, value) pair and the first pair with a different value. Values of None are skipped."""
    pairs = [(path, value) for path, value in values.items() if value is not None]
    return next(((pairs[0], (path, value)) for path, value in pairs if value != pairs[0][1]), None)
