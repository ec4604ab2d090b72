"""`BlockSpec`, the settings that DFlash and DSpark add to the shared decoder, and their keys for layer ids."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from eagle3_spec.spec.draft import ComputeSettings, DraftSpec
from eagle3_spec.spec.paths import ConfigPath
from eagle3_spec.spec.settings import DecoderSettings, setting
from eagle3_spec.wording import listing

OPTIONS_KEY = "dflash_config"
NESTED_IDS: ConfigPath = (OPTIONS_KEY, "target_layer_ids")
TOP_LEVEL_IDS: ConfigPath = ("target_layer_ids",)
SPECULATORS_IDS: ConfigPath = ("aux_hidden_state_layer_ids",)
DSPARK_IDS: ConfigPath = ("dspark_target_layer_ids",)
EAGLE_IDS: ConfigPath = ("eagle_aux_hidden_state_layer_ids",)
NESTED_TAPS: ConfigPath = (OPTIONS_KEY, "layer_ids")
ID_OFFSETS = {NESTED_IDS: 1, TOP_LEVEL_IDS: 1, SPECULATORS_IDS: 0, DSPARK_IDS: 1, EAGLE_IDS: 0, NESTED_TAPS: 0}
"""Every key that can list the target layers, with the number that turns one of its ids into a tap."""

WindowKind = Literal["row", "context", "anchor"]
"""What a sliding window of size W lets a row of the block see.

