"""Read the files that a command refers to, whether the pasted script writes them or they are on this machine."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import yaml

from eagle3_spec.engines.commandline import is_unresolved
from eagle3_spec.engines.commandline.words import MAX_LENGTH

_MAX_DEPTH = 50
_MAX_ALIASES = 24  # each alias can double the size of a document


class UnreadableFile(Exception):
    """The content of a file is unknown. The message completes a sentence such as "The file <message>"."""


class InvalidYaml(Exception):
    """A YAML error. The message completes "The file <message>", and never quotes the text, which may hold a secret."""


@dataclass(frozen=True)
class Files:
    """The file system as one command of a script would see it. Nothing is ever written to the disk."""

    folder: str = ""
    """The working directory, after any `cd`."""
    written: Mapping[str, str | None] = field(default_factory=dict)
    """The content of each file that an earlier command writes, by path. None if that content is unknown."""
    mounts: Mapping[str, str] = field(default_factory=dict)
    """The host path for each path that is mounted in the container."""
    may_read_disk: bool = True
    """False for a command that the user did not write. Only the files in `written` can then be read."""

    def host_path(self, path: str) -> str:
        """Return the path on this machine, after applying the mounts and the working directory."""
        for mount_point in sorted(self.mounts, key=len, reverse=True):
            if f"{path}/".startswith(f"{mount_point.rstrip('/')}/"):
                path = f"{self.mounts[mount_point]}/{path[len(mount_point) :]}"
                break
        return os.path.normpath(Path(self.folder, os.path.expanduser(path)))  # noqa: PTH111

    def written_text(self, path: str) -> str | None:
        """Return what an earlier command has written to this path, or None if that is unknown."""
        return self.written.get(self.host_path(path))

    def write(self, path: str, text: str | None, append: bool = False) -> Self:
        """Return a copy in which the file has this text. None records that the content is unknown."""
        before = self.written_text(path) if append else ""
        content = None if text is None or before is None else before + text
        return replace(self, written={**self.written, self.host_path(path): content})

    def read(self, path: str) -> str:
        """Return the text of a file, or raise `UnreadableFile`."""
        path = self.host_path(path)
        if path in self.written:
            if (text := self.written[path]) is None:
                raise UnreadableFile("is written by an earlier command, whose output is not known")
            return text
        if is_unresolved(path):
            raise UnreadableFile("has a variable in its path, whose value is not known")
        if not self.may_read_disk:
            raise UnreadableFile("is not part of the command")
        try:
            if not Path(path).is_file():
                raise UnreadableFile("does not exist on this machine")
            with Path(path).open(encoding="utf-8") as file:
                text = file.read(MAX_LENGTH + 1)
        except UnicodeError:
            raise UnreadableFile("is not UTF-8 text") from None
        except OSError as error:
            raise UnreadableFile(f"cannot be read ({error.strerror})") from None
        if len(text) > MAX_LENGTH:
            raise UnreadableFile(f"has more than {MAX_LENGTH:,} characters")
        return text


def load_yaml(text: str, scalars_as_strings: bool = False) -> list[Any]:
    try:
        _check_yaml_size(text)
        return list(yaml.load_all(text, yaml.BaseLoader if scalars_as_strings else yaml.SafeLoader))
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # a bad date or tag is no YAMLError
        mark = getattr(error, "problem_mark", None)
        raise InvalidYaml("is not valid YAML" + (f" at line {mark.line + 1}" if mark else "")) from None


def _check_yaml_size(text: str) -> None:
    depth = aliases = 0
    for event in yaml.parse(text):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > _MAX_DEPTH or aliases > _MAX_ALIASES:
            raise UnreadableFile(f"has more than {_MAX_DEPTH} levels of nesting or {_MAX_ALIASES} YAML aliases")
