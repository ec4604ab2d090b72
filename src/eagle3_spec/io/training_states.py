"""Find a SpecForge training state on this machine, and the config that belongs to it.

SpecForge saves each checkpoint as RUN/NAME-stepN/training_state.pt, and links NAME-latest to the newest one. It saves
no config, so the config must come from the user.
"""

import os
import re
from pathlib import Path

from eagle3_spec.errors import SourceError
from eagle3_spec.io.containers import container_of
from eagle3_spec.io.containers.specforge import STATE_FILE
from eagle3_spec.io.weights import has_model_files, is_exported_weights
from eagle3_spec.wording import clip, listing, printable

_STEP_FOLDER = re.compile(r"(?P<run>.*)-step(?P<step>[0-9]{1,18})")


def has_export(folder: Path) -> bool:
    return any(is_exported_weights(path.name) for path in folder.glob("*"))


def has_only_state(folder: Path) -> bool:
    """Return whether the folder's draft is a training state. If it also has exported weights, those are the draft."""
    return os.path.lexists(folder / STATE_FILE) and not has_model_files(path.name for path in folder.glob("*"))


def step_folders(run: Path) -> list[Path]:
    """Return the checkpoints of a SpecForge run, oldest first. For any other folder, return an empty list."""
    names = filter(None, (_STEP_FOLDER.fullmatch(path.name) for path in run.glob("*-step*")))
    steps = [name for name in names if has_only_state(run / name.string)]
    if not steps or has_export(run) or has_only_state(run):
        return []
    if len(runs := sorted({name["run"] for name in steps})) > 1:
        problem = f"{run} has the checkpoints of several runs: {listing(runs)}."
        raise SourceError(printable(f"{problem} Give the folder of one checkpoint, such as {run / steps[0].string}."))
    return [run / name.string for name in sorted(steps, key=lambda name: int(name["step"]))]


def config_near(checkpoint: Path) -> Path | None:
    """Return the config.json in the checkpoint's folder or else in the run's folder.

    An export's config does not count. The exporter has rewritten it, so it is never the file used for training.
    """
    folders = (checkpoint, checkpoint.absolute().parent, checkpoint.resolve().parent)
    configs = (folder / "config.json" for folder in folders)
    return next((path for path in configs if os.path.lexists(path) and not has_export(path.parent)), None)


def given_config(draft_config: object) -> Path:
    """Return the file that --draft-config names. As in SpecForge, a folder stands for its config.json."""
    if not isinstance(draft_config, str | os.PathLike):
        raise SourceError(f"draft_config must be the path of a config file, not {clip(repr(draft_config))}.")
    path = Path(os.path.expanduser(draft_config))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        path /= "config.json"
    if not os.path.isfile(path) or container_of(path.name):  # noqa: PTH113
        problem = "is not a config file" if os.path.lexists(path) else "does not exist"
        hint = "Give the JSON file that SpecForge was started with as model.draft_model_config."
        raise SourceError(printable(f"--draft-config {path} {problem}. {hint}"))
    return path
