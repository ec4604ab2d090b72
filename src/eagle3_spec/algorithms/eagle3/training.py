"""The EAGLE-3 trainers that `init` writes for, and how it chooses and numbers the taps for them."""

from typing import TYPE_CHECKING

from eagle3_spec.algorithms.eagle3.config import PORTABLE_CLASSES, TOP_LEVEL_KEYS
from eagle3_spec.algorithms.eagle3.spec import EAGLE_CONFIG_IDS, IDS_KEY, as_eagle3
from eagle3_spec.algorithms.eagle3.taps import could_be_default, default_taps, eagle_config_taps, with_taps
from eagle3_spec.algorithms.training import Choice, Config, Reference, Trainer
from eagle3_spec.errors import UsageError
from eagle3_spec.facts.releases import known_versions, load_release
from eagle3_spec.spec.config.formats import LAYER_KEY
from eagle3_spec.spec.draft import Taps, ascending, shifted
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.wording import count, show

if TYPE_CHECKING:
    from eagle3_spec.checkpoint.target import Target


def tap_choices(target: TargetSpec, asked: Taps | None, reference: Reference | None, trainer: Trainer) -> list[Choice]:
    if asked:
        taps, reason = asked, "as asked"
    else:
        taps, reason = _like(reference, target, trainer) if reference else _usual(target)
    _check(taps, target, trainer)
    subject = f"taps {show(taps)} (the target's states after that many of its {target.layers} layers)"
    choices = [Choice({IDS_KEY: list(taps)}, reason, subject)]
    if trainer.sglang:
        return [*choices, _for_sglang(taps, target, reference, trainer)]
    launch = f"--target-layer-ids {' '.join(map(str, taps))}"
    return [*choices, Choice({}, "give this to the speculators script that launches vLLM for the states", launch)]


def _lowest(target: TargetSpec) -> int:
    return target.early_vision_layers + 1


def _fitted(wanted: Taps, target: TargetSpec) -> Taps:
    """The nearest distinct taps that lie after any image features and before the last layer."""
    low, high = _lowest(target), target.layers - 1
    if high - low + 1 < len(wanted):
        needs = f"{len(wanted)} taps need at least {low + len(wanted)}"
        hint = "Give fewer with --taps and --trainer speculators."
        raise UsageError(f"The target has {count(target.layers, 'layer')}, and {needs}. {hint}")
    taps: list[int] = []
    for index, tap in enumerate(wanted):
        taps.append(min(max(tap, taps[-1] + 1 if taps else low), high - (len(wanted) - 1 - index)))
    return tuple(taps)


def _usual(target: TargetSpec) -> tuple[Taps, str]:
    taps = _fitted(default_taps(target), target)
    if taps == default_taps(target):
        return taps, "the engines' default"
    if taps[0] == _lowest(target) > default_taps(target)[0]:
        return taps, "the engines' default, but starting after the layers that add image features"
    return taps, "the nearest to the engines' default that so few layers allow"


def _like(reference: Reference, target: TargetSpec, trainer: Trainer) -> tuple[Taps, str]:
    """A draft's config does not say how many layers its own target has, so that is estimated."""
    spec, name = reference.spec, reference.name
    ids = spec.ids.get(EAGLE_CONFIG_IDS, ())
    readings = [ascending(spec.taps)] if spec.taps else [ascending(ids), ascending(shifted(ids))]
    own = ascending(with_taps(as_eagle3(spec), target).taps or ())
    if not own or spec.uses_default_taps or any(map(could_be_default, readings)):
        taps, reason = _usual(target)
        return taps, f"{reason}, as in {name}" if own else f"{reason}, since {name} has no taps"
    if trainer.tap_count not in (None, len(own)):
        taps, reason = _usual(target)
        return taps, f"{reason}, since {trainer.title} cannot train the {count(len(own), 'tap')} of {name}"
    is_same_size = (spec.target_hidden_size, spec.vocab_size) == (target.hidden_size, target.vocab_size)
    if is_same_size and target.layers // 2 < own[-1] < target.layers and own[0] >= _lowest(target):
        return own, f"as in {name}, whose target has the same width and vocabulary"
    depth = own[-1] + 3  # as under the default
    taps = _fitted(tuple(round(tap * target.layers / depth) for tap in own), target)
    return taps, f"scaled from {show(own)} in {name}, whose target is taken to have {depth} layers"


