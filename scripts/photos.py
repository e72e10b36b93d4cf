"""Measures fsljax's accuracy and speed on real image datasets, against transformers with scikit-learn.

    python scripts/photos.py SETS [SECTION ...]

SETS holds one directory per dataset, each with one directory per class. Support images are sampled at random, and all
other images are the queries. The sections `peer` and `time` require torch and transformers.
"""

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import support_experiments
from image_datasets import Dataset, Indices, compute_calibration_error, print_table

from fsljax import console
from fsljax.outputs import job_inputs
from fsljax.prediction.cache import encode_files
from fsljax.prediction.finetuning import finetune_predictor
from fsljax.prediction.suggest import suggest_queries
from fsljax.pretrained.hub_models import DEFAULT_MODEL

EpisodeMetric = Callable[[Dataset, Indices, Indices], Any]

SPEED_OPTIONS: tuple[dict[str, Any], ...] = (
    {"precision": "float32"},
    {"precision": "int8"},
    {"size": 168},
    {"size": 168, "precision": "int8"},
    {"size": 140},
)


def average_over_episodes(measure: EpisodeMetric, dataset: Dataset, shot: int, episode_count: int) -> np.ndarray:
    episodes = dataset.sample_episodes(shot, episode_count)
    return np.mean([measure(dataset, support, queries) for support, queries in episodes], axis=0)


def print_table_by_shots(title: str, datasets: list[Dataset], args: argparse.Namespace, measure: EpisodeMetric) -> None:
    """Prints the mean of `measure`, with a row per dataset and a column per shot count."""

    def compute_row(dataset: Dataset) -> list[np.ndarray]:
        return [average_over_episodes(measure, dataset, shot, args.draws) for shot in args.shots]

    print_table(f"{title}, at {args.shots} shots", datasets, compute_row)


def measure_frozen_features(datasets: list[Dataset], args: argparse.Namespace) -> None:
    print_table_by_shots("Ridge regression on the class token", datasets, args, Dataset.compute_class_token_accuracy)
    print_table_by_shots("predict", datasets, args, Dataset.compute_accuracy)


def measure_transformers_baseline(datasets: list[Dataset], args: argparse.Namespace) -> None:
    import transformers_predict

    embed = functools.cache(transformers_predict.load_embedder())

    def compute_accuracy(dataset: Dataset, support: Indices, queries: Indices) -> float:
        features = embed(dataset.paths)
        classifier = transformers_predict.make_classifier().fit(features[support], dataset.labels[support])
        return 100 * classifier.score(features[queries], dataset.labels[queries])

    print_table_by_shots("transformers with scikit-learn", datasets, args, compute_accuracy)


def measure_speed_options(datasets: list[Dataset], args: argparse.Namespace) -> None:
    for options in SPEED_OPTIONS:
        measure = functools.partial(Dataset.compute_accuracy, **options)
        print_table_by_shots(f"predict with {options}", datasets, args, measure)


def get_ood_features(dataset: Dataset, datasets: list[Dataset]) -> np.ndarray:
    """Returns out-of-distribution features for `dataset`: every fifth image of the other `datasets`."""
    return np.concatenate([other.get_features()[::5] for other in datasets if other is not dataset])


