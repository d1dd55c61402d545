"""A job's append-only file, in JSON Lines: a header, one entry per finished task, and then the result.

From format version 2, each line has a checksum of its content and of the job's identity. Lines that are appended to a
file of version 1 have one too.
"""

from __future__ import annotations

import hashlib
import json
import os
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import IO, NamedTuple

from monro.data import Dataset, Labels
from monro.errors import InputError
from monro.models import Model
from monro.models.storage import encode_tree
from monro.population.workflows.refit_options import RefitOptions
from monro.storage.archive import check_version, open_atomic_writer
from monro.storage.guard import OutputKind, check_writable
from monro.storage.locking import is_at_path, open_locked_file, remove_locked_file
from monro.storage.schema import JsonObject

FORMAT_VERSION = 2
_FILE_KIND = "monro workflow"
_MAX_HEADER_BYTES = 4096
_CHECKSUM_LENGTH = 16
_ENTRY_KEYS = ({"task", "value"}, {"result"})
# A job with no `save` path that ends within this time writes no file.
_TEMPORARY_FILE_DELAY_SECONDS = 2.0


def compute_digest(*parts: object) -> str:
    """Return the SHA-256 of models, data sets (with covariates) and JSON values. The hashed text is a stored format."""
    return hashlib.sha256(json.dumps(parts, default=_encode_for_digest, sort_keys=True).encode()).hexdigest()


def _encode_for_digest(part: Model | Dataset | RefitOptions) -> object:
    if isinstance(part, RefitOptions):
        return part.job_key
    if isinstance(part, Model):
        key = part.structure(), part.starts, sorted(part.fixed)
        return (*key, encode_tree((part.shared, part.priors))) if part.shared or part.priors else key
    column_digests = {heading: _hash_labels(column.encode_labels()) for heading, column in part.columns.items()}
    return part.fingerprint(), column_digests, dict(part.conventions)


def _hash_labels(labels: Labels) -> str:
    return hashlib.sha256(labels.codes.astype("<i8").tobytes() + json.dumps(labels.levels).encode()).hexdigest()


class JournalContent(NamedTuple):
    """The verified lines of a file. A line that a crash truncated may follow the first `intact_byte_count` bytes."""

    header: JsonObject
    entries: list[JsonObject]
    intact_byte_count: int
    is_truncated: bool


def _build_header(workflow: str, job_key: str) -> JsonObject:
    return {"kind": _FILE_KIND, "format_version": FORMAT_VERSION, "workflow": workflow, "job": job_key}


def _compute_checksum(header: JsonObject, entry: JsonObject) -> str:
    text = json.dumps([header["workflow"], header["job"], entry])
    return hashlib.sha256(text.encode()).hexdigest()[:_CHECKSUM_LENGTH]


def _encode_lines(header: JsonObject, entries: list[JsonObject], has_header: bool) -> bytes:
    """Return the lines of `entries`, each after a line break, to follow `header` or existing content."""
    lines = [
        json.dumps(entry | {"checksum": _compute_checksum(header, entry)})
        for entry in ([header, *entries] if has_header else entries)
    ]
    return "\n".join(lines if has_header else ["", *lines]).encode()


def _decode_line(line: bytes) -> JsonObject:
    """Return the JSON object in `line`, or an empty one if the line is truncated or invalid."""
    try:
        entry = json.loads(line)
    except ValueError:
        return {}
    return entry if isinstance(entry, dict) else {}


def _remove_valid_checksum(header: JsonObject, entry: JsonObject) -> bool:
    """Remove the checksum from `entry`, and return whether it was correct or is not required."""
    if (checksum := entry.pop("checksum", None)) is None:
        return bool(header["format_version"] == 1)
    return bool(checksum == _compute_checksum(header, entry))


def _is_saved_result(path: Path, head: bytes) -> bool:
    return _decode_line(head.partition(b"\n")[0]).get("kind") == _FILE_KIND  # The guard has excluded journals.


def save_result_file(path: str | os.PathLike[str], workflow: str, stored_result: JsonObject) -> None:
    with open_atomic_writer(path, OutputKind("a saved workflow result", _is_saved_result)) as file:
        file.write(_encode_lines(_build_header(workflow, ""), [{"result": stored_result}], has_header=True))


def read_journal_file(path: str | os.PathLike[str]) -> JournalContent:
    """Read and verify a file. Raises `InputError` if it is of another kind, or is damaged other than by truncation."""
    with open(path, "rb") as file:
        return _read_content(file, path)


def _read_content(file: IO[bytes], path: str | os.PathLike[str]) -> JournalContent:
    first_line = file.readline(_MAX_HEADER_BYTES)
    header = _decode_line(first_line)
    if header.get("kind") != _FILE_KIND or not {"format_version", "workflow", "job"} <= header.keys():
        raise InputError(
            f"{path} is not the file of a bootstrap, profile or other workflow, and was not modified. "
            "Use another file name."
        )
    check_version(path, header["format_version"], FORMAT_VERSION)
    if not _remove_valid_checksum(header, header):
        raise InputError(f"{path} is damaged at line 1, and was not modified. Use another copy or another name.")
    content = (first_line + file.read()).rstrip()
    lines, entries, is_truncated = content.split(b"\n"), [], False
    for line_number, line in enumerate(lines[1:], 2):
        entry = _decode_line(line)
        if not entry and line_number == len(lines):
            is_truncated = True
        elif not entry and (header["format_version"] == 1 or not line.strip()):
            continue  # Version 1 kept truncated lines when it resumed.
        elif _remove_valid_checksum(header, entry) and entry.keys() in _ENTRY_KEYS:
            entries.append(entry)
        else:
            raise InputError(
                f"{path} is damaged at line {line_number}, and was not modified. Use another copy, or delete that line "
                "and repeat the call or command that wrote the file."
            )
    return JournalContent(header, entries, content.rindex(b"\n") if is_truncated else len(content), is_truncated)


