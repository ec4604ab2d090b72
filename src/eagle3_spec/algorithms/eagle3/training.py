"""The EAGLE-3 trainers that `init` supports: their config formats, and how taps are chosen and numbered for them."""

from typing import TYPE_CHECKING

from eagle3_spec.algorithms.eagle3.config import PORTABLE_CLASSES, TOP_LEVEL_KEYS
from eagle3_spec.algorithms.eagle3.spec import EAGLE_CONFIG_IDS, IDS_KEY, as_eagle3
from eagle3_spec.algorithms.eagle3.specforge import SGLANG_VERSION
from eagle3_spec.algorithms.eagle3.taps import (
    could_be_default,
    default_taps,
    eagle_config_ids,
    eagle_config_taps,
    with_taps,
)
from eagle3_spec.algorithms.eagle3.training_steps import (
    torchspec_cautions,
    torchspec_steps,
)
from eagle3_spec.algorithms.training import Choice, Config, Reference, Trainer, speculators_header
from eagle3_spec.algorithms.training_steps import specforge_steps, speculators_steps
from eagle3_spec.algorithms.training_taps import check_taps, lowest_tap, nearest_valid_taps, scaled_taps, taps_choice
from eagle3_spec.errors import UsageError
from eagle3_spec.facts.releases import known_versions, load_release
from eagle3_spec.spec.config.formats import LAYER_KEY
from eagle3_spec.spec.draft import Taps, ascending, shifted
from eagle3_spec.spec.settings import DRAFT_TOKENS
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.wording import count, show

if TYPE_CHECKING:
    from eagle3_spec.checkpoint.target import Target

_SPECULATORS_KEYS = (*TOP_LEVEL_KEYS, "embed_requires_grad")
_MAX_LAYERS = 1000


def _choose_taps(
    target: TargetSpec, requested: Taps | None, reference: Reference | None, trainer: Trainer
) -> list[Choice]:
    """Return the choice of the taps and, if the trainer reads SGLang's list of layer ids, the choice of that list."""
    if requested:
        taps, reason = requested, "as requested"
    elif reference:
        taps, reason = _taps_like(reference, target, trainer)
    else:
        taps, reason = _usual_taps(target)
    check_taps(taps, target, trainer)
    choice = taps_choice(IDS_KEY, taps, reason, target)
    if trainer.sglang_version:
        return [choice, _eagle_config_ids(taps, target, reference, trainer)]
    return [choice]


def _usual_taps(target: TargetSpec) -> tuple[Taps, str]:
    """Return the engines' default taps, adjusted to this target if necessary, and the reason to show."""
    default = default_taps(target)
    taps = nearest_valid_taps(default, target)
    if taps == default:
        return taps, "the engines' default"
    if taps[0] == lowest_tap(target) > default[0]:
        return taps, "the engines' default, but starting after the layers that add image features"
    return taps, "as close to the engines' default as a target with so few layers allows"


def _taps_like(reference: Reference, target: TargetSpec, trainer: Trainer) -> tuple[Taps, str]:
    """Return taps at the same relative depths as the reference's taps, and the reason to show."""
    spec = reference.spec
    name = reference.name
    ids = spec.ids.get(EAGLE_CONFIG_IDS, ())
    # The reference's own target is unknown, so its ids may be either its taps or one less than its taps.
    possible_taps = [ascending(spec.taps)] if spec.taps else [ascending(ids), ascending(shifted(ids))]
    reference_taps = ascending(with_taps(as_eagle3(spec), target).taps or ())

    why_default = None
    if not reference_taps:
        why_default = f"{name} has no taps"
    elif spec.uses_default_taps or any(map(could_be_default, possible_taps)):
        why_default = f"{name} uses the default too"
    elif trainer.tap_count not in (None, len(reference_taps)):
        why_default = f"{name} has {count(len(reference_taps), 'tap')}, which {trainer.title} does not support"
    if why_default:
        taps, reason = _usual_taps(target)
        return taps, f"{reason}, because {why_default}"
    return scaled_taps(reference_taps, reference, target)


