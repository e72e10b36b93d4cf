"""Scores a classifier on a check set: images whose true labels are known."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from fsljax.datasets.names import match_class_names
from fsljax.errors import UserError, format_truncated_list
from fsljax.prediction.cache import EncodedFiles
from fsljax.prediction.duplicates import group_duplicates
from fsljax.prediction.estimate import compute_wilson_interval
from fsljax.prediction.predictor import Predictor
from fsljax.prediction.results import Prediction

# Check images are compared in chunks of at least this size, which keeps the work linear in their number.
_CHUNK_SIZE = 2000


def match_labels_to_classes(true_labels: Mapping[str, str], classes: Sequence[Any]) -> dict[str, str]:
    """Rewrites each label in the spelling of the class that it matches. Other labels are unchanged.

    Args:
        true_labels: The label of each check image, by path.
        classes: The classifier's classes.

    Raises:
        UserError: If no label matches a class.
    """
    class_names = [str(name) for name in classes]
    label_names = sorted(set(true_labels.values()))
    class_by_label = {label: match_class_names([label], class_names).get(label) for label in label_names}
    if not any(class_by_label.values()):
        raise UserError(
            f"The check set's labels are {format_truncated_list(label_names)}, but the classes are "
            f"{format_truncated_list(class_names)}. Use the same names in both."
        )
    return {path: class_by_label[label] or label for path, label in true_labels.items()}


def select_unseen_images(
    predictor: Predictor, encoded: EncodedFiles, true_labels: Mapping[str, str]
) -> tuple[list[int], dict[str, int]]:
    """Excludes the check images that duplicate a support image or an earlier check image, exactly or nearly.

    Args:
        predictor: The fitted predictor.
        encoded: The check images.
        true_labels: Their labels, by path.

    Returns:
        The sorted indices into `encoded` of the remaining images, and the numbers excluded: "examples" counts the
        duplicates of support images, and "copies" those of other check images.

    Raises:
        UserError: If no image remains.
    """
    support = predictor.support
    candidates, excluded_counts = _exclude_exact_duplicates(predictor, encoded, true_labels)
    selected_indices = []
    for chunk in np.array_split(candidates, max(1, len(candidates) // _CHUNK_SIZE)):
        label_names = [*map(str, support.label_names), *(true_labels[encoded.paths[index]] for index in chunk)]
        _, labels = np.unique(label_names, return_inverse=True)
        features = support.stack_with(encoded.features[chunk])
        # A larger class whose images all lie close together is more likely an easy class than one image.
        groups = group_duplicates(features, labels, max_whole_class_size=2)
        support_groups, check_groups = np.split(groups, [len(support.labels)])
        is_unseen = ~np.isin(check_groups, support_groups)
        _, first_indices = np.unique(check_groups[is_unseen], return_index=True)
        selected_indices += chunk[is_unseen][first_indices].tolist()
        excluded_counts["examples"] += int((~is_unseen).sum())
        excluded_counts["copies"] += int(is_unseen.sum()) - len(first_indices)
    if not selected_indices:
        raise UserError("Every image of the check set is also a support image. Use a check set of other images.")
    return sorted(selected_indices), excluded_counts


def score_predictions(predictions: Sequence[Prediction], true_labels: Mapping[str, str]) -> dict[str, Any]:
    """Computes the metrics of `score --json`.

    Args:
        predictions: One per check image.
        true_labels: The label of each check image, by path. An image whose label is not a class is out of distribution,
            and counts only under "strangers".

    Returns:
        The metrics. Rates are in per cent, or None if their denominator is zero.

    Raises:
        UserError: If every image is out of distribution.
    """
    classes = predictions[0].classes
    class_indices = {name: index for index, name in enumerate(classes)}
    in_distribution = [prediction for prediction in predictions if true_labels[prediction.path] in class_indices]
    out_of_distribution = [
        prediction for prediction in predictions if true_labels[prediction.path] not in class_indices
    ]
    if not in_distribution:
        raise UserError("No remaining check image is labelled with one of the classifier's classes. Add such images.")

    confusion = np.zeros((len(classes), len(classes)), int)
    for prediction in in_distribution:
        confusion[class_indices[true_labels[prediction.path]], class_indices[prediction.label]] += 1
    true_counts = confusion.sum(axis=1)
    recalls = confusion.diagonal()[true_counts > 0] / true_counts[true_counts > 0]
    low, high = compute_wilson_interval(confusion.trace(), len(in_distribution))
    return {
        "accuracy": _compute_percentage(int(confusion.trace()), len(in_distribution)),
        "balanced_accuracy": 100 * float(np.mean(recalls)),
        "ci95": (high - low) / 2,
        "interval": [low, high],
        "count": len(in_distribution),
        "classes": {name: _score_class(confusion, index) for index, name in enumerate(classes)},
        "confusion": confusion.tolist(),
        "mistakes": _list_mistakes(in_distribution, true_labels),
        "unsure": _compute_unsure_percentage(in_distribution),
        "strangers": {
            "labels": sorted({true_labels[prediction.path] for prediction in out_of_distribution}),
            "count": len(out_of_distribution),
            "unsure": _compute_unsure_percentage(out_of_distribution),
        },
    }


def _exclude_exact_duplicates(
    predictor: Predictor, encoded: EncodedFiles, true_labels: Mapping[str, str]
) -> tuple[Int[np.ndarray, " n"], dict[str, int]]:
    """Compares hashes, and so finds a support image under any label, and duplicates in different chunks."""
    support_content_hashes = set(predictor.contents)
    support_feature_hashes = {hash(row.tobytes()) for row in predictor.support.features}
    first_indices: dict[tuple[str, str], int] = {}
    excluded_counts = {"examples": 0, "copies": 0}
    for index, (path, content_hash) in enumerate(zip(encoded.paths, encoded.contents, strict=True)):
        key = (content_hash, true_labels[path])
        if content_hash in support_content_hashes or hash(encoded.features[index].tobytes()) in support_feature_hashes:
            excluded_counts["examples"] += 1
        elif key in first_indices:
            excluded_counts["copies"] += 1
        else:
            first_indices[key] = index
    return np.array(list(first_indices.values()), int), excluded_counts


def _score_class(confusion: Int[np.ndarray, "way way"], index: int) -> dict[str, Any]:
    correct_count = int(confusion[index, index])
    true_count = int(confusion[index].sum())
    predicted_count = int(confusion[:, index].sum())
    return {
        "count": true_count,
        "precision": _compute_percentage(correct_count, predicted_count),
        "recall": _compute_percentage(correct_count, true_count),
    }


def _list_mistakes(predictions: Sequence[Prediction], true_labels: Mapping[str, str]) -> list[dict[str, Any]]:
    """Returns the misclassified images, the most confident first."""
    mistakes = [prediction for prediction in predictions if prediction.label != true_labels[prediction.path]]
    return [
        {
            "path": mistake.path,
            "truth": true_labels[mistake.path],
            "label": mistake.label,
            "probability": mistake.probability,
            "unsure": mistake.unsure,
        }
        for mistake in sorted(mistakes, key=lambda mistake: -mistake.probability)
    ]


def _compute_unsure_percentage(predictions: Sequence[Prediction]) -> float | None:
    return _compute_percentage(sum(prediction.unsure for prediction in predictions), len(predictions))


def _compute_percentage(count: int, total: int) -> float | None:
    return 100 * count / total if total else None
