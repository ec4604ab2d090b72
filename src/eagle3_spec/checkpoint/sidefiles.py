"""Read the optional "side files" next to config.json, such as quantisation settings and vocabulary maps."""

from contextlib import suppress
from typing import Any

from eagle3_spec.io.arrays import read_vector
from eagle3_spec.io.faults import FileFault, UnsupportedFile
from eagle3_spec.io.jsondoc import read_json
from eagle3_spec.io.locate import Location
from eagle3_spec.io.sources.base import Source
from eagle3_spec.io.weights import MAX_INDEX_BYTES
from eagle3_spec.spec.tensors.stored import INTEGERS
from eagle3_spec.spec.vocab import MAP_FILES, MAP_IN_FILE

# The quantisation method that writes each file. The engines read only ModelOpt's file by default.
_QUANTISER_FILES = {
    "hf_quant_config.json": "modelopt",
    "quant_model_description.json": "modelslim",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


def read_optional_json(location: Location, name: str) -> dict[str, Any] | None:
    """Return a JSON file's content: None if the file is missing, and an empty dict if it cannot be read."""
    if location.is_config_only or name not in location.source.names:
        return None
    try:
        return read_json(location.source, name, MAX_INDEX_BYTES).data
    except FileFault:
        return {}


def side_quantisation(location: Location, only: str | None = None) -> dict[str, Any]:
    """Return the first quantiser file's settings as a quantization_config. `only` limits the search to one method."""
    for name, method in _QUANTISER_FILES.items():
        if only in (None, method) and (content := read_optional_json(location, name)) is not None:
            nested = content.get("quantization")
            settings = nested if isinstance(nested, dict) else content
            is_kv_cache_only = "quant_algo" in settings and not settings["quant_algo"]
            return {} if is_kv_cache_only else settings | {"quant_method": method}
    return {}


def side_map(source: Source, rows: int, vocab_size: int) -> tuple[str, list[int]] | None:
    """Return (file name, target token of each lm_head row) if the trainer saved the map in a separate file."""
    from eagle3_spec.io.containers.torchzip import read_torch_file  # zipfile is slow to import

    for name in (name for name in MAP_FILES if name in source.names):
        with suppress(FileFault, UnsupportedFile):
            for tensor in read_torch_file(source, name, only_tensors=True).tensors:
                if (tensor.name, tensor.shape) == (MAP_IN_FILE, (rows,)) and tensor.dtype in INTEGERS:
                    tokens = list(read_vector(source, tensor))
                    return (name, tokens) if all(0 <= token < vocab_size for token in tokens) else None
    return None
