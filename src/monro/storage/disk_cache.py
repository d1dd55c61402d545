"""A size-limited cache of bytes in a private directory. Any failure is a cache miss.

An entry is a file named after its key, and holds a checksum of the key and the content, followed by the content.
"""

import hashlib
import os
import re
import stat
from contextlib import suppress

from monro.storage.permissions import is_private

MAX_CACHE_BYTES = 64 * 2**20
_MARGIN_DIVISOR = 32
_BLOCK_BYTES = 4096  # The disk space of the smallest file.
_CHECKSUM_BYTES = 32
# Only files with these names are ever removed. The second suffix is that of a write in progress.
_FILE_NAME = re.compile(r"[0-9a-f]{64}\.kernel(\.[0-9a-f]+)?")
# Opening a named pipe would block.
_OPEN_FLAGS = sum(getattr(os, name, 0) for name in ("O_BINARY", "O_NOFOLLOW", "O_NONBLOCK"))

_free_bytes: dict[str, int] = {}  # By directory: what this process may write before it scans again.


def compute_key(*parts: str | bytes) -> str:
    """Return a hash of `parts`, in which their boundaries count."""
    digest = hashlib.sha256()
    for part in parts:
        content = part.encode() if isinstance(part, str) else part
        digest.update(len(content).to_bytes(8))
        digest.update(content)
    return digest.hexdigest()


def _open_directory() -> str | None:
    """Return the cache's directory, created if necessary, or None if the cache is off or others can write there."""
    if os.environ.get("MONRO_NO_CACHE", "") not in ("", "0"):
        return None
    if not (parent := os.environ.get("MONRO_CACHE_DIR")):
        import platformdirs

        parent = platformdirs.user_cache_dir("monro", appauthor=False)
        if not os.path.isabs(parent):  # The user has no home directory.
            return None
    directory = os.path.join(os.path.expanduser(parent), "kernels")
    if not os.path.isdir(directory):
        os.makedirs(directory, 0o700, exist_ok=True)
    return directory if is_private(directory) else None


def _compute_checksum(key: str, content: bytes) -> bytes:
    return bytes.fromhex(compute_key(key, content))


def read_entry(key: str) -> bytes | None:
    """Return the content stored for `key`, or None if it is absent, damaged or writable by others."""
    with suppress(OSError, RuntimeError):  # platformdirs raises RuntimeError if there is no home directory.
        if not (directory := _open_directory()):
            return None
        path = os.path.join(directory, f"{key}.kernel")
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | _OPEN_FLAGS)) as file:
            status = os.fstat(file.fileno())
            if not (stat.S_ISREG(status.st_mode) and status.st_size <= MAX_CACHE_BYTES):
                return None
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
            if not is_private(path, file.fileno()) or checksum != _compute_checksum(key, content):
                return None
        with suppress(OSError):
            os.utime(path)  # The modification time is that of the last use.
        return content
    return None


def write_entry(key: str, content: bytes) -> None:
    """Store `content` for `key` atomically, if the cache is writable. After a crash, the checksum replaces a sync."""
    with suppress(OSError, RuntimeError):
        if not (directory := _open_directory()) or _CHECKSUM_BYTES + len(content) > MAX_CACHE_BYTES:
            return
        path = os.path.join(directory, f"{key}.kernel")
        temporary_path = f"{path}.{os.urandom(8).hex()}"
        try:
            with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(_compute_checksum(key, content) + content)
            os.replace(temporary_path, path)
        finally:
            with suppress(FileNotFoundError):
                os.remove(temporary_path)
        # A scan reads the status of thousands of files, so it is repeated only when the free space may be used up.
        _free_bytes[directory] = _free_bytes.get(directory, 0) - max(_CHECKSUM_BYTES + len(content), _BLOCK_BYTES)
        if _free_bytes[directory] < 0:
            _free_bytes[directory] = _evict_entries(directory)


def _evict_entries(directory: str) -> int:
    """Remove the least recently used files until the others fit in `MAX_CACHE_BYTES`, less a margin.

    Return the margin, which is free for the next writes.
    """
    files = []
    with os.scandir(directory) as entries:
        for entry in entries:
            if _FILE_NAME.fullmatch(entry.name):
                with suppress(OSError):  # Another process may have removed it.
                    status = entry.stat(follow_symlinks=False)
                    files.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), entry.path))
    total_bytes, margin = 0, MAX_CACHE_BYTES // _MARGIN_DIVISOR
    for _, byte_count, path in sorted(files, reverse=True):
        total_bytes += byte_count
        if total_bytes > MAX_CACHE_BYTES - margin:
            with suppress(OSError):
                os.remove(path)
    return margin
