"""Find the checkpoints in the output folder of a training run.

This module uses os.path where the Path method would raise: for an unknown user, a name that is too long, or a link
that loops or may not be followed.
"""
# ruff: noqa: PTH110, PTH111, PTH112

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.containers import holds_config
from eagle3_spec.io.containers.specforge import STATE_FILE
from eagle3_spec.io.locate import CONFIG
from eagle3_spec.io.sources.local import LocalSource
from eagle3_spec.io.training_states import has_export, has_only_state
from eagle3_spec.io.weights import is_exported_weights, is_single_file_draft, is_training_state, is_weight_file
from eagle3_spec.wording import printable

_STEP = r"(?:epoch|checkpoint|ckpt|(?:global[-_]?)?step|iter|iteration)[-_=]?[0-9]+"
_HAS_STEP = re.compile(rf"(?:^|[-_.]){_STEP}", re.IGNORECASE)
_NAMED_SAVE = r"(?:(?:checkpoint|ckpt|model)[-_])?(?:final|best|last|latest)(?:[-_](?:checkpoint|ckpt|model))?"
_CHECKPOINT_NAME = re.compile(rf"{_STEP}(?:[-_]{_STEP})*|{_NAMED_SAVE}", re.IGNORECASE)


@dataclass(frozen=True)
class RunFolder:
    checkpoints: list[str] = field(default_factory=list)
    """The paths to validate, in natural order. Empty if the folder is not the output of a training run."""
    skipped: list[str] = field(default_factory=list)
    """The names of the files and subfolders that might be checkpoints, but are not validated."""


def read_run_folder(path: str) -> RunFolder:
    run = Path(os.path.expanduser(path))
    if not path or not os.path.isdir(run):
        return RunFolder()
    try:
        return _find_checkpoints(run, label=path)
    except OSError as error:
        problem = f"Cannot look for checkpoints in {error.filename or path}: {error.strerror}."
        raise CannotCheckError(printable(f"{problem} Check its permissions.")) from None


def nested_checkpoints(folder: Path) -> list[str]:
    """Return the relative paths of the checkpoints in the subfolders of a draft's folder."""
    with suppress(OSError):
        subfolders = _subfolders(list(folder.iterdir()))
        return [str(path.relative_to(folder)) for path in _draft_folders(subfolders, folder)]
    return []


def _find_checkpoints(run: Path, label: str) -> RunFolder:
    children = sorted(run.iterdir())
    subfolders = _subfolders(children)
    draft_folders = _draft_folders(subfolders, run)
    weights = [path for path in children if is_weight_file(path.name)]
    single_files = [path for path in weights if holds_config(path.name)]  # whole models, such as GGUF files
    has_only_single_files = bool(single_files) and single_files == weights
    # An incomplete draft at the top level may be a failed final save, so it is validated too.
    has_top_draft = not has_only_single_files and _has_draft_files(run)
    is_run = has_top_draft or single_files or any(map(_has_checkpoint_name, subfolders))
    if any(map(has_only_state, draft_folders)) and not (has_export(run) or has_only_state(run)):
        has_top_draft = False  # a config.json without weights is the config of the training states
    if not (draft_folders and is_run):
        return RunFolder()

    folders = []
    for folder in draft_folders:
        folders += [folder, *(folder / name for name in nested_checkpoints(folder))]
    single_file_drafts = [path for path in single_files if is_single_file_draft(LocalSource(run), path.name)]
    checkpoints = [str(Path(label, path.relative_to(run))) for path in (*folders, *single_file_drafts)]
    if has_top_draft:
        checkpoints.append(label)

    validated = {parent for path in map(_real_path, folders) for parent in (path, *path.parents)}
    skipped = [path for path in subfolders if _real_path(path) not in validated and _might_be_checkpoint(path)]
    skipped += [path for path in single_files if path not in single_file_drafts]
    return RunFolder(checkpoints, [str(path.relative_to(run)) for path in skipped])


