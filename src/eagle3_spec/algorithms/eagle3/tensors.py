"""The tensors of an EAGLE-3 draft: their shapes, and the names that trainers store them under."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from eagle3_spec.algorithms.eagle3.spec import Eagle3Spec
from eagle3_spec.spec.tensor_names import INDEX, TensorNames, layer_of
from eagle3_spec.spec.tensors.table import (
    FC,
    TWO,
    Dim,
    Row,
    attention_rows,
    dim_of,
    embedding_row,
    mlp_rows,
    norm_row,
    output_rows,
)

_MIDLAYER = re.compile(rf"^midlayer\.(?:{INDEX}\.)?")
LEGACY_NORMS = {"aux_norm_low": "fc_norm.0", "aux_norm_mid": "fc_norm.1", "aux_norm_high": "fc_norm.2"}
"""The older names of the fc_norm modules."""

# Each layer after the first has one norm before its attention. Trainers and engines disagree on that norm's name.
_LATER_LAYER_NORMS = ("input_layernorm", "hidden_norm")


class Eagle3Names(TensorNames):
    """EAGLE-3's tensor names. Most trainers call the only layer `midlayer`, and the table calls it `layers.0`."""

    own_roots = ("midlayer", "fc_norm", "input_norm", *LEGACY_NORMS)
    own_modules = ("input_norm", r"fc_norm\.[0-9]+")

    def table_name(self, unprefixed: str) -> str:
        name = _MIDLAYER.sub(lambda match: f"layers.{match[1] or 0}.", unprefixed)
        first, dot, rest = name.partition(".")
        return LEGACY_NORMS.get(first, first) + dot + rest

    def portable(self, canonical: str, layers: int) -> str:
        return canonical.replace("layers.0.", "midlayer.", 1) if layers == 1 else canonical

    def in_model(self, canonical: str) -> str:
        is_in_later_layer = layer_of(canonical) not in (None, 0)
        return canonical.replace("hidden_norm", "input_layernorm") if is_in_later_layer else canonical


NAMES = Eagle3Names()


def is_numbered_midlayer(stored: str) -> bool:
    match = _MIDLAYER.match(stored.removeprefix(NAMES.split(stored).prefix))
    return match is not None and match[1] is not None


def tensor_rows(spec: Eagle3Spec, stored: Collection[str]) -> Iterator[Row]:
    yield embedding_row(spec)
    yield from _fc_rows(spec)
    for index in range(spec.num_hidden_layers):
        yield from _layer_rows(spec, index, stored)
    yield from output_rows(spec)


def _fc_rows(spec: Eagle3Spec) -> Iterator[Row]:
    """Yield fc, which projects the aux hidden states to the draft's hidden size, and the norms before fc."""
    hidden = dim_of(spec, "hidden_size")
    target_hidden = dim_of(spec, "target_hidden_size")
    concatenated = dim_of(spec, "num_aux_hidden_states") * target_hidden
    used = spec.use_aux_hidden_state
    if spec.norm_before_fc:
        yield replace(norm_row("input_norm", concatenated, "norm_before_fc", used), has_tap_blocks=True)
    if spec.fc_norm:
        for index in range(spec.num_aux_hidden_states):
            yield replace(norm_row(f"fc_norm.{index}", target_hidden, "fc_norm", used), tap_index=index)
    when = "unless use_aux_hidden_state is false"
    yield Row(FC, (hidden, concatenated), "matrix", "fc", when, required=used, used=used, has_tap_blocks=True)
    if spec.bias:
        yield Row("fc.bias", (hidden,), "bias", "fc", "bias", required=used, used=used)


def _layer_rows(spec: Eagle3Spec, index: int, stored: Collection[str]) -> Iterator[Row]:
    layer = f"layers.{index}"
    hidden = dim_of(spec, "hidden_size")
    if index == 0:
        yield from (norm_row(f"{layer}.{name}", hidden) for name in ("input_layernorm", "hidden_norm"))
    else:
        yield from _later_layer_norm_rows(layer, hidden, stored)
    # The first layer's input is the token embedding concatenated with the hidden state.
    yield from attention_rows(spec, f"{layer}.self_attn", TWO * hidden if index == 0 else hidden, stored)
    if spec.bias and not spec.attention_bias:
        yield Row(f"{layer}.self_attn.o_proj.bias", (hidden,), "bias", "output", "optional, with bias", required=False)
    yield norm_row(f"{layer}.post_attention_layernorm", hidden)
    yield from mlp_rows(spec, f"{layer}.mlp", stored)


def _later_layer_norm_rows(layer: str, hidden: Dim, stored: Collection[str]) -> Iterator[Row]:
    """Yield a row for both names of the norm before attention. The model uses the first name that is stored."""
    chosen = next((name for name in _LATER_LAYER_NORMS if f"{layer}.{name}.weight" in stored), _LATER_LAYER_NORMS[0])
    for name, other_name in (_LATER_LAYER_NORMS, _LATER_LAYER_NORMS[::-1]):
        row = norm_row(f"{layer}.{name}", hidden, "either name, or both", used=name == chosen)
        yield replace(row, other_name=f"{layer}.{other_name}.weight")
