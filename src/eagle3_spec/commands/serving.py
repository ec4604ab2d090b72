"""Take the draft, the target, the engine and the split from a user's own serving command."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePath

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines import engine_for, engine_key
from eagle3_spec.engines.commandline import Command
from eagle3_spec.engines.commandline.unresolved import holds_flag, is_unresolved, shown_value
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.issues import Issue
from eagle3_spec.errors import CannotCheckError, Eagle3SpecError, UsageError
from eagle3_spec.io.locate import SourceLike, locate
from eagle3_spec.spec.config.formats import VERIFIER_NAME
from eagle3_spec.spec.paths import lookup


@dataclass(frozen=True)
class Subject:
    """What is validated."""

    source: SourceLike | None
    target: SourceLike | None
    engines: tuple[str, ...]
    tp: int | None
    command: Command | None = None


def with_command(given: Subject, text: str, config: object = None) -> Subject:
    """What was given apart from the command wins, since its paths may be those of another machine.

    `config` is the draft's config, if that was given in memory.
    """
    from eagle3_spec.engines.read_command import read_command  # tree-sitter and PyYAML are slow to import

    command, engines = read_command(text), given.engines
    if not any(key.partition("@")[0] == command.engine for key in engines):
        engines += (engine_key("@".join(filter(None, (command.engine, command.line.version)))),)
    engine = engine_for(next(key for key in engines if key.partition("@")[0] == command.engine))
    # If the named release lacks the flag that gives the draft, the newest may still show which draft is meant.
    in_newest, command = command, replace(command, release=engine.release.version)
    serving = command.serving if command.serving.draft else in_newest.serving
    if command.engine == "vllm" and not serving.draft:
        command, serving = _with_draft_alone(command, serving, given, config)
    flags = command.flags
    if given.tp and flags.tp and given.tp != flags.tp:
        raise UsageError(f"--tp is {given.tp}, but the command splits over {flags.tp} GPUs. Give only one of them.")
    if given.source is None and serving.draft is None:
        raise _no_draft(flags)
    # vLLM finds a draft in a subfolder of the target's repository.
    in_repository = str(serving.draft).startswith(f"{serving.target}/") and not os.path.lexists(str(serving.target))
    revision = serving.draft_revision or (serving.target_revision or "main" if in_repository else None)
    replacements = {
        "draft": (serving.draft, None if config else given.source),
        "target": (serving.target, given.target),
    }
    command = replace(command, warnings=tuple(_other_models(command, replacements)))
    return Subject(
        given.source or _source(command, serving.draft, revision, "draft", "SOURCE"),
        given.target or _source(command, serving.target, serving.target_revision, "target", "--target"),
        engines,
        given.tp or (None if flags.is_refused or flags.unsupported else flags.tp),
        command,
    )


def _other_models(command: Command, pairs: dict[str, tuple[str | None, SourceLike | None]]) -> Iterator[Issue]:
    """Yield an issue for each model of the command that is on this machine, and differs from the one that was given."""
    for what, (path, given) in pairs.items():
        if not (path and given) or is_unresolved(path) or command.engine == "llama.cpp":
            continue
        own = _config_of(local) if (local := _on_this_machine(command, path)) else None
        if own is not None and _config_of(given) not in (None, own):
            reason = f"serves {shown_value(path)} as the {what}, whose config differs from the one that was checked"
            fix = f"To check the command's own {what}, leave out {'SOURCE' if what == 'draft' else '--target'}."
            yield Issue("unknown", reason, fix=fix)


def _no_draft(flags: Flags) -> Eagle3SpecError:
    issues = (*flags.unsupported, *flags.faults)
    error = UsageError if flags.is_complete else CannotCheckError
    causes = "".join(f"With this command, the engine {issue.reason}. {issue.fix} " for issue in issues)
    return error(f"{causes}No draft can be read from the command. Correct the command, or give the draft as SOURCE.")


def _with_draft_alone(command: Command, serving: Serving, given: Subject, config: object) -> tuple[Command, Serving]:
    """vLLM also serves a draft in the speculators layout as its only model, since that names its own target."""
    if not (model := serving.target) or holds_flag(model):
        return command, serving
    own = None if is_unresolved(model) else _config_of(_on_this_machine(command, model) or model)
    if own is None and given.source is not None:
        config = _config_of(given.source) if config is None else getattr(config, "to_dict", lambda: config)()
    verifier = lookup(config if own is None else own, VERIFIER_NAME)
    if not isinstance(verifier, str):
        return command, serving
    target_names = [PurePath(str(name)).name.lower() for name in (verifier, given.target) if name]
    if own is None and PurePath(model).name.lower() in target_names:
        return command, serving
    line = replace(command.line, verifier=verifier, assumes_draft=own is None)
    return replace(command, line=line), Serving(model, serving.target_revision, verifier, None)


def _config_of(model: SourceLike) -> object:
    try:
        document = Checkpoint(locate(model), False, None).document
    except Eagle3SpecError:
        return None
    return document.data if document else None


def _on_this_machine(command: Command, path: str) -> str | None:
    """The path after any `cd` or volume in the command, or else as it is written."""
    files = command.line.files
    places = [files.locate(path)] if files.folder or files.mounts else []
    return next(filter(os.path.lexists, [*places, os.path.expanduser(path)]), None)  # noqa: PTH111


def _source(command: Command, path: str | None, revision: str | None, what: str, option: str) -> str:
    if not path:
        raise UsageError(f"The command names no {what}. Add it, or give it as {option}.")
    if holds_flag(path):  # the flags that follow may hold a key, so they are not printed
        raise UsageError(f"The command's {what} is {shown_value(path)}, with options inside its quotes. Check them.")
    if is_unresolved(path) or is_unresolved(revision):
        shown = shown_value(path if is_unresolved(path) else f"{path}@{revision}")
        raise CannotCheckError(f"The command's {what} is {shown}, and variables are not expanded. Give it as {option}.")
    if place := _on_this_machine(command, path):
        return place
    if not re.match(r"\w[\w.-]*/\w|\w+://", path) or path.endswith(".gguf"):
        # A single word may be a misplaced value of another flag, and so a secret.
        shown = f", {shown_value(path)}," if re.search(r"/|\.gguf$", path) else ""
        raise UsageError(f"The command's {what}{shown} is not on this machine. Give it as {option}.")
    return f"hf://{path}@{revision}" if revision else path
