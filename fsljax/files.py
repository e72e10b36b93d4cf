"""File utilities: the cache directory, hashes, atomic writes, JSON and format headers."""

import hashlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from fsljax.errors import UserError

PathLike = str | os.PathLike[str]

# The newest version of each stored format that this release reads and writes.
FORMATS = {"store": 2, "run": 5, "model": 5, "classifier": 5}

_CHECKSUM_BYTES = 4
_MAX_NAME_BYTES = 255
_MAX_SUFFIX_LENGTH = 16


def resolve_path(path: PathLike) -> Path:
    """Makes a local path absolute.

    Args:
        path: A path, which may start with `~`.

    Returns:
        The absolute path, with symbolic links resolved.

    Raises:
        UserError: If `path` is a URL.
    """
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:/", os.fspath(path)):  # `Path` shortens "://" to ":/"
        raise UserError(f"{path} is a URL, but only local paths are supported. Mount it, or copy it to a directory.")
    return Path(os.path.realpath(os.path.expanduser(path)))


def get_cache_directory() -> Path:
    """Returns the directory for downloads, prepared data, features and compiled programs: `FSLJAX_HOME` if set."""
    return resolve_path(os.environ.get("FSLJAX_HOME") or platformdirs.user_cache_dir("fsljax"))


def hash_values(*values: Any) -> str:
    """Returns a stable hash of JSON-serialisable `values`, as 16 hexadecimal digits."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def append_checksum(payload: bytes, key: str = "") -> bytes:
    """Returns `payload` followed by the CRC-32 of `key` and `payload`."""
    return payload + zlib.crc32(payload, zlib.crc32(key.encode())).to_bytes(_CHECKSUM_BYTES)


def strip_checksum(content: bytes, key: str = "") -> bytes | None:
    """Inverts `append_checksum`. Returns None if `content` is corrupt, or was written for another `key`."""
    payload = content[:-_CHECKSUM_BYTES]
    return payload if append_checksum(payload, key) == content else None


def hash_file(path: PathLike) -> str:
    """Returns a hash of the contents of the file at `path`, as 32 hexadecimal digits."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def check_not_html(path: Path, expected: str) -> None:
    """Rejects an HTML file, which a download often saves if the server asked for a login or a confirmation.

    Args:
        path: The downloaded file.
        expected: A description of the expected content, for the error message.

    Raises:
        UserError: If the file starts with a markup tag.
    """
    with path.open("rb") as file:
        header = file.read(256)
    if header.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise UserError(f"{path} is a web page, not {expected}. Download the file itself again.")


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Writes a file atomically, so that a crash never leaves it incomplete.

    Args:
        path: The file to create or replace. Missing parent directories are created.

    Yields:
        A temporary path to write to. It is renamed to `path` if the block exits without an exception.

    Raises:
        UserError: If `path` is a directory.
    """
    target = resolve_path(path)
    if target.is_dir():
        raise UserError(f"Cannot write {path}: it is a directory. Pass a file name.")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{os.getpid()}-{hash_values(target.name)}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path) -> None:
    """Removes the files that `atomic_write` left in `directory` when its process was killed.

    The caller must ensure that no other process is writing there.
    """
    for path in directory.glob(".*.partial"):
        if re.fullmatch(r"\.[0-9]+-[0-9a-f]{16}\.partial", path.name):
            path.unlink()


def write_bytes(path: PathLike, content: bytes | bytearray) -> None:
    """Writes `content` to `path` atomically."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)


def copy_file(source: PathLike, target: PathLike) -> None:
    """Copies `source` to `target` atomically, with its timestamps and permissions. The copy is always writable."""
    status = os.stat(source)
    with atomic_write(target) as temporary_path:
        shutil.copyfile(source, temporary_path)
        # Not shutil.copystat: it copies macOS's immutable flag, which makes renaming the temporary file fail.
        os.utime(temporary_path, ns=(status.st_atime_ns, status.st_mtime_ns))
        temporary_path.chmod(status.st_mode & 0o777 | 0o600)


class UniquePathAllocator:
    """Resolves file name collisions by appending a number."""

    def __init__(self) -> None:
        # Each search resumes from its last number, so that n collisions take O(n) time.
        self._last_numbers: dict[Path, int] = {}

    def __call__(self, path: Path) -> Path:
        """Returns `path` or, if it exists, an unused `STEM (number).SUFFIX`. Creates the parent directory."""
        path.parent.mkdir(parents=True, exist_ok=True)
        number = self._last_numbers.get(path, 1)
        candidate = path if number == 1 else _append_number(path, number)
        while os.path.lexists(candidate):
            number += 1
            candidate = _append_number(path, number)
        self._last_numbers[path] = number
        return candidate


def _append_number(path: Path, number: int) -> Path:
    """Returns `STEM (number).SUFFIX`, with the stem truncated to the file name limit."""
    stem, suffix = path.stem, path.suffix
    if len(suffix) > _MAX_SUFFIX_LENGTH:
        stem, suffix = path.name, ""
    ending = f" ({number}){suffix}"
    while len(os.fsencode(stem + ending)) > _MAX_NAME_BYTES:
        stem = stem[:-1]
    return path.with_name(stem + ending)


def write_json(path: PathLike, value: Any) -> None:
    """Writes `value` to `path` as JSON, atomically."""
    write_bytes(path, json.dumps(value, indent=1).encode() + b"\n")


def read_json(path: Path) -> Any:
    """Parses the JSON file at `path`.

    Raises:
        UserError: If the file is not valid JSON.
    """
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a backup, or regenerate it.") from error


def read_json_lines(path: Path) -> list[Any]:
    """Parses the JSON Lines file at `path`, skipping lines that a crash truncated. A missing file has no records."""
    if not path.exists():
        return []
    records = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


def make_format_header(kind: str) -> dict[str, Any]:
    """Returns the fields that identify a stored record's `kind`, a key of `FORMATS`, and its format version."""
    return {"kind": kind, "format": FORMATS[kind]}


def check_format_header(record: Any, kind: str, path: PathLike) -> None:
    """Checks the fields that `make_format_header` wrote.

    Args:
        record: The parsed JSON.
        kind: The expected kind, a key of `FORMATS`.
        path: The source of `record`, for the error message.

    Raises:
        UserError: If `record` is of another kind, or its format is newer than this release supports.
    """
    if not isinstance(record, dict) or record.get("kind") != kind:
        raise UserError(f"{path} is not a {kind} saved by fsljax.")
    if record["format"] > FORMATS[kind]:
        raise UserError(
            f"{path} has {kind} format {record['format']}, but this release supports formats up to {FORMATS[kind]}. "
            "Upgrade fsljax to open it."
        )
