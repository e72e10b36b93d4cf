"""Selects a model's feature transform, inductive classifier and temperature on validation classes."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import stats

from fsljax import files
from fsljax.classifiers import CLASSIFIERS
from fsljax.classifiers.calibration import fit_temperature
from fsljax.datasets.store import Split, Store
from fsljax.datasets.tasks import TASK_DIMENSIONS, Task
from fsljax.errors import UserError
from fsljax.evaluation import leaks, protocol, scoring
from fsljax.inference.embedding import concatenate_batches, encode_split
from fsljax.inference.feature_transform import (
    PATCH_STATISTICS_WEIGHT,
    FeatureTransform,
    Means,
    View,
    ViewFeatures,
    compute_base_means,
    transform_features,
)
from fsljax.inference.selection import ClassifierSelection
from fsljax.loading import load
from fsljax.model import Model

Features = Float[np.ndarray, "n d"]
Correctness = Bool[np.ndarray, " queries"]  # for every query of every validation episode of one task

# A fixed list, so that installed plugins cannot change the result. It omits `debiased_ridge`, which on balanced
# support sets differs from `ridge_regression` only in its penalty. Ties go to the first entry.
_CANDIDATE_CLASSIFIERS = ("prototype", "logistic_regression", "ridge_regression", "centred_ridge")
_EPISODE_COUNT = 1000
_EPISODE_SEED = 0
_VALIDATION_IMAGES_PER_BASE_IMAGE = 4  # estimating a mean needs few images
_SIZE_FACTORS = (1.25, 1.5)
_MAX_IMAGE_SIZE = 128
# The accuracy gain, in points, that a setting must exceed. It is higher for one that slows every later embedding.
_MIN_ACCURACY_GAIN = 0.02
_MIN_EXPENSIVE_ACCURACY_GAIN = 0.25
# The worst-case cost of a full search, in forward passes at the model's own size: each size, then 7 more views.
_MAX_PASSES_PER_IMAGE = 1 + sum(factor**2 for factor in _SIZE_FACTORS) + 7 * _SIZE_FACTORS[-1] ** 2
_MAX_PASSES_PER_VALIDATION_IMAGE = _MAX_PASSES_PER_IMAGE * (1 + 1 / _VALIDATION_IMAGES_PER_BASE_IMAGE)


def get_tuning_budget(pass_count: float, class_count: int) -> dict[str, Any]:
    """Limits the cost of `tune`.

    Args:
        pass_count: The approximate number of single-image forward passes to allow.
        class_count: The number of validation classes.

    Returns:
        Keyword arguments for `tune`.
    """
    images_per_class = int(pass_count / _MAX_PASSES_PER_VALIDATION_IMAGE / class_count)
    return {"pictures": int(np.clip(images_per_class, 25, 300)), "more_passes": images_per_class >= 20}


class TuningResult(NamedTuple):
    """The result of a search. Accuracies are in per cent on the validation split, averaged over 1 and 5 shots.

    Attributes:
        model: The tuned model.
        before: The accuracy with the model's previous settings.
        found: The accuracy with the best settings of the search.
        chance: The significance threshold: the largest gain that sampling the images and classes could explain.
    """

    model: Model
    before: float
    found: float
    chance: float

    @property
    def changed(self) -> bool:
        """Whether the gain is significant, so that `model` has the new settings."""
        return self.found - self.before > self.chance

    @property
    def after(self) -> float:
        """The accuracy of `model`."""
        return self.found if self.changed else self.before


def tune(
    model: Model | files.PathLike, data: protocol.DataSource = None, pictures: int = 100, more_passes: bool = True
) -> Model:
    """Tunes a model's feature transform, classifier and temperature on validation classes, without training.

    Args:
        model: A model, or anything that `fsljax.load` accepts.
        data: A dataset name, a path or a store. Defaults to the model's training data.
        pictures: The maximum number of images per validation class.
        more_passes: Whether to try larger sizes, flips and rotations, which make embedding slower.

    Returns:
        A tuned copy of the model. It keeps its feature transform unless another is significantly more accurate.

    Raises:
        UserError: If `pictures` is less than 2, or the model was trained on the validation classes.
    """
    return search_feature_transform(load(model), data, pictures, more_passes).model


def search_feature_transform(
    model: Model, data: protocol.DataSource, images_per_class: int, more_passes: bool = True
) -> TuningResult:
    """Runs the search of `tune`, and also returns its validation accuracies.

    Args:
        model: The model to tune.
        data: A dataset name, a path, a store, or None for the model's training data.
        images_per_class: The maximum number of images per validation class.
        more_passes: Whether to try larger sizes, flips and rotations.

    Returns:
        The tuned model and the accuracies before and after.

    Raises:
        UserError: If `images_per_class` is less than 2, or the model was trained on the validation classes.
    """
    if images_per_class < 2:
        raise UserError(f"--pictures, the number of images per class, must be at least 2, not {images_per_class}.")
    store = protocol.open_model_data(model.provenance, data).with_all_splits()
    validation_split, _ = leaks.get_unseen_split(model, store, "val")
    validator = _Validator(model, store, validation_split.thinned(images_per_class))

    best_transform = _select_transform(validator, model, more_passes)
    best_features = validator.get_features(best_transform)
    best_classifiers, best_correctness = _select_classifiers(validator, best_features)

    current_transform = model.active_feature_transform
    current_features = validator.apply_transform(current_transform, model.means)
    current_classifiers = [model.active_selection.get_for_shots(task.shot)[0] for task in validator.tasks]
    current_correctness = [
        validator.check_predictions(current_features, task, name)
        for task, name in zip(validator.tasks, current_classifiers, strict=True)
    ]

    threshold = _compute_significance_threshold(
        validator, current_correctness, best_correctness, has_novel_classes=store.record["held_out"] == "classes"
    )
    result = TuningResult(model, _average_accuracy(current_correctness), _average_accuracy(best_correctness), threshold)
    if result.changed:
        selection = _calibrate_classifiers(validator, best_features, best_classifiers)
        means = [np.asarray(mean) for mean in validator.compute_means(best_transform)]
        model = dataclasses.replace(model, feature_transform=best_transform, means=means, selection=selection)
        if best_transform.centre and not protocol.is_training_data(model.provenance, store):
            model = leaks.record_seen_data(model, "tuned", store, validator.base_split)
    elif not model.feature_transform:
        selection = model.active_selection
        if len(validator.tasks) == 2:  # both the 1-shot and the 5-shot temperature can be fitted
            selection = _calibrate_classifiers(validator, current_features, current_classifiers)
        model = dataclasses.replace(model, feature_transform=current_transform, selection=selection)
    return result._replace(model=leaks.record_seen_data(model, "tuned", store, validation_split))


class _Validator:
    """Scores features and classifiers on fixed validation episodes. Each view of an image is embedded only once.

    Attributes:
        tasks: The 1-shot and, if the classes are large enough, the 5-shot task.
        split: The validation images.
        base_split: The images from which the means for centring are estimated.
    """

    def __init__(self, model: Model, store: Store, split: Split) -> None:
        self.tasks, self.split = protocol.plan_tasks(split, 5, (1, 5), 15, 0.0, TASK_DIMENSIONS)
        base_split = store.split("train" if "train" in store.split_names else "val")
        base_class_size = math.ceil(len(self.split) / (_VALIDATION_IMAGES_PER_BASE_IMAGE * len(base_split.classes)))
        self.base_split = base_split.thinned(base_class_size)
        self._embedder = model.embedder
        self._view_cache: dict[tuple[Split, int, View], list[Any]] = {}

    def compute_means(self, transform: FeatureTransform) -> Means:
        if not transform.centre:
            return []
        return compute_base_means(transform, self._get_view_features(self.base_split, transform))

    def apply_transform(self, transform: FeatureTransform, means: Means) -> Features:
        return np.asarray(transform_features(transform, means, self._get_view_features(self.split, transform)))

    def get_features(self, transform: FeatureTransform) -> Features:
        """Returns the validation features under `transform`, centred on the means of `base_split`."""
        return self.apply_transform(transform, self.compute_means(transform))

    def compute_logits(
        self, features: Features, task: Task, classifier_name: str
    ) -> tuple[Float[np.ndarray, "queries way"], Int[np.ndarray, " queries"]]:
        """Returns the logits and the label of every query of every episode."""
        chunks = scoring.compute_episode_logits(
            CLASSIFIERS[classifier_name], features, self.split.counts, task, _EPISODE_COUNT, _EPISODE_SEED
        )
        logits, labels = zip(*chunks, strict=True)
        return np.concatenate(logits).reshape(-1, task.way), np.concatenate(labels).ravel()

    def check_predictions(self, features: Features, task: Task, classifier_name: str) -> Correctness:
        logits, labels = self.compute_logits(features, task, classifier_name)
        return logits.argmax(axis=1) == labels

    def compute_accuracy(self, features: Features, task: Task, classifier_name: str) -> float:
        return 100 * float(self.check_predictions(features, task, classifier_name).mean())

    def _get_view_features(self, split: Split, transform: FeatureTransform) -> ViewFeatures:
        view_features = []
        for view in transform.views:
            key = (split, transform.size, view)
            if key not in self._view_cache:
                encoder = self._embedder.get_view_encoder(transform.size, [view])
                (self._view_cache[key],) = concatenate_batches(encode_split(encoder, split))
            view_features.append(self._view_cache[key])
        return view_features


def _select_transform(validator: _Validator, model: Model, more_passes: bool) -> FeatureTransform:
    """Maximises the prototype classifier's accuracy by greedy search, one field of the transform at a time."""

    @functools.cache
    def score_transform(transform: FeatureTransform) -> float:
        features = validator.get_features(transform)
        accuracies = [validator.compute_accuracy(features, task, "prototype") for task in validator.tasks]
        return sum(accuracies) / len(accuracies)

    best = FeatureTransform(model.preprocessing.size)
    search_space = _iterate_search_space(best.size, more_passes, model.network.encoder.has_patch_statistics)
    for field, values, min_gain in search_space:
        candidates = [dataclasses.replace(best, **{field: value}) for value in values]
        candidate = max(candidates, key=score_transform, default=best)
        if score_transform(candidate) > score_transform(best) + min_gain:
            best = candidate
    return best


