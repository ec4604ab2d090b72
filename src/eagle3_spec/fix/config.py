"""Changes to config.json. Each restates what the files already say, in the spelling that the engines read."""

from typing import Any

from eagle3_spec.engines.sglang import LLAMA_CLASS, MLA_CLASS
from eagle3_spec.engines.taps import Taps, ascending, sglang_ids, sglang_taps, shifted
from eagle3_spec.engines.targets import sglang_numbering
from eagle3_spec.fix.draft import Refusal, Rewrite
from eagle3_spec.spec.config import ConfigV2, LayerConfig
from eagle3_spec.spec.dialects import ANGELSLIM_IDS_KEY, IDS_KEY
from eagle3_spec.spec.pointers import ABSENT, lookup, replaced, walk
from eagle3_spec.spec.rope import DEFAULT_THETA_TRAINERS, active_key
from eagle3_spec.spec.speculators import LAYER_KEY, TOP_LEVEL_KEYS
from eagle3_spec.spec.table import HEAD
from eagle3_spec.wording import show

DERIVABLE = ("head_dim", "draft_vocab_size", "num_key_value_heads")
_SPECULATORS_ONLY = (LAYER_KEY, "speculators_config", "speculators_model_type", "auto_map", "embed_requires_grad")
_ASK_FOR_TAPS = "State the trained taps with --taps, where tap t is the target's state after t layers."


def mend_config(rewrite: Rewrite, taps: Taps | None) -> None:
    _mend_spelling(rewrite)
    if rewrite.case.parsed.nested:
        _flatten(rewrite)
    _mend_sizes(rewrite)
    _mend_class(rewrite)
    _mend_flags(rewrite)
    _mend_rope(rewrite)
    _mend_ids(rewrite, taps)


def _mend_spelling(rewrite: Rewrite) -> None:
    case = rewrite.case
    if any(
        finding.rule in ("config-syntax", "duplicate-key") and finding.file == "config.json"
        for finding in case.findings
    ):
        rewrite.changes.append("config.json is written as plain JSON in UTF-8, with the last of any repeated key")
    read = case.parsed.model.model_dump(exclude_unset=True, exclude={"quantization_config"})
    for place, value in walk(read):
        given = lookup(rewrite.config, place)
        # Either type is read as a float in most places.
        tolerated = (
            type(given) is int
            and type(value) is float
            and not any(f.pointer == f"/{place[-1]}" for f in case.errors("number-type"))
        )
        if not isinstance(value, dict) and not (isinstance(value, list) and isinstance(given, list)) and not tolerated:
            rewrite.set(place, value, "the same value, as transformers reads it")


def _flatten(rewrite: Rewrite) -> None:
    """A key that stands on the wrong level has no effect, and must not gain one."""
    config, spec = rewrite.config, rewrite.case.declared
    layer_keys = {*LayerConfig.model_fields}
    flat_only = {*ConfigV2.model_fields} - layer_keys
    layer = {key: value for key, value in config[LAYER_KEY].items() if key not in flat_only}
    ignored_on_top = {*layer_keys, *flat_only, *_SPECULATORS_ONLY} - {*TOP_LEVEL_KEYS}
    top = {key: value for key, value in config.items() if key not in ignored_on_top and value is not None}
    # The version is the record that norm_output has the engines' meaning.
    stated = {"model_type": spec.model_type, "draft_vocab_size": spec.draft_vocab_size}
    rewrite.config = {"speculators_version": "unknown"} | layer | top | stated
    rewrite.changes.append(f"the speculators layout becomes the flat one: {LAYER_KEY} moves to the top level")
    rewrite.set(("norm_before_residual",), spec.norm_before_residual, "the default of speculators; vLLM's was true")


def _mend_sizes(rewrite: Rewrite) -> None:
    layout = rewrite.case.layout
    spec = layout.spec
    for item in layout.implied:
        rewrite.set((item.field,), item.value, "the weights imply it")
    if spec.dialect == "eagle":
        rewrite.set(("num_hidden_layers",), spec.num_hidden_layers, "the layers that are stored")
    if HEAD in layout.tensors:
        rewrite.set(("draft_vocab_size",), spec.draft_vocab_size, "without it, SGLang does not use the stored head")
    elif rewrite.serves("sglang") and not spec.tie_word_embeddings:
        rewrite.set(("draft_vocab_size",), None, "null makes SGLang borrow the target's head")
    elif "draft_vocab_size" not in rewrite.config:
        rewrite.set(("draft_vocab_size",), spec.draft_vocab_size, "SGLang needs the key")
    for key in ("target_hidden_size", "eagle_config"):
        if rewrite.config.get(key, ABSENT) is None:
            rewrite.set((key,), ABSENT, "some engines raise on null")


def _mend_class(rewrite: Rewrite) -> None:
    spec = rewrite.case.layout.spec
    name = MLA_CLASS if spec.mla else "Eagle3Qwen3ForCausalLM" if spec.qk_norm else LLAMA_CLASS
    if spec.qk_norm and rewrite.serves("sglang"):
        raise Refusal("SGLang has no draft class with Qwen3's query and key norms. Name --engine vllm alone.")
    rewrite.set(("architectures",), [name], "the class that the engines register for these tensors")


