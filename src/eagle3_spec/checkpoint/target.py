"""A lazy view of a target model. It reads only its config and some rows of its weights."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

from eagle3_spec.algorithms import ALGORITHMS
from eagle3_spec.caching import cached_property
from eagle3_spec.checkpoint.sidefiles import has_tokenizer_code, side_quantisation
from eagle3_spec.errors import CannotCheckError, UsageError
from eagle3_spec.io.arrays import row_bytes, spread, unpack
from eagle3_spec.io.containers import CONTAINERS, holds_config
from eagle3_spec.io.faults import FileFault, UnsupportedFile, unreadable
from eagle3_spec.io.jsondoc import read_json
from eagle3_spec.io.locate import Location, SourceLike, locate
from eagle3_spec.io.sources.base import Source
from eagle3_spec.io.weights import MAX_INDEX_BYTES, is_weight_file, read_contents
from eagle3_spec.spec.config.gguf import TARGET_MODULES
from eagle3_spec.spec.target import NotATarget, target_spec
from eagle3_spec.spec.tensors.stored import FLOATS, StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, FINAL_NORM, HEAD
from eagle3_spec.wording import printable

_NAME_ENDINGS = {
    EMBEDDING: (EMBEDDING, "wte.weight", "word_embeddings.weight", "embed_in.weight"),
    HEAD: (HEAD, "embed_out.weight"),
    FINAL_NORM: (f"model.{FINAL_NORM}",),
}
_GGUF_NAMES = {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in TARGET_MODULES.items()}
_OTHER_TOWERS = ("vision", "visual", "audio", "talker", "mtp", "layers.")
_SAMPLED_ROWS = 16
# Well above what a cast between 16-bit types does to a row.
_SAME_BELOW = 0.01


@dataclass(frozen=True)
class Similarity:
    distance: float
    """The sampled rows' difference, relative to the target's."""
    cosine: float

    @property
    def same(self) -> bool:
        return self.distance < _SAME_BELOW


class Target:
    def __init__(self, location: Location, config: dict[str, Any]) -> None:
        self.location, self.config, self.table = location, config, cache(self._table)
        self.spec = target_spec(config, side_quantisation(location))

    @cached_property
    def has_tokenizer_code(self) -> bool:
        return has_tokenizer_code(self.location)

    @cached_property
    def _weight_map(self) -> dict[str, str] | None:
        source = self.location.source
        index = next((item.index_name for item in CONTAINERS if item.index_name in source.names), None)
        found = read_json(source, index, MAX_INDEX_BYTES).data.get("weight_map") if index else None
        return found if isinstance(found, dict) else None

    @cached_property
    def weight_files(self) -> list[str]:
        """The files that transformers loads: the first container's usual file, or else the shards of its index."""
        source = self.location.source
        for container in CONTAINERS:
            if container.usual_name in source.names:
                return [str(container.usual_name)]
            if container.index_name in source.names:
                listed = list((self._weight_map or {}).values())
                return [name for name in source.names if name in listed]
        return []

    def watch_weights(self) -> int:
        """Fetch the weights files, so that a later change to one is noticed. Return their total size."""
        source = self.location.source
        try:
            for name in self.weight_files:
                source.path(name)
            return sum(map(source.size, self.weight_files))
        except FileFault as fault:
            raise CannotCheckError(printable(f"The target cannot be read: {fault.message} {fault.hint}")) from None

    def _table(self, name: str) -> StoredTensor | None:
        """The target's embedding table, head or final norm, where it is at hand and stored as plain floats."""
        if self.location.is_config_only:
            return None
        with suppress(FileFault, UnsupportedFile):  # such as the pointers of a clone without LFS
            stored = self._find(_NAME_ENDINGS[name])
            if (first := next(stored, None)) is None:
                return self.table(EMBEDDING) if name == HEAD and self.spec.may_be_tied else None
            return next(filter(self._is_plain, chain([first], stored)), None)
        return None

    def has_bias(self, name: str) -> bool:
        """Whether the head or the final norm, which must be at hand, has a bias too."""
        with suppress(FileFault, UnsupportedFile):  # a second copy of the weights may be unreadable
            return any(self._find(tuple(ending.replace(".weight", ".bias") for ending in _NAME_ENDINGS[name])))
        return False

    def _find(self, endings: tuple[str, ...]) -> Iterator[StoredTensor]:
        def wanted(name: str) -> bool:
            return name.endswith(endings) and not any(word in name for word in _OTHER_TOWERS)

        source = self.location.source
        if self.location.config_container:
            tensors = read_contents(source, self.location.config_name).tensors
            yield from (tensor for tensor in tensors if wanted(_GGUF_NAMES.get(tensor.name, "")))
            return
        names = [name for name in source.names if is_weight_file(name) and not holds_config(name)]
        files = [name for container in CONTAINERS for name in names if name.endswith(container.suffix)]
        if self._weight_map is not None:
            listed = [file for name, file in self._weight_map.items() if wanted(name)]
            if absent := [file for file in listed if file not in files]:  # an absent head is not a tied one
                raise unreadable(str(absent[0]), "it is not among the target's files")
            files = listed
        for file in files:
            yield from (tensor for tensor in read_contents(source, file).tensors if wanted(tensor.name))

    def _is_plain(self, tensor: StoredTensor) -> bool:
        is_plain = tensor.dtype in FLOATS and not tensor.strides and tensor.shape[-1:] == (self.spec.hidden_size,)
        return is_plain and tensor.offset + tensor.span <= self.location.source.size(tensor.file)

    def compare(self, name: str, source: Source, own: StoredTensor) -> Similarity | None:
        """Compare a sample of the draft's rows with the target's. None if they cannot be compared."""
        theirs = self.table(name)
        if theirs is None or own.dtype not in FLOATS or own.strides or own.shape[1:] != theirs.shape[1:]:
            return None
        sample = spread(min(own.shape[0], theirs.shape[0]), _SAMPLED_ROWS)
        mine = unpack(own.dtype, row_bytes(source, own, sample))
        other = unpack(theirs.dtype, row_bytes(self.location.source, theirs, sample))
        scale, distance = math.hypot(*other) or 1.0, math.dist(mine, other)
        product = sum(a * b for a, b in zip(mine, other, strict=True))
        return Similarity(distance / scale, product / scale / (math.hypot(*mine) or 1.0))


def open_target(given: SourceLike) -> Target:
    try:
        location = locate(given, is_draft=False)
        if not location.is_config_only and location.config_name not in location.source.names:
            raise UsageError(f"{location.label} has no config.json.")
        name, source = location.config_name, location.source
        config = (
            (read_contents(source, name).config or {}) if location.config_container else read_json(source, name).data
        )
        classes = str(config.get("architectures")).lower()
        if "draft_vocab_size" in config or any(algorithm.name in classes for algorithm in ALGORITHMS):
            raise UsageError(f"{location.label} is itself a draft. Give the model that the draft was trained for.")
        return Target(location, config)
    except FileFault as fault:
        raise UsageError(f"The target cannot be read: {fault.message} {fault.hint}") from None
    except UnsupportedFile as error:
        raise UsageError(f"The target cannot be read: {error}") from None
    except NotATarget:
        needs = "num_hidden_layers, hidden_size and vocab_size"
        raise UsageError(
            f"The target's config must state {needs} as numbers, at the top level or in text_config."
        ) from None
    except UsageError as error:
        raise UsageError(f"The target: {error}") from None
