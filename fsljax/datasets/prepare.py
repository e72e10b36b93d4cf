"""Decodes a listing in parallel, and writes the files of a store."""

import contextlib
import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from fsljax import console, files, signals
from fsljax.datasets import deduplication, splitting, store
from fsljax.datasets.listing import DataOptions, Group, Listing, format_option
from fsljax.datasets.splitting import Part
from fsljax.errors import UserError
from fsljax.images.decode import ImageSource, open_upright_image, read_image_size, resize_to_square

_CHUNK_SIZE = 128
_SIZE_SAMPLE_COUNT = 500
_MIN_IMAGES_FOR_PROCESSES = 4000  # with fewer images, starting processes costs more than threads lose to the GIL
_MAX_UNREADABLE_FRACTION = 1e-3  # widely used copies of the benchmarks contain a few corrupt files
# `aspect` is 0 for an unreadable image. `original_hash` also identifies an image in a store of another image size.
_METADATA_DTYPE = np.dtype([("aspect", "<f4"), ("original_hash", "<u8"), ("stored_hash", "<u8")])


def write_store(listing: Listing, options: DataOptions, output_directory: Path) -> dict[str, Any]:
    """Decode and deduplicate the images of a listing, and write the pixels, the index and the hashes.

    Args:
        listing: The images by split and class.
        options: Supplies `side` and `skip_unreadable`.
        output_directory: An existing directory for the files.

    Returns:
        The record that describes the store. The caller writes it.

    Raises:
        UserError: If there are no images, too many are unreadable, or there is not enough disk space.
    """
    groups = splitting.sort_parts(listing.groups)
    images = [image for group in groups for image in group.images]
    if not images:
        raise UserError(f"Detected the layout {listing.form!r}, but no class has any images.")
    image_size = _select_image_size(images, options.side)
    metadata, error_messages = _write_pixels(images, image_size, output_directory / store.PIXELS_FILE)
    _check_unreadable_count(error_messages, len(images), options.skip_unreadable)
    unreadable_notes = [f"Skipped an unreadable image, {message}" for message in error_messages]

    is_readable = metadata["aspect"] > 0
    hashes = metadata["original_hash"]
    parts = deduplication.remove_duplicates(_make_parts(groups, is_readable), hashes, listing.benchmark)
    needs_splitting = not parts[0].split
    if needs_splitting:
        parts = splitting.hold_out_images(parts, ("val", "test"))
        parts = deduplication.remove_duplicates(parts, hashes, listing.benchmark)
    parts = [part for part in parts if len(part.rows)]
    duplicate_counts = deduplication.count_duplicates(parts, hashes, int(is_readable.sum()))

    rows = np.concatenate([part.rows for part in parts])
    index = np.zeros(len(rows), store.INDEX_DTYPE)
    index["row"] = rows
    index["aspect"] = metadata["aspect"][rows]
    np.save(output_directory / store.INDEX_FILE, index)
    np.save(output_directory / store.HASHES_FILE, hashes)
    content_hash = hashlib.sha256(metadata["stored_hash"][rows].tobytes()).hexdigest()
    return {
        **files.make_format_header("store"),
        **listing._asdict(),
        "groups": [(part.split, part.name, len(part.rows)) for part in parts],
        "divided": needs_splitting,  # the source had no splits, so images were held out here
        "side": image_size,
        # The fingerprint excludes class names, because certain layouts have only class numbers.
        "fingerprint": files.hash_values(content_hash, [(part.split, len(part.rows)) for part in parts]),
        "copies": duplicate_counts._asdict(),
        "notes": [*listing.notes, *unreadable_notes, *duplicate_counts.notes],
    }


def _make_parts(groups: Sequence[Group], is_readable: np.ndarray) -> list[Part]:
    """Assign consecutive rows to the images of `groups`, and omit the rows of unreadable images."""
    boundaries = np.cumsum([len(group.images) for group in groups])[:-1]
    group_rows = np.split(np.arange(len(is_readable)), boundaries)
    return [
        Part(group.split, group.name, rows[is_readable[rows]]) for group, rows in zip(groups, group_rows, strict=True)
    ]


