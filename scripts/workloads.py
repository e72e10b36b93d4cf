"""The fsljax workloads of scripts/benchmark.py. They use random images, since speed does not depend on content."""

import functools
import io
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

import fsljax
from fsljax import devices
from fsljax.config.recipes import get_preprocessing
from fsljax.datasets.store import INDEX_DTYPE, Split
from fsljax.datasets.tasks import Task
from fsljax.evaluation.features import get_split_features
from fsljax.evaluation.scoring import compute_accuracies
from fsljax.methods import METHODS
from fsljax.methods.base import TrainingContext
from fsljax.training import feed, optimizer, step

SEED = np.uint32(0)
TEST_CLASS_COUNT = 20


@functools.cache
def make_random_split(class_count: int, class_size: int, image_size: int) -> Split:
    index = np.zeros(class_count * class_size, INDEX_DTYPE)
    index["row"] = np.arange(len(index))
    index["aspect"] = 1
    pixels = np.random.default_rng(0).integers(0, 256, (len(index), image_size, image_size, 3), np.uint8)
    class_names = tuple(map(str, range(class_count)))
    return Split("train", class_names, np.full(class_count, class_size, np.int32), index, pixels)


class TrainingWorkload:
    """The training method of a config, on 64 classes of random images of `stored_size` pixels."""

    def __init__(self, config_name: str, overrides: dict[str, Any], stored_size: int = 32) -> None:
        self.config = fsljax.load_config(config_name, overrides)
        self.split = make_random_split(64, 100, stored_size)
        context = TrainingContext(self.config, self.split, get_preprocessing(self.config))
        self.method = METHODS[self.config.method](context)
        self.optimizer = optimizer.build_optimizer(self.config.optimizer, 10_000)

    def _init_state(self) -> step.TrainState:
        variables = step.init_variables(self.method, self.config.model.size, SEED)
        return step.init_state(self.method, self.optimizer, variables)

    def make_steps(self, step_count: int, stream: bool = False) -> Callable[[], None]:
        """Returns a function that runs `step_count` training steps, including sampling and augmentation."""
        train_steps = step.compile_steps(self.method, self.optimizer, step_count)
        first_steps = itertools.count(0, step_count)
        state = jax.jit(self._init_state, out_shardings=devices.get_sharding())()
        if stream:
            batches = feed.iterate_streamed_batches(self.split, self.method, SEED, range(0, 10**6, step_count))
        else:
            batches = feed.iterate_resident_batches(self.split)

        def run_steps() -> None:
            nonlocal state
            state, metrics = train_steps(state, next(batches), SEED, next(first_steps))
            jax.block_until_ready(metrics)

        return run_steps

    def init_model(self) -> fsljax.Model:
        variables = jax.jit(self._init_state)().variables
        return fsljax.Model(self.method.network, variables, get_preprocessing(self.config))


def make_evaluation_workload(
    model: fsljax.Model, classifier: str, shot: int, class_size: int, episode_count: int
) -> Callable[[], np.ndarray]:
    """Returns a function that embeds `TEST_CLASS_COUNT` classes, uncached, and returns each episode's accuracy."""
    resolved = model.resolve_classifier(classifier)
    split = make_random_split(TEST_CLASS_COUNT, class_size, 32)

    def evaluate() -> np.ndarray:
        features = get_split_features(model, resolved.features, split)
        return compute_accuracies(resolved.classifier, features, split.counts, Task(shot=shot), episode_count, seed=0)

    return evaluate


def make_matmul_workload(size: int) -> tuple[Callable[[], Any], int]:
    """Returns a function that multiplies large matrices, which reaches the device's peak speed, and its FLOP count."""
    matrix = jax.random.normal(jax.random.key(0), (size, size), devices.get_native_dtype())
    multiply = jax.jit(lambda x: x @ x @ x @ x @ x)
    return lambda: multiply(matrix).block_until_ready(), 8 * size**3


def write_arrays(root: Path) -> None:
    """Writes data.npz, whose train split is as large as CIFAR-FS's, and base.npy, which holds that split by class."""
    splits = {
        "train": make_random_split(64, 600, 32),
        "val": make_random_split(5, 20, 32),
        "test": make_random_split(6, 20, 32),
    }
    arrays: dict[str, Any] = {}
    for index, (name, split) in enumerate(splits.items()):  # the offsets make the splits' images and labels distinct
        arrays[f"{name}_images"] = split.pixels + np.uint8(index)
        arrays[f"{name}_labels"] = split.labels + 100 * index
    np.savez(root / "data.npz", **arrays)
    np.save(root / "base.npy", splits["train"].pixels.reshape(64, 600, 32, 32, 3))


def make_synthetic_jpeg(rng: np.random.Generator) -> bytes:
    """Returns a smooth 3-megapixel image."""
    image = Image.fromarray(rng.integers(0, 256, (30, 40, 3), np.uint8)).resize((2000, 1500))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def write_jpegs(root: Path, source_directory: str, query_count: int) -> None:
    """Writes JPEG files, no two with the same bytes.

    Args:
        root: Receives `support`, with 5 classes of 3 images, and `queries`.
        source_directory: Real JPEG files to copy, or an empty string for synthetic ones.
        query_count: The number of files in `queries`.
    """
    rng = np.random.default_rng(0)
    if source_directory:
        jpegs = [path.read_bytes() for path in sorted(Path(source_directory).rglob("*.jpg"))]
    else:
        jpegs = [make_synthetic_jpeg(rng) for _ in range(5)]
    names = [f"support/{index % 5}/{index}.jpg" for index in range(15)]
    names += [f"queries/{index}.jpg" for index in range(query_count)]
    for name, jpeg_index in zip(names, itertools.cycle(rng.permutation(len(jpegs)))):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(jpegs[jpeg_index] + name.encode())  # decoders ignore trailing bytes
