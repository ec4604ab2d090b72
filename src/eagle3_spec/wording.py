"""Small helpers that put values into messages and shell commands."""

import difflib
import json
import shlex
from collections.abc import Iterable, Sequence


def clip(text: str, width: int = 120) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def show(value: object) -> str:
    """Format a value as it would be written in config.json."""
    return clip(json.dumps(value, ensure_ascii=False, default=str), 80)


def listing(names: Iterable[object], most: int = 4) -> str:
    """Join names as in "a, b and c". With more than `most` names, end with "and 3 more"."""
    items = [clip(str(name)) for name in names]
    if len(items) > most:
        return f"{', '.join(items[:most])} and {len(items) - most:,} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def names_are(names: Sequence[object]) -> str:
    """Return "a is" or "a and b are"."""
    return f"{listing(names)} {'is' if len(names) == 1 else 'are'}"


def count(number: int, noun: str) -> str:
    """Return "1 layer" or "2 layers"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def lower_first(sentence: str) -> str:
    """Make the first letter lower case, so that a hint can continue another sentence."""
    return sentence[:1].lower() + sentence[1:]


def size(nbytes: int) -> str:
    """Return "2.38 GB" or "12 bytes"."""
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if nbytes >= factor:
            return f"{nbytes / factor:.2f} {unit}"
    return count(nbytes, "byte")


def suggestion(name: str, known: Iterable[str], min_similarity: float = 0.6) -> str:
    """Return " Did you mean ...?" if a known name is similar, and otherwise an empty string."""
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=min_similarity)
    return f" Did you mean {close[0]}?" if close else ""


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot control a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def encodable(text: str) -> str:
    """Escape unpaired surrogates. JSON strings and file names can contain them, but UTF-8 cannot encode them."""
    return text.encode("utf-8", "backslashreplace").decode()


def flag(name: str, value: object) -> list[str]:
    """Return the flag and its value as shell words, or no words if there is no value."""
    return [name, str(value)] if value else []


def shell_join(words: list[str]) -> str:
    return " ".join(map(_quote, words))


def _quote(word: str) -> str:
    """Quote a shell word so that it stays on one line, and no terminal or CI runner reads a command in it."""
    if word.isprintable() and "##" not in word:  # in a CI log, ## can start a command for the runner
        return shlex.quote(word)
    raw = word.encode(errors="surrogateescape")
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\#" else f"\\x{byte:02x}" for byte in raw)
    return f"$'{''.join(escaped)}'"