- row: the positions less than W away from the row. The engines use this window.
- context: the same, and the whole block too. SpecForge uses this window.
- anchor: the W positions before the anchor, and the whole block. speculators uses this window.
"""

MARKOV_EMBEDDING = "markov_head.markov_w1.weight"
CONFIDENCE_WEIGHT = "confidence_head.proj.weight"
MARKOV_MODULES = {"gated": "markov_head.gate_proj", "rnn": "markov_head.joint_proj"}
"""The linear module that each type of Markov head adds to the vanilla head."""


def _block_setting(default: Any, name: str, *other_keys: str, **columns: Any) -> Any:
    """Declare a setting that SpecForge keeps in dflash_config, and the other trainers at the top level."""
    return setting(default, f"{OPTIONS_KEY}.{name}", name, *other_keys, first_key_decides=True, **columns)


@dataclass(frozen=True, kw_only=True)
class BlockSettings(DecoderSettings):
    """The settings that only DFlash and DSpark have. `config.py` describes each key."""

    block_size: int = _block_setting(16, "block_size", "dspark_block_size", settable_by_fix=True)
    mask_token_id: int | None = _block_setting(
        None, "mask_token_id", "dspark_noise_token_id", settable_by_fix=True, is_token_id=True
    )
    sample_from_anchor: bool = _block_setting(False, "sample_from_anchor", settable_by_fix=True)
    causal_layers: tuple[int, ...] = setting(())
    """The layers in which a row of the block does not attend to the rows after it."""
    is_neox_style: bool = setting(True, "rope_is_neox_style", "is_neox_style", first_key_decides=True)
    markov_rank: int = _block_setting(0, "markov_rank", affects="tensors")
    markov_head_type: str = _block_setting("vanilla", "markov_head_type", affects="tensors")
    enable_confidence_head: bool = _block_setting(False, "enable_confidence_head", affects="tensors")
    confidence_head_with_markov: bool = _block_setting(False, "confidence_head_with_markov", affects="tensors")


@dataclass(frozen=True, kw_only=True)
class BlockSpec(DraftSpec, BlockSettings):
    """The sizes and settings of a DFlash or DSpark draft."""

    tap_count_field = "num_aux_hidden_states"

    num_aux_hidden_states: int
    is_from_speculators: bool
    """Whether speculators trained the draft. That stays true if `fix` converts the config."""
    window_kind: WindowKind

    @classmethod
    def size_fields(cls) -> tuple[str, ...]:
        return *super().size_fields(), "markov_rank"

    @property
    def layer_kind(self) -> str:
        return "dspark" if self.markov_rank or self.enable_confidence_head else "dflash"

    @property
    def first_predicting_row(self) -> int:
        """The row of the block that predicts the first draft token. Each later row predicts one token further."""
        return 0 if self.sample_from_anchor else 1

    @property
    def default_draft_tokens(self) -> int:
        """The number of tokens that a block of the trained size drafts."""
        return max(self.block_size - self.first_predicting_row, 1)

    def can_draft(self, tokens: int) -> bool:
        return tokens <= self.default_draft_tokens

    @property
    def fixed_input_tokens(self) -> tuple[int, ...]:
        return () if self.mask_token_id is None else (self.mask_token_id,)

    @property
    def usual_shared_tensors(self) -> tuple[str, ...]:
        return ("lm_head.weight", "embed_tokens.weight") if self.trainer_format.name == "deepspec" else ()

    @property
    def has_frozen_shared_tensors(self) -> bool:
        return self.is_from_speculators or self.trainer_format.name == "deepspec"

    def computation(self, context: float = math.inf) -> ComputeSettings:
        settings = super().computation(context)
        windows = settings["sliding_window"]
        is_like_row_window = self.window_kind == "context" and all(self.block_size <= size for _, size in windows)
        kind = "row" if is_like_row_window else self.window_kind
        return settings | {"sliding_window": tuple((*window, kind) for window in windows)}

    def displayed_settings(self) -> dict[str, int | str | None]:
        return {
            "block_size": self.block_size,
            "draft tokens": self.default_draft_tokens,
            "mask_token_id": self.mask_token_id,
            "causal attention": f"in {self.describe_causal_layers()}",
            "Markov head": f"{self.markov_head_type}, rank {self.markov_rank}" if self.markov_rank else None,
        }

    def describe_causal_layers(self) -> str:
        if len(self.causal_layers) in (0, self.num_hidden_layers):
            return "every layer" if self.causal_layers else "no layer"
        return f"layer{'s' * (len(self.causal_layers) > 1)} {listing(self.causal_layers, 8)}"

    def implied_options(self, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[tuple[str, Any, str]]:
        rank = self.markov_rank
        if not rank and len(shape := shapes.get(MARKOV_EMBEDDING, ())) == 2 and shape[1]:
            rank = shape[1]
            yield "markov_rank", rank, MARKOV_EMBEDDING
        stored_types = [name for name, module in MARKOV_MODULES.items() if f"{module}.weight" in shapes]
        if len(stored_types) == 1 and stored_types != [self.markov_head_type]:
            yield "markov_head_type", stored_types[0], f"{MARKOV_MODULES[stored_types[0]]}.weight"
        with_markov = {(1, self.hidden_size + rank): True, (1, self.hidden_size): False}
        implied = with_markov.get(shapes.get(CONFIDENCE_WEIGHT, ()))  # type: ignore[arg-type]
        if rank and self.enable_confidence_head and implied not in (None, self.confidence_head_with_markov):
            yield "confidence_head_with_markov", implied, CONFIDENCE_WEIGHT

    def portable_keys(self, name: str) -> dict[ConfigPath, Any]:
        """Return the keys of a standard config from which both engines read the trained value of a setting."""
        if name == "causal_layers":  # without is_causal, the engines make exactly the sliding-window layers causal
            is_uniform = len(self.causal_layers) in (0, self.num_hidden_layers)
            is_needed = is_uniform and self.causal_layers != tuple(self.windows)
            return {("is_causal",): bool(self.causal_layers)} if is_needed else {}
        return {(name,): getattr(self, name)}


def as_block(spec: DraftSpec) -> BlockSpec:
    """Return the spec with its own type. Call this only for a DFlash or DSpark draft."""
    assert isinstance(spec, BlockSpec)
    return spec
