"""What the readers of all engines share: the parsed flags, the faults found so far, and the --config file."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from eagle3_spec.engines.commandline import ServerInvocation
from eagle3_spec.engines.commandline.files import InvalidYaml, Unreadable, load_yaml
from eagle3_spec.engines.commandline.parsing import Parsed, number
from eagle3_spec.engines.commandline.unresolved import (
    ANY_VARIABLE,
    UNRESOLVED,
    is_unresolved,
    shown_value,
    without_flags,
)
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import Issue
from eagle3_spec.wording import listing

CONFIG = "--config"
WRITE_VALUE = "Write the value itself, or assign the variable earlier in the same text."
_YAML_NAMES = {"vllm": re.compile(r"\.ya?ml$"), "sglang": re.compile(r"(?i)\.ya?ml$")}
_DTYPES = {"half": "float16", "float": "float32"} | {name: name for name in ("float16", "bfloat16", "float32")}
_MODEL_KEYS = ("rope", "position", "architectures", "model_type", "layers", "dtype", "eagle", "vocab", UNRESOLVED)


class Options:
    """The arguments of one server. A flag counts as checked once a reader has asked for its value."""

    def __init__(self, line: ServerInvocation, parsed: Parsed) -> None:
        self.line = line
        self.parsed = parsed
        self.faults: list[Issue] = []
        self.unchecked_keys: list[str] = []
        self._checked: set[str] = set()
        self._has_all_settings = True

    @property
    def is_complete(self) -> bool:
        """False if a file or a variable may set more flags."""
        return self._has_all_settings and not self.parsed.unresolved

    def values(self, name: str) -> list[str] | None:
        """None if the flag is absent, is turned off, or does not exist in this release."""
        if (flag := self.parsed.flags.get(name)) is None:
            return None
        self._checked.add(flag.setting)
        return self.parsed.values.get(flag.setting)

    def has(self, name: str) -> bool:
        return self.values(name) is not None

    def raw(self, name: str) -> str | None:
        """The value, which may hold a variable."""
        return next(iter(self.values(name) or ()), None)

    def value_allowing_typo(self, name: str) -> str | None:
        """The value, or else the value of a misspelt flag that resembles this one."""
        return self.raw(name) or self.parsed.guesses.get(self.parsed.flags[name].setting)

    def if_resolved(self, name: str, value: Any) -> Any:
        """The value, or None if it holds a variable. In that case the verdict is unknown."""
        if not is_unresolved(value):
            return value
        self.add_unknown(f"{name} is {shown_value(value)}, whose value is not known", WRITE_VALUE)
        return None

    def text(self, name: str) -> str | None:
        value: str | None = self.if_resolved(name, self.raw(name))
        return None if not value or value == "None" else without_flags(value)

    def number(self, name: str) -> int | None:
        """A positive integer. None for any other value, which the parser or this method reports."""
        if (text := self.text(name)) is None or (value := number(self.parsed.flags[name], text)) is None:
            return None
        return self.positive(name, int(value))

    def positive(self, name: str, value: object) -> int | None:
        """Read a value from JSON or YAML as pydantic does, which also takes "3" and 3.0."""
        if (value := self.if_resolved(name, value)) is None:
            return None
        digits = str(value).strip().removesuffix(".0") if isinstance(value, str | int | float) else ""
        if digits.isascii() and digits.isdigit() and len(digits) < 20 and int(digits):
            return int(digits)
        self.add_failure(f"needs a positive integer for {name}", f"Correct {name}.")
        return None

    def dtype(self) -> str | None:
        return _DTYPES.get(self.text("--dtype") or "")

    def env_enabled(self, variable: str) -> bool | None:
        """Whether an environment variable is on. None if the text does not show it, because a file may set it."""
        value = self.line.environment.get(variable, UNRESOLVED if ANY_VARIABLE in self.line.environment else "")
        return None if is_unresolved(value) else value.lower() in ("1", "true", "yes", "y")

    def check_overrides(self, name: str) -> None:
        """`name` is the engine's flag that changes the target's config."""
        changes = " ".join(self.parsed.values.get(self.parsed.flags[name].setting, ()))
        if any(key in changes for key in _MODEL_KEYS):
            self.add_unknown_flags(
                f"eagle3-spec does not apply the overrides in {name}", "Write those settings into the model's config."
            )

    def check_load_format(self, name: str) -> None:
        """Only `dummy` is judged, so the flag is still listed as not checked."""
        flag = self.parsed.flags.get(name)
        if flag and [value.lower() for value in self.parsed.values.get(flag.setting, ())] == ["dummy"]:
            self.add_degradation(f"serves random weights because of {name} dummy", f"Drop {name}.")

    def check_path(self, what: str, path: str | None) -> None:
        if path and ("${" in path or path.startswith("$")):
            fix = "The shell does not expand a variable in single quotes. Put it in double quotes, or write the path."
            self.add_failure(f"gets the name of a variable as the {what}'s path", fix)

    def add_failure(self, reason: str, fix: str) -> None:
        self.faults.append(Issue("fails", reason, fix=fix))

    def add_degradation(self, reason: str, fix: str) -> None:
        self.faults.append(Issue("degrades", reason, fix=fix))

    def add_parse_error(self, reason: str, fix: str) -> None:
        self.parsed.errors.append(Issue("fails", reason, fix=fix))

    def add_unsupported(self, reason: str, fix: str) -> None:
        """Report something that this release refuses, and another may take."""
        self.parsed.unsupported.append(Issue("fails", reason, fix=fix))

    def add_unknown(self, cause: str, fix: str) -> None:
        self.faults.append(Issue("unknown", f"cannot be judged, because {cause}", fix=fix))

    def add_unknown_flags(self, cause: str, fix: str) -> None:
        """Report something that may set any flag."""
        self.add_unknown(cause, fix)
        self._has_all_settings = False

    def settings_in(self, path: str) -> dict[Any, Any] | None:
        """The mapping in a --config file. None if there is none, which is then reported."""
        what, text = f"the {CONFIG} file {shown_value(path)}", ""
        try:
            documents = load_yaml(text := self.line.files.read(path))
            if len(documents) > 1 or not isinstance(settings := next(iter(documents), None) or {}, dict):
                raise InvalidYaml("is not one mapping of flags to values")
            return settings
        except (Unreadable, InvalidYaml) as error:
            if isinstance(error, Unreadable) or is_unresolved(text):
                self.add_unknown_flags(
                    f"{what} {error}", "Run this check where that file can be read, or write its flags out."
                )
            else:
                self.add_parse_error(f"crashes, because {what} {error}", "Write one `flag: value` in each line.")
            return None

    def with_config(
        self, words: list[str], convert: Callable[[Mapping[Any, Any]], Iterable[str]]
    ) -> tuple[list[str], list[str]]:
        """Return the arguments from the --config file of vLLM or SGLang, and the other arguments."""
        if CONFIG not in words[:-1]:
            return [], words
        index = words.index(CONFIG)
        path, rest = words[index + 1], [*words[:index], *words[index + 2 :]]
        if CONFIG in rest:
            self.add_parse_error(f"takes only one {CONFIG} file", "Join the files.")
        elif not is_unresolved(path) and not _YAML_NAMES[self.parsed.engine].search(path):
            self.add_parse_error(f"takes only a .yaml or .yml file after {CONFIG}", "Rename the file.")
        elif (settings := self.settings_in(path)) is not None:
            try:
                return list(convert(settings)), rest
            except (TypeError, ValueError, RecursionError):  # such as a date inside a mapping
                self.add_parse_error(f"cannot turn a value in the {CONFIG} file into JSON", "Put that value in quotes.")
        return [], rest

    def check_config_was_read(self) -> None:
        """Both engines look for the exact word before they parse, and do nothing with the parsed value."""
        if self.has(CONFIG):
            reason = f"ignores the file, because {CONFIG} is abbreviated or has an equals sign"
            self.parsed.ignored.append(Issue("degrades", reason, fix=f"Write {CONFIG} FILE, with a space."))

    def finish(self, flags: Flags) -> Flags:
        """Add what is wrong with the command. Call it last, because reading a value may find a fault."""
        parsed, line = self.parsed, self.line
        for place in parsed.unresolved[:1]:
            self.add_unknown(
                f"the value of an argument {place} is not known, and it may contain more flags", WRITE_VALUE
            )
        if any(name in ("-h", "--help") for name, _ in parsed.history):
            self.add_parse_error("prints its help and exits", "Drop --help.")
        errors, ignored = list(parsed.errors), [*parsed.ignored, *self._lost_in_shell()]
        if errors and line.lost_quotes:
            reason = (
                f"gets its arguments without their quotes, because {line.lost_quotes} passes them to a second shell"
            )
            errors = [Issue("fails", reason, fix=f"Put the whole command after {line.lost_quotes} in quotes.")]
        if not line.is_started:
            errors = [replace(ignored.pop(), effect="fails")]
        # After a flag that the parser refuses, a fault such as a missing draft may only be its consequence.
        faults = [issue for issue in self.faults if not ((errors or parsed.unsupported) and issue.is_decided)]
        if ignored and (errors or parsed.unsupported or any(issue.is_decided for issue in faults)):
            faults, ignored = [*ignored, *faults], []
        unchecked = [name for name, _ in parsed.history if parsed.flags[name].setting not in self._checked]
        return replace(
            flags,
            faults=tuple(dict.fromkeys([*errors, *faults])),
            unsupported=tuple({issue.reason: issue for issue in parsed.unsupported}.values()),
            warnings=tuple(ignored),
            unchecked=tuple(dict.fromkeys([*unchecked, *self.unchecked_keys])),
            is_complete=self.is_complete,
            is_refused=bool(errors),
        )

    def _lost_in_shell(self) -> Iterator[Issue]:
        if any(re.search("\xa0(-|$)|^\xa0|^-[^=]*\xa0", word) for word in self.line.words):
            reason = "gets arguments that are joined by a no-break space, at which the shell does not split"
            yield Issue("degrades", reason, fix="Replace it with an ordinary space.")
        if (broken := self.line.broken) is None:
            return
        names = (word.partition("=")[0].partition(".")[0] for word in broken.lost)
        lost = listing(dict.fromkeys(name for name in names if name in self.parsed.flags)) or "the rest of the command"
        effect = f"does not get {lost}" if self.line.is_started else "is never started"
        yield Issue("degrades", f"{effect}, because {broken.cause}", fix=broken.fix)
