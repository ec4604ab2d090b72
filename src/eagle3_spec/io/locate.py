"""Turn what the user typed into a Source."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from eagle3_spec.errors import CannotCheckError, SourceError
from eagle3_spec.io.containers import Container, container_of, holds_config
from eagle3_spec.io.sources.base import Source
from eagle3_spec.io.sources.hubname import HubName, parse_hub_name, without_credentials
from eagle3_spec.io.sources.local import LocalSource
from eagle3_spec.io.sources.memory import MemorySource
from eagle3_spec.io.sources.subfolder import Subfolder
from eagle3_spec.io.weights import is_weight_file, single_file_models
from eagle3_spec.report.validation import Depth
from eagle3_spec.wording import clip

SourceLike = str | os.PathLike[str]
CONFIG, WEIGHTS = "config.json", "model.safetensors"


@dataclass(frozen=True)
class Location:
    label: str
    """The source as it was given."""
    source: Source
    config_name: str = CONFIG
    chosen: str | None = None
    """The weights file that was named, if one was."""
    is_config_only: bool = False
    hub: HubName | None = None
    """Its `file` is the subfolder that holds the draft, if one does."""
    passed_over: tuple[str, ...] = ()
    """For a folder that stands for one GGUF, its other GGUFs and any config.json."""

    @property
    def folder(self) -> Path | None:
        """None unless the source is a local folder."""
        if isinstance(self.source, LocalSource) and not self.source.revision:
            return self.source.folder.resolve()
        return None

    @property
    def config_container(self) -> Container | None:
        """The container of the file that holds both the config and the weights. None if the config is a JSON file."""
        return container_of(self.config_name) if holds_config(self.config_name) and not self.is_config_only else None

    @property
    def is_one_file(self) -> bool:
        """Whether the model consists of one file, so that the other files in its folder do not belong to it."""
        return self.is_config_only or holds_config(self.config_name)

    @property
    def header_depth(self) -> Depth:
        """The greatest depth that reads no values of the weights."""
        return "config" if self.is_config_only else "structure"

    @property
    def default_depth(self) -> Depth:
        """The greatest depth that needs neither torch nor a download of the weights."""
        if self.is_config_only:
            return "config"
        return "structure" if self.source.revision else "values"


def locate(given: SourceLike, may_download: bool = False, is_draft: bool = True) -> Location:
    """`may_download` lets a Hub source fetch a whole file from a server that has no byte ranges."""
    if not isinstance(given, str | os.PathLike) or not (label := os.fsdecode(given)) or "\0" in label:
        raise SourceError(f"A source is the path of a folder or a file, or a Hub repository, not {clip(repr(given))}.")
    path = Path(os.path.expanduser(label))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return _of_folder(Location(label, LocalSource(path)), is_draft)
    if os.path.lexists(path):
        # The parent as given: in the Hub's cache, the file itself is a link into a folder of blobs.
        return _of_file(Location(label, LocalSource(path.parent)), path.name)
    is_file_name = "://" not in label and _is_draft_file(label)
    if isinstance(given, str) and not is_file_name and (name := parse_hub_name(label)):
        return _on_hub(without_credentials(label), name, may_download, is_draft)
    raise SourceError(f"{label} does not exist. Give a folder, a weights file, a config or hf://org/name.")


def config_in_memory(label: str, config: dict[str, Any]) -> Location:
    return Location(label, MemorySource({CONFIG: json.dumps(config, indent=2).encode()}), is_config_only=True)


def local_checkpoint(given: str) -> Path | None:
    """What a local source covers: its folder, or the file alone for a config that has no weights beside it."""
    if not os.path.lexists(path := os.path.expanduser(given)):  # noqa: PTH111
        return None
    if os.path.isdir(path):  # noqa: PTH112 (locating a folder may read the header of each GGUF in it)
        return Path(path).resolve()
    location = locate(given)
    assert location.folder is not None
    with suppress(CannotCheckError):
        if location.is_config_only and not any(map(is_weight_file, location.source.names)):
            return location.folder / location.config_name
    return location.folder


def is_config_only(given: str) -> bool:
    """For a local source. It asks no server."""
    return os.path.isfile(os.path.expanduser(given)) and locate(given).is_config_only  # noqa: PTH111, PTH113


def _is_draft_file(name: str) -> bool:
    return name.endswith(".json") or container_of(name) is not None


def _on_hub(label: str, name: HubName, may_download: bool, is_draft: bool) -> Location:
    from eagle3_spec.io.sources.hub import open_hub  # huggingface_hub is slow to import

    source, path = open_hub(name, may_download), name.file or ""
    files = source.tree()[0] if path else []
    folder, _, file = path.rpartition("/") if path in files else (path, "", "")
    if path and not any(other == path or other.startswith(f"{path}/") for other in files):
        raise SourceError(f"{name.repo} has no file or folder {path}.")
    repository = Location(
        label, Subfolder(source, folder) if folder else source, hub=replace(name, file=folder or None)
    )
    # People often link to a repository by the page of its config.json or its README.
    return _of_file(repository, file) if file != CONFIG and _is_draft_file(file) else _of_folder(repository, is_draft)


def _of_folder(folder: Location, is_draft: bool) -> Location:
    with suppress(CannotCheckError):  # a folder that cannot be listed is reported later
        if names := single_file_models(folder.source, is_draft):
            others = (*names[1:], *(name for name in folder.source.names if name == CONFIG))
            return replace(_of_file(folder, names[0]), passed_over=others)
    return folder


def _of_file(folder: Location, name: str) -> Location:
    """A weights file or a shard index stands for its draft. Any other file is read as a lone config."""
    if container_of(name):
        return replace(folder, chosen=name, config_name=name if holds_config(name) else CONFIG)
    return folder if name.endswith(".index.json") else replace(folder, config_name=name, is_config_only=True)
