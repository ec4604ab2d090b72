"""`Eagle3Spec`, the settings that EAGLE-3 adds to the shared decoder, and the config keys that list its layer ids."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from eagle3_spec.spec.draft import DraftSpec, Taps
from eagle3_spec.spec.paths import ConfigPath
from eagle3_spec.spec.settings import DecoderSettings, setting

if TYPE_CHECKING:
    from eagle3_spec.algorithms.eagle3.formats import Eagle3Format


IDS_KEY = "eagle_aux_hidden_state_layer_ids"
EAGLE_CONFIG_IDS: ConfigPath = ("eagle_config", IDS_KEY)
"""The list that SGLang reads. For most targets, SGLang adds one to each id to get its tap."""
TOP_LEVEL_IDS: ConfigPath = (IDS_KEY,)
"""The list that vLLM reads. Its ids are the taps."""


@dataclass(frozen=True, kw_only=True)
class Eagle3Settings(DecoderSettings):
    """The rows that EAGLE-3 adds to the table of settings. `config.py` describes each key."""

    fc_norm: bool = setting(False, "fc_norm", "use_aux_norm", affects="tensors")
    norm_before_fc: bool = setting(
        False, "eagle_config.norm_before_fc", "norm_before_fc", affects="tensors", first_key_decides=True
    )
    bias: bool = setting(False, "bias", affects="tensors", in_contract_v1=True, bias_of="fc")
    use_aux_hidden_state: bool = setting(True, "eagle_config.use_aux_hidden_state", affects="inputs")
    norm_before_residual: bool = setting(False, "norm_before_residual", settable_by_fix=True)
    norm_output: bool = setting(
        False, "norm_output", "eagle_config.return_hidden_post_norm", settable_by_fix=True, affects_first_step=False
    )


@dataclass(frozen=True, kw_only=True)
class Eagle3Spec(DraftSpec, Eagle3Settings):
    """The sizes and settings of an EAGLE-3 draft."""

    tap_count_field = "num_aux_hidden_states"

    trainer_format: "Eagle3Format"
    num_aux_hidden_states: int

    @property
    def uses_taps(self) -> bool:
        return self.use_aux_hidden_state

    @property
    def target_dependent_ids(self) -> Taps:
        return self.ids.get(EAGLE_CONFIG_IDS, ())


def as_eagle3(spec: DraftSpec) -> Eagle3Spec:
    """Return the spec with its EAGLE-3 type. Call this only for an EAGLE-3 draft."""
    assert isinstance(spec, Eagle3Spec)
    return spec
