"""The config fields that all algorithms share.

The models check each field on its own. Rules check the constraints that involve several fields.
"""

from typing import Any

from eagle3_spec.spec.config import fields as f
from eagle3_spec.spec.config.fields import ConfigModel, optional, required
from eagle3_spec.spec.settings import DEFAULT_CONTEXT, DecoderSettings

DRAFT_MODEL_TYPES = [
    *("llama", "llama4_text", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe"),
    *("deepseek_v2", "deepseek_v3", "kimi_k2"),
]
"""The values of model_type with which the engines are known to load a draft."""
_TRAINING_ONLY = "A setting that only training uses. transformers still checks its value."


class RopeConfig(ConfigModel):
    """The settings of the rotary position embedding (RoPE), in `rope_parameters` or `rope_scaling`."""

    rope_type: f.RopeType = optional("The method that scales the RoPE frequencies.", "default")
    type: f.RopeType = optional("The older name of rope_type.", "default")
    rope_theta: f.RopeBase | None = optional("The RoPE base. It overrides the top-level rope_theta.")
    partial_rotary_factor: f.PositiveFraction | None = optional(
        "The fraction of each attention head's channels that RoPE rotates."
    )
    factor: f.Positive | None = optional(
        "The factor by which the context is extended. The types linear, dynamic, llama3 and yarn require it."
    )
    original_max_position_embeddings: f.Positive | None = optional(
        "The context length before it was extended. Defaults to max_position_embeddings."
    )
    low_freq_factor: f.Positive | None = optional(
        "For llama3: a channel is fully scaled if it rotates fewer times than this over the original context."
    )
    high_freq_factor: f.Positive | None = optional(
        "For llama3: a channel is not scaled if it rotates more times than this over the original context."
    )
    beta_fast: f.NonNegative | None = optional(
        "For yarn: a channel is not scaled if it rotates more times than this over the original context. Defaults to "
        "32."
    )
    beta_slow: f.NonNegative | None = optional(
        "For yarn: a channel is fully scaled if it rotates fewer times than this over the original context. Defaults "
        "to 1."
    )
    mscale: f.NonNegative | None = optional(
        "For yarn: the coefficient in the numerator of the default attention_factor."
    )
    mscale_all_dim: f.NonNegative | None = optional(
        "For yarn: the coefficient in the denominator of the default attention_factor."
    )
    attention_factor: f.Positive | None = optional(
        "For yarn and longrope: the factor on RoPE's cosines and sines. By default it is computed from factor."
    )
    truncate: bool = optional(
        "For yarn: whether the range of partly scaled channels is rounded to whole channels.", True
    )
    alpha: f.Positive | None = optional(
        "For dynamic: a fixed factor that raises the base, whatever the length of the sequence."
    )
    short_factor: f.Factors | None = optional(
        "For longrope: one divisor for each frequency, for sequences that fit in the original context."
    )
    long_factor: f.Factors | None = optional(
        "For longrope: one divisor for each frequency, for sequences longer than the original context."
    )
    mrope_section: f.Sections | None = optional(
        "For multimodal RoPE: the number of frequencies for time, height and width. It has no effect on text."
    )


class CommonFields(ConfigModel):
    """The Llama fields that are the same in every schema version. Add a new key to one version's model instead."""

    model_type: str = optional(
        "The name that selects the config class in transformers. Every engine accepts llama.", "llama"
    )
    hidden_size: f.Size = required("The size of the draft's hidden states.")
    intermediate_size: f.Size = required("The size of the MLP's inner layer.")
    num_attention_heads: f.Size = required("The number of query heads.")
    num_key_value_heads: f.Size | None = optional("The number of key/value heads. Defaults to num_attention_heads.")
    head_dim: f.Size | None = optional(
        "The size of one attention head. Defaults to hidden_size // num_attention_heads."
    )
    vocab_size: f.Size = required("The size of the target's vocabulary, which the draft's input tokens come from.")
    rms_norm_eps: f.PositiveFraction = optional("The epsilon of every RMSNorm.", DecoderSettings.rms_norm_eps)
    max_position_embeddings: f.Size = optional("The draft's maximum context length.", DEFAULT_CONTEXT)
    rope_theta: f.RopeBase | None = optional("The RoPE base, in the key that transformers 4 uses. Defaults to 10000.")
    rope_scaling: RopeConfig | None = optional(
        "The RoPE settings, in the key that transformers 4 uses. If this is set, rope_parameters is ignored."
    )
    rope_parameters: RopeConfig | None = optional(
        "The RoPE settings, including the base, in the key that transformers 5 uses."
    )
    partial_rotary_factor: f.PositiveFraction | None = optional(
        "The fraction of each attention head's channels that RoPE rotates."
    )
    original_max_position_embeddings: f.Size | None = optional(
        "The context length before it was extended. It overrides the same key in rope_scaling or rope_parameters."
    )
    attention_bias: bool = optional("Whether the attention projections have biases.", DecoderSettings.attention_bias)
    mlp_bias: bool = optional("Whether the MLP projections have biases.", DecoderSettings.mlp_bias)
    tie_word_embeddings: bool = optional(
        "If true, SGLang uses the embedding table as lm_head.", DecoderSettings.tie_word_embeddings
    )
    dtype: f.Dtype | None = optional("The data type of the weights. It overrides torch_dtype.")
    torch_dtype: f.Dtype | None = optional("The older name of dtype.")
    bos_token_id: f.Integer | None = optional("The id of the target's beginning-of-sequence token.")
    eos_token_id: f.Integer | f.TokenIds | None = optional(
        "The id of the target's end-of-sequence token, or a list of ids."
    )
    pad_token_id: f.Integer | None = optional("The id of the target's padding token.")
    logit_scale: f.Positive | None = optional("A factor that multiplies the logits. Only vLLM applies it.")
    initializer_range: f.Fraction = optional(_TRAINING_ONLY, 0.02)
    attention_dropout: f.Fraction | None = optional(_TRAINING_ONLY, 0.0)
    pretraining_tp: f.Count | None = optional(_TRAINING_ONLY, 1)
    use_cache: bool = optional("A flag that the engines ignore. transformers still checks its type.", True)
    sliding_window: f.Count | None = optional(
        "The number of positions that a sliding-window layer attends to, including the current one."
    )
    max_window_layers: f.Count | None = optional(
        "For a Qwen model_type: the number of layers before the first sliding-window layer."
    )
    q_lora_rank: f.Size | None = optional(
        "For multi-head latent attention (MLA): the size of the query latent. If null, the layer has a plain q_proj.",
        1536,
    )
    qk_nope_head_dim: f.Size | None = optional(
        "For MLA: the number of channels in a query or key head that RoPE does not rotate.", 128
    )
    qk_rope_head_dim: f.Size | None = optional(
        "For MLA: the number of channels in a query or key head that RoPE rotates.", 64
    )
    v_head_dim: f.Size | None = optional("For MLA: the size of one value head.", 128)


class LayerConfig(CommonFields):
    """The Llama fields, which describe the draft's decoder layers."""

    kv_lora_rank: f.Size | None = optional("For multi-head latent attention (MLA): the size of the key/value latent.")
    num_hidden_layers: f.LayerCount = required("The number of decoder layers in the draft (not in the target).")
    hidden_act: f.Activation = optional(
        "The MLP's activation function. The engines support only silu.", DecoderSettings.hidden_act
    )
    layer_types: f.LayerTypes | None = optional("The type of attention in each layer.")
    use_sliding_window: bool | None = optional("Whether the layers use a sliding window, if layer_types is not set.")
    use_qk_norm: bool | None = optional("Whether each query head and key head is normalised, as in Qwen3.")


class DraftFields(ConfigModel):
    """The fields that are at the top level of every draft's config, even if the layer's fields are nested."""

    draft_vocab_size: f.Size | None = optional(
        "The number of tokens that the draft can propose, which is the number of rows in lm_head. Defaults to "
        "vocab_size."
    )
    target_hidden_size: f.Size | None = optional("The target's hidden size. Defaults to hidden_size.")
    quantization_config: dict[str, Any] | None = optional(
        "The settings with which the draft's own weights were quantised."
    )

    def flattened(self) -> "DraftConfig":
        """Return the same settings as a standard config, in which all the layer's fields are at the top level."""
        assert isinstance(self, DraftConfig)
        return self


class DraftConfig(DraftFields, LayerConfig):
    """The part of a standard config that all algorithms share. Each algorithm adds its keys in a subclass."""

    architectures: f.Names = required("The name of the model class, as a list.")
