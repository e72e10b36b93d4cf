"""Ridge regression on centred and renormalized features, which removes the component that all images share."""

from jaxtyping import Array, Float

from fsljax.classifiers import linear, ridge
from fsljax.classifiers.episode import Features, Labels, Logits, Positive
from fsljax.classifiers.linear import Biases, Weights
from fsljax.nn.layers import l2_normalize

Mean = Float[Array, " d"]


def fit(support: Features, labels: Labels, penalty: Positive = 0.3) -> tuple[Mean, Weights, Biases]:
    """Fit `ridge.fit` to `l2_normalize(l2_normalize(x) - mean)`, where `mean` is the mean of the class means.

    Args:
        support: Support features.
        labels: One-hot support labels.
        penalty: The coefficient of the L2 penalty on the weights.

    Returns:
        The mean, weights and biases that `compute_logits` takes.
    """
    design = linear.make_design(support, labels)
    weights, biases = ridge.fit(design.centred, labels, penalty)
    return design.mean, weights, biases


def compute_logits(mean: Mean, weights: Weights, biases: Biases, queries: Features) -> Logits:
    """Return `l2_normalize(l2_normalize(queries) - mean) @ weights.T + biases`."""
    return linear.compute_logits(weights, biases, l2_normalize(queries) - mean)
