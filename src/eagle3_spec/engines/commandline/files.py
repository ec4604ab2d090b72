"""The files that a command would find: those that the pasted text writes, and those on this machine."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import yaml

from eagle3_spec.engines.commandline.unresolved import is_unresolved
from eagle3_spec.engines.commandline.words import MAX_LENGTH

_MAX_DEPTH = 50
_MAX_ALIASES = 24  # each alias can double the size of a document


class Unreadable(Exception):
    """The content of a file is not known. The message says why, as the rest of a sentence about the file."""


class InvalidYaml(Exception):
    """The message says where the error is. It quotes nothing, because the text may hold a secret."""


@dataclass(frozen=True)
class Files:
    folder: str = ""
    """The working directory, after any `cd`."""
    written: Mapping[str, str | None] = field(default_factory=dict)
    """The content by path. None if a command writes something that is not known."""
    mounts: Mapping[str, str] = field(default_factory=dict)
    """For each path in a container, the path outside."""

    def locate(self, path: str) -> str:
        """The path by which this process finds the file."""
        for inside in sorted(self.mounts, key=len, reverse=True):
            if f"{path}/".startswith(f"{inside.rstrip('/')}/"):
                path = f"{self.mounts[inside]}/{path[len(inside) :]}"
                break
        return os.path.normpath(Path(self.folder, os.path.expanduser(path)))  # noqa: PTH111

    def write(self, path: str, text: str | None, appends: bool = False) -> Self:
        before = self.written.get(self.locate(path)) if appends else ""
        content = None if text is None or before is None else before + text
        return replace(self, written={**self.written, self.locate(path): content})

    def read(self, path: str) -> str:
        if (place := self.locate(path)) in self.written:
            if (text := self.written[place]) is None:
                raise Unreadable("is written by a command whose output is not known")
            return text
        if is_unresolved(place):
            raise Unreadable("has a variable in its path, whose value is not known")
        try:
            if not Path(place).is_file():
                raise Unreadable("is not on this machine")
            with Path(place).open(encoding="utf-8") as file:
                text = file.read(MAX_LENGTH + 1)
        except UnicodeError:
            raise Unreadable("is not text in UTF-8") from None
        except OSError as error:
            raise Unreadable(f"cannot be read ({error.strerror})") from None
        if len(text) > MAX_LENGTH:
            raise Unreadable(f"has more than {MAX_LENGTH:,} characters")
        return text


def _check_size(text: str) -> None:
    depth = aliases = 0
    for event in yaml.parse(text):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > _MAX_DEPTH or aliases > _MAX_ALIASES:
            raise Unreadable(f"has more than {_MAX_DEPTH} levels or {_MAX_ALIASES} aliases")


def load_yaml(text: str, keeps_text: bool = False) -> list[Any]:
    """The documents in the text. With `keeps_text`, every scalar is a string."""
    try:
        _check_size(text)
        return list(yaml.load_all(text, yaml.BaseLoader if keeps_text else yaml.SafeLoader))
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # a wrong date or tag gives the others
        mark = getattr(error, "problem_mark", None)
        raise InvalidYaml("is not valid YAML" + (f" at line {mark.line + 1}" if mark else "")) from None
