"""Parse a server's arguments with the flags of one release.

This module imitates argparse instead of calling it, because argparse stops at the first error and prints the values,
which may be secrets. tests/engines/commandline/test_parsing.py compares the results with the engines' own parsers.
"""

import difflib
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

from eagle3_spec.engines.commandline import UNRESOLVED, UNRESOLVED_WORDS, is_unresolved
from eagle3_spec.engines.issues import Issue
from eagle3_spec.facts.parsers import Flag, releases_with_flag
from eagle3_spec.wording import listing, suggestion

Syntax = Literal["argparse", "click", "llama.cpp"]
"""The engine's argument parser. Only argparse accepts abbreviated flags, and llama.cpp rejects --flag=value."""

_NEGATIVE_NUMBER = re.compile(r"-\d+|-\d*\.\d+")
_TYPOGRAPHIC_DASH = re.compile(r"-?[‐‑‒–—―−]+-?(?=[A-Za-z])")  # noqa: RUF001
# An unknown flag or JSON key is printed only if it looks like a name. Any other text may be a misplaced secret.
_PRINTABLE_FLAG = re.compile(r"-{1,3}[a-z][a-z0-9_-]{0,70}")
_PRINTABLE_KEY = re.compile(r"[a-z_][a-z0-9_.-]{0,70}")
_SECRET_FLAG = re.compile(r"-(key|keys|token|password|secret)$")
_DOCKER_FLAGS = ("--gpus", "--ipc", "--shm-size", "--network", "--runtime", "--rm", "--env", "--volume")
_NUMERIC_KINDS = {"integer": "an integer", "leading-integer": "an integer", "size": "an integer", "number": "a number"}
_MAX_ERRORS = 10
_MAX_CHOICES_SHOWN = 8


