"""A prepared data set: memory-mapped square uint8 images, grouped by split and class."""

import dataclasses
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from fsljax import files, migrations
from fsljax.datasets import benchmarks, deduplication, splitting
from fsljax.datasets.splitting import Part
from fsljax.errors import UserError, make_unknown_name_error

RECORD_FILE = "store.json"
PIXELS_FILE = "pixels.npy"
INDEX_FILE = "index.npy"
HASHES_FILE = "hashes.npy"
# One entry per image, in the order of the record's groups. Rows of duplicate and unreadable images have no entry.
INDEX_DTYPE = np.dtype([("row", "<i4"), ("aspect", "<f4")])
_SUMMARY_KEYS = ("form", "benchmark", "held_out", "box_crop", "fingerprint", "copies")


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """The images of one split, indexed from 0 and sorted by class.

    Attributes:
        name: The name of the split.
        classes: The class names.
        counts: The number of images per class.
        index: One `INDEX_DTYPE` entry per image.
        pixels: The pixel array of the whole store, to which `index["row"]` refers.
    """

    name: str
    classes: tuple[str, ...]
    counts: Int[np.ndarray, " classes"]
    index: np.ndarray
    pixels: UInt8[np.ndarray, "rows size size 3"]

    def __len__(self) -> int:
        return len(self.index)

    @property
    def labels(self) -> Int[np.ndarray, " n"]:
        """The class index of every image."""
        return np.repeat(np.arange(len(self.classes), dtype=np.int32), self.counts)

    @property
    def aspects(self) -> Float[np.ndarray, " n"]:
        """The original width divided by height of every image."""
        return np.ascontiguousarray(self.index["aspect"])

    @property
    def image_bytes(self) -> int:
        """The size of one stored image, in bytes."""
        return self.pixels[0].nbytes

    def pictures(self, which: Any = slice(None)) -> UInt8[np.ndarray, "... size size 3"]:
        """Load images into memory.

        Args:
            which: Any NumPy index into the split's images. The default selects all.

        Returns:
            A copy of the selected images.
        """
        return np.asarray(self.pixels).take(self.index["row"][which], axis=0)

    def select(self, mask: Bool[np.ndarray, " n"]) -> Self:
        """Return the split with only the images where `mask` is true. Classes that become empty are kept."""
        counts = np.bincount(self.labels[mask], minlength=len(self.classes)).astype(np.int32)
        return dataclasses.replace(self, counts=counts, index=self.index[mask])

    def thinned(self, max_count: int, min_count: int = 1) -> Self:
        """Subsample every class at evenly spaced indices.

        Args:
            max_count: The maximum number of images to keep per class.
            min_count: Classes with fewer images are dropped.

        Returns:
            The subsampled split.
        """
        labels = np.flatnonzero(self.counts >= min_count)
        sample_counts = np.minimum(self.counts, max_count)
        class_offsets = np.cumsum(self.counts) - self.counts
        indices = [np.zeros(0, int)]  # `np.concatenate` needs an array even if every class is dropped
        for label in labels:
            indices_in_class = np.arange(sample_counts[label]) * self.counts[label] // sample_counts[label]
            indices.append(class_offsets[label] + indices_in_class)
        return dataclasses.replace(
            self,
            classes=tuple(self.classes[label] for label in labels),
            counts=sample_counts[labels],
            index=self.index[np.concatenate(indices)],
        )


def read_record(directory: Path) -> dict[str, Any]:
    """Read the record of the store in `directory`, upgraded to the current format."""
    record = files.read_json(directory / RECORD_FILE)
    files.check_format_header(record, "store", directory)
    return migrations.upgrade_store(record)


