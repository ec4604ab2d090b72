"""Derive the defaults of transformers' config classes, which an engine uses for any key that a config omits."""

import inspect
import re
from pathlib import Path

from derive.wheels import source_of

_KEYS = ("num_hidden_layers", "hidden_size", "vocab_size", "num_attention_heads", "num_key_value_heads", "head_dim")
_KEYS += ("max_position_embeddings", "kv_lora_rank")


def config_defaults(sglang: Path, vllm: Path) -> dict:
    """Return the content of facts/transformers.json, given the source folders of the newest SGLang and vLLM.

    Every model_type is listed, even without defaults, because a type that transformers lacks needs --trust-remote-code.
    """
    import transformers  # slow to import, and only this step needs it

    classes = {name: transformers.CONFIG_MAPPING[name] for name in sorted(transformers.CONFIG_MAPPING.keys())}
    source = (vllm / "vllm/transformers_utils/config.py").read_text()
    vllm_configs = re.findall(r'^    (?:\*\*\{")?([\w-]+)(?:=|": )"(\w+)"\}?,', source, re.MULTILINE)
    by_class = {config.__name__: config.model_type for config in classes.values()}
    return {
        "version": transformers.__version__,
        "aliases": {
            name: by_class[config] for name, config in vllm_configs if config in by_class and name not in classes
        },
        "added_by_vllm": sorted(name for name, _ in vllm_configs if name not in classes),
        "newer_than_sglangs": _missing_from_pinned(sglang, classes),
        "defaults": {name: _defaults(config) for name, config in classes.items()},
    }


def _missing_from_pinned(sglang: Path, model_types) -> list[str]:
    """Return the model types that are missing from the older transformers release that SGLang pins."""
    pinned = re.search(r"transformers==(\S+)", next(sglang.glob("*/METADATA")).read_text())[1]
    folder = source_of("transformers", pinned) / "transformers/models/auto"
    source = "".join((folder / name).read_text() for name in ("auto_mappings.py", "configuration_auto.py"))
    return [name for name in model_types if f'"{name}"' not in source]


def _defaults(config: type) -> dict:
    """Return a config class's constant default sizes. A size that is computed from another size is left out."""
    if "text_config" in config.sub_configs:
        text_config = config.sub_configs["text_config"]
        return {"text_type": text_config.model_type} if getattr(text_config, "model_type", None) else {}
    defaults = {name: parameter.default for name, parameter in inspect.signature(config.__init__).parameters.items()}
    sizes = {key: defaults[key] for key in _KEYS if type(defaults.get(key)) is int}
    is_rotary_decoder = "vocab_size" in sizes and "rope_parameters" in defaults
    return sizes if is_rotary_decoder else {}
