"""The keys that the contract knows, for telling a typing error from a leftover."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pydantic import BaseModel

from eagle3_spec.spec.pointers import Place

_MOST_KEYS = 2000
_LEAST_LIKENESS = 0.86
# Real keys of targets and trainers that resemble ours.
_FOREIGN = frozenset(
    {
        *(
            "moe_intermediate_size",
            "intermediate_size_mlp",
            "org_vocab_size",
            "logits_scaling",
            "qk_head_dim",
        ),
        *("num_target_layers", "num_global_key_value_heads", "num_linear_key_value_heads", "attn_factor"),
        *("mrope_interleaved", "attention_out_bias", "layer_norm_eps", "rope_local_theta", "use_qkv_bias"),
        *(
            "swa_num_attention_heads",
            "swa_num_key_value_heads",
            "swa_head_dim",
            "swa_v_head_dim",
            "swa_rope_theta",
        ),
        *("sliding_window_size", "partial_rotary_factors", "mtp_num_hidden_layers", "attention_head_dim"),
        "modal_type",
    }
)


@dataclass(frozen=True)
class NearMiss:
    place: Place
    meant: str


def near_misses(model: BaseModel, data: dict[str, Any], place: Place = ()) -> Iterator[NearMiss]:
    known = type(model).model_fields
    for key, value in islice(data.items(), _MOST_KEYS):
        if key not in known:
            if meant := _meant(key, list(known), data):
                yield NearMiss((*place, key), meant)
        elif isinstance(inner := getattr(model, key), BaseModel) and isinstance(value, dict):
            yield from near_misses(inner, value, (*place, key))


def _meant(key: str, known: list[str], siblings: dict[str, Any]) -> str | None:
    if key in _FOREIGN or len(key) > 64:
        return None
    plain = key.strip().lower().replace("-", "_")
    swapped = [name for name in known if sorted(name) == sorted(plain)]
    close = swapped or difflib.get_close_matches(plain, known, n=1, cutoff=_LEAST_LIKENESS)
    # Models name many special tokens, a letter apart: eod_token_id, sep_token_id.
    if not close or (key.endswith("_token_id") and (close[0] in siblings or len(key) == len(close[0])) and not swapped):
        return None
    return close[0]
