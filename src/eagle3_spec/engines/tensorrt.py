"""How TensorRT-LLM's PyTorch backend reads a draft: _torch/models/modeling_speculative.py."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines import common
from eagle3_spec.engines.base import Engine, Fit, Serving, Spelling
from eagle3_spec.engines.issues import EngineFailure, Issue
from eagle3_spec.io.containers import SAFETENSORS, container_of
from eagle3_spec.spec.draft import DraftSpec, Taps
from eagle3_spec.spec.pointers import ABSENT
from eagle3_spec.spec.taps import ascending, shifted
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD, Row
from eagle3_spec.wording import clip, flag, listing, shell_join

_OPTIONS_FILE = "eagle3-options.yaml"
_NEVER_NULL = ("target_hidden_size", "eagle_config")


class TensorRTLLM(Engine):
    name, title, later_norm = "tensorrt-llm", "TensorRT-LLM", "hidden_norm"
    aliases = ("trtllm", "trt-llm", "tensorrt")

    def build(self, draft: Checkpoint, with_flags: bool) -> DraftSpec:
        common.refuse_nested(draft)
        common.refuse_null(draft, *_NEVER_NULL)
        spec, config = common.parsed_spec(self.release, draft), draft.parsed.flat
        return replace(
            spec,
            mla=bool(config.kv_lora_rank),
            num_aux_hidden_states=len(self.taps(draft, True) or range(spec.num_aux_hidden_states)) if with_flags else 3,
            fc_norm=bool(config.fc_norm),
            norm_before_fc=bool(config.eagle_config and config.eagle_config.norm_before_fc and not config.fc_norm),
            norm_before_residual=False,
            mlp_bias=False,
            windows={},
        )

    def parameter_for(self, stored: str, built: DraftSpec, parameters: dict[str, Row]) -> str | None:
        if stored.startswith("model.") or "qkv_proj" in stored or "gate_up_proj" in stored:
            raise EngineFailure(f"does not load {clip(stored)}, because its name has a prefix or it is fused")
        name = re.sub(r"^midlayer\.", "layers." if built.num_hidden_layers > 1 else "layers.0.", stored)
        return name if name in parameters else None

    def on_wrong_shape(self, row: Row, tensor: StoredTensor) -> Fit:
        return "refused"

    def borrows(self, name: str, draft: Checkpoint, built: DraftSpec, is_stored: bool) -> str | None:
        if name == EMBEDDING:
            return name if built.target_hidden_size == built.hidden_size else None
        return None if is_stored else name

    def taps(self, draft: Checkpoint, with_flags: bool) -> Taps | None:
        if with_flags and (taps := draft.spec.taps) and min(taps) > 0:  # its option counts the layers' outputs
            return ascending(taps)
        return super().taps(draft, with_flags)

    def other_issues(self, draft: Checkpoint, built: DraftSpec, with_flags: bool) -> Iterator[Issue]:
        weights, spec = draft.weights, draft.declared
        files = {name for name in draft.source.names if container_of(name) is SAFETENSORS} if weights else set()
        if weights and weights.index and (strays := sorted(files - set(weights.files))):
            yield Issue("unknown", f"ignores {weights.index}, and also loads {listing(strays)}")
        if weights and weights.container.suffix == ".pt":
            yield Issue("fails", "does not pick up .pt files")
        if spec.reduced and "d2t" not in draft.layout_or_assumed.tensors:
            yield Issue("fails", "needs d2t for a reduced vocabulary, and none is stored")
        if spec.tie_word_embeddings or not spec.use_aux_hidden_state:
            yield Issue("unknown", "cannot be judged on a draft with a tied head or without aux states")

    def spellings(self, draft: Checkpoint, taps: Taps | None) -> Iterator[Spelling]:
        yield from super().spellings(draft, taps)
        yield from (((key,), ABSENT, "TensorRT-LLM raises on null") for key in common.nulls(draft, *_NEVER_NULL))
        if draft.spec.tie_word_embeddings and HEAD in draft.layout.tensors:
            yield ("tie_word_embeddings",), False, "the draft has a head of its own"
        if draft.spec.fc_norm:
            yield ("fc_norm",), True, "TensorRT-LLM does not read use_aux_norm"
        if draft.spec.norm_before_fc:
            yield ("eagle_config", "norm_before_fc"), True, "TensorRT-LLM reads it here"

    def command(self, draft: Checkpoint, serving: Serving) -> str:
        settings: dict[str, object] = {"decoding_type": "Eagle3", "max_draft_len": serving.draft_tokens}
        settings["speculative_model"] = serving.draft
        if draft.spec.taps:
            settings["eagle3_layers_to_capture"] = shifted(draft.spec.taps, -1)
        options = json.dumps({"speculative_config": settings}, ensure_ascii=False)  # JSON is YAML too
        serve = ["trtllm-serve", serving.target, *flag("--tp_size", serving.tp), "--config", _OPTIONS_FILE]
        return f"printf '%s\\n' {shell_join([options])} > {_OPTIONS_FILE} && {shell_join(serve)}"
