"""Split the text of one command into words as bash does: remove quotes, and expand variables and braces.

tree-sitter finds the commands, but it does not remove quotes, and it differs from bash on backslashes between words.
"""

import codecs
import re
from collections.abc import Mapping

from eagle3_spec.engines.commandline import UNRESOLVED, UNRESOLVED_OUTPUT, UNRESOLVED_WORDS
from eagle3_spec.errors import CannotCheckError, UsageError

MAX_LENGTH = 100_000

Variables = Mapping[str, str | list[str]]
"""Shell variables by name. A list is a bash array."""

# Spaces, braces and commas are special only outside quotes. While the quotes are removed, the unquoted ones are
# replaced by these private-use characters, so that later steps can still tell them from quoted ones.
_SPACE, _OPEN, _COMMA, _CLOSE = "\ue001\ue002\ue003\ue004"
_QUOTED = "\ue005"  # added to each quoted string, so that "" still counts as a word
_ADD_MARKERS = str.maketrans({" ": _SPACE, "\t": _SPACE, "{": _OPEN, ",": _COMMA, "}": _CLOSE})
_REMOVE_MARKERS = str.maketrans({_SPACE: " ", _OPEN: "{", _COMMA: ",", _CLOSE: "}", _QUOTED: None})

_VARIABLE = r"\$(?:(?P<bare>[A-Za-z_]\w*|[0-9@*#?$!])|\{(?P<braced>\w+|[@*])(?P<whole_array>\[[@*]\])?\})"
_TOKEN = re.compile(
    r"(?s)\\(?P<escaped>.)"
    r"|'(?P<single_quoted>[^']*)'"
    r"|\$'(?P<ansi_quoted>(?:[^'\\]|\\.)*)'"
    r'|"(?P<double_quoted>(?:[^"\\]|\\.)*)"'
    rf"|{_VARIABLE}|."
)
_SPECIAL_IN_DOUBLE_QUOTES = re.compile(rf'\\(?P<escaped>[$`"\\\n])|{_VARIABLE}')
_SPECIAL_IN_HERE_DOCUMENT = re.compile(rf"\\(?P<escaped>[$`\\\n])|{_VARIABLE}")
_BRACE_LIST = re.compile(f"{_OPEN}([^{_OPEN}{_CLOSE}]*{_COMMA}[^{_OPEN}{_CLOSE}]*){_CLOSE}")  # {a,b}
_BRACE_RANGE = re.compile(rf"{_OPEN}\w+\.\.[\w.]+{_CLOSE}")  # {1..9}


def cannot_follow(cause: str, fix: str) -> CannotCheckError:
    """Return the error for a text in which the commands cannot be identified."""
    return CannotCheckError(f"eagle3-spec cannot tell what the command runs, because {cause}. {fix}")


def check_length(length: int) -> None:
    """Reject a text that is too long. This is repeated during expansion, because variables can grow exponentially."""
    if length > MAX_LENGTH:
        raise UsageError(
            f"The command has more than {MAX_LENGTH:,} characters. Pass only the part that starts the server."
        )


def split_words(text: str, variables: Variables) -> list[str]:
    """Return the words that bash would pass to a program."""
    words = _remove_quotes(text, variables, mark_splits=True).split(_SPACE)
    return [expanded.translate(_REMOVE_MARKERS) for word in words for expanded in _expand_braces(word) if expanded]


def expand_word(text: str, variables: Variables) -> str:
    """Expand a text that bash does not split into words, such as the value of an assignment."""
    return _remove_quotes(text, variables, mark_splits=False).translate(_REMOVE_MARKERS)


def expand_here_document(text: str, variables: Variables) -> str:
    return _expand_variables(_SPECIAL_IN_HERE_DOCUMENT, text, variables).translate(_REMOVE_MARKERS)


def _remove_quotes(text: str, variables: Variables, mark_splits: bool) -> str:
    """Remove the quotes and expand the variables. With `mark_splits`, mark the unquoted spaces, braces and commas."""
    parts = []
    length = 0
    for token in _TOKEN.finditer(text):
        if token[0] == "\n":  # tree-sitter includes the next command if that command starts with a backslash
            break
        if token["escaped"]:
            part = token["escaped"].strip("\n")  # a backslash before a newline only continues the line
        elif token["single_quoted"] is not None:
            part = _QUOTED + token["single_quoted"]
        elif token["ansi_quoted"] is not None:
            part = _QUOTED + _decode_escapes(token["ansi_quoted"])
        elif token["double_quoted"] is not None:
            part = _expand_variables(_SPECIAL_IN_DOUBLE_QUOTES, token["double_quoted"], variables)
            is_array = token["double_quoted"].endswith("[@]}")  # an empty array gives no word at all
            part = part if is_array else _QUOTED + part
        elif token["bare"] or token["braced"]:
            value = _variable_value(token, variables)
            part = re.sub("[ \t\n]", _SPACE, value) if mark_splits else value
        elif mark_splits:
            # An unquoted * may match file names, so its value is unknown.
            part = f"{UNRESOLVED}*" if token[0] == "*" else token[0].translate(_ADD_MARKERS)
        else:
            part = token[0]
        parts.append(part)
        length += len(part)
        check_length(length)
    return "".join(parts)


def _decode_escapes(text: str) -> str:
    """Decode the content of $'...', whose escapes stand for UTF-8 bytes."""
    raw = codecs.decode(text.encode(), "unicode_escape", "replace").encode("latin-1", "replace")
    return raw.decode(errors="surrogateescape")


def _expand_variables(pattern: re.Pattern[str], text: str, variables: Variables) -> str:
    length = 0

    def expand(match: re.Match[str]) -> str:
        nonlocal length
        part = match["escaped"].strip("\n") if match["escaped"] else _variable_value(match, variables)
        length += len(part)
        check_length(length)
        return part

    return pattern.sub(expand, text)


def _variable_value(match: re.Match[str], variables: Variables) -> str:
    name = match["bare"] or match["braced"]
    value = variables.get(name)
    if value is None:
        return UNRESOLVED_WORDS if match["whole_array"] or name in "@*" else UNRESOLVED + name
    if isinstance(value, str):
        return value
    if match["whole_array"] == "[@]":
        return _SPACE.join(_QUOTED + element for element in value)
    return " ".join(value if match["whole_array"] else value[:1])  # $NAME alone is the array's first element


def _expand_braces(word: str) -> list[str]:
    """Expand only the first {a,b} in a word. That is enough to show that the shell breaks up unquoted JSON."""
    word = _BRACE_RANGE.sub(UNRESOLVED_OUTPUT, word)
    if not (braces := _BRACE_LIST.search(word)):
        return [word]
    alternatives = braces[1].split(_COMMA)
    check_length(len(alternatives) * (len(word) - len(braces[0])))
    return [word[: braces.start()] + alternative + word[braces.end() :] for alternative in alternatives]
