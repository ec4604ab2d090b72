"""Split a pasted shell line into words and options, without running or expanding anything."""

import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.issues import Issue
from eagle3_spec.errors import UsageError
from eagle3_spec.wording import show

ONE_SERVER = "The command starts more than one server. Give one line at a time."
_OPERATORS = "|&;<>\n"
_DTYPES = {"half": "float16", "float": "float32"} | {name: name for name in ("float16", "bfloat16", "float32")}
_MODEL_KEYS = re.compile("rope|position|architectures|model_type|layers|dtype|eagle|vocab|[$`]")
_SWITCH = re.compile(r"--(enable|disable|no|trust|enforce|skip|async|allow|use)-.*")
_SECRET_OPTION = re.compile(r".*(key|keys|token|secret|password|passwd|credentials?|auth|headers?)", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{?[A-Z_@*][A-Z0-9_]*(\[[@*]\])?\}?")
_SWALLOWED_OPTION = re.compile(r"(?s)\s+--?[A-Za-z].*")
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")
_COMMENT = re.compile(r"""('[^']*'|"(?:[^"\\]|\\.)*")|(?:^|(?<=\s))#[^\n]*|`#[^`]*`""")


@dataclass(frozen=True)
class Command:
    """A user's own serving command."""

    engine: str
    serving: Serving
    flags: Flags
    uses: Sequence[tuple[str, str]] = ()
    """What it relies on that older releases lack: the feature, and the words as written."""
    version: str | None = None
    """The release that its container image is tagged with."""


@dataclass(frozen=True)
class Line:
    words: list[str]
    variables: dict[str, str]
    """The assignments anywhere in it: in front of the program, after `export`, or after docker's `-e`."""

    def after(self, *program: str) -> list[str] | None:
        """The arguments of the program that these patterns match, word by word. None if the line does not start it."""
        names = [word.rpartition("/")[2] for word in self.words]
        starts = [
            index + len(program)
            for index in range(len(names) - len(program) + 1)
            if all(map(re.fullmatch, program, names[index:]))
        ]
        if len(starts) > 1:
            raise UsageError(ONE_SERVER)
        return list(takewhile(_is_argument, self.words[starts[0] :])) if starts else None

    def image_version(self, image: str) -> str | None:
        tags = (re.search(rf"\b{image}:v(\d+\.\d+\.\d+(\.post\d+)?)\b", word) for word in self.words)
        return next((tag[1] for tag in tags if tag), None)


def _is_argument(word: str) -> bool:
    return bool(word.strip(_OPERATORS) or not word)


def split_line(text: object) -> Line:
    if not isinstance(text, str):
        raise UsageError(f"The command must be a string, not a {type(text).__name__}.")
    words = _words(text.strip().strip("`").removeprefix("!") if text.strip()[:1] in "`!" else text)
    # What follows `bash -c` is a command line of its own.
    pairs = zip(["", *words], words, strict=False)
    words = [part for before, word in pairs for part in (_words(word) if before in ("-c", "-lc") else [word])]
    assignments = (re.fullmatch(r"([A-Z_]\w*)=(.*)", word) for word in words)
    return Line(words, {found[1]: found[2] for found in assignments if found})


def _words(text: str) -> list[str]:
    text = _COMMENT.sub(lambda found: found[1] or "", text.replace("\r\n", "\n"))
    # A pasted command may have lost its backslashes or its line breaks, or gained spaces between them.
    text = re.sub(r"\\[ \t]*\n|\n(?=\s*-)|(?<=\s)\\[ \t]+", " ", text)
    lexer = shlex.shlex(re.sub(r"(?s)^\s*\((.*)\)[\s&]*$", r"\1", text), posix=True, punctuation_chars=_OPERATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\xa0", True, ""
    try:
        return list(lexer)
    except ValueError:
        raise UsageError("The command ends inside a quotation or after a backslash. Give all of it.") from None


@dataclass
class Options:
    """The options of one program. The last of a repeated one counts, as in argparse."""

    values: dict[str, str]
    positional: list[str]
    """The words that are known to be no option's value. Only these may be printed or opened."""
    stray: list[tuple[str, str]] = field(default_factory=list)
    """Each other word, with the option before it. It may be a further value of that option, and so a secret."""
    faults: list[Issue] = field(default_factory=list)
    written: list[str] = field(default_factory=list)
    """Each option's name as it stands in the line."""
    is_complete: bool = True
    """False if a file or a variable may set more options."""

    @classmethod
    def read(cls, words: list[str], names: Mapping[str, Sequence[str]]) -> "Options":
        """`names` holds the options that matter, each with its other spellings. They may be abbreviated."""
        options, spellings = cls({}, []), {other: name for name in names for other in (name, *names[name])}
        for given, value in _pairs(words):
            if given is None:
                options._add_word(value, spellings)
                continue
            flag, dot, key = given.partition(".")
            options.written.append(flag)
            flag, key = flag.replace("_", "-"), key.replace("-", "_")
            longer = {name for other, name in spellings.items() if flag.startswith("--") and other.startswith(flag)}
            options.values[spellings.get(flag, longer.pop() if len(longer) == 1 else flag) + dot + key] = value
        return options

    def _add_word(self, word: str, judged: Collection[str]) -> None:
        before = self.written[-1] if self.written else None
        if before is None or before in judged or _VARIABLE.fullmatch(word):
            self.positional.append(word)
        elif _SECRET_OPTION.fullmatch(before):
            return
        elif _HUB_ID.fullmatch(word) or word.startswith(("/", "./", "../", "~/")) or os.path.lexists(word):
            self.positional.append(word)
        else:
            self.stray.append((before, word))

    def check_reach(self, target: str | None, overrides: str) -> None:
        """Note what sets options out of sight. `overrides` is the engine's option that changes a model's config."""
        unexpanded = [word for word in self.positional if word != target and needs_shell(word)]
        causes = [
            f"{show(word) if _VARIABLE.fullmatch(word) else 'an argument'} is not expanded" for word in unexpanded
        ]
        causes += [f"an argument after {name} is not expanded" for name, word in self.stray if needs_shell(word)]
        causes += ["the file that --config names is not read"] if "--config" in self.values else []
        changes = [f"{name} {value}" for name, value in self.values.items() if name.startswith(overrides)]
        causes += [f"what {overrides} changes is not applied"] if any(map(_MODEL_KEYS.search, changes)) else []
        for cause in causes:
            self.cannot_tell(cause, "Write those settings as flags, or into the model's config.")
        self.is_complete = not causes

    def refuse_mistakes(self, right: Mapping[str, str]) -> None:
        """`right` gives, for the options of another engine or an old release, what to write instead."""
        for name in dict.fromkeys(name for name in self.written if name in right):
            self.refuse(f"has no option {name}", f"Write {right[name]}.")

    def switch(self, line: Line, variable: str) -> bool:
        """Whether this environment variable is on."""
        if needs_shell(value := line.variables.get(variable, "")):
            self.cannot_tell(f"{variable} is {show(value)}, which is not expanded", "Write the value itself.")
        return needs_shell(value) or value.lower() in ("1", "true", "yes", "y")

    def dtype(self) -> str | None:
        if (name := self.text("--dtype")) not in (None, "auto", *_DTYPES):
            self.refuse(f"has no dtype {shown_value(name)}", "Set --dtype to auto, bfloat16, float16 or float32.")
        return _DTYPES.get(name or "")

    def text(self, name: str) -> str | None:
        """None if it is absent, or holds something that only a shell could fill in."""
        if needs_shell(value := self.values.get(name)):
            self.cannot_tell(f"{name} is {shown_value(value)}, which is not expanded", "Write the value itself.")
            return None
        return value

    def number(self, name: str) -> int | None:
        """Both engines take lengths such as 32k for 32,000 and 32K for 32,768."""
        if (value := self.text(name)) is None:
            return None
        found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,6}(?=[km]))?)([kKmM]?)", value)
        if found and (number := int(float(found[1]) * {"k": 1e3, "K": 2**10, "m": 1e6, "M": 2**20}.get(found[2], 1))):
            return number
        self.refuse(f"needs a positive integer for {name}, not {shown_value(value)}", f"Correct {name}.")
        return None

    def refuse(self, reason: str, mend: str) -> None:
        self.faults.append(Issue("fails", reason, mend=mend))

    def cannot_tell(self, cause: str, mend: str) -> None:
        self.faults.append(Issue("unknown", f"cannot be judged, because {cause}", mend=mend))


def holds_option(value: str) -> bool:
    """Whether a misplaced quote has put the options that follow into this value."""
    return _SWALLOWED_OPTION.search(value) is not None


def shown_value(value: str | None) -> str:
    """Show a value only up to any option in it. After a misplaced quote, it holds the options that follow too."""
    return show(_SWALLOWED_OPTION.sub(" …", value or ""))


def needs_shell(value: str | None) -> bool:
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
