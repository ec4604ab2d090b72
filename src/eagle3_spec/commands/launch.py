"""`launch`: the command with which an engine serves a draft as intended."""

from functools import partial
from pathlib import Path

from eagle3_spec.checkpoint.target import open_target
from eagle3_spec.commands.arguments import check_positive
from eagle3_spec.engines import engine_key
from eagle3_spec.engines.base import Serving
from eagle3_spec.io.locate import CONFIG, Location, SourceLike, locate
from eagle3_spec.report.launch import Launch
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import Checked, check
from eagle3_spec.wording import show

DRAFT_TOKENS = 3


def launch_command(
    source: SourceLike, target: SourceLike, engine: str, tp: int | None = None, draft_tokens: int = DRAFT_TOKENS
) -> Launch:
    """Work out the command that serves a draft as intended. If there is none, the result's `obstacles` say why.

    Args:
        source: The draft: a folder, a weights file in one, a lone config, or a Hub repository.
        target: The model that it is for: a folder, a Hub repository or a lone config.
        engine: One engine, such as `sglang` or `vllm@0.11.0`.
        tp: The tensor-parallel size.
        draft_tokens: The number of tokens to draft in each round.

    Raises:
        UsageError: An argument is wrong, or a source does not exist.
        CannotCheckError: The draft could not be checked.
    """
    check_positive("tp", tp)
    check_positive("draft_tokens", draft_tokens)
    key, opened, location = engine_key(engine), open_target(target), locate(source)
    checked = check(location, Options(location.default_depth, opened, (key,), tp, report_verdicts=False))
    checked.raise_if_undecided()
    return plan_launch(checked, key, draft_tokens or DRAFT_TOKENS)


def plan_launch(checked: Checked, key: str, draft_tokens: int = DRAFT_TOKENS) -> Launch:
    """There is a command exactly if the engine's verdict has no blocking issue."""
    judgement, draft, errors = checked.judgements[key], checked.draft, checked.draft_errors
    engine = judgement.engine
    launch = partial(Launch, engine=engine.name, version=engine.release.version)
    if blocking := judgement.blocking_issues:
        own = [judgement.sentence(issue) for issue in blocking if not issue.from_finding]
        obstacles = [item.finding.message.removesuffix(".") for item in errors] + own
        return launch(command=None, obstacles=obstacles or list(map(judgement.sentence, blocking)), notes=[])
    assert draft.target_files is not None
    notes = [f"Not decided: {judgement.sentence(issue)}." for issue in judgement.issues_with_flags]
    notes += [f"{engine.title} gets past this error: {item.finding.message} {item.finding.hint}" for item in errors]
    models = *_model(draft.location, "DRAFT", notes), *_model(draft.target_files.location, "TARGET", notes)
    if doubt := draft.spec.taps_doubt:
        notes.append(f"{doubt} This command presumes {show(draft.spec.taps)}. Check that before you rely on it.")
    if draft.target_files.spec.remote_code:
        notes.append("The target has code of its own. If the engine asks for it and you trust it, allow remote code.")
    if engine.release.evidence == "source":
        notes.append(f"What {engine.label} does was read in its source, and not run.")
    command = engine.command(draft, Serving(*models, checked.options.tp, draft_tokens))
    return launch(command=command, obstacles=[], notes=[*notes, *engine.notes(draft)])


def _model(location: Location, placeholder: str, notes: list[str]) -> tuple[str, str | None]:
    """The path or Hub id that the engine is told to load, and the commit if the user chose a revision."""
    if location.config_name != CONFIG:
        notes.append(f"In place of {placeholder}, write the folder or Hub id that {location.config_name} belongs to.")
        return placeholder, None
    if location.hub:
        return location.hub.repo, None if location.hub.revision == "main" else location.source.revision
    path = Path(location.label).expanduser()
    text = str(path if path.is_dir() else path.parent)
    return f"./{text}" if text.startswith("-") else text, None
