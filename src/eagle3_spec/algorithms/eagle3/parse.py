"""Parse an EAGLE-3 config in any trainer format, and build the `Eagle3Spec` that it describes."""

from typing import TYPE_CHECKING, Any

from eagle3_spec.algorithms.eagle3.config import PORTABLE_CLASSES, EagleConfig, standard_config
from eagle3_spec.algorithms.eagle3.formats import AUTOMODEL_CLASS, format_of, id_paths
from eagle3_spec.algorithms.eagle3.spec import EAGLE_CONFIG_IDS, TOP_LEVEL_IDS, Eagle3Spec
from eagle3_spec.algorithms.eagle3.taps import with_taps
from eagle3_spec.spec.config.parse import ParsedConfig, parse_config
from eagle3_spec.spec.draft import shifted
from eagle3_spec.spec.normalise import decoder_fields
from eagle3_spec.spec.paths import ConfigPath, lookup
from eagle3_spec.spec.target import TargetSpec

if TYPE_CHECKING:
    from eagle3_spec.algorithms.base import Algorithm

QWEN3_CLASSES = ("Eagle3Qwen3ForCausalLM", "Qwen3ForCausalLM")
"""The classes for which vLLM builds a Qwen3-style layer. No other engine has such a layer."""
_PLACEHOLDERS = {"architectures": [PORTABLE_CLASSES["llama"]], "speculators_model_type": "eagle3"}


def read_config(config: dict[str, Any]) -> ParsedConfig:
    if config.get("speculators_model_type") == "peagle":  # a P-EAGLE config differs only in this value
        config = config | {"speculators_model_type": "eagle3"}
    return parse_config(config, format_of(config), _PLACEHOLDERS)


def build_spec(algorithm: "Algorithm", parsed: ParsedConfig, target: TargetSpec | None) -> Eagle3Spec:
    fields = decoder_fields(parsed, Eagle3Spec, qk_norm=_has_qk_norm(parsed), mla=_is_mla(parsed))
    counts = aux_counts(parsed)
    # Findings about the number of taps point to the key that sets it, or else to where the layer ids belong.
    default_path = TOP_LEVEL_IDS if parsed.trainer_format.ids_path == TOP_LEVEL_IDS else EAGLE_CONFIG_IDS
    fields["paths"]["num_aux_hidden_states"] = next(iter(counts), default_path)
    tap_count = next(iter(counts.values()), 3)
    spec = Eagle3Spec(
        **fields, algorithm=algorithm, num_aux_hidden_states=tap_count, ids=_ids_with_vllm_fallback(parsed)
    )
    return with_taps(spec, target)


def id_lists(parsed: ParsedConfig) -> dict[ConfigPath, list[int]]:
    """Return the config's lists of aux layer ids by their paths, including empty lists and the trainers' own keys."""
    paths = id_paths(format_of(parsed.data))
    validated = parsed.flat.model_dump(include={str(path[0]) for path in paths})
    # A trainer's own key may not be a field of the model. Such a key is read from the raw JSON.
    lists = {path: lookup(validated if path[0] in validated else parsed.data, path) for path in paths}
    return {path: ids for path, ids in lists.items() if _is_id_list(ids)}


def _is_id_list(value: Any) -> bool:
    return isinstance(value, list) and all(type(index) is int for index in value)


def aux_counts(parsed: ParsedConfig) -> dict[ConfigPath, int]:
    """Return the number of aux hidden states that each key implies. The key with the highest priority is first."""
    config = standard_config(parsed)
    eagle_config = config.eagle_config or EagleConfig()
    counts: dict[ConfigPath, int | None] = {("num_aux_hidden_states",): config.num_aux_hidden_states}
    counts |= {path: len(ids) for path, ids in id_lists(parsed).items()}
    counts[("eagle_config", "num_aux_hidden_states")] = eagle_config.num_aux_hidden_states
    return {path: number for path, number in counts.items() if number}


def _ids_with_vllm_fallback(parsed: ParsedConfig) -> dict[ConfigPath, tuple[int, ...]]:
    lists = {path: tuple(ids) for path, ids in id_lists(parsed).items()}
    # If there are no top-level ids, vLLM falls back to the keys of other drafting algorithms.
    for path, offset in ((("target_layer_ids",), 1), (("eagle_config", "layer_ids"), 0)):
        ids = lookup(parsed.data, parsed.path_of(*path))
        if not lists.get(TOP_LEVEL_IDS) and _is_id_list(ids) and ids:
            lists[TOP_LEVEL_IDS] = shifted(ids, offset)
    return lists


def _has_qk_norm(parsed: ParsedConfig) -> bool:
    """Return whether the config selects a Qwen3-style layer, in vLLM or in the trainer that wrote it."""
    if parsed.trainer_format.class_key == "model_type":
        return parsed.flat.model_type == "qwen3"
    name = parsed.flat.architectures[0]
    return name in QWEN3_CLASSES or parsed.trainer_format.classes.get(name) == "qwen3"


def _is_mla(parsed: ParsedConfig) -> bool:
    """Return whether the config selects a layer with multi-head latent attention (MLA)."""
    name = parsed.flat.architectures[0]
    # With a Llama class, kv_lora_rank may be left over from the target. But Automodel has no other class for MLA.
    class_allows_mla = "llama" not in name.lower() or name == AUTOMODEL_CLASS
    return "deepseek" in name.lower() or (parsed.flat.kv_lora_rank is not None and class_allows_mla)
