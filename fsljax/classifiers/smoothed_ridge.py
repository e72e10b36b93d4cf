"""Centred ridge regression on features that are smoothed over the episode's nearest-neighbour graph.

It makes no assumption about the number of queries per class. Out-of-distribution queries have little effect, because
they are mostly neighbours of each other.
"""

from typing import Annotated

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.classifiers import debiased_ridge, linear, ridge
from fsljax.classifiers.episode import ROUNDING_TOLERANCE, Features, Labels, Logits, Positive
from fsljax.fields import COUNT, FRACTION
from fsljax.nn.layers import l2_normalize

_UNSMOOTHED_WEIGHT = 0.8


def smoothed_ridge(
    support: Features,
    labels: Labels,
    queries: Features,
    neighbours: Annotated[int, COUNT] = 15,
    pull: float = 0.5,
    one_sided: Annotated[float, FRACTION] = 0.1,
    penalty: Positive = 0.15,
    debias: bool = False,
) -> Logits:
    """Classify transductively by ridge regression on the concatenation of smoothed and unsmoothed features.

    The features `x` of all images are centred and L2-normalized, and then updated twice by
    `x_i = l2_normalize(x_i + pull * sum_j w_ij * max(cos_ij, 0) * x_j)`. The weight `w_ij` is 1 if `i` and `j` are
    mutual neighbours, `one_sided` if only `j` is a neighbour of `i`, and 0 otherwise.

    Args:
        support: Support features.
        labels: One-hot support labels.
        queries: Query features.
        neighbours: The number of nearest neighbours of each image, among the support set and the queries.
        pull: The strength of the smoothing.
        one_sided: The weight of an edge that is not mutual.
        penalty: The coefficient of the regression's L2 penalty.
        debias: Set this for unequal class sizes. The update is then a weighted mean of features that are neither
            centred nor renormalized, and the regression is `debiased_ridge`. Normalizing about a centre that depends
            on the few images of a small class would move the queries away from that class.

    Returns:
        The regression's outputs for the queries.
    """
    features = l2_normalize(jnp.concatenate([support, queries]))
    mean = features.mean(axis=0) if debias else linear.make_design(support, labels).mean
    centred = l2_normalize(features - mean)
    affinities = _compute_affinities(centred, neighbours, pull, one_sided)
    if debias:
        transition = (jnp.eye(len(features)) + affinities) / (1 + affinities.sum(axis=1, keepdims=True))
        smoothed = transition @ (transition @ features)
        unsmoothed = features
    else:
        smoothed = l2_normalize(centred + affinities @ centred)
        smoothed = l2_normalize(smoothed + affinities @ smoothed)
        unsmoothed = centred

    inputs = jnp.concatenate([smoothed, _UNSMOOTHED_WEIGHT * unsmoothed], axis=1)
    fit = debiased_ridge.fit if debias else ridge.fit
    weights, biases = fit(inputs[: len(support)], labels, penalty)
    return linear.compute_logits(weights, biases, inputs[len(support) :])


def _compute_affinities(x: Float[Array, "n d"], neighbours: int, pull: float, one_sided: float) -> Float[Array, "n n"]:
    """Return `pull * w_ij * max(cos_ij, 0)` for the unit vectors `x`, with a zero diagonal."""
    cosines = jnp.maximum(x @ x.T, 0) * (1 - jnp.eye(len(x)))
    top_cosines, _ = jax.lax.top_k(cosines, min(neighbours, len(x)))
    thresholds = top_cosines[:, -1:] - ROUNDING_TOLERANCE
    is_neighbour = cosines >= thresholds
    is_reverse_neighbour = cosines >= thresholds.T
    edge_weights = jnp.where(is_neighbour, jnp.where(is_reverse_neighbour, 1, one_sided), 0)
    return pull * cosines * edge_weights
