"""How SGLang loads a DFlash or DSpark draft.

Based on SGLang's srt/models/dflash.py and dspark.py, speculative/dflash_utils.py, dspark_config.py,
configs/speculators.py and arg_groups/speculative_hook.py.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from eagle3_spec.algorithms.dflash.config import standard_config
from eagle3_spec.algorithms.dflash.formats import TRANSFORMERS
from eagle3_spec.algorithms.dflash.identity import DSPARK_CLASS
from eagle3_spec.algorithms.dflash.parse import guessed_taps
from eagle3_spec.algorithms.dflash.spec import (
    DSPARK_IDS,
    NESTED_IDS,
    OPTIONS_KEY,
    SPECULATORS_IDS,
    TOP_LEVEL_IDS,
    as_block,
)
from eagle3_spec.algorithms.dflash.tensors import TRANSFORMERS_ALIASES
from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import ConfigEdit, WrongShapeAction
from eagle3_spec.engines.config import reject_speculators_config
from eagle3_spec.engines.dflash import BlockEngine, config_value
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import EngineFailure, Issue
from eagle3_spec.engines.sglang import ALGORITHM, BLOCK_SIZE_FLAGS, DRAFT, TOKENS, WINDOW
from eagle3_spec.engines.sglang.server import SGLangServer
from eagle3_spec.spec.draft import DraftSpec, Taps, ascending, shifted
from eagle3_spec.spec.normalise import QWEN_TYPES, configured_windows
from eagle3_spec.spec.paths import lookup
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import HEAD, Row
from eagle3_spec.wording import clip, flag, show

_DEFAULT_BLOCK_SIZES = {"dflash": 16, "dspark": 7}


class SGLangBlockDrafts(BlockEngine, SGLangServer):
    handled_keys = ("attention_value_scale", "output_multiplier")
    # Older releases cannot load a speculators config, and the newest can only in some cases.
    prefers_standard_config = True

    def build(self, draft: Checkpoint, flags: Flags) -> DraftSpec:
        if draft.from_config.trainer_format.is_speculators:
            _check_speculators_config(draft)
        self.require_known_class(draft)
        self._check_layer_ids(draft)
        if self.method(draft) == "dspark":
            _check_markov_keys(draft)
        if "sliding_attention" in config_value(draft, "layer_types", default=()) and not _windows(draft):
            raise EngineFailure("needs sliding_window for a sliding_attention layer", path=("layer_types",))
        spec = self.build_block_draft(draft)
        if spec.mask_token_id is None:
            if self.method(draft) == "dspark":
                raise EngineFailure(
                    "crashes because the config has no mask_token_id", path=spec.path_of("mask_token_id")
                )
            # SGLang may happen to choose the trained token. `other_issues` reports the doubt.
            spec = spec.with_value("mask_token_id", as_block(draft.from_config).mask_token_id)
        spec = spec.with_value("target_hidden_size", spec.hidden_size)
        # SGLang always drafts from the target's whole vocabulary.
        spec = spec.with_value("draft_vocab_size", spec.vocab_size)
        return spec.with_tap_count(len(_listed_ids(draft, with_dspark_key=False)) or spec.num_hidden_layers)

    def _check_layer_ids(self, draft: Checkpoint) -> None:
        spec = draft.from_config
        ids = _listed_ids(draft, with_dspark_key=False)
        stated = config_value(draft, "dflash_config.num_target_layers", "num_target_layers")
        limits = [layers for layers in (stated, draft.target.layers if draft.target else None) if layers]
        if outside := [index for index in ids if index < 0 or index >= min(limits, default=index + 1)]:
            reason = f"rejects the layer id {outside[0]}, which is not the index of one of the target's layers"
            raise EngineFailure(reason, path=spec.taps_path)
        if not ids and spec.num_hidden_layers > 1 and min([stated or spec.num_hidden_layers, *limits]) < 4:
            raise EngineFailure("finds no target_layer_ids, and cannot guess them for this draft", path=spec.taps_path)

    def block_settings(self, draft: Checkpoint) -> dict[str, Any]:
        value = partial(config_value, draft)
        spec = draft.from_config
        is_dspark = self.method(draft) == "dspark"
        windows = _windows(draft)
        # SGLang reads is_causal only for a config with layer_types, which Qwen's config classes derive by themselves.
        has_layer_types = value("layer_types") or spec.model_type in QWEN_TYPES
        causal = value("is_causal", default=False if spec.trainer_format is TRANSFORMERS else None)
        causal_layers = tuple(windows) if causal is None else tuple(range(spec.num_hidden_layers) if causal else ())
        # A null in dflash_config hides the top-level key from SGLang.
        is_hidden = lookup(draft.parsed.data, (OPTIONS_KEY, "mask_token_id")) is None
        mask_keys = () if is_hidden else ("dflash_config.mask_token_id", "mask_token_id")
        return {
            "windows": windows,
            "causal_layers": causal_layers if has_layer_types else (),
            "mask_token_id": value("dspark_noise_token_id", *mask_keys) if is_dspark else value(*mask_keys),
            "sample_from_anchor": is_dspark and value("sample_from_anchor", default=True),
            "is_neox_style": value("rope_is_neox_style", "is_neox_style", default=True),
            "markov_rank": value("markov_rank", default=0) if is_dspark else 0,
            "markov_head_type": value("markov_head_type", default="vanilla"),
            # These two take effect only with ragged verification, which is off by default.
            "enable_confidence_head": is_dspark and value("enable_confidence_head", default=True),
            "confidence_head_with_markov": value("confidence_head_with_markov", default=is_dspark),
        }

    def parameters(self, draft: Checkpoint, in_engine: DraftSpec) -> dict[str, Row]:
        table = super().parameters(draft, in_engine)
        return {name: row for name, row in table.items() if row.role not in ("confidence", "map")}

    def parameter_for(self, stored: str, in_engine: DraftSpec, parameters: dict[str, Row]) -> str | None:
        name = stored.removeprefix("model.")
        for alias, replacement in TRANSFORMERS_ALIASES.items():
            name = stored.replace(alias, replacement) if stored.startswith(alias) else name
        if stored.startswith("markov_head.") and as_block(in_engine).markov_rank and name not in parameters:
            raise EngineFailure(f"crashes on {clip(stored)}, which is not part of the Markov head that it builds")
        return name if name in parameters else None

    def on_wrong_shape(self, row: Row, tensor: StoredTensor) -> WrongShapeAction:
        if row.role in ("embedding", "head"):  # SGLang skips these, unless the config has has_own_lm_head
            return "loads as is"
        is_padded = row.excess(tensor.shape) < 0 and row.role in ("mlp", "output")
        return "pads" if is_padded else super().on_wrong_shape(row, tensor)

    def target_tensor_for(self, name: str, draft: Checkpoint, in_engine: DraftSpec, is_stored: bool) -> str | None:
        if name != HEAD or not config_value(draft, "has_own_lm_head"):
            return name
        if not is_stored or self.method(draft) == "dspark" or draft.from_weights.has_reduced_vocab:
            raise EngineFailure(
                "cannot load this draft's lm_head, although has_own_lm_head is true", path=("has_own_lm_head",)
            )
        return None

    def taps(self, draft: Checkpoint, flags: Flags) -> Taps | None:
        if ids := _listed_ids(draft, with_dspark_key=self.method(draft) == "dspark"):
            return ascending(shifted(ids))
        return guessed_taps(draft.target.layers, draft.from_config.num_hidden_layers) if draft.target else None

    def other_issues(self, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> Iterator[Issue]:
        if draft.from_weights.has_reduced_vocab:
            effect = "crashes on" if as_block(in_engine).markov_rank else "ignores the lm_head and d2t of"
            reason = f"{effect} a draft with a reduced vocabulary, because it always uses the target's whole lm_head"
            yield Issue("fails" if effect == "crashes on" else "degrades", reason, path=("draft_vocab_size",))
        yield from super().other_issues(draft, in_engine, flags)
        method = self.method(draft)
        keys = ("dspark_block_size",) * (method == "dspark") + ("dflash_config.block_size", "block_size")
        block_size = config_value(draft, *keys)
        tokens = flags.draft_tokens or (block_size or _DEFAULT_BLOCK_SIZES[method]) - (method == "dflash")
        right_flag = " to ".join(self._block_size_flag(method, draft.from_config.default_draft_tokens))
        fix = f"Remove {TOKENS}, and set {right_flag}." if flags.verified_tokens else f"Set {right_flag}."
        if method == "dspark" and flags.verified_tokens and not flags.draft_tokens:
            if block_size not in (None, flags.verified_tokens - 1):
                reason = f"rejects a {TOKENS} that is not the config's block_size plus one"
                yield Issue("fails", reason, fix=fix)
            tokens = flags.verified_tokens - 1
        yield from self.block_issues(draft, tokens, fix)
        if self.block_settings(draft)["mask_token_id"] is None:
            reason = (
                "finds no mask_token_id, and uses the tokenizer's <|MASK|> or a new token, which may be the wrong one"
            )
            yield Issue("unknown", reason, path=in_engine.path_of("mask_token_id"))
        if flags.window:
            reason = f"limits the draft's context to {flags.window:,} positions, which has not been tested"
            yield Issue("unknown", reason, fix=f"Remove {WINDOW}.")

    def _block_size_flag(self, method: str, draft_tokens: int) -> list[str]:
        """Return the flag for this number of draft tokens. DFlash's flag also counts the anchor."""
        return flag(BLOCK_SIZE_FLAGS[method], draft_tokens + (method == "dflash"))

    def speculative_flags(self, draft_path: str | None, flags: Flags) -> list[str]:
        assert flags.method
        assert flags.draft_tokens
        block_size = self._block_size_flag(flags.method, flags.draft_tokens)
        return [ALGORITHM, flags.method.upper(), *flag(DRAFT, draft_path), *block_size]

    def window_for_flag(self, draft: Checkpoint) -> int | None:
        return None  # SGLang reads the window from the config

    def window_fix(self, draft: Checkpoint) -> str | None:
        return None

    def required_config_edits(self, draft: Checkpoint, taps: Taps | None) -> Iterator[ConfigEdit]:
        spec = as_block(draft.from_weights)
        if spec.has_reduced_vocab:
            raise EngineFailure(f"cannot serve {spec.algorithm.a_draft} with a reduced vocabulary")
        if spec.sample_from_anchor and not spec.markov_rank:
            raise EngineFailure("supports sample_from_anchor only in a draft with a Markov head")
        yield from super().required_config_edits(draft, taps)
        if spec.trainer_format.is_speculators:
            return
        if spec.markov_rank and not config_value(draft, "markov_head_type", "dflash_config.markov_head_type"):
            yield ("markov_head_type",), spec.markov_head_type, "SGLang has no default for this key"
        if (spec.windows and not _windows(draft)) or (spec.causal_layers and not config_value(draft, "layer_types")):
            layers = range(spec.num_hidden_layers)
            layer_types = [f"{'sliding' if layer in spec.windows else 'full'}_attention" for layer in layers]
            yield ("layer_types",), layer_types, "SGLang reads each layer's kind of attention from this key"
            if spec.windows:
                why = "SGLang reads the sliding window from this key"
                yield ("sliding_window",), next(iter(spec.windows.values())), why
                yield ("use_sliding_window",), True, why
                yield ("is_causal",), bool(spec.causal_layers), "so that the block's attention stays as it was trained"
        is_frozen = spec.has_frozen_shared_tensors or not draft.has_layout or HEAD not in draft.layout.tensors
        if not is_frozen and not spec.markov_rank and not ((same := draft.similarity(HEAD)) and same.same):
            yield ("has_own_lm_head",), True, "otherwise SGLang uses the target's lm_head"


