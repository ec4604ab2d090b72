"""Places in a JSON document."""

from collections.abc import Iterator, Mapping
from typing import Any

ConfigPath = tuple[str | int, ...]
ABSENT: Any = object()


def pointer(path: ConfigPath) -> str:
    """The place as an RFC 6901 JSON Pointer."""
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


def dotted(path: ConfigPath) -> str:
    """The place as people write it: eagle_config.ids[0]."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")


def lookup(data: Any, path: ConfigPath) -> Any:
    for step in path:
        if isinstance(data, dict):
            data = data.get(step, ABSENT)
        elif isinstance(data, list) and isinstance(step, int) and step < len(data):
            data = data[step]
        else:
            return ABSENT
    return data


def replaced(data: Any, path: ConfigPath, value: Any) -> Any:
    """A copy with one value set, or removed if it is ABSENT. The original is left alone."""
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
    """Every value with its place, containers included."""
    yield path, data
    if isinstance(data, dict | list):
        for step, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from walk(value, (*path, step))


def first_conflict(
    values: Mapping[ConfigPath, object],
) -> tuple[tuple[ConfigPath, object], tuple[ConfigPath, object]] | None:
    """The first place that holds a value, and the first that holds another. None is no value."""
    stated = [(path, value) for path, value in values.items() if value is not None]
    return next(((stated[0], other) for other in stated if other[1] != stated[0][1]), None)