def _check(taps: Taps, target: TargetSpec, trainer: Trainer) -> None:
    """After the last layer, trainers and engines differ on whether the final norm has been applied."""
    if taps[0] < 1 or taps[-1] >= target.layers:
        between = f"between 1 and {target.layers - 1}, for a target of {target.layers} layers"
        raise UsageError(f"The taps must lie {between}, and {show(taps)} do not. Give other --taps.")
    if trainer.tap_count not in (None, len(taps)):
        raise UsageError(f"{trainer.title} needs {trainer.tap_count} taps. Give that many, or --trainer speculators.")


def _for_sglang(taps: Taps, target: TargetSpec, reference: Reference | None, trainer: Trainer) -> Choice:
    """The ids must give the taps both in the SGLang that the trainer runs and in the newest."""

    def misreading(ids: Taps) -> list[str]:
        releases = (load_release("sglang", version) for version in known_versions("sglang"))
        having = (release for release in releases if target.architecture in release.targets)
        return [release.version for release in having if eagle_config_taps(ids, target, release) != taps]

    deciding = load_release("sglang", trainer.sglang), load_release("sglang")
    candidates = shifted(taps, -1), taps
    right = [ids for ids in candidates if all(eagle_config_taps(ids, target, release) == taps for release in deciding)]
    if not right:
        hint = "Give other --taps, or --trainer speculators."
        raise UsageError(f"For this target, no ids give {trainer.title} and SGLang the taps {show(taps)}. {hint}")
    # The reference's own spelling keeps the config within a profile that pins it.
    own = reference.spec.ids.get(EAGLE_CONFIG_IDS) if reference else None
    ids = own if own and own in right else min(right, key=lambda ids: len(misreading(ids)))
    reason = f"the same taps, as {trainer.title} and SGLang number them for this target"
    if wrong := misreading(ids):
        reason += f". Releases of SGLang up to {wrong[-1]} may read them as other taps"
    values = {"eagle_config": {IDS_KEY: list(ids), "use_aux_hidden_state": True}}
    return Choice(values, reason, f"the ids {show(ids)} in eagle_config")


def _flat(values: Config, target: "Target") -> Config:
    return {"architectures": [PORTABLE_CLASSES["llama"]], "model_type": "llama"} | values


def _nested(values: Config, target: "Target") -> Config:
    layer = {key: value for key, value in values.items() if key not in TOP_LEVEL_KEYS}
    # vLLM and speculators have different defaults for norm_before_residual, so it is always stated.
    top = {"norm_before_residual": False} | {key: value for key, value in values.items() if key in TOP_LEVEL_KEYS}
    hub = target.location.hub
    name = hub.repo if hub and not hub.file else None  # a subfolder has no Hub id
    verifier = {"architectures": [target.spec.architecture], "name_or_path": name}
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": verifier,
        },
        **top,
        "tie_word_embeddings": False,
        LAYER_KEY: {"model_type": "llama"} | layer,
    }


# SpecForge's norm_output is another setting than the engines' one of that name.
TRAINERS = {
    "specforge": Trainer("SpecForge", ("fc_norm",), "0.5.14", 3, _flat, tap_choices),
    "speculators": Trainer(
        "speculators",
        ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output", "num_hidden_layers"),
        None,
        None,
        _nested,
        tap_choices,
        exclusive_options=("fc_norm", "norm_before_fc"),
    ),
}
