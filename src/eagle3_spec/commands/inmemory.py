"""A draft that exists only in memory, such as during training."""

import json
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from eagle3_spec.errors import UsageError
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.jsondoc import MAX_CONFIG_BYTES
from eagle3_spec.io.locate import CONFIG, Location, SourceLike, locate
from eagle3_spec.io.sources.memory import MemorySource
from eagle3_spec.report.validation import Report


@runtime_checkable
class HasDict(Protocol):
    def to_dict(self) -> Mapping[str, Any]: ...


ConfigLike = Mapping[str, Any] | HasDict


def locate_draft(source: SourceLike | ConfigLike, weights: object, may_download: bool) -> Location:
    if isinstance(source, Mapping | HasDict):
        config = _encoded(source if isinstance(source, Mapping) else _as_saved(source.to_dict(), weights))
    elif weights is None:
        return locate(source, may_download)
    else:
        config = _config_of(locate(source))
    if weights is None:
        return Location("config in memory", MemorySource({CONFIG: config}), lone_config=True)
    from eagle3_spec.runtime.inmemory import TensorSource, draft_tensors

    return Location("draft in memory", TensorSource(config, draft_tensors(weights)))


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


def _encoded(config: Mapping[str, Any]) -> bytes:
    try:
        return json.dumps(config, indent=2, default=_plain).encode()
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
    if location.is_gguf or not (location.lone_config or name in source.names):
        raise UsageError(f"{location.label} has no {CONFIG}. With weights, give the draft's config.")
    try:
        return source.read(name, 0, min(source.size(name), MAX_CONFIG_BYTES + 1))
    except FileFault as fault:
        raise UsageError(f"{fault.message} {fault.hint}") from None
