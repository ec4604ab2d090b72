"""The one normalised description of a draft, whatever dialect its config is in."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from eagle3_spec.spec.pointers import Place
from eagle3_spec.spec.rope import Rope

Dialect = Literal["specforge", "eagle", "speculators", "modelopt", "angelslim", "torchspec"]


@dataclass(frozen=True)
class DraftSpec:
    """Fields bear the names of their config keys, where they have one."""

    dialect: Dialect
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
    num_aux_hidden_states: int

    use_aux_hidden_state: bool
    fc_norm: bool
    norm_before_fc: bool
    norm_output: bool
    norm_before_residual: bool
    attention_bias: bool
    mlp_bias: bool
    bias: bool
    qk_norm: bool
    tie_word_embeddings: bool

    mla: bool
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int

    rms_norm_eps: float
    logit_scale: float
    rope: Rope
    windows: Mapping[int, int]
    """The window of each sliding layer, by the layer's index."""

    quantised: bool
    scale_block: tuple[int, int] | None
    """The rows and columns that one FP8 scale covers, in block quantisation."""

    nested_ids: tuple[int, ...] | None
    top_level_ids: tuple[int, ...] | None
    angelslim_ids: tuple[int, ...] | None

    undecided: frozenset[str]
    """Flags that the config allows but does not demand, so that the tensors decide."""
    places: Mapping[str, Place]
    """Where each field stands in config.json, or would stand."""
    defaulted: frozenset[str]

    @property
    def reduced(self) -> bool:
        return self.draft_vocab_size < self.vocab_size

    @property
    def rotary_width(self) -> int:
        return self.qk_rope_head_dim if self.mla else int(self.head_dim * self.rope.share)

    @property
    def input_width(self) -> int:
        """The width of what the target hands to the first step."""
        if not self.use_aux_hidden_state:
            return self.hidden_size
        return self.num_aux_hidden_states * self.target_hidden_size

    def place(self, field: str) -> Place:
        return self.places.get(field, (field,))

    def stating(self, field: str, value: Any) -> "DraftSpec":
        """The spec if the config stated this value. Defaults that follow from it move with it."""
        spec = replace(self, defaulted=self.defaulted - {field}, **{field: value})
        followers: dict[str, Any] = {
            "num_key_value_heads": spec.num_attention_heads,
            "head_dim": max(spec.hidden_size // spec.num_attention_heads, 1),
            "draft_vocab_size": spec.vocab_size,
            "target_hidden_size": spec.hidden_size,
        }
        return replace(spec, **{name: new for name, new in followers.items() if name in spec.defaulted})
