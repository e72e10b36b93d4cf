"""Reads class directories with one list of classes per split: Bertinetto's text files, or easyfsl's JSON files."""

import json
from pathlib import Path

from fsljax.datasets import names, splitting
from fsljax.datasets.csv_table import read_text
from fsljax.datasets.listing import Group, ReadOptions, Source
from fsljax.datasets.readers.class_directories import make_source
from fsljax.errors import UserError, format_truncated_list
from fsljax.images.walk import find_class_images, list_files, list_subdirectories, normalize_unicode

_LIST_DIRECTORIES = ("splits/bertinetto", ".", "split", "splits")


def read_class_lists(directory: Path, options: ReadOptions) -> Source | None:
    """Read class directories whose splits are given by lists of class names.

    Args:
        directory: The root of the data set.
        options: Unused; part of the reader protocol.

    Returns:
        The source, or None if no list names an existing class directory.

    Raises:
        UserError: If a listed class has no images.
    """
    for list_directory in _LIST_DIRECTORIES:
        paths = list_files(directory / list_directory, (".txt", ".json"))
        class_lists = {path: _read_class_names(path) for path in paths if names.parse_split_name(path.stem)}
        listed_names = {name for class_names in class_lists.values() for name in class_names}
        if not listed_names:
            continue
        for root in (directory / "data", directory / "images", directory):
            if root.is_dir() and listed_names & {normalize_unicode(child.name) for child in list_subdirectories(root)}:
                return _build_source(root, class_lists)
    return None


def _read_class_names(path: Path) -> list[str]:
    if path.suffix.lower() == ".txt":
        return [normalize_unicode(line.strip()) for line in read_text(path).splitlines() if line.strip()]
    try:
        return [normalize_unicode(Path(root).name) for root in json.loads(read_text(path))["class_roots"]]
    except (ValueError, KeyError, TypeError):  # unrelated JSON, which is later reported as unused
        return []


def _build_source(root: Path, class_lists: dict[Path, list[str]]) -> Source:
    classes, notes = find_class_images(list_subdirectories(root))
    groups = []
    for path, class_names in class_lists.items():
        missing_names = [name for name in class_names if name not in classes]
        if missing_names:
            raise UserError(
                f"{path} lists classes that have no images in {root}: {format_truncated_list(missing_names)}."
            )
        split = names.parse_split_name(path.stem) or ""
        groups += [Group(split, name, classes[name]) for name in dict.fromkeys(class_names)]
    unlisted_names = sorted(classes.keys() - {group.name for group in groups})
    if unlisted_names:
        notes.append(f"Skipped classes that are in no list: {format_truncated_list(unlisted_names)}.")
    return make_source(splitting.use_given_splits("class folders with lists of classes", groups, notes), *class_lists)
