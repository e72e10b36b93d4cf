"""Prints a Markdown table of `predict`'s accuracy against images per second, with one row per backbone.

    python scripts/compare_backbones.py SETS [MODEL ...]

SETS holds one directory per dataset, each with one directory per class. Accuracy is the mean over the datasets, and
every model gets the same episodes. Throughput includes decoding, and excludes loading, compilation and the feature
cache. Run it on an idle machine.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from image_datasets import Dataset, load_model

from fsljax import console, devices
from fsljax.inference.embedding import encode_images
from fsljax.model import Model
from fsljax.outputs import job_inputs

MODELS = (
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
    "timm/convnext_tiny.fb_in22k",
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "facebook/dinov2-small",
    "facebook/dinov2-with-registers-small",
    "google/vit-base-patch16-224",
    "google/siglip-base-patch16-224",
    "facebook/dinov2-base",
)


def read_dataset(directory: Path, model_name: str) -> Dataset:
    paths, class_names = job_inputs.read_support(str(directory))
    return Dataset(directory.name, tuple(paths), np.unique(class_names, return_inverse=True)[1], model_name)


def measure_accuracy(datasets: list[Dataset], shot: int, episode_count: int) -> float:
    return statistics.fmean(
        dataset.compute_accuracy(support, queries)
        for dataset in datasets
        for support, queries in dataset.sample_episodes(shot, episode_count)
    )


def measure_throughput(model: Model, paths: Sequence[str], repeat_count: int) -> float:
    """Returns the images per second of the median pass over `paths`, after one pass that compiles."""
    encoder = model.get_encoder("tuned")
    durations = []
    for _ in range(1 + repeat_count):
        start_time = time.perf_counter()
        encode_images(encoder, paths)
        durations.append(time.perf_counter() - start_time)
    return len(paths) / statistics.median(durations[1:])


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", metavar="SETS", type=Path)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=MODELS)
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 5])
    parser.add_argument("--draws", type=int, default=20, help="episodes per dataset and shot count")
    parser.add_argument("--timed-images", type=int, default=64, help="images per timed pass")
    parser.add_argument("--repeats", type=int, default=3, help="timed passes")
    args = parser.parse_args()
    console.disable_logging()
    directories = sorted(path for path in args.root.iterdir() if path.is_dir())

    print(f"{len(directories)} datasets, {args.draws} episodes each, on {devices.describe_devices()}\n")
    header = ["Model", "Parameters", "Precision", *(f"{shot}-shot" for shot in args.shots), "Images/s"]
    print_row(*header)
    print_row(*["---"] * len(header))
    for name in args.models:
        model = load_model(name)
        datasets = [read_dataset(directory, name) for directory in directories]
        accuracies = [f"{measure_accuracy(datasets, shot, args.draws):.1f}" for shot in args.shots]
        all_paths = [path for dataset in datasets for path in dataset.paths]
        timed_paths = np.random.default_rng(0).permutation(all_paths)[: args.timed_images].tolist()
        throughput = measure_throughput(model, timed_paths, args.repeats)
        parameter_count = sum(leaf.size for leaf in jax.tree.leaves(model.variables["params"]))
        print_row(f"`{name}`", f"{parameter_count / 1e6:.0f} M", model.network.dtype, *accuracies, f"{throughput:.1f}")
        load_model.cache_clear()  # frees the weights


if __name__ == "__main__":
    main()
