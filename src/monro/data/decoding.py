"""Conversion of bytes to text."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence
from typing import IO

SAMPLE_BYTES = 2**16

_ENCODINGS = (
    "ascii",
    "cp1252",
    "utf-8",
    "utf-8-sig",
    *(f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")),
)
# Undecodable bytes become escapes: a replacement character would merge IDs that differ only in them.
_ERROR_HANDLER = "backslashreplace"


def detect_encoding(content: bytes) -> str:
    """Return the codec name of `content`. ASCII gives UTF-8, because `content` may be the start of a stream."""
    if content.isascii() and b"\0" not in content:  # UTF-16 and UTF-32 have NULs. Loading the detector is slow.
        return "utf-8"
    import chardet

    encoding = chardet.detect(content, max_bytes=sys.maxsize, include_encodings=_ENCODINGS)["encoding"]
    return encoding if encoding and encoding != "ascii" else "utf-8"


def open_text(file: IO[bytes], encoding: str | None) -> io.TextIOWrapper:
    """Return a stream as text with universal newlines. Without `encoding`, it is detected from the first bytes."""
    buffered = io.BufferedReader(file, SAMPLE_BYTES)  # type: ignore[type-var]  # IO[bytes] omits readinto.
    return io.TextIOWrapper(buffered, encoding or detect_encoding(buffered.peek()), errors=_ERROR_HANDLER)


def decode_text(content: bytes, encoding: str | None) -> str:
    """Return a whole file as text with universal newlines."""
    text = content.decode(encoding or detect_encoding(content), _ERROR_HANDLER)
    return io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)


def decode_cells(cells: Sequence[object], encoding: str | None) -> Sequence[object]:
    """Return `cells` with those of type bytes as text, without the NUL padding of fixed-width fields."""
    if bytes not in set(map(type, cells)):
        return cells
    levels = {cell: cell.rstrip(b"\0") for cell in cells if isinstance(cell, bytes)}
    encoding = encoding or detect_encoding(b"\n".join(levels.values()))
    text_by_level = {level: content.decode(encoding, _ERROR_HANDLER) for level, content in levels.items()}
    return [text_by_level[cell] if isinstance(cell, bytes) else cell for cell in cells]
