"""Check that the captured states get from a target's decoder, through its wrapper classes, to the engine.

A forward pass needs tensors to run, so this module analyses its source instead. The analysis follows both branches of
any condition that it cannot evaluate. For each variable, it tracks only whether the variable holds the captured states.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from enum import Enum, auto
from itertools import product

from derive.reach import find_method
from derive.sandbox import Module, Sandbox


class Holds(Enum):
    """What the analysis knows about a value. It also tracks submodules, booleans and tuples of values as themselves."""

    NOTHING = auto()
    STATES = auto()
    LOGITS_WITH_STATES = auto()
    LOGITS_WITHOUT_STATES = auto()
    UNKNOWN = auto()


Variables = frozenset[tuple[str, object]]
"""The local variables on one path through a function. Variables with the value `Holds.NOTHING` are left out."""

_STATES_VARIABLE = "aux_hidden_states"
_CAPTURE_FLAG = re.compile(r".*capture.*|aux_hidden_state_layers")


def reaches_logits_processor(sandbox: Sandbox, model: Module, decoder: Module) -> bool | None:
    """Return whether an SGLang model passes the states to its logits processor, or None if that is unclear."""
    results = _ModelAnalysis(sandbox, decoder).forward(model)
    if Holds.LOGITS_WITH_STATES in results:
        return None if Holds.LOGITS_WITHOUT_STATES in results else True
    return None if any(map(_is_unknown, results)) else False


def reaches_runner(sandbox: Sandbox, model: Module, decoder: Module) -> bool | None:
    """Return whether a vLLM model returns (output, states) to the model runner, or None if that is unclear."""
    results = _ModelAnalysis(sandbox, decoder).forward(model)
    if (Holds.NOTHING, Holds.STATES) in results:
        return True
    return None if any(map(_is_unknown, results)) else False


class _ModelAnalysis:
    """The analysis of one model, whose hook has already been called."""

    def __init__(self, sandbox: Sandbox, decoder: Module) -> None:
        self.sandbox = sandbox
        self.decoder = decoder
        self.results: dict[tuple, set] = {}

    def forward(self, model: Module) -> set:
        """Return the values that the model's forward pass can return."""
        results = self.call(model, "forward", type(model).__mro__, [], {})
        has_entered_decoder = any(module is self.decoder for module, *_ in self.results)
        return results if has_entered_decoder else {Holds.UNKNOWN}

    def call(self, module: Module, name: str, bases: tuple, arguments: list, keywords: dict) -> set:
        """Return the values that the method `name` of a submodule can return for these arguments."""
        if not (definition := find_method(self.sandbox, bases, name)):
            return {Holds.UNKNOWN}
        function, later_bases = definition
        parameters = dict(zip(inspect.signature(function).parameters, [module, *arguments], strict=False)) | keywords
        variables = _assigned(frozenset(), parameters)
        key = (module, function, variables)
        if key not in self.results:
            self.results[key] = {Holds.UNKNOWN}  # a recursive call gets this result
            method = _MethodAnalysis(self, module, later_bases)
            if method.run(self.sandbox.syntax(function).body, {variables}):
                method.returned.add(Holds.NOTHING)
            self.results[key] = method.returned
        return self.results[key]


