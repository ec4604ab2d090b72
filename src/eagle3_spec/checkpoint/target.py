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
from eagle3_spec.checkpoint.sidefiles import read_optional_json, side_quantisation
from eagle3_spec.errors import CannotCheckError, UsageError
from eagle3_spec.io.arrays import is_within_file, row_bytes, spread, unpack
from eagle3_spec.io.containers import CONTAINERS, holds_config
from eagle3_spec.io.faults import FileFault, UnsupportedFile, unreadable
from eagle3_spec.io.jsondoc import read_json
from eagle3_spec.io.locate import Location, SourceLike, locate, read_config_file
from eagle3_spec.io.sources.base import Source
from eagle3_spec.io.weights import MAX_INDEX_BYTES, is_weight_file, read_contents
from eagle3_spec.spec.target import NotATarget, target_spec
from eagle3_spec.spec.tensors.stored import FLOATS, StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, FINAL_NORM, HEAD
from eagle3_spec.wording import printable

# How different model families name the tensors that a draft may share with its target.
_NAME_ENDINGS = {
    EMBEDDING: (EMBEDDING, "wte.weight", "word_embeddings.weight", "embed_in.weight"),
    HEAD: (HEAD, "embed_out.weight"),
    FINAL_NORM: (f"model.{FINAL_NORM}",),
}
# A tensor with one of these words in its name belongs to another part of the model, such as a vision encoder.
_OTHER_PARTS = ("vision", "visual", "audio", "talker", "mtp", "layers.")
_SAMPLED_ROWS = 16
# Rows count as equal below this relative distance. A cast between 16-bit dtypes changes a row by much less.
_MAX_SAME_DISTANCE = 0.01


@dataclass(frozen=True)
class Similarity:
    """How close some sampled rows of a draft's tensor are to the same rows of the target's tensor."""

    distance: float
    """The norm of the difference, divided by the norm of the target's rows."""
    cosine: float

    @property
    def same(self) -> bool:
        return self.distance < _MAX_SAME_DISTANCE


