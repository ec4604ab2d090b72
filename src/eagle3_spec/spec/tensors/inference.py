"""Work out which config values the tensors' shapes imply."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from eagle3_spec.spec.config.fields import MAX_AUX_STATES
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.tensors.table import Dim, tensor_table

Shapes = Mapping[str, tuple[int, ...]]
Axis = tuple[str, int]

_MAX_HEADS = 512


@dataclass(frozen=True)
class ImpliedValue:
    field: str
    value: int
    tensors: tuple[str, ...]
    """The tensors whose shapes support it."""
    alternatives: tuple["ImpliedValue", ...] = ()
    """Other values that would explain the same tensors."""


def infer_sizes(spec: DraftSpec, shapes: Shapes, unknown: frozenset[str]) -> tuple[DraftSpec, list[ImpliedValue]]:
    """Adopt each value that several tensors agree on. One tensor is enough if the config's value is unreadable."""
    adopted: list[ImpliedValue] = []
    for _ in spec.size_fields():
        trusted = [item for item in explanations(spec, shapes) if len(item.tensors) > 1 or item.field in unknown]
        if not trusted:
            break
        best = max(trusted, key=lambda item: (len(item.tensors), item.field in unknown))
        alternatives = tuple(item for item in trusted if item is not best and item.tensors == best.tensors)
        adopted.append(replace(best, alternatives=alternatives))
        spec = spec.with_value(best.field, best.value)
    return spec, adopted


def explanations(spec: DraftSpec, shapes: Shapes) -> list[ImpliedValue]:
    """The changes of a single field that make every axis which depends on that field fit."""
    table = tensor_table(_first_layers(spec), shapes)
    # A transposed tensor says nothing against the config.
    shapes = {name: shape for name, shape in shapes.items() if not (name in table and table[name].is_transpose(shape))}
    before = _axes(spec, shapes)
    wrong = {axis for axis, dim in before.items() if dim.value != _length(shapes, axis)}
    found = []
    for field, value in dict.fromkeys(_candidates(spec, shapes, before, wrong)):
        changed = spec.with_value(field, value)
        after = _axes(changed, shapes)
        moved = [axis for axis in after if axis not in before or after[axis].value != before[axis].value]
        misfits = [axis for axis in moved if after[axis].value != _length(shapes, axis)]
        supporting = tuple(dict.fromkeys(axis[0] for axis in moved if axis not in misfits))
        # An axis that was already wrong may depend on a second wrong field, so it need not fit yet.
        excused = len(supporting) > 2 and all(axis in wrong and set(after[axis].fields) != {field} for axis in misfits)
        if supporting and (excused or not misfits) and _is_possible(changed, field, len(supporting)):
            found.append(ImpliedValue(field, value, supporting))
    return found


def _is_possible(spec: DraftSpec, field: str, tensors: int) -> bool:
    if field in ("num_attention_heads", "num_key_value_heads"):
        return spec.mla or spec.num_key_value_heads <= spec.num_attention_heads
    return "vocab" not in field or tensors > 1 or spec.draft_vocab_size <= spec.vocab_size


def _length(shapes: Shapes, axis: Axis) -> int:
    return shapes[axis[0]][axis[1]]


def _first_layers(spec: DraftSpec) -> DraftSpec:
    """Keep two layers. Later ones have the same shapes as the second, and would only cost time."""
    return replace(spec, num_hidden_layers=min(spec.num_hidden_layers, 2))


def _axes(spec: DraftSpec, shapes: Shapes) -> dict[Axis, Dim]:
    return {
        (name, index): dim
        for name, row in tensor_table(_first_layers(spec), shapes).items()
        if name in shapes and len(shapes[name]) == len(row.dims)
        for index, dim in enumerate(row.dims)
    }


def _candidates(spec: DraftSpec, shapes: Shapes, axes: dict[Axis, Dim], wrong: set[Axis]) -> Iterator[tuple[str, int]]:
    for field in spec.size_fields():
        concerned = sorted(axis for axis in wrong if field in axes[axis].fields)
        values = _solutions(spec, field, shapes, {axis: axes[axis].value for axis in concerned}) if concerned else []
        yield from ((field, value) for value in values if field != spec.tap_count_field or value <= MAX_AUX_STATES)
        # If a size is left to its default, the field that it is derived from may be the wrong one.
        if field == "draft_vocab_size" and field in spec.defaulted:
            yield from (("vocab_size", value) for value in values)
        if field == "head_dim" and field in spec.defaulted and concerned:
            heads = range(1, _MAX_HEADS + 1)
            yield from (("num_attention_heads", value) for value in heads if spec.hidden_size % value == 0)


def _solutions(spec: DraftSpec, field: str, shapes: Shapes, expected: dict[Axis, int]) -> list[int]:
    """Solve for the field. Every axis is linear in it, so raising it by one gives the slope."""
    current: int = getattr(spec, field)
    step: dict[str, Any] = {field: current + 1}
    stepped = _axes(replace(spec, **step), shapes)
    changes = (divmod(_length(shapes, axis) - now, stepped[axis].value - now) for axis, now in expected.items())
    return [current + change for change, rest in changes if not rest and current + change > 0]
