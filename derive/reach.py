"""Which states a target's forward pass can capture. It needs tensors to run, so it is walked instead."""

import ast
import inspect
import re
from collections.abc import Callable, Iterator

from sandbox import Sandbox

MARK = "_is_layer_to_capture"
_WANTED = re.compile(r".*(layers_to_capture|aux_hidden_state_layers)")
_START, _END = re.compile(r"0|self\.start_layer"), re.compile(r"self\.end_layer|len\(.*\)|.*num_(hidden_)?layers")
_LAYER_CALL = re.compile(r"(\w+_)?layer(\.forward\w*)?|block|self\.layers\[.*\]")


def reach(sandbox: Sandbox, decoder: type, has_marks: bool) -> dict[str, bool] | str | None:
    """Whether a decoder captures tap 0 and the tap after its last layer. None unless id t plainly captures tap t.

    The result is "refused" if the decoder captures nothing while it runs its layers. Some decoders do not read the
    list of ids, but a mark on each layer. `has_marks` says whether the hook has set those marks.
    """
    bodies = list(_forward_bodies(sandbox, decoder))
    layer_calls = [call for body in bodies for _, call in _layer_loops(body)]
    if layer_calls and not any(re.search("aux|capture", ast.unparse(body)) for body in bodies):
        return "refused"  # it inherits the hook, but has a forward pass of its own that knows nothing of the hook
    places = {place for body in bodies for place in _captures(body)}
    if "unclear" in places:
        return None
    if "marked" in places and has_marks:
        places.add("before")
    if not {"before", "before, after a layer", "after"} & places:
        return "refused" if "marked" in places else None
    obeys = _layers_that_obey(sandbox, decoder, layer_calls)
    if False in obeys:
        return None if True in obeys else "refused"
    ends = {"first_tap": bool({"start", "before"} & places), "last_tap": bool({"end", "after"} & places)}
    return ends | ({"whole_state": False} if any(map(_drops_residual, bodies)) else {})


def find_method(sandbox: Sandbox, bases: tuple[type, ...], name: str) -> tuple[Callable, tuple[type, ...]] | None:
    """Return the first method of this name in these classes, and the classes in which its `super()` looks."""
    for index, base in enumerate(bases):
        if inspect.isfunction(vars(base).get(name)):
            function = inspect.unwrap(vars(base)[name])
            return (function, bases[index + 1 :]) if function.__module__ in sandbox.modules else None
    return None


def _forward_bodies(sandbox: Sandbox, decoder: type) -> Iterator[ast.FunctionDef]:
    """The forward method, and the methods of the class and its bases that it calls."""
    waiting, seen = [(decoder.__mro__, "forward")], {"_maybe_add_hidden_state"}
    while waiting:
        if not (found := find_method(sandbox, *waiting.pop())):
            continue
        function, later_bases = found
        yield (body := sandbox.syntax(function))
        for owner, called in dict.fromkeys(re.findall(r"(self|super\(\))\.(\w+)\(", ast.unparse(body))):
            if owner != "self":
                waiting.append((later_bases, called))
            elif called not in seen:
                seen.add(called)
                waiting.append((decoder.__mro__, called))


def _layers_that_obey(sandbox: Sandbox, decoder: type, layer_calls: list[ast.Call]) -> set[bool]:
    """For a decoder that leaves the capture to its layers, whether each kind of layer reads the argument for it."""
    keywords = {keyword.arg for call in layer_calls for keyword in call.keywords if "capture" in (keyword.arg or "")}

    def obeys(layer: type) -> bool:
        statements = (statement for body in _forward_bodies(sandbox, layer) for statement in body.body)
        return any(keywords & {*re.findall(r"\w+", ast.unparse(statement))} for statement in statements)

    return set(map(obeys, _layer_classes(sandbox, decoder))) if keywords else set()


def _layer_classes(sandbox: Sandbox, decoder: type) -> list[type]:
    """The decoder layers that the nearest constructor names: directly, by a class attribute, or in a table."""
    bases = decoder.__mro__
    while found := find_method(sandbox, bases, "__init__"):
        function, bases = found
        names = re.findall(r"\w+", ast.unparse(sandbox.syntax(function)))
        named = [getattr(decoder, name, function.__globals__.get(name)) for name in dict.fromkeys(names)]
        named += [item for table in named if isinstance(table, dict) for item in table.values()]
        if layers := [item for item in named if isinstance(item, type) and item.__name__.endswith("DecoderLayer")]:
            return layers
    return []


def _layer_loops(body: ast.FunctionDef) -> list[tuple[ast.For, ast.Call]]:
    return [(node, call) for node in ast.walk(body) if isinstance(node, ast.For) and (call := _layer_call(node))]


def _captures(body: ast.FunctionDef) -> Iterator[str]:
    """Where each capture stands: at the start, at the end, or before or after a layer, or in a marked layer."""
    loops = _layer_loops(body)
    for node in ast.walk(body):
        if isinstance(node, ast.Call) and ast.unparse(node).startswith(f"getattr(layer, '{MARK}'"):
            yield "marked"
        if (index := _captured_index(node)) is None:
            continue
        call = next((call for loop, call in loops if loop.lineno <= node.lineno <= loop.end_lineno), None)
        if _START.fullmatch(index) or _END.fullmatch(index):
            yield "start" if _START.fullmatch(index) else "end"
        elif call and re.fullmatch(r"\w+ \+ 1", index):
            yield "after" if node.lineno > call.end_lineno else "ignored"  # before the layer, it only prepares
        elif call and index.isidentifier() and node.lineno <= call.end_lineno:
            yield "before, after a layer" if _needs_residual(body, node) else "before"
        elif call:
            yield "unclear"


def _captured_index(node: ast.AST) -> str | None:
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In):
        return ast.unparse(node.left) if _WANTED.fullmatch(ast.unparse(node.comparators[0])) else None
    if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "_maybe_add_hidden_state":
        return ast.unparse(node.args[1])
    return None


def _layer_call(loop: ast.For) -> ast.Call | None:
    calls = (node for node in ast.walk(loop) if isinstance(node, ast.Call))
    return max(
        (call for call in calls if _LAYER_CALL.fullmatch(ast.unparse(call.func))), key=lambda c: c.lineno, default=None
    )


def _needs_residual(body: ast.FunctionDef, test: ast.AST) -> bool:
    """Before the first layer there is no residual, so a capture that adds it unguarded raises."""
    branches = (
        ast.unparse(node) for node in ast.walk(body) if isinstance(node, ast.If) and test in ast.walk(node.test)
    )
    return any("+ residual" in text and "residual is" not in text for text in branches)


def _drops_residual(body: ast.FunctionDef) -> bool:
    """The layers hand on the residual apart from their output, and the capture keeps only the output."""
    text = ast.unparse(body)
    is_split = re.search(r"hidden_states, residual = layer\(", text)
    return bool(is_split and re.search(r"layers_to_capture:\n *aux_hidden_states\.append\(hidden_states\)", text))
