"""The models of an EAGLE-3 config: the standard config (schema v2), and the nested config that speculators writes."""

from typing import Any, Literal

from eagle3_spec.algorithms.eagle3.spec import Eagle3Settings
from eagle3_spec.spec.config import fields as f
from eagle3_spec.spec.config.fields import ConfigModel, description_of, optional, required
from eagle3_spec.spec.config.models import DraftConfig, DraftFields, LayerConfig
from eagle3_spec.spec.config.parse import ParsedConfig
from eagle3_spec.spec.config.speculators import SpeculatorsSettings

PORTABLE_CLASSES = {
    "llama": "LlamaForCausalLMEagle3",
    "qwen3": "Eagle3Qwen3ForCausalLM",
    "mla": "Eagle3DeepseekV2ForCausalLM",
}
"""For each kind of layer, the class name that the most engines accept."""


class EagleConfig(ConfigModel):
    """The `eagle_config` object."""

    eagle_aux_hidden_state_layer_ids: f.LayerIds | None = optional(
        "The target layers whose hidden states the draft reads, in SGLang's numbering. For most targets, id i means "
        "the output of layer i, counting from 0."
    )
    use_aux_hidden_state: bool = optional(
        "Whether the draft reads aux hidden states, which come from several layers of the target. If false, the draft "
        "reads only the target's final hidden state and has no fc.",
        Eagle3Settings.use_aux_hidden_state,
    )
    norm_before_fc: bool | None = optional("The same setting as the top-level norm_before_fc, which it overrides.")
    num_aux_hidden_states: f.AuxCount | None = optional(
        "A copy of the top-level num_aux_hidden_states. No engine reads it."
    )
    target_hidden_size: f.Size | None = optional("A copy of the top-level target_hidden_size. No engine reads it.")
    parallel_draft_step: f.Count | None = optional(
        "The number of tokens that a ModelOpt draft proposes in one step. Above 1, the draft uses parallel drafting."
    )


class Eagle3Fields(DraftFields):
    """The EAGLE-3 fields that are at the top level of both a standard config and a speculators config."""

    eagle_aux_hidden_state_layer_ids: f.LayerIds | None = optional(
        "The target layers whose hidden states the draft reads, in vLLM's numbering. Id i means the input of layer i, "
        "counting from 0."
    )
    fc_norm: bool | None = optional(
        "Whether each aux hidden state goes through its own norm before fc, as in EAGLE-3.1.", Eagle3Settings.fc_norm
    )
    norm_before_fc: bool | None = optional(
        "Whether the concatenated aux hidden states go through one norm, input_norm, before fc.",
        Eagle3Settings.norm_before_fc,
    )
    norm_output: bool | None = optional(
        "Whether the next draft step gets the hidden state from after the final norm, as in EAGLE-3.1.",
        Eagle3Settings.norm_output,
    )
    norm_before_residual: bool | None = optional(
        "Whether the first layer's residual connection starts after hidden_norm instead of before it.",
        Eagle3Settings.norm_before_residual,
    )


class ConfigV2(Eagle3Fields, DraftConfig):
    """An EAGLE-3 draft's config.json. v2 extends v1 with extra norms, more layers, more taps and other attention."""

    architectures: f.Names = required(
        "The name of the model class, as a list. Every engine accepts LlamaForCausalLMEagle3."
    )
    model_type: str = required(description_of(LayerConfig, "model_type"))
    eagle_config: EagleConfig | None = optional("The EAGLE settings that SGLang reads.")
    num_aux_hidden_states: f.AuxCount | None = optional(
        "The number of aux hidden states that fc combines. Defaults to the number of layer ids, or to 3 if there are "
        "none."
    )
    aux_hidden_states_layer_ids: f.LayerIds | None = optional(
        "The target layers whose hidden states the draft reads, as AngelSlim lists them. Id i means the output of "
        "layer i, counting from 0. No engine reads this key."
    )
    use_aux_norm: bool | None = optional("The older name of fc_norm. Only SGLang reads it.", Eagle3Settings.fc_norm)
    bias: bool | None = optional("Whether fc has a bias. If true, o_proj may have a bias too.", Eagle3Settings.bias)
    target_model_type: str | None = optional("The target's model_type, for information only. No engine reads it.")
    step_num: f.Size | None = optional(
        "The number of draft steps in training, for information only. No engine reads it."
    )


TOP_LEVEL_KEYS = (*Eagle3Fields.model_fields, "architectures", "dtype", "torch_dtype")
"""The keys that a speculators config has at its top level, instead of in transformer_layer_config."""


class SpeculatorsConfig(Eagle3Fields):
    """An EAGLE-3 draft's config.json in the speculators format."""

    architectures: f.Names = optional("The name of the model class, as a list. vLLM ignores it.", ["Eagle3DraftModel"])
    speculators_model_type: Literal["eagle3"] = required("The drafting algorithm.")
    speculators_version: str | None = optional("The release of speculators that wrote the file.")
    speculators_config: SpeculatorsSettings = required("The proposal methods and the target model.")
    transformer_layer_config: LayerConfig = required("The sizes and settings of the draft's decoder layers.")
    draft_vocab_size: f.Size | None = optional(
        "The number of tokens that the draft can propose, which is the number of rows in lm_head. Null means "
        "vocab_size.",
        32000,
    )
    dtype: f.Dtype | None = optional(description_of(LayerConfig, "dtype"))
    torch_dtype: f.Dtype | None = optional(description_of(LayerConfig, "torch_dtype"))
    embed_requires_grad: bool = optional(
        "Whether the embedding table was trained, instead of being copied from the target.", False
    )

    def flattened(self) -> ConfigV2:
        """Return the same settings as a standard config."""
        layer = self.transformer_layer_config
        values: dict[str, Any] = layer.model_dump(exclude_unset=True) | {"model_type": layer.model_type}
        values |= self.model_dump(include=set(TOP_LEVEL_KEYS), exclude_unset=True, exclude_none=True)
        values |= {"architectures": self.architectures, "draft_vocab_size": self.draft_vocab_size}
        return ConfigV2.model_validate(values)


def standard_config(parsed: ParsedConfig) -> ConfigV2:
    """Return `parsed.flat` with its EAGLE-3 type. Call this only for an EAGLE-3 draft."""
    assert isinstance(parsed.flat, ConfigV2)
    return parsed.flat
