"""The `init` command: create the config of a new draft for a target, and validate it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from eagle3_spec.algorithms import ALGORITHMS, DEFAULT_ALGORITHM, algorithm_named
from eagle3_spec.algorithms.base import Algorithm
from eagle3_spec.algorithms.training import Reference, Trainer
from eagle3_spec.checkpoint.target import Target, open_target
from eagle3_spec.commands.arguments import check_choice, check_positive, checked_taps
from eagle3_spec.commands.init.cautions import changed_defaults, config_cautions, engine_support
from eagle3_spec.commands.init.choices import choose_settings, requested_scaling
from eagle3_spec.commands.init.requested import checked_settings, with_requested
from eagle3_spec.errors import UsageError
from eagle3_spec.io.locate import SourceLike, config_in_memory, locate
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.profiles import is_profile, load_profile
from eagle3_spec.rules.runner import CheckResult, check
from eagle3_spec.spec import schemas
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.target import language_model
from eagle3_spec.wording import printable, suggestion

# The settings of a plain one-layer Llama draft. Every new config starts from these.
_PLAIN_DRAFT = {"num_hidden_layers": 1, "hidden_act": "silu", "attention_bias": False, "tie_word_embeddings": False}
ALGORITHM_NAMES = tuple(algorithm.name for algorithm in reversed(ALGORITHMS))
ATTENTION_KINDS = ("standard", "mla")


@dataclass(frozen=True)
class Proposal:
    """A new config, with the explanations that `init` prints."""

    config: dict[str, Any]
    spec: DraftSpec
    trainer: Trainer
    target: Target
    reasons: list[str]
    """One line for each choice, which gives the value and why it was chosen."""
    changed_defaults: str | None
    """Where the config differs from the one that the trainer would write by itself."""
    serving_engines: list[str]
    """The engines that will serve the trained draft with this config and their default flags."""
    fixable_engines: list[str]
    """The engines for which `fix` will write a copy of the trained draft."""
    cautions: list[str]
    """Problems that the config cannot solve, such as an engine that does not support the target."""
    parameters: int
    """The number of parameters that the trainer will save."""
    embedding_parameters: int
    """How many of those are a copy of the target's embedding table."""


def draft_config(
    target: SourceLike,
    like: SourceLike | None = None,
    trainer: str = "specforge",
    draft_vocab_size: int | None = None,
    taps: Sequence[int] | None = None,
    *,
    attention: str | None = None,
    settings: Mapping[str, Any] | None = None,
    algorithm: str | None = None,
) -> dict[str, Any]:
    """Create the config for training a new draft for a target.

    The config is written so that the trainer and the engines interpret it in the same way, and it is validated against
    the target. By default it describes a one-layer EAGLE-3 draft whose sizes follow the target's. The command
    `eagle3-spec init` creates the same config, and also explains each choice and prints the next commands.

    Each caution that the command prints, such as an engine that will not serve the draft, is a `UserWarning` here.

    Args:
        target: The model to train a draft for: a folder, a config file or a Hub repository.
        like: An existing draft, or the name or path of a profile, to use as a model. The new draft copies its
            attention, MLP and vocabulary sizes, and gets taps at the same relative depths in the new target.
        trainer: The trainer that will read the config: `specforge`, `speculators` or `torchspec`.
        draft_vocab_size: How many of the target's tokens the draft can propose. The default is 32,000, or the size in
            `like`, and at most the target's vocabulary size. For TorchSpec, it is the full vocabulary.
        taps: Where the draft reads the target. For example, `[2, 30, 58]` means the hidden states after 2, 30 and 58
            layers. The default is an early, the middle and a late layer.
        attention: `standard`, or `mla` for the multi-head latent attention of DeepSeek and Kimi, which only TorchSpec
            trains. The default is `standard`, unless `like` has MLA and the trainer supports it.
        settings: Config values that replace the chosen ones, such as `{"num_key_value_heads": 4}`. A setting that the
            trainer would ignore is refused.
        algorithm: `eagle3`, `dflash` or `dspark`. The default is the algorithm of `like`, or else `eagle3`. A DFlash or
            DSpark draft gets five layers, five taps and the full vocabulary by default.

    Returns:
        The contents of `config.json`.

    Raises:
        UsageError: An argument is invalid, `target` or `like` does not exist, or no valid config can be made from them.
        CannotCheckError: The Hub could not be reached.
    """
    settings = {} if settings is None else settings
    proposal = propose(target, like, trainer, draft_vocab_size, taps, attention, settings, algorithm)
    for caution in proposal.cautions:
        warnings.warn(printable(caution), stacklevel=2)
    return proposal.config


