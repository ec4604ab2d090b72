"""Read the serving command that a user passes to `validate --command`, without running anything in it.

The work has three steps, and `engines.read_command` is the entry point:

1. Find the server in the pasted text: documents.py reads YAML and Dockerfiles, shell.py and words.py parse bash,
   and programs.py unwraps commands such as ssh and docker. The result is a `ServerInvocation`.
2. Parse the server's arguments with the flags of one release: parsing.py and options.py.
3. Turn the arguments into `Flags`: each engine's own `commandline.py`.

This module is imported at start-up, so it holds only the shared types and the markers for unknown text.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Literal

from eagle3_spec.algorithms import algorithm_named
from eagle3_spec.algorithms.base import Algorithm
from eagle3_spec.caching import cached_property
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.issues import Issue
from eagle3_spec.errors import UsageError
from eagle3_spec.wording import show

if TYPE_CHECKING:
    from eagle3_spec.engines.commandline.files import Files

Program = Literal["vllm serve", "vllm module", "sglang serve", "sglang module", "llama-server", "trtllm-serve"]
"""How a server is started. "module" means `python -m`."""

UNRESOLVED = "\ue000"
"""A private-use character that replaces the $ of a variable whose value is unknown. The variable's name follows it."""
UNRESOLVED_WORDS = f"{UNRESOLVED}@"
"""The marker for unknown text that can expand to any number of words, such as "$@"."""
UNRESOLVED_OUTPUT = f"{UNRESOLVED}…"
"""The marker for unknown text that has no name, such as the output of $(...) or a template's placeholder."""
HAS_UNKNOWN_VARIABLES = UNRESOLVED
"""A sentinel key in an environment. It means that a file, such as docker's --env-file, may set more variables."""

_FLAG_INSIDE_VALUE = re.compile(r"(?s)\s+[-–—]+[A-Za-z].*")


class UnclosedQuote(UsageError):
    """A command that ends inside a quoted string, and so cannot run in any shell."""


def is_unresolved(value: object) -> bool:
    """Return whether the value is a string with an unknown part."""
    return isinstance(value, str) and UNRESOLVED in value


def contains_flag(value: str) -> bool:
    """Return whether a misplaced quote has made the following flags a part of this value."""
    return _FLAG_INSIDE_VALUE.search(value) is not None


def without_flags(value: str) -> str:
    """Cut a value off at the first flag inside it, because that flag may be followed by a secret."""
    return _FLAG_INSIDE_VALUE.sub(" …", value)


def show_safely(value: str) -> str:
    """Format a value for a message, with unknown variables shown as $NAME and without any flags inside the value."""
    return show(without_flags(value).replace(UNRESOLVED, "$"))


@dataclass(frozen=True)
class BrokenContinuation:
    """A mistake, such as a missing backslash, that makes the shell end a multi-line command too early."""

    cause: str
    fix: str
    lost_words: Sequence[str]
    """The words after the break, which the shell treats as a separate command."""


@dataclass(frozen=True)
class ServerInvocation:
    """A server's arguments and environment, after shell expansion."""

    program: Program
    words: Sequence[str]
    """The arguments that follow the program's name."""
    environment: Mapping[str, str]
    files: Files
    image_version: str | None = None
    """The engine version in the tag of the container image."""
    earlier_commands: Sequence[Sequence[str]] = ()
    """The words of each command that runs before the server."""
    broken_line: BrokenContinuation | None = None
    would_start: bool = True
    """False if a broken continuation comes before the server's name, so that the server never starts."""
    quotes_removed_by: str | None = None
    """The wrapper, ssh or eval, that has removed the quotes from the arguments."""
    verifier: str | None = None
    """For `vllm serve DRAFT` with a speculators draft, the target that the draft's config names."""
    assumes_draft: bool = False
    """True if the model in `vllm serve MODEL` could not be read, so it is assumed to be the draft being checked."""
    method: str | None = None
    """The drafting algorithm that the engine must run for the draft being checked. None if no draft is known yet."""

    def required_algorithm(self, in_command: object) -> Algorithm:
        """Return the algorithm that the command must select. Without a draft, any supported algorithm is right."""
        return algorithm_named(self.method or str(in_command).lower())


@dataclass(frozen=True)
class Command:
    """A user's serving command. Each release of the engine may parse the same command differently."""

    engine: str
    invocation: ServerInvocation
    reader: Callable[[ServerInvocation, str], tuple[Serving, Flags]]
    """The `read` function in the engine's commandline.py."""
    release: str
    """The known release that is nearest to the user's version."""
    warnings: tuple[Issue, ...] = ()
    """One issue for each model in the command that differs from the model that is being checked."""

    @cached_property
    def _read_for_release(self) -> Callable[[str, str | None], tuple[Serving, Flags]]:
        """The reader with a cache, so that the command and its --config file are parsed once for each release."""
        return cache(lambda release, method: self.reader(replace(self.invocation, method=method), release))

    def flags_in(self, release: str, method: str | None = None) -> Flags:
        _, flags = self._read_for_release(release, method)
        return replace(flags, warnings=(*flags.warnings, *self.warnings))

    @property
    def flags(self) -> Flags:
        return self.flags_in(self.release)

    @property
    def serving(self) -> Serving:
        """The draft and the target that the command names, even if a broken continuation has cut off their flags."""
        invocation = self.invocation
        if not (invocation.broken_line and invocation.would_start):
            return self._read_for_release(self.release, None)[0]
        all_words = [word for word in (*invocation.words, *invocation.broken_line.lost_words) if word.strip()]
        return self.reader(replace(invocation, words=all_words), self.release)[0]
