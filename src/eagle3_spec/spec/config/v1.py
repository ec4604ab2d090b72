"""Contract v1. Later versions add their keys in models of their own, so that none reaches this one."""

from typing import Any, Literal

from eagle3_spec.spec.config import fields as f
from eagle3_spec.spec.config.fields import ConfigModel, optional, required
from eagle3_spec.spec.config.models import CommonFields

_LATER = "A feature of contract v2."


class EagleConfigV1(ConfigModel):
    """The `eagle_config` object of a classic draft."""

    eagle_aux_hidden_state_layer_ids: f.ThreeLayerIds | None = optional(
        "The three target layers whose states feed the draft, as SGLang reads them: mostly by a layer's output."
    )
    use_aux_hidden_state: f.On = optional("The draft reads those states through fc.", True)
    num_aux_hidden_states: f.Three | None = optional("A copy of the top-level field. No engine reads it.")
    target_hidden_size: f.Size | None = optional("A copy of the top-level field. No engine reads it.")
    norm_before_fc: f.Off | None = optional(_LATER)
    parallel_draft_step: f.AtMostOne | None = optional("ModelOpt: above 1, the draft is a parallel drafter.")


class ConfigV1(CommonFields):
    """A classic EAGLE-3 draft's config.json: one plain Llama layer, three aux states, no extra norms."""

    architectures: f.ClassicNames = required("The model class. Every engine accepts LlamaForCausalLMEagle3.")
    model_type: str = required("The transformers config class. Every engine accepts llama.")
    num_hidden_layers: f.One = required("The draft's one decoder layer.")
    hidden_act: Literal["silu"] = optional("The MLP's activation.", "silu")
    layer_types: f.FullLayerTypes | None = optional("The layer attends to the whole context.")
    draft_vocab_size: f.Size | None = optional("The rows of the head. Absent or null means vocab_size.")
    target_hidden_size: f.Size | None = optional("The width of one target state. Defaults to hidden_size.")
    eagle_config: EagleConfigV1 | None = optional("The EAGLE settings that SGLang reads.")
    num_aux_hidden_states: f.Three | None = optional("fc reads three states.")
    aux_hidden_states_layer_ids: f.ThreeLayerIds | None = optional("AngelSlim's three aux ids, by a layer's output.")
    bias: bool | None = optional("fc has a bias, and o_proj may have one.", False)
    quantization_config: dict[str, Any] | None = optional("How the draft's own weights are quantised.")
    target_model_type: str | None = optional("The target's model_type, for the record. No engine reads it.")
    step_num: f.Size | None = optional("The draft steps in training, for the record. No engine reads it.")
    parallel_drafting: f.Off | None = optional("P-EAGLE: the draft proposes several tokens in one step.")
    eagle_aux_hidden_state_layer_ids: None = optional(_LATER)
    fc_norm: f.Off | None = optional(_LATER, False)
    use_aux_norm: f.Off | None = optional(_LATER, False)
    norm_before_fc: f.Off | None = optional(_LATER, False)
    norm_output: f.Off | None = optional(_LATER, False)
    norm_before_residual: f.Off | None = optional(_LATER, False)
    use_qk_norm: f.Off | None = optional(_LATER)
    use_sliding_window: f.Off | None = optional(_LATER)
    kv_lora_rank: None = optional(_LATER)
