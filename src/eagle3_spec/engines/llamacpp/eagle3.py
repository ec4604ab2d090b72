"""How llama.cpp converts a draft and runs it: conversion/llama.py, src/models/eagle3.cpp and common/speculative.cpp."""

import re
from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.algorithms.eagle3.config import standard_config
from eagle3_spec.algorithms.eagle3.spec import TOP_LEVEL_IDS, as_eagle3
from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import ConfigEdit, Engine, Fit
from eagle3_spec.engines.config import spec_in_engine
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.issues import EngineFailure, Issue
from eagle3_spec.engines.llamacpp import command
from eagle3_spec.engines.quantised import matrices_if_quantised
from eagle3_spec.engines.rope import with_options
from eagle3_spec.io.containers import GGUF
from eagle3_spec.spec.config.gguf import BPE_TOKENIZERS, PRE_TOKENIZER, TOKENIZER
from eagle3_spec.spec.draft import DraftSpec, Taps
from eagle3_spec.spec.paths import ConfigPath, dotted
from eagle3_spec.spec.rope import Rope
from eagle3_spec.spec.tensor_names import is_scale
from eagle3_spec.spec.tensors.packed import PACKED_INTEGERS, schemes
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD, Row, tensor_table
from eagle3_spec.wording import clip, listing, show

_CONVERTED_FILE = re.compile(r"model.*\.safetensors|pytorch_model.*\.bin")
_NO_DEFAULTS = ("rms_norm_eps", "max_position_embeddings")
_PLAIN_ROPE = ("default", "linear", "llama3", "yarn")
_ROPE_OPTIONS = {"factor", "low_freq_factor", "high_freq_factor"}


