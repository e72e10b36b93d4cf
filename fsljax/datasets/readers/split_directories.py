"""Distinguishes split directories from class directories."""

from collections.abc import Iterable
from pathlib import Path

from fsljax.datasets import names
from fsljax.datasets.listing import format_option
from fsljax.errors import UserError, format_truncated_list

PathParts = tuple[str, ...]  # the components of a relative directory path
DirectoryTree = dict[PathParts, list[str]]  # the image paths of every directory that directly contains any

_MAX_NON_SPLIT_DIRECTORIES = 4  # with more sibling directories, "train" is assumed to be a class
_CLASSES_HINT = f"If they are classes, pass {format_option('form', 'classes')}."


def group_by_split(
    root: Path, tree: DirectoryTree, requires_splits: bool
) -> tuple[dict[str, DirectoryTree], list[str]]:
    """Detect the layouts SPLIT/CLASS/* and CLASS/SPLIT/*.

    Args:
        root: The root of the data set, for messages.
        tree: The images below `root`.
        requires_splits: Whether the user stated that the data has split directories.

    Returns:
        The tree of every split, without the split directories in its keys, or `{"": tree}` if there are no splits;
        and notes on skipped images.

    Raises:
        UserError: If the layout is ambiguous, or the splits have no class directories.
    """
    outer_names = list(dict.fromkeys(parts[0] for parts in tree))
    outer_splits = names.find_split_names(outer_names)
    other_count = len(outer_names) - len(outer_splits)
    inner_splits = names.find_split_names({parts[-1] for parts in tree})
    has_inner_splits = len(set(inner_splits.values())) > 1 and all(
        len(parts) > 1 and parts[-1] in inner_splits for parts in tree
    )
    if has_inner_splits and other_count > 0:  # CLASS/SPLIT/*, as opposed to test/test_class_1/*
        return _build_split_trees((inner_splits[parts[-1]], parts[:-1], paths) for parts, paths in tree.items()), []

    class_paths = {name: _strip_split_prefix(name, tree) for name in outer_splits}
    class_names = {name: {parts[0] for parts in class_paths[name].values() if parts} for name in outer_splits}
    labelled_directories = [name for name in outer_splits if len(class_names[name]) > 1]
    has_several_splits = len(set(outer_splits.values())) > 1
    if not requires_splits:
        has_mostly_splits = has_several_splits and len(outer_splits) >= other_count
        if other_count > _MAX_NON_SPLIT_DIRECTORIES or not (labelled_directories or has_mostly_splits):
            return {"": tree}, []
    is_ambiguous = other_count > 0 and not requires_splits and not has_several_splits
    _check_split_directories(root, outer_names, outer_splits, labelled_directories, is_ambiguous)

    # A split whose only directory is not a known class, such as test/unknown, contains unlabelled images.
    known_classes = {class_name for name in labelled_directories for class_name in class_names[name]}
    used_paths: dict[PathParts, PathParts] = {}
    for name in outer_splits:
        if names.match_class_names(class_names[name], known_classes):
            used_paths |= {parts: class_parts for parts, class_parts in class_paths[name].items() if class_parts}
    skipped_paths = ["/".join(parts) for parts in tree if parts not in used_paths]
    notes = []
    if skipped_paths:
        notes.append(
            f"Skipped images that are in no split's class directories: {format_truncated_list(skipped_paths)}."
        )
    entries = ((outer_splits[parts[0]], class_parts, tree[parts]) for parts, class_parts in used_paths.items())
    return _build_split_trees(entries), notes


def _check_split_directories(
    root: Path, outer_names: list[str], splits: dict[str, str], labelled_directories: list[str], is_ambiguous: bool
) -> None:
    """`splits` maps directory names to splits, and `labelled_directories` are those with at least 2 classes."""
    if not labelled_directories:
        raise UserError(
            f"{root} contains {format_truncated_list(outer_names)}, which look like splits, but no class directories "
            "or labels for them. Move the images into SPLIT/CLASS/, or add a CSV file with the columns 'filename' "
            f"and 'label'. {_CLASSES_HINT}"
        )
    if is_ambiguous:
        raise UserError(
            f"{root} contains {format_truncated_list(outer_names)}. If {labelled_directories[0]} is a split and the "
            f"others should be skipped, pass {format_option('form', 'splits')}. {_CLASSES_HINT}"
        )
    if "train" in splits.values() and "train" not in {splits[name] for name in labelled_directories}:
        raise UserError(
            f"The training directory of {root} has fewer than 2 classes. To use the class directories of another "
            f"split, pass {root / labelled_directories[0]} as the data."
        )


def _strip_split_prefix(split_directory: str, tree: DirectoryTree) -> dict[PathParts, PathParts]:
    """Map the keys of `tree` below `split_directory` to the components that follow it."""
    directories = [parts for parts in tree if parts[0] == split_directory]
    # Archives often repeat the split directory, or put `images` inside it.
    has_wrapper = any(
        all(len(parts) > 1 and parts[1].lower() == wrapper_name for parts in directories)
        for wrapper_name in (split_directory.lower(), "images")
    )
    prefix_length = 2 if has_wrapper else 1
    return {parts: parts[prefix_length:] for parts in directories}


def _build_split_trees(entries: Iterable[tuple[str, PathParts, list[str]]]) -> dict[str, DirectoryTree]:
    """Build one tree per split from (split, directory, image paths) entries."""
    trees: dict[str, DirectoryTree] = {}
    for split, parts, paths in entries:
        trees.setdefault(split, {}).setdefault(parts, []).extend(paths)
    return trees