def _iterate_search_space(
    image_size: int, more_passes: bool, has_patch_statistics: bool
) -> Iterator[tuple[str, list[Any], float]]:
    """Yields a field of `FeatureTransform`, its candidate values and the required gain, in search order."""
    yield "centre", [True], _MIN_ACCURACY_GAIN
    yield "root", [True], _MIN_ACCURACY_GAIN
    if more_passes:
        # Pooling layers round down, so they discard the fewest pixels at multiples of 8.
        sizes = [round(image_size * factor / 8) * 8 for factor in _SIZE_FACTORS]
        yield "size", [size for size in sizes if size <= _MAX_IMAGE_SIZE], _MIN_EXPENSIVE_ACCURACY_GAIN
        yield "flip", [True], _MIN_EXPENSIVE_ACCURACY_GAIN
        yield "turned_weight", [0.4, 0.7], _MIN_EXPENSIVE_ACCURACY_GAIN
    yield "previous_weight", [0.5, 0.7, 1.0], _MIN_ACCURACY_GAIN
    if has_patch_statistics:
        yield "details_weight", [0.5, 1.0, PATCH_STATISTICS_WEIGHT], _MIN_ACCURACY_GAIN


def _select_classifiers(validator: _Validator, features: Features) -> tuple[list[str], list[Correctness]]:
    """Returns the name of each task's most accurate classifier, and which of its predictions are correct."""
    names, correctness_by_task = [], []
    for task in validator.tasks:
        candidates = [validator.check_predictions(features, task, name) for name in _CANDIDATE_CLASSIFIERS]
        best_index = int(np.argmax([correctness.mean() for correctness in candidates]))
        names.append(_CANDIDATE_CLASSIFIERS[best_index])
        correctness_by_task.append(candidates[best_index])
    return names, correctness_by_task


