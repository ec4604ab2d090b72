"""The table of dialects: how each trainer's config is recognised, and what that trainer means by it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from eagle3_spec.spec.config import gguf
from eagle3_spec.spec.config.models import ConfigV2
from eagle3_spec.spec.config.speculators import SpeculatorsConfig, is_speculators
from eagle3_spec.spec.paths import ABSENT, ConfigPath, lookup

IDS_KEY = "eagle_aux_hidden_state_layer_ids"
EAGLE_CONFIG_IDS: ConfigPath = ("eagle_config", IDS_KEY)
TOP_LEVEL_IDS: ConfigPath = (IDS_KEY,)
AUTOMODEL_CLASS, DEEPSPEC_CLASS = "LlamaEagle3DraftModel", "Qwen3Eagle3Model"
# A trainer's config has any of ModelOpt's keys in eagle_config, or all of Automodel's or DeepSpec's.
MODELOPT_KEYS = ("use_input_layernorm_in_first_layer", "use_last_layernorm", "use_mtp_layernorm")
AUTOMODEL_KEYS = ("attn_implementation", "parallel_drafting", "fc_norm", "norm_output")
DEEPSPEC_KEYS = ("target_layer_ids", "ttt_length")
MAP_FILES, MAP_IN_FILE = ("eagle_meta.pt", "eagle3_meta.pt"), "selected_token_ids"
"""Where NeMo Automodel keeps the token of each row of the head, beside its weights."""


@dataclass(frozen=True, eq=False)
class TrainerFormat:
    name: str
    """The value of `dialect` in reports. It never changes once it is released."""
    title: str
    matches: Callable[[dict[str, Any]], bool]
    """Whether this trainer wrote the config. It gets the raw JSON, so any value may have any type."""
    model: type[ConfigV2 | SpeculatorsConfig] = ConfigV2
    class_key: str = "architectures"
    """The key that selects the kind of layer."""
    ids_path: ConfigPath = EAGLE_CONFIG_IDS
    id_offset: int | None = None
    """Added to one of those ids, it gives a tap. None means SGLang's numbering in eagle_config, and 0 elsewhere."""
    ignores_rope_theta: bool = False
    """The trainer uses the base 10000, whatever the config says."""
    ignores_layer_count: bool = False
    """The trainer builds one layer, whatever the config says."""
    ignores_window: bool = False
    """The trainer attends to the whole context, whatever the config says."""
    ignores_yarn_scale: bool = False
    """The trainer's MLA takes YaRN's frequencies, but does not scale the attention for them."""
    embeds_in_each_layer: bool = False
    """Every layer reads the token embeddings. In the contract only the first does."""
    absolute_d2t: bool = False
    """d2t holds the tokens themselves, and not offsets."""
    interleaved_qk: bool = False
    """The rows of q and k are reordered, so that the channels which rotate together are neighbours."""
    redefines_norm_output: bool = False
    shares_ids: bool = True
    """False if its key for the ids means something else in other configs, and so counts only in this dialect."""
    classes: Mapping[str, str] = field(default_factory=dict)
    """Its own class names whose layers are understood, each with its kind of layer."""
    tensor_names: Mapping[str, str] = field(default_factory=dict)
    """The table's name for each tensor that it names otherwise. If there are any, no other name is accepted."""
    label: str | None = None
    """What a report's text calls it, if not "NAME dialect"."""

    @property
    def nested(self) -> bool:
        """Whether the layer's settings stand in an object of their own, and not at the top level."""
        return self.model is not ConfigV2


def class_name(config: dict[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0] if isinstance(names, list) and names else names or "")


def _is_modelopt(config: dict[str, Any]) -> bool:
    return any(lookup(config, ("eagle_config", key)) is not ABSENT for key in MODELOPT_KEYS)


def _is_angelslim(config: dict[str, Any]) -> bool:
    has_its_class = class_name(config).endswith("Eagle3LlamaForCausalLM") and "target_model_type" in config
    return has_its_class or "aux_hidden_states_layer_ids" in config


def _is_automodel(config: dict[str, Any]) -> bool:
    return class_name(config) == AUTOMODEL_CLASS or config.keys() >= {*AUTOMODEL_KEYS}


def _is_deepspec(config: dict[str, Any]) -> bool:
    return class_name(config) == DEEPSPEC_CLASS or config.keys() >= {*DEEPSPEC_KEYS}


GGUF = TrainerFormat(
    "gguf",
    "GGUF",
    lambda config: gguf.ARCHITECTURE in config,
    ids_path=(gguf.TAPS_KEY,),
    shares_ids=False,
    absolute_d2t=True,
    interleaved_qk=True,
    tensor_names=gguf.TENSOR_NAMES,
    label="GGUF metadata",
)
UNMARKED = TrainerFormat("specforge", "flat", lambda config: True, redefines_norm_output=True, label="flat layout")
"""A flat config that shows no producer. SpecForge writes such configs, and so do others."""
# The first row that matches wins, and the last one matches every config.
FORMATS = [
    GGUF,
    TrainerFormat(
        "speculators", "speculators", is_speculators, SpeculatorsConfig, "model_type", TOP_LEVEL_IDS, id_offset=0
    ),
    TrainerFormat("torchspec", "TorchSpec", lambda config: "_torchspec_version" in config),
    TrainerFormat("modelopt", "ModelOpt", _is_modelopt, id_offset=1),
    TrainerFormat(
        "angelslim",
        "AngelSlim",
        _is_angelslim,
        ids_path=("aux_hidden_states_layer_ids",),
        id_offset=1,
        ignores_rope_theta=True,
    ),
    TrainerFormat(
        "automodel",
        "NeMo Automodel",
        _is_automodel,
        ignores_layer_count=True,
        ignores_window=True,
        ignores_yarn_scale=True,
        classes={AUTOMODEL_CLASS: "llama"},
    ),
    TrainerFormat(
        "deepspec",
        "DeepSpec",
        _is_deepspec,
        ids_path=("target_layer_ids",),
        id_offset=1,
        shares_ids=False,
        embeds_in_each_layer=True,
        classes={DEEPSPEC_CLASS: "qwen3"},
    ),
    TrainerFormat(
        "eagle",
        "EAGLE",
        lambda config: class_name(config) == "LlamaForCausalLM",
        ignores_rope_theta=True,
        ignores_layer_count=True,
    ),
    UNMARKED,
]


def format_of(config: dict[str, Any]) -> TrainerFormat:
    return next(trainer_format for trainer_format in FORMATS if trainer_format.matches(config))


def format_label(name: str) -> str:
    """How a report's `dialect` is shown to a person."""
    return next((row.label for row in FORMATS if row.name == name and row.label), f"{name} dialect")


def trainer_id_offsets(trainer_format: TrainerFormat) -> dict[ConfigPath, int]:
    """The keys for ids that only a trainer reads. Most count in every dialect, since converters carry them along."""
    rows = (row for row in FORMATS if row.shares_ids or row is trainer_format)
    return {row.ids_path: row.id_offset or 0 for row in rows if row.ids_path not in (EAGLE_CONFIG_IDS, TOP_LEVEL_IDS)}
