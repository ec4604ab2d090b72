"""The models of an EAGLE-3 config: the standard one (schema v2), and the nested one that speculators writes."""

from typing import Annotated, Any, Literal

from pydantic import Field

from eagle3_spec.algorithms.eagle3.spec import Eagle3Settings
from eagle3_spec.spec.config import fields as f
from eagle3_spec.spec.config.fields import ConfigModel, optional, required
from eagle3_spec.spec.config.models import DraftConfig, DraftFields, LayerConfig
from eagle3_spec.spec.config.parse import ParsedConfig

PORTABLE_CLASSES = {
    "llama": "LlamaForCausalLMEagle3",
    "qwen3": "Eagle3Qwen3ForCausalLM",
    "mla": "Eagle3DeepseekV2ForCausalLM",
}


class EagleConfig(ConfigModel):
    """The `eagle_config` object."""

    eagle_aux_hidden_state_layer_ids: f.LayerIds | None = optional(
        "The target layers whose states feed the draft, as SGLang reads them: mostly by a layer's output."
    )
    use_aux_hidden_state: bool = optional(
        "False: the draft reads one final state, and has no fc.", Eagle3Settings.use_aux_hidden_state
    )
    norm_before_fc: bool | None = optional("As the top-level flag, over which it wins.")
    num_aux_hidden_states: f.AuxCount | None = optional("A copy of the top-level field. No engine reads it.")
    target_hidden_size: f.Size | None = optional("A copy of the top-level field. No engine reads it.")
    parallel_draft_step: f.Count | None = optional("ModelOpt: above 1, the draft is a parallel drafter.")


class Eagle3Fields(DraftFields):
    """The EAGLE-3 fields that stand at the top level in every layout."""

    eagle_aux_hidden_state_layer_ids: f.LayerIds | None = optional(
        "The target layers whose states feed the draft, as vLLM reads them: by a layer's input."
    )
    fc_norm: bool | None = optional("EAGLE-3.1: each aux state has its own norm before fc.", Eagle3Settings.fc_norm)
    norm_before_fc: bool | None = optional(
        "One norm, input_norm, covers the joined aux states.", Eagle3Settings.norm_before_fc
    )
    norm_output: bool | None = optional(
        "EAGLE-3.1: the next step gets the state after the norm.", Eagle3Settings.norm_output
    )
    norm_before_residual: bool | None = optional(
        "The first residual is taken after hidden_norm.", Eagle3Settings.norm_before_residual
    )


class ConfigV2(Eagle3Fields, DraftConfig):
    """An EAGLE-3 draft's config.json: v1, plus extra norms, more layers or aux states, other attention."""

    architectures: f.Names = required("The model class. Every engine accepts LlamaForCausalLMEagle3.")
    model_type: str = required("The transformers config class. Every engine accepts llama.")
    eagle_config: EagleConfig | None = optional("The EAGLE settings that SGLang reads.")
    num_aux_hidden_states: f.AuxCount | None = optional("How many states fc reads. Else one per id, else 3.")
    aux_hidden_states_layer_ids: f.LayerIds | None = optional(
        "AngelSlim's aux ids, by a layer's output. No engine reads them."
    )
    use_aux_norm: bool | None = optional("The older spelling of fc_norm. Only SGLang reads it.", Eagle3Settings.fc_norm)
    bias: bool | None = optional("fc has a bias, and o_proj may have one.", Eagle3Settings.bias)
    target_model_type: str | None = optional("The target's model_type, for the record. No engine reads it.")
    step_num: f.Size | None = optional("The draft steps in training, for the record. No engine reads it.")


def standard_config(parsed: ParsedConfig) -> ConfigV2:
    """Narrow the type of `parsed.flat`, in code that runs only for EAGLE-3 drafts."""
    assert isinstance(parsed.flat, ConfigV2)
    return parsed.flat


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


class SpeculatorsConfig(Eagle3Fields):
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


TOP_LEVEL_KEYS = (*Eagle3Fields.model_fields, "architectures", "dtype", "torch_dtype")
