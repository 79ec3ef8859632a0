"""The records of a zip file, in place wherever they are not compressed."""

from __future__ import annotations

import struct
import zipfile
import zlib

from jitloom.checkpoint._errors import CheckpointError, brief, damaged, truncated
from jitloom.checkpoint._limits import Budget
from jitloom.checkpoint._record import Record
from jitloom.checkpoint._source import Source

SIGNATURE = b"PK\x03\x04"
LOCAL_HEADER = struct.Struct("<4s22xHH")
"""The signature, then the lengths of the name and of the extra field."""
_ENCRYPTED = 1
_ZIP_FAULTS = (
    *(zipfile.BadZipFile, zlib.error, struct.error),
    *(EOFError, NotImplementedError, OSError, OverflowError, ValueError),
)


class Archive:
    def __init__(self, source: Source, *, trusted: bool) -> None:
        self._source = source
        self._budget = Budget(source.size, trusted=trusted)
        try:
            self._zip = zipfile.ZipFile(source.stream())
        except _ZIP_FAULTS as error:
            raise truncated(f"its zip directory cannot be read ({brief(error)})") from None
        self.entries = {
            entry.filename.replace("\\", "/"): entry
            for entry in self._zip.infolist()
            if not entry.filename.startswith("__MACOSX/") and not entry.filename.endswith("/")
        }
        packed = [x for x in self.entries.values() if x.compress_type == zipfile.ZIP_DEFLATED]
        sizes = (max(entry.file_size, entry.compress_size) for entry in packed)
        self._budget.spend(sum(sizes), "its compressed records")

    def locate(self, name: str, *, weight: int = 1) -> Record:
        """An inflated byte counts `weight` times."""
        entry, what = self.entries[name], f"the record {brief(name)}"
        if entry.flag_bits & _ENCRYPTED:
            raise CheckpointError(f"It is a zip file in which {what} is encrypted.")
        if entry.compress_type == zipfile.ZIP_DEFLATED:
            self._budget.spend((weight - 1) * entry.file_size, f"{what}, which is compressed")
            return Record(Source(self._inflate(entry, what)), 0, entry.file_size)
        if entry.compress_type != zipfile.ZIP_STORED:
            raise CheckpointError(f"It is a zip file in which {what} is packed, not by deflate.")
        self._source.require(entry.header_offset, LOCAL_HEADER.size, what)
        header = self._source.read(max(entry.header_offset, 0), LOCAL_HEADER.size)
        signature, *lengths = LOCAL_HEADER.unpack(header)
        if signature != SIGNATURE or entry.header_offset < 0:
            raise damaged(f"{what} is not where the zip directory says")
        start = entry.header_offset + LOCAL_HEADER.size + sum(lengths)
        self._source.require(start, entry.file_size, what)
        # PyTorch writes 0 where it has been told to compute no CRC.
        return Record(self._source, start, entry.file_size, name=name, crc=entry.CRC or None)

    def _inflate(self, entry: zipfile.ZipInfo, what: str) -> bytes:
        try:
            with self._zip.open(entry) as record:
                data = record.read(entry.file_size)
        except _ZIP_FAULTS as error:
            raise damaged(f"{what} cannot be inflated ({brief(error)})") from None
        if len(data) != entry.file_size:
            raise truncated(f"{what} inflates to {len(data)} bytes of {entry.file_size}")
        return data
