"""The sections of scripts/photos.py with realistic support sets: imbalanced, mislabelled, or with near duplicates."""

import argparse
import functools
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from image_datasets import Dataset, Indices, compute_calibration_error, load_model, print_table
from PIL import Image, ImageEnhance, ImageOps
from sklearn.metrics import balanced_accuracy_score

from fsljax.inference.embedding import encode_images
from fsljax.prediction.predictor import Predictor
from fsljax.prediction.support_set import SupportSet

FRAMES_PER_BURST = 4
BURSTS_PER_CLASS = 3
MAX_RANDOM_COUNT = 15


class SupportShape(NamedTuple):
    """One class has `first_count` support images and the others `other_count`. With 0, all counts are random."""

    first_count: int
    other_count: int
    way: int | None = None  # all classes by default

    def __repr__(self) -> str:
        counts = f"{self.first_count}+{self.other_count}" if self.first_count else "random"
        return f"{counts} ({self.way}-way)" if self.way else counts


ACCURACY_SHAPES = [
    *(SupportShape(*counts) for counts in ((1, 1), (2, 1), (25, 1), (3, 3), (25, 3), (10, 2), (0, 0))),
    *(SupportShape(*counts, way=2) for counts in ((1, 1), (3, 1), (20, 1), (20, 3))),
]
LABEL_ERROR_SHAPES = [SupportShape(*counts) for counts in ((2, 2), (20, 2), (3, 3), (20, 3), (5, 5))]
ESTIMATE_SHAPES = [*LABEL_ERROR_SHAPES, SupportShape(2, 2, way=2), SupportShape(20, 3, way=2)]


def sample_episodes(dataset: Dataset, shape: SupportShape, episode_count: int) -> Iterator[tuple[Indices, Indices]]:
    """Yields support and query indices. In the same episode, a larger shape extends a smaller one's support set."""
    if shape.way:
        episode_count *= 3
    for index in range(episode_count):
        rng = np.random.default_rng(1000 + index)
        classes = rng.permutation(dataset.class_count)[: shape.way]
        permutations = [rng.permutation(np.flatnonzero(dataset.labels == label)) for label in classes]
        if shape.first_count:
            counts = [shape.first_count] + [shape.other_count] * (len(classes) - 1)
        else:
            counts = rng.integers(1, MAX_RANDOM_COUNT + 1, len(classes)).tolist()
        support, queries = [], []
        for indices, count in zip(permutations, counts, strict=True):
            support.append(indices[:count])
            queries.append(indices[max(count, MAX_RANDOM_COUNT) :])
        yield np.concatenate(support), np.concatenate(queries)


def average_over_episodes(
    measure: Callable[[Dataset, Indices, Indices], list[float]],
    dataset: Dataset,
    shape: SupportShape,
    episode_count: int,
) -> np.ndarray:
    episodes = sample_episodes(dataset, shape, episode_count)
    return np.mean([measure(dataset, support, queries) for support, queries in episodes], axis=0)


def print_metric_tables(
    titles: list[str],
    datasets: list[Dataset],
    shapes: list[SupportShape],
    measure: Callable[[Dataset, SupportShape], Any],
) -> None:
    """Prints one table per metric, with a column per shape. `measure` returns one value for each of `titles`."""
    metrics = {dataset.name: np.array([measure(dataset, shape) for shape in shapes]) for dataset in datasets}

    def get_row(dataset: Dataset, metric_index: int) -> np.ndarray:
        return metrics[dataset.name][:, metric_index]

    for index, title in enumerate(titles):
        print_table(f"{title}, at {shapes}", datasets, functools.partial(get_row, metric_index=index))


class EpisodeResult(NamedTuple):
    accuracy: float  # class-balanced, in per cent
    estimate: dict  # the cross-validation estimate, or empty
    confidences: np.ndarray
    is_correct: np.ndarray


def evaluate_predictor(predictor: Predictor, dataset: Dataset, queries: Indices) -> EpisodeResult:
    predictions = predictor.predict(dataset.get_features()[queries])
    expected = dataset.labels[queries]
    return EpisodeResult(
        accuracy=100 * balanced_accuracy_score(expected, predictions.labels),
        estimate=predictor.cv_score or {},
        confidences=predictions.probabilities.max(axis=1),
        is_correct=predictions.labels == expected,
    )


def evaluate_shape(
    dataset: Dataset, shape: SupportShape, episode_count: int, classifier: str = "tuned"
) -> list[EpisodeResult]:
    return [
        evaluate_predictor(dataset.fit_predictor(support, classifier), dataset, queries)
        for support, queries in sample_episodes(dataset, shape, episode_count)
    ]


def measure_imbalance(datasets: list[Dataset], args: argparse.Namespace) -> None:
    def measure_default(dataset: Dataset, shape: SupportShape) -> list[Any]:
        results = evaluate_shape(dataset, shape, args.draws)
        confidences = [result.confidences for result in results]
        calibration_error = compute_calibration_error(confidences, [result.is_correct for result in results])
        return [np.mean([result.accuracy for result in results]), calibration_error]

    def measure_classifier(dataset: Dataset, shape: SupportShape, classifier: str) -> list[Any]:
        return [np.mean([result.accuracy for result in evaluate_shape(dataset, shape, args.draws, classifier)])]

    print_metric_tables(["Balanced accuracy", "Calibration error"], datasets, ACCURACY_SHAPES, measure_default)
    for classifier in ("ridge_regression", "smoothed_ridge"):
        measure = functools.partial(measure_classifier, classifier=classifier)
        print_metric_tables([f"Balanced accuracy of {classifier}"], datasets, ACCURACY_SHAPES, measure)


