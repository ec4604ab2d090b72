"""Write a command as one shell line."""

import shlex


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
