"""The interface of an export format, and the functions that several formats share."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fsljax.model import Model
from fsljax.prediction.image_functions import ImageFunction, make_embedding_function, make_probability_function
from fsljax.prediction.predictor import Predictor
from fsljax.transforms.preprocess import Preprocessing

Source = Model | Predictor


class ExportedFile(NamedTuple):
    """The content of a file, and the lines that tell its user how to load it."""

    content: bytes | bytearray
    usage: list[str]


class ExportFormat(NamedTuple):
    """A file format.

    Attributes:
        kind: What a file in this format is called in error messages.
        serialize: Converts a model or a classifier.
        is_own_file: Whether an existing file is an earlier result of `serialize`.
    """

    kind: str
    serialize: Callable[[Source], ExportedFile]
    is_own_file: Callable[[Path], bool]


def make_image_function(source: Source) -> ImageFunction:
    """Returns the function from images to a classifier's probabilities, or to a model's features."""
    return make_probability_function(source) if isinstance(source, Predictor) else make_embedding_function(source)


def describe_input(preprocessing: Preprocessing) -> str:
    """Returns the usage line that tells how to prepare images for an image function."""
    size, resample = preprocessing.resize, preprocessing.resample
    return (
        f"It takes uint8 RGB [batch, {size}, {size}, 3], resized with the {resample} filter: "
        f"image.resize(({size}, {size}), PIL.Image.Resampling.{resample.upper()})"
    )
