"""Converts images of any bit depth, with or without transparency, to the 8-bit RGB that a viewer would show."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Num, UInt8
from PIL import Image

PixelValues = Num[np.ndarray, "height width ..."]

_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
_FLOAT_WHITE_LEVELS = (1, 255, 65535)
_RANGE_SAMPLE_SIZE = 2**16  # the number of values from which the range is estimated
_MIN_LEVEL_COUNT = 8  # fewer distinct values could match a quantization grid by coincidence
_OUTLIER_FRACTION = 1e-3  # at both ends of the range, for hot pixels and no-data markers
_MIN_LIGHT_LUMINANCE = 224
_MAX_LIGHT_FRACTION = 0.75  # above this, an image is composited on black


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert an 8-bit `image` to RGB, and composite any transparency on a solid background."""
    if image.has_transparency_data:
        image = image.convert("RGBA")
        background = Image.new("RGBA", image.size, _select_background_color(image))
        image = Image.alpha_composite(background, image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _select_background_color(image: Image.Image) -> str:
    """The color of transparent pixels is arbitrary. Viewers show white, but that would hide a white icon."""
    opacity = np.asarray(image.getchannel("A"))
    is_light = np.asarray(image.convert("L")) >= _MIN_LIGHT_LUMINANCE
    return "black" if opacity[is_light].sum() > _MAX_LIGHT_FRACTION * opacity.sum() else "white"


def merge_channels(color: Num[np.ndarray, "height width channels"]) -> Image.Image:
    """Build an 8-bit image from `color`: 1 channel (gray), or 2 or 3 (red, green and blue), of any bit depth."""
    pixels = color if color.dtype == np.uint8 else scale_to_uint8(color)
    if pixels.shape[-1] == 2:
        pixels = np.pad(pixels, [(0, 0), (0, 0), (0, 1)])
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def add_alpha(image: Image.Image, alpha: PixelValues) -> None:
    """Add `alpha`, of any bit depth, to `image` in place. Its maximum is opaque: a sensor may not fill the range."""
    if np.ptp(alpha):
        image.putalpha(Image.fromarray(np.round(alpha.clip(0) / alpha.max() * 255).astype(np.uint8)))


def scale_to_uint8(values: PixelValues) -> UInt8[np.ndarray, "height width ..."]:
    """Scale the pixel values of one image to 8 bits.

    A file does not state how much of its bit depth is used, so `black_level` and `step` are estimated from `values`.

    Args:
        values: Integer or floating-point pixel values.

    Returns:
        `clip(round((values - black_level) / step), 0, 255)`, with 0 for NaN.
    """
    flat_values = values.ravel()
    stride = (len(flat_values) // _RANGE_SAMPLE_SIZE) | 1
    sample = flat_values[::stride].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return np.zeros(values.shape, np.uint8)
    black_level, step = _estimate_scale(sample, is_integer=values.dtype.kind != "f")
    return np.nan_to_num((values - np.float64(black_level)) / step + 0.5).clip(0, 255).astype(np.uint8)


def _estimate_scale(sample: Float[np.ndarray, " n"], is_integer: bool) -> tuple[float, float]:
    """Return the black level, and the step between consecutive 8-bit levels."""
    levels = np.unique(_remove_outliers(sample))
    low, high = levels[0], levels[-1]
    standard_levels = [2**bits - 1 for bits in _SENSOR_BIT_DEPTHS] if is_integer else _FLOAT_WHITE_LEVELS
    white_levels = [white_level for white_level in standard_levels if low >= 0 and high <= white_level]

    # An image that was converted from 8 bits recovers its original levels, however dark it is.
    if len(levels) >= _MIN_LEVEL_COUNT:
        for black_level, step in _iterate_candidate_scales(levels, white_levels, is_integer):
            if _matches_8_bit_grid(levels, black_level, step, is_integer):
                return black_level, step
    # An image that spans at least half of a standard range keeps its brightness.
    if white_levels and (low == high or high - low >= white_levels[0] / 2):
        return 0, white_levels[0] / 255
    # Any other image is min-max normalized.
    return low, (high - low) / 255 or 1


def _remove_outliers(sample: Float[np.ndarray, " n"]) -> Float[np.ndarray, " inliers"]:
    low, high = np.quantile(sample, (_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION), method="nearest")
    margin = high - low
    if not margin:
        return sample
    return sample[(sample >= low - margin) & (sample <= high + margin)]


def _matches_8_bit_grid(levels: Float[np.ndarray, " n"], black_level: float, step: float, is_integer: bool) -> bool:
    """Whether every level is `black_level + k * step` for a distinct integer k from 0 to 255."""
    grid_indices = np.round((levels - black_level) / step)
    tolerance = 0.5 if is_integer else 1e-2 * step
    is_on_grid = np.abs(levels - black_level - grid_indices * step).max() <= tolerance
    return bool(is_on_grid and np.diff(grid_indices).all() and grid_indices[0] >= 0 and grid_indices[-1] <= 255)


def _iterate_candidate_scales(
    levels: Float[np.ndarray, " n"], white_levels: list[int], is_integer: bool
) -> Iterator[tuple[float, float]]:
    """Yield (black level, step) for the common conversions from 8 bits."""
    for white_level in reversed(white_levels):
        yield 0, white_level / 255  # scaling to a standard range
        if is_integer:
            yield 0, (white_level + 1) / 256  # a bit shift
    # With enough levels, the step of any other scaling can be measured.
    if len(levels) >= _MIN_LEVEL_COUNT**2:
        gaps = np.diff(levels)
        step = gaps.sum() / np.round(gaps / gaps.min()).sum()
        yield 0, step
        yield -127.5 * step, step  # a range centered on zero
