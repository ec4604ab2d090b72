"""Choose the sizes of a new draft's attention, so that the draft splits over the same GPUs as its target."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from eagle3_spec.algorithms.training import FROM_TARGET, Choice, Config, Reference
from eagle3_spec.spec.draft import MLA_SIZES
from eagle3_spec.spec.target import TargetSpec, first_positive_int

_USUAL_HEAD_DIM = 128
_USUAL_KV_HEADS = 8
_COMMON_HEAD_DIMS = (8, 16, 32, 64, 128, 256)
_MAX_GPUS = 16
_MAX_HEADS = 1024
_GPUS_PER_NODE = 8
_USUAL_MLA_SIZES = dict(zip(MLA_SIZES, (1536, 512, 128, 64, 128), strict=True))


class _AttentionSizes(NamedTuple):
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int


def max_tensor_parallel(target: TargetSpec) -> int:
    """Return the largest number of GPUs that the draft should split over. Engines split it like the target."""
    return math.gcd(target.heads or _MAX_GPUS, _MAX_GPUS)


def gpus_per_node(target: TargetSpec) -> int:
    """Return the largest number of one node's GPUs that the target can be split over."""
    return math.gcd(max_tensor_parallel(target), _GPUS_PER_NODE)


def mla_attention(target: TargetSpec, target_config: Config, reference: Reference | None) -> Choice:
    sizes: Config
    if reference and reference.spec.mla:
        # In a `DraftSpec`, a q_lora_rank of 0 stands for null, which means that the query is not compressed.
        sizes = {key: getattr(reference.spec, key) or None for key in MLA_SIZES}
        heads = reference.spec.num_attention_heads
        reason = f"copied from {reference.name}"
    elif target.mla and target.heads:
        sizes = {key: first_positive_int(target_config, key) or usual for key, usual in _USUAL_MLA_SIZES.items()}
        heads = target.heads
        reason = FROM_TARGET
        if not first_positive_int(target_config, "q_lora_rank"):
            reason += ", apart from q_lora_rank, which vLLM needs"
    else:
        sizes = dict(_USUAL_MLA_SIZES)
        heads = _nearest_valid_sizes(target.hidden_size / _USUAL_HEAD_DIM, 1, 0, target).num_attention_heads
        reason = "DeepSeek-V3's sizes for each head, because the target does not use MLA"
    return Choice({"num_attention_heads": heads} | sizes, reason)


def standard_attention(target: TargetSpec, target_config: Config, reference: Reference | None) -> Choice:
    if reference and not reference.spec.mla:
        like = reference.spec
        preferred = _AttentionSizes(like.num_attention_heads, like.num_key_value_heads, like.head_dim)
        reason = f"copied from {reference.name}"
        if target.hidden_size % like.num_attention_heads == 0:
            return Choice(preferred._asdict(), reason)
    elif target.heads and not target.mla and target.head_dim in _COMMON_HEAD_DIMS:
        kv_heads = first_positive_int(target_config, "num_key_value_heads") or target.heads
        preferred = _AttentionSizes(target.heads, kv_heads, target.head_dim)
        reason = FROM_TARGET
    else:
        sizes = _nearest_valid_sizes(target.hidden_size / _USUAL_HEAD_DIM, _USUAL_KV_HEADS, _USUAL_HEAD_DIM, target)
        cause = "uses MLA attention" if target.mla else "does not have a common head_dim"
        return Choice(sizes._asdict(), f"the usual sizes for this hidden size, because the target {cause}")
    sizes = _nearest_valid_sizes(*preferred, target)
    if sizes != preferred:
        reason += ", but with the nearest head counts that divide the hidden size and allow tensor parallelism"
    return Choice(sizes._asdict(), reason)


def _nearest_valid_sizes(heads: float, kv_heads: int, head_dim: int, target: TargetSpec) -> _AttentionSizes:
    """Return the head counts closest to these that transformers accepts and that split over the target's GPUs."""
    gpus = max_tensor_parallel(target)
    step = math.gcd(gpus, target.hidden_size)
    # transformers rejects a number of heads that does not divide the hidden size, even if the config sets head_dim.
    valid_heads = _nearest(heads, (n for n in range(step, _MAX_HEADS + 1, step) if target.hidden_size % n == 0))
    # Key/value heads must either split evenly over the GPUs, or be replicated evenly on them.
    divisors = (n for n in range(1, valid_heads + 1) if valid_heads % n == 0)
    valid_kv_heads = _nearest(kv_heads, (n for n in divisors if n % gpus == 0 or gpus % n == 0))
    return _AttentionSizes(valid_heads, valid_kv_heads, head_dim)


def _nearest(preferred: float, candidates: Iterable[int]) -> int:
    """Return the candidate whose ratio to `preferred` is closest to 1. In a tie, the first candidate wins."""
    return min(candidates, key=lambda number: max(number / preferred, preferred / number))
