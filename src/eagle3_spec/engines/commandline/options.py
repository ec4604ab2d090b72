"""What every engine's commandline.py shares: looking up parsed flags, reading --config, and collecting problems."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from eagle3_spec.engines.commandline import (
    HAS_UNKNOWN_VARIABLES,
    UNRESOLVED,
    ServerInvocation,
    is_unresolved,
    show_safely,
    without_flags,
)
from eagle3_spec.engines.commandline.files import InvalidYaml, UnreadableFile, load_yaml
from eagle3_spec.engines.commandline.parsing import ArgumentParser, parse_number
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import Issue
from eagle3_spec.wording import listing

CONFIG_FILE = "--config"
VARIABLE_HINT = "Write the value itself, or assign the variable earlier in the text that you pass to --command."
NO_DRAFT = "is not given a draft model"
NO_TARGET = "is not given a target model"
LORA_UNTESTED = "it is not known whether this release can serve LoRA adapters together with a draft"

_YAML_SUFFIXES = {"vllm": re.compile(r"\.ya?ml$"), "sglang": re.compile(r"(?i)\.ya?ml$")}
_DTYPES = {"half": "float16", "float": "float32"} | {name: name for name in ("float16", "bfloat16", "float32")}
# An override of the target's config can affect the draft if it contains one of these words.
_RELEVANT_OVERRIDES = ("rope", "position", "architectures", "model_type", "layers", "dtype", "eagle", "vocab")


@dataclass(kw_only=True)
class Options(ArgumentParser):
    """The arguments of one server, and the problems found in them so far.

    An engine's reader calls `parse`, looks up the flags that it understands, and then calls `finish`. Any flag that it
    never looked up is listed in the report as not checked.
    """

    invocation: ServerInvocation
    problems: list[Issue] = field(default_factory=list)
    """The problems with what the flags mean, as opposed to the `errors` that stop the engine's parser."""
    unchecked: list[str] = field(default_factory=list)
    """The other things to list as not checked, such as JSON keys and environment variables."""
    _checked_settings: set[str] = field(default_factory=set)
    _may_have_hidden_flags: bool = False

    @property
    def is_complete(self) -> bool:
        """Whether all flags are known. False if a variable or an unreadable file may set more flags."""
        return not self._may_have_hidden_flags and not self.unresolved_positions

    def lookup(self, name: str) -> list[str] | None:
        """Mark a flag as checked and return its values. Return None if it is absent, off, or not in this release."""
        if (flag := self.flags.get(name)) is None:
            return None
        self._checked_settings.add(flag.setting)
        return self.values.get(flag.setting)

    def has(self, name: str) -> bool:
        return self.lookup(name) is not None

    def raw(self, name: str) -> str | None:
        """Return a flag's first value, even if it contains an unknown variable."""
        values = self.lookup(name)
        return values[0] if values else None

    def raw_allowing_typo(self, name: str) -> str | None:
        """Return a flag's first value, or else the value of a misspelt flag with a similar name."""
        return self.raw(name) or self.misspelt_values.get(self.flags[name].setting)

    def resolved(self, name: str, value: Any) -> Any:
        """Return the value. If it contains an unknown variable, make the verdict unknown and return None."""
        if not is_unresolved(value):
            return value
        self.add_unknown(f"{name} is {show_safely(value)}, whose value is not known", VARIABLE_HINT)
        return None

    def text(self, name: str) -> str | None:
        """Return a flag's value, or None if the value is missing, unknown or the word None."""
        value: str | None = self.resolved(name, self.raw(name))
        return None if not value or value == "None" else without_flags(value)

    def number(self, name: str) -> int | None:
        """Return a flag's value as a positive integer, or None. An invalid value is reported here or by `parse`."""
        text = self.text(name)
        value = None if text is None else parse_number(self.flags[name], text)
        return None if value is None else self.positive_integer(name, int(value))

    def positive_integer(self, name: str, value: object) -> int | None:
        """Convert a value from JSON or YAML as pydantic does, which also accepts "3" and 3.0. Report other values."""
        if (value := self.resolved(name, value)) is None:
            return None
        digits = str(value).strip().removesuffix(".0") if isinstance(value, str | int | float) else ""
        if digits.isascii() and digits.isdigit() and len(digits) < 20 and int(digits):
            return int(digits)
        self.add_failure(f"needs a positive integer for {name}", f"Correct {name}.")
        return None

    def dtype(self) -> str | None:
        return _DTYPES.get(self.text("--dtype") or "")

    def env_enabled(self, variable: str) -> bool | None:
        """Return whether an environment variable is turned on, or None if its value is unknown or a file may set it."""
        environment = self.invocation.environment
        value = environment.get(variable, UNRESOLVED if HAS_UNKNOWN_VARIABLES in environment else "")
        return None if is_unresolved(value) else value.lower() in ("1", "true", "yes", "y")

    def check_overrides(self, name: str) -> None:
        """Make the verdict unknown if the flag `name` overrides a target setting that can affect the draft."""
        overrides = " ".join(self.values.get(self.flags[name].setting, ()))
        if is_unresolved(overrides) or any(word in overrides for word in _RELEVANT_OVERRIDES):
            cause = f"eagle3-spec does not apply the overrides in {name}"
            self.report_unreadable_flags(cause, "Write those settings into the model's config.json instead.")

    def check_load_format(self, name: str) -> None:
        """Report the load format `dummy`. Other formats are not checked, so the flag is not marked as checked."""
        flag = self.flags.get(name)
        if flag and [value.lower() for value in self.values.get(flag.setting, ())] == ["dummy"]:
            self.add_degradation(f"serves random weights because of {name} dummy", f"Remove {name}.")

    def check_path(self, role: str, path: str | None) -> None:
        """Report a path in which the shell has not expanded a variable. `role` is "draft" or "target"."""
        if path and ("${" in path or path.startswith("$")):
            fix = "Put the variable in double quotes, or write the path. The shell expands nothing in single quotes."
            self.add_failure(f"receives the name of a variable as the {role}'s path, instead of its value", fix)

    def add_failure(self, reason: str, fix: str) -> None:
        self.problems.append(Issue("fails", reason, fix=fix))

    def add_degradation(self, reason: str, fix: str) -> None:
        self.problems.append(Issue("degrades", reason, fix=fix))

    def add_unknown(self, cause: str, fix: str) -> None:
        self.problems.append(Issue("unknown", f"cannot be checked, because {cause}", fix=fix))

    def report_unreadable_flags(self, cause: str, fix: str) -> None:
        """Make the verdict unknown because of something that may set any flag. Missing flags are then not reported."""
        self.add_unknown(cause, fix)
        self._may_have_hidden_flags = True

    def read_config_file(self, path: str) -> dict[Any, Any] | None:
        """Return the mapping in a --config file. If the file cannot be read, report why and return None."""
        subject = f"the {CONFIG_FILE} file {show_safely(path)}"
        text = ""
        try:
            text = self.invocation.files.read(path)
            documents = load_yaml(text)
            settings = next(iter(documents), None) or {}
            if len(documents) > 1 or not isinstance(settings, dict):
                raise InvalidYaml("is not a single YAML mapping of flags to values")
            return settings
        except (UnreadableFile, InvalidYaml) as error:
            if isinstance(error, UnreadableFile) or is_unresolved(text):
                fix = "Run this check where the file can be read, or put the file's flags on the command line."
                self.report_unreadable_flags(f"{subject} {error}", fix)
            else:
                fix = "Write one `flag: value` pair on each line."
                self.add_parse_error(f"crashes, because {subject} {error}", fix)
            return None

    def split_off_config_file(
        self, words: list[str], to_words: Callable[[Mapping[Any, Any]], Iterable[str]]
    ) -> tuple[list[str], list[str]]:
        """Return (the arguments in the --config file, the other arguments), for vLLM and SGLang.

        `to_words` converts the file's mapping into arguments in the way that the engine does.
        """
        if CONFIG_FILE not in words[:-1]:
            return [], words
        index = words.index(CONFIG_FILE)
        path = words[index + 1]
        other_words = [*words[:index], *words[index + 2 :]]
        if CONFIG_FILE in other_words:
            self.add_parse_error(f"accepts only one {CONFIG_FILE} file", "Merge the files into one.")
        elif not is_unresolved(path) and not _YAML_SUFFIXES[self.engine].search(path):
            self.add_parse_error(f"accepts only a .yaml or .yml file after {CONFIG_FILE}", "Rename the file.")
        elif (settings := self.read_config_file(path)) is not None:
            try:
                return list(to_words(settings)), other_words
            except (TypeError, ValueError, RecursionError):  # for example, a date inside a nested mapping
                reason = f"cannot convert a value in the {CONFIG_FILE} file to JSON"
                self.add_parse_error(reason, "Put that value in quotes.")
        return [], other_words

    def check_config_file_was_read(self) -> None:
        """Report `--config=FILE` or an abbreviated --config. vLLM and SGLang read the file only for `--config FILE`."""
        if self.has(CONFIG_FILE):  # `split_off_config_file` has removed the form that works
            reason = f"ignores the config file, because {CONFIG_FILE} is abbreviated or written with an equals sign"
            self.ignored.append(Issue("degrades", reason, fix=f"Write {CONFIG_FILE} FILE, with a space."))

    def finish(self, flags: Flags) -> Flags:
        """Return the flags with all problems added. Call this last, because looking up a flag can add a problem."""
        if self.unresolved_positions:
            cause = f"an argument {self.unresolved_positions[0]} has an unknown value, which may contain more flags"
            self.add_unknown(cause, VARIABLE_HINT)
        if any(name in ("-h", "--help") for name, _ in self.used_flags):
            self.add_parse_error("prints its help and exits", "Remove --help.")

        errors = self.errors
        ignored = [*self.ignored, *self._shell_mistakes()]
        if errors and (wrapper := self.invocation.quotes_removed_by):
            reason = f"receives its arguments without their quotes, because {wrapper} passes them to a second shell"
            errors = [Issue("fails", reason, fix=f"Put the whole command after {wrapper} in quotes.")]
        if not self.invocation.would_start:
            # A broken line continuation stops the server from starting. `_shell_mistakes` yields that issue last.
            errors = [replace(ignored.pop(), effect="fails")]

        problems = self.problems
        has_bad_flag = bool(errors or self.unsupported)
        if has_bad_flag:  # a problem such as a missing draft may only be a consequence of the rejected flag
            problems = [issue for issue in problems if not issue.is_certain]
        if has_bad_flag or any(issue.is_certain for issue in problems):
            # An ignored argument is normally a warning, but here it may be the cause of the failure.
            problems = [*ignored, *problems]
            ignored = []

        unchecked = [name for name, _ in self.used_flags if self.flags[name].setting not in self._checked_settings]
        return replace(
            flags,
            command_issues=tuple(dict.fromkeys([*errors, *problems])),
            unsupported=tuple({issue.reason: issue for issue in self.unsupported}.values()),
            warnings=tuple(ignored),
            unchecked=tuple(dict.fromkeys([*unchecked, *self.unchecked])),
            is_complete=self.is_complete,
            is_rejected=bool(errors),
        )

    def _shell_mistakes(self) -> Iterator[Issue]:
        """Yield an issue for a no-break space between arguments, and then one for a broken line continuation."""
        if any(re.search("\xa0(-|$)|^\xa0|^-[^=]*\xa0", word) for word in self.invocation.words):
            reason = "receives two arguments as one, because the shell does not split words at a no-break space"
            yield Issue("degrades", reason, fix="Replace the no-break space with an ordinary space.")
        if (broken := self.invocation.broken_line) is None:
            return
        names = (word.partition("=")[0].partition(".")[0] for word in broken.lost_words)
        lost = listing(dict.fromkeys(name for name in names if name in self.flags)) or "the rest of the command"
        effect = f"does not receive {lost}" if self.invocation.would_start else "is never started"
        yield Issue("degrades", f"{effect}, because {broken.cause}", fix=broken.fix)
