"""Read JSON leniently, report what a strict parser would refuse, and find the line of a value."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from eagle3_spec.errors import SourceError
from eagle3_spec.io.faults import SNIFF_BYTES, FileFault, check_placeholder, check_size, over_limit
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.paths import ConfigPath, dotted, pointer, walk
from eagle3_spec.wording import clip, show

MAX_CONFIG_BYTES = 16_000_000
MAX_DEPTH = 64
MAX_VALUES = 1_000_000
_MAX_DUPLICATES = 20

_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_RAW_STRING = re.compile(_STRING.encode())
_COMMENT = re.compile(rf"{_STRING}|(//[^\n]*+|#[^\n]*+|/\*(?s:.*?)(?:\*/|\Z))")
_TRAILING_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*+[\]}}])")
_GAP = re.compile(r"[ \t\r\n,:]*")
_DECODER = json.JSONDecoder()
_SAVE_AS_UTF8 = "Save it as UTF-8 without a byte-order mark: transformers reads nothing else."


@dataclass
class JsonDocument:
    file: str
    text: str
    """Valid JSON, with the file's own line breaks."""
    data: dict[str, Any]
    faults: list[FileFault]
    _children: dict[int, dict[str | int, tuple[int, int]]] = field(default_factory=dict)

    def line(self, path: ConfigPath) -> int | None:
        """The line of the key at this place, or else of the nearest object around it."""
        start, found = _skip_gap(self.text, 0), None
        for step in path:
            if step not in (children := self._children_at(start)):
                break
            found, start = children[step]
        return None if found is None else _line_at(self.text, found)

    def _children_at(self, start: int) -> dict[str | int, tuple[int, int]]:
        if start not in self._children:
            self._children[start] = {step: (key, value) for step, key, value in _members(self.text, start)}
        return self._children[start]


def read_json(source: Source, name: str, limit: int = MAX_CONFIG_BYTES, max_values: int = MAX_VALUES) -> JsonDocument:
    nbytes = source.size(name)
    if not name.endswith(".json") and nbytes > 4 and source.read(name, 0, 4) == b"GGUF":
        raise SourceError(f"{name} is a GGUF file. To check it, give it or a link to it a name that ends in .gguf.")
    check_size(name, "is", nbytes, limit)
    raw = source.read(name, 0, nbytes)
    check_values(name, raw, max_values)
    return parse_json(name, raw)


def check_values(name: str, raw: bytes, limit: int) -> None:
    """Count before parsing, since parsed JSON takes many times the memory of its text."""

    def values(start: int, end: int) -> int:
        return raw.count(b",", start, end) + raw.count(b"[", start, end) + raw.count(b"{", start, end)

    if values(0, len(raw)) <= limit:
        return
    seen, start = 0, 0
    for string in _RAW_STRING.finditer(raw):  # what stands inside a string costs nothing
        seen, start = seen + values(start, string.start()), string.end()
        if seen > limit:
            break
    if seen + values(start, len(raw)) > limit:
        raise over_limit(name, "holds too many JSON values", f"{limit:,}")


def parse_json(name: str, raw: bytes) -> JsonDocument:
    check_placeholder(name, raw[:SNIFF_BYTES])
    faults: list[FileFault] = []
    text = _decode(name, raw, faults).replace("\r\n", "\n").replace("\r", "\n")
    try:
        data, repeats = _loads(name, text)
    except json.JSONDecodeError:
        text = _blank(name, text, _COMMENT, "a comment", faults)
        text = _blank(name, text, _TRAILING_COMMA, "a trailing comma", faults)
        try:
            data, repeats = _loads(name, text)
        except json.JSONDecodeError as error:
            raise _syntax_fault(name, error) from None
    if not isinstance(data, dict):
        message = f"{name} holds {'a list' if isinstance(data, list) else show(data)}, not a JSON object."
        raise FileFault("config-syntax", name, message, "Check that this is the right file.", line=1)
    _check_depth(name, data)
    document = JsonDocument(name, text, data, faults)
    faults += islice(_duplicate_faults(document, repeats), _MAX_DUPLICATES)
    return document


def _decode(name: str, raw: bytes, faults: list[FileFault]) -> str:
    def add_fault(what: str, line: int = 1) -> None:
        faults.append(FileFault("config-syntax", name, f"{name} {what}.", _SAVE_AS_UTF8, line=line))

    if (encoding := json.detect_encoding(raw)) == "utf-8-sig":
        add_fault("starts with a UTF-8 byte-order mark (BOM)")
        raw = raw.removeprefix(codecs.BOM_UTF8)
    elif encoding != "utf-8":
        add_fault(f"is saved as {encoding.upper()}")
        return raw.decode(encoding, "replace")
    try:
        return raw.decode()
    except UnicodeDecodeError as error:
        add_fault(f"is not UTF-8: it holds the byte {raw[error.start]:#04x}", raw.count(b"\n", 0, error.start) + 1)
        return raw.decode("latin-1")


