"""Undoable edits of a support directory. Each is on disk when it returns, and none deletes the only copy of a file."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fsljax import files
from fsljax.datasets.names import NONE_DIRECTORY
from fsljax.datasets.tasks import MAX_IMAGE_COUNT
from fsljax.errors import UserError
from fsljax.images.walk import list_entries, normalize_unicode
from fsljax.review.class_names import validate_class_name
from fsljax.review.file_signature import has_content, read_signature
from fsljax.review.history import History, Operation
from fsljax.review.messages import format_count, format_label
from fsljax.review.support_directory import Example, SupportDirectory


class Assignment(NamedTuple):
    source_path: str
    content_hash: str
    label: str  # a class name, or NONE


class SupportEditor:
    """Turns each edit into a transaction of file operations, and returns a message for the page.

    Files can change between an edit and its undo. An operation whose file has changed is skipped with a warning, so
    that it neither overwrites the change nor blocks the earlier history.
    """

    def __init__(self, support: SupportDirectory) -> None:
        self.history = History()
        self._support = support
        self._removed_directory = support.state_directory / "removed"
        self._warnings: list[str] = []

    def assign_labels(self, assignments: Sequence[Assignment], verified_hashes: Collection[str] = ()) -> str:
        """Copies each image into the directory of its label, or moves its existing copies there.

        Args:
            assignments: The images and their labels. A label that is not a class yet becomes one.
            verified_hashes: The suspected label errors among them, which are not reported again.
        """
        paths_by_hash = defaultdict(list)
        for path, example in self._support.examples.items():
            paths_by_hash[example.content_hash].append(path)
        by_hash = {assignment.content_hash: assignment for assignment in assignments}
        if len(self._support.examples) + len(by_hash.keys() - paths_by_hash.keys()) > MAX_IMAGE_COUNT:
            raise UserError(f"At most {MAX_IMAGE_COUNT:,} photos can be examples. The others need no confirming.")

        operations: list[Operation] = []
        labels = {assignment.label: assignment.label for assignment in assignments}
        for label in labels.keys() - self._support.class_directories.keys() - {NONE_DIRECTORY}:
            labels[label] = self._validate_name(label)
            operations.append(partial(self._create_class, self._support.root / labels[label], None))
        for source_path, content_hash, label in by_hash.values():
            directory = self._support.get_directory(labels[label])
            if content_hash not in paths_by_hash:
                target = directory / os.path.basename(source_path).lstrip(".")
                operations.append(partial(self._copy_example, Path(source_path), target, content_hash))
            for path in paths_by_hash.get(content_hash, []):
                if self._support.examples[path].label != label:
                    target = directory / os.path.basename(path)
                    operations.append(partial(self._move_example, Path(path), target, content_hash))
        if verified_hashes:
            operations.append(partial(self._set_verified, self._support.settings.verified_hashes | {*verified_hashes}))

        subject = format_count(len(assignments), "photo")
        if len(labels) == 1:
            subject += f" as {format_label(*labels.values())}"
        if not operations:
            return f"You have already labelled {subject}."
        return self._execute(f"labelling {subject}", operations, f"Labelled {subject}.")

    def add_class(self, name: str) -> str:
        name = self._validate_name(name)
        operation = partial(self._create_class, self._support.root / name, None)
        return self._execute(f"adding “{name}”", [operation], f"Added “{name}”.")

    def rename_class(self, name: str, new_name: str) -> str:
        directory = self._get_movable_directory(name)
        new_name = self._validate_name(new_name, renamed_class=name)
        if new_name == name:
            return "The name is unchanged."
        shortcut = self._support.settings.shortcuts.get(name)
        operation = partial(self._move_directory, directory, self._support.root / new_name, shortcut)
        subject = f"“{name}” to “{new_name}”"
        return self._execute(f"renaming {subject}", [operation], f"Renamed {subject}.")

    def merge_class(self, name: str, target_name: str) -> str:
        """Moves the examples of `name` into `target_name`, and any other files into the `removed` directory."""
        directory = self._get_movable_directory(name)
        if target_name == name or target_name not in self._support.class_directories:
            raise UserError(f"Choose another class to merge “{name}” into.")
        target = self._support.get_directory(target_name)
        operations: list[Operation] = [
            partial(self._move_example, Path(path), target / os.path.basename(path), example.content_hash)
            for path, example in self._support.examples.items()
            if example.label == name
        ]
        operations.append(partial(self._remove_class, directory))
        subject = f"“{name}” into “{target_name}”"
        return self._execute(f"merging {subject}", operations, f"Merged {subject}.")

    def delete_class(self, name: str) -> str:
        """Moves the class directory into the `removed` directory."""
        operation = partial(self._remove_class, self._get_movable_directory(name))
        return self._execute(f"deleting “{name}”", [operation], f"Deleted the class “{name}”.")

    def undo(self) -> str:
        self._warnings.clear()
        return self._append_warnings(f"Undid {self.history.undo()}.")

    def redo(self) -> str:
        self._warnings.clear()
        return self._append_warnings(f"Redid {self.history.redo()}.")

    def _execute(self, description: str, operations: Sequence[Operation], message: str) -> str:
        self._warnings.clear()
        self.history.execute(description, operations)
        return self._append_warnings(message)

    def _append_warnings(self, message: str) -> str:
        return " ".join([message, *dict.fromkeys(self._warnings)])

    def _validate_name(self, name: str, renamed_class: str | None = None) -> str:
        name = validate_class_name(name, self._support.class_directories.keys() - {renamed_class})
        path = self._support.root / name
        # On a case-insensitive file system, a change of case names the class's own directory.
        is_own_directory = renamed_class and _is_same_file(path, self._support.get_directory(renamed_class))
        if (os.path.lexists(path) and not is_own_directory) or path == self._support.output_directory:
            raise UserError(f"{path} is in use already. Choose another name.")
        return name

    def _get_movable_directory(self, name: str) -> Path:
        if name not in self._support.class_directories:
            raise UserError(f"There is no class “{name}”.")
        directory = self._support.get_directory(name)
        if any(Path(path).is_relative_to(directory) for path in self._support.excluded_directories):
            raise UserError(f"The folder of “{name}” also holds the photos being sorted, so it cannot be moved.")
        return directory

    def _warn_skipped(self) -> None:
        self._warnings.append("Some files have changed outside this page, and were left as they are.")

    def _get_label(self, path: Path) -> str | None:
        """Returns the label of a file at `path`, or None if that is not in a class directory or NONE."""
        name = normalize_unicode(path.relative_to(self._support.root).parts[0])
        return name if name == NONE_DIRECTORY or name in self._support.class_directories else None

    def _is_valid_target(self, path: Path) -> bool:
        """A class directory that has been removed externally must not be created again."""
        label = self._get_label(path)
        if label is None:
            return path.is_relative_to(self._removed_directory)
        return label == NONE_DIRECTORY or self._support.get_directory(label).is_dir()

    def _index_example(self, path: Path, content_hash: str) -> None:
        label = self._get_label(path)
        if label:
            self._support.examples[str(path)] = Example(label, content_hash, read_signature(path))

    # The remaining methods are operations: each returns its inverse.

    def _copy_example(self, source: Path, target: Path, content_hash: str) -> Operation | None:
        if not (has_content(source, content_hash) and self._is_valid_target(target)):
            self._warn_skipped()
            return None
        target = files.UniquePathAllocator()(target)
        files.copy_file(source, target)
        self._index_example(target, content_hash)
        return partial(self._remove_copy, source, target, content_hash)

    def _remove_copy(self, source: Path, copy: Path, content_hash: str) -> Operation | None:
        if not has_content(copy, content_hash):
            self._warn_skipped()
            return None
        if not has_content(source, content_hash) or _is_link_to(source, copy):
            self._warnings.append(f"An original is gone or changed, so its copy is kept in {self._removed_directory}.")
            return self._move_example(copy, self._removed_directory / copy.name, content_hash)
        copy.unlink()
        self._support.examples.pop(str(copy), None)
        return partial(self._copy_example, source, copy, content_hash)

    def _move_example(self, source: Path, target: Path, content_hash: str) -> Operation | None:
        if not (has_content(source, content_hash) and self._is_valid_target(target)):
            self._warn_skipped()
            return None
        target = files.UniquePathAllocator()(target)
        source.rename(target)
        self._support.examples.pop(str(source), None)
        self._index_example(target, content_hash)
        return partial(self._move_example, target, source, content_hash)

    def _create_class(self, directory: Path, shortcut: str | None) -> Operation | None:
        if os.path.lexists(directory):
            return None
        directory.mkdir(parents=True)
        name = normalize_unicode(directory.name)
        self._support.class_directories[name] = directory
        self._support.settings.update_shortcuts(self._support.class_names, {name: shortcut})
        return partial(self._remove_empty_class, directory)

    def _remove_empty_class(self, directory: Path) -> Operation | None:
        if directory.is_dir() and list_entries(directory):
            self._warn_skipped()
            return None
        return self._remove_class(directory)

    def _remove_class(self, directory: Path) -> Operation | None:
        if not directory.is_dir():
            return None
        name = normalize_unicode(directory.name)
        shortcut = self._support.settings.shortcuts.get(name)
        if directory.is_symlink() or any(directory.iterdir()):  # hidden files such as .DS_Store count
            target = files.UniquePathAllocator()(self._removed_directory / directory.name)
            if list_entries(directory):
                self._warnings.append(f"Its files are kept in {target}.")
            return self._move_directory(directory, target, shortcut)
        directory.rmdir()
        self._support.class_directories.pop(name, None)
        self._support.settings.update_shortcuts(self._support.class_names, {})
        return partial(self._create_class, directory, shortcut)

    def _move_directory(self, source: Path, target: Path, shortcut: str | None) -> Operation | None:
        if not os.path.lexists(source) or (os.path.lexists(target) and not _is_same_file(source, target)):
            self._warn_skipped()
            return None
        source.rename(target)
        self._support.refresh({normalize_unicode(target.name): shortcut})
        return partial(self._move_directory, target, source, shortcut)

    def _set_verified(self, verified_hashes: frozenset[str]) -> Operation:
        previous_hashes = self._support.settings.verified_hashes
        self._support.settings.set_verified_hashes(verified_hashes)
        return partial(self._set_verified, previous_hashes)


def _is_same_file(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def _is_link_to(link: Path, target: Path) -> bool:
    return files.resolve_path(link) == files.resolve_path(target)
