"""What takes the place of torch, of the GPU and of an engine's runtime while its model code runs."""

import re
from types import FunctionType

LAYERS = 24
"""The layer count of every stand-in config."""


class Anything:
    """A false value that has every attribute, and can be called, indexed, entered and subclassed.

    `facts` maps patterns of attribute names to what they hold. They apply at every depth.
    """

    def __new__(cls, facts: dict[str, object]):
        self = super().__new__(cls)
        vars(self)["_facts"] = facts
        return self

    def __init__(self, *_, **__) -> None:
        """Model code calls this as `nn.Module.__init__(model)`, so it must do nothing."""

    def __getattr__(self, name: str):
        if name.startswith("__"):
            raise AttributeError(name)
        return next((value for pattern, value in self._facts.items() if re.fullmatch(pattern, name)), self)

    def __setattr__(self, name: str, value) -> None:
        """It is shared, so it remembers nothing."""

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
    """In place of any base class from outside, torch's Module above all. It has no attributes of its own making."""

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
