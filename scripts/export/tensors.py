"""Export the tensor table as data, for programs in other languages.

A switch is a boolean that changes which tensors a draft has. To find the condition for each tensor, this module builds
the library's table for every combination of switches.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress, product
from typing import NamedTuple

from eagle3_spec.algorithms.eagle3.algorithm import EAGLE3
from eagle3_spec.algorithms.eagle3.formats import AUTOMODEL_CLASS, FORMATS, STANDARD, Eagle3Format, id_paths
from eagle3_spec.algorithms.eagle3.parse import QWEN3_CLASSES
from eagle3_spec.algorithms.eagle3.tensors import LEGACY_NORMS
from eagle3_spec.facts.configs import class_defaults
from eagle3_spec.spec.config.formats import Mark
from eagle3_spec.spec.config.models import DRAFT_MODEL_TYPES
from eagle3_spec.spec.settings import Setting
from eagle3_spec.spec.tensor_names import layer_of
from eagle3_spec.spec.tensors.stored import FLOATS, INTEGERS
from eagle3_spec.spec.tensors.table import tensor_table, usual_rows
from scripts.export.constraints import FORMATS_WITH_OWN_IDS, earlier_marks

FORMAT = {
    "config": "Start with `defaults`, apply the entry of `defaults_by_model_type` for the config's model_type, and "
    "then apply the config. The table has num_hidden_layers layers, because the engines build that many, although "
    "some trainers always store one layer.",
    "expression": "A number or a boolean is a constant. A string is the name of one of `variables`. A list is an "
    "operator followed by its arguments.",
    "operators": {
        "+, *, //, ==, <, not": "The same as in Python. `not` has one argument, and the others have two.",
        "and, or": "The same as in Python, with any number of arguments. `or` returns the first argument that is not "
        "null, false or 0.",
        "key": "The config's value at this path of keys and indices, or null.",
        "has": "Whether the config has this path of keys, even if the value is null.",
        "length": "The length of a list, or 0 for null.",
        "matches": "Whether the first argument, a regular expression, occurs in the second. Case is ignored.",
        "stored": "Whether the checkpoint has a tensor whose name ends in this text. False if there is only a config.",
    },
    "tensors": {
        "name": "The tensor's name. If the entry has an `index`, there is one tensor for each integer {i} from the "
        "first expression up to, but not including, the second.",
        "other_name": "A second name for the same norm. One of the two is enough, and both may be stored.",
        "shape": "An expression for each axis. A matrix is [outputs, inputs].",
        "type": "A key of `types`. A quantised matrix has another type and scales, which this table does not describe.",
        "allowed": "The condition under which the draft may have the tensor.",
        "required": "The condition under which the draft must have the tensor, by its name, an alias or `other_name`.",
        "usual": "The condition under which trainers store the tensor. If only a config is available, the parameter "
        "count is the sum over these tensors.",
    },
    "aliases": "Remove `optional_prefix` from a stored name. If the rest starts with a key of `aliases`, replace that "
    "key with its value to get the name in the table. Not every engine loads every alias.",
    "gguf_names": "The name in the table for each tensor in a GGUF file.",
    "other tensors": "A tensor that the table does not allow is not part of the draft. The rules decide whether such a "
    "tensor is an error.",
}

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
_FUSED = {"fused_qkv": "self_attn.qkv_proj.weight", "fused_gate_up": "mlp.gate_up_proj.weight"}
_SWITCHES = (*(row.name for row in _FLAGS), "q_lora_rank", "reduced", "same_width", *_FUSED)
_CLASS = ["key", "architectures", 0]


class _Tensor(NamedTuple):
    """The part of an exported entry that does not depend on the switches."""

    name: str
    other_name: str
    formula: str
    kind: str


def exported_table() -> dict:
    """Return the contents of schemas/tensors/v1.json."""
    defaults_by_model_type = {}
    for model_type in DRAFT_MODEL_TYPES:
        defaults = class_defaults(model_type)
        if sizes := {key: defaults[key] for key in ("num_key_value_heads", "head_dim") if key in defaults}:
            defaults_by_model_type[model_type] = sizes
    return {
        "tensors_version": 1,
        "description": "The tensors of an EAGLE-3 draft that has a standard config, as config/v2 describes it.",
        "format": FORMAT,
        "defaults": {"q_lora_rank": _BASE.q_lora_rank},
        "defaults_by_model_type": defaults_by_model_type,
        "variables": _variables(),
        "types": {"float": list(FLOATS), "integer": list(INTEGERS), "mask": ["BOOL", "U8"]},
        "optional_prefix": "model.",
        "aliases": {"midlayer.": "layers.0."} | {f"{old}.": f"{new}." for old, new in LEGACY_NORMS.items()},
        "gguf_names": EAGLE3.gguf.tensor_names,
        "tensors": [*_entries(in_layer=False), *_entries(in_layer=True)],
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
        **{name: ["stored", ending] for name, ending in _FUSED.items()},
    }


def _flag_is_on(flag: Setting) -> object:
    values = [["key", *path] for path in sorted(flag.keys, key=len)]
    if flag.default:
        return _join("and", (["not", ["==", value, False]] for value in values))
    return _join("or", values)


def _is_format(trainer_format: Eagle3Format) -> list:
    has_own_mark = _join("or", map(_has_mark, trainer_format.matches.marks))
    return ["and", has_own_mark, ["not", _join("or", map(_has_mark, earlier_marks(trainer_format)))]]


def _has_mark(mark: Mark) -> object:
    parts = []
    if mark.class_is:
        parts.append(["matches", f"^{mark.class_is}$", _CLASS])
    if mark.class_ends_with:
        parts.append(["matches", f"{mark.class_ends_with}$", _CLASS])
    return _join("and", [*parts, *(["has", *key.split(".")] for key in mark.keys)])


def _tensors(on: set[str], in_layer: bool) -> dict[_Tensor, dict[str, bool]]:
    """Return the tensors inside or outside the layers if these switches are on, with the value of each condition."""
    spec = replace(
        _BASE,
        **{row.name: row.name in on for row in _FLAGS},
        draft_vocab_size=_BASE.vocab_size - 1 if "reduced" in on else _BASE.vocab_size,
        target_hidden_size=_BASE.hidden_size if "same_width" in on else _BASE.hidden_size + 1,
        q_lora_rank=4 if "q_lora_rank" in on else None,
    )
    stored = [f"layers.{layer}.{ending}" for layer in (0, 1) for name, ending in _FUSED.items() if name in on]
    usual = {row.name for row in usual_rows(spec)}
    tensors = {}
    for row in tensor_table(spec, stored).values():
        if (layer_of(row.name) is not None) == in_layer:
            tensor = _Tensor(_with_index(row.name), _with_index(row.other_name or ""), row.formula, row.kind)
            tensors[tensor] = {"allowed": True, "required": row.required, "usual": row.required or row.name in usual}
    return tensors


def _with_index(name: str) -> str:
    """Replace the index of a later layer or of an fc_norm with {i}."""
    return re.sub(r"^(layers(?=\.1)|fc_norm)\.\d+", r"\1.{i}", name)


def _relevant_switches(in_layer: bool) -> list[str]:
    """Return the switches that change these tensors if the other switches are all off or all on.

    Trying every combination of all the switches would take too long.
    """
    return [
        switch
        for switch in _SWITCHES
        if any(_tensors(on, in_layer) != _tensors(on ^ {switch}, in_layer) for on in (set(), set(_SWITCHES)))
    ]


def _entries(in_layer: bool) -> list[dict]:
    """Return the exported entries for the tensors inside or outside the layers."""
    switches = _relevant_switches(in_layer)
    # For each tensor and each of its conditions, the combinations of switches in which the condition is true.
    true_in = defaultdict(lambda: {"allowed": set(), "required": set(), "usual": set()})
    for combination in product((False, True), repeat=len(switches)):
        for tensor, conditions in _tensors(set(compress(switches, combination)), in_layer).items():
            for condition, is_true in conditions.items():
                if is_true:
                    true_in[tensor][condition].add(combination)
    return [
        _entry(tensor) | {name: _condition(switches, combinations) for name, combinations in true_in[tensor].items()}
        for tensor in sorted(true_in, key=lambda tensor: tensor.name.startswith("layers.{i}"))
    ]


def _entry(tensor: _Tensor) -> dict:
    entry = {"name": tensor.name}
    if tensor.other_name:
        entry["other_name"] = tensor.other_name
    if tensor.name.startswith("layers.{i}"):
        entry["index"] = [1, "num_hidden_layers"]
    elif tensor.name.startswith("fc_norm.{i}"):
        entry["index"] = [0, "num_aux_hidden_states"]
    axes = ast.parse(tensor.formula.replace("×", "*"), mode="eval").body.elts
    stored_type = {"offsets": "integer", "mask": "mask"}.get(tensor.kind, "float")
    return entry | {"shape": [_expression(axis) for axis in axes], "type": stored_type}


def _expression(node: ast.expr) -> object:
    if isinstance(node, ast.BinOp):
        return ["+" if isinstance(node.op, ast.Add) else "*", _expression(node.left), _expression(node.right)]
    return node.id if isinstance(node, ast.Name) else node.value


def _condition(switches: list[str], combinations: set[tuple[bool, ...]]) -> object:
    """Return a short expression that is true for exactly these combinations of switches.

    Each term starts from a combination that no earlier term includes, and drops every switch that does not matter.
    """
    terms = []
    remaining = set(combinations)
    while remaining:
        choices = [(value,) for value in min(remaining)]
        for index in range(len(switches)):
            wider = [*choices[:index], (False, True), *choices[index + 1 :]]
            if combinations.issuperset(product(*wider)):
                choices = wider
        remaining -= set(product(*choices))
        needed = [(name, values[0]) for name, values in zip(switches, choices, strict=True) if len(values) == 1]
        terms.append(_join("and", (name if value else ["not", name] for name, value in needed)))
    return _join("or", terms)


def _join(operator: str, expressions: Iterable) -> object:
    """Combine expressions with "and" or "or". An empty "and" is true, and an empty "or" is false."""
    parts = list(expressions)
    if not parts:
        return operator == "and"
    return [operator, *parts] if len(parts) > 1 else parts[0]
