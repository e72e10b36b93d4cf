"""Ridge regression whose biases do not favour the classes that have more support images.

The mean of a small class is largely sampling noise, which no query shares. Ridge regression fits that noise, so it
scores a query of a small class lower on its own class than a query of a large class. Class weights cannot correct this,
because the regression interpolates the support set whatever the weights are.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.classifiers import linear, ridge
from fsljax.classifiers.episode import Features, Labels, Positive, normalize_labels
from fsljax.classifiers.linear import Biases, Weights

_MIN_VARIANCE = 1e-6  # of unit features; keeps the system nonsingular when all of them are equal


def fit(support: Features, labels: Labels, penalty: Positive = 0.3) -> tuple[Weights, Biases]:
    """Fit `ridge.fit`, and subtract from its biases the offsets that `compute_offsets` predicts from the class sizes.

    Args:
        support: Support features, which are scaled to unit length.
        labels: One-hot labels.
        penalty: The L2 penalty, relative to the total variance of the features, with each class weighted as the
            harmonic mean of the class sizes.

    Returns:
        The weights and biases that `linear.compute_logits` takes.
    """
    class_sizes = labels.sum(axis=0)
    mean_weights = normalize_labels(labels)
    centred = linear.make_design(support, labels).centred
    class_means = mean_weights.T @ centred
    # For each class: the mean squared norm of its centred features, and the squared norm of their mean.
    image_norms = mean_weights.T @ jnp.square(centred).sum(axis=1)
    mean_norms = jnp.square(class_means).sum(axis=1)
    mean_inverse_size = (1 / class_sizes).mean()
    mean_penalty = penalty * jnp.maximum(image_norms.mean(), _MIN_VARIANCE) * mean_inverse_size

    has_variance = class_sizes > 1
    class_variances = (image_norms - mean_norms) * class_sizes / jnp.maximum(class_sizes - 1, 1)
    within_variance = (class_variances * has_variance).sum() / jnp.maximum(has_variance.sum(), 1)
    between_variance = jnp.maximum(mean_norms.sum() / (len(class_sizes) - 1) - within_variance * mean_inverse_size, 0)

    weights, biases = ridge.fit(support, labels, mean_penalty * class_sizes.mean())  # type: ignore[arg-type]
    return weights, biases - compute_offsets(between_variance, within_variance / class_sizes + mean_penalty)


def compute_offsets(signal: Float[Array, ""], noise: Float[Array, " way"]) -> Float[Array, " way"]:
    """Compute the offsets that put each decision boundary midway between the expected scores of its two classes.

    Suppose that true class means are orthogonal with squared length `signal`, and that the Gram matrix of the sample
    means has `noise[c]` more on its diagonal. With `p = 1 / (signal + noise)`, a query of class `c` then has the
    expected score `E[c, k] = signal p[c] [c == k] + (1 - signal p[c]) p[k] / sum(p)` on class `k`. The least-squares
    solution over all pairs of classes is `(E[k, k] + mean_c E[c, k]) / 2`, up to a constant.

    Args:
        signal: The between-class variance.
        noise: For each class, the variance of its sample mean plus the ridge penalty.

    Returns:
        Offsets with mean zero. They are all zero if `noise` is the same for every class.
    """
    precision = 1 / (signal + noise)
    reliability = signal * precision
    expected = jnp.diag(reliability) + jnp.outer(1 - reliability, precision / precision.sum())
    offsets = (jnp.diagonal(expected) + expected.mean(axis=0)) / 2
    return offsets - offsets.mean()
