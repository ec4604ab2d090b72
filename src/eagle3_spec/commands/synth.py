"""The `synth` command: write a valid checkpoint with seeded random weights."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_spec.errors import UsageError
from eagle3_spec.io.containers.safetensors import aligned_order, header_bytes
from eagle3_spec.io.locate import CONFIG, WEIGHTS, locate
from eagle3_spec.io.output import new_folder
from eagle3_spec.io.sources.base import Progress
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.profiles import load_profile
from eagle3_spec.rules.runner import check
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.tensors.sizes import count_parameters
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import Row, tensor_table, usual_tensors

_CHUNK_ELEMENTS = 2**18


def synthesise(out: Path, config: str | None, profile: str | None, seed: int, progress: Progress) -> tuple[int, int]:
    """Write the checkpoint that a config or a profile describes. Return its parameter count and its size in bytes."""
    location = load_profile(profile or "").as_config_file() if config is None else locate(config)
    result = check(location, Options("config"))
    result.report.raise_for_errors()
    spec = result.draft.from_config
    if spec.quantised:
        raise UsageError("synth cannot write quantised weights. Remove quantization_config from the config.")

    table = tensor_table(spec)
    tensors = aligned_order(usual_tensors(spec))
    header = header_bytes(tensors, {"format": "pt", "synthetic": f"random weights, seed {seed}"})
    size = len(header) + sum(tensor.nbytes for tensor in tensors)
    with new_folder(out, size, allow_empty=True) as folder, (folder / WEIGHTS).open("wb") as file:
        (folder / CONFIG).write_text(json.dumps(result.draft.parsed.data, indent=2) + "\n", encoding="utf-8")
        file.write(header)
        for index, tensor in enumerate(tensors):
            row = table[spec.names.split(tensor.name).canonical]
            for chunk in _random_chunks(row, tensor, spec, seed, index):
                file.write(chunk.data)
                progress("Writing weights", file.tell(), size)
    return count_parameters(spec, None).total, size


def _random_chunks(row: Row, tensor: StoredTensor, spec: DraftSpec, seed: int, index: int) -> Iterator[NDArray[Any]]:
    """Yield a tensor's values in chunks, in its stored dtype. `index` gives each tensor its own random stream."""
    if row.role == "map":
        yield _vocabulary_map(row, spec, seed)
        return
    generator = np.random.default_rng([seed, 1, index])
    # The values are uniform. A matrix gets the variance 1 / columns, so activations stay moderate at any size.
    centre, width = (1.0, 0.5) if row.kind == "norm" else (0.0, math.sqrt(12 / row.shape[-1]))
    for start in range(0, row.elements, _CHUNK_ELEMENTS):
        values = generator.random(min(_CHUNK_ELEMENTS, row.elements - start), np.float32)
        values *= width
        values += centre - width / 2
        if tensor.dtype == "BF16":  # numpy has no bfloat16, which is the upper half of a float32
            yield (values.view(np.uint32) >> 16).astype("<u2")
        else:
            yield values.astype(tensor.type_name)


def _vocabulary_map(row: Row, spec: DraftSpec, seed: int) -> NDArray[Any]:
    """Return d2t or t2d. Like a real map, it keeps all the lowest token ids and only some of the higher ones."""
    generator = np.random.default_rng([seed, 0])
    low_count = spec.draft_vocab_size // 2
    # One id is always skipped. Otherwise the map could be the identity, which `validate` treats as never filled in.
    high_ids = generator.choice(spec.vocab_size - low_count - 1, spec.draft_vocab_size - low_count, replace=False)
    kept = np.concatenate([np.arange(low_count), np.sort(high_ids) + low_count + 1])
    if row.kind == "offsets":
        return (kept - np.arange(len(kept))).astype("<i8")
    mask = np.zeros(spec.vocab_size, np.uint8)
    mask[kept] = 1
    return mask
