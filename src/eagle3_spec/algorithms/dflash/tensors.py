"""The tensors of a DFlash or DSpark draft: their shapes, and the names that trainers store them under."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from eagle3_spec.algorithms.dflash.spec import MARKOV_EMBEDDING, MARKOV_MODULES, BlockSpec
from eagle3_spec.spec.tensor_names import TensorNames
from eagle3_spec.spec.tensors.table import (
    FC,
    TWO,
    Dim,
    Role,
    Row,
    attention_rows,
    dim_of,
    embedding_row,
    mlp_rows,
    norm_row,
    output_rows,
)

TRANSFORMERS_ALIASES = {"encoder.fc.": "fc.", "encoder.output_norm_enc.": "hidden_norm."}
"""transformers' names for two modules. Both engines accept them."""
ALIASES = TRANSFORMERS_ALIASES | {f"logit_head.{head}.": f"{head}." for head in ("markov_head", "confidence_head")}
"""The start of each other name for a tensor, and its replacement. Early SpecForge releases wrote logit_head."""


class BlockNames(TensorNames):
    own_roots = ("hidden_norm", "encoder", "logit_head", "markov_head", "confidence_head")
    own_modules = ("hidden_norm", r"markov_head\.(?:markov_w[12]|gate_proj|joint_proj)", r"confidence_head\.proj")

    def table_name(self, unprefixed: str) -> str:
        alias = next(filter(unprefixed.startswith, ALIASES), None)
        return unprefixed.replace(alias, ALIASES[alias], 1) if alias else unprefixed


NAMES = BlockNames()


def tensor_rows(spec: BlockSpec, stored: Collection[str]) -> Iterator[Row]:
    spec = replace(spec, qk_norm=True, mla=False, mlp_bias=False)  # the layers are always Qwen3's
    hidden = dim_of(spec, "hidden_size")
    concatenated = dim_of(spec, "num_aux_hidden_states") * dim_of(spec, "target_hidden_size")
    yield embedding_row(spec)
    yield Row(FC, (hidden, concatenated), "matrix", "fc", has_tap_blocks=True)
    yield norm_row("hidden_norm", hidden)
    for index in range(spec.num_hidden_layers):
        layer = f"layers.{index}"
        yield norm_row(f"{layer}.input_layernorm", hidden)
        yield from (
            replace(row, when="always") if row.kind == "norm" else row
            for row in attention_rows(spec, f"{layer}.self_attn", hidden, stored)
        )
        yield norm_row(f"{layer}.post_attention_layernorm", hidden)
        yield from mlp_rows(spec, f"{layer}.mlp", stored)
    yield from output_rows(spec)
    if spec.markov_rank:
        yield from _markov_rows(spec)
    if spec.enable_confidence_head:
        inputs = hidden + dim_of(spec, "markov_rank") if spec.confidence_head_with_markov else hidden
        yield from _linear_rows("confidence_head.proj", "confidence", Dim("1", 1), inputs, "enable_confidence_head")


def _markov_rows(spec: BlockSpec) -> Iterator[Row]:
    hidden = dim_of(spec, "hidden_size")
    rank = dim_of(spec, "markov_rank")
    when = "markov_rank above 0"
    yield Row(MARKOV_EMBEDDING, (dim_of(spec, "vocab_size"), rank), "extra", "markov", when)
    yield Row("markov_head.markov_w2.weight", (dim_of(spec, "draft_vocab_size"), rank), "extra", "markov", when)
    if module := MARKOV_MODULES.get(spec.markov_head_type):
        is_gated = spec.markov_head_type == "gated"
        outputs, inputs = (rank, hidden + rank) if is_gated else (Dim("3", 3) * rank, TWO * rank + hidden)
        yield from _linear_rows(module, "markov", outputs, inputs, f"markov_head_type {spec.markov_head_type}")


def _linear_rows(module: str, role: Role, outputs: Dim, inputs: Dim, when: str) -> Iterator[Row]:
    yield Row(f"{module}.weight", (outputs, inputs), "extra", role, when)
    yield Row(f"{module}.bias", (outputs,), "extra", role, when)
