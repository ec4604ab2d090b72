"""The stored tensors against the tensor table."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from eagle3_spec.rules.registry import Blocked, Problem, rule
from eagle3_spec.rules.run import Run
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.inference import SIZE_FIELDS, Implied, explanations
from eagle3_spec.spec.layout import Layout
from eagle3_spec.spec.names import is_numbered_midlayer, layer_of, split_name
from eagle3_spec.spec.pointers import dotted
from eagle3_spec.spec.table import EMBEDDING, HEAD, MAPS, Row, tensor_table
from eagle3_spec.spec.tensors import FLOATS, FP8
from eagle3_spec.wording import are, clip, count, listing, show

_EXPORT = "Export the draft again, from the training checkpoint that belongs to this config."
_MISSING_REASONS = {
    HEAD: " The target's head cannot stand in for it, since the vocabulary or the width differs.",
    EMBEDDING: " The target's table cannot stand in for it, since target_hidden_size differs from hidden_size.",
}
_STRUCTURES = {
    "qk_norm": ("Qwen3-style query and key norms", "Eagle3Qwen3ForCausalLM", "qwen3"),
    "mla": ("MLA attention", "Eagle3DeepseekV2ForCausalLM", "deepseek_v2"),
}


def _stored(layout: Layout, names: Sequence[str]) -> list[str]:
    return [layout.tensors[name].name if name in layout.tensors else layout.stored_name(name) for name in names]


def _shapes(row: Row, actual: tuple[int, ...]) -> str:
    return f"{show(actual)}, not {row.formula} = {show(row.shape)}"


def _setting(spec: DraftSpec, implied: Implied) -> str:
    if implied.field == "num_aux_hidden_states" and spec.place(implied.field) != (implied.field,):
        return f"list {implied.value} layers in {dotted(spec.place(implied.field))}"
    return f"set {implied.field} to {implied.value}"


@rule("tensor-prefix", "error", "structure")
def tensor_prefix(run: Run) -> Iterator[Problem]:
    """No tensor name has a wrapper's prefix. `model.` on all but the head and the maps is only a warning.

    Why: SGLang silently drops what it cannot name, and serves uninitialised weights. vLLM refuses any prefix.
    Mend: Save the draft's own state dict, not that of a module around it.
    """
    layout = run.layout
    groups = defaultdict(list)
    for name, tensor in layout.tensors.items():
        if name not in layout.misnamed and (prefix := split_name(tensor.name).prefix):
            groups[prefix].append(name)
    for prefix, names in groups.items():
        tolerated = prefix == "model." and not {HEAD, *MAPS} & set(names)
        effect = "SGLang accepts that, but vLLM fails" if tolerated else "Neither SGLang nor vLLM loads them all"
        yield Problem(
            f"The prefix {show(prefix)} stands before {count(len(names), 'tensor name')}. {effect}.",
            f"Strip {show(prefix)} from the names.",
            tensors=_stored(layout, names),
            expected=layout.tensors[names[0]].name.removeprefix(prefix),
            actual=clip(layout.tensors[names[0]].name),
            severity="warning" if tolerated else None,
        )


@rule("tensor-name", "error", "structure")
def tensor_name(run: Run) -> Iterator[Problem]:
    """Each tensor is stored once, under a name that the engines know.

    Why: SGLang silently drops a misnamed tensor, and serves an uninitialised one in its place.
    Mend: Rename it.
    """
    layout = run.whole_layout
    if layout.misnamed:
        pairs = {layout.tensors[name].name: layout.stored_name(name) for name in layout.misnamed}
        first, meant = next(iter(pairs.items()))
        yield Problem(
            f"{are(list(pairs.values()))} missing, but seemingly stored under another name: {listing(pairs)}.",
            f"Rename {clip(first)} to {meant}{', and the others likewise' if len(pairs) > 1 else ''}.",
            tensors=[*pairs, *pairs.values()],
            expected=meant,
            actual=clip(first),
        )
    if layout.doubles:
        one, other = layout.doubles[0]
        message = f"{count(len(layout.doubles), 'tensor')} stored twice, such as {one.name} and {clip(other.name)}."
        names = [tensor.name for pair in layout.doubles for tensor in pair]
        yield Problem(f"There is a duplicate: {message}", "Keep one: the last loaded silently wins.", tensors=names)
    if numbered := [tensor.name for tensor in layout.tensors.values() if is_numbered_midlayer(tensor.name)]:
        several = layout.spec.num_hidden_layers > 1
        effect = "Only TensorRT-LLM loads that" if several else "No engine loads that for one layer"
        message = f"The layers are named midlayer.N. {effect}: SGLang silently drops them, and vLLM fails."
        yield Problem(
            message,
            "Rename midlayer.N to layers.N.",
            tensors=numbered,
            severity="warning" if several else None,
        )


@rule("weights-imply", "error", "structure")
def weights_imply(run: Run) -> Iterator[Problem]:
    """The config's sizes are those that the tensors agree on.

    Why: Where the config says less, the engines silently cut the weights to fit, or drop whole layers.
    Mend: Put the implied value in the config.
    """
    layout, spec = run.layout, run.declared
    table = tensor_table(spec, layout.tensors)
    for item in layout.implied:
        if item.field in run.parsed.unreadable:
            continue
        stated = getattr(spec, item.field)
        said = f"is not stated and defaults to {stated}" if item.field in spec.defaulted else f"is {stated}"
        name = next(
            (name for name in item.tensors if name in table and table[name].shape != layout.tensors[name].shape),
            None,
        )
        example = f" {layout.tensors[name].name} is {_shapes(table[name], layout.tensors[name].shape)}." if name else ""
        if item.field == "num_hidden_layers":
            example = f" {count(item.value, 'layer')} of tensors {'is' if item.value == 1 else 'are'} stored."
        yield Problem(
            f"{item.field} {said}, but the weights imply {item.field} {item.value}.{example}",
            f"In the config, {_setting(spec, item)}.",
            spec.place(item.field),
            _stored(layout, item.tensors),
            expected=item.value,
            actual=stated,
        )


@rule("flag-mismatch", "error", "structure")
def flag_mismatch(run: Run) -> Iterator[Problem]:
    """Each norm or bias flag has its tensors, and each such tensor has its flag.

    Why: Without the flag an engine silently drops the tensor. Without the tensor it leaves it untrained.
    Mend: Set the flag as it was in training.
    """
    layout, spec = run.whole_layout, run.declared
    for flag, names in layout.flags.items():
        if run.parsed.unreadable & {flag, *map(str, spec.place(flag))}:
            continue
        stored, on, key = _stored(layout, names), getattr(spec, flag), dotted(spec.place(flag))
        if flag in _STRUCTURES:
            what, architecture, model_type = _STRUCTURES[flag]
            nested = spec.dialect == "speculators"
            right = (model_type if nested else architecture, "llama" if nested else "LlamaForCausalLMEagle3")[on]
            said, hint = f"{key} {'selects' if on else 'does not select'} {what}", f"Write {right} in {key}."
        else:
            said = f"{key} is {'true' if on else 'not set'}"
            hint = f"Set {key} to {show(not on)} if the draft was trained {'without' if on else 'with'} them."
            right = show(not on)
        message = f"{said}, but {are(stored)} {'missing' if on else 'stored'}."
        yield Problem(
            message,
            hint,
            spec.place(flag),
            stored,
            expected=right,
            actual=None if flag in _STRUCTURES else show(on),
        )


@rule("tensor-missing", "error", "structure")
def tensor_missing(run: Run) -> Iterator[Problem]:
    """Every weight that the config calls for is stored.

    Why: SGLang and vLLM both load such a draft without a word, and serve uninitialised weights.
    Mend: Export the draft again.
    """
    layout = run.whole_layout
    rows = [row for row in layout.missing if row.name not in MAPS and row.when not in layout.flags]
    if doubted := run.parsed.unreadable & {
        "vocab_size",
        "draft_vocab_size",
        "hidden_size",
        "target_hidden_size",
    }:
        rows = [row for row in rows if row.name not in _MISSING_REASONS]
    if rows:
        names = [layout.stored_name(row.name) for row in rows]
        shape = f"{rows[0].formula} = {show(rows[0].shape)}"
        detail = f" Its shape should be {shape}.{_MISSING_REASONS.get(rows[0].name, '')}" if len(rows) == 1 else ""
        yield Problem(f"{are(names)} missing.{detail}", _EXPORT, tensors=names, expected=shape, actual="absent")
    elif doubted:
        raise Blocked(f"{min(doubted)} is wrong")


@rule("tensor-unexpected", "warning", "structure")
def tensor_unexpected(run: Run) -> Iterator[Problem]:
    """No tensor is stored beyond the table. A bias or a norm that belongs to one of its modules is an error.

    Why: vLLM fails on an unknown tensor. SGLang drops it, and serves another function than was trained.
    Mend: Remove it if the draft does not need it.
    """
    layout = run.whole_layout
    lost: list[str] = []
    extra: list[str] = []
    for tensor in layout.unknown:
        name = split_name(tensor.name)
        biased = name.canonical.endswith(".bias") and name.canonical.removesuffix("bias") + "weight" in layout.tensors
        is_norm = name.canonical.endswith("norm.weight") and layer_of(name.canonical) is not None
        part = name.prefix in ("", "model.") and (biased or is_norm or name.canonical.startswith("fc_norm."))
        (lost if part else extra).append(tensor.name)
    if lost:
        message = f"{are(lost)} stored as part of the draft, but this config gives no engine a place for it."
        hint = "If it was trained, the config is wrong or the engines cannot serve this draft. If not, remove it."
        yield Problem(message, hint, tensors=lost, severity="error")
    if extra:
        message = f"{are(extra)} not part of an EAGLE-3 draft. vLLM fails on an unexpected tensor."
        yield Problem(message, "Remove what the draft does not need.", tensors=extra)


@rule("tensor-shape", "error", "structure")
def tensor_shape(run: Run) -> Iterator[Problem]:
    """Each tensor has the shape that the table gives.

    Why: The engines silently cut or pad some wrong shapes, and fail on the rest.
    Mend: Export the draft again, or correct the field that the finding names.
    """
    layout = run.layout
    doubted = run.parsed.unreadable & {*SIZE_FIELDS} - {item.field for item in layout.implied}
    groups = defaultdict(list)
    for name, tensor in layout.tensors.items():
        row = layout.table[name]
        if tensor.shape != row.shape and (row.used or name != "fc.weight"):
            groups[_misfit(row, tensor.shape)].append(name)
    if groups and doubted:
        raise Blocked(f"{min(doubted)} is wrong")
    alternatives = explanations(layout.spec, layout.shapes) if groups else []
    for cause, names in groups.items():
        yield _shape_problem(
            layout,
            names,
            cause == "transposed",
            [item for item in alternatives if item.tensors == tuple(names)],
        )


def _misfit(row: Row, shape: tuple[int, ...]) -> object:
    """Tensors that are wrong in the same way share a cause."""
    if len(shape) != len(row.dims):
        return len(shape), len(row.dims)
    if shape[::-1] == row.shape:
        return "transposed"
    return tuple((dim.formula, length) for dim, length in zip(row.dims, shape, strict=True) if dim.value != length)


def _shape_problem(layout: Layout, names: list[str], transposed: bool, readings: list[Implied]) -> Problem:
    row, tensor = layout.table[names[0]], layout.tensors[names[0]]
    message, hint = f"{clip(tensor.name)} has the shape {_shapes(row, tensor.shape)}.", _EXPORT
    if len(names) > 1:
        message += f" {are(_stored(layout, names[1:]))} wrong in the same way."
    if transposed:
        message, hint = f"{message} It is transposed.", "Store matrices as [outputs, inputs]."
    elif readings:
        implied = " or ".join(f"{item.field} {item.value}" for item in readings)
        message += f" If it is right, the weights imply {implied}."
        hint = f"In the config, {' or '.join(_setting(layout.spec, item) for item in readings)}. Or export again."
    place = layout.spec.place(readings[0].field) if readings else None
    return Problem(message, hint, place, _stored(layout, names), show(row.shape), show(tensor.shape))


@rule("tensor-dtype", "error", "structure")
def tensor_dtype(run: Run) -> Iterator[Problem]:
    """Weights are floating point. Matrices of another float type than the config's are only a warning.

    Why: The engines cast whatever they find, so integers load without a word and precision can be lost.
    Mend: Export in bfloat16 or float16, and state that type in the config.
    """
    layout, spec = run.layout, run.declared
    broken, other = defaultdict(list), defaultdict(list)
    for name, tensor in layout.tensors.items():
        is_matrix = layout.table[name].kind == "matrix"
        if name in MAPS or (is_matrix and tensor.dtype in FP8):
            continue
        if tensor.dtype not in FLOATS:
            broken[tensor.type_name].append(tensor.name)
        elif is_matrix and name != EMBEDDING and spec.dtype not in (None, tensor.type_name):
            other[tensor.type_name].append(tensor.name)  # an embedding is often copied in the target's type
    for found, names in broken.items():
        message = f"{are(names)} stored as {found}, but the dtype must be a floating-point one of 16 bits or more."
        yield Problem(message, _EXPORT, None, names, spec.dtype or "a float type", found)
    for found, names in other.items():
        message = f"The config's dtype is {spec.dtype}, but {are(names)} stored as {found}, and will be cast."
        hint = f"Store the weights as {spec.dtype}, or state {found} in the config."
        yield Problem(message, hint, spec.place("dtype"), names, spec.dtype, found, severity="warning")
