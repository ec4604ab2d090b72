"""Read JSON leniently, report what a strict parser would reject, and find the line number of any value."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from eagle3_spec.io.faults import FETCH_AGAIN, SNIFF_BYTES, FileFault, check_placeholder, check_size, over_limit
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.paths import ConfigPath, dotted, pointer, walk
from eagle3_spec.wording import clip, show

MAX_CONFIG_BYTES = 16_000_000
MAX_DEPTH = 64
MAX_VALUES = 1_000_000
_MAX_DUPLICATES = 20

# The patterns for comments and commas also match whole strings, so that they find nothing inside a string.
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_RAW_STRING = re.compile(_STRING.encode())
_COMMENT = re.compile(rf"{_STRING}|(//[^\n]*+|#[^\n]*+|/\*(?s:.*?)(?:\*/|\Z))")
_TRAILING_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*+[\]}}])")
_GAP = re.compile(r"[ \t\r\n,:]*")
_DECODER = json.JSONDecoder()
_SAVE_AS_UTF8 = "Save the file as UTF-8 without a byte-order mark, because transformers reads no other encoding."

_Members = dict[str | int, tuple[int, int]]
"""For each key of an object or index of a list: (start of the member, start of its value) in the text."""


@dataclass
class JsonDocument:
    """A parsed JSON file, with the problems that the parser tolerated."""

    file: str
    text: str
    """The file's text with comments and trailing commas blanked out, so that line numbers stay the same."""
    data: dict[str, Any]
    faults: list[FileFault]
    _members_at: dict[int, _Members] = field(default_factory=dict)
    """A cache of `_members`, by the position of the object or list in `text`."""

    def line(self, path: ConfigPath) -> int | None:
        """Return the line of the key at this path. If the key is missing, return the line of its nearest parent."""
        value_start = _skip_gap(self.text, 0)
        key_start = None
        for step in path:
            if value_start not in self._members_at:
                self._members_at[value_start] = _members(self.text, value_start)
            if step not in (members := self._members_at[value_start]):
                break
            key_start, value_start = members[step]
        return None if key_start is None else _line_at(self.text, key_start)


def read_json(source: Source, name: str, limit: int = MAX_CONFIG_BYTES, max_values: int = MAX_VALUES) -> JsonDocument:
    nbytes = source.size(name)
    check_size(name, "is", nbytes, limit)
    raw = source.read(name, 0, nbytes)
    check_values(name, raw, max_values)
    return parse_json(name, raw)


def check_values(name: str, raw: bytes, limit: int) -> None:
    """Check the number of JSON values before parsing, because parsed JSON takes far more memory than its text."""

    def count_values(start: int, end: int) -> int:
        return raw.count(b",", start, end) + raw.count(b"[", start, end) + raw.count(b"{", start, end)

    if count_values(0, len(raw)) <= limit:
        return
    seen = start = 0
    for string in _RAW_STRING.finditer(raw):  # count again, without the commas and brackets inside strings
        seen += count_values(start, string.start())
        start = string.end()
        if seen > limit:
            break
    if seen + count_values(start, len(raw)) > limit:
        raise over_limit(name, "contains too many JSON values", f"{limit:,}")


def parse_json(name: str, raw: bytes) -> JsonDocument:
    """Parse a JSON object. Raise FileFault if even the lenient parser cannot read it."""
    check_placeholder(name, raw[:SNIFF_BYTES])
    faults: list[FileFault] = []
    text = _decode(name, raw, faults).replace("\r\n", "\n").replace("\r", "\n")
    try:
        data, duplicates = _loads(name, text)
    except json.JSONDecodeError:
        text = _blank_out(name, text, _COMMENT, "a comment", faults)
        text = _blank_out(name, text, _TRAILING_COMMA, "a trailing comma", faults)
        try:
            data, duplicates = _loads(name, text)
        except json.JSONDecodeError as error:
            raise _syntax_fault(name, error) from None
    if not isinstance(data, dict):
        message = f"{name} contains {'a list' if isinstance(data, list) else show(data)}, not a JSON object."
        raise FileFault("config-syntax", name, message, "Check that this is the right file.", line=1)
    _check_depth(name, data)
    document = JsonDocument(name, text, data, faults)
    faults += islice(_duplicate_faults(document, duplicates), _MAX_DUPLICATES)
    return document


def _decode(name: str, raw: bytes, faults: list[FileFault]) -> str:
    """Decode the file as json.loads would, and add a fault unless it is plain UTF-8."""
    encoding = json.detect_encoding(raw)
    text = raw.decode(encoding, "replace")
    if text.encode() == raw:
        return text
    line = 1
    if encoding == "utf-8":
        line = _line_at(text, text.index("\N{REPLACEMENT CHARACTER}"))
        problem = f"has a byte on line {line} that is not UTF-8"
    elif encoding == "utf-8-sig":
        problem = "starts with a UTF-8 byte-order mark (BOM)"
    else:
        problem = f"is saved as {encoding.upper()}"
    faults.append(FileFault("config-syntax", name, f"{name} {problem}.", _SAVE_AS_UTF8, line=line))
    return text


