"""Types and Gram-matrix operations that the classifiers share.

An episode has far fewer images than a feature vector has dimensions, and every class vector of these methods is a
linear combination of the episode's features. The transductive classifiers therefore store only the coefficients, of
shape `[way, n]`, and compute everything from the `[n, n]` Gram matrix.
"""

from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.fields import POSITIVE, Range

Features = Float[Array, "_ d"]
Labels = Float[Array, "s way"]  # one-hot
Logits = Float[Array, "q way"]
Coefficients = Float[Array, "way n"]  # one column per image: the support set, then the queries
Gram = Float[Array, "n n"]
Centre = Literal["support", "episode", "none"]  # see `compute_gram`
Positive = Annotated[float, POSITIVE]
Steps = Annotated[int, Range(0, 100_000)]

# For comparing scores with a threshold derived from them: XLA may compute them twice, with different rounding.
ROUNDING_TOLERANCE = 2e-6


def normalize_labels(labels: Labels) -> Labels:
    """Scale each column of `labels` to sum to 1, which gives each image's weight in its class mean."""
    return labels / jnp.maximum(labels.sum(axis=0), 1e-12)


def compute_inverse_norms(squared_norms: Array) -> Array:
    """Return `1 / sqrt(squared_norms)`, clipped so that it is finite at zero."""
    return jax.lax.rsqrt(jnp.maximum(squared_norms, 1e-12))


def _compute_centre_weights(labels: Labels, query_count: int, centre: Centre) -> Float[Array, " n"]:
    if centre == "support":
        return compute_mean_weights(labels, query_count).mean(axis=0)
    image_count = len(labels) + query_count
    weight = 1 / image_count if centre == "episode" else 0.0
    return jnp.full(image_count, weight)


def compute_gram(support: Features, labels: Labels, queries: Features, centre: Centre) -> Gram:
    """Compute the cosine similarities `cos(x_i - c, x_j - c)` between all images of an episode.

    Args:
        support: Support features.
        labels: One-hot support labels.
        queries: Query features.
        centre: Selects `c`. "support" is the mean of the class means. "episode" is the mean of all images, which is
            suitable only if the queries are class-balanced. "none" is the origin.

    Returns:
        The similarities, with the support set first. The row and column of a feature that equals `c` are zero.
    """
    features = jnp.concatenate([support, queries])
    centre_weights = _compute_centre_weights(labels, len(queries), centre)
    # Centring the inner products instead of the features saves two passes over the features.
    products = features @ features.T
    centre_products = products @ centre_weights
    gram = products - centre_products - centre_products[:, None] + centre_products @ centre_weights
    rounding_error = 1e-6 * jnp.diagonal(products)
    squared_norms = jnp.diagonal(gram)
    inverse_norms = jnp.where(squared_norms > rounding_error, compute_inverse_norms(squared_norms), 0)
    return gram * inverse_norms * inverse_norms[:, None]


def compute_mean_weights(labels: Labels, query_count: int) -> Coefficients:
    """Return the coefficients of the class means of the support set. Those of the `query_count` queries are zero."""
    return jnp.pad(normalize_labels(labels).T, ((0, 0), (0, query_count)))


def compute_squared_distances(coefficients: Coefficients, gram: Gram) -> Float[Array, "way n"]:
    """Return `|w_k - x_i|^2` for each class vector `w_k = sum_j coefficients[k, j] x_j` and each image `x_i`."""
    products = coefficients @ gram
    return (products * coefficients).sum(axis=1, keepdims=True) - 2 * products + jnp.diagonal(gram)


def compute_cosines(coefficients: Coefficients, gram: Gram) -> Float[Array, "way n"]:
    """Return `cos(w_k, x_i)` for each class vector `w_k = sum_j coefficients[k, j] x_j` and each unit vector `x_i`."""
    products = coefficients @ gram
    return products * compute_inverse_norms((products * coefficients).sum(axis=1, keepdims=True))
