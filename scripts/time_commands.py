"""Times every command and Python API call, on a small and a large dataset.

    python scripts/time_commands.py [small] [large]

The images are 32 px and the network is tiny, so the times measure the overhead around the network. The cache starts
empty. Each command runs once, and reuses the compiled programs and features of the preceding ones.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import fsljax

DATASET_SIZES = {"small": (5, 25), "large": (100, 100)}  # (classes per split, images per class)
SHOT_COUNT = 5
TRAIN_OPTIONS = "--config=quickstart --config.epochs=1 --config.base_pictures=10 --config.eval.tune=False"
COMMANDS = (
    "data data",
    f"train {TRAIN_OPTIONS} --data=data --workdir=run",
    "evaluate --model=run",
    "evaluate --model=run --classifier=soft_kmeans,alpha_tim --imbalance=2",
    "tune --model=run --out=tuned",
    "embed --model=run --out=features.npz data/val",
    "predict --model=run --support=support --csv --save=saved.fsl data/test",
    "predict --support=saved.fsl --json --suggest=20 data/test",
    "predict --support=saved.fsl data/test",
    "predict --model=run --support=support --classifier=smoothed_ridge data/test/test0 data/test/test1",
    "predict --support=saved.fsl --copy-to=sorted data/test",
    "predict --support=saved.fsl --sheet=sheet.png data/test",
    "score --support=saved.fsl --confusion=confusion.png data/test",
    "export --model=saved.fsl --out=classifier.bin",
    *(f"plot {kind} --model=run --out=plot.png" for kind in ("gradcam", "tsne", "entropy", "top3", "curves")),
    "report run",
)


def write_noisy_images(directory: Path, pattern: np.ndarray, image_count: int, rng: np.random.Generator) -> None:
    directory.mkdir(parents=True)
    for index, pixels in enumerate(pattern + rng.integers(0, 96, (image_count, 32, 32, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")


def write_dataset(class_count: int, class_size: int) -> None:
    """Writes data/SPLIT/CLASS/*, and support/CLASS/* for the test classes. Each class is one pattern plus noise."""
    rng = np.random.default_rng(0)
    for split in ("train", "val", "test"):
        for class_index in range(class_count):
            class_name = f"{split}{class_index}"
            pattern = rng.integers(0, 160, (4, 4, 3)).repeat(8, axis=0).repeat(8, axis=1)
            write_noisy_images(Path("data", split, class_name), pattern, class_size, rng)
            if split == "test":
                write_noisy_images(Path("support", class_name), pattern, SHOT_COUNT, rng)


def time_call(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `function`, prints its duration under `name`, and returns its result."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    print(f"{time.perf_counter() - start:7.2f} s  {name}", flush=True)
    return result


def time_python_api() -> None:
    model = time_call("load", fsljax.load, "run")
    split = time_call("open_data", fsljax.open_data, "data").split("test")
    images = split.pictures()
    support = images.reshape(len(split.classes), -1, 32, 32, 3)[:, :SHOT_COUNT]
    time_call("evaluate", fsljax.evaluate, model, "data")
    time_call("embed", model.embed, images)
    time_call("episode_logits", model.episode_logits, support, images)
    classifier = fsljax.FewShotClassifier(model)
    time_call("fit", classifier.fit, support.reshape(-1, 32, 32, 3), np.repeat(split.classes, SHOT_COUNT))
    time_call("classify", classifier.classify, images)
    time_call("partial_fit, one image", classifier.partial_fit, images[-1:], split.classes[-1:])
    time_call("predict, one image", classifier.predict, images[:1])
    time_call("predict, a second image", classifier.predict, images[1:2])
    time_call("save", classifier.save, "python.fsl")
    time_call("FewShotClassifier.load", fsljax.FewShotClassifier.load, "python.fsl")


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        for size_name in sys.argv[1:] or DATASET_SIZES:
            class_count, class_size = DATASET_SIZES[size_name]
            Path(root, size_name).mkdir()
            os.chdir(Path(root, size_name))
            os.environ["FSLJAX_HOME"] = str(Path("home").absolute())
            print(f"{size_name}: {class_count} classes per split, {class_size} images per class", flush=True)
            write_dataset(class_count, class_size)
            for command in COMMANDS:
                arguments = [sys.executable, "-m", "fsljax.main", *command.split()]
                time_call(f"fsljax {command}", subprocess.run, arguments, check=True, capture_output=True)
            time_python_api()


if __name__ == "__main__":
    main()
