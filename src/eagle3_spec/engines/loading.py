"""Simulate how an engine loads a draft's tensors, and report where the result differs from the trained model."""

from collections.abc import Iterator

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import Engine, WrongShapeAction
from eagle3_spec.engines.issues import EngineFailure, Issue
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD, Row
from eagle3_spec.wording import clip, listing, show

Loaded = dict[str, StoredTensor]
"""The stored tensor that ends up in each of the engine's parameters."""

# The two tensors that an engine may take from the target instead of the draft, with their names in messages.
_SHAREABLE = {EMBEDDING: "embedding table", HEAD: "lm_head"}
_WRONG_SHAPE_REASONS: dict[WrongShapeAction, str] = {
    "truncates": "silently truncates {} to the shape that it expects",
    "pads": "pads {} with zeros to reach the shape that it expects",
    "loads as is": "loads {} without noticing the wrong shape",
}


def weight_issues(engine: Engine, draft: Checkpoint, in_engine: DraftSpec) -> Iterator[Issue]:
    """Yield the problems in loading the weights. Each names only one tensor, as the rules' findings list them all."""
    parameters = engine.parameters(draft, in_engine)
    loaded = load_tensors(engine, draft, in_engine, parameters)
    yield from _shape_issues(engine, loaded, parameters)
    if unused := _unused_tensors(draft, loaded, parameters):
        yield Issue("degrades", f"ignores the checkpoint's {listing(unused, 1)}", "tensors")
    needed = (name for name, row in parameters.items() if row.required and row.role != "confidence")
    if missing := [name for name in needed if name not in {*loaded, *_SHAREABLE}]:
        names = listing(map(draft.layout_or_assumed.proper_name, missing), 1)
        if engine.missing_weight_effect == "fails":
            reason = f"rejects a draft without {names}"
        else:
            reason = f"never loads {names}, and runs with untrained values instead"
        yield Issue(engine.missing_weight_effect, reason, "tensors")
    for name in _SHAREABLE:
        if from_target := engine.target_tensor_for(name, draft, in_engine, is_stored=name in loaded):
            yield from _target_tensor_issues(draft, name, from_target)
        else:
            yield from _own_tensor_issues(draft, name, loaded)


def load_tensors(engine: Engine, draft: Checkpoint, in_engine: DraftSpec, parameters: dict[str, Row]) -> Loaded:
    """Match the stored tensors to the engine's parameters. Raise `EngineFailure` if the engine crashes on one."""
    loaded = {}
    for tensor in draft.tensors_to_load:
        # A training state is checked as its export, whose file every engine reads.
        if not (draft.location.is_training_state or engine.reads_file(tensor.file, draft)):
            continue
        try:
            name = engine.parameter_for(tensor.name, in_engine, parameters)
        except EngineFailure as failure:
            raise EngineFailure(failure.issue.reason, "tensors") from None
        if name is None:
            continue
        row = parameters[name]
        if tensor.shape != row.shape and row.used and engine.on_wrong_shape(row, tensor) == "rejects":
            shapes = f"has the shape {show(tensor.shape)} instead of {show(row.shape)}"
            raise EngineFailure(f"crashes because {clip(tensor.name)} {shapes}")
        loaded[name] = tensor  # a later tensor overwrites an earlier one
    return loaded


def _shape_issues(engine: Engine, loaded: Loaded, parameters: dict[str, Row]) -> Iterator[Issue]:
    """Yield an issue for each way in which the engine loads wrongly shaped tensors without an error."""
    pairs = [(parameters[name], tensor) for name, tensor in loaded.items() if parameters[name].used]
    # If all the MLP's matrices are too small by the same amount, padding only adds units that do nothing.
    mlp_excesses = {row.excess(tensor.shape) for row, tensor in pairs if row.role == "mlp" and row.kind == "matrix"}
    names: dict[WrongShapeAction, list[str]] = {action: [] for action in _WRONG_SHAPE_REASONS}
    for row, tensor in pairs:
        if tensor.shape != row.shape:
            action = engine.on_wrong_shape(row, tensor)
            is_harmless = action == "pads" and row.role == "mlp" and len(mlp_excesses) == 1
            if not is_harmless:
                names[action].append(tensor.name)
    for action, reason in _WRONG_SHAPE_REASONS.items():
        if names[action]:
            yield Issue("degrades", reason.format(listing(names[action], 1)))


def _unused_tensors(draft: Checkpoint, loaded: Loaded, parameters: dict[str, Row]) -> list[str]:
    """Return the names of the tensors that the draft needs, but that the engine does not compute with."""
    layout = draft.layout_or_assumed
    unused = []
    for name, tensor in layout.tensors.items():
        row = layout.table[name]
        is_idle_map = name == "t2d" or (name == "d2t" and not layout.spec.has_reduced_vocab)
        # A confidence head does not change which tokens are drafted.
        if name in _SHAREABLE or is_idle_map or not row.used or row.role == "confidence":
            continue
        # A norm may be stored under two names. The engine needs only one of them if both hold the same values.
        in_use = next((loaded[key] for key in (name, row.other_name) if key in loaded and parameters[key].used), None)
        if in_use != tensor and not (in_use and row.other_name and draft.same_vector(in_use, tensor)):
            unused.append(tensor.name)
    return unused


def _own_tensor_issues(draft: Checkpoint, name: str, loaded: Loaded) -> Iterator[Issue]:
    """Check the embedding table or lm_head, for an engine that loads it from the draft."""
    stored = draft.layout_or_assumed.tensors.get(name)
    if stored and loaded.get(name) != stored:
        yield Issue("degrades", f"ignores the checkpoint's {stored.name}", "tensors")
    elif name not in loaded:
        reason = f"runs with an uninitialised {_SHAREABLE[name]}, because the checkpoint has no {name}"
        yield Issue("degrades", reason, path=("draft_vocab_size",) if name == HEAD else None)


def _target_tensor_issues(draft: Checkpoint, name: str, from_target: str) -> Iterator[Issue]:
    """Check the embedding table or lm_head, for an engine that uses the target's tensor `from_target` in its place."""
    layout = draft.layout_or_assumed
    if name in layout.tensors and from_target == name:
        yield from _replacement_issues(draft, name)
    elif name in layout.tensors:
        reason = "uses the embedding table in place of the draft's own lm_head"
        yield Issue("degrades", reason, "tied head", layout.spec.path_of("tie_word_embeddings"))
    elif layout.table[name].required:
        yield Issue("degrades", f"replaces the missing {name} with the target's {_SHAREABLE[name]}, which does not fit")
    elif layout.spec.tie_word_embeddings and from_target == HEAD and draft.target and not draft.target.tied:
        yield Issue("degrades", "ignores tie_word_embeddings, and uses the target's lm_head")


def _replacement_issues(draft: Checkpoint, name: str) -> Iterator[Issue]:
    """Check a stored tensor that the engine replaces with the target's. That is harmless if the two are equal."""
    reason = f"replaces the draft's {name} with the target's"
    if name == HEAD and draft.from_weights.has_reduced_vocab:
        yield Issue("degrades", reason, "tensors")
    elif (similarity := draft.similarity(name)) is None:
        if not draft.from_weights.has_frozen_shared_tensors:
            yield Issue("unknown", f"{reason}, and eagle3-spec could not compare the two")
    elif not similarity.same:
        yield Issue("degrades", f"{reason}, which has different values", "embedding" if name == EMBEDDING else None)
