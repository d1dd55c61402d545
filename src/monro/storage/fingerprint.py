"""Identifies the source code that this process runs. `monro/__init__.py` imports this before any other module."""

import os
import time

PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# The margin covers file systems whose timestamps are coarse.
_IMPORT_TIME = time.time() - 2
_IMPORTED_DIRECTORY = os.path.realpath(PACKAGE_DIRECTORY)


def compute_source_fingerprint() -> str | None:
    """Return a hash of the status of all of monro's source files, or None if they may differ from the loaded modules.

    They may if a file has been modified, or the package replaced, since monro was imported. The status identifies the
    content, as it does for Python's byte code and for Git's index.
    """
    import hashlib

    statuses, directories = [], [PACKAGE_DIRECTORY]
    try:
        while directories:
            with os.scandir(directories.pop()) as entries:
                for entry in entries:
                    if entry.name.endswith(".py"):
                        status = entry.stat()
                        if max(status.st_mtime, status.st_ctime) >= _IMPORT_TIME:
                            return None
                        times = f"{status.st_mtime_ns} {status.st_ctime_ns}"
                        statuses.append(f"{entry.path} {status.st_ino} {status.st_size} {times}")
                    elif entry.name != "__pycache__" and entry.is_dir():
                        directories.append(entry.path)
    except OSError:
        return None
    is_imported_source = statuses and os.path.realpath(PACKAGE_DIRECTORY) == _IMPORTED_DIRECTORY
    return hashlib.sha256(os.fsencode("\0".join(sorted(statuses)))).hexdigest() if is_imported_source else None
