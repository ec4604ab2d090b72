"""How llama.cpp converts an EAGLE-3 draft to GGUF and loads it.

Based on llama.cpp's conversion/llama.py, src/models/eagle3.cpp and common/speculative.cpp.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.algorithms.eagle3.config import standard_config
from eagle3_spec.algorithms.eagle3.spec import TOP_LEVEL_IDS, as_eagle3
from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import ConfigEdit, WrongShapeAction
from eagle3_spec.engines.config import require_speculators_keys, spec_in_engine
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import EngineFailure, Issue
from eagle3_spec.engines.llamacpp.server import LlamaCppServer
from eagle3_spec.engines.quantised import matrices_if_quantised
from eagle3_spec.engines.rope import with_options
from eagle3_spec.io.containers import GGUF
from eagle3_spec.spec.config.gguf import BPE_TOKENIZERS, PRE_TOKENIZER, TOKENIZER
from eagle3_spec.spec.draft import DraftSpec, Taps
from eagle3_spec.spec.paths import dotted
from eagle3_spec.spec.rope import Rope
from eagle3_spec.spec.tensor_names import is_scale
from eagle3_spec.spec.tensors.packed import PACKED_INTEGERS, weight_groups
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD, Row, tensor_table
from eagle3_spec.wording import clip, listing, show

# The weights files that the converter reads when there is no index file.
_CONVERTED_FILE = re.compile(r"model.*\.safetensors|pytorch_model.*\.bin")
_SUPPORTED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ROPE_OPTIONS = {"factor", "low_freq_factor", "high_freq_factor"}


class LlamaCpp(LlamaCppServer):
    algorithms = ("eagle3",)
    ids_path = TOP_LEVEL_IDS
    sorts_taps = False
    missing_weight_effect = "fails"

    def effect_of(self, finding: Issue, draft: Checkpoint) -> Issue:
        # If transformers rejects a config, the converter falls back to the raw JSON, which may or may not work.
        if finding.effect != "fails" or finding.path is None or _is_gguf(draft):
            return finding
        reason = f"may or may not tolerate the error in {dotted(finding.path)}"
        return replace(finding, effect="unreadable", reason=reason)

    def build(self, draft: Checkpoint, flags: Flags) -> DraftSpec:
        architecture = draft.from_config.architecture
        if self.layer_kind(architecture) is None:
            raise EngineFailure(f"has no converter for the class {clip(architecture)}", "class", ("architectures",))
        if not draft.parsed.has_key("draft_vocab_size"):
            raise EngineFailure("converts a draft only if it has the key draft_vocab_size", path=("draft_vocab_size",))
        if draft.from_weights.trainer_format.is_speculators:
            _check_speculators_config(draft)
        spec = spec_in_engine(self.release, draft, "llama", _rope(draft))
        if spec.num_hidden_layers != 1:
            raise EngineFailure("needs num_hidden_layers to be 1", "tensors", spec.path_of("num_hidden_layers"))
        if draft.target and draft.parsed.data.get("target_hidden_size") is None:
            spec = replace(spec, target_hidden_size=draft.target.hidden_size)
        d2t = draft.layout_or_assumed.tensors.get("d2t")
        draft_vocab_size = d2t.elements if d2t else spec.vocab_size  # llama.cpp ignores the value in the config
        return replace(as_eagle3(spec), draft_vocab_size=draft_vocab_size, num_aux_hidden_states=3)

    def parameters(self, draft: Checkpoint, in_engine: DraftSpec) -> dict[str, Row]:
        return {name: row for name, row in tensor_table(in_engine).items() if name != "t2d"}

    def reads_file(self, file: str, draft: Checkpoint) -> bool:
        if _is_gguf(draft) or not draft.has_layout or (draft.weights and draft.weights.index):
            return True
        return bool(_CONVERTED_FILE.fullmatch(file))

    def parameter_for(self, stored: str, in_engine: DraftSpec, parameters: dict[str, Row]) -> str | None:
        if in_engine.trainer_format.tensor_names:  # the format has its own names for the tensors, as GGUF does
            name = in_engine.trainer_format.tensor_names.get(stored, "")
        elif stored == "t2d" or stored.endswith(".rotary_emb.inv_freq") or (is_scale(stored) and in_engine.quantised):
            return None
        else:
            name = _converted_name(stored)
        if name not in parameters:
            raise EngineFailure(f"rejects the unexpected tensor {clip(stored)}")
        return name

    def on_wrong_shape(self, row: Row, tensor: StoredTensor) -> WrongShapeAction:
        return "rejects"

    def target_tensor_for(self, name: str, draft: Checkpoint, in_engine: DraftSpec, is_stored: bool) -> str | None:
        return None if is_stored else name

    def taps(self, draft: Checkpoint, flags: Flags) -> Taps | None:
        if _is_gguf(draft):
            return draft.from_weights.taps or super().taps(draft, flags)
        listed = standard_config(draft.parsed).eagle_aux_hidden_state_layer_ids
        return tuple(listed) if listed else super().taps(draft, flags)

    def other_issues(self, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> Iterator[Issue]:
        tensors = draft.layout_or_assumed.tensors
        target = draft.target
        tokens = draft.proposed_tokens
        if tokens and not 0 <= min(tokens) <= max(tokens) < (target or in_engine).vocab_size:
            yield Issue("fails", "rejects a vocabulary map (d2t) that points beyond the vocabulary")
        if _is_gguf(draft) and "d2t" in tensors and tensors["d2t"].dtype != "I64":
            yield Issue("fails", "needs d2t to be stored as I64")
        yield from self._tokenizer_issues(draft) if _is_gguf(draft) else _converter_issues(draft)
        if not draft.from_config.uses_taps:
            yield Issue("fails", "cannot run a draft that uses no aux hidden states")
        if in_engine.has_reduced_vocab and HEAD not in tensors:
            yield Issue("fails", "uses the target's lm_head, which does not fit the vocabulary map (d2t)", "tensors")
        if in_engine.target_hidden_size != in_engine.hidden_size and {EMBEDDING, HEAD} - {*tensors}:
            yield Issue("fails", "uses the target's embedding table or lm_head, whose hidden size is not the draft's")
        reads_last_layer = target and target.layers in (self.taps(draft, flags) or ())
        if target and reads_last_layer and self.release.capture(target.architecture).last_tap:
            reason = "may apply the target's final norm to the last layer's hidden state before the draft reads it"
            yield Issue("unknown", reason)

    def _tokenizer_issues(self, draft: Checkpoint) -> Iterator[Issue]:
        """Check that this release has the GGUF's tokenizer, which a newer converter may have written."""
        model, pre_tokenizer = (draft.parsed.data.get(key) for key in (TOKENIZER, PRE_TOKENIZER))
        if model not in self.release.choices["tokenizer"]:
            yield Issue("fails", f"does not know the tokenizer {show(model)}")
        elif model in BPE_TOKENIZERS and pre_tokenizer and pre_tokenizer not in self.release.choices["pre-tokenizer"]:
            yield Issue("fails", f"does not know the pre-tokenizer {show(pre_tokenizer)}")

    def required_config_edits(self, draft: Checkpoint, taps: Taps | None) -> Iterator[ConfigEdit]:
        yield from super().required_config_edits(draft, taps)
        if not draft.parsed.has_key("draft_vocab_size"):
            why = "llama.cpp's converter recognises a draft by this key"
            yield ("draft_vocab_size",), draft.from_weights.draft_vocab_size, why
        if taps and self.taps(draft, Flags()) != taps:
            yield TOP_LEVEL_IDS, list(taps), f"makes llama.cpp read the target after layers {list(taps)}"


