"""Reads a TIFF file as one image: its full-resolution page, or up to 3 channels that are stored as pages."""

import contextlib
import io
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from fsljax.images.orientation import ORIENTATION_TAG
from fsljax.images.pixel_modes import add_alpha, merge_channels

_SIGNATURES = tuple(TiffImagePlugin.PREFIXES)
_GRAY_PHOTOMETRICS = ("MINISBLACK", "MINISWHITE")
_RAW_PHOTOMETRICS = ("CFA", "LINEAR_RAW")


def is_tiff(file: IO[bytes]) -> bool:
    """Whether `file` starts with a TIFF signature."""
    file.seek(0)
    return file.read(4).startswith(_SIGNATURES)


def read_tiff(file: IO[bytes]) -> Image.Image:
    """Read a TIFF file, with tifffile where Pillow would lose data.

    Args:
        file: A seekable binary file.

    Returns:
        The full-resolution image.

    Raises:
        ValueError: If the file is camera raw data, or has pages or bands that one image cannot represent.
    """
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(io.BytesIO(file.read())) as tiff:
        series = _select_series(tiff)
        page = series.keyframe
        if _get_photometric(page) in _RAW_PHOTOMETRICS:
            raise ValueError("only the preview of a camera raw file can be read; export it as JPEG or TIFF")
        if page.imagewidth * page.imagelength > 2 * (Image.MAX_IMAGE_PIXELS or np.inf):
            raise Image.DecompressionBombError
        page_count = _count_pages(series)
        if page_count == 1 and page.offset == tiff.pages.first.offset and not _is_truncated_by_pillow(page):
            with contextlib.suppress(UnidentifiedImageError):  # raised for float64 and certain byte orders
                return Image.open(file, formats=["TIFF"])
        return _decode_series(series)


def _select_series(tiff: Any) -> Any:
    """Return the one series or page that is neither a preview nor a mask."""
    if len(tiff.pages) == 1 and tiff.is_ome and not tiff.pages.first.subifds:
        return tiff.pages.first  # its metadata may describe pages in other files
    candidates = [series for series in tiff.series if not (series.keyframe.is_reduced or series.keyframe.is_mask)]
    if len(candidates) > 1:
        raise _make_page_count_error(sum(map(len, candidates)))
    return candidates[0] if candidates else max(tiff.series, key=lambda series: series.size)


def _count_pages(series: Any) -> int:
    """Return 1, or the number of pages if they are 2 or 3 channels of one image."""
    page_axes = {axis: size for axis, size in zip(series.axes, series.shape, strict=True) if size > 1}
    separate_count, _, height, width, interleaved_count = series.keyframe.shaped
    page_count = series.size // (separate_count * height * width * interleaved_count)
    if page_count == 1:
        return 1
    if page_axes.get("C") != page_count or series.keyframe.samplesperpixel > 1:
        raise _make_page_count_error(page_count)
    _check_band_count(page_count)
    return page_count


def _make_page_count_error(page_count: int) -> ValueError:
    return ValueError(
        f"the file has {page_count} pages; save the page to classify as a separate file, or merge them to RGB"
    )


def _check_band_count(band_count: int) -> None:
    if band_count > 3:
        raise ValueError(f"the file has {band_count} bands; save at most 3 of them, as gray or RGB")


def _get_photometric(page: Any) -> str:
    return getattr(page.photometric, "name", "")


def _has_alpha(page: Any) -> bool:
    """ExtraSamples is 0 for an unspecified band, and 1 or 2 for alpha."""
    return bool(page.extrasamples) and page.extrasamples[-1] != 0


def _is_truncated_by_pillow(page: Any) -> bool:
    """Pillow drops extra bands other than alpha, and the low byte of deep color."""
    alpha_band_count = 1 if _has_alpha(page) else 0
    if len(page.extrasamples) > alpha_band_count:
        return True
    is_deep_color = page.samplesperpixel > 1 and page.dtype.itemsize > 1
    return is_deep_color and _get_photometric(page) in (*_GRAY_PHOTOMETRICS, "RGB")


def _decode_series(series: Any) -> Image.Image:
    page = series.keyframe
    photometric = _get_photometric(page)
    # The JPEG decoder converts YCbCr to RGB.
    if photometric not in (*_GRAY_PHOTOMETRICS, "RGB") and (photometric, page.compression.name) != ("YCBCR", "JPEG"):
        raise ValueError(f"the TIFF layout is not supported with photometric={photometric}; save it as gray or RGB")
    if page.samplesperpixel > 4:  # reject it before decoding
        _check_band_count(page.samplesperpixel)
    *_, height, width, interleaved_count = page.shaped
    planes = series.asarray().reshape(-1, height, width, interleaved_count)
    samples = np.moveaxis(planes, 0, 2).reshape(height, width, -1)
    alpha = None
    if _has_alpha(page):
        samples, alpha = samples[..., :-1], samples[..., -1]
    elif samples.shape[-1] == 4 and not np.ptp(samples[..., 3]):  # a constant fourth band is padding
        samples = samples[..., :3]
    _check_band_count(samples.shape[-1])
    image = merge_channels(samples)
    if photometric == "MINISWHITE":
        image = ImageOps.invert(image)
    if alpha is not None:
        add_alpha(image, alpha)
    image.getexif()[ORIENTATION_TAG] = page.tags.valueof(ORIENTATION_TAG, 1)
    return image
