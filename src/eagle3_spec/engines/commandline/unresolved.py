"""Mark the parts of a command that are not known, and show values without the secrets that may follow them."""

import re

from eagle3_spec.wording import show

UNRESOLVED = "\ue000"
"""Stands for text that only a running shell could fill in. The name of the variable follows it."""
UNRESOLVED_WORDS = f"{UNRESOLVED}@"
"""Stands for any number of words."""
UNRESOLVED_OUTPUT = f"{UNRESOLVED}…"
ANY_VARIABLE = UNRESOLVED
"""This key in an environment means that a file may set further variables."""
_SWALLOWED_FLAG = re.compile(r"(?s)\s+[-–—]+[A-Za-z].*")


def is_unresolved(value: object) -> bool:
    return isinstance(value, str) and UNRESOLVED in value


def holds_flag(value: str) -> bool:
    """Whether a misplaced quote has put the flags that follow into this value."""
    return _SWALLOWED_FLAG.search(value) is not None


def without_flags(value: str) -> str:
    """Cut a value off at any flag in it, because the value of that flag may be a secret."""
    return _SWALLOWED_FLAG.sub(" …", value)


def shown_value(value: str) -> str:
    return show(without_flags(value).replace(UNRESOLVED, "$"))