def _eagle_config_ids(taps: Taps, target: TargetSpec, reference: Reference | None, trainer: Trainer) -> Choice:
    """Choose the ids in eagle_config that give these taps, both in the trainer's SGLang release and in the newest."""

    def versions_that_misread(ids: Taps) -> list[str]:
        releases = (load_release("sglang", version) for version in known_versions("sglang"))
        return [
            release.version
            for release in releases
            if target.architecture in release.targets and eagle_config_taps(ids, target, release) != taps
        ]

    required_releases = load_release("sglang", trainer.sglang_version), load_release("sglang")
    valid_ids = [
        ids
        for ids in (shifted(taps, -1), taps)
        if all(eagle_config_taps(ids, target, release) == taps for release in required_releases)
    ]
    if not valid_ids:
        raise UsageError(
            f"For this target, no aux layer ids give the taps {show(taps)} in both {trainer.title} and SGLang. "
            "Choose other taps with --taps, or use --trainer speculators."
        )
    # Prefer the reference's own ids, so that the new config still matches a profile that pins them.
    reference_ids = reference.spec.ids.get(EAGLE_CONFIG_IDS) if reference else None
    if reference_ids and reference_ids in valid_ids:
        ids = reference_ids
    else:
        ids = min(valid_ids, key=lambda candidate: len(versions_that_misread(candidate)))
    reason = f"for this target, {trainer.title} and SGLang both turn these ids into those taps"
    if misreading := versions_that_misread(ids):
        reason += f". SGLang {misreading[-1]} and earlier may read different layers"
    values = {"eagle_config": {IDS_KEY: list(ids), "use_aux_hidden_state": True}}
    return Choice(values, reason, f"layer ids {show(ids)} in eagle_config")


def _standard_config(values: Config, target: "Target") -> Config:
    return {"architectures": [PORTABLE_CLASSES["llama"]], "model_type": "llama"} | values


def _torchspec_config(values: Config, target: "Target") -> Config:
    # Without TorchSpec's mark, the config would look like SpecForge's, in which norm_output means something else.
    config = _standard_config(values, target) | {"_torchspec_version": "unknown"}
    if ids := eagle_config_ids(tuple(values[IDS_KEY]), target.spec):
        config["eagle_config"] = {IDS_KEY: list(ids), "use_aux_hidden_state": True}
    if "kv_lora_rank" not in values:
        return config
    # kimi_k2 selects the same config class as deepseek_v3, which vLLM would treat as a multi-token prediction model.
    mla_class = {"architectures": [PORTABLE_CLASSES["mla"]], "model_type": "kimi_k2"}
    return config | mla_class | {"num_key_value_heads": values["num_attention_heads"]}


def _speculators_layer(values: Config) -> Config:
    layer = {"model_type": "qwen3" if values.get("qk_norm") else "llama"}
    layer |= {key: value for key, value in values.items() if key not in (*_SPECULATORS_KEYS, "qk_norm")}
    layers = values["num_hidden_layers"]
    if not (values.get("sliding_window") and type(layers) is int and layers <= _MAX_LAYERS):
        return layer
    # speculators applies the window only to the layers that layer_types marks.
    return layer | {"use_sliding_window": True, "layer_types": ["sliding_attention"] * layers}


def _speculators_config(values: Config, target: "Target") -> Config:
    return {
        **speculators_header("Eagle3DraftModel", "eagle3", DRAFT_TOKENS, target),
        "norm_before_residual": False,  # always written, because vLLM and speculators have different defaults
        **{key: value for key, value in values.items() if key in _SPECULATORS_KEYS},
        "tie_word_embeddings": False,
        LAYER_KEY: _speculators_layer(values),
    }


TRAINERS = {
    "specforge": Trainer(
        title="SpecForge",
        build_config=_standard_config,
        choose_taps=_choose_taps,
        steps=specforge_steps,
        options=("fc_norm",),
        options_on_request=("initializer_range",),
        misread_settings={
            "norm_output": "SpecForge uses norm_output to turn the final norm on or off, but the engines use it to "
            "choose the next step's input",
        },
        sglang_version=SGLANG_VERSION,
        tap_count=3,
    ),
    "speculators": Trainer(
        title="speculators",
        build_config=_speculators_config,
        choose_taps=_choose_taps,
        steps=speculators_steps,
        options=("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output", "num_hidden_layers"),
        options_on_request=(
            "sliding_window",
            "qk_norm",
            "attention_bias",
            "mlp_bias",
            "embed_requires_grad",
            "initializer_range",
        ),
        exclusive_options=("fc_norm", "norm_before_fc"),
        own_defaults={
            "norm_before_residual": True,
            "norm_before_fc": True,
            "norm_output": True,
            "sliding_window": 2048,
        },
        saves_embedding=True,
    ),
    "torchspec": Trainer(
        title="TorchSpec",
        build_config=_torchspec_config,
        choose_taps=_choose_taps,
        steps=torchspec_steps,
        options=("norm_output",),
        cautions=torchspec_cautions,
        tap_count=3,
        trains_mla=True,
        saves_embedding=True,
        full_vocabulary_reason="the target's full vocabulary, as in TorchSpec's own recipes",
    ),
}
