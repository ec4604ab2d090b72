"""The table of dialects: how each trainer's config is recognised, and what that trainer means by it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from eagle3_spec.spec.config.models import ConfigV2
from eagle3_spec.spec.config.speculators import SpeculatorsConfig, is_speculators
from eagle3_spec.spec.pointers import ABSENT, Place, lookup

IDS_KEY = "eagle_aux_hidden_state_layer_ids"
EAGLE_CONFIG_IDS: Place = ("eagle_config", IDS_KEY)
TOP_LEVEL_IDS: Place = (IDS_KEY,)


@dataclass(frozen=True)
class Dialect:
    name: str
    """The value of `dialect` in reports. It never changes once it is released."""
    title: str
    matches: Callable[[dict[str, Any]], bool]
    """Whether this trainer wrote the config. It gets the raw JSON, so any value may have any type."""
    model: type[ConfigV2 | SpeculatorsConfig] = ConfigV2
    class_key: str = "architectures"
    """The key that selects the kind of layer."""
    ids_place: Place = EAGLE_CONFIG_IDS
    id_offset: int | None = None
    """Added to one of those ids, it gives a tap. None means SGLang's numbering in eagle_config, and 0 elsewhere."""
    ignores_rope_theta: bool = False
    """The trainer uses the base 10000, whatever the config says."""
    ignores_layer_count: bool = False
    """The trainer builds one layer, whatever the config says."""
    redefines_norm_output: bool = False

    @property
    def nested(self) -> bool:
        """Whether the layer's settings stand in an object of their own, and not at the top level."""
        return self.model is not ConfigV2


def class_name(config: dict[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0] if isinstance(names, list) and names else names or "")


def _is_modelopt(config: dict[str, Any]) -> bool:
    keys = ("use_input_layernorm_in_first_layer", "use_last_layernorm", "use_mtp_layernorm")
    return any(lookup(config, ("eagle_config", key)) is not ABSENT for key in keys)


def _is_angelslim(config: dict[str, Any]) -> bool:
    has_its_class = class_name(config).endswith("Eagle3LlamaForCausalLM") and "target_model_type" in config
    return has_its_class or "aux_hidden_states_layer_ids" in config


# The first row that matches wins, and the last one matches every config.
DIALECTS = [
    Dialect("speculators", "speculators", is_speculators, SpeculatorsConfig, "model_type", TOP_LEVEL_IDS, id_offset=0),
    Dialect("torchspec", "TorchSpec", lambda config: "_torchspec_version" in config),
    Dialect("modelopt", "ModelOpt", _is_modelopt, id_offset=1),
    Dialect(
        "angelslim",
        "AngelSlim",
        _is_angelslim,
        ids_place=("aux_hidden_states_layer_ids",),
        id_offset=1,
        ignores_rope_theta=True,
    ),
    Dialect(
        "eagle",
        "EAGLE",
        lambda config: class_name(config) == "LlamaForCausalLM",
        ignores_rope_theta=True,
        ignores_layer_count=True,
    ),
    Dialect("specforge", "SpecForge", lambda config: True, redefines_norm_output=True),
]


def dialect_of(config: dict[str, Any]) -> Dialect:
    return next(dialect for dialect in DIALECTS if dialect.matches(config))


def trainer_id_offsets() -> dict[Place, int]:
    """The keys for ids that only a trainer reads. They count in every dialect, since converters carry them along."""
    return {
        row.ids_place: row.id_offset or 0 for row in DIALECTS if row.ids_place not in (EAGLE_CONFIG_IDS, TOP_LEVEL_IDS)
    }
