"""The table of settings: everything that changes what a draft computes, apart from its sizes.

This module has the settings of the decoder layer. Each algorithm adds its own in a subclass of `DecoderSettings`.
The config models take their defaults from this table, and the engine checks, `fix`, `diff` and `probe` loop over it.
To add a setting, add one field and implement its effect in the torch model. An engine is assumed to ignore the
setting unless a release's file in facts/ shows that the engine reads the key.
"""

from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any, Literal, get_args

from eagle3_spec.spec.paths import ConfigPath

Affects = Literal["tensors", "inputs", "computation"]
DEFAULT_THETA = 10000.0
DEFAULT_CONTEXT = 2048
DRAFT_TOKENS = 3


@dataclass(frozen=True)
class Setting:
    name: str
    default: Any
    """The value that applies if the config does not set one, or if an engine does not read the key."""
    keys: tuple[ConfigPath, ...] = ()
    """The keys in the standard config, in order of priority. The first with a value other than the default wins."""
    affects: Affects = "computation"
    """What the setting affects.

    `tensors` means that it adds tensors, so the weights show whether it is on. `inputs` means that it changes what the
    draft is given: hidden states, shared weights or the number of positions. `computation` means that it changes only
    the output.
    """
    in_contract_v1: bool = False
    """Whether contract v1 allows a value other than the default."""
    settable_by_fix: bool = False
    """Whether `fix --set` accepts the setting."""
    affects_first_step: bool = True
    """Whether the setting affects the first draft token. If false, it affects only the later ones."""
    bias_of: str | None = None
    """A module to which this setting adds a bias. A release supports the setting if its facts list that bias."""
    first_key_decides: bool = False
    """Whether the first key that is present wins, even if its value is the default."""
    is_token_id: bool = False
    """Whether the value is a token id. Such a setting can be 0, and its default is None."""

    @property
    def value_type(self) -> type:
        return int if self.is_token_id else type(self.default)


def setting(default: Any, *keys: str, **columns: Any) -> Any:
    """Declare a field of `DecoderSettings` or of a subclass. A dot separates the parts of a nested key."""
    return field(default=default, metadata={"row": _row("", default, *keys, **columns)})


def _row(name: str, default: Any, *keys: str, **columns: Any) -> Setting:
    return Setting(name, default, tuple(tuple(key.split(".")) for key in keys), **columns)


@dataclass(frozen=True, kw_only=True)
class DecoderSettings:
    """The settings of the decoder layer. `mla` and `qk_norm` have no key, because the model class selects them."""

    mla: bool = setting(False, affects="tensors")
    qk_norm: bool = setting(False, affects="tensors")
    attention_bias: bool = setting(False, "attention_bias", affects="tensors", in_contract_v1=True, bias_of="q_proj")
    mlp_bias: bool = setting(False, "mlp_bias", affects="tensors", in_contract_v1=True, bias_of="down_proj")
    tie_word_embeddings: bool = setting(False, "tie_word_embeddings", affects="inputs", in_contract_v1=True)
    rms_norm_eps: float = setting(1e-6, "rms_norm_eps", in_contract_v1=True)
    logit_scale: float = setting(1.0, "logit_scale", in_contract_v1=True)
    hidden_act: str = setting("silu", "hidden_act")

    @classmethod
    @cache
    def field_settings(cls) -> tuple[Setting, ...]:
        """Return the settings that are fields of this class. RoPE and the sliding window are not among them."""
        rows = (replace(declared.metadata["row"], name=declared.name) for declared in fields(cls) if declared.metadata)
        # Reports list the settings in this order: by `affects`, and then booleans before other values.
        return tuple(
            sorted(rows, key=lambda row: (get_args(Affects).index(row.affects), type(row.default) is not bool))
        )

    @classmethod
    def all_settings(cls) -> dict[str, Setting]:
        """Return every setting by name, including RoPE and the sliding window."""
        return {row.name: row for row in (*cls.field_settings(), *_POSITION_SETTINGS)}

    @classmethod
    def tensor_flags(cls) -> list[str]:
        return [row.name for row in cls.field_settings() if row.affects == "tensors" and row.value_type is bool]

    @classmethod
    def layer_flags(cls) -> list[str]:
        """Return the flags that are off in a plain Llama layer, and that add tensors or change the computation."""
        return [row.name for row in cls.field_settings() if row.default is False and row.affects != "inputs"]

    def settings_in_use(self) -> list[Setting]:
        return [row for row in self.field_settings() if getattr(self, row.name) != row.default]


def _rope_keys(name: str) -> tuple[str, ...]:
    return name, f"rope_parameters.{name}", f"rope_scaling.{name}"


# These settings depend on each other, so they are combined in `DraftSpec.rope` and `DraftSpec.windows`.
_POSITION_SETTINGS = (
    _row("rope_theta", DEFAULT_THETA, *_rope_keys("rope_theta"), in_contract_v1=True, settable_by_fix=True),
    _row("rope_scaling", None, "rope_scaling", "rope_parameters", in_contract_v1=True),
    _row("partial_rotary_factor", 1.0, *_rope_keys("partial_rotary_factor"), in_contract_v1=True),
    _row(
        "max_position_embeddings",
        DEFAULT_CONTEXT,
        "max_position_embeddings",
        affects="inputs",
        in_contract_v1=True,
        settable_by_fix=True,
    ),
    _row("sliding_window", None, "sliding_window"),
)
