"""Export EAGLE-3's tensor table as schemas/tensors/v1.json."""

from dataclasses import replace

from eagle3_spec.algorithms.eagle3.algorithm import EAGLE3
from eagle3_spec.algorithms.eagle3.formats import AUTOMODEL_CLASS, FORMATS, STANDARD, Eagle3Format, id_paths
from eagle3_spec.algorithms.eagle3.parse import QWEN3_CLASSES
from eagle3_spec.algorithms.eagle3.tensors import LEGACY_NORMS
from eagle3_spec.spec.config.formats import Mark
from eagle3_spec.spec.config.models import DRAFT_MODEL_TYPES
from eagle3_spec.spec.settings import Setting
from scripts.export.constraints import FORMATS_WITH_OWN_IDS, earlier_marks
from scripts.export.table import FORMAT, FUSED, TYPES, defaults_by_model_type, entries, join

_REQUIRED_SIZES = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 8,
}
_BASE = EAGLE3.parse(_REQUIRED_SIZES | {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"})
"""A tiny draft that has the default value for every optional key."""
_FLAGS = [row for row in _BASE.field_settings() if row.affects != "computation"]
_SWITCHES = (*(row.name for row in _FLAGS), "q_lora_rank", "reduced", "same_width")
_CLASS = ["key", "architectures", 0]


def exported_table() -> dict:
    """Return the contents of schemas/tensors/v1.json."""
    return {
        "tensors_version": 1,
        "description": "The tensors of an EAGLE-3 draft that has a standard config, as config/v2 describes it.",
        "format": FORMAT,
        "defaults": {"q_lora_rank": _BASE.q_lora_rank},
        "defaults_by_model_type": defaults_by_model_type(DRAFT_MODEL_TYPES),
        "variables": _variables(),
        "types": TYPES,
        "optional_prefix": "model.",
        "aliases": {"midlayer.": "layers.0."} | {f"{old}.": f"{new}." for old, new in LEGACY_NORMS.items()},
        "gguf_names": EAGLE3.gguf.tensor_names,
        "tensors": entries(_spec_with, _SWITCHES),
    }


def _variables() -> dict:
    def key_or(name: str, *fallbacks: object) -> list:
        return ["or", ["key", name], *fallbacks]

    mla_sizes = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    id_counts = [["length", ["key", *path]] for path in id_paths(STANDARD)]
    id_counts += [["and", f"is_{row.name}", ["length", ["key", *row.ids_path]]] for row in FORMATS_WITH_OWN_IDS]
    class_allows_mla = ["or", ["not", ["matches", "llama", _CLASS]], ["matches", f"^{AUTOMODEL_CLASS}$", _CLASS]]
    has_latent = ["and", ["key", "kv_lora_rank"], ["or", class_allows_mla, ["stored", "kv_b_proj.weight"]]]
    trainer_qwen3_classes = [name for row in FORMATS for name, layer in row.classes.items() if layer == "qwen3"]
    has_qwen3_class = ["matches", f"^({'|'.join([*QWEN3_CLASSES, *trainer_qwen3_classes])})$", _CLASS]
    allows_qk_norm = key_or("use_qk_norm", ["matches", "^qwen3$", ["key", "model_type"]])
    return {
        **{name: ["key", name] for name in (*_REQUIRED_SIZES, "q_lora_rank")},
        **{row.name: _flag_is_on(row) for row in _FLAGS if row.keys},
        **{name: key_or(name, getattr(_BASE, name)) for name in mla_sizes},
        "num_key_value_heads": key_or("num_key_value_heads", "num_attention_heads"),
        "head_dim": key_or("head_dim", ["//", "hidden_size", "num_attention_heads"]),
        "draft_vocab_size": key_or("draft_vocab_size", "vocab_size"),
        "target_hidden_size": key_or("target_hidden_size", "hidden_size"),
        "num_aux_hidden_states": key_or(
            "num_aux_hidden_states", *id_counts, ["key", "eagle_config", "num_aux_hidden_states"], 3
        ),
        "mla": ["or", ["matches", "deepseek", _CLASS], has_latent],
        "qk_norm": ["or", has_qwen3_class, ["and", allows_qk_norm, ["stored", "q_norm.weight"]]],
        **{f"is_{row.name}": _is_format(row) for row in FORMATS_WITH_OWN_IDS},
        "reduced": ["<", "draft_vocab_size", "vocab_size"],
        "same_width": ["==", "target_hidden_size", "hidden_size"],
        **{name: ["stored", ending] for name, ending in FUSED.items()},
    }


def _flag_is_on(flag: Setting) -> object:
    values = [["key", *path] for path in sorted(flag.keys, key=len)]
    if flag.default:
        return join("and", (["not", ["==", value, False]] for value in values))
    return join("or", values)


def _is_format(trainer_format: Eagle3Format) -> list:
    has_own_mark = join("or", map(_has_mark, trainer_format.matches.marks))
    return ["and", has_own_mark, ["not", join("or", map(_has_mark, earlier_marks(trainer_format)))]]


def _has_mark(mark: Mark) -> object:
    parts = []
    if mark.class_is:
        parts.append(["matches", f"^{mark.class_is}$", _CLASS])
    if mark.class_ends_with:
        parts.append(["matches", f"{mark.class_ends_with}$", _CLASS])
    return join("and", [*parts, *(["has", *key.split(".")] for key in mark.keys)])


def _spec_with(on: set[str]):
    return replace(
        _BASE,
        **{row.name: row.name in on for row in _FLAGS},
        draft_vocab_size=_BASE.vocab_size - 1 if "reduced" in on else _BASE.vocab_size,
        target_hidden_size=_BASE.hidden_size if "same_width" in on else _BASE.hidden_size + 1,
        q_lora_rank=4 if "q_lora_rank" in on else None,
    )