def _calibrate_classifiers(
    validator: _Validator, features: Features, classifier_names: Sequence[str]
) -> ClassifierSelection:
    """Fits the temperature of each task's classifier."""
    temperatures = []
    for task, name in zip(validator.tasks, classifier_names, strict=True):
        logits, labels = validator.compute_logits(features, task, name)
        temperatures.append(fit_temperature(logits, labels, CLASSIFIERS[name].temperature))
    return ClassifierSelection(tuple(classifier_names), tuple(temperatures))


def _average_accuracy(correctness_by_task: list[Correctness]) -> float:
    return 100 * float(np.mean([correctness.mean() for correctness in correctness_by_task]))


def _compute_significance_threshold(
    validator: _Validator, before: list[Correctness], after: list[Correctness], has_novel_classes: bool
) -> float:
    """Returns the largest accuracy gain, in points, that sampling the validation images and classes could explain.

    Episodes reuse images, so more episodes do not lower it: the t-tests group the gains by image and by class. The
    confidence levels are strict because the search compared many transforms on the same images.
    """
    split = validator.split
    episodes_by_task = [
        next(scoring.sample_episodes(split.counts, task, _EPISODE_COUNT, _EPISODE_SEED, chunk_size=_EPISODE_COUNT))
        for task in validator.tasks
    ]
    query_indices = np.concatenate([episodes.queries.ravel() for episodes in episodes_by_task])
    gains = 100 * (np.concatenate(after).astype(float) - np.concatenate(before))
    image_margin = _compute_margin_of_error(gains, query_indices, 0.999)
    class_margin = _compute_margin_of_error(gains, split.labels[query_indices], 0.975 if has_novel_classes else 0.9)
    return max(image_margin, class_margin)


def _compute_margin_of_error(
    values: Float[np.ndarray, " n"], group_ids: Int[np.ndarray, " n"], confidence_level: float
) -> float:
    """Returns the one-sided Student's t margin for the mean of the groups' means."""
    group_sizes = np.bincount(group_ids)
    is_nonempty = group_sizes > 0
    group_means = np.bincount(group_ids, values)[is_nonempty] / group_sizes[is_nonempty]
    return float(stats.t.ppf(confidence_level, len(group_means) - 1) * stats.sem(group_means))
