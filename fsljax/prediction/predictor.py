"""A classifier fitted to a support set: the core of `predict`, `score`, `review` and `FewShotClassifier`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Float, Shaped
from scipy import special

from fsljax.classifiers.base import State
from fsljax.classifiers.fusion import FusionWeights
from fsljax.datasets.tasks import MAX_IMAGE_COUNT
from fsljax.errors import UserError
from fsljax.images.decode import ImageSource
from fsljax.inference import selection
from fsljax.inference.embedding import check_all_readable
from fsljax.model import Model
from fsljax.prediction import unsure
from fsljax.prediction.cache import encode_files
from fsljax.prediction.calibration import Calibration, calibrate_classifier, make_frozen_folds
from fsljax.prediction.cross_validation import pad_support
from fsljax.prediction.ensemble import Ensemble, compute_features
from fsljax.prediction.results import Predictions
from fsljax.prediction.support_set import SupportSet, check_labels

# The standard deviation of the prior on the log temperature. The best temperatures of easy and hard data sets differ by
# a factor of three.
_TEMPERATURE_PRIOR_STD = 0.6
# Fine-tuning is likely to help from this many images per class, and below this accuracy in per cent.
_MIN_FINETUNING_SHOTS = 4
_MAX_FINETUNING_ACCURACY = 90


def resolve_classifiers(
    model: Model | Ensemble, classifier: str, features: str | None, support: SupportSet, debiased: bool
) -> tuple[selection.ResolvedClassifier, selection.ResolvedClassifier | None]:
    """Resolves a classifier's name for a support set.

    Args:
        model: The model whose features are classified.
        classifier: The name, with optional hyperparameters.
        features: The feature kind, or None for the classifier's default.
        support: The support set, whose shot count selects the tuned classifier.
        debiased: Whether to label the queries with the variant for unequal class sizes.

    Returns:
        The classifier that labels the queries, and the variant for unequal class sizes, or None if there is none.
    """
    resolved = model.resolve_classifier(classifier, max(support.shots, 1), features)
    debiased_variant = selection.get_debiased_classifier(classifier, resolved)
    if isinstance(model, Ensemble):
        resolved = model.fuse_classifier(resolved, support.classes)
        debiased_variant = debiased_variant and model.fuse_classifier(debiased_variant, support.classes)
    if debiased and debiased_variant:
        return debiased_variant, debiased_variant
    return resolved, debiased_variant


def get_declared_classes(model: Model | Ensemble) -> list[Any]:
    """Returns the classes of `model` that need no support image."""
    return list(model.descriptions) if isinstance(model, Ensemble) else []


def _list_classes(model: Model | Ensemble, support: SupportSet) -> list[Any]:
    return model.list_classes(support.classes) if isinstance(model, Ensemble) else support.classes


@dataclasses.dataclass(frozen=True, eq=False)
class Predictor:
    """A fitted and calibrated classifier with its model.

    Attributes:
        model: The model that computes the features, or an ensemble, which also holds the class names.
        classifier: The classifier's name, with optional hyperparameters.
        support: The support set. It may be empty if the ensemble declares classes.
        calibration: The temperature, the accuracy estimate and the out-of-distribution statistics.
        features: The feature kind, or None for the classifier's default.
        contents: The content hashes of the support files, if they are known.
        finetuned: Whether `model` was fine-tuned on the support set.
        level: The level at which a query is flagged as unsure, from 0 to 1.
        debiased: Whether it predicts with the classifier's variant for unequal class sizes.
    """

    model: Model | Ensemble
    classifier: str
    support: SupportSet
    calibration: Calibration
    features: str | None = None
    contents: tuple[str, ...] = ()
    finetuned: bool = False
    level: float = unsure.DEFAULT_LEVEL
    debiased: bool = False

    @classmethod
    def fit(
        cls, model: Model | Ensemble, support: SupportSet, classifier: str = "tuned", features: str | None = None
    ) -> Self:
        """Fits a classifier, and calibrates it by cross-validation.

        Args:
            model: The model that computed the support features.
            support: The support set.
            classifier: The classifier's name, with optional hyperparameters.
            features: The feature kind, or None for the classifier's default.
        """
        debiased = not support.has_equal_counts
        resolved, debiased_variant = resolve_classifiers(model, classifier, features, support, debiased)
        folds = make_frozen_folds(support.features)
        classes = _list_classes(model, support)
        calibration = calibrate_classifier(resolved, debiased_variant, folds, support, _TEMPERATURE_PRIOR_STD, classes)
        return cls(model, classifier, support, calibration, features, debiased=debiased)

    @classmethod
    def from_files(
        cls, model: Model | Ensemble, paths: Sequence[str], names: Sequence[str], classifier: str, features: str | None
    ) -> Self:
        """Encodes image files through the feature cache, and calls `fit`.

        Args:
            model: The model that computes the features.
            paths: The support images.
            names: The label of each image.
            classifier: The classifier's name, with optional hyperparameters.
            features: The feature kind, or None for the classifier's default.

        Raises:
            UserError: If a file is unreadable, or `check_labels` rejects `names`.
        """
        declared_classes = get_declared_classes(model)
        check_labels(names, len(paths), declared_classes=declared_classes)
        kind = model.resolve_classifier(classifier, features=features).features
        encoded = encode_files(model, kind, paths)
        check_all_readable(encoded.errors)
        support = SupportSet.from_features(encoded.features, names, declared_classes)
        predictor = cls.fit(model, support, classifier, features)
        return dataclasses.replace(predictor, contents=tuple(encoded.contents))

    def refit(self, support: SupportSet, calibrate: bool = True) -> Self:
        """Returns a copy that is fitted to another support set.

        Args:
            support: The new support set.
            calibrate: Whether to cross-validate again. Otherwise the calibration is kept, without its accuracy
                estimate. A fine-tuned model is never cross-validated again, since it was trained on its support set.
        """
        refitted = dataclasses.replace(self, support=support, debiased=not support.has_equal_counts)
        if calibrate and not self.finetuned:
            calibration = self.fit(self.model, support, self.classifier, self.features).calibration
        else:
            temperature = self.calibration.temperature * refitted.resolved.temperature / self.resolved.temperature
            calibration = Calibration(temperature, self.calibration.statistics)
        return dataclasses.replace(refitted, calibration=calibration)

    def with_unsure_level(self, level: float) -> Self:
        """Returns a predictor that flags queries as unsure at `level`, from 0 to 1."""
        unsure.check_level(level)
        return self if level == self.level else dataclasses.replace(self, level=level)

    @property
    def classes(self) -> list[Any]:
        """The sorted labels of the classes with support images, followed by those of the classes without."""
        return _list_classes(self.model, self.support)

    @property
    def fusion_weights(self) -> FusionWeights | None:
        """The weights of the models and of the class names, or None for a single model without names."""
        return self.state[0] if isinstance(self.model, Ensemble) else None

    @property
    def cv_score(self) -> dict[str, Any] | None:
        """The cross-validated accuracy, as `estimate_accuracy` returns it, or None if there is no estimate."""
        return self.calibration.cv_score

    @property
    def suspected_label_errors(self) -> dict[int, Any]:
        """The predicted class of each support image that appears mislabelled, by its index among the input images."""
        source_indices = self.support.source_indices
        by_medoid = {source_indices[index]: self.classes[label] for index, label in self.calibration.label_errors}
        return {index: by_medoid[medoid] for index, medoid in enumerate(self.support.medoids) if medoid in by_medoid}

    @property
    def finetuning_may_help(self) -> bool:
        """Whether the estimated accuracy is low, and the support set is large enough to train on."""
        if self.finetuned or self.cv_score is None or isinstance(self.model, Ensemble):
            return False
        median_shots = float(np.median(np.bincount(self.support.labels)))
        return self.cv_score["accuracy"] < _MAX_FINETUNING_ACCURACY and median_shots >= _MIN_FINETUNING_SHOTS

    @property
    def resolved(self) -> selection.ResolvedClassifier:
        """The classifier that labels the queries, with its feature kind and default temperature."""
        return resolve_classifiers(self.model, self.classifier, self.features, self.support, self.debiased)[0]

    @functools.cached_property
    def state(self) -> State:
        """The classifier's state after adapting to the support set. It is on the host, so that it can be pickled."""
        classifier = self.resolved.classifier
        features, targets = pad_support(classifier, self.support.features, self.support.labels)
        return jax.device_get(classifier.adapt(features, targets))

    @functools.cached_property
    def class_means(self) -> Float[np.ndarray, "way d"]:
        """The mean of each class's L2-normalised support vectors."""
        return unsure.compute_class_means(self.resolved.classifier.pool(self.support.features), self.support.labels)

    @property
    def balance_warning(self) -> str | None:
        """A warning if the classifier assumes class-balanced queries, and otherwise None."""
        name = selection.parse_classifier(self.classifier)[0]
        if not name.endswith("balanced"):
            return None
        return (
            f"The classifier {self.classifier} assumes that every class has equally many query images, and mislabels "
            "images to enforce that. If the queries may be imbalanced, use tuned or smoothed_ridge."
        )

    def check_query_count(self, query_count: int) -> None:
        """Raises UserError if a transductive classifier cannot take `query_count` queries with its support set."""
        image_count = query_count + len(self.support.labels)
        if self.resolved.classifier.transductive and image_count > MAX_IMAGE_COUNT:
            raise UserError(
                f"The transductive classifier {self.classifier} takes at most {MAX_IMAGE_COUNT:,} support and query "
                f"images, but got {image_count:,}. Use an inductive classifier."
            )

    def encode(self, images: Sequence[ImageSource]) -> Shaped[np.ndarray, "n ..."]:
        """Computes the features of `images` that `predict` takes."""
        return compute_features(self.model, self.resolved.features, images)

    def predict(self, queries: Shaped[np.ndarray, "q ..."]) -> Predictions:
        """Returns the probabilities and unsure reasons of `queries`, features of the kind `resolved.features`."""
        classifier = self.resolved.classifier
        logits = selection.predict_in_chunks(classifier, self.state, queries)
        probabilities = special.softmax(logits.astype(np.float64) / self.calibration.temperature, axis=1)
        similarities = np.full(len(queries), np.inf)
        if self.support.classes:
            nearest = unsure.compute_similarities(self.class_means, classifier.pool(queries)).max(axis=1)
            # A query of a class without support images is not expected to resemble any support image.
            similarities = np.where(logits.argmax(axis=1) < len(self.support.classes), nearest, np.inf)
        reasons = unsure.compute_unsure_reasons(probabilities, similarities, self.calibration.statistics, self.level)
        return Predictions(self.classes, probabilities, reasons)
