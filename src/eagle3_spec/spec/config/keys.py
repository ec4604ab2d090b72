"""The keys that the contract knows, for telling a typing error from a leftover."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pydantic import BaseModel

from eagle3_spec.spec.paths import ConfigPath

_MAX_KEYS = 2000
_MIN_SIMILARITY = 0.86
# Real keys of targets and trainers that resemble ours.
_FOREIGN = (
    *("moe_intermediate_size", "intermediate_size_mlp", "org_vocab_size", "logits_scaling", "qk_head_dim"),
    *("num_target_layers", "num_global_key_value_heads", "num_linear_key_value_heads", "attn_factor", "modal_type"),
    *("mrope_interleaved", "attention_out_bias", "layer_norm_eps", "rope_local_theta", "use_qkv_bias"),
    *("swa_num_attention_heads", "swa_num_key_value_heads", "swa_head_dim", "swa_v_head_dim", "swa_rope_theta"),
    *("sliding_window_size", "partial_rotary_factors", "mtp_num_hidden_layers", "attention_head_dim"),
)


@dataclass(frozen=True)
class NearMiss:
    path: ConfigPath
    intended: str


def near_misses(model: BaseModel, data: dict[str, Any], path: ConfigPath = ()) -> Iterator[NearMiss]:
    known = type(model).model_fields
    for key, value in islice(data.items(), _MAX_KEYS):
        if key not in known:
            if intended := _intended_key(key, list(known), data):
                yield NearMiss((*path, key), intended)
        elif isinstance(inner := getattr(model, key), BaseModel) and isinstance(value, dict):
            yield from near_misses(inner, value, (*path, key))


def _intended_key(key: str, known: list[str], siblings: dict[str, Any]) -> str | None:
    if key in _FOREIGN or len(key) > 64:
        return None
    plain = key.strip().lower().replace("-", "_")
    if reordered := [name for name in known if sorted(name) == sorted(plain)]:
        return reordered[0]
    close = next(iter(difflib.get_close_matches(plain, known, n=1, cutoff=_MIN_SIMILARITY)), None)
    # Models have many special tokens whose names differ by a letter, such as eod_token_id and eos_token_id.
    if close and key.endswith("_token_id") and (close in siblings or len(key) == len(close)):
        return None
    return close
