"""Reads a single npz file of images and labels, as MedMNIST and Keras save them."""

import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from fsljax.datasets import names, splitting
from fsljax.datasets.listing import Group, Listing, ReadOptions, Source, group_by_label
from fsljax.errors import UserError, format_truncated_list
from fsljax.images.walk import list_files, list_subdirectories

_IMAGES_WORD = re.compile(r"(?<![a-z])(images|imgs|data|x)(?![a-z])")


def read_npz_directory(directory: Path, options: ReadOptions) -> Source | None:
    """Apply `read_npz_file` if `directory` has exactly one npz file and no subdirectories, or else return None."""
    paths = list_files(directory, (".npz",))
    if len(paths) != 1 or list_subdirectories(directory):
        return None
    return read_npz_file(paths[0], options)


def read_npz_file(path: Path, options: ReadOptions) -> Source:
    """Make the source of an npz file.

    Args:
        path: A file with arrays such as `images` and `labels`, or `x_train` and `y_train`.
        options: How to split the data.

    Returns:
        The source. The file is loaded and validated when the source is read.
    """
    return Source([str(path)], lambda: _read_listing(path, options), options.benchmark)


def _read_listing(path: Path, options: ReadOptions) -> Listing:
    try:
        with np.load(path) as file:
            arrays = {key.lower(): array for key, array in file.items()}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is truncated, or contains pickled objects ({error}). Get another copy.") from error
    groups = []
    for images_key in filter(_IMAGES_WORD.search, arrays):
        images = arrays[images_key]
        labels = _find_labels(arrays, images_key)
        split_name = _IMAGES_WORD.sub("", images_key).strip("_- ")
        split = names.parse_split_name(split_name) if split_name else ""
        if labels is None or split is None or labels.size != len(images) or not _is_image_batch(images):
            raise _make_layout_error(path, arrays)
        classes = group_by_label(labels.ravel().astype(str).tolist(), images)
        groups += [Group(split, name, class_images) for name, class_images in classes.items()]
    if not groups:
        raise _make_layout_error(path, arrays)
    return splitting.resolve_splits("npz file", groups, options)


def _find_labels(arrays: dict[str, np.ndarray], images_key: str) -> np.ndarray | None:
    for word in ("labels", "y"):
        labels_key = _IMAGES_WORD.sub(word, images_key)
        if labels_key in arrays:
            return arrays[labels_key]
    return None


def _is_image_batch(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and (array.ndim == 3 or array.shape[3:] in ((1,), (3,), (4,)))


def _make_layout_error(path: Path, arrays: dict[str, np.ndarray]) -> UserError:
    descriptions = [f"{key} ({array.dtype} {list(array.shape)})" for key, array in arrays.items()]
    return UserError(
        f"{path} contains the arrays {format_truncated_list(descriptions, 20)}. Expected uint8 images of shape "
        "[n, height, width, 3] or [n, height, width], and n labels, named images and labels, or train_images and "
        "train_labels and so on."
    )
