"""An in-memory index of a support directory, which has one subdirectory for each class."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fsljax import files
from fsljax.datasets.listing import ReadOptions
from fsljax.datasets.names import NONE_DIRECTORY, UNSURE_DIRECTORY
from fsljax.errors import UserError
from fsljax.images.decode import IMAGE_SUFFIXES
from fsljax.images.walk import (
    find_class_images,
    find_images,
    get_natural_sort_key,
    is_ignored_name,
    list_entries,
    list_subdirectories,
    normalize_unicode,
)
from fsljax.outputs import job_inputs, manifest
from fsljax.prediction.cache import hash_files
from fsljax.review.file_signature import FileSignature, read_signature
from fsljax.review.settings import STATE_DIRECTORY_NAME, ReviewSettings


class Example(NamedTuple):
    label: str  # a class name, or NONE
    content_hash: str  # empty if the file cannot be opened
    signature: FileSignature


class SupportListing(NamedTuple):
    class_directories: dict[str, Path]  # by class name, without NONE
    examples: dict[str, Example]  # by absolute path


class SupportDirectory:
    """The classes and examples on disk. `SupportEditor` changes them.

    Args:
        directory: The value of `--support`. It is created if it does not exist.
        query_paths: The query files and directories. Those inside `directory` are not classes.
        output_directory: The value of `--copy-to`, which is not a class either.
        options: How `predict` would read `directory`.
        reviewed: Whether the predicted labels of a `--copy-to` directory count as ground truth.

    Raises:
        UserError: If `predict` would read other labels from `directory` than its subdirectories' names.
    """

    def __init__(
        self,
        directory: str,
        query_paths: Sequence[str],
        output_directory: str,
        options: ReadOptions | None = None,
        reviewed: bool = False,
    ) -> None:
        self.root = files.resolve_path(directory)
        if self.root.is_file():
            raise UserError(f"--support={directory} is a file. Give a directory, in which review saves the labels.")
        job_inputs.check_copy_directory(output_directory, str(self.root), "--support")
        self.root.mkdir(parents=True, exist_ok=True)
        self.state_directory = self.root / STATE_DIRECTORY_NAME
        self.output_directory = files.resolve_path(output_directory)
        self.excluded_directories = job_inputs.find_excluded_directories(str(self.root), query_paths, output_directory)
        self._reviewed = reviewed
        self._check_layout(query_paths, options or ReadOptions())
        self.class_directories, self.examples = self.scan({})
        self.settings = ReviewSettings(self.state_directory, self.class_names)

    @property
    def class_names(self) -> list[str]:
        return sorted(self.class_directories, key=lambda name: get_natural_sort_key(name.casefold()))

    def get_directory(self, label: str) -> Path:
        return self.class_directories.get(label, self.root / label)

    def find_example_path(self, content_hash: str) -> str | None:
        return next((path for path, example in self.examples.items() if example.content_hash == content_hash), None)

    def scan(self, known_examples: Mapping[str, Example]) -> SupportListing:
        """Reads the directory without changing the index. Files that match `known_examples` are not hashed again."""
        class_directories, labels = self._list_classes()
        if not self._reviewed and manifest.has_manifest(self.root):
            for path in manifest.find_unreviewed(labels):
                del labels[path]
        known_hashes = {example.signature: example.content_hash for example in known_examples.values()}
        signatures = {path: read_signature(path) for path in labels}
        new_paths = [path for path, signature in signatures.items() if signature not in known_hashes]
        known_hashes.update(zip(map(signatures.__getitem__, new_paths), hash_files(new_paths), strict=True))
        examples = {
            path: Example(labels[path], known_hashes[signature], signature) for path, signature in signatures.items()
        }
        return SupportListing(class_directories, examples)

    def apply_listing(self, listing: SupportListing, shortcuts: Mapping[str, str | None] | None = None) -> None:
        """Replaces the index. `shortcuts` holds preferred keys for the classes that are new in `listing`."""
        self.class_directories, self.examples = listing
        self.settings.update_shortcuts(self.class_names, shortcuts or {})

    def refresh(self, shortcuts: Mapping[str, str | None] | None = None) -> None:
        self.apply_listing(self.scan(self.examples), shortcuts)

    def is_index_current(self, path: str) -> bool:
        """Returns whether a file system event on `path`, which is below `root`, needs no scan."""
        if any(map(is_ignored_name, Path(path).relative_to(self.root).parts)):
            return True
        if path in self.examples:
            return self.examples[path].signature == read_signature(path)
        return (
            not os.path.lexists(path)
            and Path(path).parent in self.class_directories.values()
            and _has_image_suffix(path)
        )

    def _list_classes(self) -> tuple[dict[str, Path], dict[str, str]]:
        """Returns the directory of each class, and the label of each image."""
        class_directories: dict[str, Path] = {}
        labels: dict[str, str] = {}
        excluded = self.excluded_directories | {str(self.output_directory), str(self.root)}
        for directory in list_subdirectories(self.root) if self.root.is_dir() else []:
            name = normalize_unicode(directory.name)
            if name == UNSURE_DIRECTORY or (name != NONE_DIRECTORY and os.path.realpath(directory) in excluded):
                continue
            paths = find_images(directory, excluded).images
            labels.update(dict.fromkeys(paths, name))
            if name != NONE_DIRECTORY and (paths or not list_entries(directory)):
                class_directories[name] = directory
        return class_directories, labels

    def _check_layout(self, query_paths: Sequence[str], options: ReadOptions) -> None:
        """Unlike `predict`, allows fewer than 2 classes, and requires each to be a subdirectory of `root`."""
        root = str(self.root)
        class_directories = list_subdirectories(root, self.excluded_directories)
        paths_by_class, _ = find_class_images(class_directories, self.excluded_directories)
        directory_labels = {path: name for name, paths in paths_by_class.items() for path in paths}
        try:
            paths, labels = job_inputs.read_support(
                root, query_paths, str(self.output_directory), options, reviewed=self._reviewed
            )
        except UserError:
            if len(paths_by_class) >= 2:
                raise
            if not self._reviewed:
                job_inputs.drop_unreviewed(root, directory_labels)  # raises if a class has only predicted labels
            return
        for path, label in zip(paths, labels, strict=True):
            if directory_labels.get(path) != label:
                raise UserError(
                    f"review saves labels as {self.root / 'CLASS'}, but {path} has the label {label!r}. If the outer "
                    "directories are the classes, pass --form=classes --class-depth=1. Otherwise give --support a "
                    "directory with one subdirectory for each class."
                )


def get_labels_by_hash(examples: Mapping[str, Example]) -> dict[str, str]:
    """Returns the label of each content hash. An image in several classes gets the first by code point."""
    labels: dict[str, str] = {}
    for label, content_hash, _ in examples.values():
        if content_hash and (content_hash not in labels or label < labels[content_hash]):
            labels[content_hash] = label
    return labels


def _has_image_suffix(path: str) -> bool:
    """A removed path without an image suffix may have been a directory of examples."""
    return path.lower().endswith(IMAGE_SUFFIXES)
