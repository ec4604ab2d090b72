"""Split the text of one command into words, as bash does.

tree-sitter finds the commands, but it does not remove quotes, and it differs from bash on backslashes between words.
"""

import codecs
import re
from collections.abc import Mapping

from eagle3_spec.engines.commandline.unresolved import UNRESOLVED, UNRESOLVED_OUTPUT, UNRESOLVED_WORDS
from eagle3_spec.errors import UsageError

MAX_LENGTH = 100_000

Variables = Mapping[str, str | list[str]]

# These mark what was not quoted, and so still separates words or expands.
_SPACE, _OPEN, _COMMA, _CLOSE = "\ue001\ue002\ue003\ue004"
_EMPTY = "\ue005"  # keeps "" as a word
_UNQUOTED = str.maketrans({" ": _SPACE, "\t": _SPACE, "{": _OPEN, ",": _COMMA, "}": _CLOSE})
_PLAIN = str.maketrans({_OPEN: "{", _COMMA: ",", _CLOSE: "}", _EMPTY: None})
_VARIABLE = r"\$(?:(?P<bare>[A-Za-z_]\w*|[0-9@*#?$!])|\{(?P<braced>\w+|[@*])(?P<all>\[[@*]\])?\})"
_PARTS = re.compile(
    rf"""(?s)\\(?P<escaped>.)|'(?P<single>[^']*)'|\$'(?P<ansi>(?:[^'\\]|\\.)*)'|"(?P<double>(?:[^"\\]|\\.)*)"|{_VARIABLE}|."""
)
_IN_QUOTES = re.compile(rf'\\(?P<escaped>[$`"\\\n])|{_VARIABLE}')
_IN_DOCUMENT = re.compile(rf"\\(?P<escaped>[$`\\\n])|{_VARIABLE}")
_BRACES = re.compile(f"{_OPEN}([^{_OPEN}{_CLOSE}]*{_COMMA}[^{_OPEN}{_CLOSE}]*){_CLOSE}")
_RANGE = re.compile(rf"{_OPEN}\w+\.\.[\w.]+{_CLOSE}")


def check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise UsageError(
            f"The command has more than {MAX_LENGTH:,} characters. Give only the part that starts the server."
        )


def split_words(text: str, variables: Variables) -> list[str]:
    words = _unquoted(text, variables, True).split(_SPACE)
    return [item.translate(_PLAIN) for word in words for item in _with_braces_expanded(word) if item]


def one_word(text: str, variables: Variables) -> str:
    """The value of an assignment, which is not split."""
    return _unquoted(text, variables, False).replace(_SPACE, " ").translate(_PLAIN)


def here_document(text: str, variables: Variables) -> str:
    return _with_variables(_IN_DOCUMENT, text, variables).replace(_SPACE, " ").translate(_PLAIN)


def _unquoted(text: str, variables: Variables, splits: bool) -> str:
    parts, length = [], 0
    for found in _PARTS.finditer(text):
        if found[0] == "\n":  # tree-sitter has added the next command, because it starts with a backslash
            break
        if found["escaped"]:
            part = found["escaped"].strip("\n")
        elif found["single"] is not None:
            part = _EMPTY + found["single"]
        elif found["ansi"] is not None:
            raw = codecs.decode(found["ansi"].encode(), "unicode_escape", "replace").encode("latin-1", "replace")
            part = _EMPTY + raw.decode(errors="surrogateescape")
        elif found["double"] is not None:
            part = _with_variables(_IN_QUOTES, found["double"], variables)
            part = part if found["double"].endswith("[@]}") else _EMPTY + part
        elif found["bare"] or found["braced"]:
            part = re.sub("[ \t\n]", _SPACE, _value(found, variables)) if splits else _value(found, variables)
        elif splits:
            part = f"{UNRESOLVED}*" if found[0] == "*" else found[0].translate(_UNQUOTED)  # * may match file names
        else:
            part = found[0]
        parts.append(part)
        check_length(length := length + len(part))
    return "".join(parts)


def _with_variables(pattern: re.Pattern[str], text: str, variables: Variables) -> str:
    length = 0

    def expand(found: re.Match[str]) -> str:
        nonlocal length
        part = found["escaped"].strip("\n") if found["escaped"] else _value(found, variables)
        check_length(length := length + len(part))
        return part

    return pattern.sub(expand, text)


def _value(found: re.Match[str], variables: Variables) -> str:
    name = found["bare"] or found["braced"]
    value = variables.get(name, UNRESOLVED_WORDS if found["all"] or name in "@*" else UNRESOLVED + name)
    if isinstance(value, str):
        return value
    if not found["all"]:
        return "".join(value[:1])
    return _SPACE.join(_EMPTY + item for item in value) if found["all"] == "[@]" else " ".join(value)


def _with_braces_expanded(word: str) -> list[str]:
    """Expand the first a,b in braces. That is enough to show that JSON without quotes falls apart."""
    word = _RANGE.sub(UNRESOLVED_OUTPUT, word)
    if not (found := _BRACES.search(word)):
        return [word]
    items = found[1].split(_COMMA)
    check_length(len(items) * (len(word) - len(found[0])))
    return [word[: found.start()] + item + word[found.end() :] for item in items]
