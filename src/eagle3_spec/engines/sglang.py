"""How SGLang reads a draft: srt/models/llama_eagle3.py and kimi_k25_eagle3.py, and the targets' capture hooks."""

from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines import common
from eagle3_spec.engines.base import Engine, Fit, Serving, Spelling
from eagle3_spec.engines.issues import EngineFailure, Issue
from eagle3_spec.spec.config.dialects import EAGLE_CONFIG_IDS, TOP_LEVEL_IDS
from eagle3_spec.spec.draft import DraftSpec, Taps
from eagle3_spec.spec.pointers import ABSENT, Place
from eagle3_spec.spec.rope import yarn_mscale
from eagle3_spec.spec.taps import eagle_config_ids, eagle_config_taps, shifted
from eagle3_spec.spec.target import auto_dtype, context_length
from eagle3_spec.spec.tensors.names import LEGACY_NORMS
from eagle3_spec.spec.tensors.stored import FP8, INTEGERS, StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, FC, HEAD, Row
from eagle3_spec.wording import clip, flag, shell_join, show


class SGLang(Engine):
    name, title, later_norm = "sglang", "SGLang", "hidden_norm"

    @property
    def ids_place(self) -> Place:
        return EAGLE_CONFIG_IDS

    def build(self, draft: Checkpoint, with_flags: bool) -> DraftSpec:
        common.refuse_nested(draft)
        spec = common.parsed_spec(self.release, draft)
        if (kind := self.layer_kind(spec.architecture)) is None:
            raise EngineFailure(f"has no draft class {clip(spec.architecture)}", "class", ("architectures",))
        spec = self._mla(draft, spec) if kind == "mla" else self._llama(draft, spec)
        if spec.num_hidden_layers > 1 and (spec.mla or not self.has("several-layers")):
            raise EngineFailure("needs num_hidden_layers to be 1", "tensors", ("num_hidden_layers",))
        window = self._window(draft) if with_flags else None
        return replace(
            spec,
            windows=dict.fromkeys(range(spec.num_hidden_layers), window) if window else {},
            # It applies fc only to a state whose width is not the draft's own.
            use_aux_hidden_state=spec.use_aux_hidden_state and spec.input_width != spec.hidden_size,
            norm_before_residual=False,
            attention_bias=False,
            mlp_bias=False,
        )

    def _llama(self, draft: Checkpoint, spec: DraftSpec) -> DraftSpec:
        if not draft.parsed.states("draft_vocab_size"):
            raise EngineFailure("needs the key draft_vocab_size", place=("draft_vocab_size",))
        common.refuse_null(draft, "target_hidden_size")
        rope, options = replace(spec.rope, share=draft.parsed.flat.partial_rotary_factor or 1.0), spec.rope.options
        states = common.aux_count(self.release, draft, EAGLE_CONFIG_IDS)
        spec = replace(spec, rope=replace(rope, kind="default") if options.mrope_section else rope)
        if spec.rope.kind == "yarn" and self.has("yarn-mscale"):  # it ignores attention_factor
            amplitude = yarn_mscale(rope, 1.0)
            if options.mscale is not None and options.mscale_all_dim is not None:
                amplitude = yarn_mscale(rope, options.mscale) / yarn_mscale(rope, options.mscale_all_dim)
            spec = common.with_amplitude(spec, amplitude)
        return common.with_longest_dynamic_rope(replace(spec, num_aux_hidden_states=states))

    def _mla(self, draft: Checkpoint, spec: DraftSpec) -> DraftSpec:
        common.refuse_null(draft, "q_lora_rank")
        states = len(spec.ids.get(EAGLE_CONFIG_IDS) or spec.ids.get(TOP_LEVEL_IDS) or range(3))
        return replace(spec, mla=True, norm_before_fc=False, num_aux_hidden_states=states)

    def _window(self, draft: Checkpoint) -> int | None:
        """The value for its window flag, which covers every layer and so needs all of them to slide."""
        spec = draft.spec
        fits = self.has("window-flag") and not spec.mla and len(spec.windows) == spec.num_hidden_layers
        return spec.windows.get(0) if fits else None

    def parameters(self, draft: Checkpoint, built: DraftSpec) -> dict[str, Row]:
        table = super().parameters(draft, built)
        # These biases start as zeros, so they need not be loaded.
        table |= {name: replace(row, required=False) for name, row in common.output_biases(draft, built).items()}
        if built.tie_word_embeddings:
            del table[HEAD]
        return table

    def parameter_for(self, stored: str, built: DraftSpec, parameters: dict[str, Row]) -> str | None:
        if "d2t" in stored:
            return "d2t"
        if "layers.0." in stored and not self.has("numbered-names"):
            return None
        name = stored.replace("midlayer", "layers.0")
        if not built.mla:
            for legacy, new in LEGACY_NORMS.items():
                name = name.replace(legacy, new)
            name = name if "lm_head" in name else name.removeprefix("model.")
        return name if name in parameters else None

    def on_wrong_shape(self, row: Row, tensor: StoredTensor) -> Fit:
        if row.role == "map":
            return "unchecked"
        if row.excess(tensor.shape) < 0 and row.role in ("mlp", "output"):
            return "padded"
        return super().on_wrong_shape(row, tensor)

    def borrows(self, name: str, draft: Checkpoint, built: DraftSpec, is_stored: bool) -> str | None:
        if name == EMBEDDING or built.tie_word_embeddings:
            return EMBEDDING if built.target_hidden_size == built.hidden_size else None
        return HEAD if draft.parsed.flat.draft_vocab_size is None else None

    def taps(self, draft: Checkpoint, with_flags: bool) -> Taps | None:
        if (ids := draft.spec.ids.get(EAGLE_CONFIG_IDS)) is not None:  # an empty list captures nothing
            return eagle_config_taps(ids, draft.target, self.release.numberings)
        if draft.target and draft.target.architecture in self.release.shifted_default_targets:
            return shifted(draft.target.default_taps)
        return super().taps(draft, with_flags)

    def _shorter_context(self, draft: Checkpoint) -> int | None:
        """The draft's context, if the target's is longer."""
        own = context_length(draft.parsed.data)
        return own if draft.target and own < draft.target.context else None

    def _other_dtype(self, draft: Checkpoint) -> str | None:
        """The type that the target runs in, if the draft would run in another."""
        wanted = auto_dtype(draft.target.dtype, draft.target.model_type) if draft.target else None
        return wanted if wanted != auto_dtype(draft.spec.dtype, draft.spec.model_type) else None

    def other_issues(self, draft: Checkpoint, built: DraftSpec, with_flags: bool) -> Iterator[Issue]:
        spec, tensors = draft.declared, draft.layout_or_assumed.tensors
        if draft.target and not with_flags and (limit := self._shorter_context(draft)):
            reason = f"refuses a draft whose context, {limit:,}, is shorter than the target's, {draft.target.context:,}"
            yield Issue("fails", reason, "context", spec.place("max_position_embeddings"))
        if not with_flags and (dtype := self._other_dtype(draft)):
            reason = f"runs the draft in {auto_dtype(spec.dtype, spec.model_type)} and the target in {dtype}"
            yield Issue("fails", reason, "dtype", spec.place("dtype"))
        if "d2t" in tensors and tensors["d2t"].dtype not in INTEGERS:
            yield Issue("degrades", "does not convert d2t to integers, so its token ids are floats")
        if FC in tensors and tensors[FC].dtype in FP8 and not spec.mla:
            yield Issue("degrades", "never quantises fc, and loads the FP8 fc.weight without its scale")

    def splits(self, spec: DraftSpec, tp: int) -> dict[str, bool]:
        """SGLang pads a vocabulary until it splits evenly, so the vocabulary sizes never fail."""
        return {name: fits for name, fits in super().splits(spec, tp).items() if "vocab" not in name}

    def spellings(self, draft: Checkpoint, taps: Taps | None) -> Iterator[Spelling]:
        yield from super().spellings(draft, taps)
        spec, config = draft.spec, draft.parsed.flat
        if HEAD in draft.layout.tensors and spec.tie_word_embeddings:
            yield ("tie_word_embeddings",), False, "otherwise SGLang uses the embedding table as the head"
        if HEAD in draft.layout.tensors or (spec.tie_word_embeddings and not draft.parsed.states("draft_vocab_size")):
            yield ("draft_vocab_size",), spec.draft_vocab_size, "SGLang needs it to build the draft's own head"
        elif not spec.tie_word_embeddings:
            yield ("draft_vocab_size",), None, "null makes SGLang borrow the target's head"
        if common.nulls(draft, "target_hidden_size") and not spec.mla:
            yield ("target_hidden_size",), ABSENT, "SGLang raises on null"
        if (config.partial_rotary_factor or 1) != spec.rope.share and not spec.mla:
            yield ("partial_rotary_factor",), spec.rope.share, "SGLang reads it here"
        if taps and self.taps(draft, True) != taps:
            if (ids := eagle_config_ids(taps, draft.target, self.release.numberings)) is None:
                cause = "with this target" if draft.target else "without --target, whose class decides their numbering"
                raise EngineFailure(f"cannot be given the taps {show(taps)} {cause}")
            yield EAGLE_CONFIG_IDS, list(ids), f"taps {show(taps)}, as SGLang reads them"

    def command(self, draft: Checkpoint, serving: Serving) -> str:
        only_target_is_quantised = draft.target and draft.target.quantised and not draft.spec.quantised
        unquantised = "unquant" if only_target_is_quantised and self.has("draft-quantisation") else None
        words = [
            *(["sglang", "serve"] if self.has("serve-command") else ["python", "-m", "sglang.launch_server"]),
            *("--model-path", serving.target, *flag("--revision", serving.target_revision)),
            *flag("--tp-size", serving.tp),
            *("--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", serving.draft),
            *("--speculative-num-steps", str(serving.draft_tokens), "--speculative-eagle-topk", "1"),
            *("--speculative-num-draft-tokens", str(serving.draft_tokens + 1)),
            *flag("--speculative-draft-model-revision", serving.draft_revision),
            *flag("--speculative-draft-model-quantization", unquantised),
            *flag("--speculative-draft-window-size", self._window(draft)),
            *flag("--context-length", self._shorter_context(draft)),
            *flag("--dtype", self._other_dtype(draft)),
        ]
        return shell_join(words)

    def notes(self, draft: Checkpoint) -> Iterator[str]:
        if limit := self._shorter_context(draft):
            yield (
                f"--context-length limits the server to the draft's {limit:,} positions. To serve the target's whole "
                "context, drop it and set SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1. Acceptance may then fall."
            )
