"""How vLLM reads a draft: model_executor/models/*_eagle3.py, eagle3_utils.py and configs/speculators."""

import json
from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines import common
from eagle3_spec.engines.base import Engine, Serving, Spelling
from eagle3_spec.engines.issues import EngineFailure, Issue
from eagle3_spec.spec.config.dialects import EAGLE_CONFIG_IDS, TOP_LEVEL_IDS
from eagle3_spec.spec.draft import DraftSpec, Taps
from eagle3_spec.spec.pointers import ABSENT, Place
from eagle3_spec.spec.taps import ascending
from eagle3_spec.spec.tensors.names import is_rotary_cache, is_scale
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD, Row
from eagle3_spec.wording import clip, flag, shell_join, show

# In the speculators layout, no config class fills in the Llama defaults for these.
_NO_DEFAULTS = ("hidden_act", "rms_norm_eps")


class VLLM(Engine):
    name, title = "vllm", "vLLM"

    @property
    def ids_place(self) -> Place | None:
        return TOP_LEVEL_IDS if self.has("aux-ids") else None

    def layer_kind(self, architecture: str) -> str | None:
        is_marked = architecture.startswith("Eagle3") or architecture.endswith("Eagle3")
        return super().layer_kind(architecture if is_marked else f"Eagle3{architecture}")

    def build(self, draft: Checkpoint, with_flags: bool) -> DraftSpec:
        spec, config, nested = common.parsed_spec(self.release, draft), draft.parsed.flat, draft.spec.dialect.nested
        kind = self._nested_layer_kind(draft) if nested else self.layer_kind(spec.architecture)
        if kind is None:
            raise EngineFailure(f"has no draft class {clip(spec.architecture)}", "class", ("architectures",))
        if kind != "mla":
            common.refuse_null(draft, "target_hidden_size")
        if "sliding_attention" in (config.layer_types or ()) and not draft.parsed.states("sliding_window"):
            raise EngineFailure("needs sliding_window for a sliding_attention layer", place=spec.place("layer_types"))
        if spec.model_type == "deepseek_v3":
            raise EngineFailure("takes the model_type deepseek_v3 for an MTP head", place=spec.place("model_type"))
        defaults_to_true = nested and not draft.parsed.states("norm_before_residual")
        spec = replace(
            spec,
            mla=kind == "mla",
            qk_norm=kind == "qwen3",
            num_aux_hidden_states=self._aux_count(draft, kind),
            num_hidden_layers=spec.num_hidden_layers if self.has("several-layers") else 1,
            fc_norm=spec.fc_norm and bool(config.fc_norm),
            norm_before_fc=spec.norm_before_fc and kind != "mla",
            norm_before_residual=spec.norm_before_residual or defaults_to_true,
            windows=spec.windows if config.layer_types else {},
            attention_bias=spec.attention_bias and self.has("attention-bias"),
            tie_word_embeddings=False,
            bias=False,
        )
        return spec if self.has("dynamic-rope") else common.with_longest_dynamic_rope(spec)

    def _nested_layer_kind(self, draft: Checkpoint) -> str:
        spec, has_qwen3 = draft.spec, "qwen3" in self.release.draft_classes.values()
        if has_qwen3 and spec.model_type not in ("llama", "qwen3"):
            raise EngineFailure(f"has no speculators layer for {clip(spec.model_type)}", place=spec.place("model_type"))
        if absent := [key for key in _NO_DEFAULTS if not draft.parsed.states(key)]:
            raise EngineFailure(f"needs {absent[0]} in transformer_layer_config", place=spec.place(absent[0]))
        return spec.model_type if has_qwen3 else "llama"

    def _aux_count(self, draft: Checkpoint, kind: str) -> int:
        """Only its Qwen3 class counts the top-level ids."""
        return common.aux_count(self.release, draft, *([TOP_LEVEL_IDS] if kind == "qwen3" else []), EAGLE_CONFIG_IDS)

    def parameters(self, draft: Checkpoint, built: DraftSpec) -> dict[str, Row]:
        table = super().parameters(draft, built) | common.output_biases(draft, built)
        if self.has("own-embedding-and-head") and built.draft_vocab_size == (draft.target or built).vocab_size:
            del table["d2t"]
        return table

    def parameter_for(self, stored: str, built: DraftSpec, parameters: dict[str, Row]) -> str | None:
        name = stored.replace("midlayer.", "layers.0.")
        if name in parameters:
            return name
        if "t2d" in name or is_rotary_cache(name) or (is_scale(name) and built.quantised):
            return None
        is_extra = name.endswith(".bias") or "input_norm." in name or ("fc." in name and not built.use_aux_hidden_state)
        if is_extra and self.has("skips-unused-tensors"):
            return None
        if name == "d2t":
            raise EngineFailure("has no parameter for d2t if the draft has the target's whole vocabulary")
        raise EngineFailure(f"has no parameter for {clip(stored)}")

    def borrows(self, name: str, draft: Checkpoint, built: DraftSpec, is_stored: bool) -> str | None:
        if self.has("own-embedding-and-head"):
            return None if is_stored else name
        same_shape = built.target_hidden_size == built.hidden_size and (name == EMBEDDING or not built.reduced)
        return name if same_shape else None

    def taps(self, draft: Checkpoint, with_flags: bool) -> Taps | None:
        ids = draft.spec.ids.get(TOP_LEVEL_IDS)
        return ascending(ids) if ids and self.has("aux-ids") else super().taps(draft, with_flags)

    def other_issues(self, draft: Checkpoint, built: DraftSpec, with_flags: bool) -> Iterator[Issue]:
        tensors, sections = draft.layout_or_assumed.tensors, built.rope.options.mrope_section
        if max(draft.proposed_tokens, default=0) >= draft.spec.vocab_size:
            yield Issue("fails", "raises at the first step, because d2t points beyond vocab_size")
        if "d2t" in tensors and tensors["d2t"].dtype in ("BF16", "F16"):
            yield Issue("degrades", "uses d2t as stored, although a 16-bit float rounds its offsets")
        if (
            built.target_hidden_size != built.hidden_size
            and self.has("own-embedding-and-head")
            and {EMBEDDING, HEAD} - {*tensors}
        ):
            yield Issue("fails", "borrows the target's embedding table or head, whose width is not hidden_size")
        if sections and sum(sections) != built.rotary_width // 2:
            yield Issue("fails", "needs mrope_section to sum to the number of frequencies", "mrope")
        if not self.has("draft-quantisation") and draft.target and draft.target.quantised != built.quantised:
            yield Issue("fails", "builds the draft with the target's quantization_config")

    def context_cap(self, draft: Checkpoint) -> int | None:
        limit = draft.spec.rope.yarn_limit if self.has("yarn-limit") else None
        return limit if limit and draft.target and limit < draft.target.context else None

    def spellings(self, draft: Checkpoint, taps: Taps | None) -> Iterator[Spelling]:
        yield from super().spellings(draft, taps)
        spec, config = draft.spec, draft.parsed.flat
        if common.nulls(draft, "target_hidden_size") and not spec.mla:
            yield ("target_hidden_size",), ABSENT, "vLLM raises on null"
        if spec.fc_norm:
            yield ("fc_norm",), True, "vLLM does not read use_aux_norm"
        if spec.windows and not config.layer_types:
            layers = range(spec.num_hidden_layers)
            kinds = ["sliding_attention" if layer in spec.windows else "full_attention" for layer in layers]
            yield ("layer_types",), kinds, "vLLM applies the sliding window by this list"
        if taps and self.has("aux-ids") and self.taps(draft, True) != taps:
            yield TOP_LEVEL_IDS, list(taps), f"taps {show(taps)}, as vLLM reads them"
        if taps and self._aux_count(draft, spec.layer_kind) != len(taps):
            yield ("num_aux_hidden_states",), len(taps), "vLLM takes the input width of fc from this key"

    def command(self, draft: Checkpoint, serving: Serving) -> str:
        # Without the method, vLLM guesses it from the path.
        settings = {"method": "eagle3", "model": serving.draft, "num_speculative_tokens": serving.draft_tokens}
        settings |= {"revision": serving.draft_revision} if serving.draft_revision else {}
        words = ["vllm", "serve", serving.target, *flag("--revision", serving.target_revision)]
        words += flag("--tensor-parallel-size", serving.tp)
        return shell_join([*words, "--speculative-config", json.dumps(settings, ensure_ascii=False)])

    def notes(self, draft: Checkpoint) -> Iterator[str]:
        if limit := self.context_cap(draft):
            yield f"vLLM will limit the server to {limit:,} positions, which is as far as the draft's YaRN reaches."
