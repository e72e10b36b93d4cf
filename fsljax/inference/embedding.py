"""Runs a compiled function over many images, in fixed-size batches with prefetching."""

import collections
import io
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array, PyTree, UInt8
from PIL import Image

from fsljax import console, devices
from fsljax.datasets.store import Split
from fsljax.errors import UserError
from fsljax.images.decode import ImageSource, try_decode_image
from fsljax.transforms.preprocess import Preprocessing

T = TypeVar("T")
ImageBatch = UInt8[np.ndarray, "n input_size input_size 3"]
PaddedBatch = tuple[PyTree, int]  # features on the device, and the number of rows that are not padding

_MAX_DECODE_THREADS = 16


class Encoder(NamedTuple):
    """A compiled feature extractor.

    Attributes:
        preprocessing: Determines the size at which images are decoded.
        function: Maps a batch of images to a tree of arrays with one row per image.
    """

    preprocessing: Preprocessing
    function: Callable[[UInt8[Array, "n input_size input_size 3"]], PyTree]

    @property
    def batch_size(self) -> int:
        """A fixed size, so that nothing recompiles and an image's features do not depend on the rest of its batch."""
        if devices.is_cpu_backend():
            pixel_budget, min_size, max_size = 2**16, 4, 64
        else:
            pixel_budget, min_size, max_size = 2**21, 16, 1024
        image_count = max(pixel_budget // self.preprocessing.size**2, min_size)
        power_of_two = 2 ** (image_count.bit_length() - 1)
        return devices.get_mesh().size * min(power_of_two, max_size)


def prefetch(items: Iterable[T]) -> Iterator[T]:
    """Yields `items` while evaluating one item ahead, so that asynchronous work overlaps with the consumer's."""
    buffer: list[T] = []
    for item in items:
        yield from buffer
        buffer = [item]
    yield from buffer


def pad_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    """Pads the leading axis of `array` with zeros to length `row_count`."""
    if len(array) == row_count:
        return array
    padding = np.zeros((row_count - len(array), *array.shape[1:]), array.dtype)
    return np.concatenate([array, padding])


def encode_split(encoder: Encoder, split: Split) -> Iterator[PaddedBatch]:
    """Encodes every image of a split, in order.

    Args:
        encoder: The feature extractor.
        split: The images.

    Returns:
        An iterator over each batch's padded features, on the device, and its number of valid rows.
    """
    batch_size = encoder.batch_size
    batches = (split.pictures(slice(start, start + batch_size)) for start in range(0, len(split), batch_size))
    return _run_encoder(encoder, batches, len(split))


def to_image_list(images: Iterable[ImageSource]) -> list[ImageSource]:
    """Validates a user's collection of images.

    Args:
        images: Paths, open files, PIL images or arrays, or one array with a leading batch axis.

    Returns:
        One list entry per image.

    Raises:
        UserError: If `images` is empty, is a single image, or is an array of ambiguous shape.
    """
    if _is_single_image(images):
        raise UserError("Expected a sequence of images, but got a single image. Wrap it in a list.")
    if isinstance(images, np.ndarray | jax.Array) and images.ndim == len(images) == 3:
        raise UserError(
            f"An array of shape {list(images.shape)} is ambiguous: one image with channels first, or three greyscale "
            "images. Pass [array.transpose(1, 2, 0)] for the former, or list(array) for the latter."
        )
    image_list = list(np.asarray(images) if isinstance(images, jax.Array) else images)
    if not image_list:
        raise UserError("Expected at least one image, but got none.")
    return image_list


def _is_single_image(value: object) -> bool:
    if isinstance(value, np.ndarray):
        has_image_shape = value.ndim == 2 or (value.ndim == 3 and value.shape[-1] <= 4)
        return value.dtype == np.uint8 and has_image_shape
    return isinstance(value, str | bytes | os.PathLike | io.IOBase | Image.Image)


def encode_images(encoder: Encoder, images: Iterable[ImageSource]) -> np.ndarray:
    """Decodes and encodes images.

    Args:
        encoder: The feature extractor.
        images: Anything that `to_image_list` accepts.

    Returns:
        Features with one row per image.

    Raises:
        UserError: If any image cannot be decoded.
    """
    decode_errors: dict[int, str] = {}
    batches = [features for _, features in encode_batches(encoder, to_image_list(images), decode_errors)]
    check_all_readable(decode_errors)
    return _concatenate_trees(batches)


def check_all_readable(decode_errors: dict[int, str]) -> None:
    """Raises a `UserError` that lists `decode_errors`, which maps image indices to messages, unless it is empty."""
    if decode_errors:
        details = "\n  ".join(f"[{index}] {message}" for index, message in decode_errors.items())
        raise UserError(f"{len(decode_errors)} image(s) cannot be read. Repair or remove them:\n  {details}")


def encode_batches(
    encoder: Encoder, images: Sequence[ImageSource], decode_errors: dict[int, str]
) -> Generator[tuple[list[int], Any], None, None]:
    """Decodes images in a thread pool and encodes them batch by batch, skipping the unreadable ones.

    Args:
        encoder: The feature extractor.
        images: The images to decode.
        decode_errors: Receives the error message of each unreadable image, keyed by its index.

    Yields:
        A batch's indices into `images`, and its features on the host.
    """
    preprocessing = encoder.preprocessing
    batch_size = encoder.batch_size
    starts = range(0, len(images), batch_size)
    pending_indices: collections.deque[list[int]] = collections.deque()

    def submit_batches(pool: ThreadPoolExecutor) -> Iterator[list[Future[Any]]]:
        for start in starts:
            yield [
                pool.submit(try_decode_image, image, preprocessing.resize, preprocessing.resample)
                for image in images[start : start + batch_size]
            ]

    def decode_batches(pool: ThreadPoolExecutor) -> Iterator[ImageBatch]:
        for start, futures in zip(starts, prefetch(submit_batches(pool)), strict=True):
            pixels_by_index = {}
            for index, future in enumerate(futures, start):
                result = future.result()
                if isinstance(result, str):
                    decode_errors[index] = result
                else:
                    pixels_by_index[index] = result.pixels
            if pixels_by_index:
                pending_indices.append(list(pixels_by_index))
                yield np.stack(list(pixels_by_index.values()))

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_DECODE_THREADS)) as pool:
        for features in copy_batches_to_host(_run_encoder(encoder, decode_batches(pool), len(images))):
            yield pending_indices.popleft(), features


def copy_batches_to_host(batches: Iterable[PaddedBatch]) -> Iterator[PyTree]:
    """Yields the features of each of `batches` as NumPy arrays, without padding."""
    for features, row_count in batches:
        yield jax.tree.map(lambda leaf, row_count=row_count: np.asarray(leaf)[:row_count], features)


def concatenate_batches(batches: Iterable[PaddedBatch]) -> Any:
    """Concatenates the features of `batches` on the host, without padding. Returns None if there are no batches."""
    return _concatenate_trees(list(copy_batches_to_host(batches)))


def _concatenate_trees(trees: list[PyTree]) -> Any:
    if not trees:
        return None
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def _run_encoder(encoder: Encoder, batches: Iterable[ImageBatch], image_count: int) -> Iterator[PaddedBatch]:
    def dispatch_batch(batch: ImageBatch) -> PaddedBatch:
        inputs = devices.put_on_mesh(pad_rows(batch, encoder.batch_size), "data")
        return encoder.function(inputs), len(batch)

    with console.show_progress("Embedding", image_count, "images") as advance:
        for features, row_count in prefetch(map(dispatch_batch, batches)):
            yield jax.block_until_ready(features), row_count
            advance(row_count)
