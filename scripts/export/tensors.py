"""The tensor table as data. Each condition is found by building the table under every setting of its switches."""

import ast
import re
from collections import defaultdict
from dataclasses import replace
from itertools import product

from eagle3_spec.algorithms.eagle3.algorithm import EAGLE3
from eagle3_spec.algorithms.eagle3.config import ConfigV2
from eagle3_spec.algorithms.eagle3.formats import (
    AUTOMODEL_CLASS,
    AUTOMODEL_KEYS,
    DEEPSPEC_CLASS,
    DEEPSPEC_KEYS,
    GGUF_ARCHITECTURE,
    MODELOPT_KEYS,
)
from eagle3_spec.algorithms.eagle3.parse import QWEN3_CLASSES
from eagle3_spec.algorithms.eagle3.spec import EAGLE_CONFIG_IDS, IDS_KEY
from eagle3_spec.algorithms.eagle3.tensors import LEGACY_NORMS
from eagle3_spec.facts.configs import class_defaults
from eagle3_spec.spec.config.models import DRAFT_MODEL_TYPES
from eagle3_spec.spec.tensor_names import layer_of
from eagle3_spec.spec.tensors.stored import FLOATS, INTEGERS
from eagle3_spec.spec.tensors.table import Row, tensor_table, usual_rows

