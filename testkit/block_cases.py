"""The DFlash and DSpark drafts that `make conformance` loads in the real engines.

Most are generated: every trainer format with every setting that its trainer supports. The others are damaged copies.
"""

from collections.abc import Callable
from dataclasses import dataclass

from eagle3_spec.spec.paths import ABSENT
from testkit import ROOT
from testkit.block_drafts import CONFIGS, HEADS, MASK_TOKEN, BlockDraft, sliding_window

ANSWERS = ROOT / "tests/data/block-answers"
"""The folder in which `make conformance` stores what the real engines did with each case."""


@dataclass(frozen=True)
class BlockCase:
    trained: BlockDraft
    """The draft as it was trained. Its outputs are the reference."""
    change: Callable[[BlockDraft], BlockDraft] = lambda draft: draft
    """What happened to its files afterwards."""

    @property
    def published(self) -> BlockDraft:
        return self.change(self.trained)


_FULL = ["full_attention"] * 2
_MIXED = ["sliding_attention", "full_attention"]
_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 2048}
# The settings that belong to the decoder layer, and so are nested in a speculators config.
_LAYER_SETTINGS = {
    "usual": {},
    "one layer": {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
    "full attention": {"layer_types": _FULL},
    "mixed layers": {"layer_types": _MIXED, **sliding_window(2048)},
    "small window": {"layer_types": ["sliding_attention"] * 2, **sliding_window(5)},
    "attention_bias": {"attention_bias": True},
    "rms_norm_eps": {"rms_norm_eps": 0.3},
    "rope_theta": {"rope_parameters.rope_theta": 100.0},
    "yarn": {"rope_parameters": _YARN},
    "partial rotary": {"partial_rotary_factor": 0.5},
    "short context": {"max_position_embeddings": 512},
    "tied embeddings": {"tie_word_embeddings": True},
    "wide heads": {"head_dim": 32},
    "llama config": {"model_type": "llama"},
    "gelu": {"hidden_act": "gelu"},
}
_HEAD_SETTINGS = {
    "gated head": {"markov_head_type": "gated"},
    "rnn head": {"markov_head_type": "rnn"},
    "no confidence head": {"enable_confidence_head": False},
    "confidence without markov": {"confidence_head_with_markov": False},
    "no markov head": {"markov_rank": 0, "confidence_head_with_markov": False},
}
_SPECULATORS_SETTINGS = {
    "non-causal window": {"sliding_window_non_causal": True},
    "reduced vocabulary": {"draft_vocab_size": 64},
    "default class": {"architectures": ["DSparkSpeculator"]},
    "first and last tap": {"aux_hidden_state_layer_ids": [0, 6, 12]},
    "unsorted taps": {"aux_hidden_state_layer_ids": [10, 2, 6]},
}
_STANDARD_SETTINGS = {
    "is_causal": {"is_causal": True},
    "non-causal window": {"is_causal": False, "layer_types": _MIXED, **sliding_window(5)},
    "nested causal": {"dflash_config.causal": True},
    "causal_head": {"dflash_config.causal_head": True},
    "use_swa": {"dflash_config.use_swa": True, "dflash_config.swa_window_size": 5},
    "is_neox_style": {"is_neox_style": False},
    "rope_is_neox_style": {"rope_is_neox_style": False},
    "float16": {"dtype": "float16"},
}


def _nested(prefix: str, settings: dict[str, dict]) -> dict[str, dict]:
    return {name: {prefix + key: value for key, value in changes.items()} for name, changes in settings.items()}


def _settings_of(trainer_format: str) -> dict[str, dict]:
    trainer, algorithm = trainer_format.split("-")
    settings = _nested("transformer_layer_config." * (trainer == "speculators"), _LAYER_SETTINGS)
    if algorithm == "dspark":
        settings |= _nested("dflash_config." * (trainer == "specforge"), _HEAD_SETTINGS)
    if trainer == "speculators":
        tokens = {"speculators_config.proposal_methods": [{"speculative_tokens": 5}]}
        return settings | _SPECULATORS_SETTINGS | {"other rows": {"sample_from_anchor": algorithm != "dspark"} | tokens}
    if trainer == "specforge":
        settings |= _STANDARD_SETTINGS | {"other rows": {"sample_from_anchor": algorithm != "dspark"}}
    if trainer == "transformers":  # its class has its own model_type, and no biases
        del settings["llama config"], settings["attention_bias"]
        return {name: changes | {"vocab_size": 256} for name, changes in settings.items()} | {"no vocab_size": {}}
    return settings


def _edit(changes: dict) -> Callable[[BlockDraft], BlockDraft]:
    return lambda draft: draft.edited(changes)


def _tensors(changes: dict) -> Callable[[BlockDraft], BlockDraft]:
    return lambda draft: draft.with_tensors(changes)


_NO_IDS = {"dflash_config.target_layer_ids": ABSENT}
_NO_MASK = {"dflash_config.mask_token_id": ABSENT}
# These changes apply to a standard config of either algorithm.
_DAMAGE = {
    "no ids": _edit(_NO_IDS),
    "top-level ids": _edit(_NO_IDS | {"target_layer_ids": [1, 5, 9]}),
    "dspark_target_layer_ids": _edit(_NO_IDS | {"dspark_target_layer_ids": [1, 5, 9]}),
    "only eagle ids": _edit(_NO_IDS | {"eagle_aux_hidden_state_layer_ids": [2, 6, 10]}),
    "only layer_ids": _edit(_NO_IDS | {"dflash_config.layer_ids": [2, 6, 10]}),
    "only speculators' ids": _edit(_NO_IDS | {"aux_hidden_state_layer_ids": [2, 6, 10]}),
    "eagle ids without the offset": _edit({"eagle_aux_hidden_state_layer_ids": [1, 5, 9]}),
    "too few ids": _edit({"dflash_config.target_layer_ids": [1, 5]}),
    "repeated id": _edit({"dflash_config.target_layer_ids": [1, 5, 5]}),
    "id past the target": _edit({"dflash_config.target_layer_ids": [1, 5, 12]}),
    "small num_target_layers": _edit({"num_target_layers": 8}),
    "large num_target_layers": _edit({"num_target_layers": 36}),
    "no mask token": _edit(_NO_MASK),
    "null mask token": _edit({"dflash_config.mask_token_id": None, "mask_token_id": MASK_TOKEN}),
    "top-level mask token": _edit(_NO_MASK | {"mask_token_id": MASK_TOKEN}),
    "noise token": _edit(_NO_MASK | {"dspark_noise_token_id": MASK_TOKEN}),
    "mask token past the vocabulary": _edit({"dflash_config.mask_token_id": 300}),
    "nested block size": _edit({"block_size": ABSENT, "dflash_config.block_size": 6}),
    "the target's class": _edit({"architectures": ["Qwen3ForCausalLM"]}),
    "fewer layers": _edit({"num_hidden_layers": 1, "layer_types": ["full_attention"]}),
    "smaller MLP": _edit({"intermediate_size": 64}),
    "larger MLP": _edit({"intermediate_size": 128}),
    "has_own_lm_head without one": _edit({"has_own_lm_head": True}),
    "missing matrix": _tensors({"layers.1.mlp.down_proj.weight": ABSENT}),
    "missing norm": _tensors({"hidden_norm.weight": ABSENT}),
    "stray counter": lambda draft: draft.with_tensors({"step": draft.tensors["norm.weight"][:1].long()}),
    "prefix model.": lambda draft: draft.prefixed("model."),
    "prefix module.": lambda draft: draft.prefixed("module."),
}
_DSPARK_DAMAGE = {
    "missing markov matrix": _tensors({"markov_head.markov_w2.weight": ABSENT}),
    "missing confidence head": _tensors({"confidence_head.proj.weight": ABSENT, "confidence_head.proj.bias": ABSENT}),
    "prefix logit_head.": lambda draft: draft.prefixed("logit_head.", only="_head."),
    "no markov_head_type": _edit({"markov_head_type": ABSENT, "dflash_config.markov_head_type": ABSENT}),
    "no markov_rank": _edit({"markov_rank": ABSENT, "dflash_config.markov_rank": ABSENT}),
    "DFlash's class": _edit({"architectures": ["DFlashDraftModel"]}),
}


def _cases() -> dict[str, BlockCase]:
    cases = {
        f"{trainer_format}, {name}": BlockCase(BlockDraft.of(trainer_format, changes))
        for trainer_format in CONFIGS
        for name, changes in _settings_of(trainer_format).items()
    }
    dflash = BlockDraft.of("specforge-dflash")
    dspark = BlockDraft.of("specforge-dspark", HEADS)  # with the heads' keys at the top level too
    cases |= {f"dflash, {name}": BlockCase(dflash, change) for name, change in _DAMAGE.items()}
    cases |= {f"dspark, {name}": BlockCase(dspark, change) for name, change in (_DAMAGE | _DSPARK_DAMAGE).items()}
    for name, draft in {"dflash": dflash, "dspark": dspark}.items():
        own_head = draft.with_tensors({"lm_head.weight": (256, 64)})
        cases[f"{name}, own lm_head"] = BlockCase(own_head)
        cases[f"{name}, has_own_lm_head"] = BlockCase(own_head.edited({"has_own_lm_head": True}))
        cases[f"{name}, own embedding"] = BlockCase(draft.with_tensors({"embed_tokens.weight": (256, 64)}))
        for label, ids in {"unsorted ids": [9, 1, 5], "first id": [-1, 5, 9], "last id": [1, 5, 11]}.items():
            cases[f"{name}, {label}"] = BlockCase(draft.edited({"dflash_config.target_layer_ids": ids}))
        reduced = BlockDraft.of(f"speculators-{name}", {"draft_vocab_size": 64})
        cases[f"speculators-{name}, missing d2t"] = BlockCase(reduced, _tensors({"d2t": ABSENT}))
        speculators = BlockDraft.of(f"speculators-{name}")
        for key in ("sample_from_anchor", "sliding_window_non_causal", "mask_token_id", "aux_hidden_state_layer_ids"):
            cases[f"speculators-{name}, no {key}"] = BlockCase(speculators, _edit({key: ABSENT}))
    for label, ids in {"right": [1, 9], "wrong": [3, 8]}.items():  # SGLang guesses the ids 1 and 9
        two_taps = BlockDraft.of("specforge-dflash", {"dflash_config.target_layer_ids": ids})
        cases[f"dflash, no ids and a {label} guess"] = BlockCase(two_taps, _edit(_NO_IDS))
    return cases


BLOCK_CASES = _cases()
