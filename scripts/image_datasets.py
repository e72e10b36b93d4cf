"""Shared by the sections of scripts/photos.py: a labelled dataset with cached features, and a table over datasets."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import fsljax
from fsljax.prediction.cache import encode_files
from fsljax.prediction.predictor import Predictor
from fsljax.prediction.support_set import SupportSet

BIN_COUNT = 15

Indices = np.ndarray


class Dataset(NamedTuple):
    """Labelled image files, and the model that embeds them. `model_options` are arguments of `Model.at`."""

    name: str
    paths: tuple[str, ...]
    labels: np.ndarray
    model_name: str

    @property
    def class_count(self) -> int:
        return int(self.labels.max()) + 1

    def sample_episodes(self, shot: int, episode_count: int) -> Iterator[tuple[Indices, Indices]]:
        """Yields the indices of `shot` support images per class, and of all other images as the queries."""
        rng = np.random.RandomState(100 + shot)
        class_indices = [np.flatnonzero(self.labels == label) for label in range(self.class_count)]
        for _ in range(episode_count):
            support = np.concatenate([rng.permutation(indices)[:shot] for indices in class_indices])
            yield support, np.setdiff1d(np.arange(len(self.labels)), support)

    def get_features(self, feature_kind: str = "tuned", **model_options: Any) -> np.ndarray:
        return _compute_features(self.model_name, self.paths, feature_kind, **model_options)

    def fit_predictor(
        self, support: Indices, classifier: str = "tuned", feature_kind: str = "tuned", **model_options: Any
    ) -> Predictor:
        features = self.get_features(feature_kind, **model_options)
        support_set = SupportSet.from_features(features[support], self.labels[support])
        return Predictor.fit(load_model(self.model_name, **model_options), support_set, classifier, feature_kind)

    def compute_accuracy(
        self,
        support: Indices,
        queries: Indices,
        classifier: str = "tuned",
        feature_kind: str = "tuned",
        **model_options: Any,
    ) -> float:
        predictor = self.fit_predictor(support, classifier, feature_kind, **model_options)
        predictions = predictor.predict(self.get_features(feature_kind, **model_options)[queries])
        return 100 * (predictions.labels == self.labels[queries]).mean()

    def compute_class_token_accuracy(self, support: Indices, queries: Indices) -> float:
        """Returns the accuracy of ridge regression on the class token alone."""
        return self.compute_accuracy(support, queries, "ridge_regression", "pooled")


@functools.cache
def load_model(name: str, size: int | None = None, precision: str = "auto") -> fsljax.Model:
    return fsljax.load(name).at(size, precision)


@functools.cache
def _compute_features(model_name: str, paths: tuple[str, ...], feature_kind: str, **model_options: Any) -> np.ndarray:
    return encode_files(load_model(model_name, **model_options), feature_kind, paths).features


def print_table(title: str, datasets: list[Dataset], compute_row: Callable[[Dataset], Any]) -> None:
    """Prints `compute_row(dataset)` for each dataset, and then the mean row."""
    print(f"\n{title}")
    rows = []
    for dataset in datasets:
        row = np.ravel(compute_row(dataset))
        rows.append(row)
        print(f"  {dataset.name:16}", *(f"{value:6.1f}" for value in row), flush=True)
    print(f"  {'mean':16}", *(f"{value:6.1f}" for value in np.mean(rows, axis=0)), flush=True)


def compute_calibration_error(confidences: list[np.ndarray], correctness: list[np.ndarray]) -> float:
    """Returns the expected calibration error over all episodes, in per cent."""
    confidence = np.concatenate(confidences)
    is_correct = np.concatenate(correctness)
    bins = np.minimum(confidence * BIN_COUNT, BIN_COUNT - 1).astype(int)
    return 100 * np.abs(np.bincount(bins, confidence - is_correct)).sum() / len(confidence)
