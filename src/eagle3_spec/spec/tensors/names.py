"""Translate the names that producers store into the tensor table's."""

import re
from dataclasses import dataclass

_INDEX = r"(0|[1-9][0-9]{0,5})"
_ROOT = re.compile(
    r"(?:^|(?<=\.))(?:midlayer|layers|fc|fc_norm|input_norm|aux_norm_(?:low|mid|high)|norm|lm_head|embed_tokens"
    r"|d2t|t2d)(?=\.|$)"
)
_LAYER = re.compile(rf"layers\.{_INDEX}\.")
_MIDLAYER = re.compile(rf"^midlayer\.(?:{_INDEX}\.)?")
LEGACY_NORMS = {"aux_norm_low": "fc_norm.0", "aux_norm_mid": "fc_norm.1", "aux_norm_high": "fc_norm.2"}
_ROTARY_CACHES = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")

WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")
_PACKING = ("weight_scale_2", "weight_zero_point", "weight_shape")
_SCALES = (
    *WEIGHT_SCALES,
    *_PACKING,
    "input_zero_point",
    "input_scale",
    "output_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
)


@dataclass(frozen=True)
class Name:
    prefix: str
    """What a wrapper left in front, such as 'module.'."""
    canonical: str


def split_name(stored: str) -> Name:
    root = _ROOT.search(stored)
    if root is None:
        return Name("", stored)
    rest = _MIDLAYER.sub(lambda match: f"layers.{match[1] or 0}.", stored[root.start() :])
    first, dot, tail = rest.partition(".")
    return Name(stored[: root.start()], LEGACY_NORMS.get(first, first) + dot + tail)


def is_draft_name(stored: str) -> bool:
    return _ROOT.search(stored) is not None and ".lora_" not in stored


def portable_name(canonical: str, layers: int) -> str:
    """The spelling that most engine versions load: midlayer for a lone layer."""
    return canonical.replace("layers.0.", "midlayer.", 1) if layers == 1 else canonical


def layer_of(canonical: str) -> int | None:
    match = _LAYER.match(canonical)
    return int(match[1]) if match else None


def is_numbered_midlayer(stored: str) -> bool:
    match = _MIDLAYER.match(stored[len(split_name(stored).prefix) :])
    return match is not None and match[1] is not None


def is_scale(name: str) -> bool:
    return name.rpartition(".")[2] in _SCALES


def is_float_scale(name: str) -> bool:
    return not name.endswith(("zero_point", "weight_shape"))


def is_rotary_cache(name: str) -> bool:
    """A buffer that older code saved, and that every engine skips."""
    return name.endswith(_ROTARY_CACHES)
