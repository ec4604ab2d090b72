"""Rules about the draft's model card, README.md. Nothing that the card names is fetched, opened or run."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from eagle3_spec.checkpoint.card import Card
from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.checkpoint.model_names import are_related, is_hub_id, matches_target, target_names
from eagle3_spec.engines import engine_for, engine_key, without_version
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.commandline import Command, UnclosedQuote
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.verdicts import CheckInputs, check_engine
from eagle3_spec.errors import UsageError
from eagle3_spec.rules.context import Run, Skipped
from eagle3_spec.rules.families.fields import is_local_path
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.config.formats import VERIFIER_NAME
from eagle3_spec.spec.paths import lookup
from eagle3_spec.wording import listing, show

FAMILY = Family("card", needs_verdicts=True)
_MAX_COMMANDS = 50
_METHODS_WITHOUT_DRAFT = re.compile(r"(?i)ngram|mtp|nextn|suffix")


def _card(run: Run) -> Card:
    if run.draft.card is None:
        raise Skipped("explained", "the draft has no model card")
    return run.draft.card


@Rule("card-syntax", FAMILY, "warning", "config")
def card_syntax(run: Run) -> Iterator[Problem]:
    """Checks that the model card is UTF-8 text with valid YAML in its front matter.

    Why: The Hub rejects a card with invalid front matter, and the other rules cannot read its base_model.
    Fix: Correct the card, or write a new one with `eagle3-spec inspect --format card`.
    """
    card = _card(run)
    if card.problem:
        hint = "Save the card as a short UTF-8 text, with valid YAML between its first two --- lines."
        yield Problem(f"{card.file} {card.problem}.", hint, file=card.file)


@Rule("card-base-model", FAMILY, "warning", "config")
def card_base_model(run: Run) -> Iterator[Problem]:
    """Checks that the model card's base_model is the target.

    A local target is identified by its path in the Hub's cache, or else by its folder's name and its config. If those
    do not show which model it is, the rule is skipped.

    Why: Users choose the target by base_model, and the Hub lists the draft under that model. With any other target,
    a draft predicts badly.
    Fix: Set base_model to the Hub id of the model that the draft was trained for.
    """
    card = _card(run)
    hint = "Set base_model to the Hub id of the model that the draft was trained for."
    if paths := list(filter(is_local_path, card.base_models)):
        message = f"The model card's base_model is a local path: {show(paths[0])}."
        yield Problem(message, hint, file=card.file, line=card.base_model_line, actual=show(paths[0]))
        return
    if not card.base_models:
        raise Skipped("explained", "the model card has no base_model")
    if (target := run.draft.target_files) is None:
        raise Skipped("target", "no target was given")
    matches = [matches_target(name, target) for name in card.base_models]
    if any(matches):
        return
    if None in matches:
        raise Skipped("unavailable", "the target's folder does not show which Hub model it is")
    named = listing(card.base_models)
    expected = target_names(target)[0]
    yield Problem(
        f"The model card's base_model is {named}, but the target is {expected}.",
        f"{hint} If the card is right, check the draft against that model with --target.",
        file=card.file,
        line=card.base_model_line,
        expected=expected,
        actual=named,
    )


@Rule("card-command", FAMILY, "warning", "config")
def card_command(run: Run) -> Iterator[Problem]:
    """Checks that each launch command in the model card serves the draft as it was trained.

    A command is checked like the one in `--command`: against the release that `--engine` or its docker image names,
    or else against the newest. A command without a draft is not checked. A command for another target is a warning
    only if the card has none for this target.

    Why: Users copy these commands. A flag that an engine has renamed makes it crash, and a missing flag can silently
    lower the acceptance.
    Fix: Use the command that `eagle3-spec launch` prints.
    """
    card = _card(run)
    if not card.code_blocks:
        return
    if (
        not run.draft.has_config
        or run.draft.unsupported
        or any(not error.family.needs_verdicts for error in run.errors)
    ):
        raise Skipped("explained", "the draft itself has errors, or could not be checked")
    from eagle3_spec.engines.card_commands import commands_in_card  # tree-sitter is slow to import

    found = list(islice(commands_in_card(card.code_blocks), _MAX_COMMANDS + 1))
    commands = [(line, _as_served(parsed, run)) for line, parsed in found if isinstance(parsed, Command)]
    commands = [(line, command) for line, command in commands if _uses_speculation(command, run.draft)]
    other_targets = {line: name for line, command in commands if (name := _other_target(command, run.draft, card))}
    own_commands = [(line, command) for line, command in commands if not _other_target(command, run.draft, card)]

    for line in (line for line, parsed in found if isinstance(parsed, UnclosedQuote)):
        yield Problem("The model card's command has an unclosed quote.", "Close it.", file=card.file, line=line)
    for line, command in own_commands:
        if problem := _command_problem(command, _engine_of(command, run), run.draft):
            yield replace(problem, file=card.file, line=line)
    if other_targets and not own_commands:
        yield from _wrong_target(other_targets, run.draft, card)

    unchecked = {line for line, parsed in found if not isinstance(parsed, Command | UnclosedQuote)}
    unchecked |= {line for line, command in own_commands if not command.flags.is_complete} | other_targets.keys()
    if len(found) > _MAX_COMMANDS:
        raise Skipped("cut-short", f"the card has more than {_MAX_COMMANDS} commands")
    if unchecked:
        cause = "names another target, depends on a variable or a file, or cannot be parsed"
        raise Skipped("unavailable", f"did not check the code at line {listing(sorted(unchecked))}, which {cause}")


def _wrong_target(served: dict[int, str], draft: Checkpoint, card: Card) -> Iterator[Problem]:
    """Report a card whose commands are all for unrelated models. `served` has the target of each command by line."""
    own_names = [*card.base_models, *(target_names(draft.target_files) if draft.target_files else ())]
    # A command for the base_model is not the cause, even if the base_model is wrong. card-base-model reports that.
    if not any(are_related(name, own) for name in served.values() for own in own_names):
        line, name = next(iter(served.items()))
        message = f"The model card's command serves {name}, but the draft is for {own_names[0]}."
        yield Problem(message, "Put the draft's own target in the command.", file=card.file, line=line)


def _engine_of(command: Command, run: Run) -> Engine:
    if version := command.invocation.image_version:
        with suppress(UsageError):
            return engine_for(engine_key(f"{command.engine}@{version}"), run.draft.algorithm)
    key = next((key for key in run.options.engines if without_version(key) == command.engine), command.engine)
    return engine_for(key, run.draft.algorithm)


def _serves_draft_alone(command: Command, draft: Checkpoint) -> bool:
    """Return whether the command's only model has the name of a draft, as in `vllm serve org/model-eagle3`."""
    model = (command.serving.target or "").lower().rstrip("/").rpartition("/")[2]
    return not command.serving.draft and (draft.algorithm.name in model or "speculator" in model)


