"""The defaults of transformers' config classes, which an engine uses for each key that a config leaves out."""

import inspect
import re
from pathlib import Path

from wheels import source_of

_KEYS = ("num_hidden_layers", "hidden_size", "vocab_size", "num_attention_heads", "num_key_value_heads", "head_dim")
_KEYS += ("max_position_embeddings", "kv_lora_rank")


def config_defaults(sglang: Path, vllm: Path) -> dict:
    """Every model_type is listed, since one that transformers lacks needs the target's own code."""
    import transformers  # slow, and only this step needs it

    classes = {name: transformers.CONFIG_MAPPING[name] for name in sorted(transformers.CONFIG_MAPPING.keys())}
    source = (vllm / "vllm/transformers_utils/config.py").read_text()
    registry = re.findall(r'^    (?:\*\*\{")?([\w-]+)(?:=|": )"(\w+)"\}?,', source, re.MULTILINE)
    by_class = {config.__name__: config.model_type for config in classes.values()}
    return {
        "version": transformers.__version__,
        "aliases": {name: by_class[config] for name, config in registry if config in by_class and name not in classes},
        "added_by_vllm": sorted(name for name, _ in registry if name not in classes),
        "newer_than_sglangs": _missing_from_pinned(sglang, classes),
        "defaults": {name: _defaults(config) for name, config in classes.items()},
    }


def _missing_from_pinned(sglang: Path, names) -> list[str]:
    """SGLang pins an older transformers, for which these types still need the target's own code."""
    pinned = re.search(r"transformers==(\S+)", next(sglang.glob("*/METADATA")).read_text())[1]
    folder = source_of("transformers", pinned) / "transformers/models/auto"
    source = "".join((folder / name).read_text() for name in ("auto_mappings.py", "configuration_auto.py"))
    return [name for name in names if f'"{name}"' not in source]


def _defaults(config: type) -> dict:
    """Only the fixed ones. A size that derives from another is None in the signature."""
    if "text_config" in config.sub_configs:
        text = config.sub_configs["text_config"]
        return {"text_type": text.model_type} if getattr(text, "model_type", None) else {}
    given = {name: item.default for name, item in inspect.signature(config.__init__).parameters.items()}
    found = {key: given[key] for key in _KEYS if type(given.get(key)) is int}
    is_rotary_decoder = "vocab_size" in found and "rope_parameters" in given
    return found if is_rotary_decoder else {}
