"""Few-shot classification as a scikit-learn estimator."""

import warnings
from collections.abc import Sequence, Sized
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Shaped
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from fsljax.errors import UserError, format_truncated_list
from fsljax.files import PathLike
from fsljax.images.decode import ImageSource
from fsljax.inference.embedding import to_image_list
from fsljax.model import Model
from fsljax.prediction import classifier_file
from fsljax.prediction.class_names import ClassNames, Descriptions, match_descriptions, parse_class_names
from fsljax.prediction.ensemble import Ensemble, ModelSource, compute_features, list_members, load_models
from fsljax.prediction.finetuning import finetune_predictor
from fsljax.prediction.predictor import Predictor, get_declared_classes
from fsljax.prediction.results import Predictions
from fsljax.prediction.support_set import SupportSet, check_labels
from fsljax.prediction.unsure import DEFAULT_LEVEL


class _FinetunedModel(Model):
    """The model of a loaded, fine-tuned classifier. The type survives `clone`, so that a clone rejects `fit` too."""


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Classifies images from a few labelled images of each class.

    Every `X` is a sequence of images: paths, open binary files, PIL images, or uint8 arrays with channels last.

    Args:
        model: A `Model` or anything that `fsljax.load` takes, or a list of them for an ensemble. The default is
            DINOv2-small, or SigLIP with `class_names`.
        classifier: A classifier's name, with optional hyperparameters as in `ridge_regression:penalty=0.1`. "tuned" is
            the one that tuning selected for the model, or the default for a model that was never tuned.
        finetune: Whether `fit` fine-tunes the model on the support set.
        features: The feature kind, "pooled" or "tuned". The default depends on `classifier`.
        size: The input resolution in pixels. The default is the model's own.
        precision: "auto", "float32", "bfloat16" or "int8".
        unsure_level: From 0 to 1; a higher level flags more images as unsure. It may be changed after fitting.
        class_names: Classes that need no support image: a list of names, or a dict from label to description. With
            integer labels, name `i` of a list describes label `i`. A model must read text.

    Attributes:
        classes_: The sorted labels, in the column order of `predict_proba`.
        leave_one_out_: The estimated class-balanced accuracy, from 0 to 1, or None if it cannot be estimated.
        estimate_: The same in per cent with its interval, as `leave_one_out` in `predict --json`.
    """

    declared_classes_: np.ndarray | None
    _pending: tuple[list[ImageSource], list[Any]]  # the images and labels that `partial_fit` has buffered

    def __init__(
        self,
        model: ModelSource | Ensemble | Sequence[ModelSource] | None = None,
        classifier: str = "tuned",
        finetune: bool = False,
        *,
        features: str | None = None,
        size: int | None = None,
        precision: str = "auto",
        unsure_level: float = DEFAULT_LEVEL,
        class_names: ClassNames | None = None,
    ) -> None:
        self.model = model
        self.classifier = classifier
        self.finetune = finetune
        self.features = features
        self.size = size
        self.precision = precision
        self.unsure_level = unsure_level
        self.class_names = class_names

    def fit(self, X: Sequence[ImageSource] | None = None, y: Sequence[Any] | None = None) -> Self:
        """Fits and calibrates the classifier.

        Args:
            X: The support images. With `class_names`, there may be none.
            y: Their labels. There must be at least two classes, including those of `class_names`.

        Raises:
            UserError: If an image or a label is invalid, or the model is that of a loaded, fine-tuned classifier.
        """
        labels = [] if y is None else y
        is_zero_shot = self.class_names is not None and (X is None or (isinstance(X, Sized) and not len(X)))
        images = [] if is_zero_shot else to_image_list([] if X is None else X)
        check_labels(labels, len(images), min_class_count=2 if self.class_names is None else 0)
        model = self._load_models(labels)
        if any(isinstance(member, _FinetunedModel) for member in list_members(model)):
            raise UserError(
                "This model was fine-tuned on a saved classifier's support set, so fitting or cross-validating it "
                "again would overstate its accuracy. Add images with partial_fit, or pass the base model as `model`."
            )
        kind = model.resolve_classifier(self.classifier, features=self.features).features
        features = compute_features(model, kind, images) if images else np.zeros(0, np.float32)
        support = SupportSet.from_features(features, labels, get_declared_classes(model))
        predictor = Predictor.fit(model, support, self.classifier, self.features)
        if predictor.balance_warning:
            warnings.warn(predictor.balance_warning, stacklevel=2)
        self._pending = ([], [])
        self.declared_classes_ = None
        if self.finetune:
            predictor = finetune_predictor(predictor, images)
        self._set_predictor(predictor)
        return self

    def partial_fit(self, X: Sequence[ImageSource], y: Sequence[Any], classes: Sequence[Any] | None = None) -> Self:
        """Adds support images of existing or new classes. Only they are encoded, and nothing is fine-tuned again.

        Args:
            X: The new images.
            y: Their labels.
            classes: Every label that may occur. If given, `classes_` and `predict_proba` cover all of them, with
                probability zero for those that have no image yet, and `y` may hold a single class.

        Raises:
            UserError: If `classes` differs from an earlier call's, or lacks a label.
        """
        is_fitted = hasattr(self, "predictor_")
        fitted_classes = self.predictor_.classes if is_fitted else list(self._parse_descriptions(y))
        declared_classes = self._resolve_declared_classes(classes, [*fitted_classes, *y])
        images = to_image_list(X)
        check_labels(y, len(images), min_class_count=1)
        if is_fitted:
            self._extend_support(images, y)
        else:
            self._fit_or_buffer(images, y, may_buffer=declared_classes is not None and self.class_names is None)
        self.declared_classes_ = declared_classes
        if declared_classes is not None:
            self.classes_ = declared_classes
        return self

    def classify(self, X: Sequence[ImageSource]) -> Predictions:
        """Returns `labels`, `probabilities`, `unsure` and its `reasons`, from one pass over the images `X`."""
        predictor = self._get_predictor()
        images = to_image_list(X)
        predictor.check_query_count(len(images))
        predictions = predictor.predict(predictor.encode(images))
        probabilities = np.zeros((len(images), len(self.classes_)))
        probabilities[:, np.searchsorted(self.classes_, predictions.classes)] = predictions.probabilities
        return Predictions(self.classes_.tolist(), probabilities, predictions.reasons)

    def predict(self, X: Sequence[ImageSource]) -> Shaped[np.ndarray, " n"]:
        """Returns the most probable label of each image in `X`."""
        return self.classify(X).labels

    def predict_proba(self, X: Sequence[ImageSource]) -> Float[np.ndarray, "n classes"]:
        """Returns the class probabilities of each image in `X`, in the order of `classes_`."""
        return self.classify(X).probabilities

    def unsure(self, X: Sequence[ImageSource]) -> Bool[np.ndarray, " n"]:
        """Returns the mask of the images in `X` that are out of distribution, or nearly tied between two classes."""
        return self.classify(X).unsure

    def save(self, path: PathLike) -> None:
        """Writes the classifier and its model's weights to the file `path`, which `predict --support` also takes."""
        classifier_file.save_classifier(self._get_predictor(), path)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Reads the fitted classifier that `save` or `predict --save` wrote to `path`."""
        predictor = classifier_file.load_classifier(path)
        model = predictor.model
        if predictor.finetuned and isinstance(model, Model):
            model = _FinetunedModel(**model.__getstate__())
        estimator = cls(
            model,
            predictor.classifier,
            predictor.finetuned,
            features=predictor.features,
            unsure_level=predictor.level,
            class_names=(model.descriptions or None) if isinstance(model, Ensemble) else None,
        )
        estimator._set_predictor(predictor)
        return estimator

    def _parse_descriptions(self, labels: Sequence[Any]) -> Descriptions:
        if self.class_names is None:
            return {}
        return match_descriptions(parse_class_names(self.class_names, labels), labels)

    def _load_models(self, labels: Sequence[Any]) -> Model | Ensemble:
        sources: Any = self.model
        if not isinstance(sources, list | tuple):
            sources = [] if sources is None else [sources]
        return load_models(sources, self.size, self.precision, self._parse_descriptions(labels), self.finetune)

    def _resolve_declared_classes(self, classes: Sequence[Any] | None, labels: Sequence[Any]) -> np.ndarray | None:
        """Returns the `classes` of this or an earlier `partial_fit` call, and checks that they cover `labels`."""
        declared = getattr(self, "declared_classes_", None)
        if classes is not None:
            if declared is not None and not np.array_equal(np.unique(classes), declared):
                raise UserError(f"classes={list(classes)} differs from {declared.tolist()}, given in an earlier call.")
            declared = np.unique(classes)
        if declared is None:
            return None
        if undeclared := set(labels) - set(declared.tolist()):
            names = format_truncated_list(sorted(map(str, undeclared)))
            raise UserError(f"The labels {names} are not in classes={declared.tolist()}.")
        return declared

    def _fit_or_buffer(self, images: list[ImageSource], labels: Sequence[Any], may_buffer: bool) -> None:
        """With `may_buffer`, fitting is deferred until two classes have images."""
        pending_images, pending_labels = getattr(self, "_pending", ([], []))
        all_images = [*pending_images, *images]
        all_labels = [*pending_labels, *labels]
        if may_buffer and len(set(all_labels)) < 2:
            self._pending = (all_images, all_labels)
        else:
            self.fit(all_images, all_labels)

    def _extend_support(self, images: list[ImageSource], labels: Sequence[Any]) -> None:
        support = self.predictor_.support
        new_label = next(iter(labels))
        old_label = self.predictor_.classes[0]
        if isinstance(new_label, str) != isinstance(old_label, str):
            raise UserError(
                f"y has the label {new_label!r}, but classes_ has {old_label!r}. Use labels of the same type."
            )
        features = support.stack_with(self.predictor_.encode(images))
        declared_classes = get_declared_classes(self.predictor_.model)
        extended_support = SupportSet.from_features(features, [*support.label_names, *labels], declared_classes)
        self._set_predictor(self.predictor_.refit(extended_support))

    def _set_predictor(self, predictor: Predictor) -> None:
        self.predictor_ = predictor
        self.classes_ = np.array(sorted(predictor.classes))
        self.estimate_ = predictor.cv_score
        self.leave_one_out_ = predictor.cv_score["accuracy"] / 100 if predictor.cv_score else None

    def _get_predictor(self) -> Predictor:
        """Returns the fitted predictor at the current `unsure_level`. Class names alone need no call of `fit`."""
        if self.class_names is not None and not hasattr(self, "predictor_"):
            self.fit()
        check_is_fitted(self, "predictor_")
        self.predictor_ = self.predictor_.with_unsure_level(self.unsure_level)
        return self.predictor_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.string = True
        return tags
