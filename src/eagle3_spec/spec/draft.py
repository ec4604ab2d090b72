"""The one normalised description of a draft, whatever dialect its config is in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from eagle3_spec.spec.config.formats import TrainerFormat
from eagle3_spec.spec.paths import ConfigPath
from eagle3_spec.spec.rope import Rope, amplitude, frequencies, yarn_mscale
from eagle3_spec.spec.settings import DecoderSettings
from eagle3_spec.spec.tensor_names import TensorNames

if TYPE_CHECKING:
    from eagle3_spec.algorithms.base import Algorithm

Taps = tuple[int, ...]
"""Tap t is the target's hidden state after t layers."""

# A config may state any head size, and the frequencies of a wider head would only cost time.
_MAX_ROTARY_WIDTH = 4096


def shifted(ids: Taps, by: int = 1) -> Taps:
    return tuple(index + by for index in ids)


def ascending(ids: Taps) -> Taps:
    """The engines collect states as the layers run, whatever the list's order."""
    return tuple(sorted(ids))


ComputeSettings = dict[str, Any]
"""What decides a draft's results although no tensor's shape shows it, by name."""


def differences(one: ComputeSettings, other: ComputeSettings) -> list[str]:
    """The names of the values that differ by more than rounding."""
    # Configs state the amplitude to a few digits only.
    return [name for name in one if not _same(one[name], other[name], 1e-3 if name == "rope_amplitude" else 1e-6)]


def _same(one: Any, other: Any, tolerance: float) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(_same(a, b, tolerance) for a, b in zip(one, other, strict=True))
    return math.isclose(one, other, rel_tol=tolerance) if isinstance(one, float) else bool(one == other)


@dataclass(frozen=True, kw_only=True)
class DraftSpec(DecoderSettings):
    """The decoder that all algorithms share. Each algorithm adds its own options in a subclass.

    A field that comes from one config key has the name of that key.
    """

    tap_count_field: ClassVar[str]
    """The name of the subclass's field that holds the number of target states which the draft reads."""

    algorithm: "Algorithm"
    trainer_format: TrainerFormat
    architecture: str
    model_type: str
    dtype: str | None

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    draft_vocab_size: int
    target_hidden_size: int

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int

    rope: Rope
    windows: Mapping[int, int]
    """The window of each sliding layer, by the layer's index."""

    quantised: bool
    scale_block: tuple[int, int] | None
    """The rows and columns that one FP8 scale covers, in block quantisation."""

    ids: Mapping[ConfigPath, tuple[int, ...]]
    """The lists of aux layer ids that are in use, by their place in the flat layout."""

    optional_flags: frozenset[str]
    """Flags that the config allows but does not demand, so that the tensors decide."""
    paths: Mapping[str, ConfigPath]
    """Where each field stands in config.json, or would stand."""
    defaulted: frozenset[str]
    """The fields that the config does not state."""

    taps: Taps | None = None
    """The presumed taps, in the order of fc's columns. None if they depend on a target that is not given."""
    taps_doubt: str | None = None
    """Why the ids could also stand for other taps."""

    @classmethod
    def size_fields(cls) -> tuple[str, ...]:
        """Return the fields that tensor shapes depend on. The earlier a field comes, the more often it is wrong."""
        return (
            *("head_dim", "num_key_value_heads", "num_attention_heads", "intermediate_size", "draft_vocab_size"),
            *("vocab_size", "hidden_size", cls.tap_count_field, "target_hidden_size"),
            *("q_lora_rank", "kv_lora_rank", "v_head_dim", "qk_rope_head_dim", "qk_nope_head_dim"),
        )

    @property
    def uses_taps(self) -> bool:
        """False for a draft that reads only the target's final state."""
        return True

    @property
    def tap_count(self) -> int:
        return int(getattr(self, self.tap_count_field))

    def with_tap_count(self, count: int) -> Self:
        change: dict[str, Any] = {self.tap_count_field: count}
        return replace(self, **change)

    @property
    def taps_path(self) -> ConfigPath:
        """The config key that a finding about the taps points to."""
        return self.path_of(self.tap_count_field)

    @property
    def target_dependent_ids(self) -> Taps:
        """The layer ids that stand for different taps, depending on the target's class. Empty if there are none."""
        return ()

    @property
    def names(self) -> TensorNames:
        return self.algorithm.names

    @property
    def portable_class(self) -> str:
        """The class name for this kind of layer that the most engines accept."""
        return self.algorithm.classes[self.layer_kind]

    @property
    def layer_kind(self) -> str:
        return "mla" if self.mla else "qwen3" if self.qk_norm else "llama"

    @property
    def attention_sizes(self) -> tuple[str, ...]:
        """The fields, beside num_attention_heads, that size its kind of attention."""
        latent = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        return latent if self.mla else ("num_key_value_heads", "head_dim")

    @property
    def uses_default_taps(self) -> bool:
        return self.uses_taps and not any(self.ids.values())

    @property
    def reduced(self) -> bool:
        return self.draft_vocab_size < self.vocab_size

    @property
    def rotary_width(self) -> int:
        return self.qk_rope_head_dim if self.mla else int(self.head_dim * self.rope.share)

    @property
    def attention_scale(self) -> float:
        """The factor that a scaled RoPE puts on MLA's attention scores."""
        is_scaled = self.mla and self.rope.kind != "default"
        return yarn_mscale(self.rope, self.rope.options.mscale_all_dim or 0) ** 2 if is_scaled else 1.0

    @property
    def state_width_key(self) -> str:
        """The key that gives the width of one of the target's states."""
        is_stated = self.uses_taps and "target_hidden_size" not in self.defaulted
        return "target_hidden_size" if is_stated else "hidden_size"

    @property
    def input_width(self) -> int:
        """The width of what the target hands to the first step."""
        if not self.uses_taps:
            return self.hidden_size
        return self.tap_count * self.target_hidden_size

    def computation(self, context: float = math.inf) -> ComputeSettings:
        """A sliding window that covers the whole `context` has no effect, and is left out."""
        return {
            "taps": self.taps,
            "rope_theta": self.rope.theta,
            "rope_frequencies": tuple(frequencies(self.rope, min(self.rotary_width, _MAX_ROTARY_WIDTH), 1)),
            "rope_amplitude": amplitude(self.rope),
            "attention_scale": self.attention_scale,
            "sliding_window": tuple((layer, size) for layer, size in self.windows.items() if size < context),
            "num_attention_heads": self.num_attention_heads,
            **{row.name: getattr(self, row.name) for row in self.plain_settings() if row.changes == "computation"},
        }

    def path_of(self, field: str) -> ConfigPath:
        return self.paths.get(field, (field,))

    def with_value(self, field: str, value: Any) -> Self:
        """The spec as if the config stated this value. Defaults that derive from it are derived again."""
        spec = replace(self, defaulted=self.defaulted - {field}, **{field: value})
        derived: dict[str, Any] = {
            "num_key_value_heads": spec.num_attention_heads,
            "head_dim": max(spec.hidden_size // spec.num_attention_heads, 1),
            "draft_vocab_size": spec.vocab_size,
            "target_hidden_size": spec.hidden_size,
        }
        return replace(spec, **{name: new for name, new in derived.items() if name in spec.defaulted})
