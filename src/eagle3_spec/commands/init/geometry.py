"""The sizes of the new draft: its attention, its MLP and its vocabulary."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from eagle3_spec.algorithms.training import Choice, Reference
from eagle3_spec.engines import DEFAULT_ENGINES, engine_for
from eagle3_spec.engines.reading import uneven_sizes
from eagle3_spec.errors import UsageError
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.target import TargetSpec, stated_size
from eagle3_spec.wording import listing

_USUAL_HEAD_DIM, _USUAL_GROUPS, _USUAL_VOCABULARY = 128, 8, 32_000
_COMMON_HEAD_DIMS = (8, 16, 32, 64, 128, 256)
_MOST_GPUS = 16
_MOST_HEADS = 1024
_WIDEST_MLP = 8


def _gpus(target: TargetSpec) -> int:
    """The most GPUs that the draft should split over. The engines split it as they split the target."""
    return math.gcd(target.heads or _MOST_GPUS, _MOST_GPUS)


def _nearest(wanted: float, candidates: Iterable[int]) -> int:
    """By ratio. A tie goes to the smaller."""
    return min(candidates, key=lambda number: max(number / wanted, wanted / number))


def _heads(wanted: float, target: TargetSpec) -> int:
    """transformers refuses a number of heads that does not divide the width, even if head_dim is stated."""
    step = math.gcd(_gpus(target), target.hidden_size)
    return _nearest(wanted, (n for n in range(step, _MOST_HEADS + 1, step) if target.hidden_size % n == 0))


def _groups(wanted: int, heads: int, target: TargetSpec) -> int:
    gpus = _gpus(target)
    return _nearest(wanted, (n for n in range(1, heads + 1) if heads % n == 0 and not (n % gpus and gpus % n)))


def _attention_values(heads: int, groups: int, head_dim: int) -> dict[str, int]:
    return {"num_attention_heads": heads, "num_key_value_heads": groups, "head_dim": head_dim}


def attention(target: TargetSpec, text: dict[str, Any], reference: Reference | None) -> Choice:
    if reference and not reference.spec.mla:
        like = reference.spec
        wanted, source = (like.num_attention_heads, like.num_key_value_heads, like.head_dim), f"as in {reference.name}"
        if target.hidden_size % like.num_attention_heads == 0:
            return Choice(_attention_values(*wanted), source)
    elif target.heads and not target.mla and target.head_dim in _COMMON_HEAD_DIMS:
        wanted = (target.heads, stated_size(text, "num_key_value_heads") or target.heads, target.head_dim)
        source = "as in the target"
    else:
        heads = _heads(target.hidden_size / _USUAL_HEAD_DIM, target)
        values = _attention_values(heads, _groups(_USUAL_GROUPS, heads, target), _USUAL_HEAD_DIM)
        why = "has MLA attention" if target.mla else "states no usual head size"
        return Choice(values, f"heads of the usual size, in a number that suits the width, since the target {why}")
    heads = _heads(wanted[0], target)
    chosen = heads, _groups(wanted[1], heads, target), wanted[2]
    changed = ", but with the nearest counts that divide the width and split over the GPUs"
    return Choice(_attention_values(*chosen), source + (changed if chosen != wanted else ""))


def mlp(target: TargetSpec, text: dict[str, Any], reference: Reference | None) -> Choice:
    if reference:
        return Choice({"intermediate_size": reference.spec.intermediate_size}, f"as in {reference.name}")
    has_experts = any("expert" in key and stated_size(text, key) for key in text)
    stated = stated_size(text, "intermediate_size_mlp", "intermediate_size", "ffn_hidden_size", "n_inner")
    # In a mixture of experts, a narrow intermediate_size is that of one expert.
    if stated and (not has_experts or stated >= 2 * target.hidden_size):
        wanted, reason = stated, "as in the target's dense layers" if has_experts else "as in the target"
    else:
        wanted, reason = 3 * target.hidden_size, "three times the width, since the target states no dense MLP"
    size = math.ceil(wanted / _gpus(target)) * _gpus(target)
    rounded = f", rounded up to split over {_gpus(target)} GPUs" if size != wanted else ""
    return Choice({"intermediate_size": size}, reason + rounded)


def vocabulary(target: TargetSpec, asked: int | None, reference: Reference | None) -> Choice:
    if asked and asked > target.vocab_size:
        raise UsageError(f"The target has only {target.vocab_size:,} tokens. Give a draft vocabulary within that.")
    if asked:
        size, reason = asked, "as asked"
    elif reference:
        size = reference.spec.draft_vocab_size if reference.spec.reduced else target.vocab_size
        reason = f"as in {reference.name}"
    else:
        size, reason = _USUAL_VOCABULARY, "the usual size, which keeps the head small and covers most text"
    if size >= target.vocab_size:
        reason = "the target's whole vocabulary. If the trainer then stores d2t and t2d, run `eagle3-spec fix`"
    return Choice({"draft_vocab_size": min(size, target.vocab_size)}, reason)


def cautions(spec: DraftSpec, target: TargetSpec) -> Iterator[str]:
    """Sizes that were asked for, or taken from a reference, may not suit this target."""
    gpus = math.gcd(_gpus(target), 8)
    if uneven := dict.fromkeys(
        name for key in DEFAULT_ENGINES for name in uneven_sizes(engine_for(key), spec, None, gpus)
    ):
        yield f"The target splits over {gpus} GPUs, but the draft does not, because of {listing(uneven)}."
    if spec.intermediate_size > _WIDEST_MLP * spec.hidden_size:
        yield f"The MLP is over {_WIDEST_MLP} times the draft's width. Follow a draft for a target of a similar size."
