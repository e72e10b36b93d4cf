"""Copies images into one directory per label. A repeated run preserves the user's manual corrections.

Images are identified by content hash. The manifest distinguishes a copy that is still where fsljax put it, and so
follows its label, from one that the user has moved, edited or deleted.
"""

import contextlib
import itertools
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from fsljax import console, files
from fsljax.datasets.names import UNSURE_DIRECTORY
from fsljax.errors import UserError, format_truncated_list
from fsljax.images.decode import IMAGE_SUFFIXES
from fsljax.images.walk import find_images, is_ignored_name, list_files, list_subdirectories
from fsljax.outputs import manifest
from fsljax.outputs.manifest import Entry
from fsljax.prediction.results import Prediction

_FORBIDDEN_PATTERN = r"[/\\\0]|^\.|^$"
_WINDOWS_FORBIDDEN_PATTERN = r'[<>:"|?*\x01-\x1f]|[. ]$'
_WINDOWS_DEVICE_NAME = re.compile(r"(CON|CONIN\$|CONOUT\$|PRN|AUX|NUL|(COM|LPT)[0-9¹²³]) *(\..*)?", re.IGNORECASE)
_MAX_NAME_BYTES = 200  # leaves room for a numeric suffix within the usual limit of 255
_MAX_BYTES_PER_CHARACTER = 4  # in UTF-8


class SortResult(NamedTuple):
    """The number of copies with each outcome, and the failures.

    Attributes:
        copied: Newly copied.
        settled: Moved, because their label has changed.
        agreeing: Already in the directory of their label.
        elsewhere: Moved to another directory by the user, and left there.
        taken_out: Deleted or edited by the user, and not copied again.
        unreadable: The sources that could not be read, each with the cause.
        unwritable: The sources whose copy could not be written or moved, each with the cause.
    """

    copied: int = 0
    settled: int = 0
    agreeing: int = 0
    elsewhere: int = 0
    taken_out: int = 0
    unreadable: tuple[str, ...] = ()
    unwritable: tuple[str, ...] = ()

    def format_summary(self, output_directory: str) -> str:
        """Formats the result of sorting into `output_directory` as a log message."""
        sentences = [f"Copied {self.copied} image(s) into {output_directory}."]
        if self.settled:
            sentences.append(f"Moved {self.settled} whose label has changed.")
        if self.agreeing:
            sentences.append(f"{self.agreeing} were already there.")
        if self.elsewhere:
            sentences.append(f"{self.elsewhere} that you moved to another label stay there.")
        if self.taken_out:
            sentences.append(f"{self.taken_out} that you removed or edited were not copied again.")
        if self.copied:
            sentences.append(f"Their source paths are in {manifest.FILE_NAME}.")
        if failures := self.unreadable + self.unwritable:
            sentences.append(f"Could not copy {format_truncated_list(failures, 20)}.")
        return " ".join(sentences)


def check_output_directory(output_directory: files.PathLike) -> None:
    """Raises UserError if `output_directory` is a file."""
    if files.resolve_path(output_directory).is_file():
        raise UserError(f"--copy-to={output_directory} is a file. Give a directory to copy the images into.")


def sort_predictions(
    output_directory: files.PathLike,
    predictions: Sequence[Prediction],
    support_paths: Collection[str],
    user_labelled_paths: Collection[str] = (),
) -> SortResult:
    """Copies each image into the subdirectory of its predicted label, or into `_unsure` if it is unsure.

    Args:
        output_directory: The directory to copy into.
        predictions: The images and their labels. There must be at least one.
        support_paths: The support images. A copy that is one of them is never moved.
        user_labelled_paths: The images whose label is the user's, and not a prediction.

    Raises:
        UserError: If `output_directory` is a file.
    """
    check_output_directory(output_directory)
    directory_names = make_directory_names(predictions[0].classes)
    destinations = {
        prediction.path: UNSURE_DIRECTORY if prediction.unsure else directory_names[prediction.label]
        for prediction in predictions
    }
    return copy_into_directories(
        output_directory, destinations, directory_names.values(), support_paths, user_labelled_paths
    )


