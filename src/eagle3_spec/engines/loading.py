"""Load the stored tensors as an engine would, and compare the result with what the draft means."""

from collections.abc import Iterator

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.issues import EngineFailure, Issue, Topic
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD, Row
from eagle3_spec.wording import clip, listing, show

Loaded = dict[str, StoredTensor]
_TABLES = {EMBEDDING: "embedding table", HEAD: "head"}
_VERBS = {"cut": "silently cuts", "padded": "pads with zeros", "unchecked": "loads"}


def weight_issues(engine: Engine, draft: Checkpoint, in_engine: DraftSpec) -> Iterator[Issue]:
    """A reason names one tensor. The rules' findings list them all."""
    parameters = engine.parameters(draft, in_engine)
    loaded = load_tensors(engine, draft, in_engine, parameters)
    yield from _shape_issues(engine, loaded, parameters)
    if unused := _unused(draft, loaded, parameters):
        yield Issue("degrades", f"does not use the stored {listing(unused, 1)}", "tensors")
    if unfilled := [name for name, row in parameters.items() if row.required and name not in {*loaded, *_TABLES}]:
        names = listing(map(draft.layout_or_assumed.proper_name, unfilled), 1)
        is_fatal = engine.missing_weight == "fails"
        reason = f"refuses a draft without {names}" if is_fatal else f"never loads {names}, and runs on initial values"
        yield Issue(engine.missing_weight, reason, "tensors")
    for name in _TABLES:
        if issue := _table_issue(draft, name, engine.borrows(name, draft, in_engine, name in loaded), loaded.get(name)):
            yield issue


def load_tensors(engine: Engine, draft: Checkpoint, in_engine: DraftSpec, parameters: dict[str, Row]) -> Loaded:
    """The stored tensor that ends up in each parameter."""
    loaded = {}
    for tensor in (tensor for tensor in draft.tensors_to_load if engine.opens(tensor.file, draft)):
        try:
            name = engine.parameter_for(tensor.name, in_engine, parameters)
        except EngineFailure as raised:
            raise EngineFailure(raised.issue.reason, "tensors") from None
        if name is None:
            continue
        row = parameters[name]
        if tensor.shape != row.shape and row.used and engine.on_wrong_shape(row, tensor) == "refused":
            raise EngineFailure(f"needs the shape {show(row.shape)} for {clip(tensor.name)}, not {show(tensor.shape)}")
        loaded[name] = tensor  # the last one wins
    return loaded


def _shape_issues(engine: Engine, loaded: Loaded, parameters: dict[str, Row]) -> Iterator[Issue]:
    pairs = [(parameters[name], tensor) for name, tensor in loaded.items() if parameters[name].used]
    # If all the matrices of the MLP are equally narrow, padding them only adds units that do nothing.
    is_even = len({row.excess(t.shape) for row, t in pairs if row.role == "mlp" and row.kind == "matrix"}) == 1
    for fit, verb in _VERBS.items():
        wrong = [(row, t) for row, t in pairs if t.shape != row.shape and engine.on_wrong_shape(row, t) == fit]
        if names := [t.name for row, t in wrong if not (fit == "padded" and row.role == "mlp" and is_even)]:
            yield Issue("degrades", f"{verb} {listing(names, 1)}, whose shape is wrong")


def _unused(draft: Checkpoint, loaded: Loaded, parameters: dict[str, Row]) -> list[str]:
    """The tensors that the draft needs, but whose values the engine does not compute with."""
    layout, unused = draft.layout_or_assumed, []
    for name, tensor in layout.tensors.items():
        row = layout.table[name]
        if name in (*_TABLES, "t2d") or not row.used or (name == "d2t" and not layout.spec.reduced):
            continue
        taken = next((loaded[key] for key in (name, row.other_name) if key in loaded and parameters[key].used), None)
        if taken != tensor and not (taken and row.other_name and draft.same_vector(taken, tensor)):
            unused.append(tensor.name)
    return unused


def _table_issue(draft: Checkpoint, name: str, borrowed: str | None, loaded: StoredTensor | None) -> Issue | None:
    """The embedding table and the head may each be the draft's own or the target's."""
    layout, what = draft.layout_or_assumed, _TABLES[name]
    own, spec = layout.tensors.get(name), layout.spec
    if borrowed is None and own and loaded != own:
        return Issue("degrades", f"does not use the stored {own.name}", "tensors")
    if borrowed is None and loaded is None:
        path = ("draft_vocab_size",) if name == HEAD else None
        return Issue("degrades", f"runs on an uninitialised {what}, because {name} is not stored", None, path)
    if borrowed is None:
        return None
    if own is None and layout.table[name].required:
        return Issue("degrades", f"takes the target's {what} for the missing {name}, although it does not fit")
    if own is None:
        is_untied = spec.tie_word_embeddings and borrowed == HEAD and draft.target and not draft.target.tied
        return Issue("degrades", "ignores tie_word_embeddings, and takes the target's head") if is_untied else None
    if borrowed != name:
        return Issue(
            "degrades", "uses the embedding table as the head", "tied head", spec.path_of("tie_word_embeddings")
        )
    return _replacement_issue(draft, name)


def _replacement_issue(draft: Checkpoint, name: str) -> Issue | None:
    """The engine uses the target's tensor although the draft stores one, which is harmless if they are the same."""
    reason = f"replaces the stored {name} with the target's"
    if name == HEAD and draft.from_weights.reduced:
        return Issue("degrades", reason, "tensors")
    if (similarity := draft.similarity(name)) is None:
        return Issue("unknown", f"{reason}, and the two could not be compared")
    topic: Topic | None = "embedding" if name == EMBEDDING else None
    return None if similarity.same else Issue("degrades", f"{reason}, which differs", topic)
