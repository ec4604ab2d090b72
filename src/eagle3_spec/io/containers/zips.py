"""The entries of an uncompressed zip. zipfile lists them, but torch's reader demands more, which is checked here."""

import struct
import zipfile
import zlib

from eagle3_spec.io.containers.pickles import MAX_PICKLE_BYTES
from eagle3_spec.io.faults import FileFault, UnsupportedFile, check_size, corrupt
from eagle3_spec.io.sources.base import RangeFile, Source
from eagle3_spec.wording import clip

MAGIC = b"PK\x03\x04"
LOCAL_HEADER = struct.Struct("<4s4xH16xHH")
"""The magic, the compression method, and the lengths of the name and of the extra field."""
RESAVE = "Load it with torch.load(weights_only=True) and save it as safetensors."
_ENTRY = struct.Struct("<28xHHH12x")
# What follows the directory: zip64's record and its locator, which torch always writes, or else the classic record.
_END_64, _END = struct.Struct("<4sQ4xIIQQ16x4s4xQI"), struct.Struct("<4sHHHH")
_UNREADABLE_FLAGS = 0x2061  # encrypted, or patched
_UTF8_FLAG, _FOLDER_ATTRIBUTE = 0x800, 0x10


class NoDirectory(Exception):
    """The file starts as a zip, but does not end as one."""


class Archive:
    def __init__(self, source: Source, name: str) -> None:
        self._source, self.name = source, name
        self._starts: dict[str, int] = {}
        self._listed = self._directory()
        self.entries = {entry.filename.partition("/")[2]: entry for entry in self._listed}
        # With two of a name, torch could load another pickle than the one that was checked.
        if len({key.lower() for key in self.entries}) < len(self._listed):
            raise corrupt(name, "its zip directory holds one name twice")

    def _directory(self) -> list[zipfile.ZipInfo]:
        def guard(length: int) -> None:
            check_size(self.name, "has a zip directory of", length, MAX_PICKLE_BYTES)

        try:
            with zipfile.ZipFile(RangeFile(self._source, self.name, guard)) as archive:
                self._directory_start = archive.start_dir
                return archive.infolist()
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error) as error:
            if "not a zip file" in str(error):
                raise NoDirectory from None
            raise corrupt(self.name, f"its zip directory cannot be read ({clip(str(error))})") from None

    def check_directory(self) -> None:
        folder = self._listed[0].filename.partition("/")[0]
        for key, entry in self.entries.items():
            is_plain = not (entry.flag_bits & _UNREADABLE_FLAGS or entry.volume)
            is_sized = entry.compress_type != zipfile.ZIP_STORED or entry.compress_size == entry.file_size
            is_file = entry.is_dir() or not entry.external_attr & _FOLDER_ATTRIBUTE
            if not (is_plain and is_sized and is_file and entry.orig_filename == f"{folder}/{key}"):
                raise corrupt(self.name, f"its zip directory has a faulty entry for {clip(key)}")
        if not self._end_records_match():
            raise corrupt(self.name, "the records at its end do not fit its zip directory")

    def _end_records_match(self) -> bool:
        """The last entry is whole, and the records after it count one disk and the entries that were listed."""
        count, last = len(self._listed), _lengths(self._listed[-1])
        end = self._directory_start + sum(_ENTRY.size + sum(_lengths(entry)) for entry in self._listed)
        if _ENTRY.unpack(self._source.read(self.name, end - sum(last) - _ENTRY.size, _ENTRY.size)) != last:
            return False
        tail = self._source.read(self.name, end, min(_END_64.size, self._source.size(self.name) - end))
        tail = tail.ljust(_END_64.size)
        is_zip64 = _END_64.unpack(tail) == (b"PK\x06\x06", 44, 0, 0, count, count, b"PK\x06\x07", end, 1)
        return is_zip64 or _END.unpack_from(tail) == (b"PK\x05\x06", 0, 0, count, count)

    def read(self, key: str) -> bytes:
        if key in self.entries:
            check_size(self.name, "holds a pickle of", self.entries[key].file_size, MAX_PICKLE_BYTES)
        return self._source.read(self.name, self.start(key), self.entries[key].file_size)

    def verified(self, key: str, data: bytes) -> bytes:
        if self.entries[key].CRC not in (0, zlib.crc32(data)):  # torch can be told to write none
            raise corrupt(self.name, f"the checksum fails for its {key}")
        return data

    def start(self, key: str) -> int:
        if key not in self._starts:
            self._starts[key] = self._find(key)
        return self._starts[key]

    def _find(self, key: str) -> int:
        entry, nbytes = self.entries.get(key), self._source.size(self.name)
        if entry is None:
            raise corrupt(self.name, f"its zip archive has no {clip(key)}")
        if not 0 <= entry.header_offset <= nbytes - LOCAL_HEADER.size:
            raise self._misplaced(key)
        magic, method, *lengths = LOCAL_HEADER.unpack(
            self._source.read(self.name, entry.header_offset, LOCAL_HEADER.size)
        )
        if magic != MAGIC or entry.compress_type not in (method, zipfile.ZIP_STORED):
            raise self._misplaced(key)
        if entry.compress_type != zipfile.ZIP_STORED:
            raise UnsupportedFile(f"{self.name} is a compressed zip, which torch.save does not write. {RESAVE}")
        start: int = entry.header_offset + LOCAL_HEADER.size + sum(lengths)
        if start + entry.file_size > nbytes:
            raise self._misplaced(key)
        return start

    def _misplaced(self, key: str) -> FileFault:
        return corrupt(self.name, f"the header of its zip entry {clip(key)} does not match the directory")


def _lengths(entry: zipfile.ZipInfo) -> tuple[int, int, int]:
    """The bytes of its name, its extra field and its comment in the directory."""
    name = entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8_FLAG else "cp437")
    return len(name), len(entry.extra), len(entry.comment)