def make_directory_names(classes: Sequence[str]) -> dict[str, str]:
    """Returns a unique directory name for each of `classes`. A class whose name is already valid has priority."""
    normalize_case = str if sys.platform == "linux" else str.casefold  # other platforms' file systems ignore case
    used_names = {UNSURE_DIRECTORY}
    directory_names = {}
    for class_name in sorted(classes, key=lambda name: (sanitize_name(name) != name, name)):
        base_name = sanitize_name(class_name)
        directory_name = base_name
        suffixes = itertools.count(2)
        while normalize_case(directory_name) in used_names:
            directory_name = f"{base_name} ({next(suffixes)})"
        used_names.add(normalize_case(directory_name))
        directory_names[class_name] = directory_name
    return directory_names


def sanitize_name(name: str) -> str:
    """Changes `name` as little as needed to make a directory name that the platform allows and the readers list."""
    if len(os.fsencode(name)) > _MAX_NAME_BYTES:
        name = name[: _MAX_NAME_BYTES // _MAX_BYTES_PER_CHARACTER]
    is_windows = sys.platform == "win32"
    pattern = f"{_FORBIDDEN_PATTERN}|{_WINDOWS_FORBIDDEN_PATTERN}" if is_windows else _FORBIDDEN_PATTERN
    name = re.sub(pattern, "_", name)
    if is_ignored_name(name) or (is_windows and _WINDOWS_DEVICE_NAME.fullmatch(name)):
        return f"_{name}"
    return name


def is_sorted_directory(directory: Path) -> bool:
    """Whether `directory` is a `--copy-to` output.

    Copies are only ever in subdirectories, so a directory with images at its top level has been repurposed.
    """
    return manifest.has_manifest(directory) and not list_files(directory, IMAGE_SUFFIXES)


def copy_into_directories(
    output_directory: files.PathLike,
    destinations: dict[str, str],
    class_directories: Collection[str],
    support_paths: Collection[str] = (),
    user_labelled_paths: Collection[str] = (),
) -> SortResult:
    """Copies each file into its subdirectory, unless it has been copied before.

    No file is deleted or overwritten. An earlier copy moves to its new subdirectory unless the user has touched it.

    Args:
        output_directory: The directory to copy into. It is created if necessary.
        destinations: The subdirectory name for each source file.
        class_directories: The subdirectory names of all classes.
        support_paths: The support images. A copy that is one of them is never moved.
        user_labelled_paths: The source files whose label is the user's, and not a prediction.

    Returns:
        The outcomes. A file that cannot be copied is reported there, and raises no error.
    """
    root = files.resolve_path(output_directory)
    subdirectories = {*class_directories, UNSURE_DIRECTORY}
    lock_path = files.get_cache_directory() / "sorted" / f"{files.hash_values(str(root))}.lock"
    root.mkdir(parents=True, exist_ok=True)
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock_path):
        for name in (".", *subdirectories):
            files.remove_temporary_files(root / name)
        existing_copies = _list_sorted_images(root, subdirectories, [*destinations, *support_paths])
        sources_by_hash, file_sizes, unreadable = _hash_sources(destinations)
        # The manifest of an emptied directory is discarded, so that every image is copied again.
        entries = manifest.read_entries(root) if existing_copies else []
        sorter = _Sorter(root, entries, support_paths)
        sorter.reconcile_manifest(sources_by_hash.keys(), _group_by_hash(existing_copies, file_sizes))

        copy_paths = set(existing_copies)
        outcome_counts = Counter[str]()
        unwritable = []
        with console.show_progress("Copying", len(sources_by_hash), "images") as advance:
            for content_hash, paths in sources_by_hash.items():
                # A copy that is passed as a query sets the destination only if no original has the same content.
                originals = [path for path in paths if files.resolve_path(path) not in copy_paths]
                destination = destinations[(originals or paths)[0]]
                is_user_labelled = any(path in user_labelled_paths for path in paths)
                try:
                    outcome_counts.update(sorter.sort_image(content_hash, originals, destination, is_user_labelled))
                except OSError as error:
                    unwritable.append(f"{paths[0]} ({error.strerror})")
                advance(1)
        sorter.save_manifest()
    return SortResult(**outcome_counts, unreadable=tuple(unreadable), unwritable=tuple(unwritable))


