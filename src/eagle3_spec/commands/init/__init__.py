"""The `init` command: create the config of a new draft for a target, and validate it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from eagle3_spec.algorithms import DEFAULT_ALGORITHM
from eagle3_spec.algorithms.training import Reference, Trainer
from eagle3_spec.checkpoint.target import open_target
from eagle3_spec.commands.arguments import check_choice, check_positive, checked_taps
from eagle3_spec.commands.init.choices import choose_settings, max_tensor_parallel
from eagle3_spec.engines import DEFAULT_ENGINES, engine_for
from eagle3_spec.engines.checks import uneven_sizes
from eagle3_spec.errors import UsageError
from eagle3_spec.facts.releases import load_release
from eagle3_spec.io.locate import SourceLike, config_in_memory, locate
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.profiles import is_profile, load_profile
from eagle3_spec.rules.runner import CheckResult, check
from eagle3_spec.spec import schemas
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.target import TargetSpec, language_model
from eagle3_spec.wording import clip, listing, printable, suggestion

# The settings of a plain one-layer Llama draft. Every new config starts from these.
_PLAIN_DRAFT = {"num_hidden_layers": 1, "hidden_act": "silu", "attention_bias": False, "tie_word_embeddings": False}
_GPUS_PER_NODE = 8
_MAX_MLP_RATIO = 8


@dataclass(frozen=True)
class Proposal:
    """A new config, with the explanations that `init` prints."""

    config: dict[str, Any]
    reasons: list[str]
    """One line for each choice, which gives the value and why it was chosen."""
    cautions: list[str]
    """Problems that the config cannot solve, such as an engine that does not support the target."""
    parameters: int


def draft_config(
    target: SourceLike,
    like: SourceLike | None = None,
    trainer: str = "specforge",
    draft_vocab_size: int | None = None,
    taps: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Create the config for training a new draft for a target.

    The config is written so that the trainer and the engines interpret it in the same way, and it is validated against
    the target. By default it describes a one-layer Llama draft whose sizes follow the target's. The command
    `eagle3-spec init` creates the same config, and also explains each choice.

    Args:
        target: The model to train a draft for: a folder, a config file or a Hub repository.
        like: An existing draft, or the name or path of a profile, to use as a model. The new draft copies its
            attention, MLP and vocabulary sizes, and gets taps at the same relative depths in the new target.
        trainer: The trainer that will read the config: `specforge` or `speculators`.
        draft_vocab_size: How many of the target's tokens the draft can propose. The default is 32,000, or the size in
            `like`, and at most the target's vocabulary size.
        taps: Where the draft reads the target. For example, `[2, 30, 58]` means the hidden states after 2, 30 and 58
            layers. The default is an early, the middle and a late layer.

    Returns:
        The contents of `config.json`.

    Raises:
        UsageError: An argument is invalid, `target` or `like` does not exist, or no valid config can be made from them.
        CannotCheckError: The Hub could not be reached.
    """
    return propose(target, like, trainer, draft_vocab_size, taps).config


def propose(
    target: SourceLike, like: SourceLike | None, trainer: str, draft_vocab_size: int | None, taps: Sequence[int] | None
) -> Proposal:
    """Return the config that `draft_config` describes, together with its explanations."""
    check_choice("trainer", trainer, tuple(DEFAULT_ALGORITHM.trainers))
    check_positive("draft_vocab_size", draft_vocab_size)
    requested_taps = checked_taps(taps)
    chosen_trainer = DEFAULT_ALGORITHM.trainers[trainer]
    opened_target = open_target(target)
    if container := opened_target.location.config_container:
        raise UsageError(
            f"Trainers cannot read a target from a {container.title}. Give the model that it was converted from."
        )
    target_spec = opened_target.spec
    reference = None if like is None else _open_reference(like)

    choices = choose_settings(
        target_spec, language_model(opened_target.config), reference, chosen_trainer, draft_vocab_size
    )
    choices += chosen_trainer.choose_taps(target_spec, requested_taps, reference, chosen_trainer)
    values = _PLAIN_DRAFT | {key: value for choice in choices for key, value in choice.values.items()}
    config = chosen_trainer.build_config(values, opened_target)

    result = check(config_in_memory("The new config", config), Options("config", opened_target, report_verdicts=False))
    if errors := result.draft_errors:
        raise UsageError(printable(f"init cannot make a valid config from these inputs. {errors[0].finding.message}"))
    assert result.report.parameters is not None
    cautions = list(_size_cautions(result.draft.from_weights, target_spec))
    cautions += _serving_cautions(result, target_spec, chosen_trainer)
    return Proposal(config, list(map(str, choices)), cautions, result.report.parameters.total)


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


def _size_cautions(spec: DraftSpec, target: TargetSpec) -> Iterator[str]:
    """Yield a caution if sizes that the user requested, or that came from --like, do not suit this target."""
    gpus = math.gcd(max_tensor_parallel(target), _GPUS_PER_NODE)
    uneven = dict.fromkeys(name for key in DEFAULT_ENGINES for name in uneven_sizes(engine_for(key), spec, None, gpus))
    if uneven:
        yield (
            f"The target can be split over {gpus} GPUs with tensor parallelism, but the draft cannot, because of "
            f"{listing(uneven)}."
        )
    if spec.intermediate_size > _MAX_MLP_RATIO * spec.hidden_size:
        yield (
            f"intermediate_size is more than {_MAX_MLP_RATIO} times the draft's hidden size. Use --like with a draft "
            "for a target of a similar size."
        )


def _serving_cautions(result: CheckResult, target: TargetSpec, trainer: Trainer) -> Iterator[str]:
    """Yield the new config's warnings, and whatever would stop an engine or the trainer from using the draft."""
    for finding in result.report.findings:
        if finding.severity == "warning":
            yield f"{finding.message} {finding.hint}"
    for key, verdict in result.report.engines.items():
        engine = engine_for(key).label
        if result.draft.from_config.trainer_format.is_speculators and key == "sglang":
            yield f"{engine} cannot read a speculators config. After training, run `eagle3-spec fix` to convert it."
        elif verdict.flags_mend:
            yield f"{engine} needs extra flags to serve a draft for this target. `eagle3-spec launch` prints them."
        else:
            yield from (f"{reason}." for reason in verdict.reasons or verdict.undecided)
    if trainer.sglang_version and target.architecture not in load_release("sglang", trainer.sglang_version).targets:
        yield (
            f"{trainer.title} runs the target in SGLang {trainer.sglang_version}, which is not known to capture aux "
            f"hidden states from {clip(target.architecture) or 'this target'}. Consider --trainer speculators."
        )
