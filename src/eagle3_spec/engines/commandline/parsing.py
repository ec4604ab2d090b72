"""Parse a server's arguments with the flags of one release.

argparse itself is not used, because it stops at the first error and prints the values, which may be secrets. The
stored answers of the engines' own parsers show that the two agree.
"""

import difflib
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

from eagle3_spec.engines.commandline.unresolved import UNRESOLVED, UNRESOLVED_WORDS, is_unresolved
from eagle3_spec.engines.issues import Issue
from eagle3_spec.facts.parsers import Flag, releases_with
from eagle3_spec.wording import listing, suggestion

Syntax = Literal["argparse", "click", "llama.cpp"]
"""Only argparse takes abbreviations, and llama.cpp does not take --flag=value."""

_NEGATIVE_NUMBER = re.compile(r"-\d+|-\d*\.\d+")
_WRONG_DASH = re.compile(r"-?[‐‑‒–—―−]+-?(?=[A-Za-z])")  # noqa: RUF001
_PRINTABLE_NAME = re.compile(r"-{1,3}[a-z][a-z0-9_-]{0,70}")
_PRINTABLE_KEY = re.compile(r"[a-z_][a-z0-9_.-]{0,70}")
_SECRET = re.compile(r"-(key|keys|token|password|secret)$")
_DOCKER_FLAGS = ("--gpus", "--ipc", "--shm-size", "--network", "--runtime", "--rm", "--env", "--volume")
_KINDS = {"integer": "an integer", "leading-integer": "an integer", "size": "an integer", "number": "a number"}
_MAX_ERRORS = 10


