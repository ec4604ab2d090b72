"""How vLLM loads an EAGLE-3 draft.

Based on vLLM's model_executor/models/*_eagle3.py, eagle3_utils.py and configs/speculators.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.algorithms.eagle3.config import standard_config
from eagle3_spec.algorithms.eagle3.spec import EAGLE_CONFIG_IDS, IDS_KEY, TOP_LEVEL_IDS, as_eagle3
from eagle3_spec.algorithms.eagle3.taps import aux_count_in_engine
from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import ConfigEdit
from eagle3_spec.engines.config import null_keys, reject_null, require_speculators_keys, spec_through_transformers
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import EngineFailure, Issue
from eagle3_spec.engines.quantised import (
    expects_quantised,
    ignore_key,
    ignored_modules,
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

_FC_MODULE = "model.fc"
_STACKED_PROJECTION = re.compile(r"(gate|up|q_a)_proj|kv_a_proj_with_mqa")


class VLLM(VLLMServer):
    algorithms = ("eagle3",)
    handled_keys = (*VLLMServer.handled_keys, "num_aux_layers", "target_layer_count")

    @property
    def ids_path(self) -> ConfigPath | None:
        return TOP_LEVEL_IDS if self.has("aux-ids") else None

    def layer_kind(self, architecture: str) -> str | None:
        # vLLM adds the prefix Eagle3 to a class name that does not start or end with it.
        has_prefix_or_suffix = architecture.startswith("Eagle3") or architecture.endswith("Eagle3")
        return super().layer_kind(architecture if has_prefix_or_suffix else f"Eagle3{architecture}")

    def build(self, draft: Checkpoint, flags: Flags) -> DraftSpec:
        is_speculators = draft.from_weights.trainer_format.is_speculators
        architecture = draft.from_config.architecture
        layer_kind = self._speculators_layer_kind(draft) if is_speculators else self.layer_kind(architecture)
        if layer_kind is None:
            reason = f"does not recognise the architecture {clip(architecture)}"
            raise EngineFailure(reason, "class", ("architectures",))
        _check_config(draft, layer_kind)
        rope = self._rope(draft, layer_kind, flags)
        spec = as_eagle3(spec_through_transformers(self.release, draft, layer_kind, rope))
        # vLLM applies a sliding window only through layer_types, which Qwen's config classes derive by themselves.
        has_layer_types = draft.parsed.flat.layer_types or (spec.model_type in QWEN_TYPES and not is_speculators)
        norm_is_on_by_default = is_speculators and not draft.parsed.has_key("norm_before_residual")
        return replace(
            spec,
            norm_before_residual=spec.norm_before_residual or norm_is_on_by_default,
            num_aux_hidden_states=self._aux_count(draft, layer_kind),
            num_hidden_layers=spec.num_hidden_layers if self.release.reads(layer_kind, "num_hidden_layers") else 1,
            windows=spec.windows if has_layer_types else {},
        )

    def _rope(self, draft: Checkpoint, layer_kind: str, flags: Flags) -> Rope:
        rope = parsed_rope(self.release, draft, layer_kind)
        if layer_kind != "mla":
            rope = llama_rope(self.release, rope, draft.from_config.rotary_width)
            is_long = served_context(self.release, draft, flags.context) > rope.original_length
            if rope.kind == "longrope" and is_long and self.has("long-rope-throughout"):
                return with_options(rope, {"long_factor"}, short_factor=rope.options.long_factor)
            return rope
        path = draft.from_weights.path_of("rope_scaling")
        # In some releases, the MLA class builds its RoPE only from rope_scaling, and always treats that as YaRN.
        if self.release.reads(layer_kind, "rope_scaling"):
            if self.release.transformers == 4 and not draft.parsed.flat.rope_scaling:
                return mla_rope(replace(rope, kind="default", theta=DEFAULT_THETA, rotary_fraction=1.0))
            if rope.kind == "default":  # transformers 5 gives every config a rope_scaling
                raise EngineFailure("crashes on an MLA draft without YaRN", path=path)
        if rope.kind in ("linear", "dynamic") and not rope.options.original_max_position_embeddings:
            raise EngineFailure(f"crashes on an MLA draft with the RoPE type {rope.kind}", path=path)
        is_unscaled = rope.options.attention_factor == 1 and self.has("unscaled-mla-yarn")
        return mla_rope(rope, scales_attention=not is_unscaled)

    def _speculators_layer_kind(self, draft: Checkpoint) -> str:
        """Return the kind of layer that vLLM builds for a speculators config, whose class name it ignores."""
        spec = draft.from_weights
        has_qwen3 = "qwen3" in self.release.draft_classes.values()
        if has_qwen3 and spec.model_type not in ("llama", "qwen3"):
            reason = f"does not support the model_type {clip(spec.model_type)} in a speculators config"
            raise EngineFailure(reason, path=spec.path_of("model_type"))
        require_speculators_keys(draft, "hidden_act", "rms_norm_eps")
        return spec.model_type if has_qwen3 else "llama"

    def _aux_count(self, draft: Checkpoint, layer_kind: str) -> int:
        """Return the number of aux hidden states that vLLM builds fc for."""
        count = draft.parsed.data.get("num_aux_layers")
        if type(count) is int and count > 0 and self.release.reads(layer_kind, "num_aux_layers"):
            return count
        paths = [EAGLE_CONFIG_IDS]
        if self.release.reads(layer_kind, IDS_KEY) and standard_config(draft.parsed).eagle_aux_hidden_state_layer_ids:
            paths.insert(0, TOP_LEVEL_IDS)
        return aux_count_in_engine(self.release, draft, layer_kind, *paths)

    def parameters(self, draft: Checkpoint, in_engine: DraftSpec) -> dict[str, Row]:
        table = super().parameters(draft, in_engine)
        has_full_vocabulary = in_engine.draft_vocab_size == (draft.target or in_engine).vocab_size
        if has_full_vocabulary and "no-map-at-full-vocabulary" in self.release.loaders[in_engine.layer_kind]:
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
            or ("skips-unknown-tensors" in loader and not _STACKED_PROJECTION.search(name))
            or ("fc." in name and not in_engine.uses_taps)
        ):
            return None
        if name == "d2t":
            raise EngineFailure("crashes on d2t, because it expects no vocabulary map in a full-vocabulary draft")
        raise EngineFailure(f"crashes on the unexpected tensor {clip(stored)}")

    def target_tensor_for(self, name: str, draft: Checkpoint, in_engine: DraftSpec, is_stored: bool) -> str | None:
        if self.has("shares-only-missing-tensors"):
            return None if is_stored else name
        # Older releases use the target's tensor whenever it has the right shape.
        has_same_rows = name == EMBEDDING or not in_engine.has_reduced_vocab
        return name if has_same_rows and in_engine.target_hidden_size == in_engine.hidden_size else None

    def taps(self, draft: Checkpoint, flags: Flags) -> Taps | None:
        choices = self._possible_taps(draft, flags)
        # If only one model runner uses the trained taps, assume that runner. `other_issues` reports the doubt.
        return draft.from_weights.taps if draft.from_weights.taps in choices else choices[-1]

    def _possible_taps(self, draft: Checkpoint, flags: Flags) -> list[Taps | None]:
        """Return the taps that vLLM may use: one entry, or [V1's, V2's] if its two model runners disagree."""
        top_level_ids = draft.from_weights.ids.get(TOP_LEVEL_IDS)  # these may also come from target_layer_ids
        is_read = standard_config(draft.parsed).eagle_aux_hidden_state_layer_ids or self.has("reads-target-layer-ids")
        if top_level_ids and is_read and self.has("aux-ids"):
            return [ascending(top_level_ids)]
        default = super().taps(draft, flags)
        nested_ids = draft.from_weights.ids.get(EAGLE_CONFIG_IDS)
        if nested_ids and self.has("nested-ids-in-one-runner") and ascending(nested_ids) != default:
            return [ascending(nested_ids), default]
        return [default]

    def other_issues(self, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> Iterator[Issue]:
        yield from super().other_issues(draft, in_engine, flags)
        choices = self._possible_taps(draft, flags)
        if len(choices) > 1 and draft.target and draft.from_weights.taps in choices:
            layers = f"{show(choices[0])} in its V1 model runner and {show(choices[1])} in V2"
            yield Issue("unknown", f"reads the target after layers {layers}, because there is no top-level {IDS_KEY}")
        if self.has("draft-quantisation"):
            modules = {FC: _FC_MODULE, HEAD: None if in_engine.mla else "lm_head"}
            yield from quantisation_issues(draft, modules, is_strict=True)
        tensors = draft.layout_or_assumed.tensors
        if max(draft.proposed_tokens, default=0) >= draft.from_weights.vocab_size:
            yield Issue("fails", "crashes on the first drafting step, because d2t points beyond vocab_size")
        if "d2t" in tensors and tensors["d2t"].dtype in ("BF16", "F16"):
            yield Issue("degrades", "gets wrong token ids from d2t, because its 16-bit floats round the offsets")
        uses_target_tensor = self.has("shares-only-missing-tensors") and not {EMBEDDING, HEAD} <= tensors.keys()
        if uses_target_tensor and in_engine.target_hidden_size != in_engine.hidden_size:
            yield Issue("fails", "uses the target's embedding table or lm_head, whose hidden size is not the draft's")
        if in_engine.mla and in_engine.rope.rotary_fraction != 1:
            reason = "applies RoPE to only a part of qk_rope_head_dim, because the config sets partial_rotary_factor"
            yield Issue("degrades", reason, path=draft.from_weights.path_of("partial_rotary_factor"))
        sections = in_engine.rope.options.mrope_section
        if sections and sum(sections) != in_engine.rotary_width // 2:
            yield Issue("fails", "needs mrope_section to sum to the number of RoPE frequencies", "mrope")
        if not self.has("draft-quantisation") and draft.target and draft.target.quantised != in_engine.quantised:
            yield Issue("fails", "builds the draft with the target's quantization_config, which does not match it")

    def required_config_edits(self, draft: Checkpoint, taps: Taps | None) -> Iterator[ConfigEdit]:
        yield from super().required_config_edits(draft, taps)
        spec = draft.from_weights
        config = draft.parsed.flat
        if null_keys(draft, "target_hidden_size") and not spec.mla:
            yield ("target_hidden_size",), ABSENT, "vLLM crashes on null"
        if spec.mla and spec.model_type == "deepseek_v3":
            yield ("model_type",), "kimi_k2", "the same config class, under a name that vLLM does not treat as MTP"
        derives_layer_types = spec.model_type in QWEN_TYPES and not spec.trainer_format.is_speculators
        if spec.windows and not config.layer_types and not derives_layer_types:
            layers = range(spec.num_hidden_layers)
            layer_types = ["sliding_attention" if layer in spec.windows else "full_attention" for layer in layers]
            yield ("layer_types",), layer_types, "vLLM applies the sliding window only to the layers marked here"
        if taps and self.has("aux-ids") and self._possible_taps(draft, Flags()) != [taps]:
            yield TOP_LEVEL_IDS, list(taps), f"makes vLLM read the target after layers {show(taps)}"
        if taps and self._aux_count(draft, spec.layer_kind) != len(taps):
            yield ("num_aux_hidden_states",), len(taps), "vLLM computes the input size of fc from this key"
        if _wrongly_quantises_fc(draft) and (settings := config.quantization_config):
            names = [*ignored_modules(settings), _FC_MODULE]
            yield ("quantization_config", ignore_key(settings)), names, f"vLLM's name for fc is {_FC_MODULE}"


def _check_config(draft: Checkpoint, layer_kind: str) -> None:
    """Raise `EngineFailure` for the config values that crash every release."""
    spec = draft.from_config
    # The MLA loader always merges kv_a_proj_with_mqa with q_a_proj, which exists only if q_lora_rank is set.
    reject_null(draft, "q_lora_rank" if layer_kind == "mla" else "target_hidden_size")
    has_sliding_layer = layer_kind != "mla" and "sliding_attention" in (draft.parsed.flat.layer_types or ())
    if has_sliding_layer and spec.model_type not in QWEN_TYPES and not draft.parsed.has_key("sliding_window"):
        raise EngineFailure("needs sliding_window for a sliding_attention layer", path=spec.path_of("layer_types"))
    if spec.model_type == "deepseek_v3":
        reason = "treats a draft with the model_type deepseek_v3 as a multi-token prediction (MTP) model"
        raise EngineFailure(reason, path=spec.path_of("model_type"))


def _wrongly_quantises_fc(draft: Checkpoint) -> bool:
    """Return whether vLLM expects fc to be quantised, although the checkpoint stores it unquantised."""
    fc = matrices_if_quantised(draft).get(FC)
    return fc is not None and not fc.is_quantised and expects_quantised(draft.quantisation, _FC_MODULE)
