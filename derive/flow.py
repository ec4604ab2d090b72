"""Follow the captured states from a target's decoder, through its wrappers, to where the engine collects them.

A forward pass needs tensors to run, so this module walks its source instead. It takes both branches of a condition
that it cannot decide, and records for each variable only whether the variable holds the captured states.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from enum import Enum, auto
from itertools import product

from reach import find_method
from sandbox import Sandbox
from standins import Module


class Holds(Enum):
    """What a value holds. A value can also be a part of the model, a flag, or a tuple of values."""

    NOTHING = auto()
    STATES = auto()
    LOGITS_WITH_STATES = auto()
    LOGITS_WITHOUT_STATES = auto()
    UNKNOWN = auto()


Variables = frozenset[tuple[str, object]]
"""The local variables on one path through a function. Those that hold nothing are left out."""

_STATES_VARIABLE = "aux_hidden_states"
_CAPTURE_FLAG = re.compile(r".*capture.*|aux_hidden_state_layers")


def reaches_logits_processor(sandbox: Sandbox, model: Module, decoder: Module) -> bool | None:
    """Whether an SGLang model passes the states to its logits processor. None if the source does not tell."""
    results = _Walk(sandbox, decoder).forward(model)
    if Holds.LOGITS_WITH_STATES in results:
        return None if Holds.LOGITS_WITHOUT_STATES in results else True
    return None if any(map(_is_unknown, results)) else False


def reaches_runner(sandbox: Sandbox, model: Module, decoder: Module) -> bool | None:
    """Whether a vLLM model returns the states after its output. None if the source does not tell."""
    results = _Walk(sandbox, decoder).forward(model)
    if (Holds.NOTHING, Holds.STATES) in results:
        return True
    return None if any(map(_is_unknown, results)) else False


class _Walk:
    """One walk through a model whose hook has been called."""

    def __init__(self, sandbox: Sandbox, decoder: Module) -> None:
        self.sandbox = sandbox
        self.decoder = decoder
        self.results: dict[tuple, set] = {}

    def forward(self, model: Module) -> set:
        """Return what the model's forward pass can return."""
        results = self.call(model, "forward", type(model).__mro__, [], {})
        has_entered_decoder = any(part is self.decoder for part, *_ in self.results)
        return results if has_entered_decoder else {Holds.UNKNOWN}

    def call(self, part: Module, name: str, bases: tuple, arguments: list, keywords: dict) -> set:
        """Return what a method can return for these arguments."""
        if not (found := find_method(self.sandbox, bases, name)):
            return {Holds.UNKNOWN}
        function, later_bases = found
        given = dict(zip(inspect.signature(function).parameters, [part, *arguments], strict=False)) | keywords
        variables = _assigned(frozenset(), given)
        key = (part, function, variables)
        if key not in self.results:
            self.results[key] = {Holds.UNKNOWN}  # the answer for a recursive call
            method = _Method(self, part, later_bases)
            if method.run(self.sandbox.syntax(function).body, {variables}):
                method.returned.add(Holds.NOTHING)
            self.results[key] = method.returned
        return self.results[key]


class _Method:
    """One call of one method."""

    def __init__(self, walk: _Walk, part: Module, later_bases: tuple) -> None:
        self.walk = walk
        self.part = part
        self.later_bases = later_bases
        self.returned: set = set()

    def run(self, statements: list[ast.stmt], paths: set[Variables]) -> set[Variables]:
        """Return the paths that reach the end of these statements."""
        for statement in statements:
            paths = {after for before in paths for after in self._step(statement, before)}
        return paths

    def _step(self, statement: ast.stmt, variables: Variables) -> Iterator[Variables]:
        match statement:
            case ast.Return(value):
                self.returned |= self._values(value, variables) if value else {Holds.NOTHING}
            case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
                for item in self._values(value, variables):
                    yield _assigned(variables, _unpacked(target, item))
            case ast.If(test, body, orelse):
                for is_true in self._truths(test, variables):
                    yield from self.run(body if is_true else orelse, {variables})
            case ast.For(body=body) | ast.While(body=body) | ast.With(body=body) | ast.Try(body=body):
                yield from self.run(body, {variables})
            case ast.Raise():
                pass
            case _:
                yield variables

    def _truths(self, test: ast.expr, variables: Variables) -> set[bool]:
        """Return the outcomes that a condition can have."""
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return {not truth for truth in self._truths(operand, variables)}
            case ast.BoolOp(operator, operands):
                combine = all if isinstance(operator, ast.And) else any
                return set(map(combine, product(*(self._truths(operand, variables) for operand in operands))))
            case ast.Call(ast.Name("len"), [operand]) | ast.Compare(
                operand, [ast.Gt() | ast.NotEq()], [ast.Constant(0)]
            ):
                return self._truths(operand, variables)
            case ast.Compare(operand, [ast.Eq()], [ast.Constant(0)]):
                return {not truth for truth in self._truths(operand, variables)}
            case ast.Call(ast.Name("isinstance"), [operand, ast.Name("tuple")]):
                if all(isinstance(value, tuple) for value in self._values(operand, variables)):
                    return {True}
        truths = {True if value is Holds.STATES else value for value in self._values(test, variables)}
        return truths if truths <= {True, False} else {True, False}

    def _values(self, node: ast.expr, variables: Variables) -> set:
        """Return the values that an expression can have."""
        match node:
            case ast.Name(name):
                is_source = self.part is self.walk.decoder and name == _STATES_VARIABLE
                return {dict(variables).get(name, Holds.STATES if is_source else Holds.NOTHING)}
            case ast.Attribute(owner, name) | ast.Call(ast.Name("getattr"), [owner, ast.Constant(name), *_]):
                return {_attribute(value, name) for value in self._values(owner, variables)}
            case ast.Tuple(items):
                return {_packed(items, values) for values in product(*(self._values(it, variables) for it in items))}
            case ast.Subscript(owner, ast.Constant(int(index))):
                return {_item(value, index) for value in self._values(owner, variables)}
            case ast.IfExp(test, body, orelse):
                branches = (body if is_true else orelse for is_true in self._truths(test, variables))
                return {value for branch in branches for value in self._values(branch, variables)}
            case ast.Starred(value):
                return self._values(value, variables)
            case ast.Constant(bool(flag)):
                return {flag}
            case ast.BoolOp() | ast.UnaryOp(ast.Not()) if len(truths := self._truths(node, variables)) == 1:
                return truths
            case ast.Call():
                return set(self._call_values(node, variables))
        inner = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr | ast.comprehension))
        return {_derived([value for child in inner for value in self._values(child, variables)])}

    def _call_values(self, call: ast.Call, variables: Variables) -> Iterator:
        nodes = [call.func, *call.args, *(keyword.value for keyword in call.keywords)]
        for function, *values in product(*(self._values(node, variables) for node in nodes)):
            arguments = values[: len(call.args)]
            keywords = dict(zip((keyword.arg for keyword in call.keywords), values[len(call.args) :], strict=True))
            if getattr(call.func, "attr", None) == "logits_processor":
                yield _logits(arguments, keywords)
            elif callee := self._callee(call.func, function, keywords):
                yield from self.walk.call(*callee, arguments, keywords)
            else:
                yield _derived([function, *values])

    def _callee(self, node: ast.expr, function: object, keywords: dict) -> tuple[Module, str, tuple] | None:
        """Return the part, the method and the classes to look it up in, for a call that can lead to the decoder."""
        if ast.unparse(node).startswith("super().") and isinstance(node, ast.Attribute):
            return self.part, node.attr, self.later_bases
        if inspect.ismethod(function):
            part, name = function.__self__, node.attr if isinstance(node, ast.Attribute) else function.__name__
        else:
            # SGLang's multimodal models leave the call of their language model to a function outside the model code.
            part, name = keywords.get("language_model", function), "forward"
        leads_to_decoder = isinstance(part, Module) and self.walk.decoder in part.descendants()
        return (part, name, type(part).__mro__) if leads_to_decoder else None


