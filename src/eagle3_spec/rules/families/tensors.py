"""Rules about which tensors are stored, and under what names."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from eagle3_spec.rules.context import Run, blocked_by_key
from eagle3_spec.rules.registry import EXPORT_AGAIN, Family, Problem, Rule
from eagle3_spec.spec.paths import dotted
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD, MAPS
from eagle3_spec.spec.tensors.unsupported import is_training_only
from eagle3_spec.wording import clip, count, listing, names_are, show

FAMILY = Family("tensors")
# A draft can usually use the target's copy of these two tensors. The sentences say why this draft cannot.
_WHY_NEEDED = {
    HEAD: " The draft cannot use the target's lm_head, because its vocabulary size or hidden size differs.",
    EMBEDDING: " The draft cannot use the target's table, because target_hidden_size differs from hidden_size.",
}


class _LayerVariant(NamedTuple):
    """A feature of the layer that the config selects by its class name or model_type, instead of by a boolean key."""

    description: str
    layer_kind: str
    model_type: str


_LAYER_VARIANTS = {
    "qk_norm": _LayerVariant("Qwen3-style query and key norms", "qwen3", "qwen3"),
    "mla": _LayerVariant("MLA attention", "mla", "deepseek_v2"),
}


@Rule("tensor-prefix", FAMILY, "error", "structure", engine_topic="tensors", fixable=True)
def tensor_prefix(run: Run) -> Iterator[Problem]:
    """Checks that tensor names have no prefix from a wrapper module.

    The prefix `model.` is only a warning, as long as it is not on lm_head or the vocabulary maps.

    Why: SGLang silently skips tensors whose names it does not know, and serves uninitialised weights instead. vLLM
    rejects any prefix.
    Fix: Save the state dict of the draft itself, not of a module that wraps it.
    """
    layout = run.draft.layout
    names_by_prefix = defaultdict(list)
    for name, tensor in layout.tensors.items():
        if name not in layout.misnamed and (prefix := layout.spec.names.split(tensor.name).prefix):
            names_by_prefix[prefix].append(name)
    for prefix, names in names_by_prefix.items():
        stored = layout.stored_names(names)
        example = clip(stored[0])
        sglang_accepts = prefix == "model." and {HEAD, *MAPS}.isdisjoint(names)
        message = f"The prefix {show(prefix)} is on {count(len(names), 'tensor name')}, such as {example}."
        if sglang_accepts:
            message += " SGLang removes this prefix, but vLLM crashes."
        elif prefix == "model." and HEAD in names:
            message += " SGLang does not remove this prefix from lm_head, and vLLM crashes."
        else:
            message += " Neither SGLang nor vLLM loads such a draft correctly."
        hint = f"Remove {show(prefix)} from the tensor names."
        problem = Problem(message, hint, tensors=stored, expected=stored[0].removeprefix(prefix), actual=example)
        yield replace(problem, severity="warning") if sglang_accepts else problem


@Rule("tensor-name", FAMILY, "error", "structure", engine_topic="tensors")
def tensor_name(run: Run) -> Iterator[Problem]:
    """Checks that each tensor is stored once, under a name that the engines know.

    Why: SGLang silently skips a misnamed tensor, and serves uninitialised weights instead.
    Fix: Rename the tensor, or remove the duplicate.
    """
    layout = run.complete_layout
    if layout.misnamed:
        renames = {layout.tensors[name].name: layout.proper_name(name) for name in layout.misnamed}
        stored, correct = next(iter(renames.items()))
        message = f"{names_are(list(renames.values()))} missing, but probably stored as {listing(renames)}."
        hint = f"Rename {clip(stored)} to {correct}, if it is that tensor."
        if len(renames) > 1:
            hint += " Rename the others in the same way."
        yield Problem(message, hint, tensors=[*renames, *renames.values()], expected=correct, actual=clip(stored))
    if layout.duplicates:
        first, second = layout.duplicates[0]
        message = f"The same tensor is stored twice, as {first.name} and as {clip(second.name)}."
        hint = "Keep only one copy of each tensor. The engines silently use whichever they load last."
        yield Problem(message, hint, tensors=[tensor.name for pair in layout.duplicates for tensor in pair])


@Rule("flag-mismatch", FAMILY, "error", "structure", also_in=("config",))
def flag_mismatch(run: Run) -> Iterator[Problem]:
    """Checks that optional norms and biases are stored exactly when the config enables them.

    Why: If the config does not enable a stored tensor, the engines silently skip it. If the config enables a tensor
    that is not stored, they use untrained values.
    Fix: Set the config flag to the value that was used in training.
    """
    layout = run.complete_layout
    spec = run.draft.from_config
    for flag, names in layout.contradicted_flags.items():
        path = spec.path_of(flag)
        if run.draft.parsed.invalid_keys & {flag, *map(str, path)}:  # config-field reports it
            continue
        key = dotted(path)
        is_on = getattr(spec, flag)
        stored = layout.stored_names(names)
        evidence = f"{names_are(stored)} {'missing' if is_on else 'stored'}"
        if variant := _LAYER_VARIANTS.get(flag):
            if spec.trainer_format.class_key == "architectures":
                expected = spec.algorithm.classes["llama" if is_on else variant.layer_kind]
            else:
                expected = "llama" if is_on else variant.model_type
            message = f"{key} {'selects' if is_on else 'does not select'} {variant.description}, but {evidence}."
            hint = f"Use {expected} in {key}, if the stored tensors are exactly the ones that were trained."
            yield Problem(message, hint, path, tensors=stored, expected=expected)
        else:
            expected = show(not is_on)
            message = f"{key} is {'true' if is_on else 'not set'}, but {evidence}."
            hint = f"Set {key} to {expected} if the draft was trained {'without' if is_on else 'with'} these tensors."
            yield Problem(message, hint, path, tensors=stored, expected=expected, actual=show(is_on))


@Rule("tensor-missing", FAMILY, "error", "structure")
def tensor_missing(run: Run) -> Iterator[Problem]:
    """Checks that every weight that the config calls for is stored.

    Why: SGLang and vLLM both load an incomplete draft without an error, and serve uninitialised weights.
    Fix: Export the draft again.
    """
    layout = run.complete_layout
    # map-missing reports the maps, and flag-mismatch reports the tensors of a flag that seems wrong.
    rows = [row for row in layout.missing if row.name not in MAPS and row.when not in layout.contradicted_flags]
    # If one of these sizes is invalid, we cannot tell whether the draft needs its own lm_head and embedding table.
    invalid = run.draft.parsed.invalid_keys & {"vocab_size", "draft_vocab_size", "hidden_size", "target_hidden_size"}
    if invalid:
        rows = [row for row in rows if row.name not in (HEAD, EMBEDDING)]
    if rows:
        names = [layout.proper_name(row.name) for row in rows]
        shape = f"{rows[0].formula} = {show(rows[0].shape)}"
        detail = f" Its shape should be {shape}.{_WHY_NEEDED.get(rows[0].name, '')}" if len(rows) == 1 else ""
        only_biases = all(row.kind == "bias" for row in rows)
        hint = "Store zeros for these biases if the draft was trained without them." if only_biases else EXPORT_AGAIN
        yield Problem(f"{names_are(names)} missing.{detail}", hint, tensors=names, expected=shape, actual="absent")
    elif invalid:
        raise blocked_by_key(min(invalid))


@Rule("tensor-unexpected", FAMILY, "warning", "structure", engine_topic="tensors")
def tensor_unexpected(run: Run) -> Iterator[Problem]:
    """Checks that the files contain no tensors beyond those that the config calls for.

    A leftover from training gives a warning. An extra tensor of a known module, such as a bias, is an error. If a
    weight belongs to an unknown module, the draft is reported as unsupported instead.

    Why: vLLM crashes on an unknown tensor. SGLang skips it, and may then compute something other than what was trained.
    Fix: Remove the tensor if the draft does not need it.
    """
    unknown = run.complete_layout.unknown
    if weights := [tensor.name for tensor in unknown if not is_training_only(tensor)]:
        message = f"{names_are(weights)} stored, but the model that this config describes has no such weight."
        hint = (
            "Remove any such tensor that was not trained. "
            "If it was trained, either the config is wrong or the engines cannot serve this draft."
        )
        yield Problem(message, hint, tensors=weights, severity="error", effect="degrades")
    if leftovers := [tensor.name for tensor in unknown if is_training_only(tensor)]:
        a_draft = run.draft.algorithm.a_draft
        message = f"{names_are(leftovers)} not part of {a_draft}. vLLM crashes on most unexpected tensors."
        yield Problem(message, "Export the draft without the extra tensors.", tensors=leftovers)