def _subfolders(children: list[Path]) -> list[Path]:
    """Return the visible folders and broken links among `children` and in "checkpoints", in natural order."""
    paths = []
    for child in children:
        is_checkpoints_folder = child.name == "checkpoints" and child.is_dir()
        if not is_checkpoints_folder or _has_draft_files(child):
            paths.append(child)
        if is_checkpoints_folder:
            paths += child.iterdir()
    visible = (path for path in paths if not path.name.startswith("."))
    return sorted((path for path in visible if os.path.isdir(path) or not os.path.exists(path)), key=_natural_order)


def _draft_folders(subfolders: list[Path], run: Path) -> list[Path]:
    """Return the folder of the draft for each subfolder that is a checkpoint.

    An empty subfolder counts too, so that a failed save fails the run. It needs a usual name for a checkpoint, or a
    name that differs only in its numbers from that of a subfolder with files.
    """
    draft_in = {path: _find_draft_folder(path) for path in subfolders}
    with_files = {path for path in subfolders if _has_draft_files(draft_in[path])}
    name_patterns = {_name_pattern(path) for path in with_files if not path.name.isdecimal()}
    checkpoints = [
        path
        for path in subfolders
        if path in with_files or _CHECKPOINT_NAME.fullmatch(path.name) or _name_pattern(path) in name_patterns
    ]
    # If several names lead to one draft, the last wins: a real folder beats a link such as "latest".
    checkpoints.sort(key=lambda path: (not path.is_symlink(), _is_numbered(path)))
    unique = {_real_path(draft_in[path]): path for path in checkpoints}
    unique.pop(run.resolve(), None)  # a link back to the run's own folder
    return [draft_in[path] for path in sorted(unique.values(), key=_natural_order)]


def _find_draft_folder(checkpoint: Path) -> Path:
    """Return the folder that holds the draft. Some trainers save it one or two levels below the optimiser's state."""
    for levels in ("", "*/", "*/*/"):
        if configs := list(checkpoint.glob(levels + CONFIG)):
            return configs[0].parent if len(configs) == 1 else checkpoint
    return checkpoint


def _has_draft_files(folder: Path) -> bool:
    """Return whether the folder has a draft's weights or config, or is a save of the training state."""
    names = [path.name for path in folder.glob("*")]
    has_state = STATE_FILE in names or (_is_numbered(folder) and any(map(is_training_state, names)))
    if has_state or any(map(is_exported_weights, names)):
        return True
    try:
        if not (folder / CONFIG).is_file():
            return False
        config = (folder / CONFIG).read_bytes()
    except OSError:
        return True  # validating the folder then reports why the file cannot be read
    # The settings of the run, or of an evaluation, may also be called config.json.
    return not config or b'"architectures"' in config or b'"hidden_size"' in config


def _might_be_checkpoint(path: Path) -> bool:
    names = (file.name for levels in ("*", "*/*", "*/*/*") for file in path.glob(levels))
    return _is_numbered(path) or not path.exists() or any(name == CONFIG or is_weight_file(name) for name in names)


def _has_checkpoint_name(path: Path) -> bool:
    return _is_numbered(path) or _CHECKPOINT_NAME.fullmatch(path.name) is not None


def _is_numbered(path: Path) -> bool:
    return path.name.isdecimal() or _HAS_STEP.search(path.name) is not None


def _name_pattern(path: Path) -> str:
    """Return the name with every number set to 0, so that run-step20 and run-step100 compare equal."""
    return re.sub("[0-9]+", "0", path.name)


def _real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _natural_order(path: Path) -> tuple[bool, list[int | str]]:
    """Return a sort key that puts numbered checkpoints first, and epoch_2 before epoch_10."""
    parts = re.split(r"([0-9]+)", path.name)
    return not _is_numbered(path), [int(part) if index % 2 else part for index, part in enumerate(parts)]
