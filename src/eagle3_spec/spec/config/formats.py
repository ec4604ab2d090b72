"""A trainer format says how one trainer's configs are recognised, and how that trainer interprets them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from eagle3_spec.spec.config.models import DraftFields
from eagle3_spec.spec.paths import ConfigPath

LAYER_KEY = "transformer_layer_config"
VERIFIER_NAME = ("speculators_config", "verifier", "name_or_path")


@dataclass(frozen=True, eq=False)
class TrainerFormat:
    name: str
    """The value of `dialect` in reports. It never changes once it is released."""
    title: str
    matches: Callable[[dict[str, Any]], bool]
    """Whether this trainer wrote the config. It gets the raw JSON, so any value may have any type."""
    model: type[DraftFields]
    """The model that the config is checked against."""
    ids_path: ConfigPath
    """The key in which this trainer lists the target layers that the draft reads."""
    top_level_keys: tuple[str, ...] = ()
    """If the layer's fields are nested, the keys that stay at the top level. Empty for a standard config."""
    class_key: str = "architectures"
    """The key that selects the kind of layer."""
    ignores_rope_theta: bool = False
    """The trainer uses the base 10000, whatever the config says."""
    ignores_layer_count: bool = False
    """The trainer builds one layer, whatever the config says."""
    ignores_window: bool = False
    """The trainer attends to the whole context, whatever the config says."""
    ignores_yarn_scale: bool = False
    """The trainer's MLA takes YaRN's frequencies, but does not scale the attention for them."""
    absolute_d2t: bool = False
    """d2t holds the tokens themselves, and not offsets."""
    interleaved_qk: bool = False
    """The rows of q and k are reordered, so that the channels which rotate together are neighbours."""
    classes: Mapping[str, str] = field(default_factory=dict)
    """Its own class names whose layers are understood, each with its kind of layer."""
    tensor_names: Mapping[str, str] = field(default_factory=dict)
    """The table's name for each tensor that it names otherwise. If there are any, no other name is accepted."""
    label: str | None = None
    """What a report's text calls it, if not "NAME dialect"."""

    @property
    def nested(self) -> bool:
        """Whether the layer's settings stand in an object of their own, and not at the top level."""
        return bool(self.top_level_keys)


def class_name(config: dict[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0] if isinstance(names, list) and names else names or "")


def is_speculators(data: dict[str, Any]) -> bool:
    """A flat config may keep speculators_config as a record, so its own hidden_size decides."""
    marked = any(key in data for key in (LAYER_KEY, "speculators_config", "speculators_model_type"))
    return marked and not ("hidden_size" in data and "model_type" in data)
