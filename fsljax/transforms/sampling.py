"""Samplers of image indices for batches, pairs and episodes: pure functions of a key that run on the device."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Integer, PRNGKeyArray, UInt32

from fsljax.errors import UserError
from fsljax.shapes import check_shapes
from fsljax.transforms.checks import check_static, check_static_int

_SHUFFLE_ROUND_COUNT = 32


class Episode(NamedTuple):
    """The image indices of one few-shot task. Labels are local to the episode, from 0 to `way - 1`.

    Attributes:
        support: The indices of the `way * shot` support images. Their labels are `jnp.arange(way).repeat(shot)`.
        queries: The indices of the `way * queries` query images.
        query_labels: The label of each query.
    """

    support: Int[Array, " support"]
    queries: Int[Array, " queries"]
    query_labels: Int[Array, " queries"]


def _hash_uint32(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """Apply MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def get_permutation_values(
    seed: UInt32[Array, "..."], size: Int[Array, "..."] | int, indices: Int[Array, "..."]
) -> Int[Array, "..."]:
    """Return `permutation[indices]` for a random permutation of `range(size)`, without materializing it.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway. Its cost is independent of `size`, and sizes may
    differ within a batch. Sorting random keys would instead pad every class to the largest.

    Args:
        seed: Selects the permutation.
        size: The length of the permutation.
        indices: Positions in the permutation, each less than `size`.

    Returns:
        int32 values, in the broadcast shape of the three arguments.
    """
    modulus = jnp.asarray(size, jnp.uint32)

    def apply_round(x: Array, round_index: Array) -> tuple[Array, None]:
        round_seed = _hash_uint32(seed + round_index * jnp.uint32(0x9E3779B9))
        pivot = round_seed % modulus
        partner = jnp.where(pivot >= x, pivot - x, pivot + modulus - x)
        should_swap = _hash_uint32(_hash_uint32(round_seed) ^ jnp.maximum(x, partner)) & 1
        return jnp.where(should_swap, partner, x), None

    shape = jnp.broadcast_shapes(seed.shape, modulus.shape, indices.shape)
    initial_values = jnp.broadcast_to(indices, shape).astype(jnp.uint32)
    values, _ = jax.lax.scan(apply_round, initial_values, jnp.arange(_SHUFFLE_ROUND_COUNT, dtype=jnp.uint32))
    return values.astype(jnp.int32)


@check_shapes
def sample_batch(
    key: PRNGKeyArray, step: Integer[Array, ""], batch_size: int, image_count: int
) -> Int[Array, " batch_size"]:
    """Sample the image indices of one batch from an infinite sequence of shuffled epochs.

    Every epoch contains each image exactly once. A batch may span the end of one epoch and the start of the next.

    Args:
        key: The PRNG key. Pass the same key at every step, or an epoch will not cover the dataset.
        step: The index of the batch, from 0. An int, or an integer scalar that may be traced.
        batch_size: The number of indices. Static under `jax.jit`.
        image_count: The number of images in the dataset.

    Returns:
        `batch_size` indices from 0 to `image_count - 1`.

    Raises:
        UserError: If `step` is not a scalar, or `batch_size` or `image_count` is not a positive integer.
    """
    check_static_int("batch_size", batch_size, minimum=1)
    if not isinstance(image_count, jax.Array):
        check_static_int("image_count", image_count, minimum=1)
    epochs, offsets = jnp.divmod(step * batch_size + jnp.arange(batch_size), image_count)
    epoch_seeds = _hash_uint32(jax.random.bits(key) ^ _hash_uint32(epochs.astype(jnp.uint32)))
    return get_permutation_values(epoch_seeds, image_count, offsets)


@check_shapes
def sample_pairs(
    key: PRNGKeyArray, step: Integer[Array, ""], batch_size: int, class_sizes: Int[Array, " classes"], image_count: int
) -> Int[Array, "batch_size 2"]:
    """Sample pairs of images of the same class, as BFAU trains on.

    The first images of the pairs run through shuffled epochs, as in `sample_batch`. The second is uniform over the
    other images of the class. An image that is alone in its class is paired with itself.

    Args:
        key: The PRNG key. Pass the same key at every step, or an epoch will not cover the dataset.
        step: The index of the batch, from 0. An int, or an integer scalar that may be traced.
        batch_size: The number of pairs. Static under `jax.jit`.
        class_sizes: The number of images in each class, `np.bincount(labels)`. The dataset must be sorted by class.
        image_count: The number of images in the dataset, which is the sum of `class_sizes`.

    Returns:
        Image indices of shape `[batch_size, 2]`.

    Raises:
        UserError: If an array has the wrong shape or dtype, `batch_size` is not a positive integer, or `image_count`
            is not the sum of `class_sizes`. The sum is checked only if neither is traced.
    """
    _check_image_count(class_sizes, image_count)
    class_sizes = jnp.asarray(class_sizes)
    order_key, partner_key = jax.random.split(key)
    anchors = sample_batch(order_key, step, batch_size, image_count)

    class_ends = jnp.cumsum(class_sizes)
    labels = jnp.searchsorted(class_ends, anchors, side="right", method="compare_all")
    sizes = class_sizes[labels]
    starts = (class_ends - class_sizes)[labels]

    # A cyclic shift by 1 to size - 1 within the class never selects the anchor, unless it is the only image.
    random_bits = jax.random.bits(jax.random.fold_in(partner_key, step), (batch_size,))
    shifts = 1 + random_bits % jnp.maximum(sizes - 1, 1).astype(jnp.uint32)
    partners = starts + (anchors - starts + shifts.astype(jnp.int32)) % sizes
    return jnp.stack([anchors, partners], axis=1)


