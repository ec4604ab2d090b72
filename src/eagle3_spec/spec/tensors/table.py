"""The tensor table: the name and shape of every tensor that a draft must or may have.

The shape checks, the parameter counts, `synth` and the docs all use this table. Each algorithm builds its rows from the
functions here.
"""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Literal

from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.tensors.stored import StoredTensor, float_code

Kind = Literal["matrix", "norm", "bias", "offsets", "mask", "extra"]
"""What a tensor holds. "extra" is a weight of an extra head, which the statistical rules leave out."""
Role = Literal[
    "embedding", "fc", "query", "key_value", "fused_qkv", "output", "mlp", "norm", "head", "map", "markov", "confidence"
]

HEAD = "lm_head.weight"
EMBEDDING = "embed_tokens.weight"
FINAL_NORM = "norm.weight"
FC = "fc.weight"
MAPS = ("d2t", "t2d")
_MAP_DTYPES = {"d2t": "I64", "t2d": "BOOL"}


@dataclass(frozen=True)
class Dim:
    """The size of an axis, with the formula and the config fields that it was computed from."""

    formula: str
    value: int
    fields: tuple[str, ...] = ()

    def __mul__(self, other: "Dim") -> "Dim":
        return Dim(f"{self.formula} × {other.formula}", self.value * other.value, self.fields + other.fields)

    def __add__(self, other: "Dim") -> "Dim":
        return Dim(f"({self.formula} + {other.formula})", self.value + other.value, self.fields + other.fields)


TWO = Dim("2", 2)


