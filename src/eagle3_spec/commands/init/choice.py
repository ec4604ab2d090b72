"""One decision about the new config, with its reason."""

from dataclasses import dataclass
from typing import Any

from eagle3_spec.wording import listing, show


@dataclass(frozen=True)
class Choice:
    values: dict[str, Any]
    """By their keys in the flat layout."""
    reason: str
    subject: str | None = None
    """What to show before the reason, if not the keys and their values."""

    def __str__(self) -> str:
        subject = self.subject or listing(f"{key} {show(value)}" for key, value in self.values.items())
        return f"{subject}: {self.reason}."
