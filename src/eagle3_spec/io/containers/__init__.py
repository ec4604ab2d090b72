"""The table of containers: the file formats that hold tensors."""

from collections.abc import Callable
from dataclasses import dataclass

from eagle3_spec.io.containers.base import Contents
from eagle3_spec.io.containers.safetensors import read_safetensors
from eagle3_spec.io.sources.base import Source


@dataclass(frozen=True)
class Container:
    suffix: str
    read: Callable[[Source, str], Contents]
    """The function that lists a file's tensors without reading their values. It raises FileFault for a broken file."""
    usual_name: str | None = None
    """The name of an unsharded file. The name of the shard index is derived from it."""
    pickled: bool = False
    """Whether loading such a file can run code. If so, it is scanned for unsafe code at every --depth."""

    holds_config: bool = False
    """Whether each file is a "single-file model": it has its own config, and is never loaded with another file."""
    title: str = ""
    """The format's name in messages, for a container that holds the config."""
    magic: bytes = b""
    """The first bytes of every file, for a container that holds the config. They identify a misnamed file."""

    @property
    def index_name(self) -> str | None:
        return self.usual_name and f"{self.usual_name}.index.json"


def _read_torch_file(source: Source, name: str) -> Contents:
    from eagle3_spec.io.containers.torchzip import read_torch_file  # zipfile is slow to import

    return read_torch_file(source, name)


def _read_gguf(source: Source, name: str) -> Contents:
    from eagle3_spec.io.containers.gguf import read_gguf  # the gguf package is slow to import

    return read_gguf(source, name)


GGUF = Container(".gguf", _read_gguf, holds_config=True, title="GGUF", magic=b"GGUF")
SAFETENSORS = Container(".safetensors", read_safetensors, "model.safetensors")
# If a folder has several containers, the engines load the first one in this list.
CONTAINERS = [
    SAFETENSORS,
    Container(".bin", _read_torch_file, "pytorch_model.bin", pickled=True),
    Container(".pt", _read_torch_file, pickled=True),
    GGUF,
]


def container_of(name: str) -> Container | None:
    return next((container for container in CONTAINERS if name.endswith(container.suffix)), None)


def holds_config(name: str) -> bool:
    """Return whether the named file is a whole model, with its config and its weights."""
    container = container_of(name)
    return container is not None and container.holds_config
