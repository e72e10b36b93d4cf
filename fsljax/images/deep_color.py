"""Reads PNG and PPM files with 16-bit color, of which Pillow keeps only the high byte."""

from typing import IO

import numpy as np
from PIL import Image

from fsljax.images.orientation import ORIENTATION_TAG, read_orientation
from fsljax.images.pixel_modes import add_alpha, merge_channels

_PNG_RAW_MODES = ("RGB;16B", "RGBA;16B", "LA;16B")


def is_deep_color(image: Image.Image) -> bool:
    """Whether `image`, which is opened but not yet loaded, has several channels of more than 8 bits."""
    if image.format not in ("PNG", "PPM"):
        return False
    tile = image.tile[0]  # type: ignore[attr-defined]
    if image.format == "PNG":
        return tile.args in _PNG_RAW_MODES
    # A lower maxval states the range of the samples, and Pillow scales by it.
    return image.mode == "RGB" and tile.codec_name == "ppm" and tile.args[1] == 65535


def read_deep_color(file: IO[bytes], header: Image.Image) -> Image.Image:
    """Decode a PNG or PPM file at its full bit depth, and scale it to 8 bits.

    Args:
        file: A seekable binary file.
        header: The same file, opened by Pillow but not yet loaded.

    Returns:
        An 8-bit image with the file's alpha channel and EXIF orientation tag.
    """
    if header.format == "PPM":
        file.seek(header.tile[0].offset)  # type: ignore[attr-defined]
        shape = header.height, header.width, 3
        return merge_channels(np.frombuffer(file.read(), ">u2", int(np.prod(shape))).reshape(shape))

    import imagecodecs

    orientation = read_orientation(header)
    file.seek(0)
    samples = imagecodecs.png_decode(file.read())
    has_alpha = samples.shape[-1] in (2, 4)
    image = merge_channels(samples[..., :-1] if has_alpha else samples)
    if has_alpha:
        add_alpha(image, samples[..., -1])
    image.getexif()[ORIENTATION_TAG] = orientation
    return image
