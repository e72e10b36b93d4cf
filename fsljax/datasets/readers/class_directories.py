"""Reads class directories, flat or nested, with optional split directories above or below them."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from fsljax.datasets import splitting
from fsljax.datasets.csv_table import LIST_SUFFIXES
from fsljax.datasets.listing import INNERMOST, Group, Listing, ReadOptions, Source, format_option
from fsljax.datasets.names import find_split_names, parse_split_name
from fsljax.datasets.readers.split_directories import DirectoryTree, PathParts, group_by_split
from fsljax.errors import UserError, format_truncated_list
from fsljax.images.decode import IMAGE_SUFFIXES
from fsljax.images.walk import find_class_images, list_files, list_subdirectories, normalize_unicode

# Subdirectories with such names divide a class by acquisition date or session, and are not classes.
_BATCH_NAME = re.compile(
    r"(day|week|batch|session|part|set|run|take|cam|camera|video|seq|roll)[\W_]*\d+|(19|20)\d\d([\W_]?\d\d?){0,2}",
    re.IGNORECASE,
)


def make_source(listing: Listing, *list_paths: Path) -> Source:
    """Wrap a listing in a source, for layouts that are as fast to list as to check for changes.

    Args:
        listing: A listing whose images are paths.
        *list_paths: The annotation files that `listing` was read from.

    Returns:
        A source that depends on the images and on `list_paths`.
    """
    image_paths = [str(image) for group in listing.groups for image in group.images]
    return Source([*map(str, list_paths), *image_paths], lambda: listing, listing.benchmark)


def read_class_directories(directory: Path, options: ReadOptions) -> Source | None:
    """Read a directory whose subdirectory names are the labels.

    Args:
        directory: The root of the data set.
        options: `form` and `class_depth` override the inferred layout.

    Returns:
        The source, or None if `directory` has too few class directories and no split directory.

    Raises:
        UserError: If the layout is ambiguous.
    """
    children = list_subdirectories(directory, options.excluded_directories)
    # A single directory usually wraps the data set. But a check set, or a support set under review, may be one class.
    allows_one_class = options.purpose != "store" and any(map(_is_class_directory, children))
    min_class_count = 1 if allows_one_class else 2
    if len(children) < min_class_count and not any(parse_split_name(child.name) for child in children):
        return None
    images_by_child, skip_notes = find_class_images(children, options.excluded_directories)
    if len(images_by_child) < min_class_count and not any(map(parse_split_name, images_by_child)):
        return None
    root_images = [path.name for path in list_files(directory, IMAGE_SUFFIXES)]
    if root_images:
        skip_notes.append(f"Skipped images that are in no class directory: {format_truncated_list(root_images)}.")

    tree = _build_tree(directory, (path for paths in images_by_child.values() for path in paths))
    trees, split_notes = _split_tree(directory, tree, images_by_child.keys(), options)
    class_depth = options.class_depth
    depth_notes: list[str] = []
    if not class_depth:
        class_depth, depth_notes = _infer_class_depth(directory, {parts for tree in trees.values() for parts in tree})
    search_order = {path: index for paths in images_by_child.values() for index, path in enumerate(paths)}
    groups = _make_groups(trees, class_depth, search_order)
    form = "class folders" if "" in trees else "class folders by split"
    return make_source(splitting.resolve_splits(form, groups, options, [*split_notes, *depth_notes, *skip_notes]))


def _is_class_directory(directory: Path) -> bool:
    """Whether it contains images, and neither a list nor enough subdirectories to be a data set."""
    return (
        bool(list_files(directory, IMAGE_SUFFIXES))
        and not list_files(directory, LIST_SUFFIXES)
        and len(list_subdirectories(directory)) < 2
    )


def _build_tree(root: Path, image_paths: Iterable[str]) -> DirectoryTree:
    prefix_length = len(os.path.join(root, ""))
    tree: DirectoryTree = {}
    for path in image_paths:
        relative_directory = normalize_unicode(os.path.dirname(path)[prefix_length:])
        tree.setdefault(tuple(relative_directory.split(os.sep)), []).append(path)
    return tree


def _split_tree(
    root: Path, tree: DirectoryTree, child_names: Iterable[str], options: ReadOptions
) -> tuple[dict[str, DirectoryTree], list[str]]:
    """Apply `group_by_split` as `options.form` requests."""
    if options.form == "classes":
        return {"": tree}, []
    # `score` applies one --form to two sources, of which only one has to have splits.
    requires_splits = options.form == "splits" and (options.purpose == "store" or bool(find_split_names(child_names)))
    return group_by_split(root, tree, requires_splits)


def _make_groups(trees: dict[str, DirectoryTree], class_depth: int, search_order: dict[str, int]) -> list[Group]:
    """Merge the directories of every class, and sort its images by `search_order`."""
    classes: dict[tuple[str, str], list[str]] = {}
    for split, tree in trees.items():
        for parts, paths in tree.items():
            name = parts[-1] if class_depth == INNERMOST else "/".join(parts[:class_depth])
            classes.setdefault((split, name), []).extend(paths)
    return [Group(split, name, sorted(paths, key=search_order.__getitem__)) for (split, name), paths in classes.items()]


def _infer_class_depth(root: Path, directories: Collection[PathParts]) -> tuple[int, list[str]]:
    """Return the depth and notes. If every outer directory has subdirectories, those are classes, unless batches."""
    name_pairs = {parts[:2] for parts in directories if len(parts) > 1}
    outer_names = {parts[0] for parts in directories}
    inner_names = {inner for _, inner in name_pairs}
    is_nested = {outer for outer, _ in name_pairs} == outer_names and not all(map(_BATCH_NAME.fullmatch, inner_names))
    has_inner_classes = (
        is_nested and all(len(parts) > 1 for parts in directories) and len(name_pairs) >= 2 * len(outer_names)
    )
    # The same names under several directories may be classes within sites or domains, or views of classes.
    if has_inner_classes:
        has_repeated_names = len(name_pairs) >= 1.5 * len(inner_names)
    else:
        has_repeated_names = len(name_pairs) > len(inner_names) > 1
    if is_nested and has_repeated_names and not any(re.search(r"\d", name) for name in inner_names):
        raise UserError(
            f"In {root}, the directories {format_truncated_list(sorted(outer_names))} have the same subdirectories: "
            f"{format_truncated_list(sorted(inner_names))}. If the innermost ones are the classes, pass "
            f"{format_option('class_depth', INNERMOST)}; if the outer ones are, --class-depth=1; and if every pair "
            "is a class, --class-depth=2."
        )

    class_depth = 1
    notes = []
    if has_inner_classes:
        class_depth = min(map(len, directories))
        notes.append(
            f"The classes are the directories at depth {class_depth}, such as "
            f"{'/'.join(min(directories)[:class_depth])}. To use the {len(outer_names)} outer directories as the "
            f"classes, pass {format_option('class_depth', 1)}; for the innermost names alone, --class-depth=-1."
        )
    merged_paths = sorted("/".join(parts) for parts in directories if len(parts) > class_depth)
    if merged_paths:
        notes.append(
            f"Merged {len(merged_paths)} subdirectories into their classes: {format_truncated_list(merged_paths)}. "
            f"To make them separate classes, pass {format_option('class_depth', class_depth + 1)}."
        )
    return class_depth, notes
