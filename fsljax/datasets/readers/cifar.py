"""Reads CIFAR-100's official Python or binary files. CIFAR-FS merges their train and test sets, and splits by class."""

import functools
from pathlib import Path

import numpy as np

from fsljax.datasets import benchmarks, safe_pickle, splitting
from fsljax.datasets.listing import Listing, ReadOptions, Source, group_by_label
from fsljax.errors import UserError

_RECORD_BYTES = 2 + 3 * 32 * 32  # the coarse label, the fine label and the pixels
_CLASS_COUNT = 100
_IMAGES_PER_CLASS = 600


def get_fine_label_names() -> list[str]:
    """Return CIFAR-100's class names in label order, which is alphabetical."""
    return sorted(benchmarks.get_class_splits("cifar_fs"))


def read_cifar(directory: Path, options: ReadOptions) -> Source | None:
    """Detect the official CIFAR-100 files.

    Args:
        directory: The directory to inspect.
        options: Unused; part of the reader protocol.

    Returns:
        The source, or None if `directory` has neither a train file nor a test file.

    Raises:
        UserError: If the set of files is incomplete.
    """
    layouts = ((("train.bin", "test.bin"), _read_binary_files), (("train", "test", "meta"), _read_python_files))
    for file_names, read_files in layouts:
        paths = [directory / name for name in file_names]
        if any(path.is_file() for path in paths[:2]):
            missing_names = [path.name for path in paths if not path.is_file()]
            if missing_names:
                raise UserError(
                    f"{directory} looks like CIFAR-100, but lacks {' and '.join(missing_names)}. Extract it again."
                )
            return Source([str(path) for path in paths], functools.partial(read_files, paths))
    return None


def _read_binary_files(paths: list[Path]) -> Listing:
    file_records = []
    for path in paths:
        content = np.fromfile(path, np.uint8)
        if not content.size or content.size % _RECORD_BYTES or content[1::_RECORD_BYTES].max() >= _CLASS_COUNT:
            raise UserError(f"{path} is truncated or is not CIFAR-100: expected records of {_RECORD_BYTES:,} bytes.")
        file_records.append(content.reshape(-1, _RECORD_BYTES))
    records = np.concatenate(file_records)
    labels = records[:, 1].tolist()
    return _make_listing("CIFAR-100, official binary files", records[:, 2:], labels, get_fine_label_names())


def _read_python_files(paths: list[Path]) -> Listing:
    train, test, meta = map(safe_pickle.load_dict_or_list, paths)
    try:
        flat_images = np.concatenate([train["data"], test["data"]])
        labels = [*train["fine_labels"], *test["fine_labels"]]
        class_names = [safe_pickle.decode_text(name) for name in meta["fine_label_names"]]
    except (KeyError, TypeError) as error:
        raise UserError(f"{paths[0].parent} is not CIFAR-100: its pickles lack {error}.") from error
    return _make_listing("CIFAR-100, official Python pickles", flat_images, labels, class_names)


def _make_listing(form: str, flat_images: np.ndarray, labels: list[int], class_names: list[str]) -> Listing:
    images = flat_images.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    classes = group_by_label([class_names[label] for label in labels], images)
    counts = {len(class_images) for class_images in classes.values()}
    notes = []
    if counts != {_IMAGES_PER_CLASS}:
        notes.append(
            f"CIFAR-100 has {_IMAGES_PER_CLASS} images per class; this copy has {min(counts)} to {max(counts)}."
        )
    return splitting.split_by_benchmark(form, classes, "cifar_fs", notes)
