"""Split a pasted shell line into words and options, without running or expanding anything."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.issues import Issue
from eagle3_spec.errors import UsageError
from eagle3_spec.wording import clip, show

_OPERATORS = "|&;<>\n"
_SWITCH = re.compile(r"--(enable|disable|no|trust|enforce|skip|async|allow|use)-.*")
_COMMENT = re.compile(r"""('[^']*'|"(?:[^"\\]|\\.)*")|(?:^|(?<=\s))#[^\n]*|`#[^`]*`""")


@dataclass(frozen=True)
class Command:
    """A user's own serving command."""

    engine: str
    serving: Serving
    flags: Flags
    uses: Sequence[tuple[str, str]] = ()
    """What it relies on that older releases lack: the feature, and the words as written."""


@dataclass(frozen=True)
class Line:
    words: list[str]
    variables: dict[str, str]
    """The assignments anywhere in it: in front of the program, after `export`, or after docker's `-e`."""

    def after(self, *program: str) -> list[str] | None:
        """The arguments of this program, which may be given with a path. None if the line does not start it."""
        for index, word in enumerate(self.words):
            if [word.rpartition("/")[2], *self.words[index + 1 : index + len(program)]] == [*program]:
                return list(
                    takewhile(lambda word: word.strip(_OPERATORS) or not word, self.words[index + len(program) :])
                )
        return None


def split_line(text: object) -> Line:
    if not isinstance(text, str):
        raise UsageError(f"The command must be a string, not {clip(repr(text))}.")
    text = _COMMENT.sub(lambda found: found[1] or "", text.replace("\r\n", "\n"))
    # A pasted command may have lost its backslashes, or gained spaces after them.
    lexer = shlex.shlex(re.sub(r"\\[ \t]*\n|\n(?=\s*-)", " ", text), posix=True, punctuation_chars=_OPERATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\xa0", True, ""
    try:
        words = list(lexer)
    except ValueError:
        raise UsageError("The command ends inside a quotation or after a backslash. Give all of it.") from None
    return Line(words, dict(found.groups() for word in words if (found := re.fullmatch(r"([A-Z_]\w*)=(.*)", word))))  # type: ignore[misc]


@dataclass
class Options:
    """The options of one program. The last of a repeated one counts, as in argparse."""

    values: dict[str, str]
    positional: list[str]
    faults: list[Issue] = field(default_factory=list)

    @classmethod
    def read(cls, words: list[str], names: Mapping[str, Sequence[str]]) -> "Options":
        """`names` holds the options that matter, each with its other spellings. They may be abbreviated."""
        options, spellings = cls({}, []), {other: name for name in names for other in (name, *names[name])}
        for given, value in _pairs(words):
            if given is None:
                options.positional.append(value)
                continue
            flag, dot, key = given.partition(".")
            flag = flag.replace("_", "-")
            longer = {name for other, name in spellings.items() if flag.startswith("--") and other.startswith(flag)}
            options.values[spellings.get(flag, longer.pop() if len(longer) == 1 else flag) + dot + key] = value
        return options

    def text(self, name: str) -> str | None:
        """None if it is absent, or holds something that only a shell could fill in."""
        if is_expanded(value := self.values.get(name)):
            self.cannot_tell(f"{name} is {show(value)}, which is not expanded", "Write the value itself.")
            return None
        return value

    def number(self, name: str) -> int | None:
        """Both engines take lengths such as 32k for 32,000 and 32K for 32,768."""
        if (value := self.text(name)) is None:
            return None
        found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,6})?)([kKmM]?)", value)
        if found and (number := int(float(found[1]) * {"k": 1e3, "K": 2**10, "m": 1e6, "M": 2**20}.get(found[2], 1))):
            return number
        self.refuse(f"needs a positive number for {name}, not {show(value)}", f"Correct {name}.")
        return None

    def refuse(self, reason: str, mend: str) -> None:
        self.faults.append(Issue("fails", reason, mend=mend))

    def cannot_tell(self, cause: str, mend: str) -> None:
        self.faults.append(Issue("unknown", f"cannot be judged, because {cause}", mend=mend))


def is_expanded(value: str | None) -> bool:
    return bool(value and re.search(r"[$`]", value))


def _pairs(words: list[str]) -> Iterator[tuple[str | None, str]]:
    """Each option with its value, which is empty for a switch. A positional argument has no name."""
    waiting = words[::-1]
    while waiting:
        name, equals, value = (word := waiting.pop()).partition("=")
        if not _is_option(word):
            yield None, word
        elif not equals and waiting and not _is_option(waiting[-1]) and not _SWITCH.fullmatch(name.replace("_", "-")):
            yield name, waiting.pop()
        else:
            yield name, value


def _is_option(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word))
