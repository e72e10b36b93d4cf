"""Applies the EXIF orientation. `ImageOps.exif_transpose` also serializes all tags, and fails on a malformed one."""

import struct

from PIL import ExifTags, Image

ORIENTATION_TAG = ExifTags.Base.Orientation
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def apply_orientation(image: Image.Image) -> Image.Image:
    """Return an upright copy of `image`, without the metadata that would rotate it again."""
    image.load()  # Pillow rotates a TIFF while loading it, and then removes the tag
    transpose = _TRANSPOSES.get(read_orientation(image))
    result = image.copy() if transpose is None else image.transpose(transpose)
    result.info = {key: value for key, value in result.info.items() if key == "transparency"}
    return result


def read_orientation(image: Image.Image) -> int:
    """Return the orientation tag, stored as a number, a byte or text; 1 (upright) if it is missing or unreadable."""
    try:
        value = image.getexif().get(ORIENTATION_TAG, 1)
        # The low 4 bits give the value both of a BYTE and of an ASCII digit.
        return value[0] & 0xF if isinstance(value, bytes) else int(value)
    except (SyntaxError, struct.error, IndexError, TypeError, ValueError):  # SyntaxError: not an EXIF block
        return 1
