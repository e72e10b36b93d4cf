"""Advice for images whose detail is lost when they are resized to the model's square input."""

from collections.abc import Sequence

from fsljax.images.decode import read_image_size

_SAMPLE_COUNT = 64
_MIN_ASPECT_RATIO = 2
_MIN_DOWNSCALING_FACTOR = 8
_SUFFICIENT_ACCURACY = 90  # per cent


def get_resolution_advice(paths: Sequence[str], input_size: int, accuracy: float | None) -> str | None:
    """Returns advice if accuracy is low and the median image is elongated or very large, and otherwise None.

    Args:
        paths: The image files, of which an evenly spaced sample is inspected.
        input_size: The model's input size, in pixels.
        accuracy: In per cent. If it is None, only elongated images get advice.
    """
    if accuracy is not None and accuracy >= _SUFFICIENT_ACCURACY:
        return None
    stride = 1 + len(paths) // _SAMPLE_COUNT
    sizes = [size for size in map(read_image_size, paths[::stride]) if all(size)]
    if not sizes:
        return None
    width, height = sorted(sizes, key=max)[len(sizes) // 2]
    aspect_ratio = max(width, height) / min(width, height)
    factor = max(width, height) / input_size
    is_elongated = aspect_ratio >= _MIN_ASPECT_RATIO and factor > 1
    is_large = accuracy is not None and factor >= _MIN_DOWNSCALING_FACTOR
    if not (is_elongated or is_large):
        return None
    return (
        f"The median image size is {width}x{height} px (aspect ratio {aspect_ratio:.1f}:1), and the model resizes it "
        f"to {input_size}x{input_size} px, downscaling it {factor:.0f} times. If the subject fills only part of the "
        "image, that lowers accuracy even when every label is correct. Crop the images to the subject, or raise --size."
    )
