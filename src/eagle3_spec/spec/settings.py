"""The table of settings: everything, apart from its sizes, that changes what a draft computes.

This module has the settings of the decoder layer. Each algorithm adds its own in a subclass of `DecoderSettings`.
The config models take their defaults from the table. The engine readers, `fix`, `diff` and the probe loop over it.
A new setting therefore needs only one field, and its effect in the torch model. An engine is assumed to ignore a
setting until the facts about a release show that it reads the key.
"""

from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any, Literal, get_args

from eagle3_spec.spec.paths import ConfigPath

Changes = Literal["tensors", "inputs", "computation"]
DEFAULT_THETA, DEFAULT_CONTEXT = 10000.0, 2048


@dataclass(frozen=True)
class Setting:
    name: str
    default: Any
    """Its default: the value that it has if the config does not set it, or if an engine does not read it."""
    keys: tuple[ConfigPath, ...] = ()
    """Its keys in the standard config, in order of priority. The first with a value other than the default wins."""
    changes: Changes = "computation"
    """`tensors` means that the setting adds tensors, so the weights show whether it is on. `inputs` means that it
    decides what the draft takes from its target."""
    in_contract_v1: bool = False
    """Contract v1 allows it."""
    can_be_set: bool = False
    """`fix --set` takes it."""
    affects_first_step: bool = True
    """False if the setting changes only the later steps of a chain of draft tokens."""
    bias_of: str | None = None
    """For a setting that adds biases, one module that gets a bias. The engines' facts list biases by module."""
    first_key_decides: bool = False
    """The first key that is present wins, even if its value is the default."""


def setting(default: Any, *keys: str, **columns: Any) -> Any:
    """Declare a field of `DecoderSettings` or of a subclass. A dot separates the parts of a nested key."""
    return field(default=default, metadata={"row": _row("", default, *keys, **columns)})


def _row(name: str, default: Any, *keys: str, **columns: Any) -> Setting:
    return Setting(name, default, tuple(tuple(key.split(".")) for key in keys), **columns)


@dataclass(frozen=True, kw_only=True)
class DecoderSettings:
    """The settings that have one value each. `mla` and `qk_norm` have no key, because the model class selects them."""

    mla: bool = setting(False, changes="tensors")
    qk_norm: bool = setting(False, changes="tensors")
    attention_bias: bool = setting(False, "attention_bias", changes="tensors", in_contract_v1=True, bias_of="q_proj")
    mlp_bias: bool = setting(False, "mlp_bias", changes="tensors", in_contract_v1=True, bias_of="down_proj")
    tie_word_embeddings: bool = setting(False, "tie_word_embeddings", changes="inputs", in_contract_v1=True)
    rms_norm_eps: float = setting(1e-6, "rms_norm_eps", in_contract_v1=True)
    logit_scale: float = setting(1.0, "logit_scale", in_contract_v1=True)
    hidden_act: str = setting("silu", "hidden_act")

    @classmethod
    @cache
    def plain_settings(cls) -> tuple[Setting, ...]:
        """Return the settings that are fields of this class. RoPE and the sliding window are not among them."""
        rows = (replace(item.metadata["row"], name=item.name) for item in fields(cls) if item.metadata)
        # Reports list the settings in this order: by what they change, and flags before other values.
        return tuple(
            sorted(rows, key=lambda row: (get_args(Changes).index(row.changes), type(row.default) is not bool))
        )

    @classmethod
    def all_settings(cls) -> dict[str, Setting]:
        return {row.name: row for row in (*cls.plain_settings(), *_POSITION_SETTINGS)}

    @classmethod
    def tensor_flags(cls) -> list[str]:
        """Return the flags that add tensors."""
        return [row.name for row in cls.plain_settings() if row.changes == "tensors"]

    @classmethod
    def layer_flags(cls) -> list[str]:
        """Return the flags that add something to the plain Llama layer."""
        return [row.name for row in cls.plain_settings() if row.default is False and row.changes != "inputs"]

    def settings_in_use(self) -> list[Setting]:
        """Return the settings whose value is not the default."""
        return [row for row in self.plain_settings() if getattr(self, row.name) != row.default]


def _rope_keys(name: str) -> tuple[str, ...]:
    return name, f"rope_parameters.{name}", f"rope_scaling.{name}"


# These keys depend on each other, so a draft holds them together, as its `rope` and its `windows`.
_POSITION_SETTINGS = (
    _row("rope_theta", DEFAULT_THETA, *_rope_keys("rope_theta"), in_contract_v1=True, can_be_set=True),
    _row("rope_scaling", None, "rope_scaling", "rope_parameters", in_contract_v1=True),
    _row("partial_rotary_factor", 1.0, *_rope_keys("partial_rotary_factor"), in_contract_v1=True),
    _row(
        "max_position_embeddings",
        DEFAULT_CONTEXT,
        "max_position_embeddings",
        changes="inputs",
        in_contract_v1=True,
        can_be_set=True,
    ),
    _row("sliding_window", None, "sliding_window"),
)
