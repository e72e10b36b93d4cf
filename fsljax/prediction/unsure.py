"""Flags unsure predictions: out-of-distribution queries, and near ties between two classes."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped
from scipy import special

from fsljax.errors import UserError
from fsljax.prediction.estimate import compute_effective_count

Vectors = Float[np.ndarray, "n d"]

DEFAULT_LEVEL = 0.1
_QUANTILE_PER_LEVEL = 0.25
_MARGIN_PER_LEVEL = 2.5
# Without these, the tails of Student's t are so heavy at two or three support images that no query is flagged.
_PRIOR_DEGREES_OF_FREEDOM = 3


class SimilarityStatistics(NamedTuple):
    """Statistics of the leave-one-out cosine similarity between each support image and the class means.

    The field names are keys in a saved classifier.

    Attributes:
        best: The mean similarity to the nearest class.
        deviation: The standard deviation of that similarity.
        other: The mean similarity to the nearest class other than the image's own.
        examples: The effective sample size.
    """

    best: float
    deviation: float
    other: float
    examples: int

    def compute_threshold(self, level: float) -> float:
        """Returns the similarity below which a query is out of distribution, at an unsure `level` from 0 to 1.

        It is the lower of the `level / 4` quantile of the support images' similarity, which decides for overlapping
        classes, and `other + 2.5 * level * (best - other)`.
        """
        if level == 0 or self.examples == 0:
            return -np.inf
        t_quantile = special.stdtrit(self.examples + _PRIOR_DEGREES_OF_FREEDOM, _QUANTILE_PER_LEVEL * level)
        quantile_threshold = self.best + self.deviation * t_quantile
        margin_threshold = self.other + _MARGIN_PER_LEVEL * level * (self.best - self.other)
        return min(quantile_threshold, margin_threshold)


EMPTY_STATISTICS = SimilarityStatistics(0.0, 0.0, 0.0, 0)  # no query is out of distribution


def check_level(level: float) -> None:
    """Raises UserError unless the unsure `level` is from 0 to 1."""
    if not 0 <= level <= 1:
        raise UserError(f"The unsure level must be from 0, which flags nothing, to 1, not {level}.")


def l2_normalize(vectors: Vectors) -> Vectors:
    """Scales each row of `vectors` to unit length. A zero row stays zero."""
    return vectors / _compute_norms(vectors)


def compute_class_means(support: Vectors, labels: Int[np.ndarray, " s"]) -> Float[np.ndarray, "way d"]:
    """Returns the mean of the L2-normalised `support` vectors for each class index in `labels`."""
    counts = np.bincount(labels)
    sorted_vectors = l2_normalize(support)[labels.argsort(kind="stable")]
    class_sums = np.add.reduceat(sorted_vectors, counts.cumsum() - counts)
    return (class_sums / counts[:, None]).astype(np.float32)


def compute_similarities(class_means: Float[np.ndarray, "way d"], queries: Vectors) -> Float[np.ndarray, "q way"]:
    """Returns each query's mean cosine similarity to the support images of each class.

    Args:
        class_means: The result of `compute_class_means`.
        queries: Feature vectors, which need not be normalised.
    """
    return queries @ class_means.T / _compute_norms(queries)


def compute_leave_one_out_similarities(support: Vectors, labels: Int[np.ndarray, " s"]) -> Float[np.ndarray, "s 2"]:
    """Computes the leave-one-out cosine similarity between each support image and the class means.

    Args:
        support: The support vectors.
        labels: Their class indices.

    Returns:
        Two columns: the similarity to the other images of the same class, or NaN if there are none, and the similarity
        to the nearest other class.
    """
    similarities = compute_similarities(compute_class_means(support, labels), support)
    own_class_index = (np.arange(len(labels)), labels)
    class_sizes = np.bincount(labels)[labels]
    own_class_sums = similarities[own_class_index] * class_sizes - 1  # without the image's similarity to itself
    own_class_means = own_class_sums / np.where(class_sizes > 1, class_sizes - 1, np.nan)
    similarities[own_class_index] = -1
    return np.stack([own_class_means, similarities.max(axis=1)], axis=1)


def compute_similarity_statistics(
    similarities: Float[np.ndarray, "s 2"], labels: Int[np.ndarray, " s"]
) -> SimilarityStatistics:
    """Computes class-balanced statistics, since one large, compact class would otherwise set the threshold.

    Args:
        similarities: The result of `compute_leave_one_out_similarities`.
        labels: The class index of each row.
    """
    counts = np.bincount(labels)
    weights = 1 / counts[labels]
    nearest = np.nanmax(similarities, axis=1)
    nearest_std = np.sqrt(np.cov(nearest, aweights=weights)) if len(nearest) > 1 else 0
    nearest_mean, other_mean = np.average([nearest, similarities[:, 1]], axis=1, weights=weights).tolist()
    return SimilarityStatistics(nearest_mean, float(nearest_std), other_mean, round(compute_effective_count(counts)))


def compute_unsure_reasons(
    probabilities: Float[np.ndarray, "q way"],
    similarities: Float[np.ndarray, " q"],
    statistics: SimilarityStatistics,
    level: float,
) -> Shaped[np.ndarray, " q"]:
    """Determines why each prediction is unsure.

    Args:
        probabilities: The class probabilities of each query.
        similarities: Each query's similarity to its nearest class.
        statistics: The similarity statistics of the support set.
        level: From 0, which flags no query, to 1, which flags all.

    Returns:
        "stranger" for an out-of-distribution query, else "tie" if its two highest probabilities differ by less than
        `level`, else "".
    """
    is_out_of_distribution = similarities < statistics.compute_threshold(level)
    second_highest, highest = np.partition(probabilities, -2, axis=1)[:, -2:].T
    is_tie = (highest - second_highest < level) | (level == 1)  # a probability can round to 1
    return np.select([is_out_of_distribution, is_tie], ["stranger", "tie"], "")


def _compute_norms(vectors: Vectors) -> Float[np.ndarray, "n 1"]:
    return np.maximum(np.sqrt(np.einsum("nd,nd->n", vectors, vectors)), 1e-12)[:, None]
