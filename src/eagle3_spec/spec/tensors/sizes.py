"""The size of a draft: its parameter count, and the memory that it needs on each GPU."""

import math

from eagle3_spec.report.validation import Parameters
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.stored import BITS, float_code
from eagle3_spec.spec.tensors.table import EMBEDDING, MAPS, Row, tensor_table, usual_rows


def counted_rows(spec: DraftSpec, layout: Layout | None) -> list[Row]:
    """The required tensors, and the optional ones that are stored."""
    if layout is None:
        return usual_rows(spec)
    return [row for name, row in tensor_table(spec, layout.tensors).items() if row.required or name in layout.tensors]


def count_parameters(spec: DraftSpec, layout: Layout | None) -> Parameters:
    rows = counted_rows(spec, layout)
    total = sum(row.elements for row in rows)
    maps = sum(row.elements for row in rows if row.name in MAPS)
    return Parameters(
        total=total,
        weights=total - maps,
        vocab_maps=maps,
        stored=sum(tensor.elements for tensor in (*layout.tensors.values(), *layout.unknown)) if layout else None,
        assumed=None if layout else _assumption(rows),
    )


def _assumption(rows: list[Row]) -> str:
    names = {row.name for row in rows}
    maps = "both vocabulary maps" if "d2t" in names else "no vocabulary maps"
    return f"a head, {maps} and {'an' if EMBEDDING in names else 'no'} embedding table"


# MLA projects into its latents on every GPU.
_UNSPLIT_MODULES = ("q_a_proj", "kv_a_proj_with_mqa")


def cache_bytes(spec: DraftSpec, tp: int = 1) -> int:
    """For one token. MLA caches the latent and one rotary key. Without a stated dtype, the engines run in 16 bits."""
    width = spec.kv_lora_rank + spec.qk_rope_head_dim if spec.mla else 2 * _own_groups(spec, tp) * spec.head_dim
    return spec.num_hidden_layers * width * BITS[float_code(spec.dtype)] // 8


def weights_bytes(layout: Layout, tp: int) -> int:
    """The tensors that the engines load, at the size at which they are stored. Scales count whole."""
    rows = ((layout.table[name], tensor) for name, tensor in layout.tensors.items() if name != "t2d")
    shares = (math.ceil(tensor.nbytes * _share(row, layout.spec, tp)) for row, tensor in rows if row.used)
    return sum(shares) + sum(scale.nbytes for scale in layout.scales.values())


def _own_groups(spec: DraftSpec, tp: int) -> int:
    """With fewer key/value heads than GPUs, each GPU keeps a copy of one."""
    return math.ceil(spec.num_key_value_heads / tp)


def _share(row: Row, spec: DraftSpec, tp: int) -> float:
    is_summed_bias = row.kind == "bias" and (row.role == "output" or ".down_proj." in row.name)
    if row.role in ("fc", "norm", "map") or is_summed_bias or any(name in row.name for name in _UNSPLIT_MODULES):
        return 1
    heads, groups = spec.num_attention_heads, spec.num_key_value_heads
    if row.role == "fused_qkv":
        return (heads / tp + 2 * _own_groups(spec, tp)) / (heads + 2 * groups)
    return _own_groups(spec, tp) / groups if row.role == "key_value" and not spec.mla else 1 / tp
