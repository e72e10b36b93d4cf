"""Lists the image files and labels of a support set or a check set, given as a name or a path."""

import functools
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from fsljax import files
from fsljax.datasets import archives, names, readers, sources, store
from fsljax.datasets.listing import Group, Listing, ReadOptions, Source
from fsljax.datasets.tasks import MAX_IMAGE_COUNT
from fsljax.errors import UserError, format_truncated_list
from fsljax.images.decode import ImageSource, open_upright_image
from fsljax.images.walk import get_natural_sort_key

_MAX_INPUT_SIZE = 2048  # of any model, in pixels


class LabelledFiles(NamedTuple):
    """Image files and their labels.

    Attributes:
        labels: The class name of every image, by path.
        from_directories: Whether the labels are directory names.
        notes: Messages about skipped files and inferred options.
    """

    labels: dict[str, str]
    from_directories: bool
    notes: list[str]


def is_data_file(path: Path) -> bool:
    """Whether the file at `path` is a list, an array file or an archive."""
    return path.name.lower().endswith(readers.FILE_SUFFIXES) or archives.is_archive(path)


def list_labelled_files(data: str, options: ReadOptions, split: str | None = None) -> LabelledFiles:
    """Read `data` as `open_data` does, but prepare no store, so that the images keep their resolution.

    Images in archives, arrays and stores are extracted into the cache.

    Args:
        data: A path, a benchmark name or `tfds:NAME`. An existing path takes precedence over a benchmark name.
        options: How to read `data`, and for which purpose.
        split: "train", "val", "test" or "all". The default is "all", except that it is "train" for a support set
            whose splits have the same classes.

    Returns:
        The image paths and their labels.

    Raises:
        UserError: If `data` cannot be read, has no images in `split`, or is not a valid support set.
    """
    location = sources.resolve_data(Path(data) if data and Path(data).exists() else data)
    source = _find_source(location, options)
    listing = source.read()
    notes = list(listing.notes)
    has_train_split = any(group.split == "train" for group in listing.groups)
    if not split and options.purpose == "support" and listing.held_out == "pictures" and has_train_split:
        split = "train"
        notes.append(f"The support set is the train split of {data}. For every split, pass --support-split=all.")
    groups = _select_groups(data, listing, split)
    if options.purpose == "support":
        groups = [group for group in groups if group.name != names.NONE_DIRECTORY]
        _check_support(data, groups)

    paths = _materialize_images(location, source, groups)
    from_directories = listing.form.startswith("class folders")
    if from_directories:
        paths = [_rebase_path(path, location, data) for path in paths]
    labels = (group.name for group in groups for _ in group.images)
    return LabelledFiles(dict(zip(paths, labels, strict=True)), from_directories, notes)


def _find_source(location: str, options: ReadOptions) -> Source:
    record_path = Path(location, store.RECORD_FILE)
    if record_path.is_absolute() and record_path.is_file():
        return Source([str(record_path)], functools.partial(_list_store, Path(location)))
    return sources.find_source(location, options, _extract_into_cache)


def _list_store(directory: Path) -> Listing:
    prepared = store.Store.open(directory)
    has_own_splits = not prepared.record.get("divided")
    groups = [
        Group(split if has_own_splits else "", name, [prepared.pixels[row] for row in entries["row"]])
        for split, name, entries in prepared.list_parts()
    ]
    return Listing("store", groups, held_out=prepared.record["held_out"])


def _select_groups(data: str, listing: Listing, split: str | None) -> list[Group]:
    """Return the groups of `split`, sorted by class name."""
    groups = [group for group in listing.groups if split in (None, "all", group.split)]
    if not groups:
        available_splits = format_truncated_list(sorted({group.split for group in listing.groups}))
        raise UserError(f"{data} has no {split or 'labelled'} images. Its splits: {available_splits or 'none'}.")
    return sorted(groups, key=lambda group: get_natural_sort_key(group.name))


def _check_support(data: str, groups: Sequence[Group]) -> None:
    class_names = {group.name for group in groups}
    image_count = sum(len(group.images) for group in groups)
    if len(class_names) < 2 or image_count > MAX_IMAGE_COUNT:
        raise UserError(
            f"A support set needs at least 2 classes and at most {MAX_IMAGE_COUNT:,} images, but {data} has "
            f"{len(class_names)} class(es) and {image_count:,} images."
        )
    names.check_spelling(class_names)


def _materialize_images(location: str, source: Source, groups: Sequence[Group]) -> list[str]:
    """Return one path per image. Unless all images are files already, they are written to the cache."""
    images = [image for group in groups for image in group.images]
    paths = [image for image in images if isinstance(image, str)]
    if len(paths) == len(images):
        return paths
    key = files.hash_values(location, source.variant, [(group.split, group.name) for group in groups])
    signature = files.hash_values(sources.compute_signature(source.files))
    directory = _build_cached_directory(key, signature, functools.partial(_write_images, images))
    return [str(directory / f"{index}.png") for index in range(len(images))]


def _rebase_path(path: str, location: str, data: str) -> str:
    """Replace the absolute prefix `location` of `path` with `data`, the path that the user gave for it."""
    return str(Path(data, Path(path).relative_to(location))) if Path(path).is_relative_to(location) else path


def _extract_into_cache(archive: Path) -> Path:
    key = files.hash_values(str(archive))
    signature = files.hash_values(sources.compute_signature([str(archive)]))
    return _build_cached_directory(key, signature, functools.partial(archives.extract_archive, archive))


def _write_images(images: Sequence[ImageSource], directory: Path) -> None:
    for index, image in enumerate(images):
        open_upright_image(image, _MAX_INPUT_SIZE).save(directory / f"{index}.png", compress_level=1)


def _build_cached_directory(key: str, signature: str, build: Callable[[Path], None]) -> Path:
    """Return the directory that `build` filled for `signature`. It replaces any other that was built under `key`."""
    parent = files.get_cache_directory() / "extracted" / key
    parent.parent.mkdir(0o700, parents=True, exist_ok=True)
    directory = parent / signature
    with FileLock(parent.with_suffix(".lock")):
        if not directory.exists():
            shutil.rmtree(parent, ignore_errors=True)
            temporary_directory = parent / "partial"
            temporary_directory.mkdir(parents=True, exist_ok=True)
            try:
                build(temporary_directory)
                temporary_directory.rename(directory)
            finally:
                shutil.rmtree(temporary_directory, ignore_errors=True)
    return directory
