"""One reader per data layout, and the detection of which reader applies."""

from collections.abc import Callable
from pathlib import Path

from fsljax.datasets.csv_table import LIST_SUFFIXES
from fsljax.datasets.listing import Listing, ReadOptions, Source
from fsljax.datasets.names import find_split_names
from fsljax.datasets.readers import arrays, cifar, class_directories, class_lists, csv_lists, cub, imagenet, npz
from fsljax.errors import UserError, format_truncated_list
from fsljax.images.walk import list_files, list_subdirectories

# A reader takes a directory and the options. It returns None if the directory does not have its layout.
Reader = Callable[[Path, ReadOptions], Source | None]

# Most specific first: almost any directory could be read as class directories.
READERS: tuple[Reader, ...] = (
    cifar.read_cifar,
    cub.read_cub,
    arrays.read_split_files,
    npz.read_npz_directory,
    imagenet.read_tiered_imagenet,
    csv_lists.read_csv_directory,
    class_lists.read_class_lists,
    imagenet.reject_imagenet_without_lists,
    class_directories.read_class_directories,
)
FILE_SUFFIXES = (*LIST_SUFFIXES, *arrays.SUFFIXES, ".bin")

_READERS_BY_FORM: dict[str, Reader] = {
    "classes": class_directories.read_class_directories,
    "splits": class_directories.read_class_directories,
    "list": csv_lists.read_csv_directory,
}
# These layouts may have annotation files that the reader does not use. The others have a fixed set of files.
_GENERIC_READERS = (
    csv_lists.read_csv_directory,
    class_lists.read_class_lists,
    class_directories.read_class_directories,
)
_ANNOTATION_DIRECTORIES = (*csv_lists.LIST_DIRECTORIES, "annotations", "labels", "lists", "meta", "metadata")
_ANNOTATION_SUFFIXES = (*LIST_SUFFIXES, ".json", ".jsonl", ".txt", ".xml", ".yaml", ".xlsx", ".xls", ".ods", ".mat")


def detect_source(path: Path, options: ReadOptions) -> Source | None:
    """Find the first reader that recognizes a path.

    Args:
        path: A directory, or a file with one of `FILE_SUFFIXES`.
        options: How to read the data. `options.form` restricts the readers that are tried on a directory.

    Returns:
        The source, or None if no reader recognizes `path`.

    Raises:
        UserError: If a reader recognizes `path`, but the data is ambiguous or invalid.
    """
    if path.is_file():
        return _detect_file_source(path, options)
    for reader in _select_readers(options):
        try:
            source = reader(path, options)
        except UserError as error:
            if reader is class_directories.read_class_directories:
                annotation_files = _find_annotation_files(path)
                if annotation_files:
                    raise UserError(f"{error} {_format_unused_note(annotation_files, path)}") from error
            raise
        if source:
            return add_unused_list_notes(source, path) if reader in _GENERIC_READERS else source
    return None


def _detect_file_source(path: Path, options: ReadOptions) -> Source | None:
    if path.name.lower().endswith(LIST_SUFFIXES):
        return csv_lists.read_csv_file(path, options)
    # Any one file of a multi-file layout selects the whole data set.
    source = cifar.read_cifar(path.parent, options) or arrays.read_split_files(path.parent, options)
    if source is None and path.suffix.lower() == ".npz":
        return npz.read_npz_file(path, options)
    return source


def _select_readers(options: ReadOptions) -> tuple[Reader, ...]:
    if options.form == "auto":
        return READERS
    if options.form == "list" and options.purpose != "store":
        # `score` applies one --form to two sources, of which only one has to be a list.
        return csv_lists.read_csv_directory, class_directories.read_class_directories
    return (_READERS_BY_FORM[options.form],)


def add_unused_list_notes(source: Source, directory: Path) -> Source:
    """Report unused annotation files, so that the user's labels or splits are never ignored silently.

    Args:
        source: The detected source.
        directory: The directory in which to look for annotation files.

    Returns:
        A source whose listing has a note on the annotation files that are not in `source.files`.
    """
    used_files = set(source.files)
    unused_files = [path for path in _find_annotation_files(directory) if str(path) not in used_files]
    if not unused_files:
        return source

    def read_listing() -> Listing:
        listing = source.read()
        return listing._replace(notes=(*listing.notes, _format_unused_note(unused_files, directory)))

    return source._replace(files=[*source.files, *map(str, unused_files)], read=read_listing)


def _find_annotation_files(directory: Path) -> list[Path]:
    child_names = [child.name for child in list_subdirectories(directory)]
    annotation_names = [name for name in child_names if name.lower() in _ANNOTATION_DIRECTORIES]
    paths = list_files(directory, _ANNOTATION_SUFFIXES)
    for name in (*find_split_names(child_names), *annotation_names):
        paths += list_files(directory / name, _ANNOTATION_SUFFIXES)
    return paths


def _format_unused_note(paths: list[Path], directory: Path) -> str:
    relative_paths = [str(path.relative_to(directory)) for path in paths]
    return f"No labels or splits were read from {format_truncated_list(relative_paths)}."
