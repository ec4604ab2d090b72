"""The drafting algorithms, each in a package of its own."""

from collections.abc import Mapping
from typing import Any

from eagle3_spec.algorithms.base import Algorithm
from eagle3_spec.algorithms.eagle3.algorithm import EAGLE3
from eagle3_spec.algorithms.eagle3.identity import other_model_kind
from eagle3_spec.spec.config.gguf import ARCHITECTURE, Architecture
from eagle3_spec.spec.tensors.packed import Tensors

ALGORITHMS: list[Algorithm] = [EAGLE3]
DEFAULT_ALGORITHM: Algorithm = EAGLE3
"""The algorithm that `init` writes for, and whose rules report on files that no algorithm matches."""


def find_algorithm(config: dict[str, Any], tensors: Tensors) -> Algorithm | None:
    return next((algorithm for algorithm in ALGORITHMS if algorithm.matches(config, tensors)), None)


def describe_other_model(config: dict[str, Any], tensors: Tensors) -> str | None:
    """Say what the files seem to be, if no algorithm matches them."""
    return None if find_algorithm(config, tensors) else other_model_kind(config, tensors)


def is_draft_name(stored: str) -> bool:
    """Return whether a draft of any algorithm could have a tensor of this name."""
    return any(algorithm.names.is_known(stored) for algorithm in ALGORITHMS)


def gguf_architecture(metadata: Mapping[str, Any]) -> Architecture | None:
    """Return the draft architecture that a GGUF's metadata names, or None for any other model."""
    known = (algorithm.gguf for algorithm in ALGORITHMS if algorithm.gguf)
    return next((architecture for architecture in known if architecture.name == metadata.get(ARCHITECTURE)), None)


def format_label(name: str) -> str:
    """Return the words for a report's `dialect`."""
    formats = (item for algorithm in ALGORITHMS for item in algorithm.formats)
    return next((item.label for item in formats if item.name == name and item.label), f"{name} dialect")
