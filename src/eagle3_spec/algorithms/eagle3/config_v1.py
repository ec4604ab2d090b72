"""Contract v1, which allows only a plain one-layer Llama draft.

v1 is released and must not gain keys, so its models do not inherit from those of v2.
"""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field

from eagle3_spec.algorithms.eagle3.config import ConfigV2, EagleConfig
from eagle3_spec.spec.config import fields as f
from eagle3_spec.spec.config.fields import ConfigModel, description_of, optional, required
from eagle3_spec.spec.config.models import CommonFields

if TYPE_CHECKING:
    from eagle3_spec.checkpoint.draft import Checkpoint

_ONLY_IN_V2 = "A setting that only contract v2 supports."
# The class names that trainers and engines use for a draft with a plain Llama layer.
_LLAMA_CLASS_PATTERN = r"^([A-Za-z0-9]*[Ll]ama[Ff]or|(Eagle3)?(Qwen2|Qwen2_5vl|Qwen3vl|MiniMaxM2)For)CausalLM(Eagle3)?$"


def _check_class(name: str) -> str:
    if not re.fullmatch(_LLAMA_CLASS_PATTERN, name):
        # The message completes the sentence "The value should be ...".
        raise ValueError("a class with a plain Llama layer, such as LlamaForCausalLMEagle3")
    return name


_LlamaClass = Annotated[str, Field(json_schema_extra={"pattern": _LLAMA_CLASS_PATTERN}), AfterValidator(_check_class)]
_LlamaClasses = Annotated[list[_LlamaClass], Field(min_length=1, max_length=16)]


class EagleConfigV1(ConfigModel):
    """The `eagle_config` object under contract v1."""

    eagle_aux_hidden_state_layer_ids: f.ThreeLayerIds | None = optional(
        description_of(EagleConfig, "eagle_aux_hidden_state_layer_ids")
    )
    use_aux_hidden_state: f.AlwaysTrue = optional(
        "Whether the draft reads aux hidden states through fc. v1 requires that it does.", True
    )
    num_aux_hidden_states: f.Three | None = optional(description_of(EagleConfig, "num_aux_hidden_states"))
    target_hidden_size: f.Size | None = optional(description_of(EagleConfig, "target_hidden_size"))
    norm_before_fc: f.AlwaysFalse | None = optional(_ONLY_IN_V2)
    parallel_draft_step: f.AtMostOne | None = optional(description_of(EagleConfig, "parallel_draft_step"))


class ConfigV1(CommonFields):
    """The config.json of a plain EAGLE-3 draft: one Llama layer, three aux hidden states and no extra norms."""

    architectures: _LlamaClasses = required(description_of(ConfigV2, "architectures"))
    model_type: str = required(description_of(ConfigV2, "model_type"))
    num_hidden_layers: f.One = required(description_of(ConfigV2, "num_hidden_layers"))
    hidden_act: Literal["silu"] = optional(description_of(ConfigV2, "hidden_act"), "silu")
    layer_types: f.FullLayerTypes | None = optional(
        "The type of attention in the layer. v1 does not allow a sliding window."
    )
    draft_vocab_size: f.Size | None = optional(description_of(ConfigV2, "draft_vocab_size"))
    target_hidden_size: f.Size | None = optional(description_of(ConfigV2, "target_hidden_size"))
    eagle_config: EagleConfigV1 | None = optional(description_of(ConfigV2, "eagle_config"))
    num_aux_hidden_states: f.Three | None = optional("The number of aux hidden states that fc combines.")
    aux_hidden_states_layer_ids: f.ThreeLayerIds | None = optional(
        description_of(ConfigV2, "aux_hidden_states_layer_ids")
    )
    bias: bool | None = optional(description_of(ConfigV2, "bias"), False)
    quantization_config: dict[str, Any] | None = optional(description_of(ConfigV2, "quantization_config"))
    target_model_type: str | None = optional(description_of(ConfigV2, "target_model_type"))
    step_num: f.Size | None = optional(description_of(ConfigV2, "step_num"))
    parallel_drafting: f.AlwaysFalse | None = optional(
        "Whether the draft proposes several tokens in one step (P-EAGLE). v1 does not allow this."
    )
    eagle_aux_hidden_state_layer_ids: None = optional(_ONLY_IN_V2)
    fc_norm: f.AlwaysFalse | None = optional(_ONLY_IN_V2, False)
    use_aux_norm: f.AlwaysFalse | None = optional(_ONLY_IN_V2, False)
    norm_before_fc: f.AlwaysFalse | None = optional(_ONLY_IN_V2, False)
    norm_output: f.AlwaysFalse | None = optional(_ONLY_IN_V2, False)
    norm_before_residual: f.AlwaysFalse | None = optional(_ONLY_IN_V2, False)
    use_qk_norm: f.AlwaysFalse | None = optional(_ONLY_IN_V2)
    use_sliding_window: f.AlwaysFalse | None = optional(_ONLY_IN_V2)
    kv_lora_rank: None = optional(_ONLY_IN_V2)


def features_beyond_v1(draft: "Checkpoint") -> list[str]:
    """List the draft's features that contract v1 does not allow, including those that only its tensors show."""
    if draft.unsupported_structure:
        return [draft.unsupported_structure]
    features = [row.name for row in draft.from_weights.settings_in_use() if not row.in_contract_v1]
    if draft.from_config.tap_count != 3:
        features.append(f"{draft.from_config.tap_count} aux hidden states")
    return features + draft.unsupported_settings