class LlamaCpp(Engine):
    algorithm = "eagle3"
    name, title, aliases = "llama.cpp", "llama.cpp", ("llamacpp", "llama-cpp")
    native_container = GGUF
    sorts_taps = False
    missing_weight = "fails"

    @property
    def ids_path(self) -> ConfigPath:
        return TOP_LEVEL_IDS

    def effect_of(self, finding: Issue, draft: Checkpoint) -> Issue:
        """Where transformers refuses a config, the converter takes the raw JSON, and may or may not get on with it."""
        if finding.effect != "fails" or finding.path is None or _is_gguf(draft):
            return finding
        return replace(finding, effect="unreadable", reason=f"may get past the error in {dotted(finding.path)}")

    def build(self, draft: Checkpoint, flags: Flags) -> DraftSpec:
        if self.layer_kind(name := draft.from_config.architecture) is None:
            raise EngineFailure(f"has no converter for the class {clip(name)}", "class", ("architectures",))
        if not draft.parsed.has_key("draft_vocab_size"):
            raise EngineFailure("converts a draft only if it has the key draft_vocab_size", path=("draft_vocab_size",))
        if draft.from_weights.trainer_format.nested and (
            absent := [key for key in _NO_DEFAULTS if not draft.parsed.has_key(key)]
        ):
            raise EngineFailure(
                f"needs {absent[0]} in transformer_layer_config", path=draft.from_weights.path_of(absent[0])
            )
        rope = draft.from_config.rope
        if (
            draft.from_weights.trainer_format.nested
            and rope.kind == "yarn"
            and not rope.options.original_max_position_embeddings
        ):
            reason = "needs original_max_position_embeddings for YaRN in transformer_layer_config"
            raise EngineFailure(reason, path=draft.from_weights.path_of("rope_scaling"))
        spec = spec_in_engine(self.release, draft, "llama", _rope(draft))
        if spec.num_hidden_layers != 1:
            raise EngineFailure("needs num_hidden_layers to be 1", "tensors", spec.path_of("num_hidden_layers"))
        stated, d2t = draft.parsed.data.get, draft.layout_or_assumed.tensors.get("d2t")
        if draft.target and stated("target_hidden_size") is None:
            spec = replace(spec, target_hidden_size=draft.target.hidden_size)
        drafted = d2t.elements if d2t else spec.vocab_size  # the config's size is not read
        return replace(as_eagle3(spec), draft_vocab_size=drafted, num_aux_hidden_states=3)

    def parameters(self, draft: Checkpoint, in_engine: DraftSpec) -> dict[str, Row]:
        return {name: row for name, row in tensor_table(in_engine).items() if name != "t2d"}

    def opens(self, file: str, draft: Checkpoint) -> bool:
        is_chosen = _is_gguf(draft) or not draft.has_layout or bool(draft.weights and draft.weights.index)
        return is_chosen or bool(_CONVERTED_FILE.fullmatch(file))

    def parameter_for(self, stored: str, in_engine: DraftSpec, parameters: dict[str, Row]) -> str | None:
        if in_engine.trainer_format.tensor_names:
            name = in_engine.trainer_format.tensor_names.get(stored, "")
        elif stored == "t2d" or stored.endswith(".rotary_emb.inv_freq") or (is_scale(stored) and in_engine.quantised):
            return None
        else:
            name = _converted_name(stored)
        if name not in parameters:
            raise EngineFailure(f"has no place for {clip(stored)}")
        return name

    def on_wrong_shape(self, row: Row, tensor: StoredTensor) -> Fit:
        return "refused"

    def borrows(self, name: str, draft: Checkpoint, in_engine: DraftSpec, is_stored: bool) -> str | None:
        return None if is_stored else name

    def taps(self, draft: Checkpoint, flags: Flags) -> Taps | None:
        listed = (
            draft.from_weights.taps
            if _is_gguf(draft)
            else standard_config(draft.parsed).eagle_aux_hidden_state_layer_ids
        )
        return tuple(listed) if listed else super().taps(draft, flags)

    def other_issues(self, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> Iterator[Issue]:
        tensors, target, tokens = draft.layout_or_assumed.tensors, draft.target, draft.proposed_tokens
        if tokens and not 0 <= min(tokens) <= max(tokens) < (target or in_engine).vocab_size:
            yield Issue("fails", "refuses a d2t that points beyond the vocabulary")
        if _is_gguf(draft) and "d2t" in tensors and tensors["d2t"].dtype != "I64":
            yield Issue("fails", "needs d2t to be stored as I64")
        yield from self._tokenizer_issues(draft) if _is_gguf(draft) else _converter_issues(draft)
        if not draft.from_config.uses_taps:
            yield Issue("fails", "cannot run a draft without aux states")
        if in_engine.reduced and HEAD not in tensors:
            yield Issue("fails", "takes the target's head, which does not fit d2t", "tensors")
        if in_engine.target_hidden_size != in_engine.hidden_size and {EMBEDDING, HEAD} - {*tensors}:
            yield Issue("fails", "borrows the target's embedding table or head, whose width is not hidden_size")
        takes_last = target and target.layers in (self.taps(draft, flags) or ())
        if target and takes_last and self.release.capture(target.architecture).last_tap:
            yield Issue("unknown", "may give the last tap after the target's final norm")

    def _tokenizer_issues(self, draft: Checkpoint) -> Iterator[Issue]:
        """A file from a later converter may name a tokenizer that this release does not have."""
        model, pre_tokenizer = (draft.parsed.data.get(key) for key in (TOKENIZER, PRE_TOKENIZER))
        if model not in self.release.choices["tokenizer"]:
            yield Issue("fails", f"does not know the tokenizer {show(model)}")
        elif model in BPE_TOKENIZERS and pre_tokenizer and pre_tokenizer not in self.release.choices["pre-tokenizer"]:
            yield Issue("fails", f"does not know the pre-tokenizer {show(pre_tokenizer)}")

    def splits(self, spec: DraftSpec, tp: int) -> dict[str, bool]:
        return {}

    def required_config_edits(self, draft: Checkpoint, taps: Taps | None) -> Iterator[ConfigEdit]:
        yield from super().required_config_edits(draft, taps)
        spec = draft.from_weights
        if not draft.parsed.has_key("draft_vocab_size"):
            yield ("draft_vocab_size",), spec.draft_vocab_size, "llama.cpp's converter knows a draft by this key"
        if taps and self.taps(draft, Flags()) != taps:
            yield TOP_LEVEL_IDS, list(taps), f"taps {list(taps)}, as llama.cpp reads them"

    def needed_flags(self, draft: Checkpoint, asked: Flags) -> Flags:
        return replace(super().needed_flags(draft, asked), remote_code=None, dtype=draft.from_weights.dtype)

    def command(self, serving: Serving, flags: Flags) -> str:
        return command.write(serving, flags)

    def notes(self, draft: Checkpoint, serving: Serving, flags: Flags) -> Iterator[str]:
        return command.notes(draft, serving, flags)


def _is_gguf(draft: Checkpoint) -> bool:
    return draft.location.config_container is GGUF


def _converted_name(stored: str) -> str:
    """The converter takes the prefix `model.` on some names only."""
    if stored.startswith("midlayer."):
        return stored.replace("midlayer.", "layers.0.", 1)
    name = stored.removeprefix("model.")
    return stored if name in ("d2t", "input_norm.weight") else name


def _rope(draft: Checkpoint) -> Rope:
    """It rotates the whole head, and of YaRN's options reads only the factor and the original context."""
    rope = draft.from_config.rope
    if _is_gguf(draft) and rope.kind == "longrope":  # the divisors that the converter made of Llama 3's scaling
        return rope
    return with_options(
        replace(rope, kind=rope.kind if rope.kind in _PLAIN_ROPE else "default", share=1.0), _ROPE_OPTIONS
    )


def _converter_issues(draft: Checkpoint) -> Iterator[Issue]:
    if len(set(draft.proposed_tokens)) < len(draft.proposed_tokens):
        yield Issue("fails", "refuses a d2t that names a token twice")
    if (weights := draft.weights) and weights.listed and weights.listed != weights.tensors.keys():
        yield Issue("fails", f"refuses shards that do not hold exactly what {weights.index} lists")
    elif weights and not weights.index:
        files = {tensor.file for tensor in weights.tensors.values()}
        if unread := sorted(name for name in files if not _CONVERTED_FILE.fullmatch(name)):
            yield Issue("fails", f"converts only model*.safetensors or pytorch_model*.bin, and not {listing(unread)}")
    is_fp8 = draft.quantisation.get("quant_method") == "fp8"
    if is_fp8 and (scales := [name for name in draft.tensors if name.endswith(".weight_scale")]):
        yield Issue("fails", f"has no place for {clip(scales[0])}: it converts FP8 weights only with weight_scale_inv")
    elif any(item.dtype in PACKED_INTEGERS for item in matrices_if_quantised(draft).values()) and not _has_one_grouping(
        draft
    ):
        yield Issue("fails", "converts packed integers only if they have one config group, with the strategy group")
    elif other := {item.type_name for item in matrices_if_quantised(draft).values() if item.is_quantised} - {
        *PACKED_INTEGERS
    }:
        yield Issue("unknown", f"is not known to convert a draft with {listing(sorted(other))} weights")


def _has_one_grouping(draft: Checkpoint) -> bool:
    return [group["weights"].get("strategy") for group in schemes(draft.quantisation)] == ["group"]
