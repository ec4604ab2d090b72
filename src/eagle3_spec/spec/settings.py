"""The table of settings: everything, apart from its sizes, that changes what a draft computes.

The config models take their defaults from it, and the engine readers, `fix`, `diff` and the probe go through its rows.
A new setting needs one field in `DraftSettings`, and its effect in the torch model. An engine is taken to ignore a
setting until the facts on a release show that it reads the key.
"""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from eagle3_spec.spec.paths import ConfigPath


@dataclass(frozen=True)
class Setting:
    name: str
    default: Any
    """Its default: the value that it has if the config does not set it, or if an engine does not read it."""
    keys: tuple[ConfigPath, ...] = ()
    """Its keys in the standard config, in order of priority. The first with a value other than the default wins."""
    changes: Literal["tensors", "inputs", "computation"] = "computation"
    """`tensors` means that the setting adds tensors, so the weights show whether it is on. `inputs` means that it
    decides what the draft takes from its target."""
    in_contract_v1: bool = False
    """Contract v1 allows it."""
    can_be_set: bool = False
    """`fix --set` takes it."""
    first_key_decides: bool = False
    """The first key that is present wins, even if its value is the default."""


def _setting(default: Any, *keys: str, **columns: Any) -> Any:
    """A field of `DraftSettings`. A dot separates the parts of a nested key."""
    return field(default=default, metadata={"row": _row("", default, *keys, **columns)})


def _row(name: str, default: Any, *keys: str, **columns: Any) -> Setting:
    return Setting(name, default, tuple(tuple(key.split(".")) for key in keys), **columns)


@dataclass(frozen=True, kw_only=True)
class DraftSettings:
    """The settings that are one value each. `mla` and `qk_norm` have no key, because the class selects them."""

    mla: bool = _setting(False, changes="tensors")
    fc_norm: bool = _setting(False, "fc_norm", "use_aux_norm", changes="tensors")
    norm_before_fc: bool = _setting(
        False, "eagle_config.norm_before_fc", "norm_before_fc", changes="tensors", first_key_decides=True
    )
    qk_norm: bool = _setting(False, changes="tensors")
    attention_bias: bool = _setting(False, "attention_bias", changes="tensors", in_contract_v1=True)
    mlp_bias: bool = _setting(False, "mlp_bias", changes="tensors", in_contract_v1=True)
    bias: bool = _setting(False, "bias", changes="tensors", in_contract_v1=True)
    tie_word_embeddings: bool = _setting(False, "tie_word_embeddings", changes="inputs", in_contract_v1=True)
    use_aux_hidden_state: bool = _setting(True, "eagle_config.use_aux_hidden_state", changes="inputs")
    norm_before_residual: bool = _setting(False, "norm_before_residual", can_be_set=True)
    norm_output: bool = _setting(False, "norm_output", "eagle_config.return_hidden_post_norm", can_be_set=True)
    rms_norm_eps: float = _setting(1e-6, "rms_norm_eps", in_contract_v1=True)
    logit_scale: float = _setting(1.0, "logit_scale", in_contract_v1=True)
    hidden_act: str = _setting("silu", "hidden_act")

    def settings_in_use(self) -> list[Setting]:
        """The rows of the settings whose value is not the default."""
        return [row for row in PLAIN_SETTINGS if getattr(self, row.name) != row.default]


def _rope_keys(name: str) -> tuple[str, ...]:
    return name, f"rope_parameters.{name}", f"rope_scaling.{name}"


PLAIN_SETTINGS = tuple(replace(item.metadata["row"], name=item.name) for item in fields(DraftSettings))
# These keys depend on each other, so a draft holds them together, as its `rope` and its `windows`.
_POSITION_SETTINGS = (
    _row("rope_theta", 10000.0, *_rope_keys("rope_theta"), in_contract_v1=True, can_be_set=True),
    _row("rope_scaling", None, "rope_scaling", "rope_parameters", in_contract_v1=True),
    _row("partial_rotary_factor", 1.0, *_rope_keys("partial_rotary_factor"), in_contract_v1=True),
    _row(
        "max_position_embeddings",
        2048,
        "max_position_embeddings",
        changes="inputs",
        in_contract_v1=True,
        can_be_set=True,
    ),
    _row("sliding_window", None, "sliding_window"),
)
SETTINGS: dict[str, Setting] = {row.name: row for row in (*PLAIN_SETTINGS, *_POSITION_SETTINGS)}
TENSOR_FLAGS = tuple(row.name for row in PLAIN_SETTINGS if row.changes == "tensors")
LAYER_FLAGS = tuple(row.name for row in PLAIN_SETTINGS if row.default is False and row.changes != "inputs")
"""The flags that add something to the classic draft's layers."""
