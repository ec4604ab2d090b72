"""How TensorRT-LLM's PyTorch backend loads an EAGLE-3 draft. Based on its _torch/models/modeling_speculative.py.

We have read that code but never run it, so only a plain one-layer Llama draft can get the verdict `ok`.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import ConfigEdit, Engine, WrongShapeAction
from eagle3_spec.engines.config import null_keys, reject_null, reject_speculators_config, spec_through_transformers
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.issues import EngineFailure, Issue
from eagle3_spec.io.containers import SAFETENSORS, container_of
from eagle3_spec.spec.draft import DraftSpec, Taps, ascending, shifted
from eagle3_spec.spec.normalise import configured_windows
from eagle3_spec.spec.paths import ABSENT
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD, Row
from eagle3_spec.wording import clip, flag, listing, shell_join

_OPTIONS_FILE = "eagle3-options.yaml"
_NEVER_NULL = ("target_hidden_size", "eagle_config")


class TensorRTLLM(Engine):
    algorithms = ("eagle3",)
    name = "tensorrt-llm"
    title = "TensorRT-LLM"
    later_layers_norm_name = "hidden_norm"
    aliases = ("trtllm", "trt-llm", "tensorrt")

    def build(self, draft: Checkpoint, flags: Flags) -> DraftSpec:
        reject_speculators_config(draft)
        reject_null(draft, *_NEVER_NULL)
        layer_kind = "mla" if draft.parsed.flat.kv_lora_rank else "llama"
        spec = spec_through_transformers(self.release, draft, layer_kind, draft.from_config.rope)
        return spec.with_tap_count(len(flags.taps) if flags.taps else 3)

    def parameter_for(self, stored: str, in_engine: DraftSpec, parameters: dict[str, Row]) -> str | None:
        if stored.startswith("model.") or "qkv_proj" in stored or "gate_up_proj" in stored:
            cause = 'the name starts with "model."' if stored.startswith("model.") else "the tensor is fused"
            raise EngineFailure(f"cannot load {clip(stored)}, because {cause}")
        # With several layers, the engine expects midlayer.0, midlayer.1 and so on.
        name = re.sub(r"^midlayer\.", "layers." if in_engine.num_hidden_layers > 1 else "layers.0.", stored)
        return name if name in parameters else None

    def on_wrong_shape(self, row: Row, tensor: StoredTensor) -> WrongShapeAction:
        return "rejects"

    def target_tensor_for(self, name: str, draft: Checkpoint, in_engine: DraftSpec, is_stored: bool) -> str | None:
        if name == EMBEDDING:
            return name if in_engine.target_hidden_size == in_engine.hidden_size else None
        return None if is_stored else name

    def taps(self, draft: Checkpoint, flags: Flags) -> Taps | None:
        return flags.taps or super().taps(draft, flags)

    def needed_flags(self, draft: Checkpoint, asked: Flags) -> Flags:
        # eagle3_layers_to_capture selects the outputs of layers, so it cannot select tap 0, the embeddings.
        taps = draft.from_weights.taps
        return replace(super().needed_flags(draft, asked), taps=ascending(taps) if taps and min(taps) > 0 else None)

    def other_issues(self, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> Iterator[Issue]:
        weights = draft.weights
        if weights and weights.index:
            files = {name for name in draft.source.names if container_of(name) is SAFETENSORS}
            if unlisted := sorted(files - set(weights.files)):
                yield Issue("unknown", f"ignores {weights.index}, so it also loads {listing(unlisted)}")
        if weights and weights.container.suffix == ".pt" and not weights.training:
            yield Issue("fails", "does not load .pt files")
        if draft.from_config.has_reduced_vocab and "d2t" not in draft.layout_or_assumed.tensors:
            yield Issue("fails", "needs the vocabulary map (d2t) for a reduced vocabulary, but the checkpoint has none")
        if features := _untested_features(draft):
            reason = f"has not been tested by eagle3-spec, so its handling of {listing(features)} is unknown"
            yield Issue("unknown", reason)
        if draft.parsed.data.get("auto_map"):
            yield Issue("unknown", "always runs the custom code in the draft's auto_map", path=("auto_map",))

    def required_config_edits(self, draft: Checkpoint, taps: Taps | None) -> Iterator[ConfigEdit]:
        yield from super().required_config_edits(draft, taps)
        yield from (((key,), ABSENT, "TensorRT-LLM crashes on null") for key in null_keys(draft, *_NEVER_NULL))
        if draft.from_weights.tie_word_embeddings and HEAD in draft.layout_or_assumed.tensors:
            yield ("tie_word_embeddings",), False, "the draft has its own lm_head"

    def command(self, serving: Serving, flags: Flags) -> str:
        settings: dict[str, object] = {"decoding_type": "Eagle3", "max_draft_len": flags.draft_tokens}
        settings["speculative_model"] = serving.draft
        if flags.taps:
            settings["eagle3_layers_to_capture"] = shifted(flags.taps, -1)
        options = json.dumps({"speculative_config": settings}, ensure_ascii=False)  # JSON is valid YAML
        serve = ["trtllm-serve", str(serving.target), *flag("--tp_size", flags.tp), "--config", _OPTIONS_FILE]
        serve += ["--trust_remote_code"] if flags.remote_code else []
        return f"printf '%s\\n' {shell_join([options])} > {_OPTIONS_FILE} && {shell_join(serve)}"

    def notes(self, draft: Checkpoint, serving: Serving, flags: Flags) -> Iterator[str]:
        for model, revision in ((serving.draft, serving.draft_revision), (serving.target, serving.target_revision)):
            if revision:
                yield f"This command does not pin {model} to {revision}. Download that revision, and give its folder."


def _untested_features(draft: Checkpoint) -> list[str]:
    """Describe each way in which the draft differs from a plain one-layer Llama draft."""
    spec = draft.from_weights
    names = [row.name for row in spec.settings_in_use() if row.name != "rms_norm_eps"]
    features = {
        f"the RoPE type {spec.rope.kind}": spec.rope.kind != "default",
        "partial_rotary_factor": spec.rope.rotary_fraction != 1,
        "mrope_section": spec.rope.options.mrope_section,
        "a sliding window": configured_windows(draft.parsed.flat),
        "several layers": spec.num_hidden_layers > 1,
        f"{spec.tap_count} aux hidden states": spec.tap_count != 3,
        "a hidden size that differs from the target's": spec.target_hidden_size != spec.hidden_size,
        "a shorter context than the target's": draft.target and spec.rope.max_length < draft.target.context,
        "quantised weights": spec.quantised,
        f"the model_type {clip(spec.model_type)}": spec.model_type != "llama",
    }
    return names + [name for name, is_present in features.items() if is_present]
