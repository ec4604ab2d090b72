"""The types that every container's reader returns."""

import zlib
from dataclasses import dataclass, field
from typing import Any

from eagle3_spec.io.arrays import tensor_chunks
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.training_record import TrainingRecord


@dataclass(frozen=True)
class Checksum:
    """A CRC-32 checksum that a file stores for some of its bytes."""

    storage: StoredTensor
    """The bytes that the checksum covers, named after a tensor that is stored in them."""
    crc: int

    def matches(self, source: Source) -> bool:
        crc = 0
        for chunk in tensor_chunks(source, self.storage, 0, self.storage.nbytes):
            crc = zlib.crc32(chunk, crc)
        return crc == self.crc


@dataclass
class Contents:
    """The tensors of one weights file."""

    tensors: list[StoredTensor]
    faults: list[FileFault] = field(default_factory=list)
    """The problems that did not prevent listing the tensors."""
    metadata: dict[str, str] = field(default_factory=dict)
    checksums: list[Checksum] = field(default_factory=list)
    config: dict[str, Any] | None = None
    """The config. This field and the next two are set only by a container that holds the config."""
    is_draft: bool = False
    """Whether the config describes a draft, and not a target or another model."""
    standard_names: dict[str, str] = field(default_factory=dict)
    """A map from the container's own names for a target's tensors to the names that transformers uses."""
    training: TrainingRecord | None = None
    """What the file records about its training run, if it is a SpecForge training state."""