@dataclass(frozen=True)
class Row:
    name: str
    """The canonical name. It always starts with layers.N for a layer's tensor, whatever name the checkpoint uses."""
    dims: tuple[Dim, ...]
    kind: Kind
    role: Role
    when: str = "always"
    """The condition under which a draft has the tensor, as the docs and the messages print it."""
    required: bool = True
    used: bool = True
    """Whether the forward pass uses the tensor. An unused tensor may still be stored."""
    split_axis: int | None = None
    """The axis that the engines slice for tensor parallelism, without checking its length first."""
    other_name: str | None = None
    """A second name under which the same tensor may be stored."""
    has_tap_blocks: bool = False
    """Whether the last axis consists of one block for each tap, in the order of the taps."""
    tap_index: int | None = None
    """For a tensor that exists once for each tap, the position of its tap."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(dim.value for dim in self.dims)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def is_transpose(self, shape: tuple[int, ...]) -> bool:
        return shape != self.shape and shape[::-1] == self.shape

    def excess(self, shape: tuple[int, ...]) -> int:
        """Return the actual minus the expected length along the split axis, or 0 if another axis is wrong."""
        axis = self.split_axis
        if axis is None or len(shape) != 2 or shape[1 - axis] != self.shape[1 - axis]:
            return 0
        return shape[axis] - self.shape[axis]

    @property
    def formula(self) -> str:
        return f"[{', '.join(dim.formula for dim in self.dims)}]"


def tensor_table(spec: DraftSpec, stored: Collection[str] = ()) -> dict[str, Row]:
    """Return the row of every tensor that the draft must or may have, by name.

    The names in `stored` select between equivalent forms, such as fused and separate projections.
    """
    return {row.name: row for row in spec.algorithm.tensors(spec, stored)}


def usual_rows(spec: DraftSpec) -> list[Row]:
    """Return the rows of the tensors that a draft is assumed to have if only its config is available."""
    usual = {*spec.usual_shared_tensors, *(MAPS if spec.has_reduced_vocab else ())}
    return [row for row in tensor_table(spec).values() if row.required or row.name in usual]


def usual_tensors(spec: DraftSpec) -> list[StoredTensor]:
    """Return the tensors of `usual_rows`, with the names and types that a trainer would give them."""
    tensors = []
    for row in usual_rows(spec):
        name = row.name if spec.trainer_format.is_speculators else spec.names.portable(row.name, spec.num_hidden_layers)
        tensors.append(StoredTensor(name, _MAP_DTYPES.get(name, float_code(spec.dtype)), row.shape, "", 0))
    return tensors


def unfused(spec: DraftSpec, name: str, height: int) -> list[tuple[str, range]]:
    """Split a fused projection of `height` rows, and return the name and the range of rows of each part.

    Any other tensor is returned as one part, under its name in the torch model.
    """
    if ".qkv_proj." in name:
        keys = spec.num_key_value_heads * spec.head_dim
        ends = {"q": height - 2 * keys, "k": height - keys, "v": height}
    elif ".gate_up_proj." in name:
        ends = {"gate": height // 2, "up": height}
    else:
        return [(spec.names.in_model(name), range(height))]
    names = (re.sub("qkv|gate_up", part, name) for part in ends)
    row_ranges = starmap(range, pairwise([0, *ends.values()]))
    return list(zip(names, row_ranges, strict=True))


def dim_of(spec: DraftSpec, field: str) -> Dim:
    return Dim(field, getattr(spec, field), (field,))


def norm_row(name: str, size: Dim, when: str = "always", used: bool = True) -> Row:
    return Row(f"{name}.weight", (size,), "norm", "norm", when, required=used, used=used)


def _linear_rows(
    name: str, role: Role, dims: tuple[Dim, Dim], bias_flag: str | None = None, split_axis: int | None = None
) -> Iterator[Row]:
    """Yield the weight of a linear module, and its bias if `bias_flag` names the setting that adds one."""
    yield Row(f"{name}.weight", dims, "matrix", role, split_axis=split_axis)
    if bias_flag:
        yield Row(f"{name}.bias", dims[:1], "bias", role, when=bias_flag)


def embedding_row(spec: DraftSpec) -> Row:
    dims = dim_of(spec, "vocab_size"), dim_of(spec, "hidden_size")
    when = "optional, unless target_hidden_size differs from hidden_size"
    return Row(EMBEDDING, dims, "matrix", "embedding", when, required=spec.target_hidden_size != spec.hidden_size)


def attention_rows(spec: DraftSpec, module: str, input_size: Dim, stored: Collection[str]) -> Iterator[Row]:
    if spec.mla:
        return _latent_attention_rows(spec, module, input_size)
    return _grouped_attention_rows(spec, module, input_size, stored)


def _grouped_attention_rows(spec: DraftSpec, module: str, input_size: Dim, stored: Collection[str]) -> Iterator[Row]:
    head = dim_of(spec, "head_dim")
    queries = dim_of(spec, "num_attention_heads") * head
    keys = dim_of(spec, "num_key_value_heads") * head
    bias = "attention_bias" if spec.attention_bias else None
    if f"{module}.qkv_proj.weight" in stored:
        yield from _linear_rows(f"{module}.qkv_proj", "fused_qkv", (queries + TWO * keys, input_size), bias)
    else:
        yield from _linear_rows(f"{module}.q_proj", "query", (queries, input_size), bias, split_axis=0)
        yield from _linear_rows(f"{module}.k_proj", "key_value", (keys, input_size), bias, split_axis=0)
        yield from _linear_rows(f"{module}.v_proj", "key_value", (keys, input_size), bias, split_axis=0)
    yield from _linear_rows(f"{module}.o_proj", "output", (dim_of(spec, "hidden_size"), queries), bias, split_axis=1)
    if spec.qk_norm:
        yield from (norm_row(f"{module}.{name}", head, "Qwen3-style layers") for name in ("q_norm", "k_norm"))


def _latent_attention_rows(spec: DraftSpec, module: str, input_size: Dim) -> Iterator[Row]:
    heads = dim_of(spec, "num_attention_heads")
    latent = dim_of(spec, "kv_lora_rank")
    nope, rope, value = (dim_of(spec, key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    queries = heads * (nope + rope)
    hidden = dim_of(spec, "hidden_size")
    bias = "attention_bias" if spec.attention_bias else None
    if spec.q_lora_rank is None:
        yield from _linear_rows(f"{module}.q_proj", "query", (queries, input_size), split_axis=0)
    else:
        rank = dim_of(spec, "q_lora_rank")
        yield from _linear_rows(f"{module}.q_a_proj", "query", (rank, input_size), bias)
        yield norm_row(f"{module}.q_a_layernorm", rank)
        yield from _linear_rows(f"{module}.q_b_proj", "query", (queries, rank))
    yield from _linear_rows(f"{module}.kv_a_proj_with_mqa", "key_value", (latent + rope, input_size), bias)
    yield norm_row(f"{module}.kv_a_layernorm", latent)
    yield from _linear_rows(f"{module}.kv_b_proj", "key_value", (heads * (nope + value), latent))
    yield from _linear_rows(f"{module}.o_proj", "output", (hidden, heads * value), bias, split_axis=1)


def mlp_rows(spec: DraftSpec, module: str, stored: Collection[str]) -> Iterator[Row]:
    hidden = dim_of(spec, "hidden_size")
    inner = dim_of(spec, "intermediate_size")
    bias = "mlp_bias" if spec.mlp_bias else None
    if f"{module}.gate_up_proj.weight" in stored:
        yield from _linear_rows(f"{module}.gate_up_proj", "mlp", (TWO * inner, hidden), bias)
    else:
        yield from _linear_rows(f"{module}.gate_proj", "mlp", (inner, hidden), bias, split_axis=0)
        yield from _linear_rows(f"{module}.up_proj", "mlp", (inner, hidden), bias, split_axis=0)
    yield from _linear_rows(f"{module}.down_proj", "mlp", (hidden, inner), bias, split_axis=1)


def output_rows(spec: DraftSpec) -> Iterator[Row]:
    """Yield the final norm, lm_head and the vocabulary maps."""
    hidden = dim_of(spec, "hidden_size")
    draft_vocab = dim_of(spec, "draft_vocab_size")
    when = "optional at the full vocabulary"
    can_use_target_head = not spec.has_reduced_vocab and (
        spec.target_hidden_size == spec.hidden_size or spec.tie_word_embeddings
    )
    yield norm_row("norm", hidden)
    yield Row(HEAD, (draft_vocab, hidden), "matrix", "head", when, required=not can_use_target_head)
    yield Row("d2t", (draft_vocab,), "offsets", "map", when, required=spec.has_reduced_vocab)
    yield Row("t2d", (dim_of(spec, "vocab_size"),), "mask", "map", "optional", required=False)
