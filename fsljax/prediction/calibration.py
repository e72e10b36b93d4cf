"""Calibrates a classifier by cross-validation on its support set."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from scipy import special

from fsljax.classifiers.calibration import fit_temperature
from fsljax.inference.selection import ResolvedClassifier
from fsljax.prediction import unsure
from fsljax.prediction.cross_validation import HeldOutLogits, cross_validate
from fsljax.prediction.estimate import compute_effective_count, estimate_accuracy
from fsljax.prediction.support_set import SupportSet

# A label is a suspected error if another class is this many times as probable,
_LABEL_ERROR_ODDS = 18
# and if its own probability is below this fraction of `1 / way`. The second condition matters with many classes, where
# one of the other classes is often far more probable.
_LABEL_ERROR_UNIFORM_FRACTION = 0.25


class Fold(NamedTuple):
    """The features of the whole support set, from a backbone that was not trained on the `held_out` images."""

    features: Shaped[np.ndarray, "s ..."]
    held_out: Bool[np.ndarray, " s"]


class Calibration(NamedTuple):
    """The result of cross-validating a classifier.

    Attributes:
        temperature: The divisor of the logits.
        statistics: The similarities of the support images, which set the out-of-distribution threshold.
        cv_score: The result of `estimate_accuracy`, or None if the accuracy cannot be estimated.
        label_errors: The support index and the predicted class index of each suspected label error.
        loss: The class-balanced mean cross-entropy of the held-out images.
    """

    temperature: float
    statistics: unsure.SimilarityStatistics
    cv_score: dict[str, Any] | None = None
    label_errors: tuple[tuple[int, int], ...] = ()
    loss: float = np.inf


def make_frozen_folds(features: Shaped[np.ndarray, "s ..."]) -> list[Fold]:
    """Returns one fold that holds out all `features`, since a frozen backbone was trained on no support image."""
    return [Fold(features, np.ones(len(features), bool))]


def compute_fold_statistics(
    resolved: ResolvedClassifier, folds: Sequence[Fold], labels: Int[np.ndarray, " s"]
) -> unsure.SimilarityStatistics:
    """Computes the similarity statistics of the held-out images of all `folds`.

    Args:
        resolved: The classifier, which pools the features into vectors.
        folds: The support features, and the images that each fold holds out.
        labels: The class index of each support image.
    """
    similarities = []
    for fold in folds:
        vectors = resolved.classifier.pool(fold.features)
        similarities.append(unsure.compute_leave_one_out_similarities(vectors, labels)[fold.held_out])
    held_out_labels = np.concatenate([labels[fold.held_out] for fold in folds])
    return unsure.compute_similarity_statistics(np.concatenate(similarities), held_out_labels)


def calibrate_classifier(
    resolved: ResolvedClassifier,
    debiased: ResolvedClassifier | None,
    folds: Sequence[Fold],
    support: SupportSet,
    temperature_prior_std: float,
    classes: Sequence[Any] | None = None,
) -> Calibration:
    """Cross-validates a classifier on its support set.

    Args:
        resolved: The classifier that labels the queries.
        debiased: Its variant for unequal class sizes, if it has one. The variant then gives the accuracy estimate,
            since it can be fitted on all images but one.
        folds: The features to cross-validate on.
        support: The support set.
        temperature_prior_std: The standard deviation of the prior on the log temperature.
        classes: The class of each logit, if classes without a support image follow `support.classes`.

    Returns:
        The calibration. It has the default temperature and no estimate if the classifier is transductive, or if every
        class has at most one image.
    """
    if not support.classes:
        return Calibration(resolved.temperature, unsure.EMPTY_STATISTICS)
    statistics = compute_fold_statistics(resolved, folds, support.labels)
    # A transductive classifier needs a batch of queries, so a single held-out image cannot evaluate it.
    if resolved.classifier.transductive or np.bincount(support.labels).max() < 2:
        return Calibration(resolved.temperature, statistics)
    class_count = len(support.classes)

    def cross_validate_with_temperature(candidate: ResolvedClassifier) -> tuple[HeldOutLogits, float]:
        result = _cross_validate_folds(candidate, folds, support.labels, is_debiased=candidate == debiased)
        targets = support.labels[result.indices]
        weights = _compute_sample_weights(targets, class_count)
        return result, fit_temperature(result.logits, targets, candidate.temperature, temperature_prior_std, weights)

    held_out, temperature = cross_validate_with_temperature(debiased or resolved)
    probabilities = special.softmax(held_out.logits / temperature, axis=1)
    if debiased and debiased != resolved:
        _, temperature = cross_validate_with_temperature(resolved)

    labels = support.labels[held_out.indices]
    predicted = held_out.logits.argmax(axis=1)
    label_probabilities = probabilities[np.arange(len(labels)), labels]
    error_threshold = np.minimum(
        probabilities.max(axis=1) / _LABEL_ERROR_ODDS, _LABEL_ERROR_UNIFORM_FRACTION / probabilities.shape[1]
    )
    is_error = label_probabilities < error_threshold
    loss = np.average(-np.log(label_probabilities + 1e-6), weights=_compute_sample_weights(labels, class_count))
    return Calibration(
        temperature,
        statistics,
        cv_score=estimate_accuracy(predicted == labels, labels, classes or support.classes, held_out.method),
        label_errors=tuple(zip(held_out.indices[is_error].tolist(), predicted[is_error].tolist(), strict=True)),
        loss=float(loss),
    )


def _cross_validate_folds(
    resolved: ResolvedClassifier, folds: Sequence[Fold], labels: Int[np.ndarray, " s"], is_debiased: bool
) -> HeldOutLogits:
    results = [cross_validate(resolved.classifier, fold.features, labels, fold.held_out, is_debiased) for fold in folds]
    return HeldOutLogits(
        indices=np.concatenate([result.indices for result in results]),
        logits=np.concatenate([result.logits for result in results]),
        method=results[0].method if len(folds) == 1 else "held-out",
    )


def _compute_sample_weights(labels: Int[np.ndarray, " n"], class_count: int) -> Float[np.ndarray, " n"]:
    """Class-balanced weights. Their sum is the effective sample size times the fraction of classes in `labels`."""
    counts = np.bincount(labels)
    return compute_effective_count(counts) / class_count / counts[labels]
