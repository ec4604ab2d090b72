"""Run parts of any release of an engine without installing it, its dependencies or a GPU.

Only the chosen modules run. Every other import gets a stand-in, and a statement that then raises is passed over.
So a result counts only if it is positive, such as a hook that recorded its ids, or if `failures` is empty.
"""

import __future__

import ast
import builtins
import importlib.util
import re
import sys
import warnings
from functools import cache
from pathlib import Path
from types import ModuleType

from standins import Anything

_REAL = {"__future__", "abc", "collections", "contextlib", "dataclasses", "enum", "functools", "math", "re", "typing"}
_NEVER_RUN = re.compile(r"forward.*|.*load_.*weights?.*|.*kernel.*")


class Sandbox:
    def __init__(self, root: Path, runs: str, anything: Anything, replaced: dict[str, object] | None = None) -> None:
        """`runs` matches the names of the modules that run. `replaced` holds what stands in for their own functions."""
        self.root, self.runs, self.anything, self.replaced = root, re.compile(runs), anything, replaced or {}
        self.modules: dict[str, ModuleType] = {}
        self.failures: list[BaseException] = []

    def path(self, name: str) -> Path | None:
        base = self.root.joinpath(*name.split("."))
        return next((path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None)

    def load(self, name: str):
        if name in self.modules:
            return self.modules[name]
        if not self.runs.fullmatch(name) or not (path := self.path(name)):
            return self.anything
        module = self.modules[name] = sys.modules[name] = ModuleType(name)  # dataclasses look a module up by its name
        module.__package__ = name if path.name == "__init__.py" else name.rpartition(".")[0]
        own = {"__import__": self._import, "open": None, "ANYTHING": self.anything, "NOTE_FAILURE": self._note_failure}
        module.__builtins__ = vars(builtins) | own
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
            tree.body = [node for node in tree.body if getattr(node, "name", None) not in self.replaced]
            vars(module).update(self.replaced)
            _make_tolerant(tree)
            exec(compile(tree, path, "exec", __future__.annotations.compiler_flag), vars(module))
        return module

    def _note_failure(self) -> None:
        self.failures[9:] = [sys.exception()]  # the first nine and the latest are enough

    def _import(self, name, scope, _, names, level):
        name = importlib.util.resolve_name("." * level + name, scope["__package__"])
        if name.partition(".")[0] in _REAL:
            return builtins.__import__(name, fromlist=names)
        if not names:
            return self.anything
        module, found = self.load(name), ModuleType(name)
        vars(found).update(vars(module) if "*" in names and module is not self.anything else {})
        for member in names:
            inner = self.load(f"{name}.{member}")
            value = getattr(module, member, self.anything) if inner is self.anything else inner
            setattr(found, member, self.replaced.get(member, value))
        return found

    def syntax(self, function) -> ast.FunctionDef:
        """The untouched source of a function that the sandbox defined."""
        return _functions(function.__code__.co_filename)[function.__code__.co_firstlineno]


@cache
def _functions(path: str) -> dict[int, ast.FunctionDef]:
    nodes = (node for node in ast.walk(ast.parse(Path(path).read_bytes())) if isinstance(node, ast.FunctionDef))
    return {min(item.lineno for item in (node, *node.decorator_list)): node for node in nodes}


def _make_tolerant(node: ast.AST) -> None:
    """Wrap each statement in a `try`. A failed assignment assigns the stand-in."""
    if isinstance(node, ast.FunctionDef) and _NEVER_RUN.fullmatch(node.name):  # compiling these takes the longest
        node.body = [ast.copy_location(ast.Pass(), node)]
    for field in ("body", "orelse", "finalbody"):
        statements = getattr(node, field, [])
        for statement in statements:
            _make_tolerant(statement)
        is_elif = field == "orelse" and len(statements) == 1 and isinstance(statements[0], ast.If)
        if not is_elif:  # a long chain would nest deeper than Python allows
            statements[:] = map(_guarded, statements)


def _guarded(statement: ast.stmt) -> ast.stmt:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    if is_docstring or isinstance(statement, ast.ImportFrom):  # `from __future__` must come first
        return statement
    at = {"lineno": statement.lineno, "col_offset": 0}
    targets = [item for target in getattr(statement, "targets", ()) for item in getattr(target, "elts", [target])]
    names = [item for item in targets if isinstance(item, ast.Name) or _is_own_attribute(item)]
    is_assignment = names and isinstance(statement, ast.Assign)
    fallback = ast.Assign(names, ast.Name("ANYTHING", ast.Load(), **at), **at) if is_assignment else ast.Pass(**at)
    note = ast.Expr(ast.Call(ast.Name("NOTE_FAILURE", ast.Load(), **at), [], [], **at), **at)
    handler = ast.ExceptHandler(ast.Name("Exception", ast.Load(), **at), None, [note, fallback], **at)
    return ast.Try([statement], [handler], [], [], **at)


def _is_own_attribute(target: ast.expr) -> bool:
    return isinstance(target, ast.Attribute) and getattr(target.value, "id", None) == "self"