def _is_gguf(draft: Checkpoint) -> bool:
    return draft.location.config_container is GGUF


def _check_speculators_config(draft: Checkpoint) -> None:
    """Raise `EngineFailure` if a speculators config lacks a key that the converter needs."""
    require_speculators_keys(draft, "rms_norm_eps", "max_position_embeddings")
    rope = draft.from_config.rope
    if rope.kind == "yarn" and not rope.options.original_max_position_embeddings:
        reason = "needs original_max_position_embeddings for YaRN in transformer_layer_config"
        raise EngineFailure(reason, path=draft.from_weights.path_of("rope_scaling"))


def _converted_name(stored: str) -> str:
    """Return the standard name that the converter gives a tensor. It accepts the prefix `model.` on most names."""
    if stored.startswith("midlayer."):
        return stored.replace("midlayer.", "layers.0.", 1)
    name = stored.removeprefix("model.")
    return stored if name in ("d2t", "input_norm.weight") else name


def _rope(draft: Checkpoint) -> Rope:
    """Return llama.cpp's RoPE. It ignores partial_rotary_factor, and for YaRN reads only the factor and the length."""
    rope = draft.from_config.rope
    if _is_gguf(draft) and rope.kind == "longrope":  # a GGUF stores Llama 3's scaling as one divisor per frequency
        return rope
    rope_type = rope.kind if rope.kind in _SUPPORTED_ROPE_TYPES else "default"
    return with_options(replace(rope, kind=rope_type, rotary_fraction=1.0), _ROPE_OPTIONS)


def _converter_issues(draft: Checkpoint) -> Iterator[Issue]:
    if len(set(draft.proposed_tokens)) < len(draft.proposed_tokens):
        yield Issue("fails", "rejects a vocabulary map (d2t) that lists a token twice")
    weights = draft.weights
    if weights and weights.listed and weights.listed != weights.tensors.keys():
        yield Issue("fails", f"rejects shards that do not contain exactly the tensors that {weights.index} lists")
    elif weights and not (weights.index or weights.training):
        files = {tensor.file for tensor in weights.tensors.values()}
        if unread := sorted(name for name in files if not _CONVERTED_FILE.fullmatch(name)):
            yield Issue("fails", f"converts only model*.safetensors or pytorch_model*.bin, and not {listing(unread)}")
    yield from _quantisation_issues(draft)


def _quantisation_issues(draft: Checkpoint) -> Iterator[Issue]:
    matrices = matrices_if_quantised(draft).values()
    is_fp8 = draft.quantisation.get("quant_method") == "fp8"
    is_packed = any(matrix.dtype in PACKED_INTEGERS for matrix in matrices)
    if is_fp8 and (scales := [name for name in draft.tensors if name.endswith(".weight_scale")]):
        yield Issue("fails", f"rejects {clip(scales[0])}, because it converts FP8 weights only with weight_scale_inv")
    elif is_packed and [group["weights"].get("strategy") for group in weight_groups(draft.quantisation)] != ["group"]:
        reason = 'converts packed integer weights only if they have one config group, with the strategy "group"'
        yield Issue("fails", reason)
    elif other_types := {matrix.type_name for matrix in matrices if matrix.is_quantised} - {*PACKED_INTEGERS}:
        yield Issue("unknown", f"is not known to convert a draft with {listing(sorted(other_types))} weights")
