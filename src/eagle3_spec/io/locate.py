"""Find the model that the user named by a path or a Hub address, and notice if its files change during a run."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from eagle3_spec.errors import CannotCheckError, SourceError
from eagle3_spec.io.containers import CONTAINERS, Container, container_of, holds_config
from eagle3_spec.io.containers.specforge import STATE_FILE, is_specforge_state
from eagle3_spec.io.jsondoc import MAX_CONFIG_BYTES, JsonDocument, read_json
from eagle3_spec.io.sources.base import Source
from eagle3_spec.io.sources.hubname import HubName, parse_hub_name, without_credentials
from eagle3_spec.io.sources.local import LocalSource
from eagle3_spec.io.sources.virtual import MemorySource, Subfolder, WithFile
from eagle3_spec.io.training_states import config_near, given_config, has_only_state, step_folders
from eagle3_spec.io.weights import has_model_files, is_weight_file, single_file_models
from eagle3_spec.report.validation import Depth
from eagle3_spec.wording import clip, listing, printable

SourceLike = str | os.PathLike[str]
CONFIG = "config.json"
WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class Location:
    """A model's source, and the files in it that the user means."""

    label: str
    """The path or address as the user wrote it, for messages."""
    source: Source
    config_name: str = CONFIG
    """For a training state, this is a path relative to the state's folder, or empty if no config was found."""
    chosen: str | None = None
    """The weights file that the user named, if any."""
    is_config_only: bool = False
    hub: HubName | None = None
    """The Hub repository, if any. Its `file` is the subfolder that holds the model."""
    other_models: tuple[str, ...] = ()
    """If a single-file model, such as a GGUF, was picked from a folder: the others there, and any config.json.

    If the newest checkpoint was picked from a SpecForge run: the run's other checkpoints.
    """
    draft_config: str | None = None
    """The value of --draft-config, which only a training state can have."""
    original_config: bytes | None = None
    """The config file as it is stored, if `source` has an edited version of it."""

    @property
    def is_training_state(self) -> bool:
        """Whether the weights are in a SpecForge training state, which no engine can load."""
        return self.chosen is not None and is_specforge_state(self.chosen)

    @property
    def folder(self) -> Path | None:
        """The absolute path of a local folder, or None for any other source."""
        if isinstance(self.source, LocalSource) and not self.source.revision:  # the Hub's cache has a revision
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
        """The deepest check that reads no weight values."""
        return "config" if self.is_config_only else "structure"

    @property
    def default_depth(self) -> Depth:
        """The deepest check that needs neither torch nor a download of the weights."""
        if self.is_config_only:
            return "config"
        return "structure" if self.source.revision else "values"


def locate(
    reference: SourceLike, may_download: bool = False, is_draft: bool = True, draft_config: SourceLike | None = None
) -> Location:
    """Return the location of a folder, a file or a Hub repository.

    With `may_download`, a whole file is downloaded if the server ignores Range requests. `is_draft` says whether to
    pick the draft or the target from a folder of single-file models. `draft_config` is the config of a training state.
    """
    (location,) = locate_all([reference], may_download, is_draft, draft_config)
    return location


def locate_all(
    references: Sequence[SourceLike],
    may_download: bool = False,
    is_draft: bool = True,
    draft_config: SourceLike | None = None,
) -> list[Location]:
    """Locate several models. `draft_config` applies to the training states among them, and there must be one."""
    locations = [_locate(reference, may_download, is_draft) for reference in references]
    if is_draft:
        locations = [_as_training_state(location, draft_config) for location in locations]
    if draft_config is not None and not any(location.is_training_state for location in locations):
        problem = f"{listing(location.label for location in locations)} has no SpecForge training state ({STATE_FILE})."
        hint = f"Remove --draft-config, because an exported draft is always served with its own {CONFIG}."
        raise SourceError(printable(f"{problem} {hint}"))
    return locations


def _as_training_state(location: Location, draft_config: SourceLike | None) -> Location:
    """Return the location of the training state and its config. Return any other draft's location unchanged."""
    if location.chosen is None and not location.is_config_only:
        location = _pick_training_state(location, draft_config is not None)
    if not location.is_training_state:
        return location
    folder = location.source.folder if isinstance(location.source, LocalSource) and not location.hub else None
    if draft_config is None:
        if folder is None:
            has_own_config = CONFIG in location.source.names and not has_model_files(location.source.names)
            return replace(location, config_name=CONFIG if has_own_config else "")
        config = config_near(folder)
    else:
        config = given_config(draft_config)
        location = replace(location, draft_config=os.fsdecode(draft_config))
    if config is None:
        return replace(location, config_name="")
    if folder is None:
        return replace(location, source=WithFile(location.source, CONFIG, _read_start(config)))
    return replace(location, config_name=os.path.relpath(config.parent.resolve() / config.name, folder.resolve()))


def _pick_training_state(folder: Location, has_draft_config: bool) -> Location:
    """Choose the folder's training state, or the newest one in a run's folder, unless it has exported weights."""
    if folder.hub or not isinstance(folder.source, LocalSource):
        # A published repository that has only a training state is broken, unless the user asks about that state.
        names = folder.source.names if has_draft_config else []
        is_state = STATE_FILE in names and not has_model_files(names)
        return replace(folder, chosen=STATE_FILE) if is_state else folder
    if has_only_state(folder.source.folder):
        return replace(folder, chosen=STATE_FILE)
    if not (steps := step_folders(folder.source.folder)):
        return folder
    *older, newest = steps
    label = str(Path(folder.label, newest.name))
    return Location(label, LocalSource(newest), chosen=STATE_FILE, other_models=tuple(step.name for step in older))


