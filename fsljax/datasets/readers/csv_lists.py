"""Reads CSV lists of images and labels: a single list, or one per split, next to or inside the split directories."""

import os
from pathlib import Path
from typing import NamedTuple

from fsljax.datasets import benchmarks, names, splitting
from fsljax.datasets.csv_table import LIST_SUFFIXES, EncodingError
from fsljax.datasets.label_list import LabelList, NotAListError, Row, UnlabelledListError, read_label_list
from fsljax.datasets.listing import Group, ReadOptions, Source, format_option
from fsljax.datasets.readers.class_directories import make_source
from fsljax.datasets.readers.finder import ImageFinder
from fsljax.errors import UserError, format_truncated_list, unescape_control_characters
from fsljax.files import resolve_path
from fsljax.images.walk import get_natural_sort_key, list_files, list_subdirectories, normalize_unicode

LIST_DIRECTORIES = ("split", "splits")
_DIRECTORY_LABELS_HINT = (
    f"To use the directory names as the labels, pass {format_option('form', 'classes')} or --form=splits."
)


class _ResolvedRows(NamedTuple):
    assignments: dict[str, tuple[str, str]]  # (split, label) by image path
    missing_files: list[str]
    repeated_files: list[str]


def read_csv_directory(directory: Path, options: ReadOptions) -> Source | None:
    """Read a directory that has one list per split, or a single list.

    Args:
        directory: The root of the data set, or its subdirectory of lists.
        options: Supplies `lists` and the column headings.

    Returns:
        The source, or None if `directory` has no label list.

    Raises:
        UserError: If the lists are ambiguous or malformed, or listed images are missing.
    """
    root = _get_data_root(directory)
    split_lists = find_split_lists(directory, options)
    label_lists = _read_labelled_lists(split_lists, options)
    if label_lists:
        return _build_source("CSV lists by split", label_lists, split_lists, root, options, is_explicit_path=False)

    # A competition's sample submission has the same columns as a label list.
    other_lists = {
        path: ""
        for path in list_files(directory, LIST_SUFFIXES)
        if "submission" not in path.name.lower() and path not in split_lists
    }
    label_lists = _read_labelled_lists(other_lists, options)
    if not label_lists:
        return None
    if len(label_lists) > 1:
        list_names = format_truncated_list([path.name for path in label_lists])
        raise UserError(f"{directory} contains several lists: {list_names}. Pass one of them as the data.")
    return _build_source("CSV list", label_lists, other_lists, root, options, is_explicit_path=False)


def read_csv_file(path: Path, options: ReadOptions) -> Source | None:
    """Read the list that the user passed.

    Args:
        path: The CSV file.
        options: If `purpose` is "store", one split's list selects the lists of all splits. A support set or a check
            set consists only of `path`.

    Returns:
        The source, or None if `path` is one of several split lists and those are not label lists.

    Raises:
        UserError: If the list is malformed, or listed images are missing.
    """
    if options.purpose == "store":
        for directory in (path.parent, path.parent.parent):
            split_lists = find_split_lists(directory, options)
            if path in split_lists and len(split_lists) > 1:
                return read_csv_directory(directory, options)
    label_lists = {path: read_label_list(path, options)}
    root = _get_data_root(path.parent)
    return _build_source("CSV list", label_lists, {path: ""}, root, options, is_explicit_path=True)


def find_split_lists(directory: Path, options: ReadOptions) -> dict[Path, str]:
    """Find the lists that are named after a split, or else those that are in a split's directory.

    Args:
        directory: The root of the data set.
        options: If `lists` is set, only that directory is searched.

    Returns:
        The split by list path.

    Raises:
        UserError: If `options.lists` contains no such list.
    """
    if options.lists:
        list_directories = [resolve_path(options.lists)]
    else:
        list_directories = [directory, *(directory / name for name in LIST_DIRECTORIES)]
    for list_directory in list_directories:
        paths = list_files(list_directory, LIST_SUFFIXES)
        splits = names.find_split_names(path.stem for path in paths)
        if splits:
            return {path: splits[path.stem] for path in paths if path.stem in splits}
    if options.lists:
        raise UserError(f"--lists={options.lists} contains no train.csv, val.csv or test.csv.")
    splits = names.find_split_names(child.name for child in list_subdirectories(directory))
    return {path: split for name, split in splits.items() for path in list_files(directory / name, LIST_SUFFIXES)}


def _get_data_root(list_directory: Path) -> Path:
    return list_directory.parent if list_directory.name in LIST_DIRECTORIES else list_directory


def _read_labelled_lists(splits_by_path: dict[Path, str], options: ReadOptions) -> dict[Path, LabelList]:
    """Read the lists that have labels. A test list may lack them, and a table without a split may be unrelated."""
    required_paths = {path for path, split in splits_by_path.items() if split in ("train", "val")}
    label_lists = {}
    errors = {}
    for path, split in splits_by_path.items():
        try:
            label_lists[path] = read_label_list(path, options)
        except (NotAListError, UnlabelledListError) as error:
            if path in required_paths or (isinstance(error, UnlabelledListError) and not split):
                errors[path] = error
        except EncodingError as error:
            raise UserError(f"{error} {_DIRECTORY_LABELS_HINT}") from error
    for path, list_error in errors.items():
        if path in required_paths or not label_lists:
            raise UserError(f"{list_error} {_DIRECTORY_LABELS_HINT}")
    if not any(label_list.has_explicit_labels for label_list in label_lists.values()):
        return label_lists
    return {
        path: label_list
        for path, label_list in label_lists.items()
        if label_list.has_explicit_labels or path in required_paths
    }


