"""A draft that exists only in memory, such as during training."""

import json
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from eagle3_spec.errors import UsageError
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.jsondoc import MAX_CONFIG_BYTES
from eagle3_spec.io.locate import CONFIG, Location, SourceLike, config_in_memory, locate
from eagle3_spec.report.validation import Report


@runtime_checkable
class HasDict(Protocol):
    def to_dict(self) -> Mapping[str, Any]: ...


ConfigLike = Mapping[str, Any] | HasDict


def locate_draft(source: SourceLike | ConfigLike, weights: object, may_download: bool) -> Location:
    if hasattr(source, "state_dict"):
        raise UsageError("The first argument is the draft's config. Pass the module as weights=.")
    if isinstance(source, Mapping) and any(getattr(value, "ndim", 0) > 1 for value in source.values()):
        raise UsageError("The first argument is the draft's config. Pass the state dict as weights=.")
    if isinstance(source, Mapping | HasDict):
        stated = source if isinstance(source, Mapping) else _as_saved(source.to_dict(), weights)
        location = config_in_memory("config in memory", _as_json(stated))
    else:
        location = locate(source, may_download and weights is None)
    if weights is None:
        return location
    from eagle3_spec.runtime.inmemory import TensorSource, draft_tensors

    return Location("draft in memory", TensorSource(_config_of(location), draft_tensors(weights)))


def without_lines(report: Report) -> Report:
    """A config that is no file has no lines to point to."""
    return report.model_copy(update={"findings": [item.model_copy(update={"line": None}) for item in report.findings]})


def _as_saved(config: object, weights: object) -> dict[str, Any]:
    """transformers leaves out the path that a config was loaded from, and fills in the class, when it saves."""
    if not isinstance(config, Mapping):
        raise UsageError(f"The config's to_dict() must give a mapping, not a {type(config).__name__}.")
    saved = {key: value for key, value in config.items() if key != "_name_or_path"}
    if hasattr(weights, "save_pretrained") and not saved.get("architectures"):
        saved["architectures"] = [type(weights).__name__]
    return saved


def _as_json(config: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(config, default=_plain)))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"The config cannot be written as JSON: {error}. Give only what config.json would hold."
        ) from None


def _plain(value: object) -> object:
    if isinstance(value, Mapping | HasDict):
        return dict(value) if isinstance(value, Mapping) else value.to_dict()
    if hasattr(value, "tolist"):  # a number or an array of numpy's or torch's
        return value.tolist()
    if str(value).startswith("torch.") and type(value).__name__ == "dtype":
        return str(value).removeprefix("torch.")
    raise TypeError(f"it holds a {type(value).__name__}")


def _config_of(location: Location) -> bytes:
    source, name = location.source, location.config_name
    if location.config_container or not (location.is_config_only or name in source.names):
        raise UsageError(f"{location.label} has no {CONFIG}. With weights, give the draft's config.")
    try:
        return source.read(name, 0, min(source.size(name), MAX_CONFIG_BYTES + 1))
    except FileFault as fault:
        raise UsageError(f"{fault.message} {fault.hint}") from None