class Journal:
    """The results of a job's finished tasks, by task key, and the file that stores them.

    The file is locked from its first use until `close_file`. If `path` is None, it is a temporary one in the working
    directory, removed when the job completes, and the job runs without it while an identical job has it.
    """

    def __init__(self, workflow: str, job_key: str, path: str | os.PathLike[str] | None) -> None:
        self._header = _build_header(workflow, job_key)
        self._is_persistent = path is not None
        self._pending_entries: list[JsonObject] = []
        self._first_flush_time = time.monotonic() + (0 if self._is_persistent else _TEMPORARY_FILE_DELAY_SECONDS)
        self._file: FileIO | None = None
        self._has_entries = self._has_earlier_entries = False
        self._intact_byte_count: int | None = None
        self.path = Path(f"monro-{workflow}-{job_key[:12]}.partial" if path is None else path).absolute()
        self.task_results: JsonObject = {}

    def open_file(self) -> None:
        """Lock the file and read its finished tasks. A temporary file is not created yet."""
        if self._is_persistent:
            check_writable(self.path)
            if self.path.exists() and not self.path.is_file():
                raise InputError(f"{self.path} is not a regular file, so it cannot store a job. Give a file name.")
            if not self._acquire_file():
                raise InputError(
                    f"{self.path} is in use by another job, and was not modified. Use another file name, or wait until "
                    "that job has ended."
                )
        elif self.path.exists():
            with suppress(OSError):
                self._acquire_file()

    def _acquire_file(self) -> bool:
        """Lock the file, and write its header or read its tasks. Return False if another job holds the lock."""
        if (file := open_locked_file(self.path)) is None:
            return False
        try:
            if file.seek(0, os.SEEK_END):
                self._read_tasks(file)
            else:
                _append_bytes(file, _encode_lines(self._header, [], has_header=True))
        except BaseException:
            file.close()
            raise
        self._file = file
        return True

    def _read_tasks(self, file: FileIO) -> None:
        file.seek(0)  # On an SMB share, the lock denies reads through any other descriptor.
        content = _read_content(file, self.path)
        if any(content.header[key] != self._header[key] for key in ("workflow", "job")):
            raise InputError(
                f"{self.path} belongs to another job (a {content.header['workflow']!r} whose model, data, seed or "
                "options differ), and was not modified. Use another file name, or repeat that job to resume it."
            )
        self._has_entries, self._intact_byte_count = bool(content.entries), content.intact_byte_count
        self._has_earlier_entries = self._has_entries
        self.task_results |= {entry["task"]: entry["value"] for entry in content.entries if "task" in entry}

    def close_file(self) -> None:
        """Release the lock, and remove a file that has no entries."""
        if self._file is not None:
            with self._file, suppress(OSError):
                if not self._has_entries:
                    remove_locked_file(self._file, self.path)
            self._file = None

    def discard_tasks(self) -> None:
        """Make `close_file` remove the file, unless it is a `save` file with the entries of an earlier run."""
        self._has_entries = self._is_persistent and self._has_earlier_entries

    def record_task(self, task_key: str, task_result: object) -> None:
        # The round trip gives an uninterrupted job the same values as a resumed one.
        self.task_results[task_key] = json.loads(json.dumps(task_result))
        self._pending_entries.append({"task": task_key, "value": task_result})
        if time.monotonic() >= self._first_flush_time:
            self.write_pending_entries()

    def write_pending_entries(self) -> bool:
        """Return whether there are finished tasks, all on disk. Write errors are ignored for a temporary file."""
        try:
            if self._pending_entries and (self._file is not None or self._acquire_file()):
                self._append_pending_entries()
        except (OSError, InputError):
            if self._is_persistent:
                raise
        return bool(self.task_results) and not self._pending_entries

    def _append_pending_entries(self) -> None:
        file = self._file
        assert file is not None
        if self._intact_byte_count is not None:
            file.truncate(self._intact_byte_count)
        # If this write fails, as on a full disk, the next one removes its partial line.
        self._intact_byte_count = file.seek(0, os.SEEK_END)
        _append_bytes(file, _encode_lines(self._header, self._pending_entries, has_header=False))
        self._intact_byte_count, self._has_entries = None, True
        self._pending_entries.clear()

    def record_result(self, stored_result: JsonObject) -> None:
        """Append the job's result, or remove the file if it is temporary."""
        if self._is_persistent:
            if self._file is not None and not is_at_path(self._file, self.path):
                self._rewrite_file()
            self._pending_entries.append({"result": stored_result})
            self.write_pending_entries()
        else:
            self._has_entries = False
            self.close_file()

    def _rewrite_file(self) -> None:
        """Store all tasks again, because the file was removed or replaced while the job ran."""
        self.close_file()
        self._intact_byte_count = None
        self.open_file()
        self._pending_entries = [{"task": key, "value": value} for key, value in self.task_results.items()]


def _append_bytes(file: FileIO, content: bytes) -> None:
    while content:  # An unbuffered write may be partial.
        content = content[file.write(content) :]
