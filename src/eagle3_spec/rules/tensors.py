"""Which tensors are stored, and under what names."""

from collections import defaultdict
from collections.abc import Iterator

from eagle3_spec.rules.registry import EXPORT_AGAIN, Blocked, Problem, rule
from eagle3_spec.rules.run import Run
from eagle3_spec.spec.names import is_numbered_midlayer, layer_of, split_name
from eagle3_spec.spec.pointers import dotted
from eagle3_spec.spec.table import EMBEDDING, FC, HEAD, MAPS
from eagle3_spec.wording import are, clip, count, listing, show

_MISSING_REASONS = {
    HEAD: " The target's head cannot stand in for it, since the vocabulary or the width differs.",
    EMBEDDING: " The target's table cannot stand in for it, since target_hidden_size differs from hidden_size.",
}
_STRUCTURES = {
    "qk_norm": ("Qwen3-style query and key norms", "Eagle3Qwen3ForCausalLM", "qwen3"),
    "mla": ("MLA attention", "Eagle3DeepseekV2ForCausalLM", "deepseek_v2"),
}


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
            tensors=layout.stored_names(names),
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
        pairs = {layout.tensors[name].name: layout.proper_name(name) for name in layout.misnamed}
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
        stored, on, key = layout.stored_names(names), getattr(spec, flag), dotted(spec.place(flag))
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
        names = [layout.proper_name(row.name) for row in rows]
        shape = f"{rows[0].formula} = {show(rows[0].shape)}"
        detail = f" Its shape should be {shape}.{_MISSING_REASONS.get(rows[0].name, '')}" if len(rows) == 1 else ""
        only_biases = all(row.kind == "bias" for row in rows)
        hint = "If it was trained without them, store zeros: one flag covers them all." if only_biases else EXPORT_AGAIN
        yield Problem(f"{are(names)} missing.{detail}", hint, tensors=names, expected=shape, actual="absent")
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


@rule("unused-fc", "warning", "structure")
def unused_fc(run: Run) -> Iterator[Problem]:
    """A draft that reads no aux states stores no fc.

    Why: The engines then capture no aux states. If fc was trained, the draft gets an input that it never saw.
    Mend: Set use_aux_hidden_state to true if it was trained so. Otherwise remove fc.
    """
    layout = run.layout
    if FC in layout.tensors and not layout.spec.use_aux_hidden_state:
        message = "use_aux_hidden_state is false, so the stored fc.weight is never used."
        hint = "Set it to true if the draft was trained on aux states. Otherwise remove fc.weight."
        yield Problem(message, hint, layout.spec.place("use_aux_hidden_state"), layout.stored_names([FC]))
