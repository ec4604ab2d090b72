"""How SGLang loads an EAGLE-3 draft. Based on SGLang's srt/models/llama_eagle3.py and kimi_k25_eagle3.py."""

from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.algorithms.eagle3.spec import EAGLE_CONFIG_IDS, IDS_KEY, TOP_LEVEL_IDS, as_eagle3
from eagle3_spec.algorithms.eagle3.taps import aux_count_in_engine, eagle_config_ids, eagle_config_taps
from eagle3_spec.algorithms.eagle3.tensors import LEGACY_NORMS
from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import ConfigEdit, WrongShapeAction
from eagle3_spec.engines.config import null_keys, reject_null, reject_speculators_config, spec_through_transformers
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import EngineFailure, Issue
from eagle3_spec.engines.quantised import matrices_if_quantised, omits_layers, quantisation_issues
from eagle3_spec.engines.rope import llama_rope, mla_rope, parsed_rope
from eagle3_spec.engines.sglang import ALGORITHM, DRAFT, STEPS, TOKENS, TOPK
from eagle3_spec.engines.sglang.server import SGLangServer
from eagle3_spec.spec.draft import DraftSpec, Taps
from eagle3_spec.spec.paths import ABSENT
from eagle3_spec.spec.settings import DRAFT_TOKENS
from eagle3_spec.spec.tensors.packed import is_nvfp4
from eagle3_spec.spec.tensors.stored import INTEGERS, StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, FC, HEAD, Row
from eagle3_spec.wording import clip, flag, show


