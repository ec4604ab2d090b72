"""The nested config that the speculators library writes."""

from typing import Annotated, Any, Literal

from pydantic import Field

from eagle3_spec.spec.config import fields as f
from eagle3_spec.spec.config.fields import ConfigModel, optional, required
from eagle3_spec.spec.config.models import ConfigV2, DraftFields, LayerConfig

LAYER_KEY = "transformer_layer_config"
VERIFIER_NAME = ("speculators_config", "verifier", "name_or_path")


class Verifier(ConfigModel):
    """The target that the draft was trained for."""

    name_or_path: str | None = optional("The target's Hub id. A local path works on one machine only.")
    architectures: Annotated[list[str], Field(max_length=16)] | None = optional("The target's model classes.")


class ProposalMethod(ConfigModel):
    """One way of drafting."""

    proposal_type: str = optional("The method's name.", "greedy")
    speculative_tokens: f.Size = required("The tokens drafted in each round.")


class SpeculatorsSettings(ConfigModel):
    """The `speculators_config` object."""

    algorithm: str = optional("The drafting algorithm.", "eagle3")
    proposal_methods: Annotated[list[ProposalMethod], Field(max_length=64)] = required(
        "The ways of drafting. vLLM takes the first."
    )
    default_proposal_method: str = optional("The proposal_type to use by default.", "greedy")
    verifier: Verifier = required("The target model.")


class SpeculatorsConfig(DraftFields):
    """An EAGLE-3 draft's config.json in the speculators layout."""

    architectures: f.Names = optional("The class name. vLLM ignores it.", ["Eagle3DraftModel"])
    speculators_model_type: Literal["eagle3"] = required("The kind of draft.")
    speculators_version: str | None = optional("The release of speculators that wrote the file.")
    speculators_config: SpeculatorsSettings = required("The drafting methods and the target.")
    transformer_layer_config: LayerConfig = required("The Llama fields of the draft's layers.")
    draft_vocab_size: f.Size | None = optional("The rows of the head. Null means vocab_size.", 32000)
    dtype: f.Dtype | None = optional("The type of the weights. It wins over torch_dtype.")
    torch_dtype: f.Dtype | None = optional("The older spelling of dtype.")
    embed_requires_grad: bool = optional("The embedding table was trained, not copied.", False)

    def flattened(self) -> ConfigV2:
        """The same settings in the flat layout."""
        layer = self.transformer_layer_config
        values: dict[str, Any] = layer.model_dump(exclude_unset=True) | {"model_type": layer.model_type}
        values |= self.model_dump(include=set(TOP_LEVEL_KEYS), exclude_unset=True, exclude_none=True)
        values |= {"architectures": self.architectures, "draft_vocab_size": self.draft_vocab_size}
        return ConfigV2.model_validate(values)


TOP_LEVEL_KEYS = (*DraftFields.model_fields, "architectures", "dtype", "torch_dtype")


def is_speculators(data: dict[str, Any]) -> bool:
    """A flat config may keep speculators_config as a record, so its own hidden_size decides."""
    marked = any(key in data for key in (LAYER_KEY, "speculators_config", "speculators_model_type"))
    return marked and not ("hidden_size" in data and "model_type" in data)
