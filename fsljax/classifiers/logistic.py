"""Multinomial logistic regression, the test-time classifier of RFS (Tian and others, 2020)."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fsljax.classifiers.episode import Features, Labels, Positive
from fsljax.classifiers.linear import Biases, Weights, make_design

# The step count follows the support size, which bounds the curvature. Beyond this size, the bound is so loose that
# more steps are unnecessary.
_MAX_CURVATURE_BOUND = 2000


def fit(support: Features, labels: Labels, penalty: Positive = 0.1) -> tuple[Weights, Biases]:
    """Minimize `sum_i w_i CE(W x_i + b, y_i) + penalty * |W|^2 / 2` by Nesterov's accelerated gradient descent.

    The features `x_i` are L2-normalized, and the sample weights `w_i` give every class the same total weight.

    Args:
        support: Support features.
        labels: One-hot support labels.
        penalty: The coefficient of the L2 penalty. It equals `1 / C` in scikit-learn.

    Returns:
        The weights `W` and biases `b` that `linear.compute_logits` takes.
    """
    design = make_design(support, labels)
    x, mean, sample_weights = design
    # `coefficients @ basis` gives the support logits.
    if design.use_dual:
        basis = x @ x.T
        weighted_gram = jnp.sqrt(sample_weights) * basis * jnp.sqrt(sample_weights.T)
    else:
        basis = x.T
        weighted_gram = x.T @ (sample_weights * x)
    # The curvature of cross-entropy is at most 1/2, and the Frobenius norm bounds the largest eigenvalue.
    curvature = jnp.linalg.norm(weighted_gram) / 2 + penalty
    momentum = (1 - jnp.sqrt(penalty / curvature)) / (1 + jnp.sqrt(penalty / curvature))

    def apply_step(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        params, previous_params = state  # one row per class: its coefficients, then its bias
        lookahead = params + momentum * (params - previous_params)
        coefficients = lookahead[:, :-1]
        probabilities = jax.nn.softmax(coefficients @ basis + lookahead[:, -1:], axis=0)
        residuals = sample_weights.T * (probabilities - labels.T)
        loss_gradient = residuals if design.use_dual else residuals @ x
        coefficient_step = (loss_gradient + penalty * coefficients) / curvature
        bias_step = 2 * residuals.sum(axis=1, keepdims=True) / sample_weights.sum()
        return lookahead - jnp.concatenate([coefficient_step, bias_step], axis=1), params

    initial_params = jnp.zeros((labels.shape[1], len(basis) + 1))
    step_count = 20 + math.ceil(3 * math.sqrt(min(len(x), _MAX_CURVATURE_BOUND) / penalty))
    params, _ = jax.lax.fori_loop(0, step_count, apply_step, (initial_params, initial_params))
    weights = params[:, :-1] @ x if design.use_dual else params[:, :-1]
    return weights, params[:, -1] - weights @ mean
