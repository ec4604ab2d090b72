"""The trainers that `init` writes for: what each can build, and the layout of config that it reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from eagle3_spec.checkpoint.target import Target
from eagle3_spec.spec.config.models import PORTABLE_CLASSES
from eagle3_spec.spec.config.speculators import LAYER_KEY, TOP_LEVEL_KEYS

Config = dict[str, Any]


@dataclass(frozen=True)
class Trainer:
    title: str
    options: tuple[str, ...]
    """The settings beyond the classic draft that it trains as the engines serve them."""
    sglang: str | None
    """The release of SGLang that it captures the target's states with, and that therefore numbers its taps."""
    tap_count: int | None
    """The only number of taps that it can train on, if it has one."""
    layout: Callable[[Config, Target], Config]


def _flat(values: Config, target: Target) -> Config:
    return {"architectures": [PORTABLE_CLASSES["llama"]], "model_type": "llama"} | values


def _nested(values: Config, target: Target) -> Config:
    layer = {key: value for key, value in values.items() if key not in TOP_LEVEL_KEYS}
    # vLLM and speculators have different defaults for norm_before_residual, so it is always stated.
    top = {"norm_before_residual": False} | {key: value for key, value in values.items() if key in TOP_LEVEL_KEYS}
    hub = target.location.hub
    name = hub.repo if hub and not hub.file else None  # a subfolder has no Hub id
    verifier = {"architectures": [target.spec.architecture], "name_or_path": name}
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": verifier,
        },
        **top,
        "tie_word_embeddings": False,
        LAYER_KEY: {"model_type": "llama"} | layer,
    }


# SpecForge's norm_output is another setting than the engines' one of that name.
TRAINERS = {
    "specforge": Trainer("SpecForge", ("fc_norm",), "0.5.14", 3, _flat),
    "speculators": Trainer(
        "speculators",
        ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output", "num_hidden_layers"),
        None,
        None,
        _nested,
    ),
}
