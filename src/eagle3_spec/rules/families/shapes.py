"""The tensors' shapes and types against the tensor table."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from eagle3_spec.rules.context import Fixable, Run, until_corrected
from eagle3_spec.rules.registry import EXPORT_AGAIN, Family, Problem, Rule
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.paths import ABSENT, dotted, lookup
from eagle3_spec.spec.tensors.inference import ImpliedValue
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.stored import FLOATS
from eagle3_spec.spec.tensors.table import EMBEDDING, FC, MAPS, Row, tensor_table
from eagle3_spec.wording import are, clip, count, show

FAMILY = Family("shapes", part_of=("tensors",))
# If one of these is absent, the weights show its value beyond doubt.
_DERIVABLE = ("head_dim", "draft_vocab_size", "num_key_value_heads")


def _need_readable_sizes(run: Run) -> None:
    """Skip if a size is invalid: the expected shapes would come from a placeholder."""
    implied = {item.field for item in run.draft.layout.implied}
    if invalid := run.draft.parsed.unreadable.intersection(run.draft.from_config.size_fields()) - implied:
        raise until_corrected(min(invalid))


def _shapes(row: Row, actual: tuple[int, ...]) -> str:
    return f"{show(actual)}, not {row.formula} = {show(row.shape)}"


def _values(candidates: Sequence[ImpliedValue]) -> str:
    return " or ".join(f"{item.field} {item.value}" for item in candidates)


def _mend(spec: DraftSpec, candidates: Sequence[ImpliedValue]) -> str:
    def setting(item: ImpliedValue) -> str:
        if item.field == spec.tap_count_field and spec.path_of(item.field) != (item.field,):
            return f"list {count(item.value, 'layer')} in {dotted(spec.path_of(item.field))}"
        return f"set {item.field} to {item.value}"

    choice = ", whichever it was trained with" if len(candidates) > 1 else ""
    return f"In the config, {' or '.join(map(setting, candidates))}{choice}."


def _fixable_by_taps(spec: DraftSpec, candidates: Sequence[ImpliedValue]) -> Fixable:
    return "with --taps" if candidates and candidates[0].field == spec.tap_count_field else False


@Rule("weights-imply", FAMILY, "error", "structure", also_in=("config",))
def weights_imply(run: Run) -> Iterator[Problem]:
    """The config's sizes are those that the tensors agree on.

    Why: If the config states smaller sizes, the engines silently cut the weights to fit, or drop whole layers.
    Fix: Put the implied value in the config.
    """
    layout, spec = run.draft.layout, run.draft.from_config
    if layout.implied:
        _need_readable_sizes(run)
    for item in layout.implied:
        if item.field in run.draft.parsed.unreadable:
            continue
        stated, path, candidates = getattr(spec, item.field), spec.path_of(item.field), (item, *item.alternatives)
        absent = lookup(run.draft.parsed.data, path) in (ABSENT, None)
        said = f"is not stated and defaults to {stated}" if absent else f"is {stated}"
        typo = run.misspelling(path) if absent else None
        message = f"{item.field} {said}, but the weights imply {_values(candidates)}.{_evidence(layout, spec, item)}"
        hint = f"Rename {dotted(typo)} to {item.field}, set to {item.value}." if typo else _mend(spec, candidates)
        fixable = (absent and item.field in _DERIVABLE and not item.alternatives) or _fixable_by_taps(spec, candidates)
        tensors = layout.stored_names(item.tensors)
        yield Problem(message, hint, path, tensors=tensors, expected=item.value, actual=stated, fixable=fixable)


def _evidence(layout: Layout, from_config: DraftSpec, item: ImpliedValue) -> str:
    if item.field == "num_hidden_layers":
        return f" The tensors of {count(item.value, 'layer')} are stored."
    table = tensor_table(from_config, layout.tensors)
    for name in item.tensors:
        if name in table and table[name].shape != (tensor := layout.tensors[name]).shape:
            return f" {tensor.name} is {_shapes(table[name], tensor.shape)}."
    return ""


@Rule("tensor-shape", FAMILY, "error", "structure")
def tensor_shape(run: Run) -> Iterator[Problem]:
    """Each tensor has the shape that the table gives.

    Why: The engines silently cut or pad some wrong shapes, and fail on the rest.
    Fix: Export the draft again, or correct the field that the finding names.
    """
    layout = run.draft.layout
    groups = defaultdict(list)
    for name, tensor in layout.tensors.items():
        row = layout.table[name]
        if tensor.shape != row.shape and (row.used or name != FC):
            groups[_mismatch_kind(row, tensor.shape)].append(name)
    if groups:
        _need_readable_sizes(run)
    for names in groups.values():
        yield _shape_problem(layout, names)


def _mismatch_kind(row: Row, shape: tuple[int, ...]) -> object:
    """Tensors that are wrong in the same way share a cause."""
    if len(shape) != len(row.dims):
        return len(shape) - len(row.dims)
    if row.is_transpose(shape):
        return "transposed"
    return tuple((dim.formula, length) for dim, length in zip(row.dims, shape, strict=True) if dim.value != length)


def _shape_problem(layout: Layout, names: list[str]) -> Problem:
    row, tensor = layout.table[names[0]], layout.tensors[names[0]]
    candidates = [item for item in layout.weakly_implied if item.tensors == tuple(names)]
    message, hint = f"{clip(tensor.name)} has the shape {_shapes(row, tensor.shape)}.", EXPORT_AGAIN
    if row.is_transpose(tensor.shape):
        message, hint = f"{message} It is transposed.", "Store matrices as [outputs, inputs]."
    elif candidates:
        message += f" If it is right, the weights imply {_values(candidates)}."
        hint = f"{_mend(layout.spec, candidates)} If the config is right, export again."
    if len(names) > 1:
        message += f" {are(layout.stored_names(names[1:]))} wrong in the same way."
    path = layout.spec.path_of(candidates[0].field) if candidates else None
    stored, fixable = layout.stored_names(names), _fixable_by_taps(layout.spec, candidates)
    expected, actual = show(row.shape), show(tensor.shape)
    return Problem(message, hint, path, tensors=stored, expected=expected, actual=actual, fixable=fixable)


@Rule("tensor-dtype", FAMILY, "error", "structure", effect="degrades")
def tensor_dtype(run: Run) -> Iterator[Problem]:
    """Weights are floating point. Matrices of another float type than the config's are only a warning.

    Why: The engines cast whatever they find, so integers load without a word and precision can be lost.
    Fix: Export in bfloat16 or float16, and state that type in the config.
    """
    layout, spec = run.draft.layout, run.draft.from_config
    stated = (spec.dtype, run.draft.parsed.flat.torch_dtype)  # where the two differ, another rule says so
    broken, other = defaultdict(list), defaultdict(list)
    for name, tensor in layout.tensors.items():
        is_matrix = layout.table[name].kind == "matrix"
        if name in MAPS or (is_matrix and tensor.is_quantised):
            continue
        if tensor.dtype not in FLOATS:
            broken[tensor.type_name].append(tensor.name)
        elif is_matrix and name != EMBEDDING and spec.dtype and tensor.type_name not in stated:
            other[tensor.type_name].append(tensor.name)  # an embedding is often copied in the target's type
    for found, names in broken.items():
        message = f"{are(names)} stored as {found}, but the dtype must be a floating-point one of 16 bits or more."
        yield Problem(message, EXPORT_AGAIN, tensors=names, expected=spec.dtype or "a float type", actual=found)
    for found, names in other.items():
        message = f"The config's dtype is {spec.dtype}, but {are(names)} stored as {found}, and will be cast."
        hint = f"Store the weights as {spec.dtype}, or state {found} in the config."
        path = spec.path_of("dtype")
        yield Problem(message, hint, path, tensors=names, expected=spec.dtype, actual=found, severity="warning")
