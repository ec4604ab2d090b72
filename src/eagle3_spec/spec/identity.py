"""Tell an EAGLE-3 draft from its look-alikes."""

import re
from collections.abc import Mapping
from typing import Any

from eagle3_spec.spec.config import gguf
from eagle3_spec.spec.config.dialects import class_name
from eagle3_spec.spec.config.speculators import is_speculators
from eagle3_spec.spec.tensors.names import layer_of, split_name
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.wording import show

Tensors = Mapping[str, StoredTensor]

_FULL_MODEL = "a full model, such as the target"
_EAGLE_1 = "an EAGLE-1 or EAGLE-2 draft"
BY_NAME = {
    "medusa": "a set of Medusa heads",
    "dspark": "a DSpark draft",
    "dflash": "a DFlash draft",
    "mtp|nextn": "a multi-token prediction (MTP) head",
    "eagle[4-9]": "a draft of a later EAGLE generation",
    "mlp_?speculator|^mlp$": "an MLP speculator",
}
BY_KEY = {"medusa_num_heads": "medusa", "markov_rank": "dspark", "dflash_config": "dflash"}
EAGLE_3_KEYS = ("draft_vocab_size", "eagle_config", "eagle_aux_hidden_state_layer_ids")


def other_model_kind(config: dict[str, Any], tensors: Tensors) -> str | None:
    """What the files seem to be, or None if they are an EAGLE-3 draft."""
    if (architecture := config.get(gguf.ARCHITECTURE)) is not None:
        return _by_architecture(str(architecture))
    labels = labels_of(config)
    labels += [label for key, label in BY_KEY.items() if config.get(key) and not _claims_eagle3(labels)]
    for pattern, kind in BY_NAME.items():
        if any(re.search(pattern, label) for label in labels):
            return kind
    if config.get("speculators_model_type") == "eagle":
        return _EAGLE_1
    names = {split_name(name).canonical for name in tensors}
    if "hidden_norm.weight" in tensors and "block_size" in config:
        return BY_NAME["dflash"]
    if any(name.endswith("hidden_norm.weight") or name in ("d2t", "t2d") for name in names):
        return None
    claimed = _claims_eagle3(labels) or is_speculators(config) or any(key in config for key in EAGLE_3_KEYS)
    return _by_tensors(names, tensors) or (None if claimed else _by_config(config))


def labels_of(config: dict[str, Any]) -> list[str]:
    labels = [class_name(config), config.get("model_type"), config.get("speculators_model_type")]
    return [label.lower() for label in labels if isinstance(label, str)]


def _by_architecture(name: str) -> str | None:
    if name == gguf.DRAFT_ARCHITECTURE:
        return None
    kinds = (kind for pattern, kind in BY_NAME.items() if re.search(pattern, name))
    return f"{next(kinds, 'another model')} in GGUF, with the architecture {show(name)}"


def _claims_eagle3(labels: list[str]) -> bool:
    return any("eagle3" in label or "peagle" in label for label in labels)


def _by_tensors(names: set[str], tensors: Tensors) -> str | None:
    if any("medusa" in name for name in names):
        return BY_NAME["medusa"]
    if any(name.endswith("eh_proj.weight") for name in names):
        return BY_NAME["mtp|nextn"]
    fc = next((tensor for name, tensor in tensors.items() if split_name(name).canonical == "fc.weight"), None)
    if fc is None:
        return _FULL_MODEL if len({layer_of(name) for name in names} - {None}) > 1 else None
    reads_two_states = len(fc.shape) == 2 and fc.shape[1] == 2 * fc.shape[0]
    return _EAGLE_1 if reads_two_states and "norm.weight" not in names else None


def _by_config(config: dict[str, Any]) -> str:
    inner = config.get("text_config")
    layers = (inner if isinstance(inner, dict) else config).get("num_hidden_layers", config.get("n_layer"))
    if not isinstance(layers, int):
        return "some other JSON file, with no draft's fields in it"
    return _EAGLE_1 if layers == 1 else _FULL_MODEL