class _Sorter:
    """Creates and moves the copies in one output directory, and keeps its manifest up to date."""

    def __init__(self, root: Path, entries: list[Entry], support_paths: Collection[str]) -> None:
        self._root = root
        self._support_paths = set(map(files.resolve_path, support_paths))
        self._allocate_path = files.UniquePathAllocator()
        self._entries_by_hash: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            self._entries_by_hash[entry.content].append(entry)

    def reconcile_manifest(self, content_hashes: Collection[str], paths_by_hash: dict[str, list[Path]]) -> None:
        """Records the user's changes to the copies. `paths_by_hash` holds every file with one of `content_hashes`."""
        entries = self._list_entries()
        copies_by_hash = {
            content_hash: [self._get_relative_path(path) for path in paths_by_hash[content_hash]]
            for content_hash in content_hashes
        }

        def is_displaced(entry: Entry) -> bool:
            if entry.content in copies_by_hash:
                return entry.copy not in copies_by_hash[entry.content]
            return manifest.is_missing(self._root, entry)

        displaced_entries = [entry for entry in entries if is_displaced(entry)]
        manifest.accept_if_corrected(entries, displaced_entries)
        for entry in displaced_entries:
            entry.copy = None
            entry.state = "manual"
        for content_hash, copies in copies_by_hash.items():
            self._record_moved_copies(content_hash, copies)
        self.save_manifest()

    def sort_image(self, content_hash: str, sources: list[str], destination: str, is_user_labelled: bool) -> list[str]:
        """Keeps one copy per distinct file name in `sources`. Returns each copy's outcome, a field of `SortResult`."""
        entries = self._entries_by_hash[content_hash]
        outcomes = [self._update_copy(entry, destination, is_user_labelled) for entry in entries]
        sources_by_name = defaultdict(list)
        for source in sources:
            sources_by_name[os.path.basename(source)].append(os.path.abspath(source))
        entry_by_name = {os.path.basename(source): entry for entry in entries for source in entry.sources}
        # A source with a new name may be a renamed file, whose copy exists.
        unmatched_entries = [
            entry for entry in entries if sources_by_name.keys().isdisjoint(map(os.path.basename, entry.sources))
        ]
        for name, paths in sources_by_name.items():
            if name in entry_by_name:
                _add_sources(entry_by_name[name], paths)
            elif unmatched_entries:
                _add_sources(unmatched_entries.pop(0), paths)
            else:
                self._add_copy(content_hash, paths, destination, is_user_labelled)
                outcomes.append("copied")
        return outcomes

    def save_manifest(self) -> None:
        manifest.write_entries(self._root, self._list_entries())

    def _list_entries(self) -> list[Entry]:
        return list(itertools.chain.from_iterable(self._entries_by_hash.values()))

    def _record_moved_copies(self, content_hash: str, copies: list[str]) -> None:
        """Assigns each unrecorded path in `copies` to an entry that has lost its copy, or else to a new entry."""
        entries = self._entries_by_hash[content_hash]
        recorded_copies = {entry.copy for entry in entries}
        unlocated_entries = [entry for entry in entries if entry.copy is None]
        for copy in copies:
            if copy not in recorded_copies:
                entry = unlocated_entries.pop(0) if unlocated_entries else self._add_entry(content_hash)
                entry.copy = copy

    def _update_copy(self, entry: Entry, destination: str, is_user_labelled: bool) -> str:
        if entry.copy is None:
            return "taken_out"
        path = self._root / entry.copy
        is_in_destination = entry.copy.startswith(f"{destination}/")
        if entry.state == "manual" or path in self._support_paths:
            return "agreeing" if is_in_destination else "elsewhere"
        if is_user_labelled:
            entry.state = "labelled"
        elif not (is_in_destination and entry.state == "accepted"):
            entry.state = "predicted"
        if is_in_destination:
            return "agreeing"
        source = entry.sources[0] if entry.sources else path.name
        target = self._allocate_copy_path(self._root / destination, source)
        entry.copy = self._get_relative_path(path.rename(target))
        manifest.append_entry(self._root, entry)
        with contextlib.suppress(OSError):  # succeeds only if the directory is now empty
            path.parent.rmdir()
        return "settled"

    def _add_copy(self, content_hash: str, sources: list[str], destination: str, is_user_labelled: bool) -> None:
        """Copies `sources[0]`. If the user has moved a copy with the same content, the new one goes beside it."""
        entries = self._entries_by_hash[content_hash]
        manual_copy = next((entry.copy for entry in entries if entry.copy and entry.state == "manual"), None)
        directory = (self._root / manual_copy).parent if manual_copy else self._root / destination
        target = self._allocate_copy_path(directory, sources[0])
        files.copy_file(sources[0], target)
        entry = self._add_entry(content_hash)
        entry.copy = self._get_relative_path(target)
        entry.sources = sources
        if not manual_copy:
            entry.state = "labelled" if is_user_labelled else "predicted"
        manifest.append_entry(self._root, entry)

    def _add_entry(self, content_hash: str) -> Entry:
        entries = self._entries_by_hash[content_hash]
        next_index = max((entry.index for entry in entries), default=-1) + 1
        entries.append(Entry(copy=None, sources=[], state="manual", content=content_hash, index=next_index))
        return entries[-1]

    def _allocate_copy_path(self, directory: Path, source: str) -> Path:
        return self._allocate_path(directory / os.path.basename(source).lstrip("."))

    def _get_relative_path(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()


def _add_sources(entry: Entry, paths: list[str]) -> None:
    entry.sources = list(dict.fromkeys([*entry.sources, *paths]))


def _hash_sources(paths: Collection[str]) -> tuple[dict[str, list[str]], set[int], list[str]]:
    """Returns the readable files by content hash, their sizes in bytes, and an error message for each other file."""
    paths_by_hash = defaultdict(list)
    file_sizes = set()
    errors = []
    for path in paths:
        try:
            file_sizes.add(os.path.getsize(path))
            paths_by_hash[files.hash_file(path)].append(path)
        except OSError as error:
            errors.append(f"{path} ({error.strerror})")
    return paths_by_hash, file_sizes, errors


def _list_sorted_images(root: Path, subdirectories: Collection[str], input_paths: Collection[str]) -> list[Path]:
    """Lists the images in all subdirectories of `root`. An input counts only if it is in one of `subdirectories`."""
    real_input_paths = set(map(os.path.realpath, input_paths))

    def is_copy(path: Path) -> bool:
        return path.relative_to(root).parts[0] in subdirectories or os.path.realpath(path) not in real_input_paths

    paths = (Path(path) for child in list_subdirectories(root) for path in find_images(child).images)
    return [path for path in paths if path.is_file() and is_copy(path)]


def _group_by_hash(paths: list[Path], file_sizes: Collection[int]) -> dict[str, list[Path]]:
    """Groups `paths` by content hash. Only the files with one of `file_sizes` are read."""
    paths_by_hash = defaultdict(list)
    for path in paths:
        if path.stat().st_size in file_sizes:
            paths_by_hash[files.hash_file(path)].append(path)
    return paths_by_hash
