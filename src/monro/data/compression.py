"""Decompression of gzip, bzip2, xz, Zstandard and zip files, within the size limits."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import lzma
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from monro.data.limits import MAX_LINE_BYTES, check_size
from monro.data.signatures import ZIP_SIGNATURE
from monro.errors import DataError
from monro.formatting import escape_unprintable, format_list

_BLOCK_BYTES = 2**20
_WORKBOOK_MEMBER = "[Content_Types].xml"


def _open_zstandard(file: IO[bytes]) -> object:
    import pyarrow as pa

    return pa.CompressedInputStream(pa.PythonFile(file, "r"), "zstd")


# The pattern of a file's first bytes -> the function that opens it.
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": _open_zstandard,
}


@contextlib.contextmanager
def _translate_errors(source: str) -> Iterator[None]:
    try:
        yield
    # zipfile raises RuntimeError for a password or an unknown method.
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise DataError(
            f"{source} cannot be decompressed ({escape_unprintable(str(error))}). "
            "Copy it again, or save it as CSV or xlsx."
        ) from None


class _DecompressedStream(io.RawIOBase):
    """A decompressor whose failures are `DataError`, as is a line of more than `max_line_bytes`."""

    def __init__(self, stream: IO[bytes], source: str, max_line_bytes: float) -> None:
        self.stream, self.source, self.max_line_bytes = stream, source, max_line_bytes
        self.line_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _translate_errors(self.source):
            block = self.stream.read(len(buffer))
        self.line_bytes = 0 if b"\n" in block or b"\r" in block else self.line_bytes + len(block)
        if self.line_bytes > self.max_line_bytes:
            raise DataError(f"{self.source} has a line above the limit of {self.max_line_bytes:,} bytes.")
        buffer[: len(block)] = block
        return len(block)


def _open_zip_member(file: IO[bytes], source: str) -> IO[bytes] | None:
    """Return the only file of a zip archive, or None if the archive is a workbook."""
    archive = zipfile.ZipFile(file)
    if _WORKBOOK_MEMBER in archive.namelist():
        return None
    # Omit directories, and the hidden files that macOS adds.
    names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)\.[^/]*$", name)]
    if len(names) != 1:
        raise DataError(
            f"{source} is a zip archive of {len(names)} files ({format_list(names)}). "
            "Extract the data set, or save it as CSV or xlsx."
        )
    return archive.open(names[0])


def _open_decompressor(file: IO[bytes], signature: bytes, source: str, max_line_bytes: float) -> IO[bytes] | None:
    """Return the decompressed stream of `file`, which starts with `signature`, or None if it is not compressed."""
    with _translate_errors(source):
        if signature.startswith(ZIP_SIGNATURE):
            stream = _open_zip_member(file, source)
        else:
            stream = next((open_(file) for key, open_ in _DECOMPRESSORS.items() if re.match(key, signature)), None)
    if stream is None:
        return None
    return io.BufferedReader(_DecompressedStream(stream, source, max_line_bytes), _BLOCK_BYTES)


def iterate_blocks(file: IO[bytes], source: str) -> Iterator[bytes]:
    """Yield the bytes of a stream of unknown size. Raise DataError as soon as they exceed a limit."""
    byte_count = 0
    while block := file.read(_BLOCK_BYTES):
        byte_count += len(block)
        check_size(f"The part of {source} that was read", byte_count=byte_count)
        yield block


def decompress_content(content: bytes, source: str) -> bytes:
    """Return the decompressed bytes of `content`, or `content` if it is not compressed."""
    if (stream := _open_decompressor(io.BytesIO(content), content, source, math.inf)) is None:
        return content
    # The first pass stores nothing, so that a small file cannot exhaust the memory before it is rejected.
    line_count = 0
    for block in iterate_blocks(stream, source):
        line_count += block.count(b"\n" if b"\n" in block else b"\r")
        check_size(f"The part of {source} that was read", row_count=line_count - 1)
    stream = _open_decompressor(io.BytesIO(content), content, source, math.inf)
    assert stream is not None
    return b"".join(iterate_blocks(stream, source))


def open_decompressed(file: io.BufferedReader, source: str) -> IO[bytes]:
    """Return a stream of any length, decompressed if it is compressed. A zip archive is first read into memory."""
    signature = file.peek()
    if not signature.startswith(ZIP_SIGNATURE):
        return _open_decompressor(file, signature, source, MAX_LINE_BYTES) or file
    content = b"".join(iterate_blocks(file, source))
    return _open_decompressor(io.BytesIO(content), signature, source, MAX_LINE_BYTES) or io.BytesIO(content)
