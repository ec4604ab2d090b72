"""Load the stored tensors as an engine would, and compare the result with the draft's meaning."""

from collections.abc import Iterable, Iterator

from eagle3_spec.engines.base import Engine, Issue, Model, Raises
from eagle3_spec.engines.case import Case
from eagle3_spec.spec.names import layer_of
from eagle3_spec.spec.table import EMBEDDING, HEAD, Row
from eagle3_spec.spec.tensors import StoredTensor
from eagle3_spec.wording import clip, listing, show

Loaded = dict[str, StoredTensor]
_TABLES = {EMBEDDING: "embedding table", HEAD: "head"}


def weight_issues(engine: Engine, case: Case, model: Model) -> Iterator[Issue]:
    parameters = engine.parameters(case, model)
    loaded = _load(engine, case, model, parameters)
    yield from _misfits(engine, loaded, parameters)
    yield from _dropped(case, model, loaded, parameters)
    if unfilled := [name for name, row in parameters.items() if row.required and name not in {*loaded, *_TABLES}]:
        names = map(case.layout.proper_name, unfilled)
        yield Issue("degrades", f"it never loads {_some(names)}, and runs on initial values", _cause(case))
    for name in _TABLES:
        yield from _table_issues(engine, case, model, name, loaded.get(name))


def _some(names: Iterable[str]) -> str:
    """A verdict has room for one name. The contract's findings list them all."""
    return listing(names, 1)


def _cause(case: Case) -> str | None:
    """A warning that already tells of names that do not load."""
    rules = ("tensor-prefix", "tensor-unexpected", "stray-weights", "tensor-name", "ignored-layer-count")
    return next((finding.rule for finding in case.findings if finding.rule in rules), None)


def _load(engine: Engine, case: Case, model: Model, parameters: dict[str, Row]) -> Loaded:
    loaded = {}
    for tensor in case.stored:
        try:
            name = engine.slot(tensor.name, model, parameters)
        except Raises as raised:
            raise Raises(raised.issue.reason, raised.issue.rule or _cause(case)) from None
        if name is None:
            continue
        row = parameters[name]
        if tensor.shape != row.shape and row.used and engine.misfit(name, row, tensor) == "refused":
            raise Raises(f"it expects {clip(tensor.name)} as {show(row.shape)}, not {show(tensor.shape)}")
        loaded[name] = tensor  # the last one wins
    return loaded


def _misfits(engine: Engine, loaded: Loaded, parameters: dict[str, Row]) -> Iterator[Issue]:
    wrong = {
        name: tensor
        for name, tensor in loaded.items()
        if tensor.shape != parameters[name].shape and parameters[name].used
    }
    fits = {name: engine.misfit(name, parameters[name], tensor) for name, tensor in wrong.items()}
    # Zeros added to all three matrices of an MLP are units that do nothing.
    widths = {t.shape[".down_proj." in name] for name, t in loaded.items() if ".mlp." in name and len(t.shape) == 2}
    harmless = {name for name, fit in fits.items() if fit == "padded" and ".mlp." in name and len(widths) == 1}
    for fit, verb in (("cut", "silently cuts"), ("padded", "pads with zeros"), ("unchecked", "does not check")):
        if names := [wrong[name].name for name in fits if fits[name] == fit and name not in harmless]:
            yield Issue("degrades", f"it {verb} the misshapen {_some(names)}")


def _dropped(case: Case, model: Model, loaded: Loaded, parameters: dict[str, Row]) -> Iterator[Issue]:
    layout, lost = case.layout, []
    for name, tensor in layout.tensors.items():
        identity_map = name == "d2t" and not layout.spec.reduced
        if name in (*_TABLES, "t2d") or not layout.table[name].used or identity_map:
            continue
        is_disputed = bool(layer_of(name)) and name.endswith(("input_layernorm.weight", "hidden_norm.weight"))
        slot = f"layers.{layer_of(name)}.{model.later_norm}.weight" if is_disputed else name
        taken = loaded.get(slot) if slot in parameters and parameters[slot].used else None
        if taken != tensor and not (taken and is_disputed and case.same_vector(taken, tensor)):
            lost.append(tensor.name)
    lost += [name for finding in case.errors("tensor-unexpected") for name in finding.tensors]
    if lost:
        yield Issue("degrades", f"it does not use the stored {_some(lost)}", _cause(case))


def _table_issues(engine: Engine, case: Case, model: Model, name: str, loaded: StoredTensor | None) -> Iterator[Issue]:
    """The embedding and the head may each be the draft's own or the target's."""
    layout, what = case.layout, _TABLES[name]
    own, borrowed = layout.tensors.get(name), engine.borrows(name, case, model, loaded is not None)
    if borrowed is None:
        if loaded is None or (own and loaded != own):
            effect = "does not use the stored" if own else "runs on an uninitialised"
            yield Issue(
                "degrades", f"it {effect} {what}", _cause(case), None if own or name != HEAD else ("draft_vocab_size",)
            )
    elif own is None:
        tied = layout.spec.tie_word_embeddings and name == HEAD
        if layout.table[name].required:
            yield Issue("degrades", f"it takes the target's {what}, which does not fit this draft", "tensor-missing")
        elif tied and borrowed == HEAD and case.target and not case.target.tied:
            yield Issue("degrades", "it takes the target's head, not the embedding table that the draft is tied to")
    elif borrowed != name:
        yield Issue(
            "degrades", "it uses the embedding table as the head", "tied-head", layout.spec.place("tie_word_embeddings")
        )
    elif name == HEAD and layout.spec.reduced:
        yield Issue("degrades", "it replaces the draft's head with the target's", _cause(case))
    elif (likeness := case.likeness(name)) is None:
        yield Issue("unknown", f"it replaces the draft's {what} with the target's, and the two could not be compared")
    elif not likeness.same:
        yield Issue(
            "degrades",
            f"it replaces the draft's {what} with the target's, which differs",
            "target-embedding" if name == EMBEDDING else None,
        )
