"""Stubs for packages that need a GPU or are not installed. A stub can be imported, but calling it stops the run."""

import importlib
import sys
from contextlib import suppress
from functools import partial, reduce
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch
from transformers.utils import import_utils


class _Stub(type):
    """The metaclass of a stub. A stub is a class, so that an engine can subclass it or use it in an annotation."""

    def __getattr__(cls, name):
        return _stub_attribute(cls.__name__, name)

    def __call__(cls, *_, **__):
        raise SystemExit(f"The engine called {cls.__name__}, which is only a stub.")


def _stub_attribute(owner: str, name: str):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Stub(f"{owner}.{name}", (), {})


class _StubImporter:
    """An import hook that provides the given packages, and any module inside them, as stubs."""

    def __init__(self, packages) -> None:
        self.packages = packages

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in self.packages else None

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module) -> None:
        module.__getattr__ = partial(_stub_attribute, module.__name__)


def stub_packages(*packages: str) -> None:
    """Make these packages importable, if they are not installed."""
    # transformers caches these two answers. Asking now keeps it from treating the stub as the real torchvision.
    import_utils.is_torchvision_available()
    import_utils.is_torchvision_v2_available()
    sys.meta_path.append(_StubImporter(packages))


def stub_module(name: str) -> None:
    """Replace one of an engine's own modules with a stub, because it needs a package that is not installed."""
    sys.modules[name] = ModuleType(name)
    sys.modules[name].__getattr__ = partial(_stub_attribute, name)


def replace_if_present(name: str, value) -> None:
    """Replace `module:attribute.attribute` with a value. Do nothing if this release has no such attribute."""
    module, _, path = name.partition(":")
    *owners, attribute = path.split(".")
    with suppress(ModuleNotFoundError, AttributeError):
        owner = reduce(getattr, owners, importlib.import_module(module))
        if hasattr(owner, attribute):
            setattr(owner, attribute, value)


def prepare_vllm() -> None:
    """Stub the packages that vLLM imports but does not need here, and make it choose its CPU platform."""
    stub_packages("torchvision", "torchaudio", "cv2", "openai_harmony", "outlines_core", "diskcache")
    import vllm.platforms

    vllm.platforms.builtin_platform_plugins = {"cpu": lambda: "vllm.platforms.cpu.CpuPlatform"}
    vllm.platforms._current_platform = None


def prepare_sglang() -> None:
    """Stub SGLang's native kernels, and hide vLLM as on a machine that has only SGLang."""
    sys.modules["vllm"] = None
    stub_packages("sgl_kernel", "torchvision")
    torch.ops.sgl_kernel = importlib.import_module("sgl_kernel")  # Gemma 4 looks up its kernels when it is imported
