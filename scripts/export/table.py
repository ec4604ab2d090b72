"""Export an algorithm's tensor table as data, for programs in other languages.

A switch is a boolean that changes which tensors a draft has. To find the condition for each tensor, this module builds
the library's table for every combination of switches.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import compress, product
from typing import NamedTuple

from eagle3_spec.facts.configs import class_defaults
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.tensor_names import layer_of
from eagle3_spec.spec.tensors.stored import FLOATS, INTEGERS
from eagle3_spec.spec.tensors.table import tensor_table, usual_rows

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

FUSED = {"fused_qkv": "self_attn.qkv_proj.weight", "fused_gate_up": "mlp.gate_up_proj.weight"}
TYPES = {"float": list(FLOATS), "integer": list(INTEGERS), "mask": ["BOOL", "U8"]}
SpecWith = Callable[[set[str]], DraftSpec]
"""A function that returns a two-layer draft in which exactly these switches are on."""


class _Tensor(NamedTuple):
    """The part of an exported entry that does not depend on the switches."""

    name: str
    other_name: str
    formula: str
    kind: str


def defaults_by_model_type(model_types: Iterable[str]) -> dict:
    defaults = {name: class_defaults(name) for name in model_types}
    keys = ("num_key_value_heads", "head_dim")
    sizes = {name: {key: values[key] for key in keys if key in values} for name, values in defaults.items()}
    return {name: values for name, values in sizes.items() if values}


def entries(spec_with: SpecWith, switches: Iterable[str]) -> list[dict]:
    """Return the exported entry of every tensor. The switches of `FUSED` are added to the given ones."""
    names = [*switches, *FUSED]
    return [*_entries(spec_with, names, in_layer=False), *_entries(spec_with, names, in_layer=True)]


def _tensors(spec_with: SpecWith, on: set[str], in_layer: bool) -> dict[_Tensor, dict[str, bool]]:
    """Return the tensors inside or outside the layers if these switches are on, with the value of each condition."""
    spec = spec_with(on)
    stored = [f"layers.{layer}.{ending}" for layer in (0, 1) for name, ending in FUSED.items() if name in on]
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


def _relevant_switches(spec_with: SpecWith, switches: list[str], in_layer: bool) -> list[str]:
    """Return the switches that change these tensors if all the others are off, or at most one of them is.

    Trying every combination of all the switches would take too long.
    """
    return [
        switch
        for switch in switches
        if any(
            _tensors(spec_with, on, in_layer) != _tensors(spec_with, on ^ {switch}, in_layer)
            for on in (set(), set(switches), *(set(switches) - {other} for other in switches))
        )
    ]


def _entries(spec_with: SpecWith, switches: list[str], in_layer: bool) -> list[dict]:
    """Return the exported entries for the tensors inside or outside the layers."""
    switches = _relevant_switches(spec_with, switches, in_layer)
    # For each tensor and each of its conditions, the combinations of switches in which the condition is true.
    true_in = defaultdict(lambda: {"allowed": set(), "required": set(), "usual": set()})
    for combination in product((False, True), repeat=len(switches)):
        for tensor, conditions in _tensors(spec_with, set(compress(switches, combination)), in_layer).items():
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
        terms.append(join("and", (name if value else ["not", name] for name, value in needed)))
    return join("or", terms)


def join(operator: str, expressions: Iterable) -> object:
    """Combine expressions with "and" or "or". An empty "and" is true, and an empty "or" is false."""
    parts = list(expressions)
    if not parts:
        return operator == "and"
    return [operator, *parts] if len(parts) > 1 else parts[0]
