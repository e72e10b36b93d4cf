"""Temperature scaling (Guo and others, 2017), which calibrates the probabilities of a classifier."""

import math

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, special

_MAX_LOG_RATIO = math.log(30)  # the search stays within a factor of 30 of the prior's median


def fit_temperature(
    logits: Float[np.ndarray, "n way"],
    labels: Int[np.ndarray, " n"],
    prior_median: float,
    prior_std: float = 1.0,
    weights: Float[np.ndarray, " n"] | float = 1.0,
) -> float:
    """Estimate the temperature `T` by maximum a posteriori, with a normal prior on `log(T)`.

    This minimizes `sum_i w_i CE(logits_i / T, y_i) + (log(T / prior_median) / prior_std)^2 / 2`. Without the prior, a
    few samples that are all classified correctly would drive `T` to zero.

    Args:
        logits: Uncalibrated logits of held-out samples.
        labels: The true class index `y_i` of each sample.
        prior_median: The prior's median of `T`.
        prior_std: The prior's standard deviation of `log(T)`.
        weights: The weight `w_i` of each sample's log-likelihood.

    Returns:
        The temperature by which to divide logits.
    """

    def compute_loss(log_ratio: float) -> float:
        temperature = prior_median * math.exp(log_ratio)
        log_probabilities = special.log_softmax(logits.astype(np.float64) / temperature, axis=1)
        log_likelihood = (weights * log_probabilities[np.arange(len(labels)), labels]).sum()
        return -log_likelihood + 0.5 * (log_ratio / prior_std) ** 2

    result = optimize.minimize_scalar(compute_loss, bounds=(-_MAX_LOG_RATIO, _MAX_LOG_RATIO), options={"xatol": 1e-3})
    return prior_median * math.exp(result.x)
