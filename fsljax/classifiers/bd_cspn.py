"""BD-CSPN: prototype rectification (Liu and others, 2020)."""

import jax
import jax.numpy as jnp

from fsljax.classifiers.episode import (
    Centre,
    Coefficients,
    Features,
    Gram,
    Labels,
    Logits,
    compute_cosines,
    compute_gram,
    compute_mean_weights,
    normalize_labels,
)


def rectify_prototypes(gram: Gram, labels: Labels) -> Coefficients:
    """Compute prototypes from the support set and the pseudo-labelled queries.

    The queries are first translated so that their mean equals the mean of the class means `m_k`, and each is assigned
    to the nearest `m_k` by cosine. Prototype `k` is the mean of its support images and translated queries `x`, weighted
    by `exp(cos(x, m_k))`.

    Args:
        gram: The output of `compute_gram`.
        labels: One-hot support labels.

    Returns:
        The coefficients of each prototype.
    """
    support_count, way = labels.shape
    is_query = jnp.arange(len(gram)) >= support_count
    class_means = compute_mean_weights(labels, len(gram) - support_count)
    # The target is the mean of the class means, so that a class with more support images does not attract the queries.
    shift = class_means.mean(axis=0) - is_query / is_query.sum()

    cosines = compute_cosines(class_means, gram)
    shift_products = gram @ shift
    shifted_norms = jnp.sqrt(jnp.maximum(1 + 2 * shift_products + shift_products @ shift, 1e-12))
    shifted_cosines = (cosines + cosines @ shift[:, None]) / shifted_norms
    cosines = jnp.where(is_query, shifted_cosines, cosines).clip(-1, 1)

    pseudo_labels = jax.nn.one_hot(cosines[:, support_count:].argmax(axis=0), way)
    weights = normalize_labels(jnp.concatenate([labels, pseudo_labels]) * jnp.exp(cosines.T)).T
    return weights + weights[:, support_count:].sum(axis=1, keepdims=True) * shift


def bd_cspn(support: Features, labels: Labels, queries: Features, centre: Centre = "support") -> Logits:
    """Classify transductively by `cos(query, p_k)`, where `p_k` comes from `rectify_prototypes`.

    Args:
        support: Support features.
        labels: One-hot support labels.
        queries: Query features.
        centre: The mean that is subtracted before L2 normalization. See `compute_gram`.

    Returns:
        The cosine similarity of each query to each rectified prototype.
    """
    gram = compute_gram(support, labels, queries, centre)
    prototypes = rectify_prototypes(gram, labels)
    return compute_cosines(prototypes, gram)[:, len(support) :].T
