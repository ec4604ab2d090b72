"""The config fields that all algorithms share.

The models check each field on its own. Rules check the constraints that involve several fields.
"""

from typing import Any

from eagle3_spec.spec.config import fields as f
from eagle3_spec.spec.config.fields import ConfigModel, optional, required
from eagle3_spec.spec.settings import DEFAULT_CONTEXT, DecoderSettings

DRAFT_MODEL_TYPES = ["llama", "llama4_text", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe"]
DRAFT_MODEL_TYPES += ["deepseek_v2", "deepseek_v3", "kimi_k2"]
"""The values of model_type that drafts are known to load under."""


class RopeConfig(ConfigModel):
    """Rotary position settings, under `rope_parameters` or `rope_scaling`."""

    rope_type: f.RopeType = optional("How the frequencies are scaled.", "default")
    type: f.RopeType = optional("The older spelling of rope_type.", "default")
    rope_theta: f.Base | None = optional("The base. It wins over the top-level rope_theta.")
    partial_rotary_factor: f.Share | None = optional("The share of each head's channels that rotates.")
    factor: f.Positive | None = optional("The context extension. Needed by linear, dynamic, llama3 and yarn.")
    original_max_position_embeddings: f.Positive | None = optional(
        "The context before the extension. Defaults to max_position_embeddings."
    )
    low_freq_factor: f.Positive | None = optional("llama3: below this many turns, a channel is fully scaled.")
    high_freq_factor: f.Positive | None = optional("llama3: above this many turns, a channel is not scaled.")
    beta_fast: f.NonNegative | None = optional("yarn: the turns at which scaling starts. Defaults to 32.")
    beta_slow: f.NonNegative | None = optional("yarn: the turns at which scaling is full. Defaults to 1.")
    mscale: f.NonNegative | None = optional("yarn: the weight in the amplitude's numerator.")
    mscale_all_dim: f.NonNegative | None = optional("yarn: the weight in the amplitude's denominator.")
    attention_factor: f.Positive | None = optional("yarn and longrope: the amplitude, given outright.")
    truncate: bool = optional("yarn: round the ends of the ramp to whole channels.", True)
    alpha: f.Positive | None = optional("dynamic: a fixed stretch of the base, whatever the length.")
    short_factor: f.Factors | None = optional("longrope: a divisor per frequency in the original context.")
    long_factor: f.Factors | None = optional("longrope: a divisor per frequency beyond it.")
    mrope_section: f.Sections | None = optional("Frequencies for time, height and width. No effect on text.")


class CommonFields(ConfigModel):
    """The Llama fields that every contract version has alike. A new key belongs to a version's own model."""

    model_type: str = optional("The transformers config class. Every engine accepts llama.", "llama")
    hidden_size: f.Size = required("The width of the draft's residual stream.")
    intermediate_size: f.Size = required("The width of the MLP.")
    num_attention_heads: f.Size = required("The query heads.")
    num_key_value_heads: f.Size | None = optional("The key/value heads. Defaults to num_attention_heads.")
    head_dim: f.Size | None = optional("The width of a head. Defaults to hidden_size // num_attention_heads.")
    vocab_size: f.Size = required("The target's vocabulary, in which the draft reads its input.")
    rms_norm_eps: f.Share = optional("The epsilon of every norm.", DecoderSettings.rms_norm_eps)
    max_position_embeddings: f.Size = optional("The longest context that the draft declares.", DEFAULT_CONTEXT)
    rope_theta: f.Base | None = optional("The RoPE base in the older spelling. Defaults to 10000.")
    rope_scaling: RopeConfig | None = optional("The older RoPE object. If set, it hides rope_parameters.")
    rope_parameters: RopeConfig | None = optional("The RoPE object of transformers 5, base included.")
    partial_rotary_factor: f.Share | None = optional("The share of each head's channels that rotates.")
    original_max_position_embeddings: f.Size | None = optional("Wins over that key in the RoPE object.")
    attention_bias: bool = optional("The attention projections have biases.", DecoderSettings.attention_bias)
    mlp_bias: bool = optional("The MLP projections have biases.", DecoderSettings.mlp_bias)
    tie_word_embeddings: bool = optional(
        "True makes SGLang use the embedding table as the head.", DecoderSettings.tie_word_embeddings
    )
    dtype: f.Dtype | None = optional("The type of the weights. It wins over torch_dtype.")
    torch_dtype: f.Dtype | None = optional("The older spelling of dtype.")
    bos_token_id: f.Integer | None = optional("The target's start token.")
    eos_token_id: f.Integer | f.TokenIds | None = optional("The target's end token, or several.")
    pad_token_id: f.Integer | None = optional("The target's padding token.")
    logit_scale: f.Positive | None = optional("A factor on the logits. Only vLLM applies it.")
    initializer_range: f.Fraction = optional("Training only, but transformers checks it.", 0.02)
    attention_dropout: f.Fraction | None = optional("Training only, but transformers checks it.", 0.0)
    pretraining_tp: f.Count | None = optional("Training only, but transformers checks it.", 1)
    use_cache: bool = optional("Unused by the engines, but transformers checks it.", True)
    sliding_window: f.Count | None = optional("The positions that a sliding layer sees, its own included.")
    max_window_layers: f.Count | None = optional("Qwen types: the layers before the first sliding one.")
    q_lora_rank: f.Size | None = optional("MLA: the width of the query latent. Null: one plain q_proj.", 1536)
    qk_nope_head_dim: f.Size | None = optional("MLA: a head's channels that do not rotate.", 128)
    qk_rope_head_dim: f.Size | None = optional("MLA: a head's channels that rotate.", 64)
    v_head_dim: f.Size | None = optional("MLA: the width of a value head.", 128)


class LayerConfig(CommonFields):
    """The Llama fields, which describe the draft's decoder layers."""

    kv_lora_rank: f.Size | None = optional("MLA: the width of the key/value latent.")
    num_hidden_layers: f.LayerCount = required("The draft's own decoder layers, not the target's.")
    hidden_act: f.Activation = optional(
        "The MLP's activation. The engines serve only silu.", DecoderSettings.hidden_act
    )
    layer_types: f.LayerTypes | None = optional("The kind of attention in each layer.")
    use_sliding_window: bool | None = optional("Without layer_types, true makes the layers slide.")
    use_qk_norm: bool | None = optional("Each query and key head is normalised, as in Qwen3.")


class DraftFields(ConfigModel):
    """The fields that are at the top level of every draft's config, even if the layer's fields are nested."""

    draft_vocab_size: f.Size | None = optional("The rows of the head. Absent or null means vocab_size.")
    target_hidden_size: f.Size | None = optional("The width of one target state. Defaults to hidden_size.")
    quantization_config: dict[str, Any] | None = optional("How the draft's own weights are quantised.")

    def flattened(self) -> "DraftConfig":
        """Return the same settings as a standard config, in which all the layer's fields are at the top level."""
        assert isinstance(self, DraftConfig)
        return self


class DraftConfig(DraftFields, LayerConfig):
    """The shared part of a standard config. Each algorithm adds its own keys in a subclass."""

    architectures: f.Names = required("The model class.")
