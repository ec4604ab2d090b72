"""Rules that compare the tensors' shapes and dtypes with those that the config calls for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from eagle3_spec.rules.context import Fixable, Run, blocked_by_key
from eagle3_spec.rules.registry import EXPORT_AGAIN, Family, Problem, Rule
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.paths import ABSENT, dotted, lookup
from eagle3_spec.spec.tensors.inference import ImpliedValue
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.stored import FLOATS, StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, FC, MAPS, Row, tensor_table
from eagle3_spec.wording import clip, count, names_are, show

FAMILY = Family("shapes", part_of=("tensors",))
# If the config omits one of these, the weights show its value for certain, so `fix` can add it.
_DERIVABLE_FIELDS = ("head_dim", "draft_vocab_size", "num_key_value_heads")


@Rule("weights-imply", FAMILY, "error", "structure", also_in=("config",))
def weights_imply(run: Run) -> Iterator[Problem]:
    """Checks that the sizes in the config match the sizes that the tensors imply.

    The rule applies when several tensors agree on a size that differs from the config's.

    Why: If the config's sizes are too small, the engines silently cut the weights to fit, or drop whole layers.
    Fix: Put the value that the finding gives in the config.
    """
    layout = run.draft.layout
    spec = run.draft.from_config
    if layout.implied:
        _require_valid_sizes(run)
    for implied in layout.implied:
        if implied.field in run.draft.parsed.invalid_keys:  # config-field reports it
            continue
        field = implied.field
        actual = show(getattr(spec, field))
        path = spec.path_of(field)
        candidates = (implied, *implied.alternatives)
        is_absent = lookup(run.draft.parsed.data, path) in (ABSENT, None)
        evidence = _evidence(layout, spec, implied)
        in_config = f"is not set and defaults to {actual}" if is_absent else f"is {actual} in the config"
        message = f"{field} {in_config}, but the weights imply {_describe_values(candidates)}.{evidence}"
        if is_absent and (typo := run.misspelling(path)):
            hint = f"Rename {dotted(typo)} to {field}, and set it to {implied.value}."
        else:
            hint = f"In the config, {_config_edit(spec, candidates)}."
        is_derivable = (
            is_absent and (field in _DERIVABLE_FIELDS or field in spec.all_settings()) and not implied.alternatives
        )
        fixable = is_derivable or _fixable_with_taps(spec, candidates)
        tensors = layout.stored_names(implied.tensors)
        yield Problem(message, hint, path, tensors=tensors, expected=implied.value, actual=actual, fixable=fixable)


def _require_valid_sizes(run: Run) -> None:
    """Block the rule if a size is invalid and the weights do not imply it, because no shape can then be derived."""
    implied_fields = {implied.field for implied in run.draft.layout.implied}
    if invalid := run.draft.parsed.invalid_keys.intersection(run.draft.from_config.size_fields()) - implied_fields:
        raise blocked_by_key(min(invalid))


def _evidence(layout: Layout, from_config: DraftSpec, implied: ImpliedValue) -> str:
    """Return a sentence with an example of a tensor that contradicts the config."""
    if implied.field == "num_hidden_layers":
        return f" The files contain the tensors of {count(implied.value, 'layer')}."
    table = tensor_table(from_config, layout.tensors)
    for name in implied.tensors:
        if name in table and table[name].shape != layout.tensors[name].shape:
            return f" {_wrong_shape(layout.tensors[name], table[name])}"
    return ""


def _wrong_shape(tensor: StoredTensor, row: Row) -> str:
    expected = f"{row.formula} = {show(row.shape)}"
    return f"{clip(tensor.name)} has the shape {show(tensor.shape)}, but the config needs {expected}."


def _describe_values(candidates: Sequence[ImpliedValue]) -> str:
    return " or ".join(f"{candidate.field} {show(candidate.value)}" for candidate in candidates)


def _config_edit(spec: DraftSpec, candidates: Sequence[ImpliedValue]) -> str:
    """Return a clause such as "set head_dim to 128", with an alternative for each candidate."""
    edits = []
    for candidate in candidates:
        path = spec.path_of(candidate.field)
        if candidate.field != spec.tap_count_field:
            edits.append(f"set {candidate.field} to {show(candidate.value)}")
        elif path[-1] == candidate.field:
            edits.append(f"set {dotted(path)} to {candidate.value}")
        else:  # the number of taps comes from a list of layer ids
            edits.append(f"list {count(candidate.value, 'layer')} in {dotted(path)}")
    return " or ".join(edits) + (", whichever the draft was trained with" if len(edits) > 1 else "")


def _fixable_with_taps(spec: DraftSpec, candidates: Sequence[ImpliedValue]) -> Fixable:
    return "with --taps" if candidates and candidates[0].field == spec.tap_count_field else False


@Rule("tensor-shape", FAMILY, "error", "structure")
def tensor_shape(run: Run) -> Iterator[Problem]:
    """Checks that each tensor has the shape that the config calls for.

    Why: The engines silently cut or pad some tensors of the wrong shape, and crash on the others.
    Fix: Export the draft again, or correct the config field that the finding names.
    """
    layout = run.draft.layout
    names_by_mismatch = defaultdict(list)
    for name, tensor in layout.tensors.items():
        row = layout.table[name]
        is_unused_fc = name == FC and not row.used
        if tensor.shape != row.shape and not is_unused_fc:
            names_by_mismatch[_mismatch_key(row, tensor.shape)].append(name)
    if names_by_mismatch:
        _require_valid_sizes(run)
    for names in names_by_mismatch.values():
        yield _shape_problem(layout, names)


def _mismatch_key(row: Row, shape: tuple[int, ...]) -> object:
    """Return a key that is equal for tensors that are wrong in the same way, so that they share one finding."""
    if len(shape) != len(row.dims):
        return len(shape) - len(row.dims)
    if row.is_transpose(shape):
        return "transposed"
    return tuple((dim.formula, length) for dim, length in zip(row.dims, shape, strict=True) if dim.value != length)


def _shape_problem(layout: Layout, names: list[str]) -> Problem:
    row = layout.table[names[0]]
    tensor = layout.tensors[names[0]]
    candidates = [implied for implied in layout.weakly_implied if implied.tensors == tuple(names)]
    message = _wrong_shape(tensor, row)
    if row.is_transpose(tensor.shape):
        message += " The tensor is transposed."
        hint = "Store matrices as [outputs, inputs]."
    elif candidates:
        message += f" If the tensor is correct, the weights imply {_describe_values(candidates)}."
        edit = _config_edit(layout.spec, candidates)
        hint = f"In the config, {edit}. If the config is correct, export the draft again."
    else:
        hint = EXPORT_AGAIN
    if len(names) > 1:
        message += f" {names_are(layout.stored_names(names[1:]))} wrong in the same way."
    return Problem(
        message,
        hint,
        layout.spec.path_of(candidates[0].field) if candidates else None,
        tensors=layout.stored_names(names),
        expected=show(row.shape),
        actual=show(tensor.shape),
        fixable=_fixable_with_taps(layout.spec, candidates),
    )


@Rule("tensor-dtype", FAMILY, "error", "structure", effect="degrades")
def tensor_dtype(run: Run) -> Iterator[Problem]:
    """Checks that unquantised weights have a floating-point dtype.

    A matrix whose floating-point dtype differs from the config's is only a warning.

    Why: The engines cast every weight to the dtype that they serve in. Integer weights therefore load without an
    error, and other weights can lose precision.
    Fix: Export the draft in bfloat16 or float16, and set the same dtype in the config.
    """
    layout = run.draft.layout
    spec = run.draft.from_config
    config_dtypes = (spec.dtype, run.draft.parsed.flat.torch_dtype)  # if these differ, config-conflict reports it
    not_float = defaultdict(list)
    other_float = defaultdict(list)
    for name, tensor in layout.tensors.items():
        is_matrix = layout.table[name].kind == "matrix"
        if name in MAPS or (is_matrix and tensor.is_quantised):
            continue
        if tensor.dtype not in FLOATS:
            not_float[tensor.type_name].append(tensor.name)
        # The embedding table is exempt, because it is often copied from the target in the target's dtype.
        elif is_matrix and name != EMBEDDING and spec.dtype and tensor.type_name not in config_dtypes:
            other_float[tensor.type_name].append(tensor.name)
    for dtype, names in not_float.items():
        message = f"{names_are(names)} stored as {dtype}, but must have a floating-point dtype of at least 16 bits."
        yield Problem(message, EXPORT_AGAIN, tensors=names, expected=spec.dtype or "a float type", actual=dtype)
    for dtype, names in other_float.items():
        message = f"The config's dtype is {spec.dtype}, but {names_are(names)} stored as {dtype}, and will be cast."
        hint = f"Store the weights as {spec.dtype}, or set the config's dtype to {dtype}."
        path = spec.path_of("dtype")
        yield Problem(message, hint, path, tensors=names, expected=spec.dtype, actual=dtype, severity="warning")
