"""`DraftSpec`, the description of a draft that the rest of the code works with, whatever format its config has."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from eagle3_spec.spec.config.formats import TrainerFormat
from eagle3_spec.spec.paths import ConfigPath
from eagle3_spec.spec.rope import Rope, amplitude, frequencies, yarn_mscale
from eagle3_spec.spec.settings import DRAFT_TOKENS, DecoderSettings
from eagle3_spec.spec.tensor_names import TensorNames

if TYPE_CHECKING:
    from eagle3_spec.algorithms.base import Algorithm

Taps = tuple[int, ...]
"""The points at which a draft reads its target. Tap t is the target's hidden state after t layers."""

# A config can set any head size. This limit keeps an absurd one from making `computation` slow.
_MAX_ROTARY_WIDTH = 4096

MLA_SIZES = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
STANDARD_ATTENTION_SIZES = ("num_key_value_heads", "head_dim")


def shifted(ids: Taps, by: int = 1) -> Taps:
    return tuple(index + by for index in ids)


def ascending(ids: Taps) -> Taps:
    """Sort layer ids. The engines collect hidden states in layer order, whatever order the config lists them in."""
    return tuple(sorted(ids))


ComputeSettings = dict[str, Any]
"""The result of `DraftSpec.computation`."""


def differences(first: ComputeSettings, second: ComputeSettings) -> list[str]:
    """Return the names of the settings that differ by more than rounding."""
    tolerances = {"rope_amplitude": 1e-3}  # configs give attention_factor to only a few digits
    return [name for name in first if not _is_close(first[name], second[name], tolerances.get(name, 1e-6))]


def _is_close(first: Any, second: Any, tolerance: float) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(_is_close(a, b, tolerance) for a, b in zip(first, second, strict=True))
    return math.isclose(first, second, rel_tol=tolerance) if isinstance(first, float) else bool(first == second)


