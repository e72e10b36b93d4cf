"""Ridge regression onto one-hot labels (Bertinetto and others, 2019)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax import devices
from fsljax.classifiers.episode import Features, Labels, Positive
from fsljax.classifiers.linear import Biases, Weights, make_design


def fit(support: Features, labels: Labels, penalty: Positive = 0.5) -> tuple[Weights, Biases]:
    """Minimize `sum_i w_i |W x_i + b - y_i|^2 + penalty * |W|^2` in closed form.

    The features `x_i` are L2-normalized, and the sample weights `w_i` give every class the same total weight.

    Args:
        support: Support features.
        labels: One-hot support labels.
        penalty: The coefficient of the L2 penalty. It equals `alpha` in scikit-learn.

    Returns:
        The weights `W` and biases `b` that `linear.compute_logits` takes.
    """
    design = make_design(support, labels)
    x, mean, sample_weights = design
    label_mean = (sample_weights * labels).sum(axis=0) / sample_weights.sum()
    targets = labels - label_mean
    if design.use_dual:
        sqrt_weights = jnp.sqrt(sample_weights)
        matrix = sqrt_weights * (x @ x.T) * sqrt_weights.T + penalty * jnp.eye(len(x))
        dual_coefficients = sqrt_weights * solve_positive_definite(matrix, sqrt_weights * targets)
        weights = dual_coefficients.T @ x
    else:
        weighted_transpose = (sample_weights * x).T
        matrix = weighted_transpose @ x + penalty * jnp.eye(len(mean))
        weights = solve_positive_definite(matrix, weighted_transpose @ targets).T
    return weights, label_mean - weights @ mean


def solve_positive_definite(matrix: Float[Array, "m m"], targets: Float[Array, "m way"]) -> Float[Array, "m way"]:
    """Solve `matrix @ x = targets` for `x`, where `matrix` is symmetric and positive definite."""
    if devices.is_cpu_backend() and devices.get_mesh().size > 1:
        # Batched LAPACK solves block on the thread pool that CPU devices share, which can deadlock.
        solution, _ = jax.scipy.sparse.linalg.cg(matrix, targets, tol=1e-6)
        return solution
    return jax.scipy.linalg.solve(matrix, targets)