def _build_source(
    form: str,
    label_lists: dict[Path, LabelList],
    splits_by_path: dict[Path, str],
    root: Path,
    options: ReadOptions,
    is_explicit_path: bool,
) -> Source | None:
    """Look up the listed images below `root`. `is_explicit_path` means that the user passed the list itself."""
    assignments, missing_files, repeated_files = _resolve_rows(label_lists, splits_by_path, root)
    has_explicit_labels = all(label_list.has_explicit_labels for label_list in label_lists.values())
    is_unambiguous = is_explicit_path or options.form == "list" or has_explicit_labels
    if not assignments and not is_unambiguous:
        return None  # an unrelated table
    if missing_files:
        hint = "" if assignments or is_explicit_path else f" {_DIRECTORY_LABELS_HINT}"
        raise UserError(
            f"{len(missing_files)} listed images are not in {root} or its subdirectories: "
            f"{format_truncated_list(missing_files, 20)}.{hint}"
        )
    if options.purpose != "check":
        names.check_spelling({label for _, label in assignments.values()}, strict=True)

    label_directory_pairs = {
        (label, normalize_unicode(os.path.basename(os.path.dirname(path)))) for path, (_, label) in assignments.items()
    }
    if not is_unambiguous:
        _check_labels_match_directories(label_directory_pairs, next(iter(label_lists)))
    groups = _make_groups(assignments, _get_benchmark_class_names(label_directory_pairs))
    notes = []
    if repeated_files:
        notes.append(f"Skipped repeated rows for: {format_truncated_list(repeated_files)}.")
    return make_source(splitting.resolve_splits(form, groups, options, notes), *label_lists)


def _resolve_rows(label_lists: dict[Path, LabelList], splits_by_path: dict[Path, str], root: Path) -> _ResolvedRows:
    """Find the image file of every row."""
    finder = ImageFinder(root, {row.label for label_list in label_lists.values() for row in label_list.rows})
    result = _ResolvedRows({}, [], [])
    for list_path, label_list in label_lists.items():
        list_split = splits_by_path[list_path]
        for row in label_list.rows:
            # A split column in train.csv may assign rows to other splits.
            if not row.split or list_split in ("val", "test"):
                row = row._replace(split=list_split)
            matches = finder.find_paths(row, list_path.parent)
            if label_list.is_prediction:
                row = row._replace(label=unescape_control_characters(row.label))
                matches = matches or _find_predicted_file(row, list_path.parent)
            _add_row(result, row, matches, list_path)
    return result


def _add_row(result: _ResolvedRows, row: Row, matches: list[str], list_path: Path) -> None:
    """Record `row`, whose file name matches the paths `matches`, in `result`."""
    if not matches:
        result.missing_files.append(f"{row.file!r} ({list_path.name}, line {row.line_number})")
        return
    location = f"{list_path}, line {row.line_number}"
    if len(matches) > 1:
        raise UserError(
            f"{location}: {row.file} matches several files: {format_truncated_list(matches)}. Use a longer path."
        )
    previous_assignment = result.assignments.get(matches[0])
    if previous_assignment is None:
        result.assignments[matches[0]] = (row.split, row.label)
    elif previous_assignment == (row.split, row.label):
        result.repeated_files.append(row.file)
    else:
        raise UserError(
            f"{location}: {row.file} is already listed under {' '.join(previous_assignment).strip()}. Keep one row."
        )


def _find_predicted_file(row: Row, list_directory: Path) -> list[str]:
    """`predict --csv` writes paths as they were given on its command line, with control characters escaped."""
    for directory in (list_directory, Path.cwd()):
        for file_name in (row.file, unescape_control_characters(row.file)):
            if os.path.isfile(directory / file_name):
                return [os.path.normpath(directory / file_name)]
    return []


def _make_groups(assignments: dict[str, tuple[str, str]], class_names: dict[str, str]) -> list[Group]:
    """Group the image paths in natural order. `class_names` renames labels."""
    classes: dict[tuple[str, str], list[str]] = {}
    for path in sorted(assignments, key=lambda path: get_natural_sort_key(normalize_unicode(path))):
        split, label = assignments[path]
        classes.setdefault((split, class_names.get(label, label)), []).append(path)
    return [Group(split, name, paths) for (split, name), paths in classes.items()]


def _check_labels_match_directories(label_directory_pairs: set[tuple[str, str]], list_path: Path) -> None:
    """A column with an unknown heading may be other metadata, such as the author, while the directories are classes."""
    labels = {label for label, _ in label_directory_pairs}
    directory_names = {name for _, name in label_directory_pairs}
    class_directory_names = directory_names - names.find_split_names(directory_names).keys()
    if len(class_directory_names) > 1 and not _is_one_to_one(label_directory_pairs):
        raise UserError(
            f"{list_path} labels images as {format_truncated_list(sorted(labels))}, but they are in the directories "
            f"{format_truncated_list(sorted(directory_names))}. To use the list, pass {format_option('form', 'list')}. "
            f"{_DIRECTORY_LABELS_HINT}"
        )


def _get_benchmark_class_names(label_directory_pairs: set[tuple[str, str]]) -> dict[str, str]:
    """Map labels to directory names if those are a benchmark's classes, which lists number arbitrarily."""
    class_names = dict(label_directory_pairs)
    if _is_one_to_one(label_directory_pairs) and benchmarks.detect_benchmark(class_names.values(), ""):
        return class_names
    return {}


def _is_one_to_one(pairs: set[tuple[str, str]]) -> bool:
    return len({first for first, _ in pairs}) == len({second for _, second in pairs}) == len(pairs)
