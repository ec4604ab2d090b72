"""Export the constraints and the tensor table of DFlash and DSpark drafts."""

from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.algorithms.dflash.algorithm import DFLASH
from eagle3_spec.algorithms.dflash.config import MUSE_VOCAB_SIZE
from eagle3_spec.algorithms.dflash.identity import DEEPSPEC_CLASS, DFLASH_CLASS, TRANSFORMERS_TYPE
from eagle3_spec.algorithms.dflash.spec import ID_OFFSETS, OPTIONS_KEY, SPECULATORS_IDS, BlockSpec
from eagle3_spec.algorithms.dflash.tensors import ALIASES
from eagle3_spec.spec.paths import dotted
from scripts.export.logic import NOT_NULL, any_of, enum, has, named, where
from scripts.export.table import FORMAT, FUSED, TYPES, defaults_by_model_type, entries

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_ID_LIST = {"uniqueItems": True, "minItems": 1}
_FLAGS = ("attention_bias", "enable_confidence_head", "confidence_head_with_markov")
_SWITCHES = (*_FLAGS, "markov", "gated", "rnn", "reduced", "same_width", "is_deepspec")


def _sets_setting(name: str) -> dict:
    return any_of(*(has(dotted(key), NOT_NULL) for key in DFLASH.settings[name].keys))


def standard_constraints() -> Iterator[dict]:
    yield named(
        "config-field",
        f"The config must set vocab_size, unless its model_type is {TRANSFORMERS_TYPE}.",
        any_of(has("vocab_size"), has("model_type", enum(TRANSFORMERS_TYPE))),
    )
    yield named(
        "mask-token", "The config must set mask_token_id, under one of its names.", _sets_setting("mask_token_id")
    )
    yield named("block-size", "The config must set block_size, under one of its names.", _sets_setting("block_size"))
    lists = (where(dotted(path), _ID_LIST) for path in ID_OFFSETS)
    yield named("layer-ids", "A list of layer ids must not be empty, and must not repeat an id.", *lists)


def speculators_constraints() -> Iterator[dict]:
    yield named("mask-token", "The config must set mask_token_id.", has("mask_token_id", NOT_NULL))
    description = "The list of layer ids must not be empty, and must not repeat an id."
    yield named("layer-ids", description, where(dotted(SPECULATORS_IDS), _ID_LIST))


def spec_with(on: set[str]) -> BlockSpec:
    """Return a tiny two-layer draft in which exactly these switches are on."""
    config = dict.fromkeys(_SIZES, 2) | {"vocab_size": 8, "model_type": "qwen3", "architectures": [DFLASH_CLASS]}
    if "is_deepspec" in on:
        config |= {"architectures": [DEEPSPEC_CLASS], "num_anchors": 1}
    return replace(
        DFLASH.parse(config),
        **{flag: flag in on for flag in _FLAGS},
        markov_rank=int("markov" in on),
        markov_head_type=next((name for name in ("gated", "rnn") if name in on), "vanilla"),
        draft_vocab_size=8 - ("reduced" in on),
        target_hidden_size=2 if "same_width" in on else 3,
    )


def _variables() -> dict:
    def in_either_place(name: str, *fallbacks: object) -> list:
        return ["or", ["key", OPTIONS_KEY, name], ["key", name], *fallbacks]

    key = "enable_confidence_head"
    is_unset = ["not", ["or", ["has", OPTIONS_KEY, key], ["has", key]]]
    by_default = ["or", ["key", OPTIONS_KEY, "confidence_head_alpha"], ["stored", "confidence_head.proj.weight"]]
    head_type = in_either_place("markov_head_type")
    return {
        **{name: ["key", name] for name in (*_SIZES, "vocab_size", "attention_bias")},
        "num_key_value_heads": ["or", ["key", "num_key_value_heads"], "num_attention_heads"],
        "head_dim": ["or", ["key", "head_dim"], ["//", "hidden_size", "num_attention_heads"]],
        "draft_vocab_size": ["or", ["key", "draft_vocab_size"], "vocab_size"],
        "target_hidden_size": ["or", ["key", "target_hidden_size"], "hidden_size"],
        "num_aux_hidden_states": ["or", *(["length", ["key", *path]] for path in ID_OFFSETS), "num_hidden_layers"],
        "markov_rank": in_either_place("markov_rank", 0),
        "markov": ["<", 0, "markov_rank"],
        **{name: ["and", head_type, ["matches", f"^{name}$", head_type]] for name in ("gated", "rnn")},
        key: in_either_place(key, ["and", is_unset, by_default]),
        "confidence_head_with_markov": in_either_place("confidence_head_with_markov"),
        "reduced": ["<", "draft_vocab_size", "vocab_size"],
        "same_width": ["==", "target_hidden_size", "hidden_size"],
        "is_deepspec": ["and", ["has", "num_anchors"], ["matches", f"^{DEEPSPEC_CLASS}$", ["key", "architectures", 0]]],
        **{name: ["stored", ending] for name, ending in FUSED.items()},
    }


def exported_table() -> dict:
    """Return the contents of schemas/dflash-tensors/v1.json."""
    return {
        "tensors_version": 1,
        "description": "The tensors of a DFlash or DSpark draft that has a standard config, as dflash/v1 describes it. "
        "For a speculators config, first move the keys of transformer_layer_config to the top level.",
        "format": {key: text for key, text in FORMAT.items() if key != "gguf_names"},
        "defaults": {"vocab_size": MUSE_VOCAB_SIZE},
        "defaults_by_model_type": defaults_by_model_type(DFLASH.model_types),
        "variables": _variables(),
        "types": TYPES,
        "optional_prefix": "model.",
        "aliases": ALIASES,
        "tensors": entries(spec_with, _SWITCHES),
    }
