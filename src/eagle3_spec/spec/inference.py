"""Work out which config values the tensors' shapes imply."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.fields import MAX_AUX_STATES
from eagle3_spec.spec.table import Dim, tensor_table

Shapes = Mapping[str, tuple[int, ...]]
Axis = tuple[str, int]

# Where two fields explain the shapes equally well, the earlier one is the likelier mistake.
SIZE_FIELDS = (
    "head_dim",
    "num_key_value_heads",
    "num_attention_heads",
    "intermediate_size",
    "draft_vocab_size",
    "vocab_size",
    "hidden_size",
    "num_aux_hidden_states",
    "target_hidden_size",
    "q_lora_rank",
    "kv_lora_rank",
    "v_head_dim",
    "qk_rope_head_dim",
    "qk_nope_head_dim",
)


@dataclass(frozen=True)
class Implied:
    field: str
    value: int
    tensors: tuple[str, ...]
    """The tensors that bear it out."""


def infer_sizes(spec: DraftSpec, shapes: Shapes, unknown: frozenset[str]) -> tuple[DraftSpec, list[Implied]]:
    """Adopt each value that several tensors agree on. One tensor will do for a field that is unknown."""
    adopted: list[Implied] = []
    for _ in SIZE_FIELDS:
        trusted = (item for item in explanations(spec, shapes) if len(item.tensors) > 1 or item.field in unknown)
        best = max(trusted, key=lambda item: (len(item.tensors), item.field in unknown), default=None)
        if best is None:
            break
        adopted.append(best)
        spec = spec.stating(best.field, best.value)
    return spec, adopted


def explanations(spec: DraftSpec, shapes: Shapes) -> list[Implied]:
    """Each change of one field after which every axis that depends on the field fits."""
    before = _axes(spec, shapes)
    wrong = {axis for axis, dim in before.items() if dim.value != _length(shapes, axis)}
    found = []
    for field, value in dict.fromkeys(_candidates(spec, shapes, before, wrong)):
        after = _axes(spec.stating(field, value), shapes)
        moved = [axis for axis in before if axis in after and after[axis].value != before[axis].value]
        misfits = [axis for axis in moved if after[axis].value != _length(shapes, axis)]
        # An axis that was wrong already may hang on a second wrong field too.
        excused = all(axis in wrong and set(after[axis].fields) != {field} for axis in misfits)
        witnesses = dict.fromkeys(axis[0] for axis in moved if axis not in misfits)
        if witnesses and excused and (not misfits or len(witnesses) > 2):
            found.append(Implied(field, value, tuple(witnesses)))
    return found


def _length(shapes: Shapes, axis: Axis) -> int:
    return shapes[axis[0]][axis[1]]


def _axes(spec: DraftSpec, shapes: Shapes) -> dict[Axis, Dim]:
    # Layers after the second repeat it, and would only cost time.
    short = replace(spec, num_hidden_layers=min(spec.num_hidden_layers, 2))
    return {
        (name, index): dim
        for name, row in tensor_table(short, shapes).items()
        if name in shapes and len(shapes[name]) == len(row.dims)
        for index, dim in enumerate(row.dims)
    }


def _candidates(spec: DraftSpec, shapes: Shapes, axes: dict[Axis, Dim], wrong: set[Axis]) -> Iterator[tuple[str, int]]:
    """Every axis is linear in each of its fields, so one step gives the slope to solve with."""
    for field in SIZE_FIELDS:
        concerned = sorted(axis for axis in wrong if field in axes[axis].fields)
        if not concerned:
            continue
        current = getattr(spec, field)
        step: dict[str, Any] = {field: current + 1}
        stepped = _axes(replace(spec, **step), shapes)
        for axis in concerned:
            change, rest = divmod(_length(shapes, axis) - axes[axis].value, stepped[axis].value - axes[axis].value)
            value = current + change
            if not rest and value > 0 and (field != "num_aux_hidden_states" or value <= MAX_AUX_STATES):
                yield field, value
