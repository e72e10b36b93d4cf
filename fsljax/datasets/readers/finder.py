"""Finds the image file to which a row of a label list refers."""

import functools
import os
import urllib.parse
from collections.abc import Collection
from pathlib import Path

from fsljax.datasets.label_list import Row
from fsljax.datasets.names import find_split_names
from fsljax.datasets.readers.imagenet import make_rank_finder
from fsljax.images.decode import IMAGE_SUFFIXES
from fsljax.images.walk import list_subdirectories, normalize_unicode


class ImageFinder:
    """Resolves file names as Windows does, with either slash and in any letter case. The extension is optional.

    Args:
        root: The root directory of the data set.
        labels: All labels. A directory that is named after a label is searched only for rows with that label.
    """

    def __init__(self, root: Path, labels: Collection[str]) -> None:
        self._root = root
        self._directories = [path for path in list_subdirectories(root) if normalize_unicode(path.name) not in labels]
        self._splits = find_split_names(directory.name for directory in self._directories)
        self._find_by_rank = make_rank_finder(root)
        # Cached per instance, because the files may change between two reads.
        self._get_directory_index = functools.cache(_index_directory)
        self._get_search_tiers = functools.cache(self._build_search_tiers)

    def find_paths(self, row: Row, list_directory: Path) -> list[str]:
        """Find the files that best match a row.

        Args:
            row: The row, whose label and split narrow the search.
            list_directory: The directory of the list that contains `row`.

        Returns:
            One path; none if the file is missing; or several if `row.file` is ambiguous.
        """
        parts = row.file.replace("\\", "/").split("/")
        is_absolute = not parts[0] or parts[0].endswith(":")
        if not is_absolute:
            return self._find_relative_path(row, parts, list_directory)
        matches = self._resolve_path(f"{parts[0]}/", parts[1:])
        if matches:
            return matches
        # A URL, or a path on another machine: try its suffixes, longest first.
        if "://" in row.file:
            parts = [normalize_unicode(urllib.parse.unquote(part)) for part in parts]
        for start in range(1, len(parts)):
            matches = self._find_relative_path(row, parts[start:], list_directory)
            if matches:
                return matches
        return []

    def _find_relative_path(self, row: Row, parts: list[str], list_directory: Path) -> list[str]:
        for tier in self._get_search_tiers(row.split, list_directory):
            matches = [path for directory in tier for path in self._find_in_directory(directory, row.label, parts)]
            if matches:
                return list(dict.fromkeys(matches))
            ranked_path = self._find_by_rank(row.file)
            if ranked_path:
                return [ranked_path]
        return []

    def _build_search_tiers(self, split: str, list_directory: Path) -> list[list[str]]:
        """Return the directories to search, in tiers of decreasing priority."""
        tiers = []
        if list_directory.parent == self._root and list_directory.name in self._splits:
            tiers.append([list_directory])
        tiers.append([self._root])
        tiers.append([path for path in self._directories if self._splits.get(path.name) == (split or "train")])
        # Validation rows often refer to the training directory. The test directory may reuse other splits' file names.
        tiers.append([path for path in self._directories if self._splits.get(path.name) != "test"])
        return [[str(directory) for directory in tier] for tier in tiers if tier]

    def _find_in_directory(self, directory: str, label: str, parts: list[str]) -> list[str]:
        prefixes: tuple[list[str], ...] = (["images"], [], [label], ["images", label], [os.path.basename(directory)])
        for prefix in prefixes:
            matches = self._resolve_path(directory, prefix + parts)
            if matches:
                return matches
        return []

    def _resolve_path(self, directory: str, parts: list[str]) -> list[str]:
        """Return the files at the relative path `parts` below `directory`. A match with the exact case is preferred."""
        part, *remaining_parts = parts
        names = [part] if part in ("", ".", "..") else self._get_directory_index(directory).get(part.casefold(), [])
        if len(names) > 1:
            names = [name for name in names if normalize_unicode(name) == part] or names
        if remaining_parts:
            subdirectories = [os.path.join(directory, name) for name in names]
            return [path for child in subdirectories for path in self._resolve_path(child, remaining_parts)]
        names_with_suffix = self._get_directory_index(directory).get(f"{part.casefold()}.*", [])
        return _select_files(directory, names) or _select_files(directory, names_with_suffix)


def _index_directory(directory: str) -> dict[str, list[str]]:
    """Index the entries of `directory` by their case-folded name, and image files also as `STEM.*`."""
    index: dict[str, list[str]] = {}
    if not os.path.isdir(directory):
        return index
    for name in os.listdir(directory):
        folded_name = normalize_unicode(name).casefold()
        index.setdefault(folded_name, []).append(name)
        stem, suffix = os.path.splitext(folded_name)
        if suffix in IMAGE_SUFFIXES:
            index.setdefault(f"{stem}.*", []).append(name)
    return index


def _select_files(directory: str, names: list[str]) -> list[str]:
    paths = (os.path.join(directory, name) for name in names)
    return [os.path.normpath(path) for path in paths if os.path.isfile(path)]
