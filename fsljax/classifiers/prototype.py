"""Nearest class mean by cosine similarity (Snell and others, 2017; equations 12 and 13 of BFAU)."""

from jaxtyping import Array, Float

from fsljax.classifiers.episode import Features, Labels, Logits, normalize_labels
from fsljax.nn.layers import l2_normalize

Prototypes = Float[Array, "way d"]


def fit(support: Features, labels: Labels) -> tuple[Prototypes]:
    """Compute the prototypes `p_k = l2_normalize(mean of class k)`. This classifier has no hyperparameters.

    Args:
        support: Support features, which are averaged without normalization.
        labels: One-hot support labels.

    Returns:
        A tuple with the prototypes that `compute_logits` takes.
    """
    class_means = normalize_labels(labels).T @ support
    return (l2_normalize(class_means),)


def compute_logits(prototypes: Prototypes, queries: Features) -> Logits:
    """Return the cosine similarity of each of `queries` to each of the L2-normalized `prototypes`."""
    return l2_normalize(queries) @ prototypes.T
