"""Read the loss masks that belong to speculators' captured states.

speculators 0.9.0 saves its tokenised data with the `datasets` package, as Arrow files with the columns input_ids and
loss_mask. It captures the states of row i into hidden_states/hs_i.safetensors, inside that dataset's folder.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eagle3_spec.errors import MissingPackageError, UsageError
from eagle3_spec.wording import clip

_CAPTURE = re.compile(r"hs_([0-9]{1,12})\.safetensors")
_STATE = "state.json"
_COLUMNS = ["input_ids", "loss_mask"]

Row = dict[str, list[int]]


def dataset_rows(files: list[Path]) -> dict[Path, Row]:
    """Return the dataset's row for each captured file that has a dataset beside it."""
    wanted: dict[Path, dict[int, Path]] = {}
    for file in files:
        folders = (folder for folder in file.absolute().parents[:2] if _is_dataset(folder))
        if (name := _CAPTURE.fullmatch(file.name)) and (dataset := next(folders, None)):
            wanted.setdefault(dataset, {})[int(name[1])] = file
    return {file: row for dataset, indexed in wanted.items() for file, row in _read_rows(dataset, indexed).items()}


def _is_dataset(folder: Path) -> bool:
    return (folder / _STATE).is_file() and (folder / "dataset_info.json").is_file()


def _read_rows(dataset: Path, files: dict[int, Path]) -> dict[Path, Row]:
    rows, first = {}, 0
    try:
        for batch in _batches(dataset):
            for index in (index for index in files if first <= index < first + len(batch)):
                rows[files[index]] = batch.slice(index - first, 1).to_pylist()[0]
            first += len(batch)
            if len(rows) == len(files):
                return rows
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = f"The loss masks in the dataset {dataset} cannot be read ({clip(str(error))})."
        raise UsageError(f"{cause} Prepare the data again, or move the captured files out of its folder.") from None
    raise UsageError(
        f"The dataset {dataset} has {first:,} rows, too few for {files[max(files)].name}. Capture it again."
    )


def _batches(dataset: Path) -> Iterator[Any]:
    try:
        from pyarrow import ipc  # type: ignore[import-untyped]
    except ImportError:
        raise MissingPackageError(
            f"Reading the loss masks in {dataset} needs pyarrow. Run `pip install pyarrow`."
        ) from None
    for entry in json.loads((dataset / _STATE).read_bytes())["_data_files"]:
        with (dataset / Path(entry["filename"]).name).open("rb") as file:
            yield from (batch.select(_COLUMNS) for batch in ipc.open_stream(file))
