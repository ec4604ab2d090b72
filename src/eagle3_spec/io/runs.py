"""The checkpoints in the folder of a training run."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.containers import holds_config
from eagle3_spec.io.locate import CONFIG
from eagle3_spec.io.sources.local import LocalSource
from eagle3_spec.io.weights import is_single_file_draft, is_training_state, is_weight_file
from eagle3_spec.wording import printable

_STEP = r"(?:epoch|checkpoint|ckpt|(?:global[-_]?)?step|iter|iteration)[-_=]?[0-9]+"
_HAS_STEP = re.compile(rf"(?:^|[-_.]){_STEP}", re.IGNORECASE)
_NAMED_SAVE = r"(?:(?:checkpoint|ckpt|model)[-_])?(?:final|best|last|latest)(?:[-_](?:checkpoint|ckpt|model))?"
_CHECKPOINT_NAME = re.compile(rf"{_STEP}(?:[-_]{_STEP})*|{_NAMED_SAVE}", re.IGNORECASE)
# A run also holds other tensor files, such as its vocabulary map, so only these names stand for a draft's weights.
_DRAFT_WEIGHTS = re.compile(r"(?:pytorch_)?model(?:-[0-9]+-of-[0-9]+)?\.(?:safetensors|bin|pt)(?:\.index\.json)?")
_LEVELS = ("*", "*/*", "*/*/*")


@dataclass(frozen=True)
class RunFolder:
    checkpoints: list[str] = field(default_factory=list)
    """The sources to validate, in natural order. Empty if the folder is no run folder."""
    skipped: list[str] = field(default_factory=list)
    """The names of the entries that look like checkpoints, but are not validated."""


def read_run_folder(given: str) -> RunFolder:
    run = Path(os.path.expanduser(given))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if not given or not os.path.isdir(run):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return RunFolder()
    try:
        return _read(given, run)
    except OSError as error:
        fact = f"Cannot look for checkpoints in {error.filename or given}: {error.strerror}."
        raise CannotCheckError(printable(f"{fact} Check its permissions.")) from None


def nested_checkpoints(folder: Path) -> list[str]:
    """The checkpoints in the subfolders of a draft's folder, by their relative paths."""
    with suppress(OSError):
        return [str(path.relative_to(folder)) for path in _checkpoint_folders(_entries(folder), folder)]
    return []


def _read(given: str, run: Path) -> RunFolder:
    entries = _entries(run)
    folders = _checkpoint_folders(entries, run)
    single_files = [path for path in sorted(run.iterdir()) if is_weight_file(path.name) and holds_config(path.name)]
    # An incomplete top-level draft may be a failed final save, so it is checked too.
    has_own_draft = _holds_part_of_draft(run) and (_has_other_weights(run) or not single_files)
    if not folders or not (has_own_draft or single_files or any(map(_has_checkpoint_name, entries))):
        return RunFolder()
    folders = [path for folder in folders for path in (folder, *(folder / name for name in nested_checkpoints(folder)))]
    drafts = [path for path in single_files if is_single_file_draft(LocalSource(run), path.name)]
    checkpoints = [str(Path(given, path.relative_to(run))) for path in (*folders, *drafts)]
    checked = [_resolved(path) for path in folders]
    others = [path for path in entries if not any(place.is_relative_to(_resolved(path)) for place in checked)]
    skipped = [*filter(_could_be_checkpoint, others), *(path for path in single_files if path not in drafts)]
    names = [str(path.relative_to(run)) for path in skipped]
    return RunFolder([*checkpoints, given] if has_own_draft else checkpoints, names)


def _entries(run: Path) -> list[Path]:
    """The subfolders that may be checkpoints, and the links that lead nowhere."""
    paths, parent = list(run.iterdir()), run / "checkpoints"
    if parent.is_dir():
        paths += parent.iterdir()
        if not _holds_part_of_draft(parent):
            paths.remove(parent)
    visible = (path for path in paths if not path.name.startswith("."))
    # Unlike the methods of Path, these functions do not raise for a link that loops or may not be followed.
    return sorted((path for path in visible if os.path.isdir(path) or not os.path.exists(path)), key=_order)  # noqa: PTH110, PTH112


def _checkpoint_folders(entries: list[Path], run: Path) -> list[Path]:
    """A folder that is named like a checkpoint counts even if it is empty, so that a failed save fails the run."""
    with_files = [path for path in entries if _holds_part_of_draft(_draft_in(path))]
    patterns = {_without_numbers(path) for path in with_files if not path.name.isdecimal()}
    found = [
        path
        for path in entries
        if path in with_files or _CHECKPOINT_NAME.fullmatch(path.name) or _without_numbers(path) in patterns
    ]
    # A link such as "latest" is left out if the folder that it leads to is there too.
    ranked = sorted(found, key=lambda path: (not path.is_symlink(), _is_numbered(path)))
    once = {_resolved(_draft_in(path)): path for path in ranked}
    once.pop(run.resolve(), None)
    return [_draft_in(path) for path in sorted(once.values(), key=_order)]


def _holds_part_of_draft(folder: Path) -> bool:
    names = [path.name for path in folder.glob("*")]
    if any(map(_DRAFT_WEIGHTS.fullmatch, names)) or (_is_numbered(folder) and any(map(is_training_state, names))):
        return True
    try:
        config = (folder / CONFIG).read_bytes() if (folder / CONFIG).is_file() else None
    except OSError:
        return True  # so that validating the folder reports why the file cannot be read
    # A run's own settings, or those of an evaluation, may also be called config.json.
    return config is not None and (not config or b'"architectures"' in config or b'"hidden_size"' in config)


def _has_other_weights(folder: Path) -> bool:
    return any(is_weight_file(path.name) and not holds_config(path.name) for path in folder.iterdir())


def _could_be_checkpoint(path: Path) -> bool:
    files = (file.name for level in _LEVELS for file in path.glob(level))
    return _is_numbered(path) or not path.exists() or any(name == CONFIG or is_weight_file(name) for name in files)


def _has_checkpoint_name(path: Path) -> bool:
    return _is_numbered(path) or _CHECKPOINT_NAME.fullmatch(path.name) is not None


def _is_numbered(path: Path) -> bool:
    return path.name.isdecimal() or _HAS_STEP.search(path.name) is not None


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises for a link that loops


def _without_numbers(path: Path) -> str:
    return re.sub("[0-9]+", "0", path.name)


def _draft_in(checkpoint: Path) -> Path:
    """Some trainers keep the draft a level or two down, beside the optimiser's state."""
    found = (list(checkpoint.glob(f"{levels}{CONFIG}")) for levels in ("", "*/", "*/*/"))
    configs = next(filter(None, found), [])
    return configs[0].parent if len(configs) == 1 else checkpoint


def _order(path: Path) -> tuple[bool, list[int | str]]:
    parts = re.split(r"([0-9]+)", path.name)
    return not _is_numbered(path), [int(part) if index % 2 else part for index, part in enumerate(parts)]
