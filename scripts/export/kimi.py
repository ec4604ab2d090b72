"""The profile of the reference draft, AQ-MedAI/Kimi-K2-Instruct-eagle3."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from eagle3_spec.spec.config import fields as f
from eagle3_spec.spec.config.fields import ConfigModel, optional, required

# The published figure, not one that this package derived: the tensor table is held against it.
_PUBLISHED: dict[str, Any] = {"x-profile-version": 1, "x-parameters": {"total": 1_191_144_704}}


def _exactly(*items: Any) -> Any:
    return Field(json_schema_extra={"const": list(items)})


class KimiEagleConfig(ConfigModel):
    """The `eagle_config` object of the Kimi-K2 draft."""

    eagle_aux_hidden_state_layer_ids: Annotated[list[int], _exactly(2, 30, 58)] = required(
        "The target's states after 2, 30 and 58 of its 61 layers."
    )
    use_aux_hidden_state: f.On = optional("The draft reads those states through fc.", True)


class KimiK2Instruct(ConfigModel):
    """The EAGLE-3 draft for Kimi-K2-Instruct. The RoPE base, the epsilon and the token ids are left free."""

    model_config = ConfigDict(json_schema_extra=_PUBLISHED)

    architectures: Annotated[list[str], _exactly("LlamaForCausalLMEagle3")] = required("The model class.")
    num_hidden_layers: Literal[1] = required("One decoder layer.")
    hidden_size: Literal[7168] = required("The target's width.")
    intermediate_size: Literal[18432] = required("The width of the MLP.")
    num_attention_heads: Literal[64] = required("The query heads.")
    num_key_value_heads: Literal[64] = optional("As many key/value heads as query heads.", 64)
    head_dim: Literal[128] = required("It must be stated: the default would be 7168 / 64 = 112.")
    vocab_size: Literal[163840] = required("The target's vocabulary.")
    draft_vocab_size: Literal[32000] = required("The rows of the head.")
    eagle_config: KimiEagleConfig = required("The aux layers.")
    model_type: str = optional("Free. synth writes the default.", "llama")
    dtype: f.Dtype | None = optional("Free. synth writes the default.", "bfloat16")
    rope_theta: f.Base | None = optional("Free. synth writes the default.", 1_000_000.0)
    max_position_embeddings: f.Size = optional("Free. synth writes the default.", 131_072)
    tie_word_embeddings: bool = optional("Free. synth writes the default.", False)
