"""Build the `Eagle3Spec` that a config describes, in whichever trainer format it is."""

from typing import TYPE_CHECKING, Any

from eagle3_spec.algorithms.eagle3.config import PORTABLE_CLASSES, EagleConfig, standard_config
from eagle3_spec.algorithms.eagle3.formats import AUTOMODEL_CLASS, format_of, trainer_id_offsets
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
_PLACEHOLDERS = {"architectures": [PORTABLE_CLASSES["llama"]], "speculators_model_type": "eagle3"}


def read_config(config: dict[str, Any]) -> ParsedConfig:
    if config.get("speculators_model_type") == "peagle":  # a parallel drafter's config differs only in this label
        config = config | {"speculators_model_type": "eagle3"}
    return parse_config(config, format_of(config), _PLACEHOLDERS)


def build_spec(algorithm: "Algorithm", parsed: ParsedConfig, target: TargetSpec | None) -> Eagle3Spec:
    fields = decoder_fields(parsed, Eagle3Spec, qk_norm=_has_qk_norm(parsed), mla=_is_mla(parsed))
    counts = aux_counts(parsed)
    usual_ids = TOP_LEVEL_IDS if parsed.trainer_format.ids_path == TOP_LEVEL_IDS else EAGLE_CONFIG_IDS
    fields["paths"]["num_aux_hidden_states"] = next(iter(counts), usual_ids)
    aux_states = next(iter(counts.values()), 3)
    spec = Eagle3Spec(**fields, algorithm=algorithm, num_aux_hidden_states=aux_states, ids=_ids(parsed))
    return with_taps(spec, target)


def id_lists(parsed: ParsedConfig) -> dict[ConfigPath, list[int]]:
    """The lists of aux layer ids under the engines' keys and under the trainers' own, empty ones included."""
    paths = (EAGLE_CONFIG_IDS, TOP_LEVEL_IDS, *trainer_id_offsets(format_of(parsed.data)))
    known = parsed.flat.model_dump(include={str(path[0]) for path in paths})
    # A dialect's own key need not be a field of the model.
    lists = {path: lookup(known if path[0] in known else parsed.data, path) for path in paths}
    return {path: ids for path, ids in lists.items() if _is_id_list(ids)}


def _is_id_list(value: Any) -> bool:
    return isinstance(value, list) and all(type(index) is int for index in value)


def aux_counts(parsed: ParsedConfig) -> dict[ConfigPath, int]:
    """The number of aux states by each key that gives one. The key that decides comes first."""
    config = standard_config(parsed)
    eagle = config.eagle_config or EagleConfig()
    counts: dict[ConfigPath, int | None] = {("num_aux_hidden_states",): config.num_aux_hidden_states}
    counts |= {path: len(ids) for path, ids in id_lists(parsed).items()}
    counts[("eagle_config", "num_aux_hidden_states")] = eagle.num_aux_hidden_states
    return {path: number for path, number in counts.items() if number}


def _ids(parsed: ParsedConfig) -> dict[ConfigPath, tuple[int, ...]]:
    lists = {path: tuple(ids) for path, ids in id_lists(parsed).items()}
    # Without top-level ids, vLLM falls back on the keys of other drafters.
    for path, offset in ((("target_layer_ids",), 1), (("eagle_config", "layer_ids"), 0)):
        ids = lookup(parsed.data, parsed.path_of(*path))
        if not lists.get(TOP_LEVEL_IDS) and _is_id_list(ids) and ids:
            lists[TOP_LEVEL_IDS] = shifted(ids, offset)
    return lists


def _has_qk_norm(parsed: ParsedConfig) -> bool:
    """Whether the class is the Qwen3-style one of vLLM, the one engine that has it, or of the trainer."""
    if parsed.trainer_format.class_key == "model_type":
        return parsed.flat.model_type == "qwen3"
    name = parsed.flat.architectures[0]
    return name in QWEN3_CLASSES or parsed.trainer_format.classes.get(name) == "qwen3"


def _is_mla(parsed: ParsedConfig) -> bool:
    """Under a Llama class name, kv_lora_rank may be a leftover. But NeMo Automodel gives every draft such a name."""
    name = parsed.flat.architectures[0]
    is_open = "llama" not in name.lower() or name == AUTOMODEL_CLASS
    return "deepseek" in name.lower() or (parsed.flat.kv_lora_rank is not None and is_open)
