"""Small synthetic data sets that a network can learn."""

import numpy as np
from PIL import Image

TINY_OVERRIDES = {
    "model.width": 0.0625,
    "model.size": 16,
    "batch": 8,
    "epochs": 2,
    "eval.episodes": 100,
    "eval.val_episodes": 100,
    "eval.pixel_baseline": False,
}
# At the default learning rates, rounding errors make two runs diverge within a few steps.
LOW_RATE_ARGUMENTS = ["--config.optimizer.rate=1e-4", "--config.optimizer.muon_rate=1e-4", "--config.eval.tune=False"]
SPECIAL_CLASS_NAMES = ["=1+1", "[red]$x^$", "tea"]


def make_pattern_images(label, count, image_size=16, noise=30):
    rng = np.random.RandomState(label)
    pattern = np.asarray(Image.fromarray(rng.randint(0, 256, (4, 4, 3), np.uint8)).resize((image_size, image_size), 0))
    return (pattern + noise * rng.normal(size=(count, image_size, image_size, 3))).clip(0, 255).astype(np.uint8)


def make_distinct_images(label, count):
    """Return images that are noisy enough not to be near duplicates at a tiny model's input size."""
    return make_pattern_images(label, count, image_size=40, noise=110)


def write_class_images(directory, images, name="{}.png"):
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / name.format(index), "PNG")


def write_class_directories(root, class_count, images_per_class, first=0):
    for label in range(first, first + class_count):
        write_class_images(root / f"class{label}", make_pattern_images(label, images_per_class))
    return root


def read_directory_contents(directory):
    """Return the bytes of every file by path, to check that none was modified."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


def make_low_contrast_images(first_index, class_count, images_per_class):
    """Return low-contrast patterns under strong colour casts, which untrained features hardly separate."""
    color_casts = np.random.RandomState(first_index).uniform(40, 215, (class_count * images_per_class, 1, 1, 3))
    patterns = (
        np.concatenate(
            [make_pattern_images(label, first_index + images_per_class)[first_index:] for label in range(class_count)]
        )
        / 3
        - 42
    )
    return (patterns + color_casts).clip(0, 255).astype(np.uint8)
