"""The profile of the reference draft, AQ-MedAI/Kimi-K2-Instruct-eagle3."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from eagle3_spec.spec.config import fields as f
from eagle3_spec.spec.config.fields import ConfigModel, optional, required

# The parameter count is the published one. It is not computed here, so that it can test the tensor table.
_PUBLISHED: dict[str, Any] = {"x-profile-version": 1, "x-parameters": {"total": 1_191_144_704}}
_ANY_VALUE = "Any value is allowed. `eagle3-spec synth` writes the default."


def _exactly(*items: Any) -> Any:
    return Field(json_schema_extra={"const": list(items)})


class KimiEagleConfig(ConfigModel):
    """The `eagle_config` object of the Kimi-K2 draft."""

    eagle_aux_hidden_state_layer_ids: Annotated[list[int], _exactly(2, 30, 58)] = required(
        "The draft reads the target's hidden states after 2, 30 and 58 of its 61 layers."
    )
    use_aux_hidden_state: f.AlwaysTrue = optional("The draft reads those hidden states through fc.", True)


class KimiK2Instruct(ConfigModel):
    """The EAGLE-3 draft for Kimi-K2-Instruct. The profile does not pin the RoPE base, the epsilon or the token ids."""

    model_config = ConfigDict(json_schema_extra=_PUBLISHED)

    architectures: Annotated[list[str], _exactly("LlamaForCausalLMEagle3")] = required("The model class.")
    num_hidden_layers: Literal[1] = required("The number of decoder layers in the draft.")
    hidden_size: Literal[7168] = required("The hidden size, which is the same as the target's.")
    intermediate_size: Literal[18432] = required("The size of the MLP's inner layer.")
    num_attention_heads: Literal[64] = required("The number of query heads.")
    num_key_value_heads: Literal[64] = optional(
        "The number of key/value heads, which equals the number of query heads.", 64
    )
    head_dim: Literal[128] = required(
        "The size of one attention head. It is required, because the default would be 7168 / 64 = 112."
    )
    vocab_size: Literal[163840] = required("The size of the target's vocabulary.")
    draft_vocab_size: Literal[32000] = required("The number of tokens that the draft can propose.")
    eagle_config: KimiEagleConfig = required("The settings that select the target layers which the draft reads.")
    model_type: str = optional(_ANY_VALUE, "llama")
    dtype: f.Dtype | None = optional(_ANY_VALUE, "bfloat16")
    rope_theta: f.RopeBase | None = optional(_ANY_VALUE, 1_000_000.0)
    max_position_embeddings: f.Size = optional(_ANY_VALUE, 131_072)
    tie_word_embeddings: bool = optional(_ANY_VALUE, False)
