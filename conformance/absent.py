"""Stand-ins for packages that need a GPU. They can be imported, and raise if anything in them is called."""

import importlib
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType

from transformers.utils import import_utils


class _Anything(type):
    def __getattr__(cls, name):
        return _member(cls.__name__, name)

    def __call__(cls, *_, **__):
        raise SystemExit(f"{cls.__name__} was called, but is only a stand-in")


def _member(owner: str, name: str):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Anything(f"{owner}.{name}", (), {})


class _Importer:
    def __init__(self, packages) -> None:
        self.packages = packages

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in self.packages else None

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module) -> None:
        module.__getattr__ = lambda name: _member(module.__name__, name)


def pretend(*packages: str) -> None:
    # transformers remembers these answers, and so never takes the stand-in for the real thing.
    import_utils.is_torchvision_available(), import_utils.is_torchvision_v2_available()
    sys.meta_path.append(_Importer(packages))


def skip_module(name: str) -> None:
    """Put a stand-in in the place of one of an engine's own modules, which needs a package that is not installed."""
    sys.modules[name] = ModuleType(name)
    _Importer(()).exec_module(sys.modules[name])


def replace_if_present(name: str, value) -> None:
    """Replace `module:attribute.attribute`. Releases move their code about, so this one may not have it."""
    module, _, path = name.partition(":")
    *owners, attribute = path.split(".")
    with suppress(ModuleNotFoundError, AttributeError):
        owner = importlib.import_module(module)
        for step in owners:
            owner = getattr(owner, step)
        getattr(owner, attribute)
        setattr(owner, attribute, value)
