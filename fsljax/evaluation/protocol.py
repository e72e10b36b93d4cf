"""The evaluation protocol: selects the dataset and the episode shapes."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from fsljax import files
from fsljax.datasets.listing import DataOptions
from fsljax.datasets.sources import open_data, resolve_data
from fsljax.datasets.store import Split, Store
from fsljax.datasets.tasks import Task, shrink_to_fit
from fsljax.errors import UserError
from fsljax.model import Provenance

DataSource = files.PathLike | Store | None


def open_model_data(provenance: Provenance, data: DataSource, **overrides: Any) -> Store:
    """Opens a dataset with the options that a model's training data was prepared with.

    Args:
        provenance: The model's provenance.
        data: A dataset name or a path, None for the training data, or a store, which is returned unchanged.
        **overrides: Fields of `DataOptions` to replace.

    Returns:
        The prepared dataset.

    Raises:
        UserError: If `data` is None and the model records no training data.
    """
    if isinstance(data, Store):
        return data
    options = DataOptions(**provenance.options)
    if data is None:
        if not provenance.data:
            raise UserError("This model records no training data to default to. Pass --data=DATA.")
        data = provenance.data
    elif resolve_data(data) != provenance.data:
        options = options.reset_source_options()
    return open_data(data, dataclasses.replace(options, **overrides))


def is_training_data(provenance: Provenance, store: Store) -> bool:
    """Whether the model with this `provenance` was trained on `store`. An imported model records only a benchmark."""
    benchmark = store.record["benchmark"]
    if benchmark and benchmark == provenance.data:
        return True
    return store.fingerprint == provenance.fingerprint


def plan_tasks(
    split: Split, way: int, shots: Sequence[int], queries: int, imbalance: float, shrinkable: Collection[str]
) -> tuple[list[Task], Split]:
    """Builds one task per distinct shot count, and validates each against a split.

    Args:
        split: The images to sample episodes from.
        way: The number of classes per episode.
        shots: The numbers of support images per class.
        queries: The number of queries per class.
        imbalance: The Dirichlet concentration of the queries' class proportions, or 0 for balanced queries.
        shrinkable: Which of "way", "shots" and "queries" may be reduced to fit a small split.

    Returns:
        The tasks, and the subset of `split` that they sample from.

    Raises:
        UserError: If a task is invalid, or the split is too small for it.
    """
    tasks = [Task(way, shot, queries, imbalance) for shot in dict.fromkeys(shots)]
    if shrinkable:
        tasks, split = shrink_to_fit(tasks, split, shrinkable)
    for task in tasks:
        task.check_split(split)
    return tasks, split
