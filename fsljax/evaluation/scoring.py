"""Samples episodes and scores a classifier on them, in chunks of bounded memory."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fsljax import console, devices
from fsljax.classifiers import Classifier
from fsljax.datasets.tasks import Task
from fsljax.errors import UserError
from fsljax.evaluation.features import fits_on_device
from fsljax.inference.embedding import prefetch
from fsljax.transforms import sampling
from fsljax.transforms.sampling import Episode

ClassSizes = Int[np.ndarray, " classes"]

_SAMPLING_BLOCK_SIZE = 1024  # episodes per call of the compiled sampler
# Array elements per device and chunk: about the cache size on a CPU, and about 1 GB on an accelerator.
_CPU_CHUNK_ELEMENTS = 2**22
_ACCELERATOR_CHUNK_ELEMENTS = 2**28


def compute_episode_logits(
    classifier: Classifier, features: Any, class_sizes: ClassSizes, task: Task, episode_count: int, seed: int
) -> Iterator[tuple[Float[np.ndarray, "chunk q way"], Int[np.ndarray, "chunk q"]]]:
    """Runs a classifier on the episodes of `sample_episodes`.

    Args:
        classifier: The classifier.
        features: One row per image, grouped by class.
        class_sizes: The number of images in each class.
        task: The episode shape.
        episode_count: The number of episodes.
        seed: The seed for episode sampling.

    Yields:
        The query logits and the query labels of one chunk of episodes.
    """
    chunk_size = get_chunk_size(classifier, features, task, episode_count)
    device_features = devices.put_on_mesh(features) if fits_on_device(features.nbytes) else None

    def dispatch_chunk(episodes: Episode) -> tuple[Array, np.ndarray]:
        indices = np.concatenate([episodes.support, episodes.queries], axis=1)
        indices = np.pad(indices, ((0, chunk_size - len(indices)), (0, 0)), "edge")
        if device_features is None:
            logits = score_chunk(task, classifier, devices.put_on_mesh(features[indices], "data"), None)
        else:
            logits = score_chunk(task, classifier, device_features, devices.put_on_mesh(indices, "data"))
        return logits, np.asarray(episodes.query_labels)

    chunks = sample_episodes(class_sizes, task, episode_count, seed, chunk_size)
    for logits, labels in prefetch(map(dispatch_chunk, chunks)):
        yield np.asarray(logits)[: len(labels)], labels


def compute_accuracies(
    classifier: Classifier, features: Any, class_sizes: ClassSizes, task: Task, episode_count: int, seed: int
) -> Float[np.ndarray, " episodes"]:
    """Computes a classifier's accuracy on each episode of `sample_episodes`.

    Args:
        classifier: The classifier.
        features: One row per image, grouped by class.
        class_sizes: The number of images in each class.
        task: The episode shape.
        episode_count: The number of episodes.
        seed: The seed for episode sampling.

    Returns:
        The accuracies, in per cent.

    Raises:
        UserError: If any logit is not finite.
    """
    accuracies = []
    with console.show_progress(f"Scoring {task.shot}-shot", episode_count, "episodes") as advance:
        for logits, labels in compute_episode_logits(classifier, features, class_sizes, task, episode_count, seed):
            if not np.isfinite(logits).all():
                raise UserError("The logits are not finite: the model's weights have diverged or are damaged.")
            accuracies.append(100 * (logits.argmax(axis=-1) == labels).mean(axis=-1))
            advance(len(labels))
    return np.concatenate(accuracies)


def compute_confidence_interval(values: Float[np.ndarray, " episodes"]) -> float:
    """Computes the half-width of the mean's 95% confidence interval, `1.96 * std(values) / sqrt(n)`.

    Args:
        values: One percentage per episode.

    Returns:
        The half-width, or 100 for a single episode, whose variance is unknown.
    """
    if len(values) <= 1:
        return 100.0
    return float(1.96 * values.std(ddof=1) / np.sqrt(len(values)))


def sample_episodes(
    class_sizes: ClassSizes, task: Task, episode_count: int, seed: int, chunk_size: int
) -> Iterator[Episode]:
    """Samples episodes. Episode i depends only on `seed`, i, `task` and `class_sizes`.

    Args:
        class_sizes: The number of images in each class.
        task: The episode shape.
        episode_count: The total number of episodes.
        seed: The random seed.
        chunk_size: The number of episodes per chunk. The last chunk may be smaller.

    Yields:
        Image indices and query labels on the host, with a leading episode axis.
    """
    # A group is a whole number of chunks, cut from a whole number of sampling blocks.
    blocks_per_group = math.ceil(chunk_size / _SAMPLING_BLOCK_SIZE)
    chunks_per_group = blocks_per_group * _SAMPLING_BLOCK_SIZE // chunk_size
    max_group_size = chunks_per_group * chunk_size
    for group_start in range(0, episode_count, max_group_size):
        group_size = min(max_group_size, episode_count - group_start)
        blocks = [
            _sample_block(task, class_sizes, np.uint32(seed), group_start + index * _SAMPLING_BLOCK_SIZE)
            for index in range(blocks_per_group)
        ]
        fields = [np.concatenate(field)[:group_size] for field in zip(*blocks, strict=True)]
        for start in range(0, group_size, chunk_size):
            yield Episode(*(field[start : start + chunk_size] for field in fields))  # type: ignore[arg-type]


def get_chunk_size(classifier: Classifier, features: Any, task: Task, episode_count: int) -> int:
    """Chooses how many episodes to score in one call.

    Args:
        classifier: The classifier. A pairwise one needs more memory per episode.
        features: One row per image. Only the size of a row is used.
        task: The episode shape.
        episode_count: The total number of episodes.

    Returns:
        A positive multiple of the number of devices.
    """
    elements_per_episode = task.image_count * (features[0].size + task.image_count)
    if classifier.pairwise:
        elements_per_episode *= 2 * task.way * task.shot
    element_budget = _CPU_CHUNK_ELEMENTS if devices.is_cpu_backend() else _ACCELERATOR_CHUNK_ELEMENTS
    episodes_per_device = element_budget // elements_per_episode
    chunk_size = min(episodes_per_device * devices.get_mesh().size, episode_count)
    return devices.round_up_to_device_count(max(1, chunk_size))


@functools.partial(jax.jit, static_argnums=0)
def _sample_block(
    task: Task, class_sizes: Int[Array, " classes"], seed: Int[Array, ""], first_index: Int[Array, ""]
) -> Episode:
    def sample_at_index(index: Array) -> Episode:
        key = jax.random.fold_in(jax.random.key(seed), index)
        return sampling.sample_episode(key, class_sizes, task.way, task.shot, task.queries, task.imbalance)

    return jax.vmap(sample_at_index)(first_index + jnp.arange(_SAMPLING_BLOCK_SIZE))


@functools.partial(jax.jit, static_argnums=0)
def score_chunk(
    task: Task, classifier: Classifier, features: Array, indices: Int[Array, "chunk n"] | None
) -> Float[Array, "chunk q way"]:
    """Runs a classifier on one chunk of episodes.

    Args:
        task: The episode shape.
        classifier: The classifier.
        features: One row per image or, if `indices` is None, already gathered to shape [chunk, n, ...].
        indices: Each episode's rows of `features`: the support set in class order, then the queries.

    Returns:
        The query logits, replicated on every device.
    """
    support_labels = jnp.eye(task.way).repeat(task.shot, axis=0)
    if indices is None:
        support, queries = jnp.split(features, [len(support_labels)], axis=1)
    else:
        support_indices, query_indices = jnp.split(indices, [len(support_labels)], axis=1)
        support = features.at[support_indices].get(mode="promise_in_bounds")
        queries = features.at[query_indices].get(mode="promise_in_bounds")
    return devices.gather_batch(jax.vmap(classifier, (0, None, 0))(support, support_labels, queries))
