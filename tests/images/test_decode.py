"""Image decoding and file discovery."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import make_pattern_images

from fsljax.errors import UserError
from fsljax.images.decode import CroppedImage, decode_image, open_upright_image, read_image_size, try_decode_image
from fsljax.images.walk import find_images, get_natural_sort_key

RGB = make_pattern_images(0, 1, 32)[0]
GRAY = RGB[..., 0]


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


@pytest.mark.parametrize("image_format", ["PNG", "BMP", "TIFF", "WEBP"])
def test_lossless_formats_decode_regardless_of_extension(tmp_path, image_format):
    (tmp_path / "image.JPG").write_bytes(encode_image(Image.fromarray(RGB), image_format, lossless=True))
    np.testing.assert_array_equal(decode_image(tmp_path / "image.JPG", 32).pixels, RGB)


@pytest.mark.parametrize(
    ("mode", "image_format"), [("RGB", "JPEG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGB", "HEIF"), ("RGB", "AVIF")]
)
def test_lossy_formats_preserve_colors(mode, image_format):
    smooth_image = make_pattern_images(0, 1, 64, noise=0)[0]
    options = {"TIFF": {}, "AVIF": {"quality": 95, "subsampling": "4:4:4"}}.get(image_format, {"quality": 95})
    decoded = decode_image(
        encode_image(Image.fromarray(smooth_image).convert(mode), image_format, **options), 64
    ).pixels
    assert np.abs(decoded.astype(int) - smooth_image).mean() < 6


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation, image_format):
    expected = RGB[:20]
    # From the EXIF standard: the stored pixels for every orientation value.
    stored = [expected, expected[:, ::-1], expected[::-1, ::-1], expected[::-1]]
    stored += [pixels.swapaxes(0, 1) for pixels in stored]
    exif = Image.Exif()
    exif[0x0112] = orientation
    decoded = decode_image(
        encode_image(Image.fromarray(stored[orientation - 1]), image_format, exif=exif, lossless=True), 16
    )
    np.testing.assert_array_equal(decoded.pixels, decode_image(expected, 16).pixels)
    assert decoded.aspect == 32 / 20


@pytest.mark.parametrize(
    "encoded",
    [
        encode_image(Image.fromarray(GRAY)),
        encode_image(Image.fromarray(GRAY).convert("LA")),
        encode_image(Image.fromarray(GRAY).convert("P")),
        encode_image(Image.fromarray(GRAY.astype(np.uint16) * 257)),
        encode_image(Image.fromarray(GRAY.astype(np.uint16) * 257), "TIFF"),
        encode_image(Image.fromarray(GRAY.astype(np.float32) / 255), "TIFF"),
    ],
    ids=["8-bit", "alpha", "palette", "16-bit PNG", "16-bit TIFF", "float"],
)
def test_grayscale_encodings_decode_identically(encoded):
    np.testing.assert_array_equal(decode_image(encoded, 32).pixels, np.dstack([GRAY] * 3))


def test_one_bit_and_transparent_images():
    np.testing.assert_array_equal(
        decode_image(encode_image(Image.fromarray(GRAY > 99)), 32).pixels[..., 1], 255 * (GRAY > 99)
    )
    alpha = np.where(GRAY > 99, 255, 0).astype(np.uint8)
    decoded = decode_image(encode_image(Image.fromarray(np.dstack([RGB, alpha]))), 32).pixels
    np.testing.assert_array_equal(decoded, np.where(alpha[..., None], RGB, 255))


def test_crop_box_is_clipped_to_image_bounds():
    np.testing.assert_array_equal(
        decode_image(CroppedImage(encode_image(Image.fromarray(RGB)), (16, 16, 40, 40)), 16).pixels, RGB[16:, 16:]
    )


def test_oversized_image_is_rejected_from_header():
    png = bytearray(encode_image(Image.fromarray(RGB)))
    png[16:24] = struct.pack(">II", 40_000, 25_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with pytest.raises(UserError, match="million pixels"):
        decode_image(bytes(png), 32)


def test_float_array_is_rejected():
    with pytest.raises(UserError, match="uint8"):
        decode_image(RGB / 255, 32)


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "BMP"]), st.floats(0, 0.9))
def test_truncated_file_returns_error_message(image_format, kept_fraction):
    encoded = encode_image(Image.fromarray(RGB), image_format)
    assert isinstance(try_decode_image(encoded[: int(kept_fraction * len(encoded))], 32), str)


def test_find_images_skips_system_files_and_symlink_cycles(tmp_path):
    png = encode_image(Image.fromarray(RGB))
    for name in ("10.PNG", "2.png", "no extension", "._2.png", ".DS_Store", "Thumbs.db", "__MACOSX/a.png", "sub/3.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(png)
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "sub" / "up").symlink_to(tmp_path)
    result = find_images(tmp_path)
    assert result.images == [str(tmp_path / name) for name in ("2.png", "10.PNG", "no extension", "sub/3.png")]
    assert result.other_files == [str(tmp_path / "notes.txt")]


@given(st.lists(st.integers(0, 10**12), unique=True))
def test_natural_sort_key_orders_numbers_numerically(numbers):
    assert sorted((f"n01_{number}.JPEG" for number in numbers), key=get_natural_sort_key) == [
        f"n01_{number}.JPEG" for number in sorted(numbers)
    ]


def encode_tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


FULL_RANGE = np.round((GRAY - GRAY.min()) * (255 / np.ptp(GRAY))).astype(np.uint8)  # spans 0 to 255


@given(
    st.sampled_from(["u2", ">u2", "i2", "u4", "i4", "f4", "f8"]),
    st.sampled_from([(0, 1), (0, 4), (0, 4095 / 255), (0, 64), (300, 16), (20_000, 3)]),
    st.booleans(),
)
def test_grayscale_of_any_depth_and_range_recovers_8_bit_levels(dtype, scale, zero_is_white):
    black_level, step = scale
    levels = 255 - FULL_RANGE if zero_is_white else FULL_RANGE
    values = np.round(black_level + step * levels.astype(float)).astype(dtype)
    decoded = decode_image(encode_tiff(values, photometric="miniswhite" if zero_is_white else "minisblack"), 32).pixels
    np.testing.assert_array_equal(decoded[..., 0], FULL_RANGE)


@pytest.mark.parametrize(("black_level", "step"), [(0, 1e-6), (-1, 2 / 255), (-1000, 12.5), (0, 1e7)])
def test_float_tiff_of_any_range_recovers_8_bit_levels(black_level, step):
    np.testing.assert_array_equal(
        decode_image(encode_tiff((black_level + step * FULL_RANGE).astype("f4")), 32).pixels[..., 0], FULL_RANGE
    )


@pytest.mark.parametrize("step", [1, 4, 16, 256, 257])
def test_dark_image_keeps_its_8_bit_levels(step):
    dark_image = GRAY // 5 + 3
    np.testing.assert_array_equal(
        decode_image(encode_image(Image.fromarray(dark_image.astype("u2") * step)), 32).pixels[..., 0], dark_image
    )


@pytest.mark.parametrize(("dtype", "black_level", "step"), [("i4", 0, 2**23), ("f4", 0, 16), ("f4", -1, 2 / 255)])
def test_low_contrast_image_is_not_stretched(dtype, black_level, step):
    low_contrast = FULL_RANGE // 3 + 100
    np.testing.assert_array_equal(
        decode_image(encode_tiff((black_level + step * low_contrast.astype(float)).astype(dtype)), 32).pixels[..., 0],
        low_contrast,
    )


@pytest.mark.parametrize(("dtype", "outlier"), [("f4", np.nan), ("f4", np.inf), ("f4", -9999), ("u2", 65535)])
def test_outlier_pixel_does_not_affect_scaling(dtype, outlier):
    values = (FULL_RANGE.astype(dtype) * 16).repeat(2, 0).repeat(2, 1)
    values[0, 0] = outlier
    np.testing.assert_array_equal(decode_image(encode_tiff(values), 64).pixels[1::2, 1::2, 0], FULL_RANGE)


def test_12_bit_color_recovers_8_bit_levels():
    np.testing.assert_array_equal(decode_image(encode_tiff(RGB.astype("u2") * 16, photometric="rgb"), 32).pixels, RGB)


def test_multiband_tiff_reports_band_count_without_logging(tmp_path):
    (tmp_path / "a.tif").write_bytes(
        encode_tiff(np.ones((8, 8, 9), "u2"), photometric="minisblack", planarconfig="contig")
    )
    script = "import sys; from fsljax.images import decode; print(decode.try_decode_image(sys.argv[1], 16))"
    process = subprocess.run([sys.executable, "-c", script, tmp_path / "a.tif"], capture_output=True, text=True)
    assert "9 bands" in process.stdout
    assert not process.stderr


def test_white_icon_is_composited_on_black():
    alpha = np.where(GRAY > 99, 255, 0).astype(np.uint8)
    decoded = decode_image(encode_image(Image.fromarray(np.dstack([np.full_like(RGB, 255), alpha]))), 32).pixels
    np.testing.assert_array_equal(decoded[..., 0], alpha)


def test_file_object_can_be_decoded_twice():
    file = io.BytesIO(encode_image(Image.fromarray(RGB)))
    for _ in range(2):
        np.testing.assert_array_equal(decode_image(file, 32).pixels, RGB)


PLANES = np.moveaxis(RGB, -1, 0)


def encode_tiff_pages(*pages):
    """Each page is (array, options of `TiffWriter.write`)."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for array, options in pages:
            writer.write(array, metadata=None, **options)
    return file.getvalue()


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(16)], ids=["8-bit", "12-bit"])
@pytest.mark.parametrize("channel_count", [2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "metadata": {"axes": "CYX"}},
        {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}},
        {"photometric": "minisblack", "metadata": {"axes": "CYX"}, "compression": "lzw"},
        {"photometric": "minisblack", "planarconfig": "separate"},
    ],
    ids=["ImageJ", "OME", "shaped", "planar"],
)
def test_tiff_channels_become_rgb(options, channel_count, scale):
    encoded = encode_tiff(PLANES[:channel_count] * scale, **options)
    np.testing.assert_array_equal(decode_image(encoded, 32).pixels, RGB * (np.arange(3) < channel_count))


