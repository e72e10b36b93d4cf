"""The dimensions of an episode, and checks that a split has enough classes and images for them."""

import dataclasses
import math
from collections.abc import Collection

from fsljax.datasets.store import Split
from fsljax.errors import UserError, format_truncated_list

MAX_IMAGE_COUNT = 10_000  # per episode, because transductive classifiers compare all pairs of images
TASK_DIMENSIONS = ("way", "shots", "queries")


@dataclasses.dataclass(frozen=True)
class Task:
    """The dimensions of an episode.

    Attributes:
        way: The number of classes.
        shot: The number of support images per class.
        queries: The number of queries per class; the mean number if `imbalance` is positive.
        imbalance: The Dirichlet concentration of the query class proportions, or 0 for balanced queries.
    """

    way: int = 5
    shot: int = 1
    queries: int = 15
    imbalance: float = 0.0

    def __post_init__(self) -> None:
        for name, minimum in (("way", 2), ("shot", 1), ("queries", 1), ("imbalance", 0)):
            value = getattr(self, name)
            if not minimum <= value < math.inf:
                raise UserError(f"{name} must be at least {minimum}, not {value}.")

    @property
    def image_count(self) -> int:
        """The number of support and query images in an episode."""
        return self.way * (self.shot + self.queries)

    def check_split(self, split: Split) -> None:
        """Check that episodes of these dimensions can be sampled.

        Args:
            split: The split to sample from.

        Raises:
            UserError: If `split` has too few classes or too few images in a class, or the episode is too large.
        """
        if self.way > len(split.classes):
            raise UserError(
                f"{self.way}-way episodes need {self.way} classes, but the {split.name} split has "
                f"{len(split.classes)}, which is the largest way that works."
            )
        required_count = self.shot + self.queries
        min_count = int(split.counts.min())
        if min_count < required_count:
            small_classes = [
                f"{name!r} has {count}"
                for name, count in zip(split.classes, split.counts, strict=True)
                if count < required_count
            ]
            if min_count > self.shot:
                limit = f"{min_count - self.shot} queries"
            else:
                limit = f"{min_count} shots and queries together"
            raise UserError(
                f"{self.shot} shot(s) and {self.queries} queries need {required_count} images per class, but in the "
                f"{split.name} split {format_truncated_list(small_classes)}. Add images, or use at most {limit}."
            )
        if self.image_count > MAX_IMAGE_COUNT:
            raise UserError(
                f"An episode may have at most {MAX_IMAGE_COUNT:,} images, not {self.image_count:,}. "
                "Lower way, shot or queries."
            )


def shrink_to_fit(tasks: list[Task], split: Split, adjustable: Collection[str]) -> tuple[list[Task], Split]:
    """Reduce the dimensions of tasks to what a small split can provide.

    Args:
        tasks: The requested tasks.
        split: The split to sample from.
        adjustable: The `TASK_DIMENSIONS` that may change. "way" and "queries" are lowered; "shots" allows dropping
            the tasks that have too many shots.

    Returns:
        The adjusted tasks, which may still fail `Task.check`, and `split` without the classes too small for them.
    """

    def get_required_count(task: Task) -> int:
        return task.shot + (1 if "queries" in adjustable else task.queries)

    required_counts = [get_required_count(task) for task in tasks]
    min_class_size = min(required_counts) if "shots" in adjustable else max(required_counts)
    usable_split = split.thinned(len(split), min_count=min_class_size)
    if len(usable_split.classes) < 2:
        return tasks, split  # `Task.check` reports the cause
    available_count = int(usable_split.counts.min())
    adjusted_tasks = []
    for task in tasks:
        if get_required_count(task) <= available_count:
            way = min(task.way, len(usable_split.classes)) if "way" in adjustable else task.way
            queries = min(task.queries, available_count - task.shot)
            adjusted_tasks.append(dataclasses.replace(task, way=way, queries=queries))
    return adjusted_tasks, usable_split