Repeats = dict[int, tuple[dict[str, Any], list[tuple[str, Any]]]]
"""Objects with a repeated key, by id, with all their pairs. Holding the object keeps its id its own."""


def _loads(name: str, text: str) -> tuple[Any, Repeats]:
    repeats: Repeats = {}

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) < len(pairs) and len(repeats) < _MAX_DUPLICATES:
            repeats[id(members)] = (members, pairs)
        return members

    try:
        return json.loads(text, object_pairs_hook=build), repeats
    except RecursionError:
        raise _too_deep(name) from None
    except json.JSONDecodeError:
        raise
    except ValueError:  # Python's own limit on the digits of an integer
        raise over_limit(name, "holds a number of thousands of digits", "what Python reads") from None


def _blank(name: str, text: str, pattern: re.Pattern[str], what: str, faults: list[FileFault]) -> str:
    """Replace what JSON forbids with spaces, so that every other position stays the same."""
    starts: list[int] = []

    def blank(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        starts.append(match.start())
        return "\n".join(" " * len(part) for part in match[1].split("\n"))

    blanked = pattern.sub(blank, text)
    if starts:
        line = _line_at(text, starts[0])
        more = f" (and {len(starts) - 1:,} more)" if len(starts) > 1 else ""
        message = f"{name} has {what} on line {line}{more}, which JSON does not allow."
        faults.append(FileFault("config-syntax", name, message, f"Remove the {what.removeprefix('a ')}.", line=line))
    return blanked


def _syntax_fault(name: str, error: json.JSONDecodeError) -> FileFault:
    rest = error.doc[error.pos :]
    hint = "Mend the JSON there: double quotes, commas between members, and true, false or null in lower case."
    if not error.doc.strip():
        return FileFault("file-placeholder", name, f"{name} holds only white space or comments.", "Export it again.")
    if not rest.strip() or (error.msg.startswith("Unterminated") and "\n" not in rest):
        cause, hint = "it ends too early", "The file was cut short, or lacks a closing bracket. Copy it again."
    else:
        cause = f"{error.msg.removesuffix(' at').lower()} at {clip(rest[:40].splitlines()[0], 30)!r}"
    message = f"{name} is not valid JSON, on line {error.lineno}, column {error.colno}: {cause}."
    return FileFault("config-syntax", name, message, hint, line=error.lineno)


def _too_deep(name: str) -> FileFault:
    return over_limit(name, "is nested too deeply", f"{MAX_DEPTH} levels")


def _check_depth(name: str, data: Any) -> None:
    level = [data]
    for _ in range(MAX_DEPTH):
        members = (value for item in level for value in (item.values() if isinstance(item, dict) else item))
        level = [value for value in members if isinstance(value, dict | list)]
    if level:
        raise _too_deep(name)


def _duplicate_faults(document: JsonDocument, repeats: Repeats) -> Iterator[FileFault]:
    if not repeats:
        return
    for path, value in walk(document.data):
        _, pairs = repeats.get(id(value), (None, []))
        for key in (key for key, times in Counter(key for key, _ in pairs).items() if times > 1):
            first = next(given for other, given in pairs if other == key)
            here = (*path, key)
            values = f"it is given as {show(first)}, and last as {show(value[key])}, which is the one that counts"
            message = f"{clip(dotted(here))} is a duplicate key: {values}."
            file, line = document.file, document.line(here)
            yield FileFault(
                "duplicate-key",
                file,
                message,
                "Keep only the right one.",
                line=line,
                pointer=pointer(here),
                severity="warning",
            )


def _skip_gap(text: str, position: int) -> int:
    match = _GAP.match(text, position)
    return match.end() if match else position


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _members(text: str, start: int) -> Iterator[tuple[str | int, int, int]]:
    """Each member of the container at `start`: its key or index, where it starts, where its value starts."""
    if text[start] not in "{[":
        return
    position, index = _skip_gap(text, start + 1), 0
    while text[position] not in "}]":
        step: str | int = index
        member = position
        if text[start] == "{":
            step, position = _DECODER.raw_decode(text, position)
            position = _skip_gap(text, position)
        yield step, member, position
        position, index = _skip_gap(text, _DECODER.raw_decode(text, position)[1]), index + 1
