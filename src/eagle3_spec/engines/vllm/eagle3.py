"""How vLLM reads a draft: model_executor/models/*_eagle3.py, eagle3_utils.py and configs/speculators."""

import re
from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.algorithms.eagle3.config import standard_config
from eagle3_spec.algorithms.eagle3.spec import EAGLE_CONFIG_IDS, IDS_KEY, TOP_LEVEL_IDS, as_eagle3
from eagle3_spec.algorithms.eagle3.taps import aux_count_in_engine
from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import ConfigEdit
from eagle3_spec.engines.config import nulls, parsed_spec, refuse_null
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import EngineFailure, Issue
from eagle3_spec.engines.quantised import (
    ignore_key,
    ignored_modules,
    is_quantised,
    matrices_if_quantised,
    quantisation_issues,
)
from eagle3_spec.engines.rope import llama_rope, mla_rope, parsed_rope, with_options
from eagle3_spec.engines.vllm.context import served_context
from eagle3_spec.engines.vllm.server import VLLMServer
from eagle3_spec.spec.draft import DraftSpec, Taps, ascending
from eagle3_spec.spec.normalise import QWEN_TYPES
from eagle3_spec.spec.paths import ABSENT, ConfigPath
from eagle3_spec.spec.rope import Rope
from eagle3_spec.spec.settings import DEFAULT_THETA
from eagle3_spec.spec.tensor_names import is_rotary_cache, is_scale
from eagle3_spec.spec.tensors.table import EMBEDDING, FC, HEAD, Row
from eagle3_spec.wording import clip, show

# In the speculators layout, no config class fills in the Llama defaults for these.
_NO_DEFAULTS = ("hidden_act", "rms_norm_eps")
_FC_MODULE = "model.fc"
_STACKED = re.compile(r"(gate|up|q_a)_proj|kv_a_proj_with_mqa")