def _attribute(owner: object, name: str) -> object:
    if name == "is_last_rank":
        return True
    if not isinstance(owner, Module):
        return _derived([owner])
    value = getattr(owner, name, None)
    # Only the flags that the hook sets are certain. The others come from a config that is a stand-in.
    if _CAPTURE_FLAG.fullmatch(name) and isinstance(value, bool | list | tuple | None):
        return bool(value)
    return value if isinstance(value, Module) or inspect.ismethod(value) else Holds.NOTHING


def _item(owner: object, index: int) -> object:
    return owner[index] if isinstance(owner, tuple) and index < len(owner) else _derived([owner])


def _logits(arguments: list, keywords: dict) -> Holds:
    """Return the result of SGLang's logits processor, whose parameters are named here."""
    names = ("input_ids", "hidden_states", "lm_head", "logits_metadata", "aux_hidden_states")
    given = dict(zip(names, arguments, strict=False)) | keywords
    if any(map(_is_unknown, given.values())):
        return Holds.UNKNOWN
    has_states = given.get("aux_hidden_states") is Holds.STATES and not isinstance(given.get("hidden_states"), tuple)
    return Holds.LOGITS_WITH_STATES if has_states else Holds.LOGITS_WITHOUT_STATES


def _derived(inputs: list) -> Holds:
    """Return the result of any other operation. Gathering or reshaping the states leaves them the states."""
    for value in inputs:
        if _derived(list(value)) is not Holds.NOTHING if isinstance(value, tuple) else value is Holds.UNKNOWN:
            return Holds.UNKNOWN
    return Holds.STATES if Holds.STATES in inputs else Holds.NOTHING


def _is_unknown(value: object) -> bool:
    return any(map(_is_unknown, value)) if isinstance(value, tuple) else value is Holds.UNKNOWN


def _packed(items: list[ast.expr], values: tuple) -> tuple:
    """Return the value of a tuple expression, in which a starred tuple gives all its values."""
    packed = []
    for item, value in zip(items, values, strict=True):
        if not isinstance(item, ast.Starred):
            packed.append(value)
        else:
            packed += (
                value if isinstance(value, tuple) else [Holds.NOTHING if value is Holds.NOTHING else Holds.UNKNOWN]
            )
    return tuple(packed)


def _unpacked(target: ast.expr, value: object) -> dict[str, object]:
    """Return the variables that an assignment sets."""
    if isinstance(target, ast.Name):
        return {target.id: value}
    targets = list(getattr(target, "elts", []))
    if targets and isinstance(targets[-1], ast.Starred):
        targets[-1] = targets[-1].value
        if isinstance(value, tuple):
            value = (*value[: len(targets) - 1], value[len(targets) - 1 :])
    if isinstance(value, tuple) and len(value) == len(targets):
        pairs = zip(targets, value, strict=True)
    else:
        pairs = ((item, Holds.UNKNOWN if _derived([value]) is Holds.UNKNOWN else Holds.NOTHING) for item in targets)
    return {name: inner for pair in pairs for name, inner in _unpacked(*pair).items()}


def _assigned(variables: Variables, changes: dict) -> Variables:
    return frozenset(item for item in (dict(variables) | changes).items() if item[1] is not Holds.NOTHING)
