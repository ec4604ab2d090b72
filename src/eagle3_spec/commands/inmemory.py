"""Let `validate` read a config or weights that exist only in memory, such as during training."""

import json
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from eagle3_spec.errors import UsageError
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.jsondoc import MAX_CONFIG_BYTES
from eagle3_spec.io.locate import CONFIG, Location, SourceLike, config_in_memory, locate


@runtime_checkable
class HasDict(Protocol):
    """A config object, such as a transformers `PretrainedConfig`."""

    def to_dict(self) -> Mapping[str, Any]: ...


ConfigLike = Mapping[str, Any] | HasDict


def locate_draft(
    source: SourceLike | ConfigLike, weights: object, may_download: bool, draft_config: SourceLike | None
) -> Location:
    """Return the draft's location. The config, the weights or both may be objects in memory instead of files."""
    if hasattr(source, "state_dict"):
        raise UsageError("The first argument must be the draft's config. Pass the module as weights=.")
    if isinstance(source, Mapping) and any(getattr(value, "ndim", 0) > 1 for value in source.values()):
        raise UsageError("The first argument must be the draft's config. Pass the state dict as weights=.")
    if draft_config is not None and (weights is not None or isinstance(source, Mapping | HasDict)):
        raise UsageError("draft_config is only for a training state on disk. Pass the config as the first argument.")
    if isinstance(source, Mapping | HasDict):
        config = source if isinstance(source, Mapping) else _as_saved(source.to_dict(), weights)
        location = config_in_memory("config in memory", as_json(config))
    else:
        location = locate(source, may_download=may_download and weights is None, draft_config=draft_config)
    if weights is None:
        return location
    from eagle3_spec.runtime.inmemory import TensorSource, draft_tensors  # it imports torch

    return Location("draft in memory", TensorSource(_config_bytes(location), draft_tensors(weights)))


def _as_saved(config: object, weights: object) -> dict[str, Any]:
    """Return the config as transformers would save it: without _name_or_path, and with the model's class."""
    if not isinstance(config, Mapping):
        raise UsageError(f"The config's to_dict() must return a mapping, not a {type(config).__name__}.")
    saved = {key: value for key, value in config.items() if key != "_name_or_path"}
    if hasattr(weights, "save_pretrained") and not saved.get("architectures"):
        saved["architectures"] = [type(weights).__name__]
    return saved


def as_json(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config as it would be read back from config.json."""
    try:
        return dict(json.loads(json.dumps(config, default=_json_value)))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"The config cannot be written as JSON: {error}. Pass only values that config.json can store."
        ) from None


def _json_value(value: object) -> object:
    """Convert a value that the json module does not know, but that is common in a config object."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, HasDict):
        return value.to_dict()
    if hasattr(value, "tolist"):  # a numpy or torch scalar or array
        return value.tolist()
    if str(value).startswith("torch.") and type(value).__name__ == "dtype":
        return str(value).removeprefix("torch.")
    raise TypeError(f"it contains a {type(value).__name__}")


def _config_bytes(location: Location) -> bytes:
    source = location.source
    name = location.config_name
    has_config = bool(name) if location.is_training_state else location.is_config_only or name in source.names
    if location.config_container or not has_config:
        raise UsageError(f"{location.label} has no {CONFIG}. When you pass weights=, give the draft's config first.")
    try:  # one byte over the limit is enough for the check to report that the config is too large
        return source.read(name, 0, min(source.size(name), MAX_CONFIG_BYTES + 1))
    except FileFault as fault:
        raise UsageError(f"{fault.message} {fault.hint}") from None
