"""Read a user's own serving command, without running anything in it.

`engines.read_command` is the entry point. This module holds only the types, so that it is cheap to import.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Literal

from eagle3_spec.caching import cached_property
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.issues import Issue

if TYPE_CHECKING:
    from eagle3_spec.engines.commandline.files import Files

Program = Literal["vllm serve", "vllm module", "sglang serve", "sglang module", "llama-server", "trtllm-serve"]


@dataclass(frozen=True)
class BrokenContinuation:
    """A place where the shell ends a command that was meant to go on."""

    cause: str
    fix: str
    lost: Sequence[str]
    """The words after it, which the shell takes for another command."""


@dataclass(frozen=True)
class ServerInvocation:
    """One server command after shell expansion."""

    program: Program
    words: Sequence[str]
    """The arguments that follow the program."""
    environment: Mapping[str, str]
    files: Files
    version: str | None = None
    """The release that its container image is tagged with."""
    earlier: Sequence[Sequence[str]] = ()
    """The commands that run before it."""
    broken: BrokenContinuation | None = None
    is_started: bool = True
    """False if the break comes before the server's name."""
    lost_quotes: str | None = None
    """The program in front, such as ssh, that has removed quotes from the arguments."""
    verifier: str | None = None
    """If its only model is a draft in the speculators layout, the target that this draft names."""
    assumes_draft: bool = False
    """That model could not be read, and is taken to be the draft that was given apart from the command."""


@dataclass(frozen=True)
class Command:
    """A user's own serving command. What it means depends on the release that parses it."""

    engine: str
    line: ServerInvocation
    reader: Callable[[ServerInvocation, str], tuple[Serving, Flags]]
    release: str
    """The known release that is nearest to the one that the user means."""
    warnings: tuple[Issue, ...] = ()
    """Where the command names another model than the one that is being checked."""

    @cached_property
    def _read_in(self) -> Callable[[str], tuple[Serving, Flags]]:
        """Parse the command, and read its --config file, only once for each release."""
        return cache(partial(self.reader, self.line))

    def flags_in(self, release: str) -> Flags:
        flags = self._read_in(release)[1]
        return replace(flags, warnings=(*flags.warnings, *self.warnings))

    @property
    def flags(self) -> Flags:
        return self.flags_in(self.release)

    @property
    def serving(self) -> Serving:
        """The draft and the target, even if a broken line continuation has cut off their flags."""
        line = self.line
        if not (line.broken and line.is_started):
            return self._read_in(self.release)[0]
        whole = replace(line, words=[word for word in (*line.words, *line.broken.lost) if word.strip()])
        return self.reader(whole, self.release)[0]
