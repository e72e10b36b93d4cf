"""Decodes images to RGB pixels. Training and prediction share this one code path."""

import contextlib
import functools
import importlib.util
import io
import logging
import os
import warnings
from collections.abc import Callable
from typing import IO, NamedTuple

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageSequence, UnidentifiedImageError
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from fsljax.errors import UserError, make_missing_extra_error
from fsljax.images import deep_color, orientation, pixel_modes, tiff

# Pillow is restricted to these formats, because some of its other decoders run an external program.
_FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF"]
_HEIC_SUFFIXES = (".heic", ".heif")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".avif"),
    *_HEIC_SUFFIXES,
)
if importlib.util.find_spec("pillow_heif"):
    importlib.import_module("pillow_heif").register_heif_opener()
    _FORMATS.append("HEIF")

# Phone cameras produce 108-megapixel images. Pillow still rejects those above 179 megapixels, from the header.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Malformed EXIF tags do not affect the pixels, and Pillow's warnings about them name no file.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")
# These libraries log the errors that they raise, which would otherwise be printed twice.
for _library in ("PIL", "tifffile"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


class CroppedImage(NamedTuple):
    """A rectangular region of an image file.

    Attributes:
        source: The path or the encoded bytes of the file.
        box: (left, top, right, bottom), in the file's pixel coordinates.
    """

    source: str | bytes
    box: tuple[float, float, float, float]


ImageSource = str | os.PathLike[str] | bytes | IO[bytes] | np.ndarray | Image.Image | CroppedImage
_FileOpener = Callable[[IO[bytes]], Image.Image]


class DecodedImage(NamedTuple):
    """An image resized to a square.

    Attributes:
        pixels: The RGB pixels.
        aspect: Width divided by height, before resizing.
    """

    pixels: UInt8[np.ndarray, "size size 3"]
    aspect: float


def decode_image(source: ImageSource, image_size: int, resample: str = "bicubic") -> DecodedImage:
    """Decode an image, apply its EXIF orientation, and resize it to a square without cropping.

    Args:
        source: A path, encoded bytes, a binary file, a uint8 array, a Pillow image or a `CroppedImage`.
        image_size: The width and height of the result, in pixels.
        resample: The name of a Pillow resampling filter.

    Returns:
        The RGB pixels and the original aspect ratio.

    Raises:
        UserError: If `source` cannot be decoded. The message names the file.
    """
    if isinstance(source, np.ndarray) and source.shape == (image_size, image_size, 3) and source.dtype == np.uint8:
        return DecodedImage(source, 1.0)
    return resize_to_square(open_upright_image(source, image_size), image_size, resample)


def try_decode_image(source: ImageSource, image_size: int, resample: str = "bicubic") -> DecodedImage | str:
    """Call `decode_image` with the same arguments, and return the error message instead of raising `UserError`."""
    try:
        return decode_image(source, image_size, resample)
    except UserError as error:
        return str(error)


def open_upright_image(source: ImageSource, target_size: int) -> Image.Image:
    """Decode an image to 8-bit RGB and apply its EXIF orientation, without resizing it.

    Args:
        source: Any source that `decode_image` accepts.
        target_size: The size that the caller will resize to. A much larger JPEG is decoded at a reduced scale.

    Returns:
        A Pillow image in RGB mode.

    Raises:
        UserError: If `source` cannot be decoded. The message names the file.
    """
    try:
        with contextlib.ExitStack() as stack:
            image = _open_source(source, stack, functools.partial(_open_complete_image, target_size=target_size))
            return pixel_modes.convert_to_rgb(_convert_to_upright_8_bit(image))
    except Exception as error:  # Pillow's decoders raise many exception types for a corrupt file
        raise UserError(f"{_get_source_name(source)}: {_describe_error(source, error)}") from error


def resize_to_square(image: Image.Image, image_size: int, resample: str = "bicubic") -> DecodedImage:
    """Resize `image` to `image_size` by `image_size` with the Pillow filter `resample`, without cropping."""
    pixels = np.asarray(image.resize((image_size, image_size), Image.Resampling[resample.upper()]))
    return DecodedImage(pixels, image.width / image.height)


def read_image_size(source: ImageSource) -> tuple[int, int]:
    """Return (width, height) from the header of `source`, or (0, 0) if it is not an image."""
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        return _open_source(source, stack, _open_header).size
    return 0, 0


def _open_source(source: ImageSource, stack: contextlib.ExitStack, open_file: _FileOpener) -> Image.Image:
    """Convert any kind of source to a Pillow image. `stack` closes the file that is opened for a path."""
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, CroppedImage):
        image = _open_source(source.source, stack, _open_complete_image)
        box_limits = (image.width, image.height, image.width, image.height)
        return image.crop(tuple(np.clip(source.box, 0, box_limits).tolist()))
    if isinstance(source, str | os.PathLike):
        return open_file(stack.enter_context(open(source, "rb")))
    if isinstance(source, bytes):
        return open_file(io.BytesIO(source))
    if hasattr(source, "read"):
        return open_file(source if source.seekable() else io.BytesIO(source.read()))  # type: ignore[arg-type, union-attr]
    return _convert_array(np.asarray(source))


