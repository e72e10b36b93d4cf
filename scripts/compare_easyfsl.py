"""Compares the accuracy and speed of fsljax's classifiers with easyfsl's, at its settings and on the same episodes.

    pip install easyfsl==1.5.0
    python scripts/compare_easyfsl.py --model=MODEL --data=cifar_fs

Both take the L2-normalised square roots of the pooled features. easyfsl's times exclude episode sampling; fsljax's
include sampling and compilation.
"""

import argparse
import time

import numpy as np
import torch
from easyfsl import methods

import fsljax
from fsljax.classifiers import CLASSIFIERS
from fsljax.cli.huge_pages import restart_with_huge_pages
from fsljax.datasets.tasks import Task
from fsljax.evaluation.features import get_split_features
from fsljax.evaluation.scoring import compute_accuracies, compute_confidence_interval, sample_episodes
from fsljax.transforms.sampling import Episode

FSLJAX_EPISODE_COUNT = 10_000


def make_baselines(feature_dim: int) -> dict[str, tuple[methods.FewShotClassifier, dict]]:
    """Maps each fsljax classifier to its easyfsl counterpart, and to the hyperparameters that match its defaults."""
    uncentred = {"centre": "none"}
    # Adam moves each coordinate by about its learning rate, which is this distance along a Gaussian gradient.
    adam_step_length = 1e-4 * (2 * feature_dim / np.pi) ** 0.5
    return {
        "prototype": (methods.SimpleShot(), {}),
        "bd_cspn": (methods.BDCSPN(), uncentred),
        "laplacian_shot": (methods.LaplacianShot(), {**uncentred, "neighbours": 2, "weight": 0.7, "steps": 20}),
        "tim_balanced": (
            methods.TIM(),
            {**uncentred, "conditional_weight": 0.1, "scale": 10.0, "steps": 50, "step_length": adam_step_length},
        ),
        "pt_map_balanced": (methods.PTMAP(power_factor=1), {**uncentred, "sharpness": 10.0, "rate": 0.2, "steps": 9}),
        # The closest counterpart is a different method, so only the times are comparable.
        "logistic_regression": (methods.Finetune(), {}),
    }


def compute_baseline_accuracies(
    baseline: methods.FewShotClassifier, features: np.ndarray, task: Task, episodes: Episode
) -> np.ndarray:
    """Returns the accuracy of an easyfsl classifier on each episode, in per cent."""
    feature_tensor = torch.tensor(features)
    support_labels = torch.arange(task.way).repeat_interleave(task.shot)
    accuracies = []
    for support, queries, query_labels in zip(*episodes, strict=True):
        baseline.process_support_set(feature_tensor[support], support_labels)
        predictions = baseline(feature_tensor[queries]).argmax(1).numpy()
        accuracies.append(100 * (predictions == query_labels).mean())
    return np.array(accuracies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--episodes", type=int, default=200, help="episodes for easyfsl; fsljax is timed over 10,000")
    args = parser.parse_args()
    restart_with_huge_pages()  # as the fsljax command does; PyTorch benefits too
    store = fsljax.open_data(args.data)
    split = store.split("test")
    pooled = get_split_features(fsljax.load(args.model), "pooled", split, store.fingerprint)
    features = np.sqrt(pooled.clip(0))  # easyfsl's PT-MAP discards negative values, so neither library gets any
    features /= np.linalg.norm(features, axis=1, keepdims=True)

    for task in (Task(shot=1), Task(shot=5)):
        episodes = next(sample_episodes(split.counts, task, args.episodes, seed=0, chunk_size=args.episodes))
        for name, (baseline, settings) in make_baselines(features.shape[1]).items():
            start = time.perf_counter()
            baseline_accuracies = compute_baseline_accuracies(baseline, features, task, episodes)
            baseline_seconds = (time.perf_counter() - start) / args.episodes

            classifier = CLASSIFIERS[name].with_settings(settings)
            start = time.perf_counter()
            accuracies = compute_accuracies(classifier, features, split.counts, task, FSLJAX_EPISODE_COUNT, seed=0)
            seconds = (time.perf_counter() - start) / FSLJAX_EPISODE_COUNT

            differences = accuracies[: args.episodes] - baseline_accuracies
            print(
                f"{task.shot}-shot {name:20} fsljax - easyfsl {differences.mean():+.2f} "
                f"± {compute_confidence_interval(differences):.2f} points; {1e3 * seconds:.3f} against "
                f"{1e3 * baseline_seconds:.2f} ms per episode, {baseline_seconds / seconds:.1f}x"
            )


if __name__ == "__main__":
    main()
