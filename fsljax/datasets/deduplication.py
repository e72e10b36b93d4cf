"""Removes exact duplicates, which would leak from support to query sets, or from training to test splits."""

import hashlib
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt64

from fsljax.datasets import benchmarks
from fsljax.datasets.splitting import Part

Hashes = UInt64[np.ndarray, " n"]

# Data with more duplicates, or whose image count differs by more, is not treated as the published benchmark.
_MAX_BENCHMARK_DUPLICATE_FRACTION = 0.02
_IMAGE_COUNT_TOLERANCE = 1e-3


class DuplicateCounts(NamedTuple):
    """The numbers of duplicate images. The field names are stored, and reported in results under `copies`.

    Attributes:
        left_out: Duplicates that were removed.
        across_splits: Remaining duplicates of an image in another split. Only a published benchmark has any.
        across_classes: Remaining duplicates of an image in another class of the same split.
    """

    left_out: int
    across_splits: int
    across_classes: int

    @property
    def notes(self) -> list[str]:
        """One message per nonzero count."""
        templates = (
            "Removed {} exact duplicate(s), so that every image counts once and none is in two splits.",
            "{} image(s) have an exact duplicate in another split. They are kept, as in the published benchmark.",
            "{} image(s) have an exact duplicate in another class of their split.",
        )
        return [template.format(count) for count, template in zip(self, templates, strict=True) if count]


def hash_pixels(pixels: bytes) -> int:
    """Return a 64-bit hash of `pixels`."""
    return int.from_bytes(hashlib.sha256(pixels).digest()[:8], "little")


def remove_duplicates(parts: list[Part], hashes: Hashes, benchmark: str) -> list[Part]:
    """Remove the duplicates within a class, and the duplicates of an image in an earlier split.

    Args:
        parts: The images by split and class, in split order.
        hashes: The content hash of every row that `parts` refers to.
        benchmark: The benchmark that the data belongs to, or "".

    Returns:
        The parts without duplicates, or `parts` unchanged if they are a complete published benchmark.
    """
    deduplicated: list[Part] = []
    first_split_by_hash: dict[int, str] = {}
    for part in parts:
        _, first_indices = np.unique(hashes[part.rows], return_index=True)
        rows = part.rows[np.sort(first_indices)]
        first_splits = [first_split_by_hash.setdefault(image_hash, part.split) for image_hash in hashes[rows].tolist()]
        keep_mask = np.array([split == part.split for split in first_splits], bool)
        deduplicated.append(part._replace(rows=rows[keep_mask]))

    image_count = _count_images(parts)
    published_count = benchmarks.IMAGE_COUNTS.get(benchmark, 0)
    has_published_size = abs(image_count - published_count) <= _IMAGE_COUNT_TOLERANCE * image_count
    has_few_duplicates = _count_images(deduplicated) >= (1 - _MAX_BENCHMARK_DUPLICATE_FRACTION) * image_count
    return parts if has_published_size and has_few_duplicates else deduplicated


def count_duplicates(parts: list[Part], hashes: Hashes, original_count: int) -> DuplicateCounts:
    """Count the removed and the remaining duplicates.

    Args:
        parts: The result of `remove_duplicates`.
        hashes: The content hash of every row that `parts` refers to.
        original_count: The number of images before duplicates were removed.

    Returns:
        The counts.
    """
    unique_per_class = sum(_count_unique_images([part], hashes) for part in parts)
    unique_per_split = sum(
        _count_unique_images([part for part in parts if part.split == split], hashes) for split in benchmarks.SPLITS
    )
    return DuplicateCounts(
        left_out=original_count - _count_images(parts),
        across_splits=unique_per_split - _count_unique_images(parts, hashes),
        across_classes=unique_per_class - unique_per_split,
    )


def _count_images(parts: list[Part]) -> int:
    return sum(len(part.rows) for part in parts)


def _count_unique_images(parts: list[Part], hashes: Hashes) -> int:
    if not parts:
        return 0
    return len(np.unique(np.concatenate([hashes[part.rows] for part in parts])))
