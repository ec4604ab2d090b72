"""What a container's reader returns."""

import zlib
from dataclasses import dataclass, field
from typing import Any

from eagle3_spec.io.arrays import tensor_chunks
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.tensors.stored import StoredTensor


@dataclass(frozen=True)
class Checksum:
    storage: StoredTensor
    """The bytes that it covers, under the name of a tensor that lies in them."""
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
    """Faults that do not keep the tensors from being listed."""
    metadata: dict[str, str] = field(default_factory=dict)
    checksums: list[Checksum] = field(default_factory=list)
    config: dict[str, Any] | None = None
    """From a file that holds the config too."""