DESCRIPTION = "The tensors of an EAGLE-3 draft whose config is in the flat layout and meets config/v2."
FORMAT = {
    "config": "Read the config over `defaults`, and over the entry of `defaults_by_model_type` for its model_type. "
    "The table has num_hidden_layers layers, as the engines build them, although some trainers always store one.",
    "expression": "A number or a boolean is itself, and a string is one of `variables`. A list is an operator and "
    "its arguments.",
    "operators": {
        "+, *, //, ==, <, not": "As in Python. Each but `not` has two arguments.",
        "and, or": "As in Python, with any number of arguments. `or` gives the first that is not null, false or 0.",
        "key": "The config's value at this path of keys and indices, or null.",
        "has": "Whether the config has this path of keys, even with the value null.",
        "length": "The length of a list, and 0 for null.",
        "matches": "Whether the second argument holds the first, a regular expression that ignores case.",
        "stored": "Whether the checkpoint has a tensor whose name ends in this text. False if there is only a config.",
    },
    "tensors": {
        "name": "With `index`, {i} stands for each whole number from its first expression to below its second.",
        "other_name": "A second name for the same norm. One of the two is enough, and both may be stored.",
        "shape": "An expression for each axis. A matrix is [outputs, inputs].",
        "type": "A key of `types`. A quantised matrix has another type and scales, which this table does not describe.",
        "allowed": "The draft may hold the tensor.",
        "required": "The draft must hold it, under its name, an alias or its `other_name`.",
        "usual": "Trainers store it. The parameter count of a config alone is the sum over these.",
    },
    "aliases": "Take `optional_prefix` off a stored name. If it then starts with a key of `aliases`, it stands for the "
    "name that starts with that key's value. Not every engine loads every spelling.",
    "gguf_names": "The table's name for each tensor of a GGUF file.",
    "other tensors": "A tensor that the table does not allow is no part of the draft. The rules say which are errors.",
}
CLASS, IDS = ["key", "architectures", 0], IDS_KEY
COPIED = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size", "q_lora_rank")
FLAGS = ("attention_bias", "mlp_bias", "bias", "tie_word_embeddings")
MLA_SIZES = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
OUTER_SWITCHES = (
    "fc_norm",
    "norm_before_fc",
    "bias",
    "use_aux_hidden_state",
    "reduced",
    "same_width",
    "tie_word_embeddings",
)
LAYER_SWITCHES = ("mla", "q_lora_rank", "qk_norm", "attention_bias", "mlp_bias", "bias", "fused_qkv", "fused_gate_up")
FUSED = {"fused_qkv": "self_attn.qkv_proj.weight", "fused_gate_up": "mlp.gate_up_proj.weight"}
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 8, "num_hidden_layers": 2}
BASE = EAGLE3.parse(SIZES | {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"})
TYPES = {"float": list(FLOATS), "integer": list(INTEGERS), "mask": ["BOOL", "U8"]}


def exported_table() -> dict:
    fixed = {name: class_defaults(name) for name in DRAFT_MODEL_TYPES}
    fixed = {
        name: {key: sizes[key] for key in ("num_key_value_heads", "head_dim") if key in sizes}
        for name, sizes in fixed.items()
    }
    rows = [*_entries(OUTER_SWITCHES, in_layer=False), *_entries(LAYER_SWITCHES, in_layer=True)]
    return {
        "tensors_version": 1,
        "description": DESCRIPTION,
        "format": FORMAT,
        "defaults": {"q_lora_rank": ConfigV2.model_fields["q_lora_rank"].default},
        "defaults_by_model_type": {name: sizes for name, sizes in fixed.items() if sizes},
        "variables": _variables(),
        "types": TYPES,
        "optional_prefix": "model.",
        "aliases": {"midlayer.": "layers.0."} | {f"{old}.": f"{new}." for old, new in LEGACY_NORMS.items()},
        "gguf_names": GGUF_ARCHITECTURE.tensor_names,
        "tensors": rows,
    }


def _variables() -> dict:
    def key(name: str, *fallbacks: object) -> list:
        return ["or", ["key", name], *fallbacks]

    id_lists = (EAGLE_CONFIG_IDS, [IDS], ["aux_hidden_states_layer_ids"])
    counts = [["length", ["key", *place]] for place in id_lists]
    counts += [["and", "is_deepspec", ["length", ["key", "target_layer_ids"]]]]
    is_open = ["or", ["not", ["matches", "llama", CLASS]], ["matches", f"^{AUTOMODEL_CLASS}$", CLASS]]
    latent = ["or", is_open, ["stored", "kv_b_proj.weight"]]
    allows_qk_norm = ["or", ["key", "use_qk_norm"], ["matches", "^qwen3$", ["key", "model_type"]]]
    is_qwen3 = ["matches", f"^({'|'.join([*QWEN3_CLASSES, DEEPSPEC_CLASS])})$", CLASS]
    return {
        **{name: ["key", name] for name in (*COPIED, *FLAGS)},
        **{name: key(name, getattr(BASE, name)) for name in MLA_SIZES},
        "num_key_value_heads": key("num_key_value_heads", "num_attention_heads"),
        "head_dim": key("head_dim", ["//", "hidden_size", "num_attention_heads"]),
        "draft_vocab_size": key("draft_vocab_size", "vocab_size"),
        "target_hidden_size": key("target_hidden_size", "hidden_size"),
        "num_aux_hidden_states": key(
            "num_aux_hidden_states", *counts, ["key", "eagle_config", "num_aux_hidden_states"], 3
        ),
        "use_aux_hidden_state": ["not", ["==", ["key", "eagle_config", "use_aux_hidden_state"], False]],
        "fc_norm": key("fc_norm", ["key", "use_aux_norm"]),
        "norm_before_fc": key("norm_before_fc", ["key", "eagle_config", "norm_before_fc"]),
        "mla": ["or", ["matches", "deepseek", CLASS], ["and", ["key", "kv_lora_rank"], latent]],
        "qk_norm": ["or", is_qwen3, ["and", allows_qk_norm, ["stored", "q_norm.weight"]]],
        "is_deepspec": _is_deepspec(),
        "reduced": ["<", "draft_vocab_size", "vocab_size"],
        "same_width": ["==", "target_hidden_size", "hidden_size"],
        **{name: ["stored", ending] for name, ending in FUSED.items()},
    }


def _is_deepspec() -> list:
    """It has DeepSpec's marks, and none of a dialect that stands before it in the table."""

    def marks(name: str, keys: tuple[str, ...]) -> list:
        return ["or", ["matches", f"^{name}$", CLASS], ["and", *(["has", key] for key in keys)]]

    earlier = [
        *(["has", key] for key in ("_torchspec_version", "aux_hidden_states_layer_ids")),
        *(["has", "eagle_config", key] for key in MODELOPT_KEYS),
        ["and", ["matches", "Eagle3LlamaForCausalLM$", CLASS], ["has", "target_model_type"]],
        marks(AUTOMODEL_CLASS, AUTOMODEL_KEYS),
    ]
    return ["and", marks(DEEPSPEC_CLASS, DEEPSPEC_KEYS), ["not", ["or", *earlier]]]


def _rows(on: dict[str, bool]) -> list[tuple[Row, bool]]:
    """The table under these switches. Each row comes with whether it is a usual one."""
    sizes = {
        "draft_vocab_size": BASE.vocab_size - on.get("reduced", 0),
        "target_hidden_size": BASE.hidden_size + (not on.get("same_width")),
        "q_lora_rank": 4 if on.get("q_lora_rank") else None,
    }
    spec = replace(BASE, **{name: value for name, value in on.items() if name in vars(BASE)} | sizes)
    stored = [f"layers.{layer}.{ending}" for layer in (0, 1) for name, ending in FUSED.items() if on.get(name)]
    usual = {row.name for row in usual_rows(spec)}
    return [(row, row.required or row.name in usual) for row in tensor_table(spec, stored).values()]


def _entries(switches: tuple[str, ...], in_layer: bool) -> list[dict]:
    settings: dict[tuple, dict[str, set]] = defaultdict(lambda: {"allowed": set(), "required": set(), "usual": set()})
    for setting in product((False, True), repeat=len(switches)):
        for row, is_usual in _rows(dict(zip(switches, setting, strict=True))):
            if (layer_of(row.name) is not None) == in_layer:
                found = settings[_pattern(row.name), row.formula, row.kind, _pattern(row.other_name or "")]
                for condition, holds in {"allowed": True, "required": row.required, "usual": is_usual}.items():
                    found[condition] |= {setting} if holds else set()
    return [
        _entry(*identity) | {name: _condition(switches, where) for name, where in found.items()}
        for identity, found in sorted(settings.items(), key=lambda item: item[0][0].startswith("layers.{i}"))
    ]


def _pattern(name: str) -> str:
    return re.sub(r"^(layers(?=\.1)|fc_norm)\.\d+", r"\1.{i}", name)


def _entry(name: str, formula: str, kind: str, other_name: str) -> dict:
    ranges = {"layers.{i}": [1, "num_hidden_layers"], "fc_norm.{i}": [0, "num_aux_hidden_states"]}
    entry = {"name": name, "other_name": other_name, "index": ranges.get(".".join(name.split(".")[:2]))}
    shape = [_expression(axis) for axis in ast.parse(formula.replace("×", "*"), mode="eval").body.elts]
    stored_as = {"offsets": "integer", "mask": "mask"}.get(kind, "float")
    return {key: value for key, value in entry.items() if value} | {"shape": shape, "type": stored_as}


def _expression(node: ast.expr) -> object:
    if isinstance(node, ast.BinOp):
        return ["+" if isinstance(node.op, ast.Add) else "*", _expression(node.left), _expression(node.right)]
    return node.id if isinstance(node, ast.Name) else node.value


def _condition(switches: tuple[str, ...], holds: set[tuple[bool, ...]]) -> object:
    """A short expression that is true for exactly these settings: each keeps only the switches that it needs."""
    terms, left = [], set(holds)
    while left:
        choices = [(value,) for value in min(left)]
        for index in range(len(switches)):
            wider = [*choices[:index], (False, True), *choices[index + 1 :]]
            choices = wider if holds.issuperset(product(*wider)) else choices
        left -= set(product(*choices))
        fixed = [(name, values[0]) for name, values in zip(switches, choices, strict=True) if len(values) == 1]
        terms.append(_joined("and", [name if value else ["not", name] for name, value in fixed]))
    return _joined("or", terms)


def _joined(operator: str, parts: list) -> object:
    return [operator, *parts] if len(parts) > 1 else parts[0] if parts else operator == "and"
