"""Sampling and forward passes that the methods which train on episodes share."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fsljax import devices
from fsljax.datasets.store import Split
from fsljax.datasets.tasks import Task
from fsljax.heads.base import EpisodeOutput
from fsljax.losses import Scalar, compute_accuracy, compute_cross_entropy
from fsljax.methods.base import Metrics, Sampler, StepOutput, apply_in_training
from fsljax.network import Network, Variables
from fsljax.transforms import sampling


def make_episode_sampler(split: Split, task: Task, episode_count: int, ordinary_count: int = 0) -> Sampler:
    """Return a sampler of `episode_count` consecutive episodes, followed by `ordinary_count` images of any class.

    An episode holds its support images and then its queries, both ordered by class.
    """
    task.check_split(split)

    def sample_episode(key: PRNGKeyArray) -> Array:
        episode = sampling.sample_episode(key, jnp.asarray(split.counts), task.way, task.shot, task.queries)
        return jnp.concatenate([episode.support, episode.queries])

    def sample_episodes(key: PRNGKeyArray, step: Int[Array, ""]) -> Int[Array, " n"]:
        return jax.vmap(sample_episode)(jax.random.split(jax.random.fold_in(key, step), episode_count)).ravel()

    def sample_with_ordinary_batch(key: PRNGKeyArray, step: Int[Array, ""]) -> Int[Array, " n"]:
        episode_key, batch_key = jax.random.split(key)
        ordinary_indices = sampling.sample_batch(batch_key, step, ordinary_count, len(split))
        return jnp.concatenate([sample_episodes(episode_key, step), ordinary_indices])

    return sample_with_ordinary_batch if ordinary_count else sample_episodes


def get_query_labels(task: Task) -> Int[Array, " q"]:
    """Return the label of each query within its episode."""
    return jnp.arange(task.way).repeat(task.queries)


def get_query_classes(task: Task, classes: Int[Array, " n"]) -> Int[Array, "episodes q"]:
    """Select the base classes of the queries from those of all images of the episodes."""
    return classes.reshape(-1, task.image_count)[:, task.way * task.shot :]


def run_episodes(
    network: Network, variables: Variables, task: Task, images: Float[Array, "n size size 3"]
) -> tuple[EpisodeOutput, Variables]:
    """Return the head's outputs in training mode, and the updated batch statistics."""
    support_labels = jnp.eye(task.way).repeat(task.shot, axis=0)
    inputs = devices.shard_batch(images), support_labels, get_query_labels(task)
    return apply_in_training(network, variables, lambda bound: bound.head.run_episodes(bound.encoder, *inputs, True))


def make_step_output(
    task: Task, episodes: EpisodeOutput, classes: Int[Array, " n"], loss: Scalar, collections: Variables, terms: Metrics
) -> StepOutput:
    """Flatten `episodes` to one row per query. `classes` holds the base class of every image of the episodes."""
    features, logits = jax.lax.collapse(episodes.features, 0, 2), jax.lax.collapse(episodes.logits, 0, 2)
    targets = jnp.tile(get_query_labels(task), len(episodes.logits))
    metrics = {**terms, "accuracy": compute_accuracy(logits, targets)}
    return StepOutput(loss, collections, metrics, features, logits, targets, get_query_classes(task, classes).ravel())


def add_ordinary_loss(
    output: StepOutput,
    network: Network,
    variables: Variables,
    images: Float[Array, "n size size 3"],
    classes: Int[Array, " n"],
) -> StepOutput:
    """Add the cross-entropy over the base classes of a batch that follows the episodes, as the term `ordinary`."""

    def compute_logits(bound: Network) -> Array:
        return bound.compute_class_logits(bound.extract_features(devices.shard_batch(images), True).pooled)

    logits, collections = apply_in_training(network, {**variables, **output.collections}, compute_logits)
    term = compute_cross_entropy(logits, classes)
    metrics = {**output.metrics, "ordinary": term}
    return output._replace(loss=output.loss + term, collections=collections, metrics=metrics)
