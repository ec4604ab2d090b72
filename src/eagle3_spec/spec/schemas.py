"""Read the shipped schema files. `make generate` writes them, so they do not vary with the installed pydantic."""

import json
from pathlib import Path
from typing import Any

from eagle3_spec.errors import UsageError
from eagle3_spec.wording import suggestion

DRAFT_2020_12 = "https://json-schema.org/draft/2020-12/schema"
PROFILES = ("kimi-k2-instruct",)
NAMES = (
    *("config/v1", "config/v2", "speculators/v1", "tensors/v1"),
    *("dflash/v1", "dflash-speculators/v1", "dflash-tensors/v1"),
    *(f"profiles/{name}" for name in PROFILES),
    *("report/v1", "probe/v1", "inspect/v1", "launch/v1", "fix/v1", "diff/v1"),
    *("ranking/v1", "vocab/v1", "estimate/v1"),
)


def schema_text(name: str) -> str:
    key = f"profiles/{name}" if name in PROFILES else name.removesuffix(".json")
    if key not in NAMES:
        raise UsageError(f"There is no schema {name!r}.{suggestion(name, NAMES)} The schemas are: {', '.join(NAMES)}.")
    package = Path(__file__).parents[1]
    root = package if (package / "schemas").is_dir() else package.parents[1]  # in a wheel or in a checkout
    return (root / "schemas" / f"{key}.json").read_text("utf-8")


def schema(name: str) -> dict[str, Any]:
    document: dict[str, Any] = json.loads(schema_text(name))
    return document
