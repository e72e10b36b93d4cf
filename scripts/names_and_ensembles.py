"""Measures class names and ensembles beside the default `predict`, on the same episodes.

    python scripts/names_and_ensembles.py SETS

SETS holds one directory per dataset, each with one directory per class, whose name is the class name. Support images
are sampled from the first `--images` of each class, and the others of those are the queries.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from image_datasets import Dataset, compute_calibration_error, load_model

from fsljax import console
from fsljax.outputs import job_inputs
from fsljax.prediction.cache import encode_files
from fsljax.prediction.calibration import Calibration
from fsljax.prediction.ensemble import DEFAULT_TEXT_MODEL, load_models
from fsljax.prediction.predictor import Predictor
from fsljax.prediction.support_set import SupportSet
from fsljax.prediction.unsure import EMPTY_STATISTICS
from fsljax.pretrained.hub_models import DEFAULT_MODEL

Naming = Callable[[list[str], np.random.RandomState], list[str]]


def keep_names(names: list[str], _: np.random.RandomState) -> list[str]:
    return names


def number_classes(names: list[str], _: np.random.RandomState) -> list[str]:
    return [f"class_{index}" for index in range(len(names))]


def shuffle_names(names: list[str], rng: np.random.RandomState) -> list[str]:
    """Permutes `names` along one random cycle, so that every class gets a wrong name."""
    order = rng.permutation(len(names))
    return [names[index] for index in np.roll(order, 1)[order.argsort()]]


class Condition(NamedTuple):
    """A row of the table.

    Attributes:
        title: Its heading.
        models: The values of `--model`.
        naming: Replaces the class names in each episode.
        name_only: Whether one class of each episode has a name, but no support image.
        calibrate: Whether to cross-validate, which takes most of the time and changes no label.
    """

    title: str
    models: tuple[str, ...]
    naming: Naming = keep_names
    name_only: bool = False
    calibrate: bool = True


def measure_condition(dataset: Dataset, names: list[str], condition: Condition, shot: int, draws: int) -> list[float]:
    """Returns the accuracy, the calibration error, and the estimate's mean error and mean absolute error."""
    members = [load_model(name) for name in condition.models]
    features = encode_files(load_models(members), "tuned", dataset.paths).features
    rng = np.random.RandomState(shot)
    calibrate = condition.calibrate or not shot
    confidences, correctness, estimate_errors = [], [], []
    for index, (support, queries) in enumerate(dataset.sample_episodes(shot, draws if shot else 1)):
        class_names = condition.naming(names, rng)
        labels = np.array(class_names)[dataset.labels]
        declared_classes = class_names if condition.name_only or not shot else []
        if condition.name_only:
            support = support[dataset.labels[support] != index % dataset.class_count]
        model = load_models(members, descriptions=dict.fromkeys(declared_classes, ""))
        support_set = SupportSet.from_features(features[support], labels[support], declared_classes)
        if calibrate:
            predictor = Predictor.fit(model, support_set)
        else:
            calibration = Calibration(1.0, EMPTY_STATISTICS)
            predictor = Predictor(model, "tuned", support_set, calibration, debiased=not support_set.has_equal_counts)
        predictions = predictor.predict(features[queries])
        confidences.append(predictions.probabilities.max(axis=1))
        correctness.append(predictions.labels == labels[queries])
        if predictor.cv_score:
            estimate_errors.append(predictor.cv_score["accuracy"] - 100 * correctness[-1].mean())
    errors = np.array(estimate_errors or [np.nan])
    calibration_error = compute_calibration_error(confidences, correctness) if calibrate else np.nan
    return [100 * np.mean(correctness), calibration_error, errors.mean(), np.abs(errors).mean()]


def read_dataset(directory: Path, image_count: int, model_name: str) -> tuple[Dataset, list[str]]:
    """Returns the first `image_count` images of each class, and the class names."""
    paths, label_names = job_inputs.read_support(str(directory))
    names, labels = np.unique(label_names, return_inverse=True)
    indices = np.concatenate([np.flatnonzero(labels == label)[:image_count] for label in range(len(names))])
    dataset = Dataset(directory.name, tuple(paths[index] for index in indices), labels[indices], model_name)
    return dataset, names.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", metavar="SETS", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--text-model", default=DEFAULT_TEXT_MODEL)
    parser.add_argument("--shots", type=int, nargs="+", default=[0, 1, 3, 5])
    parser.add_argument("--images", type=int, default=20, help="per class")
    parser.add_argument("--draws", type=int, default=20, help="episodes per measurement")
    args = parser.parse_args()
    console.disable_logging()
    directories = sorted(path for path in args.root.iterdir() if path.is_dir())
    datasets = [read_dataset(directory, args.images, args.model) for directory in directories]
    both_models = (args.model, args.text_model)
    text_condition = Condition("text model", (args.text_model,), calibrate=False)
    conditions = [
        Condition("predict", (args.model,)),
        text_condition,
        Condition("ensemble", both_models),
        Condition("meaningless names", both_models, number_classes, calibrate=False),
        Condition("wrong names", both_models, shuffle_names, calibrate=False),
        Condition("one name-only class", both_models, name_only=True, calibrate=False),
    ]
    for shot in args.shots:
        print(f"\n{shot} shots:", *(dataset.name for dataset, _ in datasets), "mean")
        for condition in conditions if shot else [text_condition]:
            rows = np.array([measure_condition(*dataset, condition, shot, args.draws) for dataset in datasets])
            metric_names = ("accuracy", "calibration error", "estimate's error", "its absolute error")
            for metric_name, values in zip(metric_names, rows.T, strict=True):
                if not np.isnan(values).all():
                    cells = (f"{value:6.1f}" for value in (*values, values.mean()))
                    print(f"  {condition.title:20}{metric_name:19}", *cells, flush=True)


if __name__ == "__main__":
    main()
