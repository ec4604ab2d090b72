"""`launch`: work out the command that makes an engine serve a draft as it was trained."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from eagle3_spec.checkpoint.target import open_target
from eagle3_spec.commands.arguments import check_positive
from eagle3_spec.engines import engine_for, engine_key
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.flags import Serving
from eagle3_spec.engines.verdicts import EngineResult
from eagle3_spec.io.locate import CONFIG, Location, SourceLike, locate
from eagle3_spec.report.launch import Launch
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import CheckResult, check
from eagle3_spec.rules.selection import ignored_rules
from eagle3_spec.wording import show


class ModelArgument(NamedTuple):
    """How the command refers to the draft or the target."""

    path: str
    """A folder, a file, a Hub id, or a placeholder that the user must replace."""
    revision: str | None = None
    note: str | None = None
    """What the user must replace the placeholder with."""


def launch_command(
    source: SourceLike,
    target: SourceLike,
    engine: str,
    tp: int | None = None,
    draft_tokens: int | None = None,
    *,
    ignore: Iterable[str] = (),
) -> Launch:
    """Work out the command that serves a draft as it was trained. If there is none, the result's `obstacles` say why.

    Args:
        source: The draft: a folder, a weights file in a folder, a config file without weights, or a Hub repository.
        target: The model that the draft was trained for: a folder, a Hub repository or a config file.
        engine: One engine, such as `sglang`, `vllm@0.26.0` or `vllm@installed`.
        tp: The tensor-parallel size.
        draft_tokens: The number of tokens to draft in each round. The default is 3 for EAGLE-3, and a whole block for
            DFlash and DSpark.
        ignore: The rules or rule families whose findings are ignored, as in `validate_checkpoint`.

    Raises:
        UsageError: An argument is wrong, or the draft or the target does not exist.
        CannotCheckError: The draft could not be checked.
    """
    check_positive("tp", tp)
    check_positive("draft_tokens", draft_tokens)
    key = engine_key(engine)
    target_files = open_target(target)
    location = locate(source)
    if location.is_training_state:
        chosen = engine_for(key)
        obstacle = (
            f"{location.label} is a SpecForge training state. Export it with `eagle3-spec fix`, and serve the copy"
        )
        return Launch(engine=chosen.name, version=chosen.version, command=None, obstacles=[obstacle], notes=[])
    options = Options(
        location.default_depth,
        target_files,
        (key,),
        tp,
        report_verdicts=False,
        draft_tokens=draft_tokens,
        ignore=ignored_rules(ignore),
    )
    result = check(location, options)
    result.raise_if_undecided()
    return plan_launch(result, key)


def plan_launch(
    result: CheckResult,
    key: str,
    hide_local_paths: bool = False,
    draft_argument: ModelArgument | None = None,
    target_argument: ModelArgument | None = None,
) -> Launch:
    """Return the launch command for a checked draft, or the obstacles if the engine has a blocking issue.

    With `hide_local_paths`, the command has placeholders instead of local paths, so that it can be published. The last
    two arguments give other names for the two models than their locations do.
    """
    engine_result = result.engine_results[key]
    engine = engine_result.engine
    draft = result.draft
    errors = [error.finding for error in result.draft_errors]
    launch = partial(Launch, engine=engine.name, version=engine.version)
    if blocking := engine_result.blocking_issues:
        # An issue that comes from a finding only points to that finding, so the error's own message is more useful.
        obstacles = [error.message.removesuffix(".") for error in errors]
        obstacles += [engine_result.sentence(issue) for issue in blocking if not issue.from_finding]
        obstacles = obstacles or list(map(engine_result.sentence, blocking))
        later_release = f"{engine.title} {engine_result.works_from} is the first later release that serves this draft."
        return launch(command=None, obstacles=obstacles, notes=[later_release] if engine_result.works_from else [])
    assert draft.target_files is not None
    draft_argument = draft_argument or model_argument(draft.location, "DRAFT", engine, hide_local_paths)
    target_argument = target_argument or model_argument(draft.target_files.location, "TARGET", engine, hide_local_paths)
    serving = Serving(draft_argument.path, draft_argument.revision, target_argument.path, target_argument.revision)
    notes = [
        f"This command may not work: {engine.label} {issue.reason}." for issue in engine_result.issues_despite_flags
    ]
    notes += [f"{engine.title} tolerates this error: {error.message} {error.hint}" for error in errors]
    notes += [argument.note for argument in (draft_argument, target_argument) if argument.note]
    notes += [*_general_notes(result, engine_result), *engine.notes(draft, serving, engine_result.needed_flags)]
    return launch(command=engine.command(serving, engine_result.needed_flags), obstacles=[], notes=notes)


def _general_notes(result: CheckResult, engine_result: EngineResult) -> Iterator[str]:
    """Yield the notes that are not specific to one engine."""
    draft = result.draft
    engine = engine_result.engine
    flags = engine_result.needed_flags
    if ambiguity := draft.from_weights.taps_ambiguity:
        taps = show(draft.from_weights.taps)
        yield f"{ambiguity} This command assumes that the draft was trained on layers {taps}. Check that first."
    if flags.remote_code:
        yield "The target needs its custom code to load, so this command trusts remote code. Read that code first."
    elif draft.target and draft.target.remote_code and engine.native_container is None:
        yield "The target has custom code. If the engine asks to run that code and you trust it, allow remote code."
    if flags.draft_tokens != (result.options.draft_tokens or draft.default_draft_tokens):
        cause = f"{engine.title} rejects the requested number"
        if not draft.from_config.can_draft(result.options.draft_tokens or 1):
            cause = "the draft was not trained to predict more"
        yield f"This command drafts {flags.draft_tokens} tokens, because {cause}."
    yield from (f"{caveat}." for caveat in engine_result.caveats())
    if engine.evidence == "source":
        yield f"This command is based on the source code of {engine.title} {engine.release.version}, and is untested."


def model_argument(location: Location, placeholder: str, engine: Engine, hide_local_paths: bool) -> ModelArgument:
    """Return the path or Hub id that the engine should load, or a placeholder if the command cannot name the model."""
    hide_path = hide_local_paths and not location.hub
    if location.config_container and engine.can_serve(location.config_container):  # a single file, such as a GGUF
        folder = Path() if location.hub or hide_path else _folder(location)
        return ModelArgument(str(folder / location.config_name))
    if hide_path:
        replacement = f"the {placeholder.lower()}'s Hub id or folder"
    elif location.is_training_state:
        replacement = "the folder of the export, which `eagle3-spec fix` writes"
    elif location.hub and location.hub.file and engine.native_container is None:
        replacement = f"the path of a downloaded copy of {location.label}"
    elif location.config_name != CONFIG:
        replacement = f"the folder or Hub id that {location.config_name} belongs to"
    elif location.hub:
        return ModelArgument(location.hub.repo, None if location.hub.revision == "main" else location.source.revision)
    else:
        path = str(_folder(location))
        return ModelArgument(f"./{path}" if path.startswith("-") else path)  # so that it is not parsed as a flag
    return ModelArgument(placeholder, note=f"Replace {placeholder} with {replacement}.")


def _folder(location: Location) -> Path:
    path = Path(location.label).expanduser()
    return path if path.is_dir() else path.parent
