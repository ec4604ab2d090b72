"""The files beside config.json that say how a model is quantised, or that it brings code of its own."""

from typing import Any

from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.jsondoc import read_json
from eagle3_spec.io.locate import Location
from eagle3_spec.io.weights import MAX_INDEX_BYTES

# The method that each file stands for. The engines read only ModelOpt's without being told to.
_QUANTISER_FILES = {
    "hf_quant_config.json": "modelopt",
    "quant_model_description.json": "modelslim",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


def _read(location: Location, name: str) -> dict[str, Any] | None:
    """None if it is absent, and empty if it cannot be read."""
    if location.lone_config or name not in location.source.names:
        return None
    try:
        return read_json(location.source, name, MAX_INDEX_BYTES).data
    except FileFault:
        return {}


def side_quantisation(location: Location, only: str | None = None) -> dict[str, Any]:
    """The settings in the first quantiser's file that is there, as a quantization_config. `only` names a method."""
    for name, method in _QUANTISER_FILES.items():
        if only in (None, method) and (found := _read(location, name)) is not None:
            settings = inner if isinstance(inner := found.get("quantization"), dict) else found
            is_cache_only = "quant_algo" in settings and not settings["quant_algo"]
            return {} if is_cache_only else settings | {"quant_method": method}
    return {}


def has_tokenizer_code(location: Location) -> bool:
    return bool((_read(location, "tokenizer_config.json") or {}).get("auto_map"))