def measure_transductive_gain(datasets: list[Dataset], args: argparse.Namespace) -> None:
    def compute_gain(dataset: Dataset, support: Indices, queries: Indices, *distractors: np.ndarray) -> float:
        features = np.concatenate([dataset.get_features()[queries], *distractors])
        labels = dataset.fit_predictor(support, "smoothed_ridge").predict(features).labels[: len(queries)]
        return 100 * (labels == dataset.labels[queries]).mean() - dataset.compute_accuracy(support, queries)

    def compute_imbalanced_gain(dataset: Dataset, support: Indices, queries: Indices) -> float:
        rng = np.random.RandomState(support[0])
        class_weights = 0.02 ** rng.permutation(np.linspace(0, 1, dataset.class_count))
        weights = class_weights[dataset.labels[queries]]
        queries = rng.choice(queries, len(queries) // 4, replace=False, p=weights / weights.sum())
        distractors = rng.permutation(get_ood_features(dataset, datasets))[: len(queries) // 2]
        return compute_gain(dataset, support, queries, distractors)

    print_table_by_shots("Gain of smoothed_ridge over predict", datasets, args, compute_gain)
    title = "The same with a 50:1 class imbalance, and one out-of-distribution image per two queries"
    print_table_by_shots(title, datasets, args, compute_imbalanced_gain)


def measure_unsure_rates(datasets: list[Dataset], args: argparse.Namespace) -> None:
    def compute_row(dataset: Dataset) -> list[float]:
        features = dataset.get_features()
        unsure_rates, confidences, correctness = [], [], []
        for index, (support, queries) in enumerate(dataset.sample_episodes(5, args.draws)):
            predictor = dataset.fit_predictor(support)
            predictions = predictor.predict(features[queries])
            is_correct = predictions.labels == dataset.labels[queries]
            is_held_out = dataset.labels == index % dataset.class_count
            far_ood = predictor.predict(get_ood_features(dataset, datasets))
            near_ood = dataset.fit_predictor(support[~is_held_out[support]]).predict(features[is_held_out])
            groups = predictions.unsure[is_correct], predictions.unsure[~is_correct], far_ood.unsure, near_ood.unsure
            unsure_rates.append([is_unsure.mean() if len(is_unsure) else np.nan for is_unsure in groups])
            confidences.append(predictions.probabilities.max(axis=1))
            correctness.append(is_correct)
        return [*100 * np.nanmean(unsure_rates, axis=0), compute_calibration_error(confidences, correctness)]

    title = "Unsure at 5 shots: correct labels, wrong labels, other datasets, a held-out class; calibration error"
    print_table(title, datasets, compute_row)


def measure_suggestions(datasets: list[Dataset], args: argparse.Namespace) -> None:
    def measure_episode(dataset: Dataset, support: Indices, queries: Indices) -> list[float]:
        """Half of the queries form the pool that can be labelled, and the other half is the test set."""
        features = dataset.get_features()
        way = len(support)
        pool, test_indices = np.array_split(np.random.RandomState(support[0]).permutation(queries), 2)
        suggested = pool[suggest_queries(features[support], features[pool], 2 * way)]
        random_selections = [pool[: added_shots * way] for added_shots in (2, 3, 4)]
        return [
            dataset.compute_accuracy(np.concatenate([support, added]), test_indices)
            for added in (suggested, *random_selections)
        ]

    title = "From 1 shot: 3 images per class by --suggest; 3, 4 and 5 at random"
    print_table(title, datasets, lambda dataset: average_over_episodes(measure_episode, dataset, 1, args.draws))


def measure_finetuning(datasets: list[Dataset], args: argparse.Namespace) -> None:
    def measure_episode(dataset: Dataset, support: Indices, queries: Indices) -> list[float]:
        predictor = finetune_predictor(dataset.fit_predictor(support), [dataset.paths[index] for index in support])
        features = encode_files(predictor.model, "tuned", [dataset.paths[index] for index in queries]).features
        return [
            dataset.compute_class_token_accuracy(support, queries),
            dataset.compute_accuracy(support, queries),
            100 * (predictor.predict(features).labels == dataset.labels[queries]).mean(),
            predictor.cv_score["accuracy"] if predictor.cv_score else np.nan,
            100 if predictor.finetuned else 0,
        ]

    for shot in args.shots:
        title = f"At {shot} shots: the class token, predict, --finetune, its estimate, how often it is accepted"
        compute_row = functools.partial(
            average_over_episodes, measure_episode, shot=shot, episode_count=args.finetune_draws
        )
        print_table(title, datasets, compute_row)


def copy_image(dataset: Dataset, index: int, directory: Path) -> None:
    source = Path(dataset.paths[index])
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, directory / f"{index}{source.suffix}")


def measure_finetuning_time(datasets: list[Dataset], _: argparse.Namespace) -> None:
    dataset = datasets[0]
    support, queries = next(dataset.sample_episodes(50 // dataset.class_count, 1))
    with tempfile.TemporaryDirectory() as root:
        support_directory = Path(root, "support")
        query_directory = Path(root, "queries")
        for index in support:
            copy_image(dataset, index, support_directory / str(dataset.labels[index]))
        for index in queries[:10]:
            copy_image(dataset, index, query_directory)
        environment = {**os.environ, "FSLJAX_HOME": f"{root}/home"}

        def time_python(*arguments: object) -> float:
            start = time.perf_counter()
            subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True, env=environment)
            return time.perf_counter() - start

        directories = support_directory, query_directory
        seconds = time_python("-m", "fsljax.main", "predict", "--finetune", "--support", *directories)
        torch_seconds = time_python(Path(__file__).with_name("torch_finetune.py"), *directories)
    print(f"\n--finetune on 50 images of {dataset.name}, cold cache: {seconds:.0f} s; PyTorch: {torch_seconds:.0f} s")


SECTIONS: dict[str, Callable[[list[Dataset], argparse.Namespace], None]] = {
    "frozen": measure_frozen_features,
    "peer": measure_transformers_baseline,
    "transductive": measure_transductive_gain,
    "unsure": measure_unsure_rates,
    "suggestions": measure_suggestions,
    "speed": measure_speed_options,
    "finetuning": measure_finetuning,
    "time": measure_finetuning_time,
    **support_experiments.SECTIONS,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", metavar="SETS", type=Path)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 3, 5, 10])
    parser.add_argument("--draws", type=int, default=20, help="episodes per measurement")
    parser.add_argument("--finetune-draws", type=int, default=1, help="episodes in the section `finetuning`")
    parser.add_argument("--burst-draws", type=int, default=3, help="episodes in the section `bursts`")
    args = parser.parse_args()
    console.disable_logging()
    datasets = []
    for directory in sorted(path for path in args.root.iterdir() if path.is_dir()):
        paths, class_names = job_inputs.read_support(str(directory))
        labels = np.unique(class_names, return_inverse=True)[1]
        datasets.append(Dataset(directory.name, tuple(paths), labels, args.model))
    for section in args.sections or SECTIONS:
        SECTIONS[section](datasets, args)


if __name__ == "__main__":
    main()
