"""The size of a draft: its parameter count, and the memory that it needs on each GPU."""

import math

from eagle3_spec.report.validation import Parameters
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.stored import BITS, float_code
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD, MAPS, Row, tensor_table, usual_rows
from eagle3_spec.wording import listing

# Tensor parallelism does not split the projections into MLA's latents. Every GPU has a full copy.
_UNSPLIT_MODULES = ("q_a_proj", "kv_a_proj_with_mqa")


def counted_rows(spec: DraftSpec, layout: Layout | None) -> list[Row]:
    """Return the rows of the required tensors, and of the optional ones that are stored."""
    if layout is None:
        return usual_rows(spec)
    return [row for name, row in tensor_table(spec, layout.tensors).items() if row.required or name in layout.tensors]


def count_parameters(spec: DraftSpec, layout: Layout | None) -> Parameters:
    """Count a draft's parameters. `layout` is None if only the config is available."""
    rows = counted_rows(spec, layout)
    total = sum(row.elements for row in rows)
    maps = sum(row.elements for row in rows if row.name in MAPS)
    return Parameters(
        total=total,
        weights=total - maps,
        vocab_maps=maps,
        stored=sum(tensor.elements for tensor in (*layout.tensors.values(), *layout.unknown)) if layout else None,
        assumed=None if layout else _assumed_tensors(rows),
    )


def _assumed_tensors(rows: list[Row]) -> str:
    """Describe the optional tensors that a count from the config alone includes."""
    names = {row.name for row in rows}
    optional = {
        "lm_head": HEAD in names,
        "d2t": "d2t" in names,
        "t2d": "d2t" in names,
        "embed_tokens": EMBEDDING in names,
    }
    present = listing(name for name, is_counted in optional.items() if is_counted)
    absent = listing(name for name, is_counted in optional.items() if not is_counted)
    return f"{present or 'the required tensors'}, and leaves out {absent}" if absent else present


def cache_bytes(spec: DraftSpec, tp: int = 1) -> int:
    """Return the bytes of KV cache for one token on each GPU. If the config sets no dtype, the engines use 16 bits."""
    mla_values = spec.kv_lora_rank + spec.qk_rope_head_dim  # MLA caches the latent and one rotary key
    values = mla_values if spec.mla else 2 * _kv_heads_per_gpu(spec, tp) * spec.head_dim
    return spec.num_hidden_layers * values * BITS[float_code(spec.dtype)] // 8


def target_cache_bytes(spec: DraftSpec, target: TargetSpec) -> int | None:
    """Return the bytes of the target's KV cache for one token, in the dtype that `cache_bytes` uses."""
    return target.cache.values_per_token * BITS[float_code(spec.dtype)] // 8 if target.cache else None


def weights_bytes(layout: Layout, tp: int) -> int:
    """Return the bytes of weights that each GPU loads, in their stored types. Scales are counted in full."""
    rows = ((layout.table[name], tensor) for name, tensor in layout.tensors.items() if name != "t2d")
    sizes = (math.ceil(tensor.nbytes * _fraction_per_gpu(row, layout.spec, tp)) for row, tensor in rows if row.used)
    return sum(sizes) + sum(scale.nbytes for scale in layout.scales.values())


def _kv_heads_per_gpu(spec: DraftSpec, tp: int) -> int:
    """Return the key/value heads on each GPU. If there are fewer heads than GPUs, each GPU has a copy of one."""
    return math.ceil(spec.num_key_value_heads / tp)


def _fraction_per_gpu(row: Row, spec: DraftSpec, tp: int) -> float:
    """Return the fraction of a tensor that each GPU holds under tensor parallelism."""
    # The outputs of o_proj and down_proj are summed over the GPUs, so their biases are not split.
    is_summed_bias = row.kind == "bias" and (row.role == "output" or ".down_proj." in row.name)
    if (
        row.role in ("fc", "norm", "map", "markov", "confidence")
        or is_summed_bias
        or any(name in row.name for name in _UNSPLIT_MODULES)
    ):
        return 1
    heads = spec.num_attention_heads
    kv_heads = spec.num_key_value_heads
    if row.role == "fused_qkv":
        return (heads / tp + 2 * _kv_heads_per_gpu(spec, tp)) / (heads + 2 * kv_heads)
    return _kv_heads_per_gpu(spec, tp) / kv_heads if row.role == "key_value" and not spec.mla else 1 / tp
