"""Transductive information maximization (Boudiaf and others, 2020), and alpha-TIM (Veilleux and others, 2021)."""

import math
from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.classifiers.episode import (
    Centre,
    Features,
    Gram,
    Labels,
    Logits,
    Positive,
    Steps,
    compute_gram,
    compute_inverse_norms,
    compute_mean_weights,
    normalize_labels,
)
from fsljax.fields import Range

LogProbabilities = Float[Array, "way q"]
# One vector per class, stored as its coefficients over the images stacked on its inner products with the images.
# With both, an optimizer step needs only one matrix product.
ClassVectors = Float[Array, "2 way n"]
AdamState = tuple[ClassVectors, ClassVectors, Float[Array, "way 1"]]  # parameters, first moment, second moment


def tim(
    support: Features,
    labels: Labels,
    queries: Features,
    conditional_weight: float = 0.5,
    scale: Positive = 5.0,
    steps: Steps = 50,
    step_length: Positive = 0.02,
    centre: Centre = "episode",
) -> Logits:
    """Classify transductively with TIM, assuming that all classes have the same number of queries.

    With `p_i = softmax_k(scale * cos(x_i, w_k))`, Adam moves the class vectors `w_k` from the class means to minimize
    `CE(support) - H(mean_i p_i) + conditional_weight * mean_i H(p_i)`. `CE` is the class-balanced cross-entropy, `H` is
    the Shannon entropy, and `i` ranges over the queries.

    Args:
        support: Support features.
        labels: One-hot support labels.
        queries: Query features.
        conditional_weight: The weight of the conditional entropy.
        scale: The inverse temperature of the softmax.
        steps: The number of Adam steps.
        step_length: Adam's learning rate, which is approximately the L2 norm of one update of a class vector.
        centre: The mean that is subtracted before L2 normalization. See `compute_gram`.

    Returns:
        `scale * cos(query, w_k)` for the final class vectors.
    """

    def compute_query_loss(log_probabilities: LogProbabilities) -> Array:
        probabilities = jnp.exp(log_probabilities)
        marginal = probabilities.mean(axis=1)
        negative_marginal_entropy = (marginal * jnp.log(marginal + 1e-12)).sum()
        negative_conditional_entropy = (probabilities * log_probabilities).sum(axis=0).mean()
        return negative_marginal_entropy - conditional_weight * negative_conditional_entropy

    gram = compute_gram(support, labels, queries, centre)
    return _optimize_logits(gram, labels, compute_query_loss, scale, steps, step_length)


def alpha_tim(
    support: Features,
    labels: Labels,
    queries: Features,
    alpha: Annotated[float, Range(1.01, 100)] = 2.0,
    scale: Positive = 5.0,
    steps: Steps = 50,
    step_length: Positive = 0.02,
    centre: Centre = "support",
) -> Logits:
    """Classify transductively with alpha-TIM, which tolerates classes with different numbers of queries.

    This is `tim` with the objective `CE(support) - H(mean_i p_i) + mean_i H(p_i)` and the Tsallis entropy
    `H(p) = (1 - sum_k p_k^alpha) / (alpha - 1)`.

    Args:
        support: Support features.
        labels: One-hot support labels.
        queries: Query features.
        alpha: The order of the Tsallis entropy, which tends to the Shannon entropy as `alpha` tends to 1.
        scale: The inverse temperature of the softmax.
        steps: The number of Adam steps.
        step_length: Adam's learning rate, which is approximately the L2 norm of one update of a class vector.
        centre: The mean that is subtracted before L2 normalization. See `compute_gram`.

    Returns:
        `scale * cos(query, w_k)` for the final class vectors.
    """

    def compute_query_loss(log_probabilities: LogProbabilities) -> Array:
        marginal = jnp.exp(log_probabilities).mean(axis=1)
        marginal_term = (marginal**alpha).sum()
        conditional_term = jnp.exp(alpha * log_probabilities).sum(axis=0).mean()
        return (marginal_term - conditional_term) / (alpha - 1)

    gram = compute_gram(support, labels, queries, centre)
    return _optimize_logits(gram, labels, compute_query_loss, scale, steps, step_length)


def _optimize_logits(
    gram: Gram,
    labels: Labels,
    compute_query_loss: Callable[[LogProbabilities], Array],
    scale: float,
    step_count: int,
    learning_rate: float,
) -> Logits:
    """Minimize the support cross-entropy plus the query loss over the class vectors, and return the query logits."""
    support_count, way = labels.shape

    def compute_loss(logits: Float[Array, "way n"]) -> Array:
        log_probabilities = jax.nn.log_softmax(logits, axis=0)
        query_loss = compute_query_loss(log_probabilities[:, support_count:])
        support_log_likelihood = (normalize_labels(labels).T * log_probabilities[:, :support_count]).sum() / way
        return query_loss - support_log_likelihood

    def compute_logits(vectors: ClassVectors) -> tuple[Float[Array, "way n"], Float[Array, "way 1"]]:
        inverse_norms = compute_inverse_norms(_compute_squared_norms(vectors))
        return scale * vectors[1] * inverse_norms, inverse_norms

    def apply_step(step: Array, state: AdamState) -> AdamState:
        vectors = state[0]
        logits, inverse_norms = compute_logits(vectors)
        logit_gradient = jax.grad(compute_loss)(logits)
        # The chain rule through the L2 normalization removes the gradient's component along each class vector.
        radial_component = (logit_gradient * logits).sum(axis=1, keepdims=True) * inverse_norms**2
        coefficients = scale * logit_gradient * inverse_norms - radial_component * vectors[0]
        gradient = jnp.stack([coefficients, coefficients @ gram])
        return _apply_adam_update(state, gradient, step, learning_rate)

    class_means = compute_mean_weights(labels, len(gram) - support_count)
    initial_vectors = jnp.stack([class_means, class_means @ gram])
    initial_state = (initial_vectors, jnp.zeros_like(initial_vectors), jnp.zeros((way, 1)))
    vectors, _, _ = jax.lax.fori_loop(1, step_count + 1, apply_step, initial_state)
    logits, _ = compute_logits(vectors)
    return logits[:, support_count:].T


def _compute_squared_norms(vectors: ClassVectors) -> Float[Array, "way 1"]:
    return (vectors[0] * vectors[1]).sum(axis=1, keepdims=True)


def _apply_adam_update(state: AdamState, gradient: ClassVectors, step: Array, learning_rate: float) -> AdamState:
    """Apply Adam with one second moment per vector. One per coordinate would leave the span of the features."""
    vectors, first_moment, second_moment = state
    first_moment = 0.9 * first_moment + 0.1 * gradient
    second_moment = 0.999 * second_moment + 0.001 * _compute_squared_norms(gradient)
    denominator = jnp.sqrt(jnp.maximum(second_moment, 0) / -jnp.expm1(step * math.log(0.999))) + 1e-6
    vectors = vectors - learning_rate * first_moment / (1 - 0.9**step) / denominator
    return vectors, first_moment, second_moment
