"""transformers' config classes, which fill in whatever a config leaves out."""

from typing import Any

from eagle3_spec.facts.releases import read_facts


def is_built_in(model_type: object) -> bool:
    """Whether the engines' transformers has a config class for it, so that no code of the model's own is needed."""
    facts = read_facts("transformers")
    return str(model_type) in facts["defaults"] and model_type not in facts["newer_than_sglangs"]


def can_vllm_open(model_type: str) -> bool:
    """Whether the newest transformers, or else the newest vLLM, has a config class for it."""
    return any(model_type in read_facts("transformers")[key] for key in ("defaults", "added_by_vllm"))


def class_defaults(model_type: object) -> dict[str, Any]:
    """The sizes that its class fixes. For a multimodal type, those of its language model."""
    facts = read_facts("transformers")
    found = facts["defaults"].get(facts["aliases"].get(str(model_type), str(model_type)), {})
    return class_defaults(found["text_type"]) if "text_type" in found else dict(found)
