"""Small helpers that put values into messages and shell commands."""

import difflib
import json
import shlex
from collections.abc import Iterable, Sequence


def clip(text: str, width: int = 120) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def show(value: object) -> str:
    """A value as config.json spells it."""
    return clip(json.dumps(value, ensure_ascii=False, default=str), 80)


def listing(names: Iterable[object], most: int = 4) -> str:
    items = [clip(str(name)) for name in names]
    if len(items) > most:
        return f"{', '.join(items[:most])} and {len(items) - most:,} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def are(names: Sequence[object]) -> str:
    """The names and the form of 'to be' that fits them."""
    return f"{listing(names)} {'is' if len(names) == 1 else 'are'}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: int) -> str:
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if nbytes >= factor:
            return f"{nbytes / factor:.2f} {unit}"
    return count(nbytes, "byte")


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def printable(text: str) -> str:
    """Spell out control characters, so that a file's text stays text wherever it is shown."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def encodable(text: str) -> str:
    """Spell out lone surrogates, which JSON escapes and file names can hold but UTF-8 cannot."""
    return text.encode("utf-8", "backslashreplace").decode()


def flag(name: str, value: object) -> list[str]:
    """The flag with its value, or nothing if there is no value."""
    return [name, str(value)] if value else []


def shell_join(words: list[str]) -> str:
    return " ".join(map(_quote, words))


def _quote(word: str) -> str:
    """One shell word on one line, with nothing in it that a terminal or a CI runner acts on."""
    if word.isprintable() and "##" not in word:
        return shlex.quote(word)
    raw = word.encode(errors="surrogateescape")
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\#" else f"\\x{byte:02x}" for byte in raw)
    return f"$'{''.join(escaped)}'"
