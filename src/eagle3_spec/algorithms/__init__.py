"""The drafting algorithms that eagle3-spec supports. Each one has its own package."""

from collections.abc import Mapping
from typing import Any

from eagle3_spec.algorithms.base import Algorithm
from eagle3_spec.algorithms.dflash.algorithm import DFLASH, DSPARK
from eagle3_spec.algorithms.eagle3.algorithm import EAGLE3
from eagle3_spec.algorithms.eagle3.identity import other_model_kind
from eagle3_spec.spec.config.gguf import ARCHITECTURE, Architecture
from eagle3_spec.spec.tensors.packed import Tensors

ALGORITHMS: list[Algorithm] = [DSPARK, DFLASH, EAGLE3]
"""The first algorithm that matches a draft is used. EAGLE-3 is last, because it accepts the most kinds of config."""
DEFAULT_ALGORITHM: Algorithm = EAGLE3
"""The default of `init`. Its rules also check files that match no algorithm."""


def algorithm_named(name: str | None) -> Algorithm:
    """Return the algorithm with this name. A result that was stored without a name is about the default algorithm."""
    return next((algorithm for algorithm in ALGORITHMS if algorithm.name == name), DEFAULT_ALGORITHM)


def find_algorithm(config: dict[str, Any], tensors: Tensors) -> Algorithm | None:
    return next((algorithm for algorithm in ALGORITHMS if algorithm.matches(config, tensors)), None)


def describe_other_model(config: dict[str, Any], tensors: Tensors) -> str | None:
    """Describe the kind of model that the files seem to be, or return None if they are a supported draft."""
    return None if find_algorithm(config, tensors) else other_model_kind(config, tensors)


def is_draft_name(stored: str) -> bool:
    """Return whether a draft of any algorithm could have a tensor with this name."""
    return any(algorithm.names.is_known(stored) for algorithm in ALGORITHMS)


def gguf_architecture(metadata: Mapping[str, Any]) -> Architecture | None:
    """Return the draft architecture that a GGUF's metadata names, or None for any other model."""
    known = (algorithm.gguf for algorithm in ALGORITHMS if algorithm.gguf)
    return next((architecture for architecture in known if architecture.name == metadata.get(ARCHITECTURE)), None)


def format_label(name: str) -> str:
    """Return the display name of a trainer format, such as "TorchSpec config"."""
    for algorithm in reversed(ALGORITHMS):
        for trainer_format in algorithm.formats:
            if trainer_format.name == name:
                return f"{trainer_format.title} {trainer_format.config_noun}"
    return f"{name} config"
