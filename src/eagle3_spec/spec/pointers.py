"""Places in a JSON document."""

from collections.abc import Iterator, Mapping
from typing import Any

Place = tuple[str | int, ...]
ABSENT: Any = object()


def pointer(place: Place) -> str:
    """The place as an RFC 6901 JSON Pointer."""
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in place)


def dotted(place: Place) -> str:
    """The place as people write it: eagle_config.ids[0]."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).removeprefix(".")


def lookup(data: Any, place: Place) -> Any:
    for step in place:
        if isinstance(data, dict):
            data = data.get(step, ABSENT)
        elif isinstance(data, list) and isinstance(step, int) and step < len(data):
            data = data[step]
        else:
            return ABSENT
    return data


def replaced(data: Any, place: Place, value: Any) -> Any:
    """A copy with one value set, or removed if it is ABSENT. The original is left alone."""
    if not place:
        return value
    copy = data.copy() if isinstance(data, dict | list) else {}
    new = replaced(lookup(copy, place[:1]), place[1:], value)
    key: Any = place[0]
    if new is not ABSENT:
        copy[key] = new
    elif lookup(copy, place[:1]) is not ABSENT:
        del copy[key]
    return copy


def walk(data: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Every value with its place, containers included."""
    yield place, data
    if isinstance(data, dict | list):
        for step, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from walk(value, (*place, step))


def first_conflict(values: Mapping[Place, object]) -> tuple[tuple[Place, object], tuple[Place, object]] | None:
    """The first place that holds a value, and the first that holds another. None is no value."""
    stated = [(place, value) for place, value in values.items() if value is not None]
    return next(((stated[0], other) for other in stated if other[1] != stated[0][1]), None)