class VLLM(VLLMServer):
    algorithm = "eagle3"
    handled_keys = (*VLLMServer.handled_keys, "num_aux_layers", "target_layer_count")

    @property
    def ids_path(self) -> ConfigPath | None:
        return TOP_LEVEL_IDS if self.has("aux-ids") else None

    def layer_kind(self, architecture: str) -> str | None:
        is_marked = architecture.startswith("Eagle3") or architecture.endswith("Eagle3")
        return super().layer_kind(architecture if is_marked else f"Eagle3{architecture}")

    def build(self, draft: Checkpoint, flags: Flags) -> DraftSpec:
        config, nested, name = (
            draft.parsed.flat,
            draft.from_weights.trainer_format.nested,
            draft.from_config.architecture,
        )
        if (kind := self._nested_layer_kind(draft) if nested else self.layer_kind(name)) is None:
            raise EngineFailure(f"has no EAGLE-3 draft class {clip(name)}", "class", ("architectures",))
        self._refuse_config(draft, kind)
        spec = parsed_spec(self.release, draft, kind, self._rope(draft, kind, flags))
        has_layer_types = config.layer_types or (spec.model_type in QWEN_TYPES and not nested)
        is_default_on = nested and not draft.parsed.has_key("norm_before_residual")
        return replace(
            as_eagle3(spec),
            norm_before_residual=as_eagle3(spec).norm_before_residual or is_default_on,
            num_aux_hidden_states=self._aux_count(draft, kind),
            num_hidden_layers=spec.num_hidden_layers if self.release.reads(kind, "num_hidden_layers") else 1,
            windows=spec.windows if has_layer_types else {},
        )

    def _rope(self, draft: Checkpoint, kind: str, flags: Flags) -> Rope:
        rope, path = parsed_rope(self.release, draft, kind), draft.from_weights.path_of("rope_scaling")
        if kind != "mla":
            rope = llama_rope(self.release, rope, draft.from_config.rotary_width)
            is_long = served_context(self.release, draft, flags.context) > rope.original_length
            if rope.kind == "longrope" and is_long and self.has("long-rope-throughout"):
                return with_options(rope, {"long_factor"}, short_factor=rope.options.long_factor)
            return rope
        # In some releases the class builds its RoPE from rope_scaling alone, and takes that for YaRN.
        if self.release.reads(kind, "rope_scaling"):
            if self.release.transformers == 4 and not draft.parsed.flat.rope_scaling:
                return mla_rope(replace(rope, kind="default", theta=DEFAULT_THETA, share=1.0))
            if rope.kind == "default":  # transformers 5 gives every config a rope_scaling
                raise EngineFailure("crashes on an MLA draft without YaRN", path=path)
        if rope.kind in ("linear", "dynamic") and not rope.options.original_max_position_embeddings:
            raise EngineFailure(f"crashes on an MLA draft with the RoPE type {rope.kind}", path=path)
        is_unscaled = rope.options.attention_factor == 1 and self.has("unscaled-mla-yarn")
        return mla_rope(rope, not is_unscaled)

    def _refuse_config(self, draft: Checkpoint, kind: str) -> None:
        spec, slides = draft.from_config, "sliding_attention" in (draft.parsed.flat.layer_types or ())
        # Its MLA loader always merges kv_a_proj_with_mqa with q_a_proj, which exists only with a query rank.
        refuse_null(draft, "q_lora_rank" if kind == "mla" else "target_hidden_size")
        if (
            slides
            and kind != "mla"
            and spec.model_type not in QWEN_TYPES
            and not draft.parsed.has_key("sliding_window")
        ):
            raise EngineFailure("needs sliding_window for a sliding_attention layer", path=spec.path_of("layer_types"))
        if spec.model_type == "deepseek_v3":
            raise EngineFailure("takes the model_type deepseek_v3 for an MTP head", path=spec.path_of("model_type"))

    def _nested_layer_kind(self, draft: Checkpoint) -> str:
        spec, has_qwen3 = draft.from_weights, "qwen3" in self.release.draft_classes.values()
        if has_qwen3 and spec.model_type not in ("llama", "qwen3"):
            raise EngineFailure(
                f"has no speculators layer for {clip(spec.model_type)}", path=spec.path_of("model_type")
            )
        if absent := [key for key in _NO_DEFAULTS if not draft.parsed.has_key(key)]:
            raise EngineFailure(f"needs {absent[0]} in transformer_layer_config", path=spec.path_of(absent[0]))
        return spec.model_type if has_qwen3 else "llama"

    def _aux_count(self, draft: Checkpoint, kind: str) -> int:
        stated = draft.parsed.data.get("num_aux_layers")
        if type(stated) is int and stated > 0 and self.release.reads(kind, "num_aux_layers"):
            return stated
        counts_top = (
            self.release.reads(kind, IDS_KEY) and standard_config(draft.parsed).eagle_aux_hidden_state_layer_ids
        )
        return aux_count_in_engine(
            self.release, draft, kind, *([TOP_LEVEL_IDS] if counts_top else []), EAGLE_CONFIG_IDS
        )

    def parameters(self, draft: Checkpoint, in_engine: DraftSpec) -> dict[str, Row]:
        table = super().parameters(draft, in_engine)
        has_no_map = "no-map-at-full-vocabulary" in self.release.loaders[in_engine.layer_kind]
        if has_no_map and in_engine.draft_vocab_size == (draft.target or in_engine).vocab_size:
            del table["d2t"]
        return table

    def parameter_for(self, stored: str, in_engine: DraftSpec, parameters: dict[str, Row]) -> str | None:
        name = stored.replace("midlayer.", "layers.0.")
        if name in parameters:
            return name
        if "t2d" in name or is_rotary_cache(name) or (is_scale(name) and in_engine.quantised):
            return None
        loader = self.release.loaders[in_engine.layer_kind]
        if (
            (name.endswith(".bias") and "skips-unused-biases" in loader)
            or ("input_norm." in name and "skips-unused-input-norm" in loader)
            or ("skips-unknown-tensors" in loader and not _STACKED.search(name))
            or ("fc." in name and not in_engine.uses_taps)
        ):
            return None
        if name == "d2t":
            raise EngineFailure("has no parameter for d2t if the draft has the target's whole vocabulary")
        raise EngineFailure(f"has no parameter for {clip(stored)}")

    def borrows(self, name: str, draft: Checkpoint, in_engine: DraftSpec, is_stored: bool) -> str | None:
        if self.has("own-embedding-and-head"):
            return None if is_stored else name
        same_shape = in_engine.target_hidden_size == in_engine.hidden_size and (
            name == EMBEDDING or not in_engine.reduced
        )
        return name if same_shape else None

    def taps(self, draft: Checkpoint, flags: Flags) -> Taps | None:
        choices = self._taps_by_runner(draft, flags)
        return draft.from_weights.taps if draft.from_weights.taps in choices else choices[-1]

    def _taps_by_runner(self, draft: Checkpoint, flags: Flags) -> list[Taps | None]:
        """Some releases have two model runners that read different keys, and choose between them by the setup."""
        ids, nested = (draft.from_weights.ids.get(path) for path in (TOP_LEVEL_IDS, EAGLE_CONFIG_IDS))
        is_read = standard_config(draft.parsed).eagle_aux_hidden_state_layer_ids or self.has("other-drafters-ids")
        if ids and is_read and self.has("aux-ids"):
            return [ascending(ids)]
        others = [ascending(nested)] if nested and self.has("nested-ids-in-one-runner") else []
        return list(dict.fromkeys([*others, super().taps(draft, flags)]))

    def other_issues(self, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> Iterator[Issue]:
        yield from super().other_issues(draft, in_engine, flags)
        if (
            len(choices := self._taps_by_runner(draft, flags)) > 1
            and draft.target
            and draft.from_weights.taps in choices
        ):
            taps = f"{show(choices[0])} in its V1 model runner and {show(choices[1])} in V2"
            yield Issue("unknown", f"captures the taps {taps}, because there are no top-level ids")
        if self.has("draft-quantisation"):
            yield from quantisation_issues(
                draft, {FC: _FC_MODULE, HEAD: None if in_engine.mla else "lm_head"}, is_strict=True
            )
        tensors, sections = draft.layout_or_assumed.tensors, in_engine.rope.options.mrope_section
        if max(draft.proposed_tokens, default=0) >= draft.from_weights.vocab_size:
            yield Issue("fails", "raises at the first step, because d2t points beyond vocab_size")
        if "d2t" in tensors and tensors["d2t"].dtype in ("BF16", "F16"):
            yield Issue("degrades", "uses d2t as stored, although a 16-bit float rounds its offsets")
        if (
            in_engine.target_hidden_size != in_engine.hidden_size
            and self.has("own-embedding-and-head")
            and {EMBEDDING, HEAD} - {*tensors}
        ):
            yield Issue("fails", "borrows the target's embedding table or head, whose width is not hidden_size")
        if in_engine.mla and in_engine.rope.share != 1:
            reason = "rotates only a part of qk_rope_head_dim, because the config has a partial_rotary_factor"
            yield Issue("degrades", reason, path=draft.from_weights.path_of("partial_rotary_factor"))
        if sections and sum(sections) != in_engine.rotary_width // 2:
            yield Issue("fails", "needs mrope_section to sum to the number of frequencies", "mrope")
        if not self.has("draft-quantisation") and draft.target and draft.target.quantised != in_engine.quantised:
            yield Issue("fails", "builds the draft with the target's quantization_config")

    def required_config_edits(self, draft: Checkpoint, taps: Taps | None) -> Iterator[ConfigEdit]:
        yield from super().required_config_edits(draft, taps)
        spec, config = draft.from_weights, draft.parsed.flat
        if nulls(draft, "target_hidden_size") and not spec.mla:
            yield ("target_hidden_size",), ABSENT, "vLLM raises on null"
        if spec.mla and spec.model_type == "deepseek_v3":
            yield ("model_type",), "kimi_k2", "the same config class, under a name that vLLM does not take for MTP"
        if (
            spec.windows
            and not config.layer_types
            and (spec.model_type not in QWEN_TYPES or spec.trainer_format.nested)
        ):
            layers = range(spec.num_hidden_layers)
            kinds = ["sliding_attention" if layer in spec.windows else "full_attention" for layer in layers]
            yield ("layer_types",), kinds, "vLLM applies the sliding window by this list"
        if taps and self.has("aux-ids") and self._taps_by_runner(draft, Flags()) != [taps]:
            yield TOP_LEVEL_IDS, list(taps), f"taps {show(taps)}, as vLLM reads them"
        if taps and self._aux_count(draft, spec.layer_kind) != len(taps):
            yield ("num_aux_hidden_states",), len(taps), "vLLM takes the input width of fc from this key"
        if _quantises_plain_fc(draft) and (settings := config.quantization_config):
            names = [*ignored_modules(settings), _FC_MODULE]
            yield ("quantization_config", ignore_key(settings)), names, "vLLM knows fc by this name"


def _quantises_plain_fc(draft: Checkpoint) -> bool:
    fc = matrices_if_quantised(draft).get(FC)
    return fc is not None and not fc.is_quantised and is_quantised(draft.quantisation, _FC_MODULE)
