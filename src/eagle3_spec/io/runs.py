"""The checkpoints in the folder of a training run."""

import os
import re
from contextlib import suppress
from pathlib import Path

from eagle3_spec.io.locate import CONFIG
from eagle3_spec.io.weights import is_weight_file

_NUMBERED = re.compile(r"(?:^|[-_.])(?:epoch|checkpoint|ckpt|step|iter|iteration)[-_=]?[0-9]+|^[0-9]+$", re.IGNORECASE)
_NAMED = re.compile(r"(?:^|[-_.])(?:final|last|latest|best)(?:$|[-_.])", re.IGNORECASE)


def run_checkpoints(given: str) -> list[str]:
    """In natural order. Empty if this is no run folder, or is itself a draft."""
    run = Path(os.path.expanduser(given))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    with suppress(OSError, ValueError):
        names = [path.name for path in run.iterdir()] if given else []
        if (
            not names
            or (CONFIG in names and any(map(is_weight_file, names)))
            or any(n.endswith(".gguf") for n in names)
        ):
            return []
        folders = [path for pattern in ("*/", "checkpoints/*/") for path in run.glob(pattern) if _is_checkpoint(path)]
        # A link such as "latest" is left out if the folder that it leads to is there too.
        by_place = {_draft_in(path).resolve(): path for path in sorted(folders, key=lambda path: not path.is_symlink())}
        return [str(Path(given, _draft_in(path).relative_to(run))) for path in sorted(by_place.values(), key=_order)]
    return []


def _is_checkpoint(path: Path) -> bool:
    """A numbered folder counts even if it is half-written, so that it fails and is not passed over."""
    if path.name.startswith(".") or not path.is_dir():
        return False
    return bool(_NUMBERED.search(path.name) or (_NAMED.search(path.name) and (_draft_in(path) / CONFIG).exists()))


def _draft_in(checkpoint: Path) -> Path:
    """Some trainers keep the draft a level or two down, beside the optimiser's state."""
    found = (list(checkpoint.glob(f"{levels}{CONFIG}")) for levels in ("", "*/", "*/*/"))
    configs = next(filter(None, found), [])
    return configs[0].parent if len(configs) == 1 else checkpoint


def _order(path: Path) -> tuple[bool, list[int | str]]:
    parts = re.split(r"([0-9]+)", path.name)
    return not _NUMBERED.search(path.name), [int(part) if index % 2 else part for index, part in enumerate(parts)]
