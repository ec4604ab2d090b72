"""The formats in which trainers and converters write an EAGLE-3 draft."""

from dataclasses import dataclass
from typing import Any

from eagle3_spec.algorithms.eagle3.config import PORTABLE_CLASSES, TOP_LEVEL_KEYS, ConfigV2, SpeculatorsConfig
from eagle3_spec.algorithms.eagle3.spec import EAGLE_CONFIG_IDS, TOP_LEVEL_IDS
from eagle3_spec.spec.config import gguf
from eagle3_spec.spec.config.formats import TrainerFormat, class_name, is_speculators
from eagle3_spec.spec.config.models import DraftFields
from eagle3_spec.spec.paths import ABSENT, ConfigPath, lookup


@dataclass(frozen=True, eq=False)
class Eagle3Format(TrainerFormat):
    model: type[DraftFields] = ConfigV2
    ids_path: ConfigPath = EAGLE_CONFIG_IDS
    id_offset: int | None = None
    """The number that turns one of those ids into a tap. None means SGLang's numbering in eagle_config, else 0."""
    shares_ids: bool = True
    """False if its key for the ids means something else in other configs, and so counts only in this format."""
    embeds_in_each_layer: bool = False
    """Every layer reads the token embeddings. In a standard draft, only the first layer does."""
    redefines_norm_output: bool = False
    """The trainer gives the key norm_output another meaning than the engines do."""


# From llama.cpp's src/models/eagle3.cpp.
GGUF_ARCHITECTURE = gguf.Architecture(
    name="eagle3",
    model_class=PORTABLE_CLASSES["llama"],
    flags=("norm_before_residual", "norm_before_fc"),
    tensor_names=gguf.tensor_names({"enc.output_norm": "input_norm", "blk.0.attn_norm_2": "layers.0.hidden_norm"}),
)

AUTOMODEL_CLASS, DEEPSPEC_CLASS = "LlamaEagle3DraftModel", "Qwen3Eagle3Model"
# A trainer's config has any of ModelOpt's keys in eagle_config, or all of Automodel's or DeepSpec's.
MODELOPT_KEYS = ("use_input_layernorm_in_first_layer", "use_last_layernorm", "use_mtp_layernorm")
AUTOMODEL_KEYS = ("attn_implementation", "parallel_drafting", "fc_norm", "norm_output")
DEEPSPEC_KEYS = ("target_layer_ids", "ttt_length")


def _is_modelopt(config: dict[str, Any]) -> bool:
    return any(lookup(config, ("eagle_config", key)) is not ABSENT for key in MODELOPT_KEYS)


def _is_angelslim(config: dict[str, Any]) -> bool:
    has_its_class = class_name(config).endswith("Eagle3LlamaForCausalLM") and "target_model_type" in config
    return has_its_class or "aux_hidden_states_layer_ids" in config


def _is_automodel(config: dict[str, Any]) -> bool:
    return class_name(config) == AUTOMODEL_CLASS or config.keys() >= {*AUTOMODEL_KEYS}


def _is_deepspec(config: dict[str, Any]) -> bool:
    return class_name(config) == DEEPSPEC_CLASS or config.keys() >= {*DEEPSPEC_KEYS}


GGUF = Eagle3Format(
    "gguf",
    "GGUF",
    lambda config: gguf.ARCHITECTURE in config,
    ids_path=(GGUF_ARCHITECTURE.taps_key,),
    shares_ids=False,
    absolute_d2t=True,
    interleaved_qk=True,
    tensor_names=GGUF_ARCHITECTURE.tensor_names,
    label="GGUF metadata",
)
UNMARKED = Eagle3Format("specforge", "flat", lambda config: True, redefines_norm_output=True, label="flat layout")
"""A flat config that shows no producer. SpecForge writes such configs, and so do others."""
# The first row that matches wins, and the last one matches every config.
FORMATS = [
    GGUF,
    Eagle3Format(
        "speculators",
        "speculators",
        is_speculators,
        SpeculatorsConfig,
        TOP_LEVEL_IDS,
        TOP_LEVEL_KEYS,
        "model_type",
        id_offset=0,
    ),
    Eagle3Format("torchspec", "TorchSpec", lambda config: "_torchspec_version" in config),
    Eagle3Format("modelopt", "ModelOpt", _is_modelopt, id_offset=1),
    Eagle3Format(
        "angelslim",
        "AngelSlim",
        _is_angelslim,
        ids_path=("aux_hidden_states_layer_ids",),
        id_offset=1,
        ignores_rope_theta=True,
    ),
    Eagle3Format(
        "automodel",
        "NeMo Automodel",
        _is_automodel,
        ignores_layer_count=True,
        ignores_window=True,
        ignores_yarn_scale=True,
        classes={AUTOMODEL_CLASS: "llama"},
    ),
    Eagle3Format(
        "deepspec",
        "DeepSpec",
        _is_deepspec,
        ids_path=("target_layer_ids",),
        id_offset=1,
        shares_ids=False,
        embeds_in_each_layer=True,
        classes={DEEPSPEC_CLASS: "qwen3"},
    ),
    Eagle3Format(
        "eagle",
        "EAGLE",
        lambda config: class_name(config) == "LlamaForCausalLM",
        ignores_rope_theta=True,
        ignores_layer_count=True,
    ),
    UNMARKED,
]


def format_of(config: dict[str, Any]) -> Eagle3Format:
    return next(trainer_format for trainer_format in FORMATS if trainer_format.matches(config))


def trainer_id_offsets(trainer_format: Eagle3Format) -> dict[ConfigPath, int]:
    """The keys for ids that only a trainer reads. Most count in every dialect, since converters carry them along."""
    rows = (row for row in FORMATS if row.shares_ids or row is trainer_format)
    return {row.ids_path: row.id_offset or 0 for row in rows if row.ids_path not in (EAGLE_CONFIG_IDS, TOP_LEVEL_IDS)}