class SGLang(SGLangServer):
    algorithms = ("eagle3",)
    later_layers_norm_name = "hidden_norm"
    ids_path = EAGLE_CONFIG_IDS

    def build(self, draft: Checkpoint, flags: Flags) -> DraftSpec:
        reject_speculators_config(draft)
        architecture = draft.from_config.architecture
        if (layer_kind := self.layer_kind(architecture)) is None:
            reason = f"does not recognise the architecture {clip(architecture)}"
            raise EngineFailure(reason, "class", ("architectures",))
        spec = self._build_mla(draft) if layer_kind == "mla" else self._build_llama(draft)
        if spec.num_hidden_layers > 1 and (spec.mla or not self.has("several-layers")):
            raise EngineFailure("needs num_hidden_layers to be 1", "tensors", ("num_hidden_layers",))
        window = None if spec.mla else flags.window
        # The window flag does not count the current position, so the real window is one larger. Users often pass
        # the config's window unchanged, and we accept that, because one extra position is harmless.
        if window and window != draft.from_config.windows.get(0):
            window += 1
        return replace(
            as_eagle3(spec),
            windows=dict.fromkeys(range(spec.num_hidden_layers), window) if window else {},
            # SGLang skips fc if its input already has the draft's hidden size.
            use_aux_hidden_state=spec.uses_taps and spec.input_width != spec.hidden_size,
        )

    def _build_llama(self, draft: Checkpoint) -> DraftSpec:
        if not draft.parsed.has_key("draft_vocab_size"):
            raise EngineFailure("crashes because the config has no draft_vocab_size", path=("draft_vocab_size",))
        reject_null(draft, "target_hidden_size")
        rope = parsed_rope(self.release, draft, "llama")
        if rope.options.mrope_section:
            rope = replace(rope, kind="default")
        rope = llama_rope(self.release, rope, draft.from_weights.rotary_width)
        spec = spec_through_transformers(self.release, draft, "llama", rope)
        return spec.with_tap_count(aux_count_in_engine(self.release, draft, "llama", EAGLE_CONFIG_IDS))

    def _build_mla(self, draft: Checkpoint) -> DraftSpec:
        reject_null(draft, "q_lora_rank")
        spec = spec_through_transformers(self.release, draft, "mla", mla_rope(parsed_rope(self.release, draft, "mla")))
        ids = spec.ids.get(EAGLE_CONFIG_IDS) or spec.ids.get(TOP_LEVEL_IDS)
        return spec.with_tap_count(len(ids) if ids and self.release.reads("mla", IDS_KEY) else 3)

    def parameters(self, draft: Checkpoint, in_engine: DraftSpec) -> dict[str, Row]:
        table = super().parameters(draft, in_engine)
        if self.has("zeroed-output-bias"):
            table |= {name: replace(row, required=False) for name, row in table.items() if name.endswith("o_proj.bias")}
        if in_engine.tie_word_embeddings:
            del table[HEAD]
        return table

    def parameter_for(self, stored: str, in_engine: DraftSpec, parameters: dict[str, Row]) -> str | None:
        if "d2t" in stored:
            return "d2t"
        if "layers.0." in stored and not self.has("numbered-names"):
            return None
        name = stored.replace("midlayer", "layers.0")
        if not in_engine.mla:
            for legacy, new in LEGACY_NORMS.items():
                name = name.replace(legacy, new)
            name = name if "lm_head" in name else name.removeprefix("model.")
        return name if name in parameters else None

    def on_wrong_shape(self, row: Row, tensor: StoredTensor) -> WrongShapeAction:
        if row.role == "map":
            return "loads as is"
        if row.excess(tensor.shape) < 0 and row.role in ("mlp", "output"):
            return "pads"
        return super().on_wrong_shape(row, tensor)

    def target_tensor_for(self, name: str, draft: Checkpoint, in_engine: DraftSpec, is_stored: bool) -> str | None:
        if name == EMBEDDING or in_engine.tie_word_embeddings:
            return EMBEDDING if in_engine.target_hidden_size == in_engine.hidden_size else None
        return HEAD if draft.parsed.flat.draft_vocab_size is None else None

    def taps(self, draft: Checkpoint, flags: Flags) -> Taps | None:
        if (ids := draft.from_weights.ids.get(EAGLE_CONFIG_IDS)) is not None:  # an empty list captures nothing
            return eagle_config_taps(ids, draft.target, self.release)
        return super().taps(draft, flags)

    def other_issues(self, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> Iterator[Issue]:
        yield from super().other_issues(draft, in_engine, flags)
        tensors = draft.layout_or_assumed.tensors
        is_quantised = bool(matrices_if_quantised(draft))
        kv_b_proj = tensors.get("layers.0.self_attn.kv_b_proj.weight")
        if in_engine.mla and is_quantised and is_nvfp4(draft.quantisation):
            yield Issue("fails", "cannot load an MLA draft in NVFP4, because it builds such a draft unquantised")
        elif in_engine.mla and kv_b_proj and kv_b_proj.is_quantised:
            yield Issue("fails", "crashes on a quantised kv_b_proj")
        if is_quantised and omits_layers(draft.quantisation):
            reason = (
                "crashes because the decoder layers are in neither quantization_config's targets nor its ignore list"
            )
            yield Issue("fails", reason, path=("quantization_config",))
        if "d2t" in tensors and tensors["d2t"].dtype not in INTEGERS:
            yield Issue("degrades", "does not convert d2t to integers, so the drafted token ids are floats")
        modules = {FC: "model.fc" if in_engine.mla else None, HEAD: "lm_head"}
        yield from quantisation_issues(draft, modules, is_strict=False)

    def speculative_flags(self, draft_path: str | None, flags: Flags) -> list[str]:
        steps = flags.draft_tokens or DRAFT_TOKENS
        return [ALGORITHM, "EAGLE3", *flag(DRAFT, draft_path), STEPS, str(steps), TOPK, "1", TOKENS, str(steps + 1)]

    def required_config_edits(self, draft: Checkpoint, taps: Taps | None) -> Iterator[ConfigEdit]:
        yield from super().required_config_edits(draft, taps)
        spec = draft.from_weights
        has_head = HEAD in draft.layout_or_assumed.tensors
        if has_head and spec.tie_word_embeddings:
            yield ("tie_word_embeddings",), False, "otherwise SGLang uses the embedding table as lm_head"
        if has_head or (spec.tie_word_embeddings and not draft.parsed.has_key("draft_vocab_size")):
            yield ("draft_vocab_size",), spec.draft_vocab_size, "SGLang needs this key to build the draft's own lm_head"
        elif not spec.tie_word_embeddings:
            yield ("draft_vocab_size",), None, "null makes SGLang use the target's lm_head"
        if null_keys(draft, "target_hidden_size") and not spec.mla:
            yield ("target_hidden_size",), ABSENT, "SGLang crashes on null"
        if (draft.parsed.flat.partial_rotary_factor or 1) != spec.rope.rotary_fraction and not spec.mla:
            yield ("partial_rotary_factor",), spec.rope.rotary_fraction, "SGLang reads the value from this key"
        if taps and self.launched_taps(draft) != taps:
            layers = f"after layers {show(taps)}"
            if (ids := eagle_config_ids(taps, draft.target, self.release)) is not None:
                yield EAGLE_CONFIG_IDS, list(ids), f"makes SGLang read the target {layers}"
            elif draft.target:
                raise EngineFailure(f"cannot be configured to read this target {layers}")
            else:
                cause = "because the target's class decides how it numbers the layers"
                raise EngineFailure(f"cannot be configured to read the target {layers} without --target, {cause}")
