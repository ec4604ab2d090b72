"""How vLLM reads a draft: model_executor/models/*_eagle3.py, eagle3_utils.py and configs/speculators."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from eagle3_spec.engines import common
from eagle3_spec.engines.base import Engine, Issue, Model, Raises
from eagle3_spec.engines.case import Case
from eagle3_spec.engines.taps import Taps, ascending
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.frequencies import amplitude
from eagle3_spec.spec.names import is_rotary_cache, is_scale
from eagle3_spec.spec.table import EMBEDDING, HEAD, Row
from eagle3_spec.wording import clip

_NO_DEFAULTS = ("hidden_act", "rms_norm_eps")
_OLD_CLASSES = {"LlamaForCausalLMEagle3": "llama", "Eagle3LlamaForCausalLM": "llama"}
_CLASSES = {
    **_OLD_CLASSES,
    **{f"Eagle3{name}ForCausalLM": "llama" for name in ("MiniMaxM2", "Qwen2_5vl", "Qwen3vl")},
    **{f"Eagle3{name}ForCausalLM": "mla" for name in ("DeepseekV2", "DeepseekV3")},
    "Eagle3Qwen3ForCausalLM": "qwen3",
}


@dataclass(frozen=True)
class VLLM(Engine):
    def build(self, case: Case, flagged: bool) -> Model:
        spec, config = common.stated_spec(self, case), case.parsed.flat
        kind = self._class(spec)
        if kind != "mla":
            common.refuse_null(case, "target_hidden_size")
        # In the speculators layout, no config class fills in the Llama defaults.
        if case.parsed.nested and (absent := [key for key in _NO_DEFAULTS if not case.parsed.states(key)]):
            raise Raises(f"it needs {absent[0]} in transformer_layer_config", place=spec.place(absent[0]))
        if spec.model_type == "deepseek_v3":
            raise Raises("it takes a draft of model_type deepseek_v3 for an MTP head", place=spec.place("model_type"))
        states = common.nested_count(self, case)
        if kind == "qwen3" and spec.top_level_ids and not config.num_aux_hidden_states:
            states = len(spec.top_level_ids)
        spec = replace(
            spec,
            mla=kind == "mla",
            qk_norm=kind == "qwen3",
            num_aux_hidden_states=states,
            num_hidden_layers=1 if self.old else spec.num_hidden_layers,
            fc_norm=spec.fc_norm and bool(config.fc_norm),
            norm_before_fc=spec.norm_before_fc and kind != "mla",
            norm_before_residual=spec.norm_before_residual
            or (case.parsed.nested and not case.parsed.states("norm_before_residual")),
            windows=spec.windows if config.layer_types else {},
            attention_bias=spec.attention_bias and not self.old,
            tie_word_embeddings=False,
            bias=False,
        )
        if self.old:
            return Model(common.always_stretched(spec), common.old_amplitude(spec), "input_layernorm")
        return Model(spec, amplitude(spec.rope), "input_layernorm")

    def _class(self, spec: DraftSpec) -> str:
        if spec.dialect == "speculators":
            if not self.old and spec.model_type not in ("llama", "qwen3"):
                raise Raises(
                    f"it has no speculators layer of type {clip(spec.model_type)}", place=spec.place("model_type")
                )
            return "llama" if self.old else spec.model_type
        name = spec.architecture
        name = name if name.startswith("Eagle3") or name.endswith("Eagle3") else f"Eagle3{name}"
        if kind := (_OLD_CLASSES if self.old else _CLASSES).get(name):
            return kind
        raise Raises(f"it has no draft class {clip(name)}", "architecture", ("architectures",))

    def parameters(self, case: Case, model: Model) -> dict[str, Row]:
        spec, declared = model.spec, case.declared
        table = common.table_of(case, spec, model.later_norm)
        if declared.attention_bias or declared.bias:
            biased = common.table_of(case, replace(spec, attention_bias=True), model.later_norm)
            table |= {name: row for name, row in biased.items() if name.endswith("o_proj.bias")}
        if not self.old and spec.draft_vocab_size == (case.target or spec).vocab_size:
            del table["d2t"]
        return table

    def slot(self, stored: str, model: Model, parameters: dict[str, Row]) -> str | None:
        name = stored.replace("midlayer.", "layers.0.")
        if name in parameters:
            return name
        skipped = (
            name.endswith(".bias") or "input_norm." in name or ("fc." in name and not model.spec.use_aux_hidden_state)
        )
        if (
            "t2d" in name
            or is_rotary_cache(name)
            or (is_scale(name) and model.spec.quantised)
            or (skipped and not self.old)
        ):
            return None
        if name == "d2t":
            raise Raises("it has no parameter for d2t where the draft has the target's whole vocabulary")
        raise Raises(f"it has no parameter for {clip(stored)}")

    def borrows(self, name: str, case: Case, model: Model, stored: bool) -> str | None:
        spec = model.spec
        if not self.old:
            return None if stored else name
        same_shape = spec.target_hidden_size == spec.hidden_size and (name == EMBEDDING or not spec.reduced)
        return name if same_shape else None

    def reads_ids(self, case: Case) -> bool:
        return case.declared.top_level_ids is not None and not self.old

    def taps(self, case: Case, flagged: bool) -> Taps | None:
        if self.reads_ids(case):
            return ascending(case.declared.top_level_ids or ())
        return case.target.default_taps if case.target else None

    def quirks(self, case: Case, model: Model, flagged: bool) -> Iterator[Issue]:
        spec, tensors = model.spec, case.layout.tensors
        for finding in case.errors("map-absolute", "map-range"):
            yield Issue(
                "fails" if case.maps_overshoot() else "degrades", "d2t points at the wrong tokens", finding.rule
            )
        if case.errors("map-dtype") and "d2t" in tensors and tensors["d2t"].dtype in ("BF16", "F16"):
            yield Issue("degrades", "the offsets in d2t have been rounded", "map-dtype")
        if spec.target_hidden_size != spec.hidden_size and not self.old and {EMBEDDING, HEAD} - set(tensors):
            yield Issue("fails", "it borrows from the target a table of another width", "tensor-missing")
        sections = spec.rope.options.mrope_section
        if sections and sum(sections) != spec.rotary_width // 2:
            yield Issue("fails", "mrope_section does not sum to the number of frequencies", "rope-settings")
        if self.old and case.target and case.target.quantised != spec.quantised:
            yield Issue("fails", "it builds the draft with the target's quantisation")