@dataclass(frozen=True, kw_only=True)
class DraftSpec(DecoderSettings):
    """The sizes and settings of a draft's decoder. Each algorithm adds its own options in a subclass.

    A field that comes from one config key has the name of that key.
    """

    tap_count_field: ClassVar[str]
    """The name of the subclass's field that holds the number of taps."""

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
    """The window size of each sliding-window layer, by layer index."""

    quantised: bool
    scale_block: tuple[int, int] | None
    """For FP8 block quantisation, the number of rows and columns that one scale covers."""

    ids: Mapping[ConfigPath, tuple[int, ...]]
    """The config's lists of target layer ids, by their path in the standard config."""

    optional_flags: frozenset[str]
    """The settings (mla, qk_norm) that the config leaves undecided. Each is on if the checkpoint has its tensors."""
    paths: Mapping[str, ConfigPath]
    """The path at which config.json has, or would have, each field. Read it with `path_of`."""
    defaulted: frozenset[str]
    """The fields that the config does not set."""

    taps: Taps | None = None
    """The taps that the draft was probably trained on, in the order of fc's columns.

    None if they depend on the target and no target was given.
    """
    taps_ambiguity: str | None = None
    """If the layer ids could also mean other taps, a sentence that explains why."""

    @classmethod
    def size_fields(cls) -> tuple[str, ...]:
        """Return the fields that tensor shapes depend on, starting with those that are most often wrong."""
        return (
            *("head_dim", "num_key_value_heads", "num_attention_heads", "intermediate_size", "draft_vocab_size"),
            *("vocab_size", "hidden_size", cls.tap_count_field, "target_hidden_size"),
            *("q_lora_rank", "kv_lora_rank", "v_head_dim", "qk_rope_head_dim", "qk_nope_head_dim"),
        )

    @property
    def uses_taps(self) -> bool:
        """Whether the draft has taps. False if it reads only the target's final hidden state."""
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
        """The layer ids that can be converted to taps only if the target's class is known. Empty if there are none."""
        return ()

    @property
    def default_draft_tokens(self) -> int:
        """The number of tokens to draft in each round, unless the user asks for another number."""
        return DRAFT_TOKENS

    def can_draft(self, tokens: int) -> bool:
        """Return whether the draft was made to propose this many tokens in one round."""
        return True

    @property
    def fixed_input_tokens(self) -> tuple[int, ...]:
        """The tokens that the draft embeds whatever the text is, such as a mask token."""
        return ()

    @property
    def usual_shared_tensors(self) -> tuple[str, ...]:
        """Which of lm_head and the embedding table the trainer stores, even if the draft could use the target's."""
        return ("lm_head.weight",)

    @property
    def has_frozen_shared_tensors(self) -> bool:
        """Whether the trainer is known to store those two tensors only as untrained copies of the target's."""
        return False

    def displayed_settings(self) -> dict[str, int | str | None]:
        """Return the algorithm's own settings that `inspect` shows, apart from the flags that are on."""
        return {}

    def implied_options(self, shapes: Mapping[str, tuple[int, ...]]) -> Iterable[tuple[str, Any, str]]:
        """Return (field, value, tensor) for each option that a stored tensor shows to have another value.

        The shared code already infers the sizes, and the boolean flags that add tensors.
        """
        return ()

    @property
    def names(self) -> TensorNames:
        return self.algorithm.names

    @property
    def portable_class(self) -> str:
        """The class name that the most engines accept for this kind of layer."""
        return self.algorithm.classes[self.layer_kind]

    @property
    def layer_kind(self) -> str:
        if self.mla:
            return "mla"
        return "qwen3" if self.qk_norm else "llama"

    @property
    def attention_sizes(self) -> tuple[str, ...]:
        """The fields that set the sizes of this draft's attention, apart from num_attention_heads."""
        return MLA_SIZES if self.mla else STANDARD_ATTENTION_SIZES

    @property
    def uses_default_taps(self) -> bool:
        return self.uses_taps and not any(self.ids.values())

    @property
    def has_reduced_vocab(self) -> bool:
        """Whether the draft can propose only part of the target's vocabulary."""
        return self.draft_vocab_size < self.vocab_size

    @property
    def rotary_width(self) -> int:
        """The number of channels in each attention head that RoPE rotates."""
        return self.qk_rope_head_dim if self.mla else int(self.head_dim * self.rope.rotary_fraction)

    @property
    def attention_scale(self) -> float:
        """The extra factor on MLA's attention scores if RoPE is scaled. Otherwise 1."""
        is_scaled = self.mla and self.rope.kind != "default"
        return yarn_mscale(self.rope, self.rope.options.mscale_all_dim or 0) ** 2 if is_scaled else 1.0

    @property
    def target_hidden_size_key(self) -> str:
        """The config key that sets the size of one hidden state from the target."""
        has_own_key = self.uses_taps and "target_hidden_size" not in self.defaulted
        return "target_hidden_size" if has_own_key else "hidden_size"

    @property
    def input_width(self) -> int:
        """The total size of the hidden states that the target passes to the draft for one token."""
        if not self.uses_taps:
            return self.hidden_size
        return self.tap_count * self.target_hidden_size

    def computation(self, context: float = math.inf) -> ComputeSettings:
        """Return the settings that change the draft's output but that no tensor's shape shows.

        A sliding window that covers the whole `context` has no effect, and is left out.
        """
        return {
            "taps": self.taps,
            "rope_theta": self.rope.theta,
            "rope_frequencies": tuple(frequencies(self.rope, min(self.rotary_width, _MAX_ROTARY_WIDTH), 1)),
            "rope_amplitude": amplitude(self.rope),
            "attention_scale": self.attention_scale,
            "sliding_window": tuple((layer, size) for layer, size in self.windows.items() if size < context),
            "num_attention_heads": self.num_attention_heads,
            **{row.name: getattr(self, row.name) for row in self.field_settings() if row.affects == "computation"},
        }

    def path_of(self, field: str) -> ConfigPath:
        return self.paths.get(field, (field,))

    def with_value(self, field: str, value: Any) -> Self:
        """Return the spec as if the config set this value. A size that the config does not set is derived again."""
        spec = replace(self, defaulted=self.defaulted - {field}, **{field: value})
        derived: dict[str, Any] = {
            "num_key_value_heads": spec.num_attention_heads,
            "head_dim": max(spec.hidden_size // spec.num_attention_heads, 1),
            "draft_vocab_size": spec.vocab_size,
            "target_hidden_size": spec.hidden_size,
        }
        return replace(spec, **{name: new for name, new in derived.items() if name in spec.defaulted})
