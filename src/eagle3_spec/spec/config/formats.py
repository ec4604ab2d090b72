"""Trainer formats: how to recognise the configs that a trainer writes, and how that trainer interprets them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from eagle3_spec.spec.config.models import DraftFields
from eagle3_spec.spec.paths import ABSENT, ConfigPath, lookup

LAYER_KEY = "transformer_layer_config"
VERIFIER_NAME = ("speculators_config", "verifier", "name_or_path")


@dataclass(frozen=True, eq=False)
class TrainerFormat:
    """The conventions of one trainer or converter."""

    name: str
    """The value of `dialect` in JSON reports. It must not change after a release."""
    title: str
    """The format's name in messages."""
    matches: Callable[[dict[str, Any]], bool]
    """A function that returns whether this trainer wrote a config. It gets raw JSON, with values of any type."""
    model: type[DraftFields]
    ids_path: ConfigPath
    """The key in which this trainer lists the target layers that the draft reads."""
    top_level_keys: tuple[str, ...] = ()
    """For a format that nests the layer's fields, the keys that stay at the top level. Otherwise empty."""
    class_key: str = "architectures"
    """The key that selects the kind of layer."""
    ignores_rope_theta: bool = False
    """Whether the trainer always uses the RoPE base 10000, whatever the config sets."""
    ignores_layer_count: bool = False
    """Whether the trainer always builds one layer, whatever the config sets."""
    ignores_window: bool = False
    """Whether the trainer attends to the whole context even if the config sets a sliding window."""
    ignores_yarn_scale: bool = False
    """Whether the trainer's MLA uses YaRN's frequencies without YaRN's scaling of the attention scores."""
    absolute_d2t: bool = False
    """Whether d2t holds the target's token ids instead of offsets."""
    interleaved_qk: bool = False
    """Whether the rows of q and k are reordered so that channels which RoPE rotates together are adjacent."""
    classes: Mapping[str, str] = field(default_factory=dict)
    """The class names that only this trainer uses, each with the kind of layer that it builds."""
    tensor_names: Mapping[str, str] = field(default_factory=dict)
    """A map from this format's tensor names to those in the tensor table. If it is set, no other name is accepted."""
    config_noun: str = "config"
    """The word that follows the title when a report names the format, as in "TorchSpec config"."""

    @property
    def is_speculators(self) -> bool:
        """Whether this is speculators' layout, which has the layer's fields in transformer_layer_config."""
        return bool(self.top_level_keys)


def class_name(config: dict[str, Any]) -> str:
    """Return the first name in `architectures`, or an empty string."""
    names = config.get("architectures")
    return str(names[0] if isinstance(names, list) and names else names or "")


def type_labels(config: dict[str, Any]) -> list[str]:
    """Return the config's class name, model_type and speculators_model_type, in lower case."""
    labels = [class_name(config), config.get("model_type"), config.get("speculators_model_type")]
    return [label.lower() for label in labels if isinstance(label, str)]


def is_speculators(config: dict[str, Any]) -> bool:
    has_speculators_key = any(key in config for key in (LAYER_KEY, "speculators_config", "speculators_model_type"))
    # A config that was converted to the standard format may still have speculators_config, for information.
    is_standard = "hidden_size" in config and "model_type" in config
    return has_speculators_key and not is_standard


@dataclass(frozen=True)
class Mark:
    """Evidence of the trainer that wrote a config. A config has the mark if it has everything that is listed here."""

    keys: tuple[str, ...] = ()
    """Keys that are present, even if they are null. A dot separates the parts of a nested key."""
    class_is: str = ""
    class_ends_with: str = ""

    def is_in(self, config: dict[str, Any]) -> bool:
        name = class_name(config)
        has_class = name == self.class_is if self.class_is else name.endswith(self.class_ends_with)
        return has_class and all(lookup(config, tuple(key.split("."))) is not ABSENT for key in self.keys)


class AnyMark:
    """A `TrainerFormat.matches` that accepts a config with any of these marks.

    Marks are data, unlike a function, so scripts/export/ can repeat the same test in the exported schemas.
    """

    def __init__(self, *marks: Mark) -> None:
        self.marks = marks

    def __call__(self, config: dict[str, Any]) -> bool:
        return any(mark.is_in(config) for mark in self.marks)
