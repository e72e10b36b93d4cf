"""The class splits of the benchmarks.

CIFAR-FS is by Bertinetto et al., miniImageNet's split by Ravi and Larochelle, and tieredImageNet by Ren et al.
CUB has two splits: that of "A Closer Look" (Chen et al.) and that of FEAT (Ye et al.).
"""

import functools
import json
import re
from collections.abc import Collection
from pathlib import Path

SPLITS = ("train", "val", "test")
IMAGE_COUNTS = {
    "cifar_fs": 60_000,
    "mini_imagenet": 60_000,
    "tiered_imagenet": 779_165,
    "cub_closer_look": 11_788,
    "cub_feat": 11_788,
}
BENCHMARKS = tuple(IMAGE_COUNTS)
_CUB_CLASS_NAME = re.compile(r"([0-9]{1,3})(\D.*)?")


def get_canonical_name(benchmark: str) -> str:
    """Resolve the alias `cub`. Any other `benchmark` is returned unchanged."""
    return "cub_closer_look" if benchmark == "cub" else benchmark


def is_cub(benchmark: str) -> bool:
    """Whether `benchmark` is a split of CUB-200-2011."""
    return benchmark.startswith("cub")


def get_class_id(class_name: str, benchmark: str) -> str:
    """Return the ID of `class_name` in every copy of `benchmark`. CUB's names vary, but its class numbers do not."""
    match = _CUB_CLASS_NAME.fullmatch(class_name) if is_cub(benchmark) else None
    return f"cub-{int(match[1]):03}" if match else class_name


@functools.cache
def get_class_splits(benchmark: str) -> dict[str, str]:
    """Return the split of every class of `benchmark`, by class ID."""
    class_lists = json.loads(Path(__file__).with_name("class_splits.json").read_bytes())[benchmark]
    return {get_class_id(str(name), benchmark): split for split in SPLITS for name in class_lists[split]}


def get_base_classes(benchmark: str) -> tuple[str, ...]:
    """Return the IDs of the training classes of `benchmark`."""
    return tuple(class_id for class_id, split in get_class_splits(benchmark).items() if split == "train")


def detect_benchmark(class_names: Collection[str], requested_benchmark: str) -> str:
    """Identify a benchmark by its classes.

    Args:
        class_names: The classes of a data set.
        requested_benchmark: A benchmark to try first, or "". It also matches a subset of its classes, if every
            split is represented. Any other benchmark must have exactly `class_names`.

    Returns:
        The name of the benchmark, or "" if none matches.
    """
    candidates = (requested_benchmark, *BENCHMARKS) if requested_benchmark else BENCHMARKS
    for benchmark in candidates:
        class_splits = get_class_splits(benchmark)
        splits = {class_splits.get(get_class_id(name, benchmark)) for name in class_names}
        if splits == set(SPLITS) and (benchmark == requested_benchmark or len(class_names) == len(class_splits)):
            return benchmark
    return ""


def detect_benchmark_from_splits(classes: Collection[tuple[str, str]]) -> str:
    """Return the benchmark whose class split is exactly `classes`, as (split, class name) pairs, or else ""."""
    for benchmark in BENCHMARKS:
        if {get_class_id(name, benchmark): split for split, name in classes} == get_class_splits(benchmark):
            return benchmark
    return ""
