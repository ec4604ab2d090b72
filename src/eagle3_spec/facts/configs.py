"""transformers' config classes, which fill in whatever a config leaves out."""

from typing import Any

from eagle3_spec.facts.releases import read_facts


def is_built_in(model_type: object) -> bool:
    """Whether transformers has a config class for it, so that no code of the model's own is needed."""
    return str(model_type) in read_facts("transformers")["defaults"]


def is_added_by_vllm(model_type: str) -> bool:
    """Whether the newest vLLM brings the config class that transformers lacks."""
    return model_type in read_facts("transformers")["added_by_vllm"]


def class_defaults(model_type: object) -> dict[str, Any]:
    """The sizes that its class fixes. For a multimodal type, those of its language model."""
    facts = read_facts("transformers")
    found = facts["defaults"].get(facts["aliases"].get(str(model_type), str(model_type)), {})
    return class_defaults(found["text_type"]) if "text_type" in found else dict(found)
