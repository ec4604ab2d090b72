"""The trainers that `init` supports for DFlash and DSpark: their config formats, and the block's settings."""

from functools import partial
from typing import TYPE_CHECKING

from eagle3_spec.algorithms.dflash.config import TOP_LEVEL_KEYS
from eagle3_spec.algorithms.dflash.identity import DFLASH_CLASS, DSPARK_CLASS
from eagle3_spec.algorithms.dflash.parse import guessed_taps
from eagle3_spec.algorithms.dflash.spec import OPTIONS_KEY, SPECULATORS_IDS, as_block
from eagle3_spec.algorithms.training import Choice, Config, Reference, Trainer, speculators_header
from eagle3_spec.algorithms.training_steps import specforge_steps, speculators_steps
from eagle3_spec.algorithms.training_taps import check_taps, nearest_valid_taps, scaled_taps, taps_choice
from eagle3_spec.spec.config.fields import MAX_LAYERS
from eagle3_spec.spec.config.formats import LAYER_KEY
from eagle3_spec.spec.draft import Taps, ascending, shifted
from eagle3_spec.spec.target import TargetSpec

if TYPE_CHECKING:
    from eagle3_spec.checkpoint.target import Target

_TAPS_KEY = str(SPECULATORS_IDS[0])
_USUAL_LAYERS = 5
_USUAL_TAP_COUNT = 5
_USUAL_BLOCK_SIZES = {"dflash": 16, "dspark": 7}
_USUAL_HEADS = {
    "markov_rank": 256,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}
_CLASSES = {"dflash": DFLASH_CLASS, "dspark": DSPARK_CLASS}


def _choose_taps(
    target: TargetSpec, requested: Taps | None, reference: Reference | None, trainer: Trainer
) -> list[Choice]:
    if requested:
        taps, reason = requested, "as requested"
    elif reference and reference.spec.taps:
        taps, reason = scaled_taps(ascending(reference.spec.taps), reference, target)
    else:
        count = max(min(_USUAL_TAP_COUNT, target.layers - 1 - target.early_vision_layers), 1)
        taps = nearest_valid_taps(guessed_taps(target.layers, count), target)
        reason = "spread evenly over the target, as in SpecForge's recipes"
    check_taps(taps, target, trainer)
    return [taps_choice(_TAPS_KEY, taps, reason, target)]


def _choose_block_settings(algorithm: str, target: TargetSpec, reference: Reference | None) -> list[Choice]:
    sizes: Config = {"num_hidden_layers": _USUAL_LAYERS, "block_size": _USUAL_BLOCK_SIZES[algorithm]}
    heads: Config = _USUAL_HEADS
    sizes_reason = heads_reason = "as in SpecForge's recipes"
    if reference:
        like = as_block(reference.spec)
        sizes = {key: getattr(like, key) for key in sizes}
        sizes_reason = f"copied from {reference.name}"
        if like.markov_rank:
            heads = {key: getattr(like, key) for key in heads}
            heads_reason = sizes_reason
    head_choices = [Choice(heads, heads_reason)] if algorithm == "dspark" else []
    return [Choice(sizes, sizes_reason), *head_choices, _mask_token(target)]


def _mask_token(target: TargetSpec) -> Choice:
    """Choose the mask token. The padding token is avoided too, because its embedding can be all zeros."""
    special = target.padding_ids.union(*target.token_ids.values())
    token = next((token for token in reversed(range(target.vocab_size)) if token not in special), 0)
    reason = (
        "the last id that is not a special token. Most targets do not use that id in text. If yours does, choose an "
        "unused one with --set"
    )
    return Choice({"mask_token_id": token}, reason)


def _layer(values: Config, *other_keys: str) -> Config:
    """Return the values that describe the Qwen3 layers."""
    layers = values["num_hidden_layers"]
    has_window = bool(values.get("sliding_window"))
    layer = {"model_type": "qwen3"} | {key: value for key, value in values.items() if key not in other_keys}
    if type(layers) is not int or layers > MAX_LAYERS:  # validating the config reports this
        return layer
    layer_type = "sliding_attention" if has_window else "full_attention"
    return layer | {"use_sliding_window": has_window, "layer_types": [layer_type] * layers}


def _specforge_config(algorithm: str, values: Config, target: "Target") -> Config:
    options = {"mask_token_id": values["mask_token_id"], "target_layer_ids": list(shifted(values[_TAPS_KEY], -1))}
    if algorithm == "dspark":
        # SpecForge reads the heads' settings from dflash_config, and the engines from the top level. Both get them.
        options |= {key: values[key] for key in _USUAL_HEADS} | {"projector_type": "dspark"}
        options["attention_mode"] = "mha" if values["num_key_value_heads"] == values["num_attention_heads"] else "gqa"
    layer = _layer(values, _TAPS_KEY, "mask_token_id", "draft_vocab_size")
    own_keys = {"num_target_layers": target.spec.layers, OPTIONS_KEY: options}
    return {"architectures": [_CLASSES[algorithm]]} | layer | own_keys


def _speculators_config(algorithm: str, values: Config, target: "Target") -> Config:
    # These two are always written, because vLLM's defaults for them differ from those of speculators.
    block = {"sample_from_anchor": algorithm == "dspark", "sliding_window_non_causal": not values.get("sliding_window")}
    size = values["block_size"]
    tokens = max(size - (algorithm == "dflash"), 1) if type(size) is int else 1
    header = speculators_header(_CLASSES[algorithm], algorithm, tokens, target)
    top_level = {key: value for key, value in values.items() if key in TOP_LEVEL_KEYS}
    return header | block | top_level | {"tie_word_embeddings": False, LAYER_KEY: _layer(values, *TOP_LEVEL_KEYS)}


def trainers_for(algorithm: str) -> dict[str, Trainer]:
    """Return the trainers for dflash or dspark, by name."""
    trainer = partial(
        Trainer,
        choose_taps=_choose_taps,
        choose_own_settings=partial(_choose_block_settings, algorithm),
        own_settings=(
            "num_hidden_layers",
            "block_size",
            "mask_token_id",
            *(_USUAL_HEADS if algorithm == "dspark" else ()),
        ),
        fixed_flags=("qk_norm", "sample_from_anchor"),
        misread_settings={
            "sample_from_anchor": "init sets sample_from_anchor to true for DSpark, and to false for DFlash"
        },
        options=("attention_bias", "sliding_window"),
        options_on_request=("initializer_range",),
    )
    return {
        "specforge": trainer(
            title="SpecForge",
            build_config=partial(_specforge_config, algorithm),
            steps=specforge_steps,
            needs_full_vocabulary=True,
            full_vocabulary_reason="the target's full vocabulary, because the draft uses the target's lm_head",
        ),
        "speculators": trainer(
            title="speculators",
            build_config=partial(_speculators_config, algorithm),
            steps=speculators_steps,
            own_defaults={"sliding_window": 2048},
            full_vocabulary_reason="the target's full vocabulary, because SGLang supports no other for this algorithm",
        ),
    }
