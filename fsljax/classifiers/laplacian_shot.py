"""LaplacianShot (Ziko and others, 2020): nearest-prototype classification with a graph regularizer on the queries."""

from typing import Annotated

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.classifiers.bd_cspn import rectify_prototypes
from fsljax.classifiers.episode import (
    ROUNDING_TOLERANCE,
    Centre,
    Features,
    Labels,
    Logits,
    Steps,
    compute_gram,
    compute_squared_distances,
)
from fsljax.fields import Range


def laplacian_shot(
    support: Features,
    labels: Labels,
    queries: Features,
    neighbours: Annotated[int, Range(0, 100)] = 2,
    weight: float = 0.7,
    steps: Steps = 20,
    centre: Centre = "support",
) -> Logits:
    """Classify transductively by iterating `z_ik = -|x_i - p_k|^2 + weight * sum_{j in N(i)} softmax(z_j)_k`.

    `p_k` comes from `rectify_prototypes`, and `N(i)` contains the queries that are nearest to query `i`.

    Args:
        support: Support features.
        labels: One-hot support labels.
        queries: Query features.
        neighbours: The size of `N(i)`, at most the number of other queries. Ties are all included.
        weight: The weight of the neighbours' predictions.
        steps: The number of iterations.
        centre: The mean that is subtracted before L2 normalization. See `compute_gram`.

    Returns:
        The logits `z` after the last iteration.
    """
    support_count = len(support)
    gram = compute_gram(support, labels, queries, centre)
    unary_logits = -compute_squared_distances(rectify_prototypes(gram, labels), gram)[:, support_count:]
    adjacency = _build_knn_graph(gram[support_count:, support_count:], min(neighbours, len(queries) - 1))

    def update_logits(_: int, logits: Float[Array, "way q"]) -> Float[Array, "way q"]:
        return unary_logits + weight * jax.nn.softmax(logits, axis=0) @ adjacency.T

    return jax.lax.fori_loop(0, steps, update_logits, unary_logits).T


def _build_knn_graph(similarities: Float[Array, "q q"], neighbour_count: int) -> Float[Array, "q q"]:
    """Return the adjacency matrix whose row `i` is 1 at the `neighbour_count` nearest neighbours of image `i`."""
    off_diagonal = jnp.where(jnp.eye(len(similarities), dtype=bool), -jnp.inf, similarities)
    adjacency = jnp.zeros(similarities.shape, bool)
    # For a few neighbours, repeated maxima are faster than a sort.
    for _ in range(neighbour_count):
        threshold = jnp.where(adjacency, -jnp.inf, off_diagonal).max(axis=1, keepdims=True)
        adjacency = (off_diagonal >= threshold - ROUNDING_TOLERANCE) & (off_diagonal > -jnp.inf)
    return adjacency.astype(similarities.dtype)
