"""The tensors' shapes and types against the tensor table."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from eagle3_spec.rules.registry import EXPORT_AGAIN, Blocked, Problem, rule
from eagle3_spec.rules.run import Run
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.inference import SIZE_FIELDS, Implied
from eagle3_spec.spec.layout import Layout
from eagle3_spec.spec.pointers import ABSENT, dotted, lookup
from eagle3_spec.spec.table import EMBEDDING, FC, MAPS, Row, tensor_table
from eagle3_spec.spec.tensors import FLOATS, FP8
from eagle3_spec.wording import are, clip, count, show


def _need_readable_sizes(run: Run) -> None:
    """What follows from a placeholder is no advice."""
    if doubted := run.parsed.unreadable & {*SIZE_FIELDS} - {item.field for item in run.layout.implied}:
        raise Blocked(f"{min(doubted)} is in doubt")


def _shapes(row: Row, actual: tuple[int, ...]) -> str:
    return f"{show(actual)}, not {row.formula} = {show(row.shape)}"


def _values(readings: Sequence[Implied]) -> str:
    return " or ".join(f"{item.field} {item.value}" for item in readings)


def _mend(spec: DraftSpec, readings: Sequence[Implied]) -> str:
    def setting(item: Implied) -> str:
        if item.field == "num_aux_hidden_states" and spec.place(item.field) != (item.field,):
            return f"list {count(item.value, 'layer')} in {dotted(spec.place(item.field))}"
        return f"set {item.field} to {item.value}"

    choice = ", whichever it was trained with" if len(readings) > 1 else ""
    return f"In the config, {' or '.join(map(setting, readings))}{choice}."


@rule("weights-imply", "error", "structure")
def weights_imply(run: Run) -> Iterator[Problem]:
    """The config's sizes are those that the tensors agree on.

    Why: Where the config says less, the engines silently cut the weights to fit, or drop whole layers.
    Mend: Put the implied value in the config.
    """
    layout, spec = run.layout, run.declared
    if layout.implied:
        _need_readable_sizes(run)
    for item in layout.implied:
        if item.field in run.parsed.unreadable:
            continue
        stated, place, readings = getattr(spec, item.field), spec.place(item.field), (item, *item.rivals)
        absent = lookup(run.parsed.data, place) in (ABSENT, None)
        said = f"is not stated and defaults to {stated}" if absent else f"is {stated}"
        typo = run.misspelling(place) if absent else None
        yield Problem(
            f"{item.field} {said}, but the weights imply {_values(readings)}.{_evidence(layout, spec, item)}",
            f"Rename {dotted(typo)} to {item.field}, with the value {item.value}." if typo else _mend(spec, readings),
            place,
            layout.stored_names(item.tensors),
            expected=item.value,
            actual=stated,
        )


def _evidence(layout: Layout, declared: DraftSpec, item: Implied) -> str:
    if item.field == "num_hidden_layers":
        return f" The tensors of {count(item.value, 'layer')} are stored."
    table = tensor_table(declared, layout.tensors)
    for name in item.tensors:
        if name in table and table[name].shape != (tensor := layout.tensors[name]).shape:
            return f" {tensor.name} is {_shapes(table[name], tensor.shape)}."
    return ""


@rule("tensor-shape", "error", "structure")
def tensor_shape(run: Run) -> Iterator[Problem]:
    """Each tensor has the shape that the table gives.

    Why: The engines silently cut or pad some wrong shapes, and fail on the rest.
    Mend: Export the draft again, or correct the field that the finding names.
    """
    layout = run.layout
    groups = defaultdict(list)
    for name, tensor in layout.tensors.items():
        row = layout.table[name]
        if tensor.shape != row.shape and (row.used or name != FC):
            groups[_misfit(row, tensor.shape)].append(name)
    if groups:
        _need_readable_sizes(run)
    for names in groups.values():
        yield _shape_problem(layout, names)


def _misfit(row: Row, shape: tuple[int, ...]) -> object:
    """Tensors that are wrong in the same way share a cause."""
    if len(shape) != len(row.dims):
        return len(shape) - len(row.dims)
    if row.transposes(shape):
        return "transposed"
    return tuple((dim.formula, length) for dim, length in zip(row.dims, shape, strict=True) if dim.value != length)


def _shape_problem(layout: Layout, names: list[str]) -> Problem:
    row, tensor = layout.table[names[0]], layout.tensors[names[0]]
    readings = [item for item in layout.readings if item.tensors == tuple(names)]
    message, hint = f"{clip(tensor.name)} has the shape {_shapes(row, tensor.shape)}.", EXPORT_AGAIN
    if row.transposes(tensor.shape):
        message, hint = f"{message} It is transposed.", "Store matrices as [outputs, inputs]."
    elif readings:
        message += f" If it is right, the weights imply {_values(readings)}."
        hint = f"{_mend(layout.spec, readings)} If the config is right, export again."
    if len(names) > 1:
        message += f" {are(layout.stored_names(names[1:]))} wrong in the same way."
    place = layout.spec.place(readings[0].field) if readings else None
    return Problem(message, hint, place, layout.stored_names(names), show(row.shape), show(tensor.shape))


@rule("tensor-dtype", "error", "structure")
def tensor_dtype(run: Run) -> Iterator[Problem]:
    """Weights are floating point. Matrices of another float type than the config's are only a warning.

    Why: The engines cast whatever they find, so integers load without a word and precision can be lost.
    Mend: Export in bfloat16 or float16, and state that type in the config.
    """
    layout, spec = run.layout, run.declared
    stated = (spec.dtype, run.parsed.flat.torch_dtype)  # where the two differ, another rule says so
    broken, other = defaultdict(list), defaultdict(list)
    for name, tensor in layout.tensors.items():
        is_matrix = layout.table[name].kind == "matrix"
        if name in MAPS or (is_matrix and tensor.dtype in FP8):
            continue
        if tensor.dtype not in FLOATS:
            broken[tensor.type_name].append(tensor.name)
        elif is_matrix and name != EMBEDDING and spec.dtype and tensor.type_name not in stated:
            other[tensor.type_name].append(tensor.name)  # an embedding is often copied in the target's type
    for found, names in broken.items():
        message = f"{are(names)} stored as {found}, but the dtype must be a floating-point one of 16 bits or more."
        yield Problem(message, EXPORT_AGAIN, None, names, spec.dtype or "a float type", found)
    for found, names in other.items():
        message = f"The config's dtype is {spec.dtype}, but {are(names)} stored as {found}, and will be cast."
        hint = f"Store the weights as {spec.dtype}, or state {found} in the config."
        yield Problem(message, hint, spec.place("dtype"), names, spec.dtype, found, severity="warning")
