"""Soft k-means (Ren and others, 2018): each query contributes to the prototypes in proportion to its probabilities."""

import jax
import jax.numpy as jnp

from fsljax.classifiers.episode import (
    Centre,
    Coefficients,
    Features,
    Labels,
    Logits,
    Positive,
    Steps,
    compute_cosines,
    compute_gram,
    compute_mean_weights,
    normalize_labels,
)


def soft_kmeans(
    support: Features,
    labels: Labels,
    queries: Features,
    scale: Positive = 10.0,
    steps: Steps = 10,
    centre: Centre = "support",
) -> Logits:
    """Classify transductively by `z_ik = scale * cos(x_i, p_k)`, with prototypes refined by soft k-means.

    The prototypes start at the class means. Each step sets `p_k = sum_i y_ik x_i / sum_i y_ik`, where `y_i` is the
    one-hot label of a support image, or `softmax(z_i)` for a query.

    Args:
        support: Support features.
        labels: One-hot support labels.
        queries: Query features.
        scale: The inverse temperature of the soft assignments.
        steps: The number of prototype updates.
        centre: The mean that is subtracted before L2 normalization. See `compute_gram`.

    Returns:
        The logits `z` for the final prototypes.
    """
    gram = compute_gram(support, labels, queries, centre)

    def compute_logits(prototypes: Coefficients) -> Logits:
        return scale * compute_cosines(prototypes, gram)[:, len(support) :].T

    def update_prototypes(_: int, prototypes: Coefficients) -> Coefficients:
        soft_labels = jax.nn.softmax(compute_logits(prototypes))
        return normalize_labels(jnp.concatenate([labels, soft_labels])).T

    class_means = compute_mean_weights(labels, len(queries))
    return compute_logits(jax.lax.fori_loop(0, steps, update_prototypes, class_means))