def _convert_array(array: np.ndarray) -> Image.Image:
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if array.dtype != np.uint8 or not has_image_shape:
        raise ValueError(f"expected uint8 [height, width, channels], got {array.dtype} {list(array.shape)}")
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _open_header(file: IO[bytes]) -> Image.Image:
    """Open the file lazily, except for a TIFF that Pillow does not support."""
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        if not tiff.is_tiff(file):
            raise
        return tiff.read_tiff(file)


def _open_complete_image(file: IO[bytes], target_size: int | None = None) -> Image.Image:
    """Return all of the file's image data as one image. Raises ValueError if one image cannot represent it."""
    if tiff.is_tiff(file):
        return tiff.read_tiff(file)
    image = Image.open(file, formats=_FORMATS)
    _check_single_frame(image)
    if target_size:
        # A JPEG decodes much faster at 1/2, 1/4 or 1/8 scale.
        min_size = target_size * 3 // 2
        image.draft(None, (min_size, min_size))
    return deep_color.read_deep_color(file, image) if deep_color.is_deep_color(image) else image


def _check_single_frame(image: Image.Image) -> None:
    """Reject an animation or an image sequence, unless all its frames are equal."""
    # The additional images in a camera's JPEG are previews, gain maps, depth maps or a second view of the first.
    if image.format == "MPO":
        return
    frame_count = getattr(image, "n_frames", 1)
    if frame_count == 1:
        return
    frames = (frame.convert("RGBA").tobytes() for frame in ImageSequence.Iterator(image))
    first_frame = next(frames)
    if any(frame != first_frame for frame in frames):
        raise ValueError(f"the file has {frame_count} frames; save the frame to classify as a separate file")
    image.seek(0)


def _convert_to_upright_8_bit(image: Image.Image) -> Image.Image:
    """Apply the orientation, and scale high-bit-depth grayscale, which Pillow's conversion would clip to white."""
    tiff_tags = getattr(image, "tag_v2", {})  # the rotated copy has no tags
    image = orientation.apply_orientation(image)
    if image.width == 0 or image.height == 0:
        raise ValueError("the image has no pixels")
    if not (image.mode.startswith("I") or image.mode == "F"):
        return image
    values = np.asarray(image)
    is_unsigned = image.mode == "I" and tiff_tags and tiff_tags.get(SAMPLEFORMAT, (1,)) == (1,)
    gray = pixel_modes.scale_to_uint8(values.view(np.uint32) if is_unsigned else values)
    # Pillow applies WhiteIsZero only up to 8 bits.
    is_white_zero = tiff_tags.get(PHOTOMETRIC_INTERPRETATION) == 0
    return Image.fromarray(255 - gray if is_white_zero else gray)


def _get_source_name(source: ImageSource) -> str:
    if isinstance(source, CroppedImage):
        return _get_source_name(source.source)
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "in-memory image"


def _describe_error(source: ImageSource, error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"more than {2 * (Image.MAX_IMAGE_PIXELS or 0) / 1e6:.0f} million pixels; downscale it first"
    if not isinstance(error, UnidentifiedImageError):
        return getattr(error, "strerror", None) or str(error)
    if "HEIF" not in _FORMATS and _get_source_name(source).lower().endswith(_HEIC_SUFFIXES):
        return str(make_missing_extra_error("HEIC", "heic"))
    return "empty, damaged, or not an image"