def _read_start(config: Path) -> bytes:
    """Read a config file. One byte over the limit is enough for the check to report that it is too large."""
    try:
        with config.open("rb") as file:
            return file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise SourceError(printable(f"{config} cannot be read: {error.strerror}. Check its permissions.")) from None


def _locate(reference: SourceLike, may_download: bool, is_draft: bool) -> Location:
    if not isinstance(reference, str | os.PathLike) or not (label := os.fsdecode(reference)) or "\0" in label:
        raise SourceError(f"A source must be a folder, a file or a Hub repository, not {clip(repr(reference))}.")
    path = Path(os.path.expanduser(label))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return _locate_in_folder(Location(label, LocalSource(path)), is_draft)
    if os.path.lexists(path):
        # Do not resolve the path: in the Hub's cache, the file is a link into a folder of blobs.
        return _locate_file(Location(label, LocalSource(path.parent)), path.name)
    is_file_name = "://" not in label and _is_config_or_weights(label)
    if isinstance(reference, str) and not is_file_name and (name := parse_hub_name(label)):
        return _locate_on_hub(without_credentials(label), name, may_download, is_draft)
    raise SourceError(f"{label} does not exist. Give a folder, a weights file, a config file or hf://org/name.")


def read_config_file(location: Location) -> JsonDocument:
    """Read the location's JSON config. Raise SourceError if the file is really a model with the wrong suffix."""
    source, name = location.source, location.config_name
    if not name.endswith(".json"):
        for container in CONTAINERS:
            magic = container.magic
            if magic and source.size(name) > len(magic) and source.read(name, 0, len(magic)) == magic:
                hint = f"Give the file, or a link to it, a name that ends in {container.suffix}."
                raise SourceError(f"{name} is a {container.title} file. {hint}")
    return read_json(source, name)


@contextmanager
def unchanged(*locations: Location | None) -> Iterator[None]:
    """Raise CannotCheckError if a file changes while the block runs, for example because a trainer overwrites it.

    That error replaces any error from the block, because the change may have caused it.
    """
    try:
        yield
    except Exception:
        _raise_if_changed(locations)
        raise
    _raise_if_changed(locations)


def _raise_if_changed(locations: tuple[Location | None, ...]) -> None:
    for location in filter(None, locations):
        if names := location.source.changed_files():
            problem = f"{location.label} changed while it was read ({listing(names)}), so there is no result."
            raise CannotCheckError(printable(f"{problem} Run again when nothing is writing to it.")) from None


def config_in_memory(label: str, config: dict[str, Any]) -> Location:
    return Location(label, MemorySource({CONFIG: json.dumps(config, indent=2).encode()}), is_config_only=True)


def local_checkpoint(reference: str) -> Path | None:
    """Return a local source's folder, or its config file if no weights are next to it. None if it is not local."""
    if not os.path.lexists(path := os.path.expanduser(reference)):  # noqa: PTH111
        return None
    if os.path.isdir(path):  # noqa: PTH112 (`locate` might read the header of every weights file in it)
        return Path(path).resolve()
    location = locate(reference)
    assert location.folder is not None
    with suppress(CannotCheckError):
        if location.is_config_only and not any(map(is_weight_file, location.source.names)):
            return location.folder / location.config_name
    return location.folder


def is_config_only(reference: str) -> bool:
    """Return whether the source is a local config file. This never contacts the Hub."""
    return os.path.isfile(os.path.expanduser(reference)) and locate(reference).is_config_only  # noqa: PTH111, PTH113


def _is_config_or_weights(name: str) -> bool:
    return name.endswith(".json") or container_of(name) is not None


def _locate_on_hub(label: str, name: HubName, may_download: bool, is_draft: bool) -> Location:
    from eagle3_spec.io.sources.hub import open_hub  # huggingface_hub is slow to import

    source = open_hub(name, may_download)
    path = name.file or ""
    files = source.tree()[0] if path else []
    folder = file = ""
    if path in files:
        folder, _, file = path.rpartition("/")
    elif any(listed.startswith(f"{path}/") for listed in files):
        folder = path
    elif path:
        raise SourceError(f"{name.repo} has no file or folder {path}.")
    location = Location(label, Subfolder(source, folder) if folder else source, hub=replace(name, file=folder or None))
    # People often link to the page of config.json or of the README when they mean the whole repository.
    if file != CONFIG and _is_config_or_weights(file):
        return _locate_file(location, file)
    return _locate_in_folder(location, is_draft)


def _locate_in_folder(folder: Location, is_draft: bool) -> Location:
    """Return the folder itself or, if its only weights are single-file models, the best match among them."""
    with suppress(CannotCheckError):  # a folder that cannot be listed is reported later
        if names := single_file_models(folder.source, is_draft):
            picked, *others = names
            if CONFIG in folder.source.names:
                others.append(CONFIG)
            return replace(_locate_file(folder, picked), other_models=tuple(others))
    return folder


def _locate_file(folder: Location, name: str) -> Location:
    """Treat a weights file or a shard index as the model that it belongs to, and any other file as a config file."""
    if container_of(name):
        return replace(folder, chosen=name, config_name=name if holds_config(name) else CONFIG)
    return folder if name.endswith(".index.json") else replace(folder, config_name=name, is_config_only=True)
