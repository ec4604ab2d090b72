"""Which states a target's forward pass can capture. It needs tensors to run, so it is walked instead."""

import ast
import inspect
import re
from collections.abc import Iterator

from sandbox import Sandbox

_WANTED = re.compile(r".*(layers_to_capture|aux_hidden_state_layers)")
_START, _END = re.compile(r"0|self\.start_layer"), re.compile(r"self\.end_layer|len\(.*\)|.*num_(hidden_)?layers")
_LAYER_CALL = re.compile(r"(\w+_)?layer(\.forward\w*)?|block|self\.layers\[.*\]")


def reach(sandbox: Sandbox, decoder: type) -> dict[str, bool] | None:
    """Whether it captures tap 0 and the tap after its last layer. None unless id t plainly captures tap t."""
    places = [place for body in _forward_bodies(sandbox, decoder) for place in _captures(body)]
    if "unclear" in places or not {"before", "before, after a layer", "after"} & {*places}:
        return None
    ends = {"first_tap": bool({"start", "before"} & {*places}), "last_tap": bool({"end", "after"} & {*places})}
    return ends | ({"whole_state": False} if any(map(_drops_residual, _forward_bodies(sandbox, decoder))) else {})


def never_captures(sandbox: Sandbox, decoder: type) -> bool:
    """A class can inherit the hook, and run its layers in a forward pass of its own that knows nothing of it."""
    bodies = list(_forward_bodies(sandbox, decoder))
    has_loop = any(isinstance(node, ast.For) and _layer_call(node) for body in bodies for node in ast.walk(body))
    return has_loop and not any(re.search("aux|capture", ast.unparse(body)) for body in bodies)


def _forward_bodies(sandbox: Sandbox, decoder: type) -> Iterator[ast.FunctionDef]:
    """The forward method, and the methods of the class and its bases that it calls."""
    waiting, seen = [("forward", decoder.__mro__)], {"_maybe_add_hidden_state"}
    while waiting:
        name, bases = waiting.pop()
        index = next((index for index, base in enumerate(bases) if inspect.isfunction(vars(base).get(name))), None)
        if index is None or (function := inspect.unwrap(vars(bases[index])[name])).__module__ not in sandbox.modules:
            continue
        yield (body := sandbox.syntax(function))
        for owner, called in dict.fromkeys(re.findall(r"(self|super\(\))\.(\w+)\(", ast.unparse(body))):
            if owner != "self":
                waiting.append((called, bases[index + 1 :]))
            elif called not in seen:
                seen.add(called)
                waiting.append((called, decoder.__mro__))


def _captures(body: ast.FunctionDef) -> Iterator[str]:
    """Where each capture stands: at the start, at the end, or before or after a layer in the loop over them."""
    loops = [(node, call) for node in ast.walk(body) if isinstance(node, ast.For) and (call := _layer_call(node))]
    for node in ast.walk(body):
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
    if isinstance(node, ast.Call) and re.match(r"getattr\(layer, '_is_layer_to_capture'", ast.unparse(node)):
        return "index"  # the hook has marked the layers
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