@pytest.mark.parametrize(
    ("encoded", "message"),
    [
        (encode_tiff(PLANES, imagej=True, metadata={"axes": "ZYX"}), "3 pages"),
        (encode_tiff(np.stack([PLANES] * 2), imagej=True, metadata={"axes": "TCYX"}), "6 pages"),
        (encode_tiff(PLANES[[0, 1, 2, 0, 1]], imagej=True, metadata={"axes": "CYX"}), "5 bands"),
        (encode_tiff(np.dstack([RGB, GRAY]), photometric="rgb", extrasamples=["unspecified"]), "4 bands"),
        (
            encode_image(Image.fromarray(RGB), "TIFF", save_all=True, append_images=[Image.fromarray(255 - RGB)]),
            "2 pages",
        ),
        (encode_tiff_pages((RGB, {}), (GRAY[:20], {})), "2 pages"),
        (
            encode_tiff_pages((RGB[::4, ::4], {"subfiletype": 1, "subifds": 1}), (GRAY, {"photometric": "cfa"})),
            "camera raw",
        ),
    ],
    ids=["z-stack", "time series", "5 channels", "infrared", "document", "2 sizes", "raw"],
)
def test_tiff_that_is_not_one_image_is_reported(encoded, message):
    assert message in try_decode_image(encoded, 32)
    assert all(read_image_size(encoded))


