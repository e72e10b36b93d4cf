"""Reads a job's support set, queries and check set, none of which may contain another or the job's outputs."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from fsljax import console, files
from fsljax.datasets.labelled_files import list_labelled_files
from fsljax.datasets.listing import ReadOptions
from fsljax.datasets.names import NONE_DIRECTORY, UNSURE_DIRECTORY
from fsljax.errors import UserError, format_truncated_list
from fsljax.images.walk import find_images, list_subdirectories
from fsljax.outputs import manifest, sorting

_DEFAULT_OPTIONS = ReadOptions()


def read_support(
    data: str,
    queries: Sequence[str] = (),
    copy_to: str | None = None,
    options: ReadOptions = _DEFAULT_OPTIONS,
    split: str | None = None,
    reviewed: bool = False,
) -> tuple[list[str], list[str]]:
    """Lists a support set.

    Args:
        data: Labelled images, in any form that `--data` takes.
        queries: The query files and directories. A query directory inside `data` is not a class.
        copy_to: The `--copy-to` directory, which is not a class either.
        options: How to read `data`.
        split: The split to read. The default is "train" if the splits share their classes, and otherwise "all".
        reviewed: Whether to accept the labels that `--copy-to` predicted as ground truth.

    Returns:
        The paths of the images, and their labels.

    Raises:
        UserError: If `data` cannot be read, `copy_to` holds its images, or a class has only unreviewed predictions.
    """
    check_copy_directory(copy_to, data, "--support")
    excluded_directories = find_excluded_directories(data, queries, copy_to)
    options = dataclasses.replace(options, purpose="support", excluded_directories=excluded_directories)
    labels = _read_labels(data, options, split, reviewed)
    return list(labels), list(labels.values())


def read_check_set(
    data: str, copy_to: str | None, options: ReadOptions, split: str | None = None, reviewed: bool = False
) -> dict[str, str]:
    """Returns the true label of each check image, by path.

    The arguments and errors are those of `read_support`, except that `split` defaults to "all".
    """
    check_copy_directory(copy_to, data, "the check set")
    excluded_directories = find_excluded_directories(data, (), copy_to)
    options = dataclasses.replace(options, purpose="check", excluded_directories=excluded_directories)
    return _read_labels(data, options, split, reviewed)


def read_queries(paths: Sequence[str], excluded_directories: Iterable[str | None] = ()) -> list[str]:
    """Lists the query images, each path once.

    Args:
        paths: Files, which are returned as given, and directories, which are searched recursively.
        excluded_directories: The directories that the search skips. None is ignored.

    Raises:
        UserError: If `paths` is not empty, and holds no image.
    """
    skipped_directories = frozenset(os.path.realpath(directory) for directory in excluded_directories if directory)
    image_paths = []
    for path in paths:
        if not os.path.isdir(path):
            image_paths.append(path)
            continue
        search_result = find_images(path, skipped_directories)
        image_paths += search_result.images
        if search_result.other_files:
            console.log_info(f"Skipped files that are not images: {format_truncated_list(search_result.other_files)}.")
    if paths and not image_paths:
        raise UserError(f"Found no images in {format_truncated_list(paths)}.")
    return list(dict.fromkeys(image_paths))


def drop_unreviewed(data: str, labels: dict[str, str]) -> dict[str, str]:
    """Removes the copies whose label is only a prediction.

    Args:
        data: The directory that holds the images, for messages.
        labels: The label of each image, by path.

    Raises:
        UserError: If that leaves a class without images.
    """
    unreviewed_paths = set(manifest.find_unreviewed(labels))
    if not unreviewed_paths:
        return labels
    reviewed_labels = {path: label for path, label in labels.items() if path not in unreviewed_paths}
    cause = (
        f"{len(unreviewed_paths)} of the {len(labels)} images in {data} are unreviewed predictions: --copy-to wrote "
        "them, and nothing has been corrected since."
    )
    remedy = "Move the mislabelled ones to their classes, or pass --reviewed if you have checked that all are correct."
    empty_classes = sorted(set(labels.values()) - set(reviewed_labels.values()))
    if empty_classes:
        raise UserError(f"{cause} No other image is labelled {format_truncated_list(empty_classes)}. {remedy}")
    console.log_info(f"{cause} They are excluded. {remedy}")
    return reviewed_labels


def check_copy_directory(copy_to: str | None, data: str, role: str) -> None:
    """Checks that copying into `copy_to` does not mix predictions with labelled images.

    Args:
        copy_to: The `--copy-to` directory, if any.
        data: The directory of labelled images.
        role: What `data` is, such as "--support", for the error message.

    Raises:
        UserError: If `copy_to` is `data`, or is one of its subdirectories with images but no manifest.
    """
    if not copy_to:
        return
    target = files.resolve_path(copy_to)
    root = Path(os.path.realpath(data))
    is_root = target.samefile(root) if target.exists() and root.exists() else target == root
    if is_root or (_is_subdirectory(target, root) and not manifest.has_manifest(target) and find_images(target).images):
        raise UserError(
            f"--copy-to={copy_to} holds the labelled images of {role} ({data}), and predictions must not be mixed with "
            "them. Give --copy-to another directory."
        )


def find_excluded_directories(data: str, queries: Sequence[str], copy_to: str | None) -> frozenset[str]:
    """Returns the real paths of the directories inside `data` that hold queries or sorted copies, and not classes.

    Args:
        data: The labelled images. The result is empty unless this is a directory.
        queries: The query files and directories.
        copy_to: The `--copy-to` directory, if any.
    """
    if not os.path.isdir(data):
        return frozenset()
    root = files.resolve_path(data)
    child_names = {files.resolve_path(child): child.name for child in list_subdirectories(data)}

    output_directories = {
        path
        for path, name in child_names.items()
        if name in (UNSURE_DIRECTORY, NONE_DIRECTORY) or sorting.is_sorted_directory(path)
    }
    if copy_to and _is_subdirectory(files.resolve_path(copy_to), root):
        output_directories.add(files.resolve_path(copy_to))

    query_directories = _find_query_directories(root, set(child_names), queries)
    class_directories = child_names.keys() - output_directories - query_directories
    if not any(find_images(directory).images for directory in class_directories):
        query_directories = set()  # the queries are the support images themselves
    return frozenset(map(str, output_directories | query_directories))


def _find_query_directories(root: Path, children: set[Path], queries: Sequence[str]) -> set[Path]:
    query_paths = set(map(files.resolve_path, queries))
    query_directories = {path for path in query_paths if _is_subdirectory(path, root)}
    # A shell expands `unsorted/*` into its files, so a child whose images are all queries counts too.
    query_ancestors = {parent for path in query_paths for parent in path.parents}
    for child in children & query_ancestors:
        image_paths = find_images(child).images
        if len(image_paths) > 1 and query_paths.issuperset(map(files.resolve_path, image_paths)):
            query_directories.add(child)
    return query_directories


def _read_labels(data: str, options: ReadOptions, split: str | None, reviewed: bool) -> dict[str, str]:
    labels, has_class_directories, notes = list_labelled_files(data, options, split)
    excluded_names = [
        Path(path).name for path in sorted(options.excluded_directories) if Path(path).name != NONE_DIRECTORY
    ]
    if excluded_names and has_class_directories:
        names = format_truncated_list(excluded_names)
        notes.append(f"These directories hold queries or sorted copies, and so are not classes: {names}.")
    for note in notes:
        console.log_info(note)
    if has_class_directories and not reviewed:
        return drop_unreviewed(data, labels)
    return labels


def _is_subdirectory(real_path: Path, root: Path) -> bool:
    """Whether `real_path` is a directory below `root`, or the target of a symbolic link in `root`."""
    if not (real_path.is_dir() and root.is_dir()):
        return False
    return root in real_path.parents or real_path in map(files.resolve_path, list_subdirectories(root))
