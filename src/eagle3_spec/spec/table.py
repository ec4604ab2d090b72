"""The one tensor table. Shape checks, parameter counts, synth and the docs all come from it."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from eagle3_spec.spec.draft import DraftSpec

Kind = Literal["matrix", "norm", "bias", "offsets", "mask"]

HEAD = "lm_head.weight"
EMBEDDING = "embed_tokens.weight"
FINAL_NORM = "norm.weight"
FC = "fc.weight"
MAPS = ("d2t", "t2d")

# The switches that add tensors. Their tensors are whatever the table gains when one is turned on.
FLAGS = ("mla", "fc_norm", "norm_before_fc", "qk_norm", "attention_bias", "mlp_bias", "bias")


@dataclass(frozen=True)
class Dim:
    """A size that remembers its formula."""

    formula: str
    value: int
    fields: tuple[str, ...] = ()

    def __mul__(self, other: "Dim") -> "Dim":
        return Dim(f"{self.formula} × {other.formula}", self.value * other.value, self.fields + other.fields)

    def __add__(self, other: "Dim") -> "Dim":
        return Dim(f"({self.formula} + {other.formula})", self.value + other.value, self.fields + other.fields)


_TWO = Dim("2", 2)


@dataclass(frozen=True)
class Row:
    name: str
    """Layers are called layers.N here, however they are stored."""
    dims: tuple[Dim, ...]
    kind: Kind
    when: str = "always"
    required: bool = True
    used: bool = True
    """False for a tensor that may be stored but plays no part in the forward pass."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(dim.value for dim in self.dims)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def transposes(self, shape: tuple[int, ...]) -> bool:
        return shape != self.shape and shape[::-1] == self.shape

    @property
    def formula(self) -> str:
        return f"[{', '.join(dim.formula for dim in self.dims)}]"


def tensor_table(spec: DraftSpec, stored: Collection[str] = ()) -> dict[str, Row]:
    """Every tensor that the draft must or may hold. The stored names choose between equivalent forms."""
    rows = list(_input_rows(spec))
    for index in range(spec.num_hidden_layers):
        rows += _layer_rows(spec, index, stored)
    rows += _output_rows(spec)
    return {row.name: row for row in rows}


def usual_rows(spec: DraftSpec) -> list[Row]:
    """What a draft with this config is taken to hold where its files are not at hand."""
    usual = {HEAD, *(MAPS if spec.reduced else ())}
    return [row for row in tensor_table(spec).values() if row.required or row.name in usual]


def _dim(spec: DraftSpec, field: str) -> Dim:
    return Dim(field, getattr(spec, field), (field,))


def _linear(name: str, rows: Dim, columns: Dim, bias_flag: str | None = None) -> Iterator[Row]:
    yield Row(f"{name}.weight", (rows, columns), "matrix")
    if bias_flag:
        yield Row(f"{name}.bias", (rows,), "bias", when=bias_flag)


def _input_rows(spec: DraftSpec) -> Iterator[Row]:
    hidden, state = _dim(spec, "hidden_size"), _dim(spec, "target_hidden_size")
    joined = _dim(spec, "num_aux_hidden_states") * state
    used = spec.use_aux_hidden_state
    yield Row(
        EMBEDDING,
        (_dim(spec, "vocab_size"), hidden),
        "matrix",
        when="optional, unless target_hidden_size differs from hidden_size",
        required=spec.target_hidden_size != spec.hidden_size,
    )
    if spec.norm_before_fc:
        yield Row("input_norm.weight", (joined,), "norm", "norm_before_fc", used, used)
    if spec.fc_norm:
        for index in range(spec.num_aux_hidden_states):
            yield Row(f"fc_norm.{index}.weight", (state,), "norm", "fc_norm", used, used)
    yield Row(FC, (hidden, joined), "matrix", "unless use_aux_hidden_state is false", used, used)
    if spec.bias:
        yield Row("fc.bias", (hidden,), "bias", "bias", used, used)


