"""Fitting a predictor to the current examples, with a frozen, fine-tuned or saved model."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int

from fsljax import files
from fsljax.datasets.names import NONE_DIRECTORY
from fsljax.images.walk import get_natural_sort_key
from fsljax.inference.selection import ResolvedClassifier
from fsljax.model import Model
from fsljax.prediction.ensemble import Ensemble
from fsljax.prediction.predictor import Predictor
from fsljax.prediction.support_set import SupportSet
from fsljax.prediction.unsure import l2_normalize
from fsljax.review.feature_store import FeatureStore
from fsljax.review.support_directory import Example

_SAME_IMAGE_COSINE = 1 - 1e-5  # features that are equal apart from rounding


class ClassifierOptions(NamedTuple):
    """The values of `--model`, `--classifier`, `--features` and `--unsure`."""

    model: Model | Ensemble
    classifier: str
    features: str | None
    unsure_level: float
    saved_predictor: Predictor | None = None  # if `--model` is a saved classifier

    @classmethod
    def from_predictor(cls, predictor: Predictor) -> Self:
        return cls(predictor.model, predictor.classifier, predictor.features, predictor.level, predictor)

    def resolve_classifier(self) -> ResolvedClassifier:
        return self.model.resolve_classifier(self.classifier, features=self.features)

    def fit_predictor(self, data: "TrainingData") -> Predictor:
        predictor = Predictor.fit(data.declare_classes(self.model), data.support_set, self.classifier, self.features)
        return predictor.with_unsure_level(self.unsure_level)


class FinetunedModel(NamedTuple):
    predictor: Predictor
    labels_digest: str  # of the examples that it was trained on
    example_count: int
    accuracy_before: float | None  # in per cent


class TrainingData(NamedTuple):
    """The embedded examples of the class directories, followed by those that only a saved classifier holds."""

    support_set: SupportSet
    content_hashes: list[str]  # of the former only
    labels: list[str]  # likewise
    matches_saved_predictor: bool
    named_classes: Sequence[str]  # every class directory, even an empty one, if the model reads text

    def declare_classes(self, model: Model | Ensemble) -> Model | Ensemble:
        """Returns `model` with `named_classes` as its classes. They keep any description that it has for them."""
        if not isinstance(model, Ensemble):
            return model
        descriptions = {name: model.descriptions.get(name, "") for name in self.named_classes}
        return dataclasses.replace(model, descriptions=descriptions)

    @property
    def labels_digest(self) -> str:
        return files.hash_values(sorted(zip(self.content_hashes, self.labels, strict=True)))

    @property
    def has_saved_examples(self) -> bool:
        return len(self.support_set.medoids) > len(self.content_hashes)


def build_training_data(
    examples: Mapping[str, Example], store: FeatureStore, saved_predictor: Predictor | None, classes: Sequence[str] = ()
) -> TrainingData | None:
    """Collects the features of `examples`, in the order in which `predict` reads them.

    Args:
        examples: By path. Those that `store` lacks are omitted.
        store: The features.
        saved_predictor: Its examples are added, except those that are also in `examples`, whose label overrides.
        classes: The class directories. A model that reads text needs no example of them.

    Returns:
        None if fewer than 2 classes can be predicted.
    """
    paths = sorted(examples, key=get_natural_sort_key)
    embedded = [examples[path] for path in paths if examples[path].content_hash in store.features]
    content_hashes = [example.content_hash for example in embedded if example.label != NONE_DIRECTORY]
    labels = [example.label for example in embedded if example.label != NONE_DIRECTORY]
    rows = [store.features[content_hash] for content_hash in content_hashes]
    row_labels = list(labels)

    matches_saved_predictor = False
    if saved_predictor:
        saved_features = saved_predictor.support.features
        matches_saved_predictor = set(content_hashes) <= set(saved_predictor.contents)
        matches = _match_rows(saved_features, store.stack_features([example.content_hash for example in embedded]))
        for row, label, match in zip(
            saved_features, map(str, saved_predictor.support.label_names), matches, strict=True
        ):
            if match < 0:
                rows.append(row)
                row_labels.append(label)
            elif embedded[match].label != label:
                matches_saved_predictor = False

    named_classes = classes if store.model.reads_text and isinstance(store.model, Ensemble) else ()
    if len({*row_labels, *named_classes}) < 2:
        return None
    support_set = SupportSet.from_features(np.array(rows, np.float32), row_labels, named_classes)
    return TrainingData(support_set, content_hashes, labels, matches_saved_predictor, named_classes)


def _match_rows(rows: np.ndarray, candidates: np.ndarray) -> Int[np.ndarray, " n"]:
    """Returns the index of the candidate that equals each row, or -1."""
    if not (len(rows) and len(candidates)):
        return np.full(len(rows), -1)
    cosines = l2_normalize(rows.reshape(len(rows), -1)) @ l2_normalize(candidates.reshape(len(candidates), -1)).T
    return np.where(cosines.max(axis=1) >= _SAME_IMAGE_COSINE, cosines.argmax(axis=1), -1)


def fit_calibrated_predictor(
    data: TrainingData, options: ClassifierOptions, finetuned: FinetunedModel | None
) -> Predictor:
    """Fits as `predict` does. A fine-tuned model keeps its estimate only on the labels that it was trained on."""
    if finetuned:
        reference, is_unchanged = finetuned.predictor, data.labels_digest == finetuned.labels_digest
    elif options.saved_predictor and options.saved_predictor.finetuned:
        reference, is_unchanged = options.saved_predictor, data.matches_saved_predictor
    else:
        return options.fit_predictor(data)
    predictor = reference.refit(data.support_set).with_unsure_level(options.unsure_level)
    return dataclasses.replace(predictor, calibration=reference.calibration) if is_unchanged else predictor