class Target:
    def __init__(self, location: Location, config: dict[str, Any]) -> None:
        self.location = location
        self.config = config
        self.shared_tensor = cache(self._shared_tensor)
        self.spec = target_spec(config, side_quantisation(location))

    @cached_property
    def has_tokenizer_code(self) -> bool:
        """Whether the tokenizer has custom code, which needs trust_remote_code."""
        return bool((read_optional_json(self.location, "tokenizer_config.json") or {}).get("auto_map"))

    @cached_property
    def _weight_map(self) -> dict[str, str] | None:
        source = self.location.source
        index = next((container.index_name for container in CONTAINERS if container.index_name in source.names), None)
        weight_map = read_json(source, index, MAX_INDEX_BYTES).data.get("weight_map") if index else None
        return weight_map if isinstance(weight_map, dict) else None

    @cached_property
    def weight_files(self) -> list[str]:
        """The files that transformers loads: the unsharded weights file, or else the shards that the index lists."""
        source = self.location.source
        for container in CONTAINERS:
            if container.usual_name in source.names:
                return [str(container.usual_name)]
            if container.index_name in source.names:
                listed = list((self._weight_map or {}).values())
                return [name for name in source.names if name in listed]
        return []

    def watch_weights(self) -> int:
        """Download the weights files if necessary, start watching them for changes, and return their total size."""
        source = self.location.source
        try:
            for name in self.weight_files:
                source.path(name)
            return sum(map(source.size, self.weight_files))
        except FileFault as fault:
            raise CannotCheckError(printable(f"The target cannot be read: {fault.message} {fault.hint}")) from None

    def _shared_tensor(self, name: str) -> StoredTensor | None:
        """Return the target's embedding table, lm_head or final norm, if it is available and is not quantised."""
        if self.location.is_config_only:
            return None
        with suppress(FileFault, UnsupportedFile):  # for example, a clone that has only Git LFS pointers
            stored = self._find(_NAME_ENDINGS[name])
            if (first := next(stored, None)) is None:  # a tied lm_head is not stored
                return self.shared_tensor(EMBEDDING) if name == HEAD and self.spec.may_be_tied else None
            return next(filter(self._is_readable, chain([first], stored)), None)
        return None

    def has_bias(self, name: str) -> bool:
        """Return whether lm_head or the final norm has a bias. Call this only if `shared_tensor` found the weight."""
        with suppress(FileFault, UnsupportedFile):  # a second copy of the weights may be unreadable
            return any(self._find(tuple(ending.replace(".weight", ".bias") for ending in _NAME_ENDINGS[name])))
        return False

    def _find(self, endings: tuple[str, ...]) -> Iterator[StoredTensor]:
        """Yield the language model's tensors whose names have one of these endings."""

        def is_wanted(name: str) -> bool:
            return name.endswith(endings) and not any(word in name for word in _OTHER_PARTS)

        source = self.location.source
        if self.location.config_container:
            contents = read_contents(source, self.location.config_name)
            standard_names = contents.standard_names
            yield from (tensor for tensor in contents.tensors if is_wanted(standard_names.get(tensor.name, "")))
            return
        names = [name for name in source.names if is_weight_file(name) and not holds_config(name)]
        files = [name for container in CONTAINERS for name in names if name.endswith(container.suffix)]
        if self._weight_map is not None:
            listed = [file for name, file in self._weight_map.items() if is_wanted(name)]
            # Raise for a missing shard. Otherwise a missing lm_head would be mistaken for a tied one.
            if missing := [file for file in listed if file not in files]:
                raise unreadable(str(missing[0]), "it is not among the target's files")
            files = listed
        for file in files:
            yield from (tensor for tensor in read_contents(source, file).tensors if is_wanted(tensor.name))

    def _is_readable(self, tensor: StoredTensor) -> bool:
        is_plain_float = tensor.dtype in FLOATS and not tensor.strides and tensor.shape[-1:] == (self.spec.hidden_size,)
        return is_plain_float and is_within_file(self.location.source, tensor)

    def compare(self, name: str, source: Source, draft_tensor: StoredTensor) -> Similarity | None:
        """Compare a sample of the rows of `draft_tensor`, which is in `source`, with the target's, if possible."""
        target_tensor = self.shared_tensor(name)
        if target_tensor is None or draft_tensor.shape[1:] != target_tensor.shape[1:]:
            return None
        if draft_tensor.dtype not in FLOATS or draft_tensor.strides:
            return None
        rows = spread(min(draft_tensor.shape[0], target_tensor.shape[0]), _SAMPLED_ROWS)
        draft_values = unpack(draft_tensor.dtype, row_bytes(source, draft_tensor, rows))
        target_values = unpack(target_tensor.dtype, row_bytes(self.location.source, target_tensor, rows))
        target_norm = math.hypot(*target_values) or 1.0
        distance = math.dist(draft_values, target_values)
        product = sum(a * b for a, b in zip(draft_values, target_values, strict=True))
        return Similarity(distance / target_norm, product / target_norm / (math.hypot(*draft_values) or 1.0))


def open_target(reference: SourceLike) -> Target:
    """Locate a target model and read its config. Raise UsageError if it is not a usable target."""
    try:
        location = locate(reference, is_draft=False)
        if not location.is_config_only and location.config_name not in location.source.names:
            raise UsageError(f"{location.label} has no config.json.")
        if location.config_container:
            config = read_contents(location.source, location.config_name).config or {}
        else:
            config = read_config_file(location).data
        classes = str(config.get("architectures")).lower()
        if "draft_vocab_size" in config or any(algorithm.name in classes for algorithm in ALGORITHMS):
            raise UsageError(f"{location.label} is itself a draft. Give the model that the draft was trained for.")
        return Target(location, config)
    except FileFault as fault:
        raise UsageError(f"The target cannot be read: {fault.message} {fault.hint}") from None
    except UnsupportedFile as error:
        raise UsageError(f"The target cannot be read: {error}") from None
    except NotATarget:
        keys = "num_hidden_layers, hidden_size and vocab_size"
        message = f"The target's config must set {keys} to numbers, at the top level or in text_config."
        raise UsageError(message) from None
    except UsageError as error:
        raise UsageError(f"The target cannot be used: {error}") from None
