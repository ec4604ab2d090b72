"""Stream out a checkpoint with seeded random weights."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_spec.errors import UsageError
from eagle3_spec.io.locate import CONFIG, WEIGHTS
from eagle3_spec.io.output import new_folder
from eagle3_spec.io.safetensors import aligned_order, header_bytes
from eagle3_spec.io.source import Progress, no_progress
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.names import portable_name
from eagle3_spec.spec.table import Row, usual_rows
from eagle3_spec.spec.tensors import FLOATS, StoredTensor

_CHUNK_ELEMENTS = 2**18
_MAP_TYPES = {"offsets": "I64", "mask": "BOOL"}


def write_synthetic(
    out: Path, config: dict[str, Any], spec: DraftSpec, seed: int, progress: Progress = no_progress
) -> int:
    """Write the checkpoint that `config` describes, and return its size in bytes."""
    if config.get("quantization_config"):
        raise UsageError("synth writes unquantised weights. Remove quantization_config from the config.")
    dtype = next((code for code, name in FLOATS.items() if name == spec.dtype), "BF16")
    rows = {_name(row, spec): row for row in usual_rows(spec)}
    tensors = aligned_order(
        [StoredTensor(name, _MAP_TYPES.get(row.kind, dtype), row.shape, WEIGHTS, 0) for name, row in rows.items()]
    )
    header = header_bytes(tensors, {"format": "pt", "synthetic": f"random weights, seed {seed}"})
    total = len(header) + sum(tensor.nbytes for tensor in tensors)
    with new_folder(out, total, allow_empty=True) as folder, (folder / WEIGHTS).open("wb") as file:
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        file.write(header)
        for index, tensor in enumerate(tensors):
            for chunk in _values(rows[tensor.name], tensor, spec, seed, index):
                file.write(chunk.data)
                progress("Writing weights", file.tell(), total)
    return total


def _name(row: Row, spec: DraftSpec) -> str:
    return row.name if spec.dialect == "speculators" else portable_name(row.name, spec.num_hidden_layers)


def _values(row: Row, tensor: StoredTensor, spec: DraftSpec, seed: int, index: int) -> Iterator[NDArray[Any]]:
    if row.kind in _MAP_TYPES:
        yield _vocabulary_map(row, spec, seed)
        return
    generator = np.random.default_rng([seed, 1, index])
    # A matrix keeps its input's variance, so that activations stay moderate at any width.
    centre, spread = (1.0, 0.5) if row.kind == "norm" else (0.0, math.sqrt(12 / row.shape[-1]))
    for start in range(0, row.elements, _CHUNK_ELEMENTS):
        values = generator.random(min(_CHUNK_ELEMENTS, row.elements - start), np.float32)
        values *= spread
        values += centre - spread / 2
        if tensor.dtype == "BF16":
            yield (values.view(np.uint32) >> 16).astype("<u2")
        else:
            yield values.astype(tensor.type_name)


def _vocabulary_map(row: Row, spec: DraftSpec, seed: int) -> NDArray[Any]:
    """Like a real map, it keeps the lowest ids and then thins out."""
    generator = np.random.default_rng([seed, 0])
    dense = spec.draft_vocab_size // 2
    # Skipping one id keeps the result from ever being the identity, which reads as an unfilled map.
    sparse = generator.choice(spec.vocab_size - dense - 1, spec.draft_vocab_size - dense, replace=False)
    kept = np.concatenate([np.arange(dense), np.sort(sparse) + dense + 1])
    if row.kind == "offsets":
        return (kept - np.arange(len(kept))).astype("<i8")
    mask = np.zeros(spec.vocab_size, np.uint8)
    mask[kept] = 1
    return mask
