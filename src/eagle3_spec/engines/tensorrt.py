"""How TensorRT-LLM's PyTorch backend reads a draft: _torch/models/modeling_speculative.py."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from eagle3_spec.engines import common
from eagle3_spec.engines.base import Engine, Fit, Issue, Model, Raises
from eagle3_spec.engines.case import Case
from eagle3_spec.engines.taps import Taps, ascending
from eagle3_spec.spec.frequencies import amplitude
from eagle3_spec.spec.table import EMBEDDING, Row
from eagle3_spec.spec.tensors import StoredTensor
from eagle3_spec.wording import clip, listing


@dataclass(frozen=True)
class TensorRTLLM(Engine):
    def build(self, case: Case, flagged: bool) -> Model:
        common.refuse_speculators(case)
        for key in ("target_hidden_size", "eagle_config"):
            common.refuse_null(case, key)
        spec, config = common.stated_spec(self, case), case.parsed.flat
        nested = config.eagle_config
        spec = replace(
            spec,
            mla=bool(config.kv_lora_rank),
            num_aux_hidden_states=spec.num_aux_hidden_states if flagged else 3,
            fc_norm=bool(config.fc_norm),
            norm_before_fc=bool(nested and nested.norm_before_fc and not config.fc_norm),
            norm_before_residual=False,
            mlp_bias=False,
            windows={},
        )
        return Model(spec, amplitude(spec.rope), "hidden_norm")

    def parameters(self, case: Case, model: Model) -> dict[str, Row]:
        return common.table_of(case, model.spec, model.later_norm)

    def slot(self, stored: str, model: Model, parameters: dict[str, Row]) -> str | None:
        if stored.startswith("model.") or "qkv_proj" in stored or "gate_up_proj" in stored:
            raise Raises(f"it does not load {clip(stored)}, a prefixed or fused name", "tensor-prefix")
        several = model.spec.num_hidden_layers > 1
        name = re.sub(r"^midlayer\.", "layers." if several else "layers.0.", stored)
        return name if name in parameters else None

    def misfit(self, name: str, row: Row, tensor: StoredTensor) -> Fit:
        return "refused"

    def borrows(self, name: str, case: Case, model: Model, stored: bool) -> str | None:
        if name == EMBEDDING:
            return name if model.spec.target_hidden_size == model.spec.hidden_size else None
        return None if stored else name

    def reads_ids(self, case: Case) -> bool:
        return False

    def taps(self, case: Case, flagged: bool) -> Taps | None:
        if flagged and (taps := case.trained.taps) and min(taps) > 0:  # its option counts layers' outputs
            return ascending(taps)
        return case.target.default_taps if case.target else None

    def quirks(self, case: Case, model: Model, flagged: bool) -> Iterator[Issue]:
        weights, spec = case.checkpoint.weights, case.declared
        if (
            weights
            and weights.index
            and (
                strays := [
                    f for f in case.checkpoint.source.names if f.endswith(".safetensors") and f not in weights.files
                ]
            )
        ):
            yield Issue("unknown", f"it ignores the index, and also loads {listing(strays)}", "stray-weights")
        if weights and any(file.endswith(".pt") for file in weights.files):
            yield Issue("fails", "it does not pick up .pt files")
        if spec.reduced and "d2t" not in case.layout.tensors:
            yield Issue("fails", "it needs d2t", "map-missing")
        if spec.tie_word_embeddings or not spec.use_aux_hidden_state:
            yield Issue("unknown", "how it treats a tied head, or a draft without aux states, is not established")
        for finding in case.errors("map-absolute", "map-range"):
            yield Issue("degrades", "it proposes the wrong tokens", finding.rule)