@pytest.mark.parametrize(
    "encoded",
    [
        encode_tiff_pages((RGB, {}), (RGB[::5, ::5], {"subfiletype": 1})),
        encode_tiff_pages((RGB[::5, ::5], {"subfiletype": 1}), (RGB, {})),
        encode_tiff_pages((RGB[::4, ::4], {"subfiletype": 1, "subifds": 1}), (RGB, {})),
        encode_tiff_pages((RGB, {"subifds": 1}), (RGB[::2, ::2], {"subfiletype": 1})),
        encode_tiff(np.dstack([RGB, np.zeros_like(GRAY)]), photometric="rgb", extrasamples=["unspecified"]),
        encode_tiff(RGB[None, None]),
    ],
    ids=["preview last", "preview first", "SubIFD", "pyramid", "padding band", "singleton axes"],
)
def test_tiff_gives_its_full_resolution_page(encoded):
    np.testing.assert_array_equal(decode_image(encoded, 32).pixels, RGB)


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "WEBP", "AVIF", "HEIF"])
def test_animation_is_reported(image_format):
    frames = [Image.fromarray(make_pattern_images(label, 1, 32)[0]) for label in range(3)]
    assert "3 frames" in try_decode_image(
        encode_image(frames[0], image_format, save_all=True, append_images=frames[1:]), 32
    )


def test_animation_of_equal_frames_is_read():
    image = Image.fromarray(RGB)
    encoded = encode_image(image, save_all=True, append_images=[image], default_image=True)
    assert Image.open(io.BytesIO(encoded)).n_frames == 2
    np.testing.assert_array_equal(decode_image(encoded, 32).pixels, RGB)


