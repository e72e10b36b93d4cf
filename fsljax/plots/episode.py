"""Samples the episode that a plot displays."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from fsljax.datasets.store import Split
from fsljax.datasets.tasks import Task
from fsljax.evaluation.scoring import sample_episodes
from fsljax.model import Model

_MAX_WAY = 5


class PlotEpisode(NamedTuple):
    """A 1-shot episode.

    Attributes:
        names: The class names.
        support: The index in the split of each class's support image.
        queries: The indices of the queries, grouped by class.
    """

    class_names: list[str]
    support: Int[np.ndarray, " s"]
    queries: Int[np.ndarray, " q"]


def sample_plot_episode(split: Split, max_queries: int, seed: int) -> PlotEpisode:
    """Samples a 1-shot episode of up to 5 classes.

    Args:
        split: The images to sample from.
        max_queries: The maximum number of queries per class.
        seed: The random seed.

    Returns:
        The episode.

    Raises:
        UserError: If the split has fewer than 2 classes, or a class with fewer than 2 images.
    """
    way = min(_MAX_WAY, len(split.classes))
    available_queries = int(split.counts.min()) - 1
    task = Task(way, shot=1, queries=max(1, min(max_queries, available_queries)))
    task.check_split(split)
    episodes = next(sample_episodes(split.counts, task, episode_count=1, seed=seed, chunk_size=1))
    support = np.asarray(episodes.support[0])
    class_names = [split.classes[label] for label in split.labels[support]]
    return PlotEpisode(class_names, support, np.asarray(episodes.queries[0]))


def get_cropped_images(
    model: Model, split: Split, indices: Int[np.ndarray, " n"]
) -> Float[np.ndarray, "n size size 3"]:
    """Returns the images of `split` at `indices`, cropped as for the input of `model`, with values from 0 to 1."""
    return np.asarray(model.preprocessing.crop(split.pictures(indices)))  # type: ignore[arg-type]
