"""JSON output, with one object on each line."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import BaseModel


def dump_json(value: Any, indent: int | None = None) -> str:
    """Return ASCII-only JSON, escaped so that no CI runner reads a command in it."""
    return json.dumps(value, indent=indent).replace("##", "#\\u0023") + "\n"


def render_json(records: Iterable["BaseModel"]) -> str:
    return "".join(dump_json(record.model_dump(mode="json")) for record in records)
