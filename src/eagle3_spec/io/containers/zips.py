"""Read the uncompressed zip archive that torch.save writes, and apply the checks that torch adds to zipfile's."""

import io
import os
import struct
import zipfile
import zlib

from eagle3_spec.io.containers.pickles import MAX_PICKLE_BYTES
from eagle3_spec.io.faults import FileFault, UnsupportedFile, check_size, corrupt
from eagle3_spec.io.sources.base import Source
from eagle3_spec.wording import clip

MAGIC = b"PK\x03\x04"
LOCAL_HEADER = struct.Struct("<4s4xH16xHH")
"""An entry's own header: (magic, compression method, length of the name, length of the extra field)."""
RESAVE = "Load the file with torch.load(weights_only=True), and save it as safetensors."
_DIRECTORY_ENTRY = struct.Struct("<28xHHH12x")  # unpacks to the three lengths that `_lengths` returns
# The directory is followed by zip64's end record and locator, which torch always writes, or by the older end record.
_END_64 = struct.Struct("<4sQ4xIIQQ16x4s4xQI")
_END = struct.Struct("<4sHHHH")
_UNREADABLE_FLAGS = 0x2061  # encrypted, or patched
_UTF8_FLAG = 0x800
_FOLDER_ATTRIBUTE = 0x10


class NoDirectory(Exception):
    """A file that starts like a zip archive, but has no directory at its end, usually because it is truncated."""


class _DirectoryFile(io.RawIOBase):
    """A seekable view of a file, through which zipfile reads the directory. It rejects an oversized read."""

    def __init__(self, source: Source, name: str) -> None:
        self._source = source
        self._name = name
        self._size = source.size(name)
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError("an offset points before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1, /) -> bytes:
        remaining = max(self._size - self._position, 0)
        length = remaining if size < 0 else min(size, remaining)
        check_size(self._name, "has a zip directory of", length, MAX_PICKLE_BYTES)
        data = self._source.read(self._name, self._position, length) if length else b""
        self._position += length
        return data


class Archive:
    """The entries of a torch.save file. An entry's key is its name without the top-level folder."""

    def __init__(self, source: Source, name: str) -> None:
        self._source = source
        self.name = name
        self._starts: dict[str, int] = {}
        self._listed = self._read_directory()
        self.entries = {entry.filename.partition("/")[2]: entry for entry in self._listed}
        # If two entries had the same name, torch could load a different pickle from the one that was checked.
        if len({key.lower() for key in self.entries}) < len(self._listed):
            raise corrupt(name, "its zip directory lists the same name twice")

    def _read_directory(self) -> list[zipfile.ZipInfo]:
        try:
            with zipfile.ZipFile(_DirectoryFile(self._source, self.name)) as archive:
                self._directory_start = archive.start_dir
                return archive.infolist()
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error) as error:
            if "not a zip file" in str(error):
                raise NoDirectory from None
            raise corrupt(self.name, f"its zip directory cannot be read ({clip(str(error))})") from None

    def check_directory(self) -> None:
        """Raise FileFault for a directory that zipfile accepts, but torch rejects."""
        folder = self._listed[0].filename.partition("/")[0]
        for key, entry in self.entries.items():
            is_readable = not (entry.flag_bits & _UNREADABLE_FLAGS or entry.volume)
            sizes_agree = entry.compress_type != zipfile.ZIP_STORED or entry.compress_size == entry.file_size
            type_agrees = entry.is_dir() or not entry.external_attr & _FOLDER_ATTRIBUTE
            if not (is_readable and sizes_agree and type_agrees and entry.orig_filename == f"{folder}/{key}"):
                raise corrupt(self.name, f"its zip directory has an invalid entry for {clip(key)}")
        if not self._end_records_match():
            raise corrupt(self.name, "the records at its end do not match its zip directory")

    def _end_records_match(self) -> bool:
        """Return whether the last entry is complete, and is followed by end records for one disk and all entries."""
        count = len(self._listed)
        last_lengths = _lengths(self._listed[-1])
        end = self._directory_start + sum(_DIRECTORY_ENTRY.size + sum(_lengths(entry)) for entry in self._listed)
        last_start = end - sum(last_lengths) - _DIRECTORY_ENTRY.size
        if _DIRECTORY_ENTRY.unpack(self._source.read(self.name, last_start, _DIRECTORY_ENTRY.size)) != last_lengths:
            return False
        tail = self._source.read(self.name, end, min(_END_64.size, self._source.size(self.name) - end))
        tail = tail.ljust(_END_64.size)
        is_zip64 = _END_64.unpack(tail) == (b"PK\x06\x06", 44, 0, 0, count, count, b"PK\x06\x07", end, 1)
        return is_zip64 or _END.unpack_from(tail) == (b"PK\x05\x06", 0, 0, count, count)

    def read(self, key: str) -> bytes:
        if key in self.entries:
            check_size(self.name, "contains a pickle of", self.entries[key].file_size, MAX_PICKLE_BYTES)
        return self._source.read(self.name, self.start(key), self.entries[key].file_size)

    def verify(self, key: str, data: bytes) -> bytes:
        """Check an entry's data against its checksum, and return the data."""
        if self.entries[key].CRC not in (0, zlib.crc32(data)):  # 0 means that checksums were turned off in torch
            raise corrupt(self.name, f"its entry {key} does not match its checksum")
        return data

    def start(self, key: str) -> int:
        """Return the file offset of an entry's data."""
        if key not in self._starts:
            self._starts[key] = self._find_start(key)
        return self._starts[key]

    def _find_start(self, key: str) -> int:
        entry = self.entries.get(key)
        file_size = self._source.size(self.name)
        if entry is None:
            raise corrupt(self.name, f"its zip archive has no {clip(key)}")
        if not 0 <= entry.header_offset <= file_size - LOCAL_HEADER.size:
            raise self._header_mismatch(key)
        header = self._source.read(self.name, entry.header_offset, LOCAL_HEADER.size)
        magic, method, *lengths = LOCAL_HEADER.unpack(header)
        if magic != MAGIC or entry.compress_type not in (method, zipfile.ZIP_STORED):
            raise self._header_mismatch(key)
        if entry.compress_type != zipfile.ZIP_STORED:
            raise UnsupportedFile(f"{self.name} is a compressed zip, which torch.save does not write. {RESAVE}")
        start: int = entry.header_offset + LOCAL_HEADER.size + sum(lengths)
        if start + entry.file_size > file_size:
            raise self._header_mismatch(key)
        return start

    def _header_mismatch(self, key: str) -> FileFault:
        return corrupt(self.name, f"the header of its zip entry {clip(key)} does not match the directory")


def _lengths(entry: zipfile.ZipInfo) -> tuple[int, int, int]:
    """Return the lengths in bytes of a directory entry's name, extra field and comment."""
    name = entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8_FLAG else "cp437")
    return len(name), len(entry.extra), len(entry.comment)
