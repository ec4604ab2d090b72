"""Work out which config values the tensors' shapes imply."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from eagle3_spec.spec.config.fields import MAX_AUX_STATES
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.tensors.table import Dim, tensor_table

Shapes = Mapping[str, tuple[int, ...]]
Axis = tuple[str, int]
"""A tensor's name, and the index of one of its axes."""

_MAX_HEADS = 512


@dataclass(frozen=True)
class ImpliedValue:
    """A value for a config field that the tensors point to."""

    field: str
    value: Any
    tensors: tuple[str, ...]
    """The tensors whose shapes imply the value."""
    alternatives: tuple["ImpliedValue", ...] = ()
    """Values of other fields that would explain the same tensors equally well."""


def infer_sizes(spec: DraftSpec, shapes: Shapes, invalid: frozenset[str]) -> tuple[DraftSpec, list[ImpliedValue]]:
    """Correct each size for which several tensors imply another value. Return the new spec and the corrections.

    One tensor is enough for a field in `invalid`, because the config has no usable value for it.
    """
    adopted: list[ImpliedValue] = []
    for _ in spec.size_fields():  # each pass changes one field
        trusted = [size for size in implied_sizes(spec, shapes) if len(size.tensors) > 1 or size.field in invalid]
        if not trusted:
            break
        best = max(trusted, key=lambda size: (len(size.tensors), size.field in invalid))
        alternatives = tuple(size for size in trusted if size is not best and size.tensors == best.tensors)
        adopted.append(replace(best, alternatives=alternatives))
        spec = spec.with_value(best.field, best.value)
    return spec, adopted


def implied_sizes(spec: DraftSpec, shapes: Shapes) -> list[ImpliedValue]:
    """Try changing one field at a time. Return the changes after which the affected axes match the tensors."""
    spec = replace(spec, num_hidden_layers=min(spec.num_hidden_layers, 2))  # later layers repeat the second's shapes
    table = tensor_table(spec, shapes)
    # A transposed tensor is not evidence that the config is wrong.
    shapes = {name: shape for name, shape in shapes.items() if not (name in table and table[name].is_transpose(shape))}
    before = _axes(spec, shapes)
    wrong = {axis for axis, dim in before.items() if dim.value != _stored_length(shapes, axis)}
    implied = []
    for field, value in dict.fromkeys(_candidates(spec, shapes, before, wrong)):
        changed = spec.with_value(field, value)
        after = _axes(changed, shapes)
        affected = [axis for axis in after if axis not in before or after[axis].value != before[axis].value]
        mismatched = [axis for axis in affected if after[axis].value != _stored_length(shapes, axis)]
        supporting = tuple(dict.fromkeys(axis[0] for axis in affected if axis not in mismatched))
        # Two fields may be wrong at once. So if three tensors support the value, accept axes that still do not match,
        # provided that they were already wrong and also depend on another field.
        has_other_cause = all(axis in wrong and set(after[axis].fields) != {field} for axis in mismatched)
        explains_shapes = not mismatched or (len(supporting) > 2 and has_other_cause)
        if supporting and explains_shapes and _is_possible(changed, field, len(supporting)):
            implied.append(ImpliedValue(field, value, supporting))
    return implied


def _is_possible(spec: DraftSpec, field: str, tensor_count: int) -> bool:
    """Return whether a corrected size is plausible.

    A draft cannot have more key/value heads than query heads. A draft vocabulary that is larger than the target's is
    believed only if several tensors imply it.
    """
    if field in ("num_attention_heads", "num_key_value_heads"):
        return spec.mla or spec.num_key_value_heads <= spec.num_attention_heads
    return "vocab" not in field or tensor_count > 1 or spec.draft_vocab_size <= spec.vocab_size


def _stored_length(shapes: Shapes, axis: Axis) -> int:
    return shapes[axis[0]][axis[1]]


def _axes(spec: DraftSpec, shapes: Shapes) -> dict[Axis, Dim]:
    """Return the expected size of each axis of the stored tensors."""
    return {
        (name, index): dim
        for name, row in tensor_table(spec, shapes).items()
        if name in shapes and len(shapes[name]) == len(row.dims)
        for index, dim in enumerate(row.dims)
    }


def _candidates(spec: DraftSpec, shapes: Shapes, axes: dict[Axis, Dim], wrong: set[Axis]) -> Iterator[tuple[str, int]]:
    """Yield each (field, value) that might correct one of the wrong axes."""
    for field in spec.size_fields():
        wrong_axes = sorted(axis for axis in wrong if field in axes[axis].fields)
        if not wrong_axes:
            continue
        values = _solutions(spec, field, shapes, {axis: axes[axis].value for axis in wrong_axes})
        yield from ((field, value) for value in values if field != spec.tap_count_field or value <= MAX_AUX_STATES)
        # If a size is left to its default, the field that it is derived from may be the wrong one.
        if field == "draft_vocab_size" and field in spec.defaulted:
            yield from (("vocab_size", value) for value in values)
        if field == "head_dim" and field in spec.defaulted:
            heads = range(1, _MAX_HEADS + 1)
            yield from (("num_attention_heads", value) for value in heads if spec.hidden_size % value == 0)


def _solutions(spec: DraftSpec, field: str, shapes: Shapes, expected: dict[Axis, int]) -> list[int]:
    """Return the values of a field that give one of these axes its stored length.

    Every axis is a linear function of the field, so adding one to the field gives the slope.
    """
    current: int = getattr(spec, field)
    step: dict[str, Any] = {field: current + 1}
    stepped = _axes(replace(spec, **step), shapes)
    solutions = []
    for axis, length in expected.items():
        change, remainder = divmod(_stored_length(shapes, axis) - length, stepped[axis].value - length)
        if not remainder and current + change > 0:
            solutions.append(current + change)
    return solutions
