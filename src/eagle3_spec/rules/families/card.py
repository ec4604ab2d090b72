"""Rules about the draft's model card, README.md. Nothing that the card names is fetched, opened or run."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from eagle3_spec.checkpoint.card import Card
from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.checkpoint.model_names import is_hub_id, names_target, target_names
from eagle3_spec.engines import engine_for, engine_key, without_version
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.commandline import Command
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import Issue
from eagle3_spec.engines.verdicts import CheckInputs, check_engine
from eagle3_spec.errors import UsageError
from eagle3_spec.rules.context import Run, Skipped
from eagle3_spec.rules.families.fields import is_local_path
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.config.formats import VERIFIER_NAME
from eagle3_spec.spec.paths import lookup
from eagle3_spec.wording import count, listing, show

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
    matches = [names_target(name, target) for name in card.base_models]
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
    or else against the newest. A command without a draft, or for another target, is not checked.

    Why: Users copy these commands. A flag that an engine has renamed makes it crash, and a missing flag can silently
    lower the acceptance.
    Fix: Use the command that `eagle3-spec launch` prints.
    """
    card = _card(run)
    if not card.code_blocks:
        return
    if not run.draft.has_config or run.draft.unsupported:
        raise Skipped("explained", "the draft itself could not be checked")
    if any(not error.family.needs_verdicts for error in run.errors):
        raise Skipped("explained", "the draft has errors, so no command can work")
    from eagle3_spec.engines.card_commands import commands_in_card  # tree-sitter is slow to import

    commands, unchecked = commands_in_card(card.code_blocks)
    for line, command in commands[:_MAX_COMMANDS]:
        engine = _engine_of(command, run)
        command = _with_speculators_target(replace(command, release=engine.release.version), run.draft)
        if not _uses_speculation(command):
            continue
        if _is_for_another_target(command, run.draft, card):
            unchecked += 1
        elif issues := _issues(command, engine, run.draft):
            reasons = f". {engine.title} also ".join(issue.reason for issue in issues)
            fixes = " ".join(dict.fromkeys(issue.fix for issue in issues if issue.fix))
            launch = f"`eagle3-spec launch --engine {engine.name}` prints a command that works, or says why none does."
            message = f"With the model card's command, {engine.label} {reasons}."
            yield Problem(message, f"{fixes} {launch}".strip(), file=card.file, line=line)
        elif not command.flags.is_complete:
            unchecked += 1
    if unchecked := unchecked + len(commands[_MAX_COMMANDS:]):
        reason = "use another target, a variable or a file, or cannot be parsed"
        raise Skipped("unavailable", f"did not check {count(unchecked, 'command')} in the card that {reason}")


def _engine_of(command: Command, run: Run) -> Engine:
    if version := command.invocation.image_version:
        with suppress(UsageError):
            return engine_for(engine_key(f"{command.engine}@{version}"))
    return engine_for(
        next((key for key in run.options.engines if without_version(key) == command.engine), command.engine)
    )


def _with_speculators_target(command: Command, draft: Checkpoint) -> Command:
    """Handle `vllm serve DRAFT`, which works for a speculators draft because its config names the target."""
    verifier = lookup(draft.parsed.data, VERIFIER_NAME)
    model = command.serving.target
    if command.engine != "vllm" or command.serving.draft or not (model and isinstance(verifier, str)):
        return command
    if draft.algorithm.name not in model.lower() and "speculator" not in model.lower():
        return command  # the command probably serves the target without a draft
    return replace(command, invocation=replace(command.invocation, verifier=verifier))


def _uses_speculation(command: Command) -> bool:
    """Return whether the command tries to use a draft model. A card may also show other commands, for comparison."""
    invocation = command.invocation
    if command.serving.draft or invocation.verifier:
        return True
    words = [*invocation.words, *(invocation.broken_line.lost_words if invocation.broken_line else ())]
    return any(word.startswith("--spec") for word in words) and not any(map(_METHODS_WITHOUT_DRAFT.search, words))


def _is_for_another_target(command: Command, draft: Checkpoint, card: Card) -> bool:
    """Return whether the command's target is a Hub model that is neither --target nor the card's base_model."""
    served = command.invocation.verifier or command.serving.target
    if not (served and is_hub_id(served)):
        return False
    is_target = names_target(served, draft.target_files) if draft.target_files else None
    if is_target is not None:
        return not is_target
    return bool(card.base_models) and served.lower() not in map(str.lower, card.base_models)


def _issues(command: Command, engine: Engine, draft: Checkpoint) -> list[Issue]:
    """Return what is certain to go wrong with this command."""
    flags = command.flags
    inputs = CheckInputs(draft, (), False, Flags(tp=None if flags.is_rejected else flags.tp), command)
    return [issue for issue in check_engine(engine, inputs).issues if issue.is_certain]