def _mend_flags(rewrite: Rewrite) -> None:
    layout = rewrite.case.layout
    spec, config = layout.spec, rewrite.config
    if spec.tie_word_embeddings and HEAD in layout.tensors:
        rewrite.set(("tie_word_embeddings",), False, "the draft has a head of its own")
    if config.get("use_aux_norm"):
        rewrite.set(("fc_norm",), True, "the spelling that every engine reads")
        rewrite.set(("use_aux_norm",), ABSENT, "its older spelling")
    if spec.norm_before_fc and rewrite.serves("tensorrt-llm"):
        rewrite.set(("eagle_config", "norm_before_fc"), True, "TensorRT-LLM reads it there")
    if spec.windows and not config.get("layer_types"):
        kinds = [
            "sliding_attention" if index in spec.windows else "full_attention"
            for index in range(spec.num_hidden_layers)
        ]
        rewrite.set(("layer_types",), kinds, "vLLM applies the sliding window by this list")


def _mend_rope(rewrite: Rewrite) -> None:
    case = rewrite.case
    rope = case.declared.rope
    if case.rope_is_in_doubt and case.target:
        raise Refusal(
            f"There is no rope_theta, and the files cannot tell 10000 from the target's {case.target.rope_theta:g}. "
            "Add the base that the draft was trained with to its config."
        )
    if "rope_theta" in case.declared.defaulted:
        if case.declared.dialect not in DEFAULT_THETA_TRAINERS:
            return
        rewrite.set(("rope_theta",), rope.theta, "this draft's trainer always uses it")
    given: dict[str, Any] = rewrite.config.get(active_key(case.parsed.flat)) or {}
    if "rope_type" not in given:
        given = {"rope_type": rope.kind} | given
    why = "transformers 4 reads it here"
    if rewrite.config.get("rope_theta") != rope.theta:
        rewrite.set(("rope_theta",), rope.theta, why)
    if rope.share != 1:
        rewrite.set(("partial_rotary_factor",), rope.share, "SGLang reads it here")
    if rope.kind != "default" and not rewrite.config.get("rope_scaling"):
        rewrite.set(("rope_scaling",), replaced(given, ("rope_theta",), ABSENT), why)
    if not rewrite.config.get("rope_parameters"):
        rewrite.set(("rope_parameters",), given | {"rope_theta": rope.theta}, "transformers 5 writes it here")


def _mend_ids(rewrite: Rewrite, stated: Taps | None) -> None:
    spec, target = rewrite.case.layout.spec, rewrite.case.target
    if (taps := _taps(rewrite, stated)) is None:
        return
    why = f"taps {show(taps)}"
    if spec.angelslim_ids:
        rewrite.set(
            (ANGELSLIM_IDS_KEY,),
            list(shifted(taps, -1)) if min(taps) > 0 else ABSENT,
            f"{why}, in AngelSlim's numbering",
        )
    rewrite.set((IDS_KEY,), list(taps), f"{why}, as vLLM reads them")
    nested = (
        spec.nested_ids
        if spec.nested_ids and sglang_taps(spec.nested_ids, target) == taps
        else sglang_ids(taps, target)
    )
    if nested is None and rewrite.serves("sglang"):
        cause = (
            "cannot be written for SGLang with this target"
            if target
            else "need --target, by whose class SGLang numbers them"
        )
        raise Refusal(f"The {why} {cause}.")
    if nested or lookup(rewrite.config, ("eagle_config", IDS_KEY)) is not ABSENT:
        rewrite.set(("eagle_config", IDS_KEY), list(nested) if nested else ABSENT, f"{why}, as SGLang reads them")
    if rewrite.config.get("num_aux_hidden_states") or (nested is None and len(taps) != 3):
        rewrite.set(("num_aux_hidden_states",), len(taps), "vLLM sizes fc by it")


def _taps(rewrite: Rewrite, stated: Taps | None) -> Taps | None:
    """None where there are no ids to write."""
    spec, trained = rewrite.case.layout.spec, rewrite.case.trained
    states = spec.num_aux_hidden_states if spec.use_aux_hidden_state else 0
    if stated is not None:
        possible = [item.value for item in rewrite.case.layout.readings if item.field == "num_aux_hidden_states"]
        if len(stated) not in (possible or [states]):
            raise Refusal(
                f"--taps names {len(stated)} layers, but the draft reads {(possible or [states])[0]} aux states."
            )
        return stated
    target = rewrite.case.target
    own_default = target is not None and sglang_numbering(target.architecture) == "shifted-default"
    if (trained.is_default and not own_default) or not states:
        return None
    if trained.doubt:
        raise Refusal(f"{trained.doubt} {_ASK_FOR_TAPS}")
    if trained.taps is None:
        raise Refusal(f"What the ids {show(spec.nested_ids)} mean depends on the target's class. Give --target.")
    if trained.taps != ascending(trained.taps):
        raise Refusal(
            f"fc reads the taps in the order {show(trained.taps)}, but the engines join them in ascending order."
        )
    return trained.taps