class _MethodAnalysis:
    """The analysis of one method call. `later_bases` are the classes in which its `super()` looks."""

    def __init__(self, analysis: _ModelAnalysis, module: Module, later_bases: tuple) -> None:
        self.analysis = analysis
        self.module = module
        self.later_bases = later_bases
        self.returned: set = set()

    def run(self, statements: list[ast.stmt], paths: set[Variables]) -> set[Variables]:
        """Follow these statements, and return the variables on each path that reaches their end."""
        for statement in statements:
            paths = {after for before in paths for after in self._step(statement, before)}
        return paths

    def _step(self, statement: ast.stmt, variables: Variables) -> Iterator[Variables]:
        """Yield the variables on each path that continues after one statement."""
        match statement:
            case ast.Return(value):
                self.returned |= self._values(value, variables) if value else {Holds.NOTHING}
            case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
                for result in self._values(value, variables):
                    yield _assigned(variables, _unpacked(target, result))
            case ast.If(test, body, orelse):
                for is_true in self._outcomes(test, variables):
                    yield from self.run(body if is_true else orelse, {variables})
            case ast.For(body=body) | ast.While(body=body) | ast.With(body=body) | ast.Try(body=body):
                yield from self.run(body, {variables})
            case ast.Raise():
                pass
            case _:
                yield variables

    def _outcomes(self, test: ast.expr, variables: Variables) -> set[bool]:
        """Return the outcomes that a condition can have."""
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return {not truth for truth in self._outcomes(operand, variables)}
            case ast.BoolOp(operator, operands):
                combine = all if isinstance(operator, ast.And) else any
                return set(map(combine, product(*(self._outcomes(operand, variables) for operand in operands))))
            case ast.Call(ast.Name("len"), [operand]) | ast.Compare(
                operand, [ast.Gt() | ast.NotEq()], [ast.Constant(0)]
            ):
                return self._outcomes(operand, variables)
            case ast.Compare(operand, [ast.Eq()], [ast.Constant(0)]):
                return {not truth for truth in self._outcomes(operand, variables)}
            case ast.Call(ast.Name("isinstance"), [operand, ast.Name("tuple")]):
                if all(isinstance(value, tuple) for value in self._values(operand, variables)):
                    return {True}
        truths = {True if value is Holds.STATES else value for value in self._values(test, variables)}
        return truths if truths <= {True, False} else {True, False}

    def _values(self, node: ast.expr, variables: Variables) -> set:
        """Return the values that an expression can have."""
        match node:
            case ast.Name(name):
                is_source = self.module is self.analysis.decoder and name == _STATES_VARIABLE
                return {dict(variables).get(name, Holds.STATES if is_source else Holds.NOTHING)}
            case ast.Attribute(owner, name) | ast.Call(ast.Name("getattr"), [owner, ast.Constant(name), *_]):
                return {_attribute(value, name) for value in self._values(owner, variables)}
            case ast.Tuple(items):
                return {_packed(items, values) for values in product(*(self._values(it, variables) for it in items))}
            case ast.Subscript(owner, ast.Constant(int(index))):
                return {_item(value, index) for value in self._values(owner, variables)}
            case ast.IfExp(test, body, orelse):
                branches = (body if is_true else orelse for is_true in self._outcomes(test, variables))
                return {value for branch in branches for value in self._values(branch, variables)}
            case ast.Starred(value):
                return self._values(value, variables)
            case ast.Constant(bool(flag)):
                return {flag}
            case ast.BoolOp() | ast.UnaryOp(ast.Not()) if len(truths := self._outcomes(node, variables)) == 1:
                return truths
            case ast.Call():
                return set(self._call_values(node, variables))
        inner = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr | ast.comprehension))
        return {_result_of_operation([value for child in inner for value in self._values(child, variables)])}

    def _call_values(self, call: ast.Call, variables: Variables) -> Iterator:
        """Yield the values that a call can return."""
        nodes = [call.func, *call.args, *(keyword.value for keyword in call.keywords)]
        for function, *values in product(*(self._values(node, variables) for node in nodes)):
            arguments = values[: len(call.args)]
            keywords = dict(zip((keyword.arg for keyword in call.keywords), values[len(call.args) :], strict=True))
            if getattr(call.func, "attr", None) == "logits_processor":
                yield _logits(arguments, keywords)
            elif callee := self._callee(call.func, function, keywords):
                yield from self.analysis.call(*callee, arguments, keywords)
            else:
                yield _result_of_operation([function, *values])

    def _callee(self, node: ast.expr, function: object, keywords: dict) -> tuple[Module, str, tuple] | None:
        """Return (submodule, method name, classes to search) if the call can lead to the decoder, or else None."""
        if ast.unparse(node).startswith("super().") and isinstance(node, ast.Attribute):
            return self.module, node.attr, self.later_bases
        if inspect.ismethod(function):
            module, name = function.__self__, node.attr if isinstance(node, ast.Attribute) else function.__name__
        else:
            # SGLang's multimodal models pass their language model to a helper function, which then calls it.
            module, name = keywords.get("language_model", function), "forward"
        leads_to_decoder = isinstance(module, Module) and self.analysis.decoder in module.descendants()
        return (module, name, type(module).__mro__) if leads_to_decoder else None


def _attribute(owner: object, name: str) -> object:
    if name == "is_last_rank":
        return True
    if not isinstance(owner, Module):
        return _result_of_operation([owner])
    value = getattr(owner, name, None)
    # Only the flags that the hook sets can be trusted. All other flags come from a stand-in config.
    if _CAPTURE_FLAG.fullmatch(name) and isinstance(value, bool | list | tuple | None):
        return bool(value)
    return value if isinstance(value, Module) or inspect.ismethod(value) else Holds.NOTHING


def _item(owner: object, index: int) -> object:
    return owner[index] if isinstance(owner, tuple) and index < len(owner) else _result_of_operation([owner])


def _logits(arguments: list, keywords: dict) -> Holds:
    """Return what a call of SGLang's logits processor with these arguments holds."""
    parameter_names = ("input_ids", "hidden_states", "lm_head", "logits_metadata", "aux_hidden_states")
    parameters = dict(zip(parameter_names, arguments, strict=False)) | keywords
    if any(map(_is_unknown, parameters.values())):
        return Holds.UNKNOWN
    has_states = parameters.get("aux_hidden_states") is Holds.STATES and not isinstance(
        parameters.get("hidden_states"), tuple
    )
    return Holds.LOGITS_WITH_STATES if has_states else Holds.LOGITS_WITHOUT_STATES


def _result_of_operation(inputs: list) -> Holds:
    """Return what the result of any other operation holds. Gathered or reshaped states still count as the states."""
    for value in inputs:
        is_tracked_tuple = isinstance(value, tuple) and _result_of_operation(list(value)) is not Holds.NOTHING
        if is_tracked_tuple or value is Holds.UNKNOWN:
            return Holds.UNKNOWN
    return Holds.STATES if Holds.STATES in inputs else Holds.NOTHING


def _is_unknown(value: object) -> bool:
    return any(map(_is_unknown, value)) if isinstance(value, tuple) else value is Holds.UNKNOWN


def _packed(items: list[ast.expr], values: tuple) -> tuple:
    """Return the value of a tuple expression, with starred items expanded."""
    packed = []
    for item, value in zip(items, values, strict=True):
        if not isinstance(item, ast.Starred):
            packed.append(value)
        elif isinstance(value, tuple):
            packed += value
        else:
            packed.append(Holds.NOTHING if value is Holds.NOTHING else Holds.UNKNOWN)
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
        pairs = (
            (item, Holds.UNKNOWN if _result_of_operation([value]) is Holds.UNKNOWN else Holds.NOTHING)
            for item in targets
        )
    return {name: inner for pair in pairs for name, inner in _unpacked(*pair).items()}


def _assigned(variables: Variables, changes: dict) -> Variables:
    """Return the variables after applying `changes`."""
    return frozenset(item for item in (dict(variables) | changes).items() if item[1] is not Holds.NOTHING)