@dataclass
class ArgumentParser:
    """A parser for one argument list. The first five fields configure it, and `parse` fills in the others."""

    engine: str
    flags: Mapping[str, Flag]
    syntax: Syntax = "argparse"
    max_positionals: int = 0
    replacements: Mapping[str, str] = field(default_factory=dict)
    """The text to recommend instead of a flag that belongs to another engine or to an old release."""

    values: dict[str, list[str]] = field(default_factory=dict)
    """The values from the last use of each flag, by `Flag.setting`. A switch that is on has an empty list."""
    used_flags: list[tuple[str, list[str]]] = field(default_factory=list)
    """The full name and the values of each recognised flag, in order."""
    misspelt_values: dict[str, str] = field(default_factory=dict)
    """The value after each misspelt flag, by the setting that the user probably meant."""
    positionals: list[str] = field(default_factory=list)
    errors: list[Issue] = field(default_factory=list)
    """The mistakes that make every release reject the command."""
    unsupported: list[Issue] = field(default_factory=list)
    """The flags and values that this release rejects, but that another release may accept."""
    ignored: list[Issue] = field(default_factory=list)
    """The arguments that are accepted but have no effect."""
    unresolved_positions: list[str] = field(default_factory=list)
    """The position of each variable that may expand to more flags, as a phrase such as "after --port"."""

    def parse(self, words: Iterable[str]) -> None:
        remaining = deque(words)
        previous_flag = None
        while remaining and len(self.errors) + len(self.unsupported) < _MAX_ERRORS:
            word = remaining.popleft()
            position = f"after {previous_flag}" if previous_flag else "at the start of the arguments"
            if word == "--" and self.syntax != "llama.cpp":
                while remaining:
                    self._add_positional(remaining.popleft(), "after --")
            elif self._may_expand_to_flags(word):
                self.unresolved_positions.append(position)
                self._pop_values(remaining)
            elif self._is_flag(word) or _TYPOGRAPHIC_DASH.match(word):
                previous_flag = self._add_flag(word, remaining, position) or previous_flag
            elif re.fullmatch(r"(?s)[ \t\n]+(-.*)?", word):
                self._pop_values(remaining)
                self.add_parse_error(
                    f"receives a stray space {position}, because a space follows a backslash",
                    "Use a backslash only as the last character of a line, and only in a shell script.",
                )
            else:
                self._add_positional(word, position)

    def add_parse_error(self, reason: str, fix: str) -> None:
        self.errors.append(Issue("fails", reason, fix=fix))

    def add_unsupported(self, reason: str, fix: str) -> None:
        self.unsupported.append(Issue("fails", reason, fix=fix))

    def add_unsupported_key(self, flag_name: str, key: str, known_keys: Iterable[str]) -> None:
        subject = f"the key {key}" if _PRINTABLE_KEY.fullmatch(key) else "one of the keys"
        fix = f"Remove the key, or use a release that has it.{suggestion(key[:100], known_keys)}"
        self.add_unsupported(f"does not recognise {subject} in {flag_name}", fix)

    def _may_expand_to_flags(self, word: str) -> bool:
        """Return whether a word has a shell variable that may hold flags.

        A variable in the position of the model argument is assumed to hold the model's path.
        """
        if not is_unresolved(word.partition("=")[0]):
            return False
        return word.startswith("-") or UNRESOLVED_WORDS in word or len(self.positionals) >= self.max_positionals

    def _matching_flags(self, name: str) -> list[str]:
        """Return the flag with this name, or else the flags that the name abbreviates."""
        if name in self.flags:
            return [name]
        return [known for known in self.flags if known.startswith(name)] if self.syntax == "argparse" else []

    def _is_flag(self, word: str) -> bool:
        if not word.startswith("-") or word == "-":
            return False
        looks_like_value = _NEGATIVE_NUMBER.fullmatch(word) or " " in word
        return not looks_like_value or bool(self._matching_flags(word.partition("=")[0]))

    def _pop_values(self, remaining: deque[str], nargs: int | str = "*") -> list[str]:
        """Remove a flag's values from the front of the queue and return them. `nargs` means the same as in argparse."""
        limit = nargs if isinstance(nargs, int) else {"?": 1}.get(nargs, len(remaining))
        stops_at_flag = self.syntax == "argparse" or not isinstance(nargs, int)
        values: list[str] = []
        while remaining and len(values) < limit and not (stops_at_flag and self._is_flag(remaining[0])):
            values.append(remaining.popleft())
        return values

    def _add_positional(self, word: str, position: str) -> None:
        """Store a positional argument, or report an extra word without printing it, because it may be a secret."""
        if len(self.positionals) < self.max_positionals:
            self.positionals.append(word)
        elif self.unresolved_positions or any(map(is_unresolved, self.positionals)):
            self.unresolved_positions.append(position)  # the word may be the value of a flag inside a variable
        elif word.startswith("#"):
            fix = "Move the comment out of the command."
            self.add_parse_error(f"receives a comment as an argument {position}", fix)
        else:
            fix = "If the word is part of a value, put the whole value in quotes. Otherwise delete it."
            self.add_parse_error(f"receives an unexpected word {position}", fix)

    def _add_flag(self, word: str, remaining: deque[str], position: str) -> str | None:
        """Parse one flag with its values. Return the flag's full name, or None if the flag is not recognised."""
        name, equals, attached_value = (word, "", "") if self.syntax == "llama.cpp" else word.partition("=")
        matches = self._matching_flags(name)
        if len(matches) != 1:
            values = [attached_value] if equals else self._pop_values(remaining)
            if matches:
                fix = f"Write the flag's full name. It could mean {listing(sorted(matches))}."
                self.add_unsupported(f"rejects {name} as an ambiguous abbreviation", fix)
            for candidate in matches or self._report_unknown_flag(name, position):
                self.misspelt_values.setdefault(self.flags[candidate].setting, values[0] if values else "")
            return None
        name = matches[0]
        flag = self.flags[name]
        values = [attached_value] if equals else self._pop_values(remaining, flag.nargs)
        min_values = flag.nargs if isinstance(flag.nargs, int) else int(flag.nargs == "+")
        if flag.removed:
            self._pop_values(remaining)
            self.add_unsupported(f"no longer accepts {name}", f"Remove {name}.{self._releases_hint(name)}")
        elif equals and flag.nargs == 0:
            self.add_unsupported(f"does not accept a value for {name}", f"Write {name} alone, or leave it out.")
        elif len(values) < min_values:
            dash_hint = f" If the value starts with a dash, write {name}=VALUE." if self.syntax == "argparse" else ""
            self.add_parse_error(f"needs a value after {name}", f"Add the value.{dash_hint}")
            if remaining and not self._matching_flags(remaining[0].partition("=")[0]):
                remaining.popleft()  # this is probably the value, which must not be printed as an unknown flag
        else:
            self._store(name, flag, values)
        return name

    def _store(self, name: str, flag: Flag, values: list[str]) -> None:
        later_values = values[1:]
        if any(UNRESOLVED_WORDS in value for value in values) or any(value[:1] == UNRESOLVED for value in later_values):
            self.unresolved_positions.append(f"after {name}")
        if any(_TYPOGRAPHIC_DASH.match(value) for value in later_values):
            reason = f"reads the next flag as another value of {name}, because that flag starts with a typographic dash"
            self.ignored.append(Issue("degrades", reason, fix="Replace the dash with plain hyphens."))
        for value in values:
            if not is_unresolved(value) and value not in flag.special_values:
                self._check_value(name, flag, value)
        self.used_flags.append((name, values))
        self.values[flag.setting] = values
        if name in flag.off:
            del self.values[flag.setting]

    def _check_value(self, name: str, flag: Flag, value: str) -> None:
        if flag.kind == "json":
            self._check_json(name, flag, value)
        elif flag.kind in _NUMERIC_KINDS and parse_number(flag, value) is None:
            units = f" The number may end in {_alternatives(flag.units)}." if flag.units else ""
            self.add_unsupported(f"needs {_NUMERIC_KINDS[flag.kind]} for {name}", f"Correct {name}.{units}")
        elif flag.choices and not _is_choice(flag, value):
            closest = suggestion(value[:100], flag.choices) if len(flag.choices) > _MAX_CHOICES_SHOWN else ""
            fix = f"Set {name} to {_alternatives(flag.choices)}.{closest}"
            self.add_unsupported(f"rejects the value of {name}", fix)

    def _check_json(self, name: str, flag: Flag, text: str) -> None:
        """Report a syntax error or unknown keys in a JSON value, without printing the value."""
        try:
            # vLLM accepts numbers with a unit, such as 80g. A space in place of the unit keeps error positions right.
            value = json.loads(re.sub(r"(?<=\d)[kKmMgGtT](?=\s*[,}\]])", " ", text))
        except (ValueError, RecursionError) as error:
            where = f" at character {error.pos + 1} ({error.msg})" if isinstance(error, json.JSONDecodeError) else ""
            fix = "Write the value as JSON, with straight double quotes inside and single quotes around it."
            self.add_parse_error(f"needs JSON for {name}, but the value has a syntax error{where}", fix)
            return
        for key in islice(_unknown_keys(value, flag.keys), _MAX_ERRORS):
            self.add_unsupported_key(name, key, flag.keys)

    def _report_unknown_flag(self, name: str, position: str) -> list[str]:
        """Report a name that matches no flag. Return the flags that the user may have meant."""
        cleaned = _TYPOGRAPHIC_DASH.sub("--", name).partition("=")[0][:100]
        accepted = [known for known, flag in self.flags.items() if not flag.removed]
        similar = [known for known in accepted if known.lstrip("-") == cleaned.lstrip("-").replace("_", "-")]
        similar = similar or difflib.get_close_matches(cleaned, accepted, n=1, cutoff=0.8)
        replacement = self.replacements.get(cleaned, similar[0] if similar else None)
        releases_hint = self._releases_hint(name)
        if releases_hint and cleaned not in self.replacements:
            fix = f"Remove the flag, or use another release.{releases_hint}"
        elif replacement:
            fix = f"Write {replacement} instead.{releases_hint}"
        else:
            fix = "Remove the flag, or use a release that has it."
        secret_flag = next((known for known in accepted if name.startswith(known) and _SECRET_FLAG.search(known)), None)

        if _TYPOGRAPHIC_DASH.match(name):
            subject = f"the flag {cleaned.lstrip('-')}" if _PRINTABLE_FLAG.fullmatch(cleaned) else f"a flag {position}"
            self.add_parse_error(
                f"does not recognise {subject}, because the flag starts with a typographic dash",
                "Replace the dash with plain hyphens." + (f" {fix}" if replacement else ""),
            )
        elif "=" in name:
            reason = "does not accept flags in the form --flag=value"
            self.add_parse_error(reason, "Replace the equals sign with a space.")
        elif secret_flag:  # the rest of the name is probably the secret
            reason = f"does not recognise a flag that starts with {secret_flag}"
            self.add_unsupported(reason, f"Put a space between {secret_flag} and its value.")
        elif _PRINTABLE_FLAG.fullmatch(name):
            if name in _DOCKER_FLAGS:
                fix = f"Move {name} before the image name, because it is a docker flag."
            self.add_unsupported(f"does not recognise the flag {name}", fix)
        else:
            self.add_unsupported(f"does not recognise a flag {position}", fix)
        return similar

    def _releases_hint(self, name: str) -> str:
        """Return a sentence to append to a hint, which names the releases that accept a flag. Empty if none does."""
        versions = releases_with_flag(self.engine, name)
        if len(versions) > 1:
            return f" The first known release with {name} is {versions[0]}, and the last is {versions[-1]}."
        return f" Release {versions[0]} has {name}." if versions else ""


