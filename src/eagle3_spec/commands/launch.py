"""`launch`: the command with which an engine serves a draft as intended."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from eagle3_spec.checkpoint.target import open_target
from eagle3_spec.commands.arguments import check_positive
from eagle3_spec.engines import engine_key
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.flags import DRAFT_TOKENS, Serving
from eagle3_spec.engines.judge import Judgement
from eagle3_spec.io.locate import CONFIG, Location, SourceLike, locate
from eagle3_spec.report.launch import Launch
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import CheckResult, check
from eagle3_spec.rules.selection import ignored_rules
from eagle3_spec.wording import show


def launch_command(
    source: SourceLike,
    target: SourceLike,
    engine: str,
    tp: int | None = None,
    draft_tokens: int = DRAFT_TOKENS,
    *,
    ignore: Iterable[str] = (),
) -> Launch:
    """Work out the command that serves a draft as intended. If there is none, the result's `obstacles` say why.

    Args:
        source: The draft: a folder, a weights file in one, a lone config, or a Hub repository.
        target: The model that it is for: a folder, a Hub repository or a lone config.
        engine: One engine, such as `sglang`, `vllm@0.26.0` or `vllm@installed`.
        tp: The tensor-parallel size.
        draft_tokens: The number of tokens to draft in each round.
        ignore: Rules or families whose findings do not count, as in `validate_checkpoint`.

    Raises:
        UsageError: An argument is wrong, or a source does not exist.
        CannotCheckError: The draft could not be checked.
    """
    check_positive("tp", tp)
    check_positive("draft_tokens", draft_tokens)
    key, opened, location = engine_key(engine), open_target(target), locate(source)
    tokens = draft_tokens or DRAFT_TOKENS
    options = Options(
        location.default_depth,
        opened,
        (key,),
        tp,
        report_verdicts=False,
        draft_tokens=tokens,
        ignore=ignored_rules(ignore),
    )
    checked = check(location, options)
    checked.raise_if_undecided()
    return plan_launch(checked, key)


def plan_launch(checked: CheckResult, key: str, is_public: bool = False) -> Launch:
    """There is a command exactly if the engine's verdict has no blocking issue. A public one has no local path."""
    judgement, draft, errors = checked.judgements[key], checked.draft, checked.draft_errors
    engine = judgement.engine
    launch = partial(Launch, engine=engine.name, version=engine.version)
    if blocking := judgement.blocking_issues:
        own = [judgement.sentence(issue) for issue in blocking if not issue.from_finding]
        obstacles = [item.finding.message.removesuffix(".") for item in errors] + own
        later = [f"{engine.title} {judgement.works_from} is the first later release that serves it."]
        obstacles = obstacles or list(map(judgement.sentence, blocking))
        return launch(command=None, obstacles=obstacles, notes=later if judgement.works_from else [])
    assert draft.target_files is not None
    notes = [f"Not decided: {engine.label} {issue.reason}." for issue in judgement.issues_with_flags]
    notes += [f"{engine.title} gets past this error: {item.finding.message} {item.finding.hint}" for item in errors]
    models = ((draft.location, "DRAFT"), (draft.target_files.location, "TARGET"))
    first, second = (
        (_stand_in if is_public and not location.hub else _model)(location, placeholder, engine, notes)
        for location, placeholder in models
    )
    serving = Serving(*first, *second)
    notes += [*_notes(checked, judgement), *engine.notes(draft, serving, judgement.needed_flags)]
    return launch(command=engine.command(serving, judgement.needed_flags), obstacles=[], notes=notes)


def _notes(checked: CheckResult, judgement: Judgement) -> Iterator[str]:
    """What to know in any engine."""
    draft, engine, flags = checked.draft, judgement.engine, judgement.needed_flags
    if doubt := draft.from_weights.taps_doubt:
        yield f"{doubt} This command presumes {show(draft.from_weights.taps)}. Check that before you rely on it."
    if flags.remote_code:
        yield "The target does not load without its own code, so this command trusts remote code. Read that code first."
    elif draft.target and draft.target.remote_code and engine.native_container is None:
        yield "The target has code of its own. If the engine asks for it and you trust it, allow remote code."
    if flags.draft_tokens != checked.options.draft_tokens:
        yield f"It drafts {flags.draft_tokens} tokens, since {engine.title} refuses the number that was asked for."
    yield from (f"{limit}." for limit in judgement.limits())
    if engine.evidence == "source":
        yield f"What {engine.title} {engine.release.version} does was worked out from source code, and not run."


def _model(location: Location, placeholder: str, engine: Engine, notes: list[str]) -> tuple[str, str | None]:
    """The path or Hub id that the engine is told to load, and the commit if the user chose a revision."""
    if location.config_container and engine.loads(location.config_container):
        return str((Path() if location.hub else _folder(location)) / location.config_name), None
    if location.hub and location.hub.file and engine.native_container is None:
        notes.append(f"In place of {placeholder}, write the path of a downloaded copy of {location.label}.")
        return placeholder, None
    if location.config_name != CONFIG:
        notes.append(f"In place of {placeholder}, write the folder or Hub id that {location.config_name} belongs to.")
        return placeholder, None
    if location.hub:
        return location.hub.repo, None if location.hub.revision == "main" else location.source.revision
    text = str(_folder(location))
    return f"./{text}" if text.startswith("-") else text, None


def _stand_in(location: Location, placeholder: str, engine: Engine, notes: list[str]) -> tuple[str, None]:
    if location.config_container and engine.loads(location.config_container):
        return location.config_name, None
    notes.append(f"In place of {placeholder}, write the {placeholder.lower()}'s Hub id or folder.")
    return placeholder, None


def _folder(location: Location) -> Path:
    path = Path(location.label).expanduser()
    return path if path.is_dir() else path.parent