def _as_served(command: Command, run: Run) -> Command:
    """Choose the release that parses the command. `vllm serve DRAFT` also gets the target from a speculators config."""
    draft = run.draft
    command = replace(command, release=_engine_of(command, run).release.version)
    verifier = lookup(draft.parsed.data, VERIFIER_NAME)
    if command.engine == "vllm" and isinstance(verifier, str) and _serves_draft_alone(command, draft):
        return replace(command, invocation=replace(command.invocation, verifier=verifier))
    return command


def _uses_speculation(command: Command, draft: Checkpoint) -> bool:
    """Return whether the command tries to use a draft model. A card may also show other commands, for comparison."""
    invocation = command.invocation
    if command.serving.draft or invocation.verifier or _serves_draft_alone(command, draft):
        return True
    words = [*invocation.words, *(invocation.broken_line.lost_words if invocation.broken_line else ())]
    return any(word.startswith("--spec") for word in words) and not any(map(_METHODS_WITHOUT_DRAFT.search, words))


def _other_target(command: Command, draft: Checkpoint, card: Card) -> str | None:
    """Return the command's target if it is a Hub model other than --target or, failing that, the base_model."""
    served = command.invocation.verifier or command.serving.target
    if not (served and is_hub_id(served)) or (_serves_draft_alone(command, draft) and not command.invocation.verifier):
        return None
    is_own = matches_target(served, draft.target_files) if draft.target_files else None
    if is_own is None:
        is_own = not card.base_models or served.lower() in map(str.lower, card.base_models)
    return None if is_own else served


def _command_problem(command: Command, engine: Engine, draft: Checkpoint) -> Problem | None:
    """Describe what is certain to go wrong with this command."""
    flags = command.flags
    inputs = CheckInputs(draft, (), False, Flags(tp=None if flags.is_rejected else flags.tp), command)
    issues = [issue for issue in check_engine(engine, inputs).issues if issue.is_certain]
    if not issues:
        return None
    reasons = f". {engine.title} also ".join(issue.reason for issue in issues)
    fixes = " ".join(dict.fromkeys(issue.fix for issue in issues if issue.fix))
    launch = f"`eagle3-spec launch --engine {engine.name}` prints a command that works, or says why none does."
    return Problem(f"With the model card's command, {engine.label} {reasons}.", f"{fixes} {launch}".strip())
