"""Contract v2. The models own every single-field constraint; rules own those across fields."""

from typing import Any

from eagle3_spec.spec.config import fields as f
from eagle3_spec.spec.config.fields import ConfigModel, optional, required, setting

# For each kind of layer, the class name that the most engines accept.
DRAFT_MODEL_TYPES = ["llama", "llama4_text", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe"]
DRAFT_MODEL_TYPES += ["deepseek_v2", "deepseek_v3", "kimi_k2"]
"""The values of model_type that drafts are known to load under."""
PORTABLE_CLASSES = {
    "llama": "LlamaForCausalLMEagle3",
    "qwen3": "Eagle3Qwen3ForCausalLM",
    "mla": "Eagle3DeepseekV2ForCausalLM",
}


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


class EagleConfig(ConfigModel):
    """The `eagle_config` object."""

    eagle_aux_hidden_state_layer_ids: f.LayerIds | None = optional(
        "The target layers whose states feed the draft, as SGLang reads them: mostly by a layer's output."
    )
    use_aux_hidden_state: bool = setting(
        "use_aux_hidden_state", "False: the draft reads one final state, and has no fc."
    )
    norm_before_fc: bool | None = optional("As the top-level flag, over which it wins.")
    num_aux_hidden_states: f.AuxCount | None = optional("A copy of the top-level field. No engine reads it.")
    target_hidden_size: f.Size | None = optional("A copy of the top-level field. No engine reads it.")
    parallel_draft_step: f.Count | None = optional("ModelOpt: above 1, the draft is a parallel drafter.")


class CommonFields(ConfigModel):
    """The Llama fields that every contract version has alike. A new key belongs to a version's own model."""

    model_type: str = optional("The transformers config class. Every engine accepts llama.", "llama")
    hidden_size: f.Size = required("The width of the draft's residual stream.")
    intermediate_size: f.Size = required("The width of the MLP.")
    num_attention_heads: f.Size = required("The query heads.")
    num_key_value_heads: f.Size | None = optional("The key/value heads. Defaults to num_attention_heads.")
    head_dim: f.Size | None = optional("The width of a head. Defaults to hidden_size // num_attention_heads.")
    vocab_size: f.Size = required("The target's vocabulary, in which the draft reads its input.")
    rms_norm_eps: f.Share = setting("rms_norm_eps", "The epsilon of every norm.")
    max_position_embeddings: f.Size = setting("max_position_embeddings", "The longest context that the draft declares.")
    rope_theta: f.Base | None = optional("The RoPE base in the older spelling. Defaults to 10000.")
    rope_scaling: RopeConfig | None = optional("The older RoPE object. If set, it hides rope_parameters.")
    rope_parameters: RopeConfig | None = optional("The RoPE object of transformers 5, base included.")
    partial_rotary_factor: f.Share | None = optional("The share of each head's channels that rotates.")
    original_max_position_embeddings: f.Size | None = optional("Wins over that key in the RoPE object.")
    attention_bias: bool = setting("attention_bias", "The attention projections have biases.")
    mlp_bias: bool = setting("mlp_bias", "The MLP projections have biases.")
    tie_word_embeddings: bool = setting("tie_word_embeddings", "True makes SGLang use the embedding table as the head.")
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
    hidden_act: f.Activation = setting("hidden_act", "The MLP's activation. The engines serve only silu.")
    layer_types: f.LayerTypes | None = optional("The kind of attention in each layer.")
    use_sliding_window: bool | None = optional("Without layer_types, true makes the layers slide.")
    use_qk_norm: bool | None = optional("Each query and key head is normalised, as in Qwen3.")


class DraftFields(ConfigModel):
    """The EAGLE-3 fields that stand at the top level in every layout."""

    draft_vocab_size: f.Size | None = optional("The rows of the head. Absent or null means vocab_size.")
    target_hidden_size: f.Size | None = optional("The width of one target state. Defaults to hidden_size.")
    eagle_aux_hidden_state_layer_ids: f.LayerIds | None = optional(
        "The target layers whose states feed the draft, as vLLM reads them: by a layer's input."
    )
    fc_norm: bool | None = setting("fc_norm", "EAGLE-3.1: each aux state has its own norm before fc.")
    norm_before_fc: bool | None = setting("norm_before_fc", "One norm, input_norm, covers the joined aux states.")
    norm_output: bool | None = setting("norm_output", "EAGLE-3.1: the next step gets the state after the norm.")
    norm_before_residual: bool | None = setting(
        "norm_before_residual", "The first residual is taken after hidden_norm."
    )
    quantization_config: dict[str, Any] | None = optional("How the draft's own weights are quantised.")


class ConfigV2(DraftFields, LayerConfig):
    """An EAGLE-3 draft's config.json: v1, plus extra norms, more layers or aux states, other attention."""

    architectures: f.Names = required("The model class. Every engine accepts LlamaForCausalLMEagle3.")
    model_type: str = required("The transformers config class. Every engine accepts llama.")
    eagle_config: EagleConfig | None = optional("The EAGLE settings that SGLang reads.")
    num_aux_hidden_states: f.AuxCount | None = optional("How many states fc reads. Else one per id, else 3.")
    aux_hidden_states_layer_ids: f.LayerIds | None = optional(
        "AngelSlim's aux ids, by a layer's output. No engine reads them."
    )
    use_aux_norm: bool | None = setting("fc_norm", "The older spelling of fc_norm. Only SGLang reads it.")
    bias: bool | None = setting("bias", "fc has a bias, and o_proj may have one.")
    target_model_type: str | None = optional("The target's model_type, for the record. No engine reads it.")
    step_num: f.Size | None = optional("The draft steps in training, for the record. No engine reads it.")