def _select_image_size(images: Sequence[ImageSource], max_size: int) -> int:
    """Return the 95th percentile of a sample's longer edges, so that one outlier does not inflate the store."""
    stride = 1 + len(images) // _SIZE_SAMPLE_COUNT
    sizes = [max(read_image_size(image)) for image in images[::stride]]
    readable_sizes = [size for size in sizes if size]
    if not readable_sizes:
        return max_size
    return min(max_size, int(np.percentile(readable_sizes, 95, method="higher")))


def _check_disk_space(image_count: int, image_size: int, directory: Path) -> None:
    required_bytes = image_count * image_size * image_size * 3
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise UserError(
            f"Preparing {image_count:,} images at {image_size} px needs {required_bytes / 1e9:.2f} GB in "
            f"{files.get_cache_directory()}, which has {free_bytes / 1e9:.2f} GB free. Set FSLJAX_HOME to a larger "
            f"disk, or lower {format_option('side', 'N')}."
        )


def _write_pixels(images: Sequence[ImageSource], image_size: int, path: Path) -> tuple[np.ndarray, list[str]]:
    """Write `images` to the .npy file `path`. Return their metadata, and one message per unreadable image."""
    _check_disk_space(len(images), image_size, path.parent)
    image_bytes = image_size * image_size * 3
    header_bytes = np.lib.format.open_memmap(path, "w+", np.uint8, (len(images), image_size, image_size, 3)).offset
    use_processes = len(images) >= _MIN_IMAGES_FOR_PROCESSES and not isinstance(images[0], np.ndarray)
    pool = joblib.Parallel(-1, prefer="processes" if use_processes else "threads", return_as="generator")
    write_chunk = joblib.delayed(_write_chunk)
    jobs = (
        write_chunk(images[start : start + _CHUNK_SIZE], image_size, path, header_bytes + start * image_bytes)
        for start in range(0, len(images), _CHUNK_SIZE)
    )
    metadata_chunks = []
    error_messages = []
    with console.show_progress("Preparing", len(images), "images") as advance, contextlib.ExitStack() as stack:
        with signals.defer_signals():
            results = stack.enter_context(contextlib.closing(pool(jobs)))
        for chunk_metadata, chunk_error_messages in results:
            metadata_chunks.append(chunk_metadata)
            error_messages += chunk_error_messages
            advance(len(chunk_metadata))
    return np.concatenate(metadata_chunks), error_messages


def _write_chunk(
    images: Sequence[ImageSource], image_size: int, path: Path, offset: int
) -> tuple[np.ndarray, list[str]]:
    """Decode `images` into `path` at byte `offset`. Workers write their own rows, so that memory use is bounded."""
    pixels = np.zeros((len(images), image_size, image_size, 3), np.uint8)
    metadata = np.zeros(len(images), _METADATA_DTYPE)
    error_messages = []
    for row, source in enumerate(images):
        try:
            image = open_upright_image(source, image_size)
        except UserError as error:
            error_messages.append(str(error))
            continue
        pixels[row], aspect = resize_to_square(image, image_size)
        stored_hash = deduplication.hash_pixels(pixels[row].tobytes())
        is_resized = image.size != (image_size, image_size)
        original_hash = deduplication.hash_pixels(image.tobytes()) if is_resized else stored_hash
        metadata[row] = aspect, original_hash, stored_hash
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(pixels.data)
    return metadata, error_messages


def _check_unreadable_count(error_messages: list[str], image_count: int, skip_unreadable: bool) -> None:
    """Raise a `UserError` that lists all unreadable images, unless they may be skipped."""
    unreadable_count = len(error_messages)
    may_skip = skip_unreadable or unreadable_count <= _MAX_UNREADABLE_FRACTION * image_count
    if may_skip and unreadable_count < image_count:
        return
    details = "\n  ".join(error_messages)
    raise UserError(
        f"{unreadable_count} of {image_count} images cannot be read:\n  {details}\nRepair or remove them, or skip "
        "them with --skip-unreadable (in training, --config.store.skip_unreadable=True)."
    )