@dataclasses.dataclass(frozen=True, eq=False)
class Store:
    """A prepared data set, as `open_data` returns it.

    Attributes:
        directory: The directory of the store's files.
        record: The content of store.json, upgraded to the current format.
        index: One `INDEX_DTYPE` entry per image, in the order of `record["groups"]`.
        pixels: The memory-mapped images.
    """

    directory: Path
    record: dict[str, Any]
    index: np.ndarray
    pixels: UInt8[np.ndarray, "rows size size 3"]

    @classmethod
    def open(cls, directory: Path) -> Self:
        """Open an existing store.

        Args:
            directory: The directory that contains store.json.

        Returns:
            The store.

        Raises:
            UserError: If the store is damaged, or has a newer format.
        """
        record = read_record(directory)
        try:
            index = np.load(directory / INDEX_FILE)
            pixels = np.load(directory / PIXELS_FILE, mmap_mode="r")
        except (ValueError, EOFError, FileNotFoundError) as error:
            raise UserError(f"The store in {directory} is damaged. Delete that directory, and run again.") from error
        return cls(directory, record, index, pixels)

    @property
    def fingerprint(self) -> str:
        """A hash of the pixels and their grouping into classes and splits, independent of the source's layout."""
        return self.record["fingerprint"]

    @property
    def split_names(self) -> list[str]:
        """The names of the non-empty splits."""
        stored_splits = {split for split, _, _ in self.record["groups"]}
        return [name for name in benchmarks.SPLITS if name in stored_splits]

    def split(self, name: str) -> Split:
        """Select a split.

        Args:
            name: "train", "val", "test", or "all" for every image.

        Returns:
            The split, which shares the store's pixel array.

        Raises:
            UserError: If `name` is unknown, or the store has no such split.
        """
        valid_names = (*benchmarks.SPLITS, "all")
        if name not in valid_names:
            raise make_unknown_name_error("split", name, valid_names)
        entries_by_class: dict[str, list[np.ndarray]] = {}
        for part in self.list_parts():
            if name in (part.split, "all"):
                entries_by_class.setdefault(part.name, []).append(part.rows)
        if not entries_by_class:
            raise UserError(
                f"The data has no {name} split, only {', '.join(self.split_names)}. Add one, or add images: "
                "a class needs at least 6 for any to be held out."
            )
        class_entries = [np.concatenate(entries) for entries in entries_by_class.values()]
        counts = np.array([len(entries) for entries in class_entries], np.int32)
        return Split(name, tuple(entries_by_class), counts, np.concatenate(class_entries), self.pixels)

    def with_all_splits(self) -> Self:
        """Return the store with training images held out for any missing split, if the splits share their classes."""
        missing_splits = [name for name in benchmarks.SPLITS if name not in self.split_names]
        if self.record["held_out"] != "pictures" or not missing_splits or "train" in missing_splits:
            return self
        parts = splitting.hold_out_images(self.list_parts(), missing_splits)
        note = f"The data has no {' or '.join(missing_splits)} split, so 20% of the training images serve as one."
        record = {
            **self.record,
            "groups": [(part.split, part.name, len(part.rows)) for part in parts],
            "notes": [*self.record["notes"], note],
        }
        return dataclasses.replace(self, record=record, index=np.concatenate([part.rows for part in parts]))

    def get_class_ids(self, split: Split) -> tuple[str, ...]:
        """Return the class IDs of `split`, which are equal in all copies of the data, however those are split."""
        class_names = {name for _, name, _ in self.record["groups"]}
        benchmark = self.record["benchmark"] or benchmarks.detect_benchmark(class_names, "")
        return tuple(benchmarks.get_class_id(name, benchmark) for name in split.classes)

    def get_hashes(self, split: Split) -> deduplication.Hashes:
        """Return the content hash of every image of `split`. A store without a hash file hashes its stored pixels."""
        rows = split.index["row"]
        if self.record["has_hashes"]:
            return np.load(self.directory / HASHES_FILE)[rows]
        return np.array([deduplication.hash_pixels(self.pixels[row].tobytes()) for row in rows], np.uint64)

    def get_summary(self) -> dict[str, Any]:
        """Return the `data` section of a result. Its `copies` is None if the store has no duplicate counts."""
        return {key: self.record[key] for key in _SUMMARY_KEYS}

    def list_parts(self) -> list[Part]:
        """Return the index entries, grouped by split and class."""
        groups = self.record["groups"]
        boundaries = np.cumsum([count for _, _, count in groups])[:-1]
        group_entries = np.split(self.index, boundaries)
        return [Part(split, name, entries) for (split, name, _), entries in zip(groups, group_entries, strict=True)]
