"""How vLLM loads a DFlash or DSpark draft.

Based on vLLM's model_executor/models/qwen3_dflash.py and qwen3_dspark.py, the folders dflash and dspark in
v1/worker/gpu/spec_decode, eagle3_utils.py and configs/speculators/algos.py.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from eagle3_spec.algorithms.dflash.config import MUSE_VOCAB_SIZE, standard_config
from eagle3_spec.algorithms.dflash.formats import TRANSFORMERS
from eagle3_spec.algorithms.dflash.identity import DEEPSPEC_CLASS, DSPARK_CLASS
from eagle3_spec.algorithms.dflash.parse import windows_with_options
from eagle3_spec.algorithms.dflash.spec import (
    DSPARK_IDS,
    EAGLE_IDS,
    ID_OFFSETS,
    NESTED_IDS,
    NESTED_TAPS,
    OPTIONS_KEY,
    SPECULATORS_IDS,
    TOP_LEVEL_IDS,
    as_block,
)
from eagle3_spec.algorithms.dflash.tensors import TRANSFORMERS_ALIASES
from eagle3_spec.algorithms.eagle3.taps import default_taps
from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import ConfigEdit
from eagle3_spec.engines.config import reject_null, require_speculators_keys
from eagle3_spec.engines.dflash import BlockEngine, config_value
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import EngineFailure, Issue
from eagle3_spec.engines.vllm import CONFIG
from eagle3_spec.engines.vllm.server import VLLMServer
from eagle3_spec.spec.draft import DraftSpec, Taps, ascending, shifted
from eagle3_spec.spec.paths import lookup
from eagle3_spec.spec.tensor_names import is_rotary_cache, is_scale
from eagle3_spec.spec.tensors.table import Row
from eagle3_spec.wording import clip

_ID_PRIORITY = (EAGLE_IDS, NESTED_IDS, DSPARK_IDS, TOP_LEVEL_IDS, NESTED_TAPS)
_NON_CAUSAL_BACKENDS = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION", "ROCM_ATTN", "ROCM_AITER_FA")


class VLLMBlockDrafts(BlockEngine, VLLMServer):
    handled_keys = ("use_aux_hidden_state", "n_predict")

    def method(self, draft: Checkpoint) -> str:
        if draft.from_config.trainer_format.is_speculators:  # vLLM ignores the class name in such a config
            return "dspark" if draft.parsed.data.get("speculators_model_type") == "dspark" else "dflash"
        return super().method(draft)

    def build(self, draft: Checkpoint, flags: Flags) -> DraftSpec:
        if draft.from_config.trainer_format.is_speculators:
            _check_speculators_config(draft)
        else:
            self.require_known_class(draft)
            _check_standard_config(draft)
        if self.method(draft) == "dspark" and config_value(draft, "markov_rank") is None:
            raise EngineFailure("crashes because the config has no top-level markov_rank", path=("markov_rank",))
        spec = self.build_block_draft(draft)
        if spec.mask_token_id is None:
            raise EngineFailure("crashes because the config has no mask_token_id", path=spec.path_of("mask_token_id"))
        if "vocab_size" in spec.defaulted and spec.vocab_size != MUSE_VOCAB_SIZE:
            reason = f"crashes because the config has no vocab_size, and the default of {MUSE_VOCAB_SIZE:,} is wrong"
            raise EngineFailure(reason, path=("vocab_size",))
        return spec.with_tap_count(len(_listed_taps(draft)) or spec.num_hidden_layers)

    def block_settings(self, draft: Checkpoint) -> dict[str, Any]:
        value = partial(config_value, draft)
        spec = draft.from_config
        is_speculators = spec.trainer_format.is_speculators
        is_dspark = self.method(draft) == "dspark"
        windows = windows_with_options(standard_config(draft.parsed))
        causal = value(
            "is_causal", "dflash_config.causal", default=False if spec.trainer_format is TRANSFORMERS else None
        )
        if causal is None and is_speculators and not is_dspark:
            # vLLM applies this key to the full-attention layers too.
            causal = not value("sliding_window_non_causal", default=True)
        layer_types = enumerate(standard_config(draft.parsed).layer_types or ())
        sliding = tuple(index for index, name in layer_types if name == "sliding_attention")
        anchor_keys = (
            ("sample_from_anchor",) if is_dspark else ("dflash_config.sample_from_anchor", "sample_from_anchor")
        )
        return {
            "windows": windows,
            "causal_layers": sliding if causal is None else tuple(range(spec.num_hidden_layers) if causal else ()),
            "mask_token_id": value("dflash_config.mask_token_id", "mask_token_id", "dspark_noise_token_id"),
            "sample_from_anchor": value(*anchor_keys, default=is_dspark and not is_speculators),
            "is_neox_style": value("is_neox_style", default=True),
            "markov_rank": value("markov_rank", default=0) if is_dspark else 0,
            "markov_head_type": "vanilla",
            "enable_confidence_head": is_dspark and value("enable_confidence_head", default=False),
            "confidence_head_with_markov": value("confidence_head_with_markov", default=False),
        }

    def parameters(self, draft: Checkpoint, in_engine: DraftSpec) -> dict[str, Row]:
        table = super().parameters(draft, in_engine)
        if in_engine.draft_vocab_size == (draft.target or in_engine).vocab_size:
            del table["d2t"]
        return table

    def parameter_for(self, stored: str, in_engine: DraftSpec, parameters: dict[str, Row]) -> str | None:
        name = stored
        for alias, replacement in TRANSFORMERS_ALIASES.items():
            name = name.replace(alias, replacement)
        if name in parameters:
            return name
        is_unused_head = "confidence_head" in name and as_block(in_engine).markov_rank
        if "t2d" in name or is_unused_head or is_rotary_cache(name) or (is_scale(name) and in_engine.quantised):
            return None
        if name.startswith("markov_head.") and as_block(in_engine).markov_rank:
            raise EngineFailure(f"supports only the vanilla Markov head, and crashes on {clip(stored)}")
        if name == "d2t":
            raise EngineFailure("crashes on d2t, because it expects no vocabulary map in a full-vocabulary draft")
        if name.endswith("_proj.bias") and name.removesuffix("bias") + "weight" in parameters:
            return None
        raise EngineFailure(f"crashes on the unexpected tensor {clip(stored)}")

    def target_tensor_for(self, name: str, draft: Checkpoint, in_engine: DraftSpec, is_stored: bool) -> str | None:
        keeps_head = (
            name == "lm_head.weight" and self.method(draft) == "dflash" and config_value(draft, "has_own_lm_head")
        )
        return None if is_stored or keeps_head else name

    def taps(self, draft: Checkpoint, flags: Flags) -> Taps | None:
        if (taps := _listed_taps(draft)) or draft.target is None:
            return ascending(taps) or None
        return shifted(default_taps(draft.target), self.release.capture(draft.target.architecture).default_shift)

    def other_issues(self, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> Iterator[Issue]:
        yield from super().other_issues(draft, in_engine, flags)
        spec = as_block(draft.from_config)
        tokens = flags.draft_tokens or self._tokens_from_config(draft, flags)
        yield from self.block_issues(
            draft, tokens, f'Set "num_speculative_tokens" in {CONFIG} to {spec.default_draft_tokens}.'
        )
        if len(as_block(in_engine).causal_layers) < spec.num_hidden_layers:
            yield from _non_causal_issues(flags)

    def _tokens_from_config(self, draft: Checkpoint, flags: Flags) -> int | None:
        """Return the number of tokens that vLLM drafts if the command does not set it."""
        tokens = lookup(draft.parsed.data, ("speculators_config", "proposal_methods", 0, "speculative_tokens"))
        if type(tokens) is int and flags.serves_draft_alone:
            return tokens
        return config_value(draft, "block_size", "dspark_block_size") if self.method(draft) == "dspark" else None

    def has_default_draft_tokens(self, draft: Checkpoint, flags: Flags) -> bool:
        return super().has_default_draft_tokens(draft, flags) or self._tokens_from_config(draft, flags) is not None

    def required_config_edits(self, draft: Checkpoint, taps: Taps | None) -> Iterator[ConfigEdit]:
        spec = as_block(draft.from_weights)
        if spec.markov_rank and spec.markov_head_type != "vanilla":
            raise EngineFailure(
                f"supports only the vanilla Markov head, and this draft has the {spec.markov_head_type} head"
            )
        yield from super().required_config_edits(draft, taps)
        if _is_taken_for_deepseek(draft):
            yield ("architectures",), [DEEPSPEC_CLASS], f"vLLM treats {DSPARK_CLASS} as a DeepSeek-V4 draft"
        if "vocab_size" in spec.defaulted and spec.vocab_size != MUSE_VOCAB_SIZE:
            yield ("vocab_size",), spec.vocab_size, f"from the target, because vLLM's default is {MUSE_VOCAB_SIZE:,}"


def _listed_taps(draft: Checkpoint) -> Taps:
    spec = draft.from_config
    paths = (SPECULATORS_IDS,) if spec.trainer_format.is_speculators else _ID_PRIORITY
    return next((shifted(spec.ids[path], ID_OFFSETS[path]) for path in paths if path in spec.ids), ())


def _is_taken_for_deepseek(draft: Checkpoint) -> bool:
    spec = draft.from_config
    return spec.architecture == DSPARK_CLASS and spec.model_type != "qwen3" and not spec.trainer_format.is_speculators


def _check_standard_config(draft: Checkpoint) -> None:
    reject_null(draft, OPTIONS_KEY)
    if lookup(draft.parsed.data, (OPTIONS_KEY, "mask_token_id")) is None:
        raise EngineFailure(f"crashes because {OPTIONS_KEY}.mask_token_id is null", path=(OPTIONS_KEY, "mask_token_id"))
    if _is_taken_for_deepseek(draft):
        reason = f"treats {DSPARK_CLASS} as a DeepSeek-V4 draft, unless its model_type is qwen3"
        raise EngineFailure(reason, path=("architectures",))


def _check_speculators_config(draft: Checkpoint) -> None:
    require_speculators_keys(draft, "hidden_act", "rms_norm_eps", "num_key_value_heads", "max_position_embeddings")
    if not draft.from_config.ids:
        raise EngineFailure(f"crashes because the config has no {SPECULATORS_IDS[0]}", path=SPECULATORS_IDS)


def _non_causal_issues(flags: Flags) -> Iterator[Issue]:
    """Check the flags for a draft whose block attends in both directions, which not every kernel supports."""
    if flags.draft_backend not in (None, *_NON_CAUSAL_BACKENDS):
        reason = f"may reject the attention backend {flags.draft_backend} for a block that is not causal"
        yield Issue("unknown", reason, fix=f'Remove "attention_backend" from {CONFIG}.')
