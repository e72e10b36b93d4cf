"""Extracts a split's features, and caches them on disk for later evaluations."""

import itertools
import math
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from fsljax import devices, files
from fsljax.datasets.store import Split
from fsljax.inference.embedding import concatenate_batches, copy_batches_to_host, encode_split
from fsljax.model import Model
from fsljax.serialization.model_file import compute_checksum

MAX_CACHE_BYTES = 20 * 2**30
_MAX_DEVICE_MEMORY_FRACTION = 0.3
_CHUNK_BYTES = 2**22
_CRC_RESIDUE = 0x2144DF1C  # the CRC-32 of any message followed by its own little-endian CRC-32


def fits_on_device(byte_count: int) -> bool:
    """Whether features of `byte_count` bytes can stay in the memory of one device."""
    return byte_count < _MAX_DEVICE_MEMORY_FRACTION * devices.get_memory_bytes()


def get_split_features(model: Model, feature_kind: str, split: Split, fingerprint: str = "") -> Any:
    """Computes the features of every image in a split, or reads them from the cache.

    Args:
        model: The feature extractor.
        feature_kind: "pooled", "tuned" or "maps".
        split: The images.
        fingerprint: The fingerprint of the split's store. An empty string disables the cache.

    Returns:
        A host or device array with one row per image, possibly followed by padding rows.
    """
    cache_path = None
    if fingerprint:
        cache_key = files.hash_values(model.get_cache_key(feature_kind), fingerprint, compute_checksum(split.index))
        cache_path = files.get_cache_directory() / "features" / f"{cache_key}.npy"
        # Embedding is a collective operation, so either every host reads its cache or none does.
        if _is_true_on_all_hosts(_has_valid_checksum(cache_path)):
            return np.load(cache_path, mmap_mode="r")

    remaining_batches = encode_split(model.get_encoder(feature_kind), split)
    first_batch = next(remaining_batches)
    batches = itertools.chain([first_batch], remaining_batches)
    shape = (len(split), *first_batch[0].shape[1:])
    byte_count = np.dtype(np.float32).itemsize * math.prod(shape)
    if feature_kind == "maps" and not devices.is_cpu_backend() and fits_on_device(byte_count):
        # An accelerator computes feature maps faster than a disk reads them.
        return jnp.concatenate([features for features, _ in batches])
    # Only process 0 writes, since hosts may share the directory.
    if cache_path and devices.is_main_process() and _free_cache_space(cache_path.parent, byte_count):
        _write_cache_file(cache_path, shape, copy_batches_to_host(batches))
        return np.load(cache_path, mmap_mode="r")
    return concatenate_batches(batches)


def _is_true_on_all_hosts(value: bool) -> bool:
    return bool(multihost_utils.process_allgather(np.array(value)).all())


def _has_valid_checksum(path: Path) -> bool:
    """Whether the file ends with the CRC-32 of the bytes before it."""
    try:
        with path.open("rb") as file:
            return _compute_crc(file) == _CRC_RESIDUE
    except OSError:
        return False


def _compute_crc(file: IO[bytes]) -> int:
    file.seek(0)
    crc = 0
    while chunk := file.read(_CHUNK_BYTES):
        crc = zlib.crc32(chunk, crc)
    return crc


def _free_cache_space(directory: Path, byte_count: int) -> bool:
    """Evicts the oldest files beyond `MAX_CACHE_BYTES`. Returns whether `byte_count` more bytes can be written."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        directory.touch()  # fails if the directory is read-only
        total_bytes = byte_count
        for path in sorted(directory.iterdir(), key=lambda path: -path.stat().st_mtime):
            total_bytes += path.stat().st_size
            if total_bytes > MAX_CACHE_BYTES:
                path.unlink()
        return shutil.disk_usage(directory).free > 2 * byte_count
    except OSError:
        return False


def _write_cache_file(path: Path, shape: tuple[int, ...], batches: Iterable[np.ndarray]) -> None:
    with files.atomic_write(path) as temporary_path, temporary_path.open("w+b") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for batch in batches:
            file.write(np.ascontiguousarray(batch).data)
        file.write(_compute_crc(file).to_bytes(4, "little"))  # `np.load` ignores trailing bytes
