"""Reads the per-split pickles and npz files of MetaOptNet, RFS and Ren et al."""

import functools
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fsljax.datasets import benchmarks, splitting
from fsljax.datasets.listing import Group, Listing, ReadOptions, Source, group_by_label
from fsljax.datasets.names import parse_split_name
from fsljax.datasets.readers.cifar import get_fine_label_names
from fsljax.datasets.safe_pickle import decode_text, load_dict_or_list
from fsljax.errors import UserError
from fsljax.images.decode import ImageSource
from fsljax.images.walk import list_files

SUFFIXES = (".pickle", ".pkl", ".npz")
ImagesByLabel = dict[Any, list[ImageSource]]  # a label is a class name if the files have names, or else an integer


class _Layout(NamedTuple):
    form: str
    file_pattern: str  # its one group is the split name
    read_file: Callable[[Path], ImagesByLabel]


def _read_metaoptnet_pickle(path: Path) -> ImagesByLabel:
    content = load_dict_or_list(path)
    classes = group_by_label(map(int, content["labels"]), content["data"])
    class_names = {int(label): decode_text(name) for name, label in content.get("catname2label", {}).items()}
    return {class_names.get(label, label): images for label, images in classes.items()}


def _read_ren_cache(path: Path) -> ImagesByLabel:
    content = load_dict_or_list(path)
    images = content["image_data"]
    return {decode_text(name): [images[row] for row in sorted(rows)] for name, rows in content["class_dict"].items()}


def _read_tiered_png_pickle(path: Path) -> ImagesByLabel:
    return _group_by_tiered_labels(path, [bytes(png) for png in load_dict_or_list(path)])


def _read_tiered_npz(path: Path) -> ImagesByLabel:
    with np.load(path) as content:
        return _group_by_tiered_labels(path, content["images"][..., ::-1])  # written by OpenCV, as BGR


def _get_labels_path(images_path: Path) -> Path:
    return images_path.with_name(images_path.name.partition("_")[0] + "_labels.pkl")


def _group_by_tiered_labels(images_path: Path, images: Sequence[ImageSource]) -> ImagesByLabel:
    content = load_dict_or_list(_get_labels_path(images_path))
    labels = content["label_specific" if "label_specific" in content else "labels"]
    classes = group_by_label(map(int, labels), images)
    if "label_specific_str" not in content:
        return classes
    class_names = [decode_text(name) for name in content["label_specific_str"]]
    named_classes = {}
    for label, class_images in classes.items():
        name = class_names[label]
        if class_names.count(name) > 1:  # ImageNet has distinct classes with the same name
            name = f"{name} {label}"
        named_classes[name] = class_images
    return named_classes


_LAYOUTS = (
    _Layout(
        "MetaOptNet pickles",
        # "train_phase_val" and "train_phase_test" deliberately do not match: they contain base classes.
        r"(?:cifar_fs_|fc100_|miniimagenet_category_split_)?(?:train_phase_(?=train))?([a-z]+)\.pickle",
        _read_metaoptnet_pickle,
    ),
    _Layout("Ren's miniImageNet pickles", r"mini-imagenet-cache-([a-z]+)\.pkl", _read_ren_cache),
    _Layout("tieredImageNet npz files", r"([a-z]+)_images\.npz", _read_tiered_npz),
    _Layout("Ren's tieredImageNet pickles", r"([a-z]+)_images_png\.pkl", _read_tiered_png_pickle),
)


def read_split_files(directory: Path, options: ReadOptions) -> Source | None:
    """Detect array files that are named after their splits.

    Args:
        directory: The directory to inspect.
        options: Unused; part of the reader protocol.

    Returns:
        The source, or None if no file name matches a known layout.
    """
    paths = list_files(directory, SUFFIXES)
    for layout in _LAYOUTS:
        splits_by_path = {}
        for path in paths:
            match = re.fullmatch(layout.file_pattern, path.name.lower())
            split = parse_split_name(match[1]) if match else None
            if split:
                splits_by_path[path] = split
        if splits_by_path:
            source_files = [str(file) for path in splits_by_path for file in (path, _get_labels_path(path))]
            return Source(source_files, functools.partial(_read_listing, layout, splits_by_path))
    return None


def _read_listing(layout: _Layout, splits_by_path: dict[Path, str]) -> Listing:
    entries = []
    for path, split in splits_by_path.items():
        try:
            entries += [(split, label, images) for label, images in layout.read_file(path).items()]
        except UserError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(
                f"{path} is truncated, or does not have the structure of {layout.form} ({error!r}). Download it again."
            ) from error
    class_names = _make_class_names([(split, label) for split, label, _ in entries])
    groups = [Group(split, name, images) for (split, _, images), name in zip(entries, class_names, strict=True)]
    return splitting.use_given_splits(layout.form, groups)


def _make_class_names(split_labels: list[tuple[str, Any]]) -> list[str]:
    """Return a class name for every (split, label) pair."""
    cifar_names = dict(enumerate(get_fine_label_names()))
    if {cifar_names.get(label): split for split, label in split_labels} == benchmarks.get_class_splits("cifar_fs"):
        return [cifar_names[label] for _, label in split_labels]
    splits = {split for split, _ in split_labels}
    zero_based_splits = {split for split, label in split_labels if label == 0}
    if zero_based_splits == splits:  # the labels are unique only within a split
        return [f"{split}-{label}" for split, label in split_labels]
    return [str(label) for _, label in split_labels]
