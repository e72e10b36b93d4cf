"""Reads miniImageNet and tieredImageNet from a full ImageNet directory."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

from fsljax.datasets import benchmarks, splitting
from fsljax.datasets.listing import ReadOptions, Source
from fsljax.datasets.readers.class_directories import make_source
from fsljax.errors import UserError
from fsljax.images.walk import find_class_images, find_images, list_subdirectories

_SYNSET_ROOTS = (".", "train", "Data/CLS-LOC/train", "ILSVRC/Data/CLS-LOC/train")
_RAVI_FILE_NAME = re.compile(r"(?P<synset>n[0-9]{8})(?P<rank>[0-9]{8})\.jpg")


def read_tiered_imagenet(directory: Path, options: ReadOptions) -> Source | None:
    """Read tieredImageNet, which consists of complete ImageNet classes.

    Args:
        directory: An ImageNet directory.
        options: How to read the data.

    Returns:
        The source, or None unless `options.benchmark` is "tiered_imagenet" and all its synsets are present.
    """
    if options.benchmark != "tiered_imagenet":
        return None
    root = _find_synset_root(directory, "tiered_imagenet")
    if root is None:
        return None
    classes, notes = find_class_images([root / synset for synset in benchmarks.get_class_splits("tiered_imagenet")])
    return make_source(splitting.split_by_benchmark("ImageNet folder", classes, "tiered_imagenet", notes))


def reject_imagenet_without_lists(directory: Path, options: ReadOptions) -> Source | None:
    """Prevent a full ImageNet directory from being read as class directories.

    Args:
        directory: The directory to inspect.
        options: Unused; part of the reader protocol.

    Returns:
        None, so that the next reader is tried.

    Raises:
        UserError: If `directory` contains a strict superset of a benchmark's synsets.
    """
    for benchmark in ("mini_imagenet", "tiered_imagenet"):
        root = _find_synset_root(directory, benchmark)
        if root and len(list_subdirectories(root)) > len(benchmarks.get_class_splits(benchmark)):
            raise UserError(
                f"{directory} is ImageNet. For tieredImageNet, pass --benchmark=tiered_imagenet, or use a "
                "tieredImageNet config. miniImageNet needs Ravi's train.csv, val.csv and test.csv: put them in that "
                "directory, or pass their directory as --lists (in training, --config.store.lists)."
            )
    return None


def make_rank_finder(directory: Path) -> Callable[[str], str | None]:
    """Build a lookup for the file names in Ravi's miniImageNet lists.

    Such a name is a synset followed by a 1-based rank among the synset's numerically sorted files.

    Args:
        directory: An ImageNet directory.

    Returns:
        A function from a listed file name to the path of its image, or to None.
    """

    @functools.cache
    def list_synset_images(synset: str) -> list[str]:
        for root in _SYNSET_ROOTS:
            synset_directory = directory / root / synset
            if synset_directory.is_dir():
                # Rank only original ImageNet names. In a miniImageNet copy, a missing file must not match the next one.
                return [path for path in find_images(synset_directory).images if f"{synset}_" in Path(path).name]
        return []

    def find_by_rank(file_name: str) -> str | None:
        match = _RAVI_FILE_NAME.fullmatch(file_name)
        if not match:
            return None
        paths = list_synset_images(match["synset"])
        rank = int(match["rank"])
        return paths[rank - 1] if 1 <= rank <= len(paths) else None

    return find_by_rank


def _find_synset_root(directory: Path, benchmark: str) -> Path | None:
    """Return the directory that has a subdirectory for every synset of `benchmark`."""
    for root in _SYNSET_ROOTS:
        if all((directory / root / synset).is_dir() for synset in benchmarks.get_class_splits(benchmark)):
            return directory / root
    return None