def _listed_ids(draft: Checkpoint, with_dspark_key: bool) -> Taps:
    """Return the layer ids that SGLang reads. It ignores dspark_target_layer_ids when it computes fc's size."""
    ids = draft.from_config.ids
    if draft.from_config.trainer_format.is_speculators:
        return shifted(ids.get(SPECULATORS_IDS, ()), -1)
    paths = (DSPARK_IDS, NESTED_IDS, TOP_LEVEL_IDS) if with_dspark_key else (NESTED_IDS, TOP_LEVEL_IDS)
    return next((ids[path] for path in paths if path in ids), ())


def _windows(draft: Checkpoint) -> dict[int, int]:
    config = standard_config(draft.parsed)
    if not (config.layer_types or config.model_type in QWEN_TYPES):
        return {}
    sliding = [index for index, name in enumerate(config.layer_types or ()) if name == "sliding_attention"]
    size = config_value(draft, "dflash_config.use_swa") and config_value(draft, "dflash_config.swa_window_size")
    return configured_windows(config) or (dict.fromkeys(sliding, size) if size else {})


def _check_markov_keys(draft: Checkpoint) -> None:
    if not config_value(draft, "markov_rank"):
        raise EngineFailure("needs a top-level markov_rank above 0 for a DSpark class", path=("markov_rank",))
    has_type = config_value(draft, "markov_head_type", "dflash_config.markov_head_type")
    if not (
        has_type
        or config_value(draft, "dspark_block_size", "dspark_noise_token_id", "dspark_target_layer_ids") is not None
    ):
        raise EngineFailure("crashes because the config has no markov_head_type", path=("markov_head_type",))


def _check_speculators_config(draft: Checkpoint) -> None:
    """SGLang loads only one kind of speculators config: a DSpark draft with Qwen3 layers and the full vocabulary."""
    spec = draft.from_config
    if draft.parsed.data.get("speculators_model_type") != "dspark":
        reject_speculators_config(draft)
    if spec.has_reduced_vocab:
        raise EngineFailure("does not support a reduced draft vocabulary", path=("draft_vocab_size",))
    ids = spec.ids.get(SPECULATORS_IDS, ())
    requirements = {
        f"architectures is {show([DSPARK_CLASS])}": draft.parsed.data.get("architectures") == [DSPARK_CLASS],
        "its model_type is qwen3": draft.parsed.has_key("model_type") and spec.model_type == "qwen3",
        "its layer ids are above 0 and in ascending order": bool(ids) and ids == ascending(ids) and ids[0] > 0,
        **{f"it sets {key}": config_value(draft, key) is not None for key in ("block_size", "mask_token_id")},
    }
    if unmet := [requirement for requirement, is_met in requirements.items() if not is_met]:
        raise EngineFailure(f"loads a speculators config only if {unmet[0]}", path=("speculators_config",))
