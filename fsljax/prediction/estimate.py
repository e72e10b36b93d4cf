"""The class-balanced accuracy of held-out support images, with its confidence interval."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int
from scipy import special

from fsljax import migrations
from fsljax.errors import format_truncated_list

_Z = special.ndtri(0.975)  # the normal quantile of a two-sided 95% interval
_SEPARATIONS = np.linspace(0, 8, 161)  # between the true class's score and the others, in standard deviations


def compute_wilson_interval(correct_count: float, count: float) -> tuple[float, float]:
    """Returns the 95% Wilson score interval of the proportion `correct_count / count`, in per cent."""
    half_width = _Z * np.sqrt(correct_count * (count - correct_count) / count + _Z**2 / 4)
    bounds = (correct_count + _Z**2 / 2 + np.array([-half_width, half_width])) / (count + _Z**2)
    low, high = (100 * bounds.clip(0, 1)).tolist()
    return low, high


def compute_effective_count(counts: Int[np.ndarray, " way"]) -> float:
    """Returns Kish's effective sample size when every class with a positive count has the same total weight.

    For `k` such classes, it is `k^2 / sum(1 / counts)`.

    Args:
        counts: The number of images in each class.
    """
    sizes = counts[counts > 0]
    return float(len(sizes) ** 2 / np.sum(1 / sizes))


def scale_separation(accuracy: float, way: int, factor: float) -> float:
    """Returns the accuracy after the scores' signal-to-noise ratio has been multiplied by `factor`.

    With independent Gaussian scores, of which the true class's has mean `d`, the accuracy is `E[Phi(z + d)^(way - 1)]`
    over a standard normal `z`.

    Args:
        accuracy: From 0 to 1. A value of 1, or of at most `1 / way`, is returned unchanged.
        way: The number of classes.
        factor: The multiplier of `d`.
    """
    if not 1 / way < accuracy < 1:
        return accuracy
    nodes, weights = special.roots_hermitenorm(64)
    accuracies = special.ndtr(_SEPARATIONS[:, None] + nodes) ** (way - 1) @ weights / weights.sum()
    separation = np.interp(accuracy, accuracies, _SEPARATIONS)
    return float(np.interp(factor * separation, _SEPARATIONS, accuracies))


def estimate_accuracy(
    correct: Bool[np.ndarray, " n"], labels: Int[np.ndarray, " n"], classes: Sequence[Any], method: str
) -> dict[str, Any]:
    """Estimates the class-balanced accuracy, as the value of `leave_one_out` in `predict --json`.

    Args:
        correct: Whether each held-out image was classified correctly.
        labels: Their class indices.
        classes: The names of all classes, including those with no held-out image.
        method: The name of the cross-validation scheme.

    Returns:
        `accuracy` is the mean recall of the evaluated classes, corrected for the image that each fit lacked. `interval`
        is for the mean over all classes, and allows an unevaluated class any recall. All are in per cent.
    """
    counts = np.bincount(labels, minlength=len(classes))
    evaluated = counts > 0
    recalls = np.bincount(labels, correct, len(classes))[evaluated] / counts[evaluated]
    mean_recall = float(recalls.mean())
    sizes = counts[evaluated]
    # The results within a class are correlated: both images of a pair test the same difference.
    effective_count = compute_effective_count(np.maximum(sizes - 1, 1))
    low, high = compute_wilson_interval(mean_recall * effective_count, effective_count)

    # In many dimensions, the variance of the margin between two classes is mostly that of their means: 1 / n for each.
    gain = np.sqrt(np.mean(1 / sizes + 1 / np.maximum(sizes - 1, 1)) / np.mean(2 / sizes))
    accuracy = scale_separation(mean_recall, len(classes), gain)
    high = 100 * scale_separation(high / 100, len(classes), gain)
    coverage = float(evaluated.mean())
    return {
        "method": method,
        "accuracy": 100 * accuracy,
        "interval": [coverage * low, 100 - coverage * (100 - high)],
        "examples": len(labels),
        "unevaluated_classes": [classes[label] for label in np.flatnonzero(~evaluated).tolist()],
    }


def format_estimate(estimate: dict[str, Any]) -> str:
    """Formats `estimate`, a result of `estimate_accuracy` or a saved classifier's, as a log message."""
    estimate = migrations.upgrade_estimate(estimate)
    accuracy = f"{estimate['accuracy']:.0f}%"
    sample = f"{estimate['examples']} held-out support images"
    if estimate["interval"] is None:
        return f"Accuracy when the classifier was saved: {accuracy}, from {sample}."
    low, high = estimate["interval"]
    if estimate["unevaluated_classes"]:
        class_names = format_truncated_list([str(name) for name in estimate["unevaluated_classes"]], 20)
        return (
            f"Class-balanced accuracy is between {low:.0f}% and {high:.0f}% (95% interval). These classes cannot be "
            f"evaluated, since each has at most one distinct support image: {class_names}. "
            f"On the others it is {accuracy}, from {sample}."
        )
    return f"Estimated class-balanced accuracy: {accuracy} (95% interval {low:.0f} to {high:.0f}), from {sample}."
