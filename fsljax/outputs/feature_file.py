"""The npz file that `embed` writes."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from fsljax import files


def write_feature_file(path: files.PathLike, image_paths: Sequence[str], features: Float[np.ndarray, "n d"]) -> None:
    """Atomically writes `image_paths` and `features` to `path`, as the arrays `paths` and `features`."""
    with files.atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, paths=np.array(image_paths), features=features)


def is_feature_file(path: Path) -> bool:
    """Whether the file at `path` holds exactly the arrays that `write_feature_file` writes."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist() == ["paths.npy", "features.npy"]
    except zipfile.BadZipFile:
        return False
