"""Finds image files in directories, in an order that does not depend on the file system."""

import os
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from fsljax.errors import format_truncated_list
from fsljax.files import PathLike
from fsljax.images.decode import IMAGE_SUFFIXES, read_image_size

_SYSTEM_FILE_NAMES = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
_DIGITS = re.compile(r"[0-9]+")


class SearchResult(NamedTuple):
    """The files below a directory.

    Attributes:
        images: The paths of the image files.
        others: The paths of all other files.
    """

    images: list[str]
    other_files: list[str]


def get_natural_sort_key(name: str) -> str:
    """Return a sort key for `name` that compares digits numerically, so that 2 precedes 10."""
    return _DIGITS.sub(lambda match: match[0].zfill(20), name) + "\0" + name


def normalize_unicode(name: str) -> str:
    """Return `name` in NFC form. macOS stores file names with decomposed accents."""
    return unicodedata.normalize("NFC", name)


def is_ignored_name(name: str) -> bool:
    """Whether `name` is that of a hidden file or of operating-system metadata."""
    return name[0] == "." or name.lower() in _SYSTEM_FILE_NAMES


def list_entries(directory: PathLike) -> list[os.DirEntry[str]]:
    """Return the entries of `directory` in natural order, without hidden files and operating-system metadata."""
    with os.scandir(directory) as iterator:
        entries = [entry for entry in iterator if not is_ignored_name(entry.name)]
    return sorted(entries, key=lambda entry: get_natural_sort_key(normalize_unicode(entry.name)))


def is_directory(entry: os.DirEntry[str]) -> bool:
    """Like `entry.is_dir()`, but does not raise for a symlink loop."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def list_subdirectories(directory: PathLike, excluded: frozenset[str] = frozenset()) -> list[Path]:
    """List the immediate subdirectories.

    Args:
        directory: The directory to list.
        excluded: The real paths of directories to omit.

    Returns:
        The subdirectories in natural order, without symlinks to `directory` or its ancestors.
    """
    children = [
        Path(entry)
        for entry in list_entries(directory)
        if is_directory(entry) and not _is_link_to_ancestor(entry, directory)
    ]
    return [child for child in children if not excluded or os.path.realpath(child) not in excluded]


def _is_link_to_ancestor(entry: os.DirEntry[str], directory: PathLike) -> bool:
    return entry.is_symlink() and Path(os.path.realpath(directory)).is_relative_to(os.path.realpath(entry))


def list_files(directory: PathLike, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the files directly in `directory`, which need not exist, that end in one of the lowercase `suffixes`."""
    entries = list_entries(directory) if os.path.isdir(directory) else []
    return [Path(entry) for entry in entries if entry.name.lower().endswith(suffixes) and os.path.isfile(entry)]


def find_images(directory: PathLike, excluded: frozenset[str] = frozenset()) -> SearchResult:
    """Find image files recursively, by their extension or else by their header.

    Args:
        directory: The directory to search.
        excluded: The real paths of directories to skip.

    Returns:
        The image files and the other files, both in natural order.
    """
    result = SearchResult([], [])
    excluded |= {os.path.realpath(directory)}  # prevents symlink cycles
    for entry in list_entries(directory):
        if is_directory(entry):
            if os.path.realpath(entry) not in excluded:
                child_result = find_images(entry, excluded)
                result.images.extend(child_result.images)
                result.other_files.extend(child_result.other_files)
        elif _is_image_file(entry):
            result.images.append(entry.path)
        else:
            result.other_files.append(entry.path)
    return result


def _is_image_file(entry: os.DirEntry[str]) -> bool:
    has_image_suffix = entry.name.lower().endswith(IMAGE_SUFFIXES)
    if entry.is_symlink() and not os.path.isfile(entry):
        # A dangling symlink is an unreadable image. A symlink loop, or a symlink to a pipe, is not an image.
        return has_image_suffix and not os.path.lexists(os.path.realpath(entry))
    # Only regular files are opened, because opening a pipe would block.
    return entry.is_file() and (has_image_suffix or any(read_image_size(entry.path)))


def find_class_images(
    directories: list[Path], excluded: frozenset[str] = frozenset()
) -> tuple[dict[str, list[str]], list[str]]:
    """Find the images below each class directory.

    Args:
        directories: One directory per class, named after the class.
        excluded: The real paths of directories to skip.

    Returns:
        The image paths by class name, and notes on the skipped files and directories.
    """
    classes: dict[str, list[str]] = {}
    other_files = []
    empty_directories = []
    for directory in directories:
        result = find_images(directory, excluded | {os.path.realpath(directory.parent)})
        other_files += result.other_files
        if result.images:
            classes.setdefault(normalize_unicode(directory.name), []).extend(result.images)
        else:
            empty_directories.append(directory.name)
    notes = []
    if other_files:
        notes.append(f"Skipped files that are not images: {format_truncated_list(other_files)}.")
    if empty_directories:
        notes.append(f"Skipped directories without images: {format_truncated_list(empty_directories)}.")
    return classes, notes
