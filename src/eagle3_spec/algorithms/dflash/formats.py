"""The formats in which trainers write a DFlash or DSpark draft.

The class name alone does not show the format. For example, SpecForge and speculators both write DFlashDraftModel.
"""

from typing import Any

from eagle3_spec.algorithms.dflash.config import (
    TOP_LEVEL_KEYS,
    BlockConfig,
    SpeculatorsBlockConfig,
    TransformersConfig,
)
from eagle3_spec.algorithms.dflash.identity import DEEPSPEC_CLASS, TRANSFORMERS_TYPE
from eagle3_spec.algorithms.dflash.spec import NESTED_IDS, SPECULATORS_IDS, TOP_LEVEL_IDS
from eagle3_spec.spec.config.formats import AnyMark, Mark, TrainerFormat, is_speculators

SPECULATORS = TrainerFormat(
    "speculators",
    "speculators",
    is_speculators,
    SpeculatorsBlockConfig,
    SPECULATORS_IDS,
    top_level_keys=TOP_LEVEL_KEYS,
    class_key="speculators_model_type",
)
TRANSFORMERS = TrainerFormat(
    "transformers",
    "transformers",
    lambda config: config.get("model_type") == TRANSFORMERS_TYPE,
    TransformersConfig,
    TOP_LEVEL_IDS,
)
DEEPSPEC = TrainerFormat(
    "deepspec", "DeepSpec", AnyMark(Mark(class_is=DEEPSPEC_CLASS, keys=("num_anchors",))), BlockConfig, TOP_LEVEL_IDS
)
STANDARD = TrainerFormat("specforge", "standard", lambda config: True, BlockConfig, NESTED_IDS)

# The first format that matches a config is used. The last one matches every config.
FORMATS = [SPECULATORS, TRANSFORMERS, DEEPSPEC, STANDARD]


def format_of(config: dict[str, Any]) -> TrainerFormat:
    return next(trainer_format for trainer_format in FORMATS if trainer_format.matches(config))
