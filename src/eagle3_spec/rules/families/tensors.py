"""Which tensors are stored, and under what names."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.rules.context import Run, until_corrected
from eagle3_spec.rules.registry import EXPORT_AGAIN, Family, Problem, Rule
from eagle3_spec.spec.paths import dotted
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD, MAPS
from eagle3_spec.spec.tensors.unsupported import is_bookkeeping
from eagle3_spec.wording import are, clip, count, listing, show

FAMILY = Family("tensors")
_MISSING_REASONS = {
    HEAD: " The target's head cannot stand in for it, since the vocabulary or the width differs.",
    EMBEDDING: " The target's table cannot stand in for it, since target_hidden_size differs from hidden_size.",
}
# For each flag that the class selects: its description, its layer kind, and its model_type.
_STRUCTURES = {
    "qk_norm": ("Qwen3-style query and key norms", "qwen3", "qwen3"),
    "mla": ("MLA attention", "mla", "deepseek_v2"),
}


@Rule("tensor-prefix", FAMILY, "error", "structure", explains="tensors", fixable=True)
def tensor_prefix(run: Run) -> Iterator[Problem]:
    """No tensor name has a wrapper's prefix. `model.` on all but the head and the maps is only a warning.

    Why: SGLang silently drops what it cannot name, and serves uninitialised weights. vLLM refuses any prefix.
    Fix: Save the draft's own state dict, not that of a module around it.
    """
    layout = run.draft.layout
    groups = defaultdict(list)
    for name, tensor in layout.tensors.items():
        if name not in layout.misnamed and (prefix := layout.spec.names.split(tensor.name).prefix):
            groups[prefix].append(name)
    for prefix, names in groups.items():
        first = clip(layout.tensors[names[0]].name)
        tolerated = prefix == "model." and not {HEAD, *MAPS} & set(names)
        effect = "SGLang strips it, but vLLM fails" if tolerated else "Neither SGLang nor vLLM loads such a draft whole"
        message = f"The prefix {show(prefix)} is on {count(len(names), 'tensor name')}, such as {first}. {effect}."
        hint, stored = f"Strip {show(prefix)} from the names.", layout.stored_names(names)
        problem = Problem(message, hint, tensors=stored, expected=stored[0].removeprefix(prefix), actual=first)
        yield replace(problem, severity="warning") if tolerated else problem


@Rule("tensor-name", FAMILY, "error", "structure", explains="tensors")
def tensor_name(run: Run) -> Iterator[Problem]:
    """Each tensor is stored once, under a name that the engines know.

    Why: SGLang silently drops a misnamed tensor, and serves an uninitialised one in its place.
    Fix: Rename it.
    """
    layout = run.complete_layout
    if layout.misnamed:
        pairs = {layout.tensors[name].name: layout.proper_name(name) for name in layout.misnamed}
        first, meant = next(iter(pairs.items()))
        message = f"{are(list(pairs.values()))} missing, but seemingly stored under another name: {listing(pairs)}."
        others = ", and the others likewise" if len(pairs) > 1 else ""
        hint = f"If it is that tensor, rename {clip(first)} to {meant}{others}."
        yield Problem(message, hint, tensors=[*pairs, *pairs.values()], expected=meant, actual=clip(first))
    if layout.duplicates:
        one, other = layout.duplicates[0]
        message = f"One tensor is stored twice, as {one.name} and as {clip(other.name)}."
        names = [tensor.name for pair in layout.duplicates for tensor in pair]
        yield Problem(message, "Keep one of each duplicate: the last one loaded silently wins.", tensors=names)


@Rule("flag-mismatch", FAMILY, "error", "structure", also_in=("config",))
def flag_mismatch(run: Run) -> Iterator[Problem]:
    """Each norm or bias flag has its tensors, and each such tensor has its flag.

    Why: Without the flag an engine silently drops the tensor. Without the tensor it leaves it untrained.
    Fix: Set the flag as it was in training.
    """
    layout, spec = run.complete_layout, run.draft.from_config
    for flag, names in layout.flags.items():
        if run.draft.parsed.unreadable & {flag, *map(str, spec.path_of(flag))}:
            continue
        stored, is_on, path = layout.stored_names(names), getattr(spec, flag), spec.path_of(flag)
        key, evidence = dotted(path), f"{are(stored)} {'missing' if is_on else 'stored'}"
        if flag in _STRUCTURES:
            what, kind, model_type = _STRUCTURES[flag]
            right = "llama" if is_on else model_type
            if spec.trainer_format.class_key == "architectures":
                right = spec.algorithm.classes["llama" if is_on else kind]
            message = f"{key} {'selects' if is_on else 'does not select'} {what}, but {evidence}."
            hint = f"If the stored tensors are all that was trained, write {right} in {key}."
            yield Problem(message, hint, path, tensors=stored, expected=right)
        else:
            message = f"{key} is {'true' if is_on else 'not set'}, but {evidence}."
            hint = f"Set {key} to {show(not is_on)} if the draft was trained {'without' if is_on else 'with'} those."
            yield Problem(message, hint, path, tensors=stored, expected=show(not is_on), actual=show(is_on))


@Rule("tensor-missing", FAMILY, "error", "structure")
def tensor_missing(run: Run) -> Iterator[Problem]:
    """Every weight that the config calls for is stored.

    Why: SGLang and vLLM both load such a draft without a word, and serve uninitialised weights.
    Fix: Export the draft again.
    """
    layout = run.complete_layout
    rows = [row for row in layout.missing if row.name not in MAPS and row.when not in layout.flags]
    # These sizes decide whether the head and the embedding table are needed.
    if invalid := run.draft.parsed.unreadable & {"vocab_size", "draft_vocab_size", "hidden_size", "target_hidden_size"}:
        rows = [row for row in rows if row.name not in _MISSING_REASONS]
    if rows:
        names = [layout.proper_name(row.name) for row in rows]
        shape = f"{rows[0].formula} = {show(rows[0].shape)}"
        detail = f" Its shape should be {shape}.{_MISSING_REASONS.get(rows[0].name, '')}" if len(rows) == 1 else ""
        only_biases = all(row.kind == "bias" for row in rows)
        hint = "If it was trained without these biases, store zeros for them." if only_biases else EXPORT_AGAIN
        yield Problem(f"{are(names)} missing.{detail}", hint, tensors=names, expected=shape, actual="absent")
    elif invalid:
        raise until_corrected(min(invalid))


@Rule("tensor-unexpected", FAMILY, "warning", "structure", explains="tensors")
def tensor_unexpected(run: Run) -> Iterator[Problem]:
    """No tensor is stored beyond the table. A surplus tensor of a known module, such as a bias, is an error.

    A tensor that only training uses is a warning. A weight of an unknown module makes the draft unsupported instead.

    Why: vLLM fails on an unknown tensor. SGLang drops it, and serves another function than was trained.
    Fix: Remove it if the draft does not need it.
    """
    layout = run.complete_layout
    needed: list[str] = []
    extra: list[str] = []
    for tensor in layout.unknown:
        (extra if is_bookkeeping(tensor) else needed).append(tensor.name)
    if needed:
        message = f"{are(needed)} stored as part of the draft, but this config gives no engine a place for it."
        hint = "If it was trained, the config is wrong or the engines cannot serve this draft. If not, remove it."
        yield Problem(message, hint, tensors=needed, severity="error", effect="degrades")
    if extra:
        message = (
            f"{are(extra)} not part of an {run.draft.algorithm.title} draft. vLLM fails on most unexpected tensors."
        )
        yield Problem(message, "Export the draft without it.", tensors=extra)
