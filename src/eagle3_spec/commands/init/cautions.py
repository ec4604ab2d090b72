"""Say what to expect from a new config: which engines will serve the draft, and what may go wrong."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from eagle3_spec.algorithms.training import Config, Trainer
from eagle3_spec.checkpoint.target import Target
from eagle3_spec.commands.fix.overrides import Overrides
from eagle3_spec.commands.fix.plan import plan_fix
from eagle3_spec.commands.fix.rewrite import EngineRefusal, Refusal
from eagle3_spec.commands.init.attention import gpus_per_node
from eagle3_spec.commands.init.placeholder import placeholder_checkpoint
from eagle3_spec.engines import DEFAULT_ENGINES, engine_for
from eagle3_spec.engines.checks import uneven_sizes
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.facts.releases import load_release
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import CheckResult, check
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.target import TargetSpec, first_positive_int
from eagle3_spec.wording import clip, listing, show

_MAX_MLP_RATIO = 8
# Every trainer copies these sizes from the target if it writes the config itself.
_SIZES_FROM_TARGET = ("num_attention_heads", "num_key_value_heads")


@dataclass
class EngineSupport:
    serving: list[str] = field(default_factory=list)
    """The engines that will serve the trained draft with this config and their default flags."""
    fixable: list[str] = field(default_factory=list)
    """The engines for which `fix` will write a copy."""
    cautions: list[str] = field(default_factory=list)
    """What every other engine needs, or why it cannot serve the draft."""


def engine_support(config: Config, spec: DraftSpec, target: Target) -> EngineSupport:
    """Run `validate` and `fix`, in memory, on a checkpoint with the tensors that the trainer will save."""
    result = check(placeholder_checkpoint(config, spec), Options("structure", target, report_verdicts=False))
    support = EngineSupport()
    for key in DEFAULT_ENGINES:
        label = engine_for(key).label
        try:
            plan = plan_fix(result, (key,), Overrides(), result.draft.location.label)
        except (Refusal, CannotCheckError) as refusal:
            problem = f"{label} will not serve this draft, and `eagle3-spec fix` cannot change that."
            support.cautions.append(f"{problem} {_reasons(refusal)}")
            continue
        support.fixable.append(key)
        engine_result = result.engine_results[key]
        copy = plan.report.engines[key]
        if not engine_result.issues:
            support.serving.append(key)
        elif engine_result.serves_with_flags:
            support.cautions.append(f"{label} needs extra flags for this draft. `eagle3-spec launch` prints them.")
        elif key in (plan.report.passed_for or ()):
            flags = ", with the flags that `eagle3-spec launch` prints" if copy.verdict != "ok" else ""
            support.cautions.append(
                f"{label} cannot serve the checkpoint as it is saved. It serves the copy that `eagle3-spec fix` "
                f"writes{flags}."
            )
        else:
            support.cautions += [f"{reason}." for reason in copy.undecided or copy.reasons]
    return support


def _reasons(refusal: Refusal | CannotCheckError) -> str:
    if isinstance(refusal, EngineRefusal):
        return " ".join(f"The engine {reason}." for _, reason in refusal.issues)
    return " ".join(refusal.args) if isinstance(refusal, Refusal) else str(refusal)


def config_cautions(result: CheckResult, target: TargetSpec, trainer: Trainer) -> Iterator[str]:
    """Yield whatever makes the new draft costly, or would stop the trainer from producing it."""
    spec = result.draft.from_weights
    yield from _size_cautions(spec, target)
    for finding in result.report.findings:
        if finding.severity == "warning" or finding.rule == "target-cache":
            yield f"{finding.message} {finding.hint}"
    if trainer.sglang_version and target.architecture not in load_release("sglang", trainer.sglang_version).targets:
        yield (
            f"{trainer.title} runs the target in SGLang {trainer.sglang_version}, which is not known to capture aux "
            f"hidden states from {clip(target.architecture) or 'this target'}. Consider --trainer speculators."
        )
    yield from trainer.cautions(spec)


def _size_cautions(spec: DraftSpec, target: TargetSpec) -> Iterator[str]:
    """Yield a caution if sizes that the user requested, or that came from --like, do not suit this target."""
    gpus = gpus_per_node(target)
    uneven = dict.fromkeys(name for key in DEFAULT_ENGINES for name in uneven_sizes(engine_for(key), spec, None, gpus))
    if uneven:
        yield (
            f"The target can be split over {gpus} GPUs with tensor parallelism, but the draft cannot, because of "
            f"{listing(uneven)}."
        )
    if spec.intermediate_size > _MAX_MLP_RATIO * spec.hidden_size:
        yield (
            f"intermediate_size is more than {_MAX_MLP_RATIO} times the draft's hidden size. Lower it with --set, or "
            "use --like with a draft for a target of a similar size."
        )


def changed_defaults(values: Config, requested: Config, target_config: Config, trainer: Trainer) -> str | None:
    """Say where init's own choices differ from the config that the trainer would write by itself."""
    defaults = {key: size for key in _SIZES_FROM_TARGET if (size := first_positive_int(target_config, key))}
    if "kv_lora_rank" in values:  # the trainer's own config never has MLA, so its heads are not comparable
        defaults = {}
    changed = {
        key: default
        for key, default in (defaults | dict(trainer.own_defaults)).items()
        if key not in requested and values.get(key) != default
    }
    if not changed:
        return None
    changes = (
        f"{key} is {show(values.get(key, False if default is True else None))} (default: {show(default)})"
        for key, default in changed.items()
    )
    example_key, example_value = next(iter(changed.items()))
    return (
        f"This config differs from the defaults of {trainer.title}: {listing(changes, len(changed))}. To restore a "
        f"default, add a flag such as --set {example_key}={show(example_value)}."
    )
