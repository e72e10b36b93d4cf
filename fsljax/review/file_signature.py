"""Detecting that a file has changed without reading it."""

import os

from fsljax import files

FileSignature = tuple[int, ...]


def read_signature(path: files.PathLike) -> FileSignature:
    """Returns the file's identity, size and timestamps, or an empty tuple if `stat` fails."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def has_content(path: files.PathLike, content_hash: str) -> bool:
    """Returns whether `path` is a readable file with the hash `content_hash`."""
    try:
        return os.path.isfile(path) and files.hash_file(path) == content_hash
    except OSError:
        return False