def _alternatives(names: Iterable[str]) -> str:
    return listing(names, _MAX_CHOICES_SHOWN).replace(" and ", " or ")


def _is_choice(flag: Flag, value: str) -> bool:
    if flag.kind == "integer":
        value = str(parse_number(flag, value))
    return value in flag.choices or (flag.any_case and value.lower() in map(str.lower, flag.choices))


def parse_number(flag: Flag, value: str) -> float | None:
    """Convert a value as the engine does for this flag. Return None if the engine rejects the value."""
    if flag.kind == "leading-integer":  # C++ stops at the first character that is not a digit
        digits = re.match(r"\s*[-+]?\d{1,10}", value)
        return int(digits[0]) if digits else None
    match = re.fullmatch(r"(?P<number>\d{1,20}(?P<fraction>\.\d{1,20})?)(?P<unit>[A-Za-z]+)", value.strip())
    if match and (factor := flag.units.get(match["unit"])):
        is_binary_unit = factor % 1000 != 0  # a fraction is allowed only before a decimal unit
        return None if match["fraction"] and is_binary_unit else int(float(match["number"]) * factor)
    try:
        return float(value) if flag.kind == "number" else int(value)
    except ValueError:
        return None


def _unknown_keys(value: object, known_keys: Sequence[str], prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of each unknown key in a JSON value.

    If `known_keys` lists nothing under `prefix`, that object's keys are not checked.
    """
    if not isinstance(value, dict) or not any(key.startswith(prefix) for key in known_keys):
        return
    for key, child in value.items():
        if prefix + key in known_keys:
            yield from _unknown_keys(child, known_keys, f"{prefix}{key}.")
        else:
            yield prefix + key
