"""Run parts of any engine release without installing it or its dependencies, and without a GPU.

Only the chosen modules run. Every other import, such as torch, is replaced by a stand-in, and any statement that raises
an exception is skipped. A result can therefore be trusted only if it shows that something did happen, for example that
a hook stored its layer ids, or if `Sandbox.failures` is empty.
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
from types import FunctionType, ModuleType

LAYERS = 24
"""The number of layers in every stand-in config."""

_REAL_MODULES = {
    "__future__",
    "abc",
    "collections",
    "contextlib",
    "dataclasses",
    "enum",
    "functools",
    "math",
    "re",
    "typing",
}
_SKIPPED_FUNCTIONS = re.compile(r"forward.*|.*load_.*weights?.*|.*kernel.*")


class Anything:
    """A stand-in for any object. It is falsy, has every attribute, and can be called, indexed, entered and subclassed.

    Every attribute is the stand-in itself, unless its name matches a regular expression in `attributes`. Such an
    attribute has the value from `attributes`, however deeply it is nested.
    """

    def __new__(cls, attributes: dict[str, object]):
        self = super().__new__(cls)
        vars(self)["_attributes"] = attributes
        return self

    def __init__(self, *_, **__) -> None:
        """Do nothing, because model code also calls this method as `nn.Module.__init__(model)`."""

    def __getattr__(self, name: str):
        if name.startswith("__"):
            raise AttributeError(name)
        return next((value for pattern, value in self._attributes.items() if re.fullmatch(pattern, name)), self)

    def __setattr__(self, name: str, value) -> None:
        """Ignore the assignment, because one stand-in is shared by many users."""

    def __call__(self, *arguments, **options):
        is_decorator = len(arguments) == 1 and not options and isinstance(arguments[0], type | FunctionType)
        return arguments[0] if is_decorator else self

    def __mro_entries__(self, _):
        return (type("Module", (Module,), {}),)

    def __bool__(self) -> bool:
        return False

    def __instancecheck__(self, _) -> bool:
        return False

    def __eq__(self, _) -> bool:
        return False

    __hash__ = object.__hash__

    def __len__(self) -> int:
        return LAYERS

    def __iter__(self):
        return iter(())

    def _itself(self, *_):
        return self

    __getitem__ = __enter__ = __exit__ = __or__ = __ror__ = _itself


class Module:
    """A stand-in for any base class from outside the sandbox, mainly torch.nn.Module. It invents no attributes."""

    def __init__(self, *_, **__) -> None:
        pass

    def __init_subclass__(cls, **_) -> None:
        pass

    def __class_getitem__(cls, _):
        return cls

    def children(self) -> list["Module"]:
        return [value for value in vars(self).values() if isinstance(value, Module)]

    def descendants(self, depth: int = 4) -> list["Module"]:
        return [self, *(inner for child in self.children() if depth for inner in child.descendants(depth - 1))]


class Sandbox:
    """An importer that runs the chosen modules of one release, and replaces all other modules with `anything`."""

    def __init__(
        self, root: Path, module_pattern: str, anything: Anything, replaced: dict[str, object] | None = None
    ) -> None:
        """Run only the modules that match `module_pattern`. `replaced` overrides functions in them, by name."""
        self.root = root
        self.module_pattern = re.compile(module_pattern)
        self.anything = anything
        self.replaced = replaced or {}
        self.modules: dict[str, ModuleType] = {}
        self.failures: list[BaseException] = []

    def path(self, name: str) -> Path | None:
        """Return the file of the module with this dotted name, or None if there is no such module."""
        base = self.root.joinpath(*name.split("."))
        return next((path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None)

    def load(self, name: str):
        """Run and return a module. Return the stand-in if the module was not chosen or does not exist."""
        if name in self.modules:
            return self.modules[name]
        if not self.module_pattern.fullmatch(name) or not (path := self.path(name)):
            return self.anything
        module = self.modules[name] = sys.modules[name] = ModuleType(name)  # dataclasses look a module up by its name
        module.__package__ = name if path.name == "__init__.py" else name.rpartition(".")[0]
        overrides = {
            "__import__": self._import,
            "open": None,
            "ANYTHING": self.anything,
            "NOTE_FAILURE": self._note_failure,
        }
        module.__builtins__ = vars(builtins) | overrides
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
            tree.body = [node for node in tree.body if getattr(node, "name", None) not in self.replaced]
            vars(module).update(self.replaced)
            _make_tolerant(tree)
            exec(compile(tree, path, "exec", __future__.annotations.compiler_flag), vars(module))
        return module

    def _note_failure(self) -> None:
        self.failures[9:] = [sys.exception()]  # keep only the first nine failures and the latest

    def _import(self, name, scope, _, names, level):
        """Replace `__import__` for the modules in the sandbox."""
        name = importlib.util.resolve_name("." * level + name, scope["__package__"])
        if name.partition(".")[0] in _REAL_MODULES:
            return builtins.__import__(name, fromlist=names)
        if not names:
            return self.anything
        module = self.load(name)
        imported = ModuleType(name)
        if "*" in names and module is not self.anything:
            vars(imported).update(vars(module))
        for member in names:
            submodule = self.load(f"{name}.{member}")
            value = getattr(module, member, self.anything) if submodule is self.anything else submodule
            setattr(imported, member, self.replaced.get(member, value))
        return imported

    def syntax(self, function) -> ast.FunctionDef:
        """Return the unmodified syntax tree of a function that was defined in the sandbox."""
        return _functions_by_line(function.__code__.co_filename)[function.__code__.co_firstlineno]


@cache
def _functions_by_line(path: str) -> dict[int, ast.FunctionDef]:
    """Return the functions in a file by their first line, which is the line of the first decorator if they have any."""
    nodes = (node for node in ast.walk(ast.parse(Path(path).read_bytes())) if isinstance(node, ast.FunctionDef))
    return {min(part.lineno for part in (node, *node.decorator_list)): node for node in nodes}


def _make_tolerant(node: ast.AST) -> None:
    """Wrap each statement in a `try`, so that the code continues after an exception."""
    if isinstance(node, ast.FunctionDef) and _SKIPPED_FUNCTIONS.fullmatch(
        node.name
    ):  # these are the slowest to compile
        node.body = [ast.copy_location(ast.Pass(), node)]
    for field in ("body", "orelse", "finalbody"):
        statements = getattr(node, field, [])
        for statement in statements:
            _make_tolerant(statement)
        is_elif = field == "orelse" and len(statements) == 1 and isinstance(statements[0], ast.If)
        if not is_elif:  # wrapping every elif of a long chain would nest more deeply than Python allows
            statements[:] = map(_guarded, statements)


def _guarded(statement: ast.stmt) -> ast.stmt:
    """Return the statement inside a `try`. If an assignment fails, its variables get the stand-in instead."""
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    if is_docstring or isinstance(statement, ast.ImportFrom):  # `from __future__` must come first
        return statement
    location = {"lineno": statement.lineno, "col_offset": 0}
    targets = [element for target in getattr(statement, "targets", ()) for element in getattr(target, "elts", [target])]
    names = [element for element in targets if isinstance(element, ast.Name) or _is_self_attribute(element)]
    is_assignment = names and isinstance(statement, ast.Assign)
    fallback = (
        ast.Assign(names, ast.Name("ANYTHING", ast.Load(), **location), **location)
        if is_assignment
        else ast.Pass(**location)
    )
    note_failure = ast.Expr(ast.Call(ast.Name("NOTE_FAILURE", ast.Load(), **location), [], [], **location), **location)
    handler = ast.ExceptHandler(
        ast.Name("Exception", ast.Load(), **location), None, [note_failure, fallback], **location
    )
    return ast.Try([statement], [handler], [], [], **location)


def _is_self_attribute(target: ast.expr) -> bool:
    return isinstance(target, ast.Attribute) and getattr(target.value, "id", None) == "self"
