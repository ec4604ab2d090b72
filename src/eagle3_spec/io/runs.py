"""The checkpoints in the folder of a training run."""

import os
import re
from contextlib import suppress
from pathlib import Path

from eagle3_spec.io.containers import CONTAINERS
from eagle3_spec.io.locate import CONFIG
from eagle3_spec.io.weights import is_weight_file

_LABELLED = re.compile(r"(?:^|[-_.])(?:epoch|checkpoint|ckpt|step|iter|iteration)[-_=]?[0-9]+", re.IGNORECASE)
# A run's own folder often holds other .pt and .bin files, such as its vocabulary map.
_DRAFT_WEIGHTS = ("*.safetensors", *(item.usual_name for item in CONTAINERS if item.usual_name))


def run_checkpoints(given: str) -> list[str]:
    """In natural order. Empty if this is no run folder, or is itself a whole draft."""
    run = Path(os.path.expanduser(given))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    with suppress(OSError, ValueError):
        has_weights = any(any(run.glob(pattern)) for pattern in _DRAFT_WEIGHTS)
        if not given or (has_weights and (run / CONFIG).exists()) or any(run.glob("*.gguf")):
            return []
        folders = [path for pattern in ("*/", "checkpoints/*/") for path in run.glob(pattern) if _is_checkpoint(path)]
        if not any(map(_is_numbered, folders)):
            return []
        # A link such as "latest" is left out if the folder that it leads to is there too.
        ranked = sorted(folders, key=lambda path: (not path.is_symlink(), _is_numbered(path)))
        once = {_draft_in(path).resolve(): path for path in ranked}
        found = [str(Path(given, _draft_in(path).relative_to(run))) for path in sorted(once.values(), key=_order)]
        # Half a draft at the top may be a final save that failed, so it is not passed over.
        return [*found, given] if has_weights or _has_model_config(run) else found
    return []


def _has_model_config(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and b'"architectures"' in (folder / CONFIG).read_bytes()


def _is_numbered(path: Path) -> bool:
    return path.name.isdecimal() or _LABELLED.search(path.name) is not None


def _is_checkpoint(path: Path) -> bool:
    """A folder such as epoch_3 counts even if it is half-written, so that it fails and is not passed over."""
    if path.name.startswith(".") or not path.is_dir():
        return False
    names = [item.name for item in _draft_in(path).glob("*")]
    parts = [CONFIG in names, any(map(is_weight_file, names))]
    return bool(_LABELLED.search(path.name)) or (any(parts) if _is_numbered(path) else all(parts))


def _draft_in(checkpoint: Path) -> Path:
    """Some trainers keep the draft a level or two down, beside the optimiser's state."""
    found = (list(checkpoint.glob(f"{levels}{CONFIG}")) for levels in ("", "*/", "*/*/"))
    configs = next(filter(None, found), [])
    return configs[0].parent if len(configs) == 1 else checkpoint


def _order(path: Path) -> tuple[bool, list[int | str]]:
    parts = re.split(r"([0-9]+)", path.name)
    return not _is_numbered(path), [int(part) if index % 2 else part for index, part in enumerate(parts)]