def _check_image_count(class_sizes: Int[Array, " classes"], image_count: int) -> None:
    if isinstance(class_sizes, jax.core.Tracer) or isinstance(image_count, jax.core.Tracer):
        return
    expected = int(np.asarray(class_sizes).sum())
    if np.asarray(image_count) != expected:
        raise UserError(f"image_count must be {expected}, the sum of class_sizes, not {image_count}.")


@check_shapes
def sample_episode(
    key: PRNGKeyArray, class_sizes: Int[Array, " classes"], way: int, shot: int, queries: int, imbalance: float = 0.0
) -> Episode:
    """Sample a few-shot episode. No image occurs in it twice.

    `way`, `shot`, `queries` and `imbalance` are static under `jax.jit`. For several episodes, `jax.vmap` over keys.

    Args:
        key: The PRNG key. Pass a different one for each episode.
        class_sizes: The number of images in each class, `np.bincount(labels)`. The dataset must be sorted by class,
            and every class needs at least `shot + queries` images.
        way: The number of classes.
        shot: The number of support images per class.
        queries: The number of query images per class; with `imbalance`, the mean number.
        imbalance: If positive, the classes' fractions of the queries follow a symmetric Dirichlet distribution with
            this concentration, so smaller values are more imbalanced. If 0, all classes have the same number.

    Returns:
        The indices of `way * shot` support images and `way * queries` queries, and the labels of the queries.

    Raises:
        UserError: If `class_sizes` has the wrong shape or dtype, a static argument is out of range, or a class has too
            few images. The last is checked only if `class_sizes` is not traced.
    """
    _check_episode_arguments(class_sizes, way, shot, queries, imbalance)
    class_sizes = jnp.asarray(class_sizes)
    seeds = jax.random.bits(key, (way + 1,))  # one for each class's images, and one for the choice of classes
    classes = get_permutation_values(seeds[-1], len(class_sizes), jnp.arange(way))
    sizes = class_sizes[classes]
    starts = (jnp.cumsum(class_sizes) - class_sizes)[classes]

    # An image's rank is its position in the random permutation of its class. Support images take the first ranks.
    if imbalance:
        imbalance_key = jax.random.fold_in(key, 1)
        query_labels, query_ranks = _sample_imbalanced_queries(imbalance_key, sizes - shot, way * queries, imbalance)
    else:
        query_labels, query_ranks = jnp.divmod(jnp.arange(way * queries), queries)
    support_labels, support_ranks = jnp.divmod(jnp.arange(way * shot), shot)
    labels = jnp.concatenate([support_labels, query_labels])
    ranks = jnp.concatenate([support_ranks, shot + query_ranks])
    indices = starts[labels] + get_permutation_values(seeds[labels], sizes[labels], ranks)
    return Episode(indices[: way * shot], indices[way * shot :], query_labels)


def _check_episode_arguments(
    class_sizes: Int[Array, " classes"], way: int, shot: int, queries: int, imbalance: float
) -> None:
    check_static_int("way", way, minimum=1)
    check_static_int("shot", shot, minimum=1)
    check_static_int("queries", queries, minimum=1)
    check_static("imbalance", imbalance)
    if not 0 <= imbalance < math.inf:
        raise UserError(f"imbalance must be a finite number of at least 0, not {imbalance}.")
    if way > len(class_sizes):
        raise UserError(f"way must be at most {len(class_sizes)}, the length of class_sizes, not {way}.")
    if isinstance(class_sizes, jax.core.Tracer):
        return
    sizes = np.asarray(class_sizes)
    if sizes.min() < shot + queries:
        raise UserError(
            f"shot={shot} and queries={queries} require {shot + queries} images per class, but "
            f"class_sizes[{sizes.argmin()}] is {sizes.min()}. Reduce shot or queries, or remove the smaller classes."
        )


def _sample_imbalanced_queries(
    key: PRNGKeyArray, capacities: Int[Array, " way"], query_count: int, concentration: float
) -> tuple[Int[Array, " query_count"], Int[Array, " query_count"]]:
    """Return each query's label and its rank within that class, for Dirichlet-distributed class proportions.

    The Sainte-Laguë highest-averages method rounds the proportions to counts that never exceed `capacities`.
    """
    log_proportions = jax.random.loggamma(key, concentration, capacities.shape)
    ranks = jnp.arange(query_count)
    is_available = ranks < capacities[:, None]
    log_quotients = jnp.where(is_available, log_proportions[:, None] - jnp.log(ranks + 0.5), -jnp.inf)
    _, flat_indices = jax.lax.top_k(log_quotients.ravel(), query_count)
    return jnp.divmod(flat_indices, query_count)
