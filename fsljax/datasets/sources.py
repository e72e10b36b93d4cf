"""Resolves a data name or path to its store, which is prepared once and rebuilt whenever the source changes."""

import dataclasses
import functools
import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from fsljax import console, files
from fsljax.datasets import archives, benchmarks, readers, store
from fsljax.datasets.listing import DataOptions, Listing, ReadOptions, Source
from fsljax.datasets.readers import glyphs, tfds
from fsljax.datasets.store import Store
from fsljax.errors import UserError
from fsljax.images.walk import find_images, list_files, list_subdirectories

ArchiveExtractor = Callable[[Path], Path]  # extracts an archive, and returns the directory of its contents

BUILTIN_NAMES = ("glyphs", "cub", *benchmarks.BENCHMARKS)
_READER_VERSION = 4  # increment it to invalidate cached stores when the same files would give a different store


def resolve_data(data: files.PathLike) -> str:
    """Make a data argument independent of the working directory.

    Args:
        data: A path, a built-in name or `tfds:NAME`. A name takes precedence over a directory of that name.

    Returns:
        The name, or the absolute path.

    Raises:
        UserError: If `data` is empty.
    """
    if isinstance(data, str) and (data in BUILTIN_NAMES or data.startswith("tfds:")):
        return data
    if not str(data):
        raise UserError("No data was specified. Pass --data=PATH, or a name such as cifar_fs.")
    return str(files.resolve_path(data))


def open_data(data: files.PathLike, options: DataOptions | None = None) -> Store:
    """Open a data set, and prepare its store first if the cache has no up-to-date one.

    Args:
        data: A built-in name, `tfds:NAME`, or the path of a directory, an archive, a data file or a store.
        options: How to read and store the data. By default the layout is inferred.

    Returns:
        The memory-mapped store.

    Raises:
        UserError: If the data is missing, ambiguous or unreadable.
    """
    data = resolve_data(data)
    options = options or DataOptions()
    if Path(data).is_absolute() and (Path(data) / store.RECORD_FILE).is_file():
        return Store.open(Path(data))

    stores_directory = files.get_cache_directory() / "stores"
    stores_directory.mkdir(parents=True, exist_ok=True)
    # `benchmark` and `box_crop` enter through `source.variant`, so that a value with no effect reuses the same store.
    key_options = dataclasses.replace(options, benchmark="", box_crop="auto")
    key = files.hash_values(_READER_VERSION, data, dataclasses.astuple(key_options))
    temporary_directory = stores_directory / f"{key}.partial"
    with FileLock(stores_directory / f"{key}.lock"):
        extract_archive = functools.partial(_extract_into, temporary_directory)
        source = find_source(data, ReadOptions(**dataclasses.asdict(options)), extract_archive)
        store_directory = stores_directory / files.hash_values(key, source.variant)
        signature = compute_signature(source.files)
        # An outdated store must not be opened: Windows cannot rename a directory that contains a memory-mapped file.
        if _read_signature(store_directory) != signature:
            _prepare_store(source, options, signature, temporary_directory, store_directory)
        return Store.open(store_directory)


def _extract_into(parent: Path, archive: Path) -> Path:
    directory = parent / f"unpacked-{files.hash_values(str(archive))}"
    archives.extract_archive(archive, directory)
    return directory


def _read_signature(store_directory: Path) -> str | None:
    if not (store_directory / store.RECORD_FILE).exists():
        return None
    return store.read_record(store_directory)["signature"]


def _prepare_store(
    source: Source, options: DataOptions, signature: str, temporary_directory: Path, store_directory: Path
) -> None:
    """Write the store in `temporary_directory`, then move it to `store_directory`."""
    from fsljax.datasets.prepare import write_store  # joblib is slow to import, and the store is usually cached

    shutil.rmtree(temporary_directory, ignore_errors=True)
    staging_directory = temporary_directory / "store"
    staging_directory.mkdir(parents=True)
    try:
        record = write_store(source.read(), options, staging_directory)
        with (staging_directory / store.PIXELS_FILE).open("rb+") as pixels_file:
            os.fsync(pixels_file.fileno())
        files.write_json(staging_directory / store.RECORD_FILE, {**record, "signature": signature})
        if store_directory.exists():
            store_directory.rename(temporary_directory / "outdated")
        staging_directory.rename(store_directory)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
    console.log_info(f"Prepared {record['form']} in {store_directory}")


def compute_signature(paths: Sequence[str]) -> str:
    """Return a hash of the names, sizes and timestamps of `paths`, which changes when any of the files changes."""
    signature = hashlib.sha256()
    for path in paths:
        try:
            stat = os.stat(path)
        except OSError:  # reported when the file is decoded
            continue
        # ctime also changes when a program rewrites a file and restores its mtime.
        signature.update(b"%b\0%d\0%d\0%d\0" % (os.fsencode(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return signature.hexdigest()


def find_source(data: str, options: ReadOptions, extract_archive: ArchiveExtractor) -> Source:
    """Detect the layout of a data set, and download it if necessary.

    Args:
        data: A result of `resolve_data`.
        options: How to read the data.
        extract_archive: Called for an archive when the source is read.

    Returns:
        The source.

    Raises:
        UserError: If `data` does not exist, cannot be downloaded, or has no supported layout.
    """
    if data in benchmarks.BENCHMARKS:
        options = dataclasses.replace(options, benchmark=data)
    if data == "glyphs":
        return glyphs.make_glyph_source()
    if data.startswith("tfds:"):
        return tfds.make_tfds_source(data.removeprefix("tfds:"), options)
    if data in ("mini_imagenet", "tiered_imagenet"):
        raise UserError(
            f"ImageNet's terms do not allow fsljax to download {data}. Pass your copy of it, or your ImageNet "
            "directory, as --data=PATH; docs/data.md lists the supported layouts."
        )
    if data in BUILTIN_NAMES:
        archive = archives.download_archive(archives.DOWNLOADS["cub" if benchmarks.is_cub(data) else "cifar"])
        return _find_source_at(archive, options, extract_archive)
    if not Path(data).exists():
        raise UserError(
            f"No such file or directory: {data}. Expected a path, tfds:NAME, or one of: {', '.join(BUILTIN_NAMES)}."
        )
    return _find_source_at(Path(data), options, extract_archive)


def _find_source_at(path: Path, options: ReadOptions, extract_archive: ArchiveExtractor) -> Source:
    if path.is_file() and not path.name.lower().endswith(readers.FILE_SUFFIXES):

        def read_archive() -> Listing:
            return _find_source_at(extract_archive(path), options, extract_archive).read()

        return Source([str(path)], read_archive, f"{options.benchmark} {options.box_crop}")

    source = readers.detect_source(path, options)
    if source:
        return source
    subdirectories = list_subdirectories(path, options.excluded_directories) if path.is_dir() else []
    if not subdirectories:
        archive_paths = list_files(path, archives.SUFFIXES)
        if len(archive_paths) == 1:
            return _find_source_at(archive_paths[0], options, extract_archive)
    if len(subdirectories) > 1:  # such as images/ and annotations/
        subdirectories = [directory for directory in subdirectories if find_images(directory).images]
    if len(subdirectories) == 1:
        # Data is often nested in one wrapper directory, particularly in archives.
        source = _find_source_at(subdirectories[0], options, extract_archive)
        return readers.add_unused_list_notes(source, path)
    raise UserError(
        f"Found no data set in {path}: it holds no labels. Pass a directory with one subdirectory of images per class "
        "and at least 2 classes, a CSV list, or a copy of a benchmark; docs/data.md lists the supported layouts."
    )