def _layer_rows(spec: DraftSpec, index: int, stored: Collection[str]) -> Iterator[Row]:
    layer, hidden = f"layers.{index}", _dim(spec, "hidden_size")
    # The first layer reads the embedding and the state side by side.
    width = _TWO * hidden if index == 0 else hidden
    yield from _pre_norm_rows(layer, hidden, index == 0, stored)
    if spec.mla:
        yield from _latent_attention_rows(spec, f"{layer}.self_attn", width)
    else:
        yield from _attention_rows(spec, f"{layer}.self_attn", width, stored)
    if spec.bias and not spec.attention_bias:
        yield Row(f"{layer}.self_attn.o_proj.bias", (hidden,), "bias", "optional, with bias", required=False)
    yield Row(f"{layer}.post_attention_layernorm.weight", (hidden,), "norm")
    yield from _mlp_rows(spec, f"{layer}.mlp", stored)


def _pre_norm_rows(layer: str, hidden: Dim, first: bool, stored: Collection[str]) -> Iterator[Row]:
    names = [f"{layer}.input_layernorm.weight", f"{layer}.hidden_norm.weight"]
    # A later layer has one norm here, and producers disagree on its name.
    chosen = next((name for name in names if name in stored), names[0])
    for name in names:
        needed = first or name == chosen
        yield Row(name, (hidden,), "norm", "always" if first else "either name, or both", needed, needed)


def _attention_rows(spec: DraftSpec, module: str, width: Dim, stored: Collection[str]) -> Iterator[Row]:
    head = _dim(spec, "head_dim")
    queries, keys = _dim(spec, "num_attention_heads") * head, _dim(spec, "num_key_value_heads") * head
    bias = "attention_bias" if spec.attention_bias else None
    if f"{module}.qkv_proj.weight" in stored:
        yield from _linear(f"{module}.qkv_proj", queries + _TWO * keys, width, bias)
    else:
        for name, rows in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys)):
            yield from _linear(f"{module}.{name}", rows, width, bias)
    yield from _linear(f"{module}.o_proj", _dim(spec, "hidden_size"), queries, bias)
    if spec.qk_norm:
        for name in ("q_norm", "k_norm"):
            yield Row(f"{module}.{name}.weight", (head,), "norm", "Qwen3-style layers")


def _latent_attention_rows(spec: DraftSpec, module: str, width: Dim) -> Iterator[Row]:
    heads, latent = _dim(spec, "num_attention_heads"), _dim(spec, "kv_lora_rank")
    still, rotating, value = (_dim(spec, key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    bias = "attention_bias" if spec.attention_bias else None
    if spec.q_lora_rank is None:
        yield from _linear(f"{module}.q_proj", heads * (still + rotating), width)
    else:
        rank = _dim(spec, "q_lora_rank")
        yield from _linear(f"{module}.q_a_proj", rank, width, bias)
        yield Row(f"{module}.q_a_layernorm.weight", (rank,), "norm")
        yield from _linear(f"{module}.q_b_proj", heads * (still + rotating), rank)
    yield from _linear(f"{module}.kv_a_proj_with_mqa", latent + rotating, width, bias)
    yield Row(f"{module}.kv_a_layernorm.weight", (latent,), "norm")
    yield from _linear(f"{module}.kv_b_proj", heads * (still + value), latent)
    yield from _linear(f"{module}.o_proj", _dim(spec, "hidden_size"), heads * value, bias)


def _mlp_rows(spec: DraftSpec, module: str, stored: Collection[str]) -> Iterator[Row]:
    hidden, inner = _dim(spec, "hidden_size"), _dim(spec, "intermediate_size")
    bias = "mlp_bias" if spec.mlp_bias else None
    if f"{module}.gate_up_proj.weight" in stored:
        yield from _linear(f"{module}.gate_up_proj", _TWO * inner, hidden, bias)
    else:
        yield from _linear(f"{module}.gate_proj", inner, hidden, bias)
        yield from _linear(f"{module}.up_proj", inner, hidden, bias)
    yield from _linear(f"{module}.down_proj", hidden, inner, bias)


def _output_rows(spec: DraftSpec) -> Iterator[Row]:
    hidden, drafted = _dim(spec, "hidden_size"), _dim(spec, "draft_vocab_size")
    when = "optional at the full vocabulary"
    borrowable = not spec.reduced and spec.target_hidden_size == spec.hidden_size
    yield Row(FINAL_NORM, (hidden,), "norm")
    yield Row(
        HEAD,
        (drafted, hidden),
        "matrix",
        when,
        not (borrowable or (spec.tie_word_embeddings and not spec.reduced)),
    )
    yield Row("d2t", (drafted,), "offsets", when, spec.reduced)
    yield Row("t2d", (_dim(spec, "vocab_size"),), "mask", "optional", required=False)
