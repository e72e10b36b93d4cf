"""The support set: the features and labels of a user's labelled images."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int, Shaped

from fsljax.datasets.tasks import MAX_IMAGE_COUNT
from fsljax.errors import UserError, format_truncated_list
from fsljax.prediction.duplicates import group_duplicates


class SupportSet(NamedTuple):
    """A support set without near duplicates.

    Attributes:
        classes: The sorted labels of the classes that have an image.
        features: One row per retained image.
        labels: The index into `classes` of each retained image.
        medoids: For each input image, the index of the input image that represents it.
    """

    classes: list[Any]
    features: Shaped[np.ndarray, "s ..."]
    labels: Int[np.ndarray, " s"]
    medoids: Int[np.ndarray, " n"]

    @classmethod
    def from_features(
        cls, features: Shaped[np.ndarray, "n ..."], names: Sequence[Any], declared_classes: Collection[Any] = ()
    ) -> Self:
        """Retains one image of each group of near duplicates, which would otherwise leak in cross-validation.

        Args:
            features: One row per input image.
            names: The label of each input image.
            declared_classes: Classes that need no image, since their names are known. The set may then be empty.

        Raises:
            UserError: If `check_labels` rejects `names`.
        """
        check_labels(names, len(features), declared_classes=declared_classes)
        if not len(features):
            return cls([], features, np.zeros(0, int), np.zeros(0, int))
        classes, labels = np.unique(np.asarray(names), return_inverse=True)
        medoids = group_duplicates(features, labels)
        indices = np.unique(medoids)
        return cls(classes.tolist(), features[indices], labels[indices], medoids)

    def stack_with(self, features: Shaped[np.ndarray, "n ..."]) -> Shaped[np.ndarray, "_ ..."]:
        """Returns the support features followed by `features`. Those of an empty set have no known shape."""
        return np.concatenate([self.features, features]) if self.classes else features

    @property
    def source_indices(self) -> Int[np.ndarray, " s"]:
        """The index of each retained image among the input images."""
        return np.unique(self.medoids)

    @property
    def has_equal_counts(self) -> bool:
        """Whether every class has the same number of images."""
        return len(set(np.bincount(self.labels).tolist())) <= 1

    @property
    def shots(self) -> float:
        """The mean number of images per class."""
        return len(self.labels) / max(len(self.classes), 1)

    @property
    def label_names(self) -> list[Any]:
        """The label of each retained image."""
        return [self.classes[label] for label in self.labels]


def check_labels(
    labels: Sequence[Any], image_count: int, min_class_count: int = 2, declared_classes: Collection[Any] = ()
) -> None:
    """Checks the labels of a support set.

    Args:
        labels: The label of each image.
        image_count: The number of images.
        min_class_count: The minimum number of distinct labels.
        declared_classes: Classes that count towards `min_class_count` without an image.

    Raises:
        UserError: If a label is missing, the lengths differ, or there are too few classes or too many images.
    """
    flat_labels = np.asarray(labels, object).ravel()
    missing_indices = [str(index) for index, label in enumerate(flat_labels) if _is_missing(label)]
    if missing_indices:
        raise UserError(
            f"The labels at indices {format_truncated_list(missing_indices)} are missing. "
            "Label those images, or remove them."
        )
    if np.shape(labels) != (image_count,):
        raise UserError(f"Got {image_count} images but labels of shape {np.shape(labels)}. Give one label per image.")
    class_count = len({*np.unique(np.asarray(labels)).tolist(), *declared_classes})
    if class_count < min_class_count or image_count > MAX_IMAGE_COUNT:
        raise UserError(
            f"A support set must have at least 2 classes and at most {MAX_IMAGE_COUNT:,} images, "
            f"but this one has {class_count} class(es) and {image_count:,} images."
        )


def _is_missing(label: Any) -> bool:
    """Whether `label` is None, or is NaN, `pandas.NaT` or `pandas.NA`, none of which compares equal to itself."""
    equals_itself = label == label
    return label is None or not (isinstance(equals_itself, bool | np.bool_) and equals_itself)
