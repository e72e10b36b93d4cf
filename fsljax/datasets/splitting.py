"""Assigns classes, or images if there are too few classes, to the train, val and test splits."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from fsljax.datasets import benchmarks, names
from fsljax.datasets.listing import Group, Listing, ReadOptions, format_option
from fsljax.errors import UserError, format_truncated_list
from fsljax.files import hash_values
from fsljax.images.decode import ImageSource
from fsljax.images.walk import get_natural_sort_key

ImagesByClass = Mapping[str, Sequence[ImageSource]]

_MIN_CLASSES_PER_SPLIT = 5  # enough for a standard 5-way episode
_MIN_CLASSES_FOR_CLASS_SPLIT = 3 * _MIN_CLASSES_PER_SPLIT
_MIN_IMAGES_PER_SPLIT = 2  # an episode needs a support image and a query per class
_TEST_CLASS_FRACTION = 0.2
_VAL_CLASS_FRACTION = 0.16
_UNLABELLED_NAMES = ("unlabeled", "unlabelled", names.UNSURE_DIRECTORY)


class Part(NamedTuple):
    """The stored images of one class in one split.

    Attributes:
        split: "train", "val", "test", or "" if the images are not yet split.
        name: The class name.
        rows: One element per image: its row in the pixel array, or its entry in the store's index.
    """

    split: str
    name: str
    rows: np.ndarray


GroupOrPart = TypeVar("GroupOrPart", Group, Part)


def resolve_splits(form: str, groups: list[Group], options: ReadOptions, notes: Sequence[str] = ()) -> Listing:
    """Keep the source's own splits, or split it automatically if it has none or only a training split.

    Args:
        form: The name of the layout.
        groups: The images by split and class, as the source gives them.
        options: Supplies `benchmark` and `purpose`. Only a store is split automatically.
        notes: The reader's messages.

    Returns:
        The listing, without the images in groups such as `unlabeled`.

    Raises:
        UserError: If the classes are invalid; see `use_given_splits` and `split_automatically`.
    """
    unlabelled_names = {group.name for group in groups if names.normalize_class_name(group.name) in _UNLABELLED_NAMES}
    if unlabelled_names:
        groups = [group for group in groups if group.name not in unlabelled_names]
        notes = (*notes, f"Skipped the unlabelled images under {format_truncated_list(sorted(unlabelled_names))}.")
    if options.purpose != "store":
        return _keep_splits(form, groups, notes)

    classes = {group.name: group.images for group in _merge_groups([group._replace(split="") for group in groups])}
    if {group.split for group in groups} <= {"", "train"}:
        return split_automatically(form, classes, options.benchmark, notes)
    listing = use_given_splits(form, groups, notes)
    if listing.held_out == "classes":
        return listing
    benchmark = benchmarks.detect_benchmark(classes, options.benchmark)
    if not benchmark:
        return listing
    if benchmark == options.benchmark:  # such as the official train and test directories of CIFAR-100 or CUB
        return split_by_benchmark(form, classes, benchmark, notes)
    note = f"These are the classes of {benchmark}. For its class split, pass {format_option('benchmark', benchmark)}."
    return listing._replace(notes=(*listing.notes, note))


def _keep_splits(form: str, groups: list[Group], notes: Sequence[str]) -> Listing:
    """Hold nothing out. A class that is in the training split takes its spelling from there."""
    class_names = _get_class_names_by_split(groups)
    renames = {split: names.match_class_names(class_names[split], class_names["train"]) for split in ("val", "test")}
    held_out = "pictures" if any(renames.values()) else "classes"
    return Listing(form, _merge_groups(_rename_classes(groups, renames)), held_out=held_out, notes=tuple(notes))


def use_given_splits(form: str, groups: list[Group], notes: Sequence[str] = ()) -> Listing:
    """Make the listing of a source that defines its own splits.

    Args:
        form: The name of the layout.
        groups: The images by split and class.
        notes: The reader's messages.

    Returns:
        A listing that holds out images if the first split has all classes of the later ones, and classes otherwise.

    Raises:
        UserError: If the classes of the splits overlap only partially.
    """
    class_names = _get_class_names_by_split(groups)
    first_split, *later_splits = (split for split in benchmarks.SPLITS if class_names[split])
    renames = {split: names.match_class_names(class_names[split], class_names[first_split]) for split in later_splits}
    if later_splits and all(renames[split].keys() == set(class_names[split]) for split in later_splits):
        note = "The splits have the same classes, so results are on new images of those classes, not on new classes."
        return Listing(form, _merge_groups(_rename_classes(groups, renames)), held_out="pictures", notes=(*notes, note))
    _check_disjoint_classes(class_names)
    benchmark = benchmarks.detect_benchmark_from_splits([(group.split, group.name) for group in groups])
    return Listing(form, _merge_groups(groups), benchmark, notes=tuple(notes))


def _check_disjoint_classes(class_names: Mapping[str, list[str]]) -> None:
    overlaps = [
        f"{name!r} ({first_split} and {second_split})"
        for first_split, second_split in itertools.combinations(benchmarks.SPLITS, 2)
        for name in names.match_class_names(class_names[second_split], class_names[first_split])
    ]
    if overlaps:
        raise UserError(
            "The splits must have either disjoint classes or only training classes, but they overlap partially: "
            f"{format_truncated_list(overlaps)}. Keep every class in one split, or pass a single directory or list of "
            "classes to be split automatically."
        )


def _get_class_names_by_split(groups: list[Group]) -> dict[str, list[str]]:
    return {split: [group.name for group in groups if group.split == split] for split in benchmarks.SPLITS}


def _rename_classes(groups: list[Group], renames: Mapping[str, Mapping[str, str]]) -> list[Group]:
    """Apply `renames`, which has the form {split: {old name: new name}}."""
    return [group._replace(name=renames.get(group.split, {}).get(group.name, group.name)) for group in groups]


def _merge_groups(groups: list[Group]) -> list[Group]:
    """Concatenate the groups that have the same split and name."""
    merged: dict[tuple[str, str], list[ImageSource]] = {}
    for group in groups:
        merged.setdefault((group.split, group.name), []).extend(group.images)
    return [Group(split, name, images) for (split, name), images in merged.items()]


def split_by_benchmark(form: str, classes: ImagesByClass, benchmark: str, notes: Sequence[str] = ()) -> Listing:
    """Apply the published class split of a benchmark.

    Args:
        form: The name of the layout.
        classes: The images by class name. Classes that are not in `benchmark` are omitted.
        benchmark: The name of the benchmark.
        notes: The reader's messages.

    Returns:
        The listing, with a note if classes are missing.
    """
    class_splits = benchmarks.get_class_splits(benchmark)
    groups = []
    for name, images in classes.items():
        class_id = benchmarks.get_class_id(name, benchmark)
        if class_id in class_splits:
            groups.append(Group(class_splits[class_id], name, images))
    if len(groups) < len(class_splits):
        notes = (*notes, f"Only {len(groups)} of the {len(class_splits)} classes of {benchmark} are present.")
    return Listing(form, groups, benchmark, notes=tuple(notes))


def split_automatically(
    form: str, classes: ImagesByClass, requested_benchmark: str, notes: Sequence[str] = ()
) -> Listing:
    """Split data that has no splits: as the benchmark with these classes, else by class, else by image.

    Args:
        form: The name of the layout.
        classes: The images by class name.
        requested_benchmark: The benchmark to try first, or "".
        notes: The reader's messages.

    Returns:
        The listing. With too few classes to hold any out, its groups have no split until the store is written.

    Raises:
        UserError: If there are fewer than 2 classes, or two class names are near-identical.
    """
    if len(classes) < 2:
        raise UserError(f"Found {len(classes)} class(es) with images, but at least 2 are required.")
    names.check_spelling(classes)
    benchmark = benchmarks.detect_benchmark(classes, requested_benchmark)
    if benchmark:
        return split_by_benchmark(form, classes, benchmark, notes)
    if len(classes) >= _MIN_CLASSES_FOR_CLASS_SPLIT:
        note = "Split by class, in the order of a hash of each name: 20% test, 16% validation, at least 5 each."
        return Listing(form, hold_out_classes(classes), notes=(*notes, note))
    note = (
        f"With fewer than {_MIN_CLASSES_FOR_CLASS_SPLIT} classes, 20% of the images of every class are held out for "
        "test and 20% for validation. Results are on new images of the training classes, not on new classes."
    )
    groups = [Group("", name, images) for name, images in classes.items()]
    return Listing(form, groups, held_out="pictures", notes=(*notes, note))


def hold_out_classes(classes: ImagesByClass) -> list[Group]:
    """Assign 20% of `classes` to test and 16% to val, at least 5 to either, and the rest to train."""
    # Hash order is reproducible, and unlike alphabetical order it does not put related names in the same split.
    class_names = sorted(classes, key=hash_values)
    test_count = max(_MIN_CLASSES_PER_SPLIT, round(_TEST_CLASS_FRACTION * len(class_names)))
    val_count = max(_MIN_CLASSES_PER_SPLIT, round(_VAL_CLASS_FRACTION * len(class_names)))
    train_count = len(class_names) - test_count - val_count
    splits = ["test"] * test_count + ["val"] * val_count + ["train"] * train_count
    return [Group(split, name, classes[name]) for split, name in zip(splits, class_names, strict=True)]


def hold_out_images(parts: list[Part], splits: Sequence[str]) -> list[Part]:
    """Hold out the last training images of every class.

    The held-out ranges are contiguous, because consecutive images are often near duplicates.

    Args:
        parts: The images by split and class. Only the parts whose split is "train" or "" are divided.
        splits: The splits to create. Each gets 20% of a class, and at least 2 images. A class that is too small
            for that stays in the training split.

    Returns:
        The parts in store order.
    """
    result = []
    for part in parts:
        if part.split not in ("", "train"):
            result.append(part)
            continue
        image_count = len(part.rows)
        is_large_enough = image_count >= _MIN_IMAGES_PER_SPLIT * (1 + len(splits))
        held_out_count = max(_MIN_IMAGES_PER_SPLIT, image_count // 5) if is_large_enough else 0
        train_count = image_count - held_out_count * len(splits)
        boundaries = [train_count + held_out_count * index for index in range(len(splits))]
        for split, rows in zip(("train", *splits), np.split(part.rows, boundaries), strict=True):
            if len(rows):
                result.append(Part(split, part.name, rows))
    return sort_parts(result)


def sort_parts(parts: Sequence[GroupOrPart]) -> list[GroupOrPart]:
    """Sort `parts` into store order: by split, then by class name."""
    split_order = ("", *benchmarks.SPLITS)
    return sorted(parts, key=lambda part: (split_order.index(part.split), get_natural_sort_key(part.name)))
