"""A baseline for `fsljax predict`, written with transformers and scikit-learn.

    python scripts/transformers_predict.py SUPPORT_DIR QUERY_DIR

It decodes JPEG files at reduced size in a thread pool, and computes in bfloat16 if the processor supports it.
"""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import Normalizer

MODEL_NAME = "facebook/dinov2-small"
BATCH_SIZE = 8
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)

Embedder = Callable[[Sequence[Any]], np.ndarray]  # from image paths to features


def load_image(path: Any) -> np.ndarray:
    """Returns a normalised image of shape [3, 224, 224]."""
    image = Image.open(path)
    image.draft(None, (336, 336))
    pixels = np.asarray(ImageOps.exif_transpose(image).convert("RGB").resize((224, 224), Image.Resampling.BICUBIC))
    return ((pixels / np.float32(255) - MEAN) / STD).transpose(2, 0, 1)


def embed_in_batches(embed_batch: Callable[[np.ndarray], np.ndarray], paths: Sequence[Any]) -> np.ndarray:
    features = []
    with ThreadPoolExecutor(2) as pool:
        images = pool.map(load_image, paths)
        for start in range(0, len(paths), BATCH_SIZE):
            batch = [next(images) for _ in paths[start : start + BATCH_SIZE]]
            features.append(embed_batch(np.stack(batch)))
    return np.concatenate(features)


def get_device_and_dtype() -> tuple[str, Any]:
    """Returns the PyTorch device and its fastest dtype."""
    import torch

    if torch.cuda.is_available():
        return "cuda", torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return "cpu", torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def load_embedder() -> Embedder:
    import torch
    from transformers import Dinov2Model

    device, dtype = get_device_and_dtype()
    model = Dinov2Model.from_pretrained(MODEL_NAME, dtype=dtype, local_files_only=True).to(device)

    @torch.inference_mode()
    def embed_batch(images: np.ndarray) -> np.ndarray:
        return model(torch.from_numpy(images).to(device, dtype)).pooler_output.float().cpu().numpy()

    return lambda paths: embed_in_batches(embed_batch, paths)


def make_classifier() -> Pipeline:
    return make_pipeline(Normalizer(), RidgeClassifier(0.5))


def list_support(directory: str) -> tuple[list[Path], list[str]]:
    """Returns the path and the class name of each file `directory/CLASS/*`."""
    paths = sorted(Path(directory).glob("*/*"))
    return paths, [path.parent.name for path in paths]


def print_predictions(embed: Embedder, support_directory: str, query_directory: str) -> None:
    support_paths, support_labels = list_support(support_directory)
    query_paths = sorted(Path(query_directory).iterdir())
    classifier = make_classifier().fit(embed(support_paths), support_labels)
    for path, label in zip(query_paths, classifier.predict(embed(query_paths)), strict=True):
        print(path, label)


if __name__ == "__main__":
    print_predictions(load_embedder(), *sys.argv[1:])
