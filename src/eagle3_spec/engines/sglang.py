"""How SGLang reads a draft: srt/models/llama_eagle3.py and kimi_k25_eagle3.py, and the targets' capture hooks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from eagle3_spec.engines import common
from eagle3_spec.engines.base import Engine, Fit, Issue, Model, Raises, sharded_axis
from eagle3_spec.engines.case import Case
from eagle3_spec.engines.taps import Taps, ascending, sglang_taps, shifted
from eagle3_spec.engines.targets import sglang_numbering
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.frequencies import amplitude, magnitude
from eagle3_spec.spec.names import LEGACY_NORMS
from eagle3_spec.spec.table import EMBEDDING, FC, HEAD, Row
from eagle3_spec.spec.target import context_length
from eagle3_spec.spec.tensors import FP8, INTEGERS, StoredTensor
from eagle3_spec.wording import clip

LLAMA_CLASS, MLA_CLASS = "LlamaForCausalLMEagle3", "Eagle3DeepseekV2ForCausalLM"


def run_dtype(dtype: str | None, model_type: str) -> str:
    """What --dtype auto makes of a config's dtype."""
    if dtype in (None, "float32"):
        return "bfloat16" if model_type.startswith("gemma") else "float16"
    return str(dtype)


@dataclass(frozen=True)
class SGLang(Engine):
    def build(self, case: Case, flagged: bool) -> Model:
        common.refuse_speculators(case)
        spec = common.stated_spec(self, case)
        if spec.architecture not in (LLAMA_CLASS, *([] if self.old else [MLA_CLASS])):
            raise Raises(f"it has no draft class {clip(spec.architecture)}", "architecture", ("architectures",))
        spec = self._latent(case, spec) if spec.architecture == MLA_CLASS else self._llama(case, spec)
        if spec.num_hidden_layers > 1 and (self.old or spec.mla):
            raise Raises("it builds one layer only", "ignored-layer-count", ("num_hidden_layers",))
        window = self.window(case) if flagged else None
        spec = replace(
            spec,
            windows=dict.fromkeys(range(spec.num_hidden_layers), window) if window else {},
            # It tells the first step from later ones by the width of the state.
            use_aux_hidden_state=spec.use_aux_hidden_state and spec.input_width != spec.hidden_size,
            norm_before_residual=False,
            attention_bias=False,
            mlp_bias=False,
        )
        return Model(spec, self._amplitude(spec), "hidden_norm")

    def _llama(self, case: Case, spec: DraftSpec) -> DraftSpec:
        common.refuse_absent(case, "draft_vocab_size")
        common.refuse_null(case, "target_hidden_size")
        rope = replace(spec.rope, share=case.parsed.flat.partial_rotary_factor or 1.0)
        if rope.options.mrope_section:
            rope = replace(rope, kind="default")
        return common.always_stretched(replace(spec, rope=rope, num_aux_hidden_states=common.nested_count(self, case)))

    def _latent(self, case: Case, spec: DraftSpec) -> DraftSpec:
        common.refuse_null(case, "q_lora_rank")
        states = len(spec.nested_ids or spec.top_level_ids or range(3))
        return replace(spec, mla=True, norm_before_fc=False, num_aux_hidden_states=states)

    def _amplitude(self, spec: DraftSpec) -> float:
        rope = spec.rope
        if rope.kind != "yarn" or spec.mla:
            return amplitude(rope)
        if self.old or rope.options.mscale is None or rope.options.mscale_all_dim is None:
            return common.old_amplitude(spec)
        return magnitude(rope, rope.options.mscale) / magnitude(rope, rope.options.mscale_all_dim)

    def window(self, case: Case) -> int | None:
        """The value of its one flag for sliding windows, where that serves this draft."""
        spec = case.layout.spec
        if self.old or spec.mla or len(spec.windows) != spec.num_hidden_layers:
            return None
        return spec.windows.get(0)

    def parameters(self, case: Case, model: Model) -> dict[str, Row]:
        spec, declared = model.spec, case.declared
        table = common.table_of(case, spec, model.later_norm)
        if declared.attention_bias or declared.bias:  # on the output projection only, where it starts as zeros
            biased = common.table_of(case, replace(spec, attention_bias=True), model.later_norm)
            table |= {
                name: replace(row, required=False) for name, row in biased.items() if name.endswith("o_proj.bias")
            }
        if spec.tie_word_embeddings:
            del table[HEAD]
        return table

    def slot(self, stored: str, model: Model, parameters: dict[str, Row]) -> str | None:
        if "d2t" in stored:
            return "d2t"
        if self.old and "layers.0." in stored:
            return None
        name = stored.replace("midlayer", "layers.0")
        if not model.spec.mla:
            for legacy, new in LEGACY_NORMS.items():
                name = name.replace(legacy, new)
            name = name if "lm_head" in name else name.removeprefix("model.")
        return name if name in parameters else None

    def misfit(self, name: str, row: Row, tensor: StoredTensor) -> Fit:
        if name == "d2t":
            return "unchecked"
        axis = sharded_axis(name, row.shape, tensor.shape)
        if axis is not None and tensor.shape[axis] < row.shape[axis] and (".mlp." in name or ".o_proj." in name):
            return "padded"
        return super().misfit(name, row, tensor)

    def borrows(self, name: str, case: Case, model: Model, stored: bool) -> str | None:
        spec = model.spec
        if name == EMBEDDING or spec.tie_word_embeddings:
            return EMBEDDING if spec.target_hidden_size == spec.hidden_size else None
        return HEAD if case.parsed.flat.draft_vocab_size is None else None

    def reads_ids(self, case: Case) -> bool:
        return case.declared.nested_ids is not None

    def taps(self, case: Case, flagged: bool) -> Taps | None:
        ids, target = case.declared.nested_ids, case.target
        if ids:
            return ascending(shifted(ids)) if self.old else sglang_taps(ids, target)
        if target is None:
            return None
        return shifted(target.default_taps, sglang_numbering(target.architecture) == "shifted-default")

    def last_tap(self, case: Case, layers: int) -> int:
        name = case.target.architecture if case.target else ""
        reaches_the_end = sglang_numbering(name) in ("first-id", "last-id") or name.startswith("Gemma")
        return layers if reaches_the_end and not self.old else layers - 1

    def context_limit(self, case: Case) -> int | None:
        """The draft's context, where the target's is longer."""
        own = context_length(case.parsed.data)
        return own if case.target and own < case.target.context else None

    def common_dtype(self, case: Case) -> str | None:
        """The target's dtype, where the draft would run in another."""
        if case.target is None:
            return None
        theirs = run_dtype(case.target.dtype, case.target.model_type)
        return theirs if theirs != run_dtype(case.declared.dtype, case.declared.model_type) else None

    def quirks(self, case: Case, model: Model, flagged: bool) -> Iterator[Issue]:
        spec, tensors = case.declared, case.layout.tensors
        if case.target and not flagged and (limit := self.context_limit(case)):
            reason = f"the target's context of {case.target.context:,} is longer than the draft's of {limit:,}"
            yield Issue("fails", reason, "target-context", spec.place("max_position_embeddings"))
        if not flagged and (dtype := self.common_dtype(case)):
            reason = f"it runs the draft in {run_dtype(spec.dtype, spec.model_type)} and the target in {dtype}"
            yield Issue("fails", reason, "target-dtype", spec.place("dtype"))
        if "d2t" in tensors and tensors["d2t"].dtype not in INTEGERS:
            yield Issue("degrades", "it keeps the type of d2t, so that the token ids are not integers", "map-dtype")
        if FC in tensors and tensors[FC].dtype in FP8 and not spec.mla:
            yield Issue("degrades", "it never quantises fc, and loads the FP8 fc.weight without its scale")
        for finding in case.errors("map-absolute", "map-range"):
            yield Issue("degrades", "it proposes the wrong tokens", finding.rule)
