"""Contract v1. Later versions add their keys in models of their own, so that none reaches this one."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field

from eagle3_spec.spec.config import fields as f
from eagle3_spec.spec.config.fields import ConfigModel, optional, required
from eagle3_spec.spec.config.models import CommonFields

if TYPE_CHECKING:
    from eagle3_spec.checkpoint.draft import Checkpoint

_LATER = "A feature of contract v2."
# The names under which trainers and engines know the plain Llama layer.
_CLASSIC_CLASS = r"^([A-Za-z0-9]*[Ll]ama[Ff]or|(Eagle3)?(Qwen2|Qwen2_5vl|Qwen3vl|MiniMaxM2)For)CausalLM(Eagle3)?$"


def _check_class(name: str) -> str:
    if not re.fullmatch(_CLASSIC_CLASS, name):
        raise ValueError("a class with a plain Llama layer, such as LlamaForCausalLMEagle3")
    return name


_ClassicName = Annotated[str, Field(json_schema_extra={"pattern": _CLASSIC_CLASS}), AfterValidator(_check_class)]
_ClassicNames = Annotated[list[_ClassicName], Field(min_length=1, max_length=16)]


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

    architectures: _ClassicNames = required("The model class. Every engine accepts LlamaForCausalLMEagle3.")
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


def features_beyond_v1(draft: "Checkpoint") -> list[str]:
    """Name the features of the draft that contract v1 does not allow, including those that only its tensors show."""
    if draft.unsupported_structure:
        return [draft.unsupported_structure]
    flags = [row.name for row in draft.from_weights.settings_in_use() if not row.in_contract_v1]
    flags += [f"{states} aux states"] if (states := draft.from_config.tap_count) != 3 else []
    return flags + draft.unsupported_settings