@dataclass
class Parsed:
    engine: str
    flags: Mapping[str, Flag]
    syntax: Syntax = "argparse"
    max_positionals: int = 0
    """The number of positional arguments that it takes."""
    advice: Mapping[str, str] = field(default_factory=dict)
    """What to write instead of the flags of another engine or an old release."""

    values: dict[str, list[str]] = field(default_factory=dict)
    """By setting. The last use of a flag counts, and a switch that is on has no values."""
    history: list[tuple[str, list[str]]] = field(default_factory=list)
    """Each flag that was understood, by its full name, with its values."""
    guesses: dict[str, str] = field(default_factory=dict)
    """The value after a misspelt flag, by the setting that was probably meant."""
    positional: list[str] = field(default_factory=list)
    errors: list[Issue] = field(default_factory=list)
    """What every release refuses."""
    unsupported: list[Issue] = field(default_factory=list)
    """What this release refuses, and another may take."""
    ignored: list[Issue] = field(default_factory=list)
    """What the user has written that never takes effect."""
    unresolved: list[str] = field(default_factory=list)
    """Where a variable may hold further flags."""

    def parse(self, words: Iterable[str]) -> None:
        waiting, before = deque(words), None
        while waiting and len(self.errors) + len(self.unsupported) < _MAX_ERRORS:
            word = waiting.popleft()
            place = f"after {before}" if before else "at the start of the arguments"
            if word == "--" and self.syntax != "llama.cpp":
                while waiting:
                    self._add_word(waiting.popleft(), "after --")
            elif is_unresolved(word.partition("=")[0]) and (word[0] == "-" or not self._has_place_for(word)):
                self.unresolved.append(place)
                self._take_values(waiting, "*")
            elif self._is_flag(word) or _WRONG_DASH.match(word):
                before = self._add_flag(word, waiting, place) or before
            elif re.fullmatch(r"(?s)[ \t\n]+(-.*)?", word):
                self._take_values(waiting, "*")
                reason = f"gets a stray space {place}, because a space follows a backslash"
                self.add_parse_error(
                    reason, "Use a backslash only as the last character of a line, and only in a shell."
                )
            else:
                self._add_word(word, place)

    def _has_place_for(self, word: str) -> bool:
        """Whether a word with a variable in it is taken for the model, and not for further flags."""
        return UNRESOLVED_WORDS not in word and len(self.positional) < self.max_positionals

    def _matches(self, name: str) -> list[str]:
        if name in self.flags:
            return [name]
        return [other for other in self.flags if other.startswith(name)] if self.syntax == "argparse" else []

    def _is_flag(self, word: str) -> bool:
        if not word.startswith("-") or word == "-":
            return False
        return bool(self._matches(word.partition("=")[0])) or not (_NEGATIVE_NUMBER.fullmatch(word) or " " in word)

    def _take_values(self, waiting: deque[str], number: int | str) -> list[str]:
        values: list[str] = []
        most = number if isinstance(number, int) else 1 if number == "?" else len(waiting)
        takes_anything = self.syntax != "argparse" and isinstance(number, int)
        while waiting and len(values) < most and (takes_anything or not self._is_flag(waiting[0])):
            values.append(waiting.popleft())
        return values

    def _add_word(self, word: str, place: str) -> None:
        """An extra word is not shown, because it may be a further value of the flag before it, and so a secret."""
        if len(self.positional) < self.max_positionals:
            self.positional.append(word)
        elif self.unresolved or any(map(is_unresolved, self.positional)):
            self.unresolved.append(place)
        elif word.startswith("#"):
            self.add_parse_error(
                f"gets a comment as an argument {place}", "Move the comment out of the command's text."
            )
        else:
            self.add_parse_error(
                f"gets an extra word {place}", "Delete it, or put the value that it belongs to in quotes."
            )

    def _add_flag(self, word: str, waiting: deque[str], place: str) -> str | None:
        """Return the flag's full name, if it has one."""
        name, equals, attached = (word, "", "") if self.syntax == "llama.cpp" else word.partition("=")
        matches = self._matches(name)
        if len(matches) != 1:
            values = [attached] if equals else self._take_values(waiting, "*")
            for meant in self._refuse_name(name, matches, place):
                self.guesses.setdefault(self.flags[meant].setting, "".join(values[:1]))
            return None
        name, flag = matches[0], self.flags[matches[0]]
        values = [attached] if equals else self._take_values(waiting, flag.values)
        if flag.removed:
            self._take_values(waiting, "*")
            self.add_unsupported(
                f"refuses {name}, which has been removed", f"Drop {name}. {self._elsewhere(name)}".strip()
            )
        elif equals and flag.values == 0:
            self.add_unsupported(f"takes no value after {name}", f"Write {name} alone, or leave it out.")
        elif len(values) < {"+": 1, "*": 0, "?": 0}.get(str(flag.values), flag.values):  # type: ignore[operator]
            self.add_parse_error(
                f"gets no value after {name}", f"Add the value. If it starts with a dash, write {name}=VALUE."
            )
            if waiting and not self._matches(waiting[0].partition("=")[0]):
                waiting.popleft()  # that value may be a secret
        else:
            self._store(name, flag, values)
        return name

    def _store(self, name: str, flag: Flag, values: list[str]) -> None:
        if any(UNRESOLVED_WORDS in value for value in values) or any(value[:1] == UNRESOLVED for value in values[1:]):
            self.unresolved.append(f"after {name}")
        if any(_WRONG_DASH.match(value) for value in values[1:]):
            reason = f"reads the next flag as another value of {name}, because it starts with a typographic dash"
            self.ignored.append(Issue("degrades", reason, fix="Type hyphens."))
        for value in values:
            if not is_unresolved(value) and value not in flag.also:
                self._check_value(name, flag, value)
        self.history.append((name, values))
        self.values[flag.setting] = values
        if name in flag.off:
            del self.values[flag.setting]

    def _check_value(self, name: str, flag: Flag, value: str) -> None:
        if flag.kind == "json":
            self._check_json(name, flag, value)
        elif flag.kind in _KINDS and number(flag, value) is None:
            units = f" It may end in {listing(flag.units, 8).replace(' and ', ' or ')}." if flag.units else ""
            self.add_unsupported(f"needs {_KINDS[flag.kind]} for {name}", f"Correct {name}.{units}")
        elif flag.choices and not _is_choice(flag, value):
            choices = listing(flag.choices, 8).replace(" and ", " or ")
            close = suggestion(value[:100], flag.choices) if len(flag.choices) > 8 else ""
            self.add_unsupported(f"rejects the value of {name}", f"Set {name} to {choices}.{close}")

    def _check_json(self, name: str, flag: Flag, text: str) -> None:
        """Say where the text is wrong without showing it. vLLM also takes numbers with a unit, such as 80g."""
        try:
            value = json.loads(re.sub(r"(?<=\d)[kKmMgGtT](?=\s*[,}\]])", " ", text))
        except (ValueError, RecursionError) as error:
            place = f" at character {error.pos + 1} ({error.msg})" if isinstance(error, json.JSONDecodeError) else ""
            fix = "Write it as JSON, with straight double quotes inside and single quotes around it."
            self.add_parse_error(f"needs JSON for {name}, but its value has a syntax error{place}", fix)
            return
        for key in islice(_unknown_keys(value, flag.keys), _MAX_ERRORS):
            self.add_unsupported_key(name, key, flag.keys)

    def add_unsupported_key(self, name: str, key: str, known: Iterable[str]) -> None:
        shown = f"no key {key}" if _PRINTABLE_KEY.fullmatch(key) else "an unknown key"
        self.add_unsupported(
            f"has {shown} in {name}", f"Drop it, or use a release that has it.{suggestion(key[:100], known)}"
        )

    def _refuse_name(self, name: str, matches: list[str], place: str) -> list[str]:
        """Report a name that is not exactly one flag. Return the flags that it may stand for."""
        if matches:
            fix = f"Write the whole name. It could mean {listing(sorted(matches))}."
            self.add_unsupported(f"refuses {name} as an ambiguous abbreviation", fix)
            return matches
        plain = _WRONG_DASH.sub("--", name).partition("=")[0][:100]
        usable = [other for other, flag in self.flags.items() if not flag.removed]
        close = [other for other in usable if other.lstrip("-") == plain.lstrip("-").replace("_", "-")]
        close = close or difflib.get_close_matches(plain, usable, n=1, cutoff=0.8)
        instead = self.advice.get(plain, "".join(close[:1]))
        fix = f"Write {instead}." if instead else "Drop it, or use a release that has it."
        if elsewhere := self._elsewhere(name):
            fix = f"{fix} {elsewhere}" if plain in self.advice else f"Drop it, or use another release. {elsewhere}"
        if _WRONG_DASH.match(name):
            what = f"the flag {plain.lstrip('-')}" if _PRINTABLE_NAME.fullmatch(plain) else f"a flag {place}"
            self.add_parse_error(
                f"does not know {what}, which starts with a typographic dash",
                f"Type hyphens. {fix * bool(instead)}".strip(),
            )
        elif "=" in name:
            self.add_parse_error("takes no flag in the form --flag=value", "Write a space in place of the equals sign.")
        elif secret := next((other for other in usable if name.startswith(other) and _SECRET.search(other)), None):
            reason = f"does not know a flag that starts with {secret}"
            self.add_unsupported(reason, f"Write {secret}, with a space before its value.")
        elif _PRINTABLE_NAME.fullmatch(name):
            is_dockers = name in _DOCKER_FLAGS
            self.add_unsupported(f"has no {name}", "Move it before the image's name." if is_dockers else fix)
        else:
            self.add_unsupported(f"does not know a flag {place}", fix)
        return close

    def _elsewhere(self, name: str) -> str:
        """A sentence on the releases that take a flag. Empty if there are none."""
        versions = releases_with(self.engine, name)
        if len(versions) > 1:
            return f"The first known release with it is {versions[0]}, and the last is {versions[-1]}."
        return f"Release {versions[0]} has it." if versions else ""

    def add_parse_error(self, reason: str, fix: str) -> None:
        self.errors.append(Issue("fails", reason, fix=fix))

    def add_unsupported(self, reason: str, fix: str) -> None:
        self.unsupported.append(Issue("fails", reason, fix=fix))


def _is_choice(flag: Flag, value: str) -> bool:
    if flag.kind == "integer":
        value = str(number(flag, value))
    return value in flag.choices or (flag.any_case and value.lower() in map(str.lower, flag.choices))


def number(flag: Flag, value: str) -> float | None:
    """The number that the flag's type makes of a value. None if it refuses the value."""
    if flag.kind == "leading-integer":  # C++ stops at the first character that is no digit
        return int(found[0]) if (found := re.match(r"\s*[-+]?\d{1,10}", value)) else None
    found = re.fullmatch(r"(\d{1,20})(\.\d{1,20})?([A-Za-z]+)", value.strip())
    if found and (factor := flag.units.get(found[3])):
        return None if found[2] and factor % 1000 else int(float(found[1] + (found[2] or "")) * factor)
    try:
        return float(value) if flag.kind == "number" else int(value)
    except ValueError:
        return None


def _unknown_keys(value: object, known: Sequence[str], parent: str = "") -> Iterator[str]:
    if isinstance(value, dict) and any(key.startswith(parent) for key in known):
        for key, item in value.items():
            yield from _unknown_keys(item, known, f"{parent}{key}.") if parent + key in known else [parent + key]
