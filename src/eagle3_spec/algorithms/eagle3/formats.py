"""The formats in which trainers and converters write an EAGLE-3 draft."""

from dataclasses import dataclass
from typing import Any

from eagle3_spec.algorithms.eagle3.config import PORTABLE_CLASSES, TOP_LEVEL_KEYS, ConfigV2, SpeculatorsConfig
from eagle3_spec.algorithms.eagle3.spec import EAGLE_CONFIG_IDS, TOP_LEVEL_IDS
from eagle3_spec.spec.config import gguf
from eagle3_spec.spec.config.formats import AnyMark, Mark, TrainerFormat, is_speculators
from eagle3_spec.spec.config.models import DraftFields
from eagle3_spec.spec.paths import ConfigPath


@dataclass(frozen=True, eq=False)
class Eagle3Format(TrainerFormat):
    model: type[DraftFields] = ConfigV2
    ids_path: ConfigPath = EAGLE_CONFIG_IDS
    id_offset: int | None = None
    """The number to add to a layer id in `ids_path` to get its tap.

    If None, ids in eagle_config get the offset that SGLang uses for the target (usually 1), and other ids get 0.
    """
    ids_key_is_unambiguous: bool = True
    """Whether `ids_path` has the same meaning in a config of another format, and so is read there too."""
    embeds_in_each_layer: bool = False
    """Whether every layer reads the token embeddings. In a standard draft, only the first layer does."""
    redefines_norm_output: bool = False
    """Whether the trainer uses norm_output to turn the final norm on, and not to choose the next step's input."""


# These names come from llama.cpp's src/models/eagle3.cpp.
GGUF_ARCHITECTURE = gguf.Architecture(
    name="eagle3",
    model_class=PORTABLE_CLASSES["llama"],
    flags=("norm_before_residual", "norm_before_fc"),
    tensor_names=gguf.tensor_names({"enc.output_norm": "input_norm", "blk.0.attn_norm_2": "layers.0.hidden_norm"}),
)

AUTOMODEL_CLASS = "LlamaEagle3DraftModel"
_DEEPSPEC_CLASS = "Qwen3Eagle3Model"

STANDARD = Eagle3Format("specforge", "standard", lambda config: True, redefines_norm_output=True)
"""The format of a config that has no trainer's mark. SpecForge writes such configs, and so do other trainers."""

# The first format that matches a config is used. The last one matches every config.
FORMATS = [
    Eagle3Format(
        "gguf",
        "GGUF",
        lambda config: gguf.ARCHITECTURE in config,
        ids_path=(GGUF_ARCHITECTURE.taps_key,),
        ids_key_is_unambiguous=False,
        absolute_d2t=True,
        interleaved_qk=True,
        tensor_names=GGUF_ARCHITECTURE.tensor_names,
        config_noun="metadata",
    ),
    Eagle3Format(
        "speculators",
        "speculators",
        is_speculators,
        model=SpeculatorsConfig,
        ids_path=TOP_LEVEL_IDS,
        top_level_keys=TOP_LEVEL_KEYS,
        class_key="model_type",
        id_offset=0,
    ),
    Eagle3Format("torchspec", "TorchSpec", AnyMark(Mark(keys=("_torchspec_version",)))),
    Eagle3Format(
        "modelopt",
        "ModelOpt",
        AnyMark(
            Mark(keys=("eagle_config.use_input_layernorm_in_first_layer",)),
            Mark(keys=("eagle_config.use_last_layernorm",)),
            Mark(keys=("eagle_config.use_mtp_layernorm",)),
        ),
        id_offset=1,
    ),
    Eagle3Format(
        "angelslim",
        "AngelSlim",
        AnyMark(
            Mark(keys=("aux_hidden_states_layer_ids",)),
            Mark(class_ends_with="Eagle3LlamaForCausalLM", keys=("target_model_type",)),
        ),
        ids_path=("aux_hidden_states_layer_ids",),
        id_offset=1,
        ignores_rope_theta=True,
    ),
    Eagle3Format(
        "automodel",
        "NeMo Automodel",
        AnyMark(
            Mark(class_is=AUTOMODEL_CLASS),
            Mark(keys=("attn_implementation", "parallel_drafting", "fc_norm", "norm_output")),
        ),
        ignores_layer_count=True,
        ignores_window=True,
        ignores_yarn_scale=True,
        classes={AUTOMODEL_CLASS: "llama"},
    ),
    Eagle3Format(
        "deepspec",
        "DeepSpec",
        AnyMark(Mark(class_is=_DEEPSPEC_CLASS), Mark(keys=("target_layer_ids", "ttt_length"))),
        ids_path=("target_layer_ids",),
        id_offset=1,
        ids_key_is_unambiguous=False,
        embeds_in_each_layer=True,
        classes={_DEEPSPEC_CLASS: "qwen3"},
    ),
    Eagle3Format(
        "eagle",
        "EAGLE",
        AnyMark(Mark(class_is="LlamaForCausalLM")),
        ignores_rope_theta=True,
        ignores_layer_count=True,
    ),
    STANDARD,
]


def format_of(config: dict[str, Any]) -> Eagle3Format:
    return next(trainer_format for trainer_format in FORMATS if trainer_format.matches(config))


def trainer_id_offsets(trainer_format: Eagle3Format) -> dict[ConfigPath, int]:
    """Return the keys for layer ids that only a trainer reads, each with the number that turns an id into a tap.

    Most of these keys count in every format, because converters copy them from one config to another.
    """
    rows = (row for row in FORMATS if row.ids_key_is_unambiguous or row is trainer_format)
    return {row.ids_path: row.id_offset or 0 for row in rows if row.ids_path not in (EAGLE_CONFIG_IDS, TOP_LEVEL_IDS)}


def id_paths(trainer_format: Eagle3Format) -> tuple[ConfigPath, ...]:
    """Return every key that can list layer ids in this format: first the engines' keys, then the trainers'."""
    return (EAGLE_CONFIG_IDS, TOP_LEVEL_IDS, *trainer_id_offsets(trainer_format))
