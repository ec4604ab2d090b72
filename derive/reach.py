"""Find out which taps a target's decoder can capture.

The decoder's forward pass needs tensors to run, so this module analyses its syntax tree instead.
"""

import ast
import inspect
import re
from collections.abc import Callable, Iterator

from derive.sandbox import Sandbox

MARK = "_is_layer_to_capture"
"""An attribute that some SGLang hooks set on each layer to capture."""
_CAPTURE_LIST = re.compile(r".*(layers_to_capture|aux_hidden_state_layers)")
_START = re.compile(r"0|self\.start_layer")
_END = re.compile(r"self\.end_layer|len\(.*\)|.*num_(hidden_)?layers")
_LAYER_CALL = re.compile(r"(\w+_)?layer(\.forward\w*)?|block|self\.layers\[.*\]")


def reach(sandbox: Sandbox, decoder: type, has_marks: bool) -> dict[str, bool] | str | None:
    """Return whether a decoder can capture the first tap (the embeddings) and the last tap (after its last layer).

    Return "refused" if the decoder does not capture anything, and None unless layer id t clearly captures tap t.
    Some decoders check the attribute `MARK` on each layer instead of the list of ids. `has_marks` says whether the hook
    has set that attribute.
    """
    bodies = list(_forward_bodies(sandbox, decoder))
    layer_calls = [call for body in bodies for _, call in _layer_loops(body)]
    if layer_calls and not any(re.search("aux|capture", ast.unparse(body)) for body in bodies):
        return "refused"  # the class inherits the hook, but overrides the forward pass with one that never captures
    positions = {position for body in bodies for position in _capture_positions(body)}
    if "unclear" in positions:
        return None
    if "marked" in positions and has_marks:
        positions.add("before")
    if not {"before", "before, except the first", "after"} & positions:
        return "refused" if "marked" in positions else None
    layer_support = _layers_use_capture_argument(sandbox, decoder, layer_calls)
    if False in layer_support:
        return None if True in layer_support else "refused"
    ends = {"first_tap": bool({"start", "before"} & positions), "last_tap": bool({"end", "after"} & positions)}
    return ends | ({"whole_state": False} if any(map(_drops_residual, bodies)) else {})


def find_method(sandbox: Sandbox, bases: tuple[type, ...], name: str) -> tuple[Callable, tuple[type, ...]] | None:
    """Return the first method with this name in `bases`, and the remaining classes, in which its `super()` looks."""
    for index, base in enumerate(bases):
        if inspect.isfunction(vars(base).get(name)):
            function = inspect.unwrap(vars(base)[name])
            return (function, bases[index + 1 :]) if function.__module__ in sandbox.modules else None
    return None


def _forward_bodies(sandbox: Sandbox, decoder: type) -> Iterator[ast.FunctionDef]:
    """Yield the syntax tree of `forward`, and of each method of the class or its bases that `forward` calls."""
    waiting = [(decoder.__mro__, "forward")]
    seen = {"_maybe_add_hidden_state"}
    while waiting:
        if not (definition := find_method(sandbox, *waiting.pop())):
            continue
        function, later_bases = definition
        body = sandbox.syntax(function)
        yield body
        for owner, called in dict.fromkeys(re.findall(r"(self|super\(\))\.(\w+)\(", ast.unparse(body))):
            if owner != "self":
                waiting.append((later_bases, called))
            elif called not in seen:
                seen.add(called)
                waiting.append((decoder.__mro__, called))


def _layers_use_capture_argument(sandbox: Sandbox, decoder: type, layer_calls: list[ast.Call]) -> set[bool]:
    """Return, for each layer class, whether it uses the decoder's capture argument. Empty if there is no argument."""
    keywords = {keyword.arg for call in layer_calls for keyword in call.keywords if "capture" in (keyword.arg or "")}

    def uses_argument(layer: type) -> bool:
        statements = (statement for body in _forward_bodies(sandbox, layer) for statement in body.body)
        return any(keywords & {*re.findall(r"\w+", ast.unparse(statement))} for statement in statements)

    return set(map(uses_argument, _layer_classes(sandbox, decoder))) if keywords else set()


def _layer_classes(sandbox: Sandbox, decoder: type) -> list[type]:
    """Return the layer classes that the nearest constructor names directly, through an attribute or in a dictionary."""
    bases = decoder.__mro__
    while definition := find_method(sandbox, bases, "__init__"):
        function, bases = definition
        names = re.findall(r"\w+", ast.unparse(sandbox.syntax(function)))
        values = [getattr(decoder, name, function.__globals__.get(name)) for name in dict.fromkeys(names)]
        values += [value for table in values if isinstance(table, dict) for value in table.values()]
        if layers := [value for value in values if isinstance(value, type) and value.__name__.endswith("DecoderLayer")]:
            return layers
    return []


def _layer_loops(body: ast.FunctionDef) -> list[tuple[ast.For, ast.Call]]:
    """Return each loop that calls a layer, together with that call."""
    return [(node, call) for node in ast.walk(body) if isinstance(node, ast.For) and (call := _layer_call(node))]


def _capture_positions(body: ast.FunctionDef) -> Iterator[str]:
    """Yield where each capture is: at the "start" or "end", "before" or "after" a layer, or in a "marked" layer."""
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
            yield "after" if node.lineno > call.end_lineno else "ignored"  # an earlier test only prepares
        elif call and index.isidentifier() and node.lineno <= call.end_lineno:
            yield "before, except the first" if _needs_residual(body, node) else "before"
        elif call:
            yield "unclear"


def _captured_index(node: ast.AST) -> str | None:
    """Return the source of the layer index, if this node tests whether to capture that index."""
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In):
        return ast.unparse(node.left) if _CAPTURE_LIST.fullmatch(ast.unparse(node.comparators[0])) else None
    if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "_maybe_add_hidden_state":
        return ast.unparse(node.args[1])
    return None


def _layer_call(loop: ast.For) -> ast.Call | None:
    """Return the last call of a layer in a loop."""
    calls = (node for node in ast.walk(loop) if isinstance(node, ast.Call))
    return max(
        (call for call in calls if _LAYER_CALL.fullmatch(ast.unparse(call.func))),
        key=lambda call: call.lineno,
        default=None,
    )


def _needs_residual(body: ast.FunctionDef, test: ast.AST) -> bool:
    """Return whether a capture always adds the residual. That crashes before the first layer, which has no residual."""
    branches = (
        ast.unparse(node) for node in ast.walk(body) if isinstance(node, ast.If) and test in ast.walk(node.test)
    )
    return any("+ residual" in text and "residual is" not in text for text in branches)


def _drops_residual(body: ast.FunctionDef) -> bool:
    """Return whether the layers return the residual separately, and the capture leaves the residual out."""
    text = ast.unparse(body)
    is_split = re.search(r"hidden_states, residual = layer\(", text)
    return bool(is_split and re.search(r"layers_to_capture:\n *aux_hidden_states\.append\(hidden_states\)", text))
