"""A disk cache of image features, keyed by file content, so that a rerun encodes only new or changed files."""

import contextlib
import io
import itertools
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

from fsljax import files
from fsljax.inference.embedding import Encoder, encode_batches
from fsljax.model import Model
from fsljax.prediction.ensemble import Ensemble, stack_features

MAX_CACHE_BYTES = 2 * 2**30
_FLUSH_INTERVAL_SECONDS = 1.0  # bounds the work that a killed process loses
_SELECT_ROW = "SELECT CAST(IFNULL(npy, '') AS BLOB) FROM features WHERE key = ?"
_DELETE_OLDEST_ROW = "DELETE FROM features WHERE rowid = (SELECT rowid FROM features ORDER BY written LIMIT 1)"
_SELECT_USED_BYTES = """SELECT (page_count - freelist_count) * page_size
                        FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""


class EncodedFiles(NamedTuple):
    """The result of `encode_files`.

    Attributes:
        paths: The readable files, in input order.
        features: One row per readable file.
        contents: The content hash of each readable file.
        errors: The error message for each unreadable file, by its index in the input.
    """

    paths: list[str]
    features: Shaped[np.ndarray, "n ..."]
    contents: list[str]
    errors: dict[int, str]


def encode_files(
    model: Model | Ensemble, kind: str, paths: Sequence[str], encoder: Encoder | None = None
) -> EncodedFiles:
    """Returns the features of image files, and computes only those that are not cached.

    Args:
        model: The model that computes the features.
        kind: The feature kind, such as "pooled" or "tuned".
        paths: The image files. An unreadable one is reported in the result, and raises no error.
        encoder: Replaces `model.get_encoder(kind)`, and must compute the same features.
    """
    if isinstance(model, Ensemble) and encoder is None:
        return _encode_with_members(model, kind, paths)
    model_key = model.get_cache_key(kind)
    content_hashes = hash_files(paths)
    cached_rows = _read_rows(model_key, content_hashes)
    miss_indices = [index for index, content_hash in enumerate(content_hashes) if content_hash not in cached_rows]
    computed_rows, miss_errors = _encode_and_cache(
        encoder or model.get_encoder(kind),
        model_key,
        [paths[index] for index in miss_indices],
        [content_hashes[index] for index in miss_indices],
    )

    rows = {index: cached_rows[key] for index, key in enumerate(content_hashes) if key in cached_rows}
    rows |= {miss_indices[index]: row for index, row in computed_rows.items()}
    readable_indices = sorted(rows)
    return EncodedFiles(
        paths=[paths[index] for index in readable_indices],
        features=np.array([rows[index] for index in readable_indices], np.float32),
        contents=[content_hashes[index] for index in readable_indices],
        errors={miss_indices[index]: message for index, message in miss_errors.items()},
    )


def _encode_with_members(ensemble: Ensemble, kind: str, paths: Sequence[str]) -> EncodedFiles:
    """Each member uses its own cache rows, so that adding a model to an ensemble recomputes nothing of the others."""
    results = [encode_files(member, member_kind, paths) for member, member_kind in ensemble.list_member_kinds(kind)]
    errors = dict(sorted(item for result in results for item in result.errors.items()))
    masks = [[index not in errors for index in range(len(paths)) if index not in result.errors] for result in results]
    readable_paths = list(itertools.compress(results[0].paths, masks[0]))
    if not readable_paths:
        return EncodedFiles([], np.zeros(0, np.float32), [], errors)
    features = stack_features([result.features[mask] for result, mask in zip(results, masks, strict=True)])
    content_hashes = list(itertools.compress(results[0].contents, masks[0]))
    return EncodedFiles(readable_paths, np.asarray(features), content_hashes, errors)


def hash_files(paths: Sequence[str]) -> list[str]:
    """Returns the content hash of each of `paths`, or "" if it is unreadable: decoding reports the cause later."""
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        return list(executor.map(_try_hash_file, paths))


def _try_hash_file(path: str) -> str:
    try:
        return files.hash_file(path) if os.path.isfile(path) else ""
    except OSError:
        return ""


def _encode_and_cache(
    encoder: Encoder, model_key: str, paths: list[str], content_hashes: list[str]
) -> tuple[dict[int, np.ndarray], dict[int, str]]:
    """Returns the feature rows and the error messages, both by index into `paths`."""
    rows: dict[int, np.ndarray] = {}
    errors: dict[int, str] = {}
    unsaved_indices: list[int] = []

    def flush_rows() -> None:
        # A file that changed while it was being read must not be cached under its old content hash.
        current_hashes = hash_files([paths[index] for index in unsaved_indices])
        unchanged_rows = {
            current_hash: rows[index]
            for index, current_hash in zip(unsaved_indices, current_hashes, strict=True)
            if current_hash and current_hash == content_hashes[index]
        }
        _write_rows(model_key, unchanged_rows)
        unsaved_indices.clear()

    last_flush_time = time.monotonic()
    with contextlib.closing(encode_batches(encoder, paths, errors)) as batches:
        try:
            for indices, features in batches:
                rows.update(zip(indices, features, strict=True))
                unsaved_indices.extend(indices)
                if time.monotonic() - last_flush_time >= _FLUSH_INTERVAL_SECONDS:
                    flush_rows()
                    last_flush_time = time.monotonic()
        finally:
            flush_rows()  # also on KeyboardInterrupt
    return rows, errors


@contextlib.contextmanager
def _open_transaction() -> Iterator[sqlite3.Connection]:
    """Opens the database. A corrupt one is deleted, so that the next transaction recreates it."""
    path = files.get_cache_directory() / "pictures" / "features.sqlite"
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    try:
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, written REAL, npy BLOB)")
            database.execute("CREATE INDEX IF NOT EXISTS by_age ON features (written)")
            yield database
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            path.unlink()
        raise


def _read_rows(model_key: str, content_hashes: list[str]) -> dict[str, np.ndarray]:
    """Returns the cached rows by content hash. A corrupt row or an unavailable database is a cache miss."""
    rows = {}
    with contextlib.suppress(sqlite3.Error, OSError), _open_transaction() as database:
        for content_hash in content_hashes:
            key = model_key + content_hash
            for (blob,) in database.execute(_SELECT_ROW, [key]):
                if payload := files.strip_checksum(blob, key):
                    rows[content_hash] = np.load(io.BytesIO(payload))
    return rows


def _write_rows(model_key: str, rows: dict[str, np.ndarray]) -> None:
    """Stores `rows` by content hash. Errors are ignored, since the cache is optional."""
    with contextlib.suppress(sqlite3.Error, OSError), _open_transaction() as database:
        for content_hash, row in rows.items():
            key = model_key + content_hash
            buffer = io.BytesIO()
            np.save(buffer, row)
            # SQLite does not checksum its pages. The key is included, so that a corrupt index cannot swap rows.
            blob = files.append_checksum(buffer.getvalue(), key)
            database.execute("REPLACE INTO features VALUES (?, ?, ?)", [key, time.time(), blob])
            _evict_oldest_rows(database)


def _evict_oldest_rows(database: sqlite3.Connection) -> None:
    while database.execute(_SELECT_USED_BYTES).fetchone()[0] > MAX_CACHE_BYTES:
        if database.execute(_DELETE_OLDEST_ROW).rowcount == 0:
            break