def measure_estimate(datasets: list[Dataset], args: argparse.Namespace) -> None:
    def measure_shape(dataset: Dataset, shape: SupportShape) -> list[np.floating]:
        errors, is_covered = [], []
        for result in evaluate_shape(dataset, shape, args.draws):
            if result.estimate:
                low, high = result.estimate["interval"]
                errors.append(result.estimate["accuracy"] - result.accuracy)
                is_covered.append(low <= result.accuracy <= high)
        return [np.mean(errors), 100 * np.mean(is_covered)]

    titles = ["Estimated minus true accuracy", "Coverage of the estimate's interval"]
    print_metric_tables(titles, datasets, ESTIMATE_SHAPES, measure_shape)


def measure_label_errors(datasets: list[Dataset], args: argparse.Namespace) -> None:
    def measure_episode(dataset: Dataset, support: Indices, queries: Indices) -> list[float]:
        corrupted = np.concatenate([queries[-1:], support[1:]])  # an image of the last class, labelled as the first
        support_set = SupportSet.from_features(dataset.get_features()[corrupted], dataset.labels[support])
        is_detected = 0 in Predictor.fit(load_model(dataset.model_name), support_set).suspected_label_errors
        false_positive_count = len(dataset.fit_predictor(support).suspected_label_errors)
        return [100 * false_positive_count / len(support), 100 if is_detected else 0]

    titles = ["Correct labels reported as suspected errors", "Detection rate of one wrong label"]
    measure_shape = functools.partial(average_over_episodes, measure_episode, episode_count=args.draws)
    print_metric_tables(titles, datasets, LABEL_ERROR_SHAPES, measure_shape)


def measure_confirmation(datasets: list[Dataset], args: argparse.Namespace) -> None:
    def measure_episode(dataset: Dataset, support: Indices, queries: Indices) -> list[float]:
        pool = np.setdiff1d(np.arange(len(dataset.labels)), [*support, *queries])
        predictor = dataset.fit_predictor(support)
        label = dataset.labels[support[0]]
        predicted_labels = predictor.predict(dataset.get_features()[pool]).labels
        confirmed = pool[(predicted_labels == label) & (dataset.labels[pool] == label)]
        refitted = dataset.fit_predictor(np.concatenate([support, confirmed]))
        return [evaluate_predictor(fitted, dataset, queries).accuracy for fitted in (predictor, refitted)]

    print_table(
        "From 1 shot: accuracy before and after confirming one class's correct predictions",
        datasets,
        lambda dataset: average_over_episodes(measure_episode, dataset, SupportShape(1, 1), args.draws),
    )


def simulate_burst_frame(path: str, rng: np.random.Generator) -> Image.Image:
    """Rotates by up to 2 degrees, crops 2 to 8% per edge, changes the brightness by up to 10%, and re-encodes."""
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    margins = rng.uniform(0.02, 0.08, (2, 2)) * image.size
    box = (*margins[0], *(image.size - margins[1]))
    image = image.rotate(rng.uniform(-2, 2), Image.Resampling.BILINEAR).crop(box)
    image = ImageEnhance.Brightness(image).enhance(rng.uniform(0.9, 1.1))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return Image.open(buffer)


def measure_bursts(datasets: list[Dataset], args: argparse.Namespace) -> None:
    def measure_episode(dataset: Dataset, support: Indices, queries: Indices) -> list[float]:
        model = load_model(dataset.model_name)
        rng = np.random.default_rng(support[0])
        frame_sources = support.repeat(FRAMES_PER_BURST - 1)
        frames = [simulate_burst_frame(dataset.paths[index], rng) for index in frame_sources]
        frame_features = encode_images(model.get_encoder("tuned"), frames)
        features = np.concatenate([dataset.get_features()[support], frame_features])
        support_set = SupportSet.from_features(features, dataset.labels[[*support, *frame_sources]].tolist())
        metrics = []
        for predictor in (Predictor.fit(model, support_set), dataset.fit_predictor(support)):
            result = evaluate_predictor(predictor, dataset, queries)
            metrics += [result.estimate["accuracy"], result.accuracy]
        merged_count = len(features) - len(support_set.labels)
        return [*metrics, 100 * merged_count / len(frames)]

    def measure_false_merges(dataset: Dataset, support: Indices, _: Indices) -> list[float]:
        support_set = SupportSet.from_features(dataset.get_features()[support], dataset.labels[support])
        return [100 * (1 - len(support_set.labels) / len(support))]

    def compute_row(dataset: Dataset) -> list[float]:
        burst_shape = SupportShape(BURSTS_PER_CLASS, BURSTS_PER_CLASS)
        return [
            *average_over_episodes(measure_episode, dataset, burst_shape, args.burst_draws),
            *average_over_episodes(measure_false_merges, dataset, SupportShape(10, 10), args.draws),
        ]

    title = (
        f"{BURSTS_PER_CLASS} bursts per class: estimate and accuracy; the same with single frames; "
        "frames merged; distinct images merged"
    )
    print_table(title, datasets, compute_row)


SECTIONS = {
    "unequal": measure_imbalance,
    "estimate": measure_estimate,
    "mislabelled": measure_label_errors,
    "confirm": measure_confirmation,
    "bursts": measure_bursts,
}
