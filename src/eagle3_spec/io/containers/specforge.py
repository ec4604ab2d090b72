"""Find the draft's weights and the record of the run in the pickle of a SpecForge training state.

The same pickle describes the optimiser's tensors. They are left out here, so their bytes are never read.
"""

import re
from typing import Any

from eagle3_spec.spec.training_record import RecordedFile, TrainingRecord

STATE_FILE = "training_state.pt"
_STATE_NAME = re.compile(r"training_state(?!_rank)[^/]*\.pt")  # a rank's file has no weights
_WEIGHTS_KEY = "draft_state_dict"
_RECORD_KEY = "specforge_model_provenance"
_DTYPES = ("bfloat16", "float16", "float32")
_MAX_LAYER_IDS = 64


def is_specforge_state(name: str) -> bool:
    return _STATE_NAME.fullmatch(name) is not None


def split_state(state: Any) -> tuple[Any, TrainingRecord]:
    """Return the draft's state dict and the record. If the pickle has no draft, return the whole pickle instead."""
    if not isinstance(state, dict) or _WEIGHTS_KEY not in state:
        return state, TrainingRecord()
    fields = _as_dict(state.get(_RECORD_KEY))
    values = {key: value if _is_count(value) else _as_layer_ids(value) for key, value in state.items()}
    return state[_WEIGHTS_KEY], TrainingRecord(
        config=_recorded_config(fields.get("draft_config")),
        layer_ids=_as_layer_ids(fields.get("capture_layers")),
        dtype=next((dtype for dtype in _DTYPES if dtype == fields.get("torch_dtype")), None),
        settings={key: value for key, value in values.items() if isinstance(key, str) and value is not None},
    )


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _as_layer_ids(value: Any) -> tuple[int, ...] | None:
    is_short_list = isinstance(value, tuple | list) and 0 < len(value) <= _MAX_LAYER_IDS
    return tuple(value) if is_short_list and all(map(_is_count, value)) else None


def _as_dict(record: Any) -> dict[Any, Any]:
    """Return the record as a dict. SpecForge 0.2.0 stores it as a tuple of (key, value) pairs."""
    if not isinstance(record, tuple | list):
        return record if isinstance(record, dict) else {}
    pairs = (pair for pair in record if isinstance(pair, tuple | list) and len(pair) == 2)
    return {key: value for key, value in pairs if isinstance(key, str)}


def _recorded_config(identity: Any) -> RecordedFile | None:
    """Return the config's size and hash, which SpecForge records only if it read the config from a local JSON file."""
    match identity:
        case (str(kind), str(path), entry) if kind.startswith("file"):
            entries = [entry]
        case (str(kind), str(folder), [*entries]) if kind.startswith("directory"):
            path = f"{folder}/config.json"
        case _:
            return None
    for entry in entries:
        match entry:
            # Earlier formats have no "sha256" in front of the name. The name is empty for a single file.
            case (*_, "" | "config.json", int(size), str(sha256)) if 0 <= size < 2**63:
                return RecordedFile(path, size, sha256)
    return None
