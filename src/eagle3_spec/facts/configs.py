"""Facts about transformers' config classes, which supply a default for each key that a config leaves out."""

from typing import Any

from eagle3_spec.facts.releases import read_facts


def is_built_in(model_type: object) -> bool:
    """Return whether the engines' version of transformers supports this model type without remote code."""
    facts = read_facts("transformers")
    return str(model_type) in facts["defaults"] and model_type not in facts["newer_than_sglangs"]


def can_vllm_open(model_type: str) -> bool:
    """Return whether the newest transformers or the newest vLLM has a config class for this model type."""
    return any(model_type in read_facts("transformers")[key] for key in ("defaults", "added_by_vllm"))


def class_defaults(model_type: object) -> dict[str, Any]:
    """Return the default sizes of a model type's config class. For a multimodal type, return its language model's."""
    facts = read_facts("transformers")
    defaults = facts["defaults"].get(facts["aliases"].get(str(model_type), str(model_type)), {})
    return class_defaults(defaults["text_type"]) if "text_type" in defaults else dict(defaults)