def test_jpeg_with_a_gain_map_gives_its_primary_image():
    image = Image.fromarray(RGB)
    encoded = encode_image(image, "MPO", save_all=True, append_images=[Image.fromarray(GRAY[::2, ::2])])
    np.testing.assert_array_equal(
        decode_image(encoded, 32).pixels, decode_image(encode_image(image, "JPEG"), 32).pixels
    )


def encode_16_bit_png(samples, exif=None):
    height, width, channel_count = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channel_count], 0, 0, 0)
    rows = np.pad(samples.astype(">u2").reshape(height, -1).view(np.uint8), [(0, 0), (1, 0)])  # filter type 0
    chunks = [b"IHDR" + header]
    if exif:
        chunks.append(b"eXIf" + exif)
    chunks += [b"IDAT" + zlib.compress(rows.tobytes()), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


@pytest.mark.parametrize("bit_depth", [10, 12, 16])
@pytest.mark.parametrize(
    "encode",
    [
        encode_16_bit_png,
        lambda samples: b"P6 32 32 65535\n" + samples.astype(">u2").tobytes(),
        lambda samples: encode_tiff(samples, compression="lzw"),
    ],
    ids=["PNG", "PPM", "LZW TIFF"],
)
def test_deep_color_gives_the_8_bit_image(encode, bit_depth):
    encoded = encode(np.round(RGB / 255 * (2**bit_depth - 1)).astype(np.uint16))
    np.testing.assert_array_equal(decode_image(encoded, 32).pixels, RGB)
    np.testing.assert_array_equal(decode_image(CroppedImage(encoded, (16, 16, 32, 32)), 16).pixels, RGB[16:, 16:])
    assert isinstance(try_decode_image(encoded[: len(encoded) // 2], 32), str)


@pytest.mark.parametrize("color", [RGB, GRAY[..., None]], ids=["RGBA", "LA"])
def test_deep_color_with_alpha(color):
    samples = np.dstack([color.astype(np.uint16) * 16, np.uint16(65535) * (GRAY > 99)])
    expected = np.broadcast_to(np.where(GRAY[..., None] > 99, color, 255), RGB.shape)
    photometric = "rgb" if color is RGB else "minisblack"
    for encoded in (
        encode_16_bit_png(samples),
        encode_tiff(samples, photometric=photometric, extrasamples=["unassalpha"]),
    ):
        np.testing.assert_array_equal(decode_image(encoded, 32).pixels, expected)


def encode_exif(*entries):
    """Each entry is (tag, type, count, value of at most 4 bytes)."""
    directory = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + directory + bytes(4)


ROTATE_CLOCKWISE = (0x0112, 3, 1, b"\6")


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "entries",
    [
        [ROTATE_CLOCKWISE, (0x011A, 2, 3, b"72")],
        [ROTATE_CLOCKWISE, (0x0128, 2, 3, b"in")],
        [ROTATE_CLOCKWISE, (0x8825, 2, 3, b"no")],
        [(0x010F, 11, 1, struct.pack("<f", 1.5)), ROTATE_CLOCKWISE],
        [(0x0112, 1, 1, b"\6")],
        [(0x0112, 2, 2, b"6")],
    ],
    ids=["text resolution", "text unit", "text GPS offset", "float make", "byte orientation", "text orientation"],
)
def test_exif_tag_of_unexpected_type(entries, image_format):
    image = Image.fromarray(RGB)
    encoded = encode_image(image, image_format, exif=b"Exif\0\0" + encode_exif(*entries))
    expected = np.rot90(decode_image(encode_image(image, image_format), 32).pixels, -1)
    np.testing.assert_array_equal(decode_image(encoded, 32).pixels, expected)
    np.testing.assert_array_equal(decode_image(open_upright_image(encoded, 32), 32).pixels, expected)


def test_unreadable_exif_is_ignored():
    np.testing.assert_array_equal(
        decode_image(encode_image(Image.fromarray(RGB), exif=b"Exif\0\0not a header"), 32).pixels, RGB
    )


def test_deep_color_is_rotated():
    samples = RGB.astype(np.uint16) * 4
    png = encode_16_bit_png(samples, encode_exif(ROTATE_CLOCKWISE))
    for encoded in (png, encode_tiff(samples, extratags=[(0x0112, "H", 1, 6)])):
        np.testing.assert_array_equal(decode_image(encoded, 32).pixels, np.rot90(RGB, -1))
