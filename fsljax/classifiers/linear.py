"""The linear model on L2-normalized features that ridge regression and logistic regression share.

Both solve the dual problem if there are no more support images than dimensions, and the primal problem otherwise, so
their cost is linear in the size of a large support set.
"""

from typing import NamedTuple

from jaxtyping import Array, Float

from fsljax.classifiers.episode import Features, Labels, Logits, normalize_labels
from fsljax.nn.layers import l2_normalize

Weights = Float[Array, "way d"]
Biases = Float[Array, " way"]


class Design(NamedTuple):
    """The design matrix of a weighted regression.

    Attributes:
        centred: The L2-normalized support features minus `mean`. Centring decouples the biases from the weights.
        mean: The weighted mean of the L2-normalized support features, which equals the mean of the class means.
        sample_weights: The weight of each support image. They sum to the number of labelled images.
    """

    centred: Float[Array, "s d"]
    mean: Float[Array, " d"]
    sample_weights: Float[Array, "s 1"]

    @property
    def use_dual(self) -> bool:
        """Whether the dual problem is no larger than the primal."""
        return self.centred.shape[0] <= self.centred.shape[1]


def make_design(support: Features, labels: Labels) -> Design:
    """Normalize, centre and weight `support`, whose one-hot labels are `labels`."""
    # All classes get the same total weight, because the number of support images says nothing about class priors.
    sample_weights = normalize_labels(labels).sum(axis=1, keepdims=True)
    sample_weights *= labels.sum() / sample_weights.sum()
    support = l2_normalize(support)
    mean = (sample_weights * support).sum(axis=0) / sample_weights.sum()
    return Design(support - mean, mean, sample_weights)


def compute_logits(weights: Weights, biases: Biases, queries: Features) -> Logits:
    """Return `l2_normalize(queries) @ weights.T + biases`."""
    return l2_normalize(queries) @ weights.T + biases
