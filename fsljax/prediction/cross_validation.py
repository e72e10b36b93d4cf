"""Scores each support image with a classifier that was fitted without it."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from fsljax import console
from fsljax.classifiers import Classifier
from fsljax.inference.embedding import pad_rows
from fsljax.inference.selection import predict_in_chunks

_MAX_LEAVE_ONE_OUT_COUNT = 300
_MAX_ENSEMBLE_LEAVE_ONE_OUT_COUNT = 120  # each fit costs more, since an ensemble's features are not projected
_FOLD_COUNT = 10
_MIN_PADDING_MULTIPLE = 32


class HeldOutLogits(NamedTuple):
    """The result of `cross_validate`. It omits each image that is the only one of its class."""

    indices: Int[np.ndarray, " n"]  # into the support set
    logits: Float[np.ndarray, "n way"]
    method: str  # "leave-one-out", or such as "10-fold"


def cross_validate(
    classifier: Classifier,
    features: Shaped[np.ndarray, "s ..."],
    labels: Int[np.ndarray, " s"],
    evaluated: Bool[np.ndarray, " s"],
    is_debiased: bool,
) -> HeldOutLogits:
    """Computes the held-out logits of support images.

    Args:
        classifier: An inductive classifier.
        features: The support features.
        labels: Their class indices.
        evaluated: The mask of the images to hold out. The others are in every fit.
        is_debiased: Whether `classifier` corrects for unequal class sizes. Leaving out one image makes its class the
            smallest, which only such a classifier tolerates. For any other, a fold holds out images of every class.
    """
    max_count = _MAX_LEAVE_ONE_OUT_COUNT if features.ndim == 2 else _MAX_ENSEMBLE_LEAVE_ONE_OUT_COUNT
    leave_one_out = is_debiased and len(features) <= max_count
    folds = _assign_folds(labels, evaluated, is_debiased, leave_one_out)
    rows, targets = pad_support(classifier, features, labels)
    if leave_one_out and rows.ndim == 2 and len(rows) < rows.shape[1]:
        # The debiased classifier depends only on inner products, which coordinates in the rows' span preserve.
        rows = np.transpose(np.linalg.qr(rows.T, mode="r"))
    device_rows = jax.device_put(rows)

    logits = []
    with console.show_progress("Cross-validating", len(folds), "fits") as advance:
        for fold_indices in folds:
            # Held-out images only lose their labels, so that one compiled program serves every fold.
            masked_targets = targets.copy()
            masked_targets[fold_indices] = 0
            state = classifier.adapt(device_rows, masked_targets)
            logits.append(predict_in_chunks(classifier, state, rows[fold_indices]))
            advance(1)
    method = "leave-one-out" if leave_one_out else f"{len(folds)}-fold"
    return HeldOutLogits(np.concatenate(folds), np.concatenate(logits), method)


def pad_support(
    classifier: Classifier, features: Shaped[np.ndarray, "s ..."], labels: Int[np.ndarray, " s"]
) -> tuple[Shaped[np.ndarray, "padded ..."], Float[np.ndarray, "padded way"]]:
    """Pads a support set with unlabelled rows, so that adding one image seldom triggers a recompilation.

    Args:
        classifier: The classifier to adapt. A transductive or pairwise one gets no padding.
        features: The support features.
        labels: Their class indices.

    Returns:
        The features and the one-hot labels, which are zero in the padding.
    """
    if classifier.transductive or classifier.pairwise:
        multiple = 1
    else:
        next_power_of_two = 2 ** len(labels).bit_length()
        multiple = max(_MIN_PADDING_MULTIPLE, next_power_of_two // 8)
    row_count = len(labels) + (-len(labels) % multiple)
    one_hot = (labels[:, None] == np.arange(labels.max(initial=-1) + 1)).astype(np.float32)
    return pad_rows(features, row_count), pad_rows(one_hot, row_count)


def _assign_folds(
    labels: Int[np.ndarray, " s"], evaluated: Bool[np.ndarray, " s"], is_debiased: bool, leave_one_out: bool
) -> list[Int[np.ndarray, " _"]]:
    """Returns the indices that each fold holds out."""
    is_eligible = evaluated & (np.bincount(labels)[labels] > 1)
    order = labels.argsort(kind="stable")
    indices = order[is_eligible[order]]
    ranks = np.arange(len(indices))
    if not is_debiased:
        ranks -= np.searchsorted(labels[indices], labels[indices])  # the rank within the class
    fold_ids = ranks if leave_one_out else ranks % _FOLD_COUNT
    return [indices[fold_ids == fold_id] for fold_id in range(fold_ids.max() + 1)]