_Duplicates = dict[int, tuple[dict[str, Any], list[tuple[str, Any]]]]
"""For each JSON object with a duplicate key: id(object) -> (object, all of its key-value pairs).

The object is stored too, so that Python cannot reuse its id.
"""


def _loads(name: str, text: str) -> tuple[Any, _Duplicates]:
    duplicates: _Duplicates = {}

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) < len(pairs) and len(duplicates) < _MAX_DUPLICATES:
            duplicates[id(members)] = (members, pairs)
        return members

    try:
        return json.loads(text, object_pairs_hook=build), duplicates
    except RecursionError:
        raise _too_deep(name) from None
    except json.JSONDecodeError:
        raise
    except ValueError:  # Python's own limit on the digits of an integer
        raise over_limit(name, "contains a number with thousands of digits", "Python's JSON parser") from None


def _blank_out(name: str, text: str, pattern: re.Pattern[str], description: str, faults: list[FileFault]) -> str:
    """Replace comments or trailing commas with spaces, so that the rest of the text keeps its position."""
    starts: list[int] = []

    def blank(match: re.Match[str]) -> str:
        if match[1] is None:  # the pattern matched a string, which must stay as it is
            return match[0]
        starts.append(match.start())
        return "\n".join(" " * len(part) for part in match[1].split("\n"))

    blanked = pattern.sub(blank, text)
    if starts:
        line = _line_at(text, starts[0])
        more = f" (and {len(starts) - 1:,} more)" if len(starts) > 1 else ""
        message = f"{name} has {description} on line {line}{more}, which JSON does not allow."
        hint = f"Remove the {description.removeprefix('a ')}."
        faults.append(FileFault("config-syntax", name, message, hint, line=line))
    return blanked


def _syntax_fault(name: str, error: json.JSONDecodeError) -> FileFault:
    rest = error.doc[error.pos :]
    hint = "Fix the JSON on that line. Use double quotes, commas between entries, and lower-case true, false and null."
    if not error.doc.strip():
        return FileFault("file-placeholder", name, f"{name} contains only whitespace or comments.", FETCH_AGAIN)
    if not rest.strip() or (error.msg.startswith("Unterminated") and "\n" not in rest):
        cause = "the file ends too early"
        hint = "Copy the file again if it was truncated. Otherwise, add the missing closing bracket."
    else:
        cause = f"{error.msg.removesuffix(' at').lower()} at {clip(rest[:40].splitlines()[0], 30)!r}"
    message = f"{name} is not valid JSON, on line {error.lineno}, column {error.colno}: {cause}."
    return FileFault("config-syntax", name, message, hint, line=error.lineno)


def _too_deep(name: str) -> FileFault:
    return over_limit(name, "is nested too deeply", f"{MAX_DEPTH} levels")


def _check_depth(name: str, data: Any) -> None:
    level = [data]
    for _ in range(MAX_DEPTH):
        members = (value for parent in level for value in (parent.values() if isinstance(parent, dict) else parent))
        level = [value for value in members if isinstance(value, dict | list)]
    if level:
        raise _too_deep(name)


def _duplicate_faults(document: JsonDocument, duplicates: _Duplicates) -> Iterator[FileFault]:
    if not duplicates:
        return
    for path, value in walk(document.data):
        _, pairs = duplicates.get(id(value), (None, []))
        key_counts = Counter(key for key, _ in pairs)
        for key in (key for key, times in key_counts.items() if times > 1):
            first = next(pair_value for pair_key, pair_value in pairs if pair_key == key)
            key_path = (*path, key)
            values = f"it is set to {show(first)} first and to {show(value[key])} last. Only the last value is used"
            yield FileFault(
                "duplicate-key",
                document.file,
                f"{clip(dotted(key_path))} is a duplicate key: {values}.",
                "Keep the correct value, and remove the others.",
                line=document.line(key_path),
                pointer=pointer(key_path),
                severity="warning",
            )


def _skip_gap(text: str, position: int) -> int:
    match = _GAP.match(text, position)
    return match.end() if match else position


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _members(text: str, start: int) -> _Members:
    """Locate the members of the object or list that begins at `start`. Any other value has none."""
    members: _Members = {}
    if text[start] not in "{[":
        return members
    position = _skip_gap(text, start + 1)
    while text[position] not in "}]":
        step: str | int = len(members)
        member_start = position
        if text[start] == "{":
            step, position = _DECODER.raw_decode(text, position)
            position = _skip_gap(text, position)
        members[step] = member_start, position
        _, value_end = _DECODER.raw_decode(text, position)
        position = _skip_gap(text, value_end)
    return members
