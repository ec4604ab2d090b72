"""Take the draft, the target, the engine and the split from a user's own serving command."""

import os
from dataclasses import dataclass, replace

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines import engine_key, read_command
from eagle3_spec.engines.commandline import Command, holds_option, needs_shell, shown_value
from eagle3_spec.engines.issues import Issue
from eagle3_spec.errors import SourceError, UsageError
from eagle3_spec.io.locate import SourceLike, locate
from eagle3_spec.spec.config.speculators import VERIFIER_NAME
from eagle3_spec.spec.pointers import lookup
from eagle3_spec.wording import show

_NO_DRAFT = Issue("degrades", "is given no draft", mend="Add the flags that `eagle3-spec launch` prints.")


@dataclass(frozen=True)
class Subject:
    """What is validated."""

    source: SourceLike | None
    target: SourceLike | None
    engines: tuple[str, ...]
    tp: int | None
    command: Command | None = None


def with_command(given: Subject, text: str) -> Subject:
    """What was given apart from the command wins, since its paths may be those of another machine."""
    command = _with_draft(read_command(text))
    serving, flags = command.serving, command.flags
    if given.tp and flags.tp and given.tp != flags.tp:
        raise UsageError(f"--tp is {given.tp}, but the command splits over {flags.tp} GPUs. Give only one of them.")
    if given.source is None and serving.draft is None:
        causes = "".join(f" The engine {issue.reason}. {issue.mend}" for issue in flags.faults if issue != _NO_DRAFT)
        raise UsageError(
            f"The command names no draft that can be read.{causes} Name the draft in the command, or give it as SOURCE."
        )
    # vLLM finds a draft in a subfolder of the target's repository.
    in_repository = str(serving.draft).startswith(f"{serving.target}/") and not os.path.lexists(str(serving.target))
    revision = serving.draft_revision or (serving.target_revision or "main" if in_repository else None)
    is_named = any(key.partition("@")[0] == command.engine for key in given.engines)
    return Subject(
        given.source or _source(serving.draft, revision, "draft", "SOURCE"),
        given.target or _source(serving.target, serving.target_revision, "target", "--target"),
        given.engines
        if is_named
        else (*given.engines, engine_key("@".join(filter(None, (command.engine, command.version))))),
        given.tp or flags.tp,
        command,
    )


def _with_draft(command: Command) -> Command:
    """vLLM also serves a draft in the speculators layout as its only model, since that names its own target."""
    serving, flags = command.serving, command.flags
    if serving.draft:
        return command
    if command.engine != "vllm" or (verifier := _verifier(serving.target)) is None:
        return replace(command, flags=replace(flags, faults=flags.faults or (_NO_DRAFT,)))
    moved = replace(serving, draft=serving.target, draft_revision=serving.target_revision)
    return replace(command, serving=replace(moved, target=verifier, target_revision=None))


def _verifier(model: str | None) -> str | None:
    try:
        document = Checkpoint(locate(model), False, None).document if model and not needs_shell(model) else None
    except SourceError:
        return None
    name = lookup(document.data, VERIFIER_NAME) if document else None
    return name if isinstance(name, str) else None


def _source(path: str | None, revision: str | None, what: str, option: str) -> str:
    if not path:
        raise UsageError(f"The command names no {what}. Add it, or give it as {option}.")
    if holds_option(path):  # the options that follow may hold a key, so they are not printed
        raise UsageError(f"The command's {what} is {shown_value(path)}, with options inside its quotes. Check them.")
    if needs_shell(path) or needs_shell(revision):
        raise UsageError(f"The command's {what} is {show(path)}, and variables are not expanded. Give it as {option}.")
    if path.startswith(("/", "./", "../")) and not os.path.lexists(path):
        raise UsageError(f"The command's {what}, {show(path)}, is not on this machine. Give it as {option}.")
    return f"hf://{path}@{revision}" if revision and not os.path.lexists(path) else path
