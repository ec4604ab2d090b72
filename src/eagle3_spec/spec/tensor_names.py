"""Translate the tensor names that trainers store into the names in the tensor table, called canonical names."""

import re
from dataclasses import dataclass
from typing import ClassVar

INDEX = r"(0|[1-9][0-9]{0,5})"  # a layer index, without leading zeros
_LAYER = re.compile(rf"layers\.{INDEX}\.")
_SHARED_MODULES = ("fc", "norm", "lm_head", "embed_tokens")
_ROTARY_CACHES = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")

WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")
_SCALES = (
    *WEIGHT_SCALES,
    *("weight_scale_2", "weight_zero_point", "weight_shape"),
    *("input_zero_point", "input_scale", "output_scale", "q_scale", "k_scale", "v_scale", "kv_scale"),
)


@dataclass(frozen=True)
class Name:
    prefix: str
    """The prefix that a wrapper module added, such as 'module.'."""
    canonical: str


class TensorNames:
    """The names under which one algorithm's tensors may be stored."""

    own_roots: ClassVar[tuple[str, ...]] = ()
    """Regular expressions for the first part of a stored name, for the modules that only this algorithm has."""
    own_modules: ClassVar[tuple[str, ...]] = ()
    """Regular expressions for the canonical names of the algorithm's own modules outside the layers."""

    def __init__(self) -> None:
        roots = "|".join(("layers", *_SHARED_MODULES, "d2t", "t2d", *self.own_roots))
        self._root = re.compile(rf"(?:^|(?<=\.))(?:{roots})(?=\.|$)")
        self._top_level = re.compile(rf"({'|'.join((*_SHARED_MODULES, *self.own_modules))})\.(weight|bias)|d2t|t2d")

    def split(self, stored: str) -> Name:
        if (root := self._root.search(stored)) is None:
            return Name("", stored)
        return Name(stored[: root.start()], self.table_name(stored[root.start() :]))

    def is_known(self, stored: str) -> bool:
        """Return whether a stored name contains one of the draft's modules, and is not part of a LoRA adapter."""
        return self._root.search(stored) is not None and ".lora_" not in stored

    def is_top_level(self, canonical: str) -> bool:
        """Return whether the name belongs to a known module outside the layers."""
        return self._top_level.fullmatch(canonical) is not None

    def table_name(self, unprefixed: str) -> str:
        """Translate a stored name, without its prefix, into the name in the tensor table."""
        return unprefixed

    def portable(self, canonical: str, layers: int) -> str:
        """Return the name that the most engine releases load, for a draft with this many layers."""
        return canonical

    def in_model(self, canonical: str) -> str:
        """Return the name in the torch model. It differs from `canonical` only for a row that has an `other_name`."""
        return canonical


def layer_of(canonical: str) -> int | None:
    """Return the index of the layer that a tensor belongs to, or None if it is outside the layers."""
    match = _LAYER.match(canonical)
    return int(match[1]) if match else None


def is_scale(name: str) -> bool:
    """Return whether the tensor holds quantisation data: a scale, a zero point or a packed matrix's shape."""
    return name.rpartition(".")[2] in _SCALES


def is_float_scale(name: str) -> bool:
    return not name.endswith(("zero_point", "weight_shape"))


def is_rotary_cache(name: str) -> bool:
    """Return whether the tensor is a RoPE buffer. Older trainers saved these, and every engine skips them."""
    return name.endswith(_ROTARY_CACHES)