def propose(
    target: SourceLike,
    like: SourceLike | None,
    trainer: str,
    draft_vocab_size: int | None,
    taps: Sequence[int] | None,
    attention: str | None,
    settings: Mapping[str, Any],
    algorithm: str | None = None,
) -> Proposal:
    """Return the config that `draft_config` describes, together with its explanations."""
    check_choice("trainer", trainer, tuple(DEFAULT_ALGORITHM.trainers))
    check_choice("algorithm", algorithm, (None, *ALGORITHM_NAMES))
    check_choice("attention", attention, (None, *ATTENTION_KINDS))
    requested_taps = checked_taps(taps)
    reference = None if like is None else _open_reference(like)
    chosen_algorithm = _choose_algorithm(algorithm, trainer, reference)
    chosen_trainer = chosen_algorithm.trainers[trainer]
    is_mla = _uses_mla(attention, reference, chosen_trainer, chosen_algorithm)
    requested = checked_settings(settings, chosen_trainer, chosen_algorithm, is_mla)
    if draft_vocab_size is not None and requested.get("draft_vocab_size", draft_vocab_size) != draft_vocab_size:
        raise UsageError("--draft-vocab-size and --set draft_vocab_size give different sizes. Remove one of them.")
    draft_vocab_size = requested.pop("draft_vocab_size", draft_vocab_size)
    check_positive("draft_vocab_size", draft_vocab_size)
    opened_target = open_target(target)
    if container := opened_target.location.config_container:
        raise UsageError(
            f"Trainers cannot read a target from a {container.title}. Give the model that it was converted from."
        )
    target_spec = opened_target.spec
    target_config = language_model(opened_target.config)
    if "rope_scaling" in requested:
        requested["rope_scaling"] = requested_scaling(requested["rope_scaling"], target_spec, is_mla)

    choices = choose_settings(target_spec, target_config, reference, chosen_trainer, draft_vocab_size, is_mla)
    choices += chosen_trainer.choose_own_settings(target_spec, reference)
    choices = with_requested(choices, requested, chosen_trainer)
    choices += chosen_trainer.choose_taps(target_spec, requested_taps, reference, chosen_trainer)
    values = _PLAIN_DRAFT | {key: value for choice in choices for key, value in choice.values.items()}
    config = chosen_trainer.build_config(values, opened_target)

    result = check(config_in_memory("The new config", config), Options("config", opened_target, report_verdicts=False))
    _require_valid(result, bool(requested))
    assert result.report.parameters is not None
    spec = result.draft.from_weights
    support = engine_support(config, spec, opened_target)
    embedding_parameters = spec.vocab_size * spec.hidden_size if chosen_trainer.saves_embedding else 0
    return Proposal(
        config=config,
        spec=spec,
        trainer=chosen_trainer,
        target=opened_target,
        reasons=list(map(str, choices)),
        changed_defaults=changed_defaults(values, requested, target_config, chosen_trainer),
        serving_engines=support.serving,
        fixable_engines=support.fixable,
        cautions=[*config_cautions(result, target_spec, chosen_trainer), *support.cautions],
        parameters=result.report.parameters.total + embedding_parameters,
        embedding_parameters=embedding_parameters,
    )


def _choose_algorithm(name: str | None, trainer: str, reference: Reference | None) -> Algorithm:
    algorithm = reference.spec.algorithm if reference and name is None else algorithm_named(name)
    if reference and not isinstance(reference.spec, algorithm.spec_class):
        kind = reference.spec.algorithm.a_draft
        raise UsageError(
            printable(f"{reference.name} is {kind}, so {algorithm.a_draft} cannot copy it. Remove --like.")
        )
    if trainer not in algorithm.trainers:
        trainers = " or ".join(algorithm.trainers)
        raise UsageError(f"init cannot write {algorithm.a_draft}'s config for {trainer}. Use --trainer {trainers}.")
    return algorithm


def _uses_mla(attention: str | None, reference: Reference | None, trainer: Trainer, algorithm: Algorithm) -> bool:
    if attention == "mla" and not trainer.trains_mla:
        others = " or ".join(name for name, other in algorithm.trainers.items() if other.trains_mla)
        if not others:
            raise UsageError(f"eagle3-spec does not support {algorithm.a_draft} with MLA. Remove --attention.")
        raise UsageError(f"{trainer.title} cannot train a draft with MLA. Add --trainer {others}.")
    if attention is None:
        return trainer.trains_mla and reference is not None and reference.spec.mla
    return attention == "mla"


def _require_valid(result: CheckResult, has_requested_settings: bool) -> None:
    if errors := result.draft_errors:
        hint = " Change the values given with --set." if has_requested_settings else ""
        problem = f"{errors[0].finding.message}{hint}"
    elif result.draft.unsupported:
        problem = result.draft.unsupported
    else:
        return
    raise UsageError(printable(f"init cannot make a valid config from these inputs. {problem}"))


def _open_reference(like: SourceLike) -> Reference:
    """Open the draft or profile that --like names, and check that its config is valid."""
    try:
        location = load_profile(like).as_config_file() if is_profile(like) else locate(like)
    except UsageError as error:
        raise UsageError(f"--like: {error}{suggestion(str(like), schemas.PROFILES)}") from None
    result = check(location, Options("config"))
    if errors := result.draft_errors:
        finding = errors[0].finding
        raise UsageError(
            printable(f"--like needs a valid draft, but {like} has an error. {finding.message} {finding.hint}")
        )
    if result.draft.unsupported:
        raise UsageError(printable(f"--like cannot use {like}. {result.draft.unsupported}"))
    return Reference(str(like), result.draft.from_weights)
