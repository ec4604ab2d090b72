"""The checksums in a zip container. torch.load does not look at them."""

import zlib
from dataclasses import dataclass

from eagle3_spec.io.arrays import chunks
from eagle3_spec.io.source import Source
from eagle3_spec.spec.tensors import StoredTensor


@dataclass(frozen=True)
class Checksum:
    storage: StoredTensor
    """The zip entry as plain bytes, under the name of a tensor that lies in it."""
    crc: int

    def holds(self, source: Source) -> bool:
        crc = 0
        for chunk in chunks(source.path(self.storage.file), self.storage):
            crc = zlib.crc32(chunk, crc)
        return crc == self.crc
