"""`init`: write the config of a new draft for a target, and check it like any other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from eagle3_spec.algorithms import DEFAULT_ALGORITHM
from eagle3_spec.algorithms.training import Choice, Trainer
from eagle3_spec.checkpoint.target import Target, open_target
from eagle3_spec.commands.arguments import check_choice, check_positive, checked_taps
from eagle3_spec.commands.init import geometry, inherited
from eagle3_spec.commands.init.reference import open_reference, options_like
from eagle3_spec.engines import engine_for
from eagle3_spec.errors import UsageError
from eagle3_spec.facts.releases import load_release
from eagle3_spec.io.locate import SourceLike, config_in_memory
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import CheckResult, check
from eagle3_spec.spec.target import language_model
from eagle3_spec.wording import clip, printable

_CLASSIC = {"num_hidden_layers": 1, "hidden_act": "silu", "attention_bias": False, "tie_word_embeddings": False}


@dataclass(frozen=True)
class Proposal:
    config: dict[str, Any]
    reasons: list[str]
    """One line for each choice."""
    cautions: list[str]
    """What may go wrong all the same, such as an engine that cannot serve the target."""
    parameters: int


def draft_config(
    target: SourceLike,
    like: SourceLike | None = None,
    trainer: str = "specforge",
    draft_vocab_size: int | None = None,
    taps: Sequence[int] | None = None,
) -> dict[str, Any]:
    """The config of a new draft for a target. It means the same to the trainer as to the engines.

    Args:
        target: The model to train a draft for: a folder, a Hub repository or a lone config.
        like: A draft, or a profile's name or file, whose geometry and relative taps to take.
        trainer: `specforge` or `speculators`.
        draft_vocab_size: How many of the target's tokens the draft can propose. By default 32,000.
        taps: The target's hidden states that the draft reads. Tap t is the state after t layers.

    Raises:
        UsageError: An argument is wrong, a source does not exist, or no right config can be made from them.
        CannotCheckError: The Hub could not be reached.
    """
    return propose(target, like, trainer, draft_vocab_size, taps).config


def propose(
    target: SourceLike, like: SourceLike | None, trainer: str, draft_vocab_size: int | None, taps: Sequence[int] | None
) -> Proposal:
    check_choice("trainer", trainer, tuple(DEFAULT_ALGORITHM.trainers))
    check_positive("draft_vocab_size", draft_vocab_size)
    asked, chosen, opened = checked_taps(taps), DEFAULT_ALGORITHM.trainers[trainer], open_target(target)
    if container := opened.location.config_container:
        raise UsageError(
            f"No trainer reads a target from a {container.title}. Give the model that it was converted from."
        )
    spec, text, reference = opened.spec, language_model(opened.config), None if like is None else open_reference(like)
    inherited.check_types(text)
    choices = [
        inherited.sizes(spec),
        geometry.vocabulary(spec, draft_vocab_size, reference),
        geometry.attention(spec, text, reference),
        geometry.mlp(spec, text, reference),
        *(options_like(reference, chosen) if reference else ()),
        *inherited.positions(spec, text),
        inherited.dtype(spec),
        inherited.epsilon(spec, text),
        inherited.tokens(spec, text),
        *chosen.choose_taps(spec, asked, reference, chosen),
    ]
    return _checked(choices, opened, chosen)


def _checked(choices: list[Choice], target: Target, trainer: Trainer) -> Proposal:
    config = trainer.layout(_CLASSIC | {key: value for item in choices for key, value in item.values.items()}, target)
    checked = check(config_in_memory("The new config", config), Options("config", target, report_verdicts=False))
    if errors := checked.draft_errors:
        raise UsageError(printable(f"No right config can be made from these inputs. {errors[0].finding.message}"))
    assert checked.report.parameters is not None
    cautions = [*geometry.cautions(checked.draft.from_weights, target.spec), *_cautions(checked, target, trainer)]
    return Proposal(config, list(map(str, choices)), cautions, checked.report.parameters.total)


def _cautions(checked: CheckResult, target: Target, trainer: Trainer) -> Iterator[str]:
    yield from (f"{item.message} {item.hint}" for item in checked.report.findings if item.severity == "warning")
    for key, verdict in checked.report.engines.items():
        label = engine_for(key).label
        if checked.draft.from_config.trainer_format.nested and key == "sglang":
            yield f"{label} does not read this layout. After training, `eagle3-spec fix` writes a copy that it reads."
        elif verdict.flags_mend:
            yield f"{label} serves this target's drafts only with the flags that `eagle3-spec launch` prints."
        else:
            yield from (f"{reason}." for reason in verdict.reasons or verdict.undecided)
    if trainer.sglang and (name := target.spec.architecture) not in load_release("sglang", trainer.sglang).targets:
        cannot = f"which is not known to capture states from {clip(name) or 'this target'}"
        yield f"{trainer.title} runs the target in SGLang {trainer.sglang}, {cannot}. Consider --trainer speculators."
