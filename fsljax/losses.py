"""Loss functions. All are pure, and return the mean over their leading axes.

BFAU's losses take `pairs` pairs of images of one class, each under `views` views, of which view 0 is the original.
"""

from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from fsljax.errors import make_unknown_name_error
from fsljax.nn.layers import l2_normalize
from fsljax.shapes import check_shapes

__all__ = [
    "compute_alignment_loss",
    "compute_bfau_loss",
    "compute_classification_loss",
    "compute_cross_entropy",
    "compute_distillation_loss",
    "compute_mutual_distillation_loss",
    "compute_view_loss",
]

Scalar = Float[Array, ""]
Normalization = Literal["unit", "centred", "raw"]

NORMALIZATIONS = ("unit", "centred", "raw")
BFAU_TERMS = ("ce", "fa", "kd", "ssl")


def compute_cross_entropy(logits: Float[Array, "... classes"], labels: Int[Array, "..."]) -> Scalar:
    """Return the mean of `-log softmax(logits)[label]`. `labels` are broadcast to the leading axes of `logits`."""
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1])).mean()


def compute_accuracy(logits: Float[Array, "... classes"], labels: Int[Array, "..."]) -> Scalar:
    """Return the percentage of rows whose largest logit is that of the label."""
    return 100 * (logits.argmax(axis=-1) == labels).mean()


@check_shapes
def compute_classification_loss(logits: Float[Array, "pairs 2 views classes"], labels: Int[Array, " pairs"]) -> Scalar:
    """BFAU's `ce` (equation 3): the cross-entropy of every given view with the pair's class.

    Args:
        logits: Class logits. The paper uses only the original images, `logits[:, :, :1]`.
        labels: The class of each pair.
    """
    return compute_cross_entropy(logits, labels[:, None, None])


@check_shapes
def compute_alignment_loss(features: Float[Array, "pairs 2 views d"], normalization: Normalization = "unit") -> Scalar:
    """BFAU's `fa` (equation 8): the mean of `|f(x_i, v) - f(x_j, v)|` over pairs `(i, j)` and views `v`.

    Args:
        features: Pooled features.
        normalization: "unit" scales the features to unit length, "centred" first subtracts the batch mean, and "raw"
            leaves them unchanged, as the paper prints the equation.
    """
    if normalization not in NORMALIZATIONS:
        raise make_unknown_name_error("normalization", normalization, NORMALIZATIONS)
    if normalization == "centred":
        features = features - features.mean(axis=(0, 1, 2))
    if normalization != "raw":
        features = l2_normalize(features)
    # The distance is not differentiable at zero; the epsilon makes its gradient 0 there.
    return jnp.sqrt(jnp.square(features[:, 0] - features[:, 1]).sum(axis=-1) + 1e-12).mean()


@check_shapes
def compute_mutual_distillation_loss(logits: Float[Array, "pairs 2 views classes"]) -> Scalar:
    """BFAU's `kd` (equation 9): the cross-entropy of every view with `stop_gradient((p_i + p_j) / 2)`.

    Args:
        logits: Class logits. `p_i` and `p_j` are the softmax of view 0 of a pair's two images.
    """
    teacher = jax.lax.stop_gradient(jax.nn.softmax(logits[:, :, :1]).mean(axis=1, keepdims=True))
    return optax.softmax_cross_entropy(logits, teacher).mean()


@check_shapes
def compute_view_loss(
    view_logits: Float[Array, "pairs 2 views view_classes"], view_labels: Int[Array, "pairs views"]
) -> Scalar:
    """BFAU's `ssl` (equation 10): the cross-entropy of the predicted view, such as the rotation.

    Args:
        view_logits: Logits over the view labels.
        view_labels: The label of each view, which both images of a pair share.
    """
    return compute_cross_entropy(view_logits, view_labels[:, None])


@check_shapes
def compute_bfau_loss(
    features: Float[Array, "pairs 2 views d"],
    logits: Float[Array, "pairs 2 views classes"],
    view_logits: Float[Array, "pairs 2 views view_classes"],
    labels: Int[Array, " pairs"],
    view_labels: Int[Array, "pairs views"],
    weights: Mapping[str, float] | None = None,
    *,
    ce_on_views: bool = False,
    normalization: Normalization = "unit",
    sum_terms: bool = False,
) -> tuple[Scalar, dict[str, Scalar]]:
    """BFAU's total loss (equation 11): the weighted sum of `ce`, `fa`, `kd` and `ssl`.

    Args:
        features: Pooled features.
        logits: Class logits.
        view_logits: Logits over the view labels.
        labels: The class of each pair.
        view_labels: The label of each view.
        weights: The weight of each term, by name. The default for each is 1.
        ce_on_views: Whether `ce` covers all views, instead of only the original images.
        normalization: See `compute_alignment_loss`.
        sum_terms: Whether each term is summed over a pair's images and views, as the paper prints it, or averaged.

    Returns:
        The total, and each term whose weight is not 0, without its weight.
    """
    all_weights = dict.fromkeys(BFAU_TERMS, 1.0) | dict(weights or {})
    for name in all_weights.keys() - BFAU_TERMS:
        raise make_unknown_name_error("BFAU loss", name, BFAU_TERMS)
    view_count = features.shape[2]
    labelled_count = view_count if ce_on_views else 1
    terms = {
        "ce": compute_classification_loss(logits[:, :, :labelled_count], labels),
        "fa": compute_alignment_loss(features, normalization),
        "kd": compute_mutual_distillation_loss(logits),
        "ssl": compute_view_loss(view_logits, view_labels),
    }
    if sum_terms:
        counts = {"ce": 2 * labelled_count, "fa": view_count, "kd": 2 * view_count, "ssl": 2 * view_count}
        terms = {name: counts[name] * term for name, term in terms.items()}
    terms = {name: term for name, term in terms.items() if all_weights[name]}
    return sum((all_weights[name] * term for name, term in terms.items()), jnp.zeros(())), terms


@check_shapes
def compute_distillation_loss(
    logits: Float[Array, "n classes"], teacher_logits: Float[Array, "n classes"], temperature: float
) -> Scalar:
    """Return `T^2 KL(softmax(teacher_logits / T) || softmax(logits / T))` (Hinton and others, 2015)."""
    log_probabilities = jax.nn.log_softmax(logits / temperature)
    return temperature**2 * optax.kl_divergence(log_probabilities, jax.nn.softmax(teacher_logits / temperature)).mean()
