"""Generates a synthetic data set offline: characters in matplotlib's fonts, under random affine transforms."""

import importlib.util
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageDraw, ImageFont

from fsljax.datasets import splitting
from fsljax.datasets.listing import Listing, Source

# Excludes pairs that look alike in any font after normalizing size and position: c and C, 0 and O, a and alpha.
CHARACTERS = "ABCDEFGHJKLMNOPQRSTUVWXYZabdefghikmnrt23457?#%&@*+=<{[/~!$£¥§¶©±¼÷ÆÞßæðøŁŒħŋΓΔΘΛΞΠΣΦΨΩζλμξπσω‡€™∂жЯЮД"
_FONTS = [
    *(
        f"DejaVu{family}{style}"
        for family in ("Sans", "SansMono")
        for style in ("", "-Bold", "-Oblique", "-BoldOblique")
    ),
    *(f"DejaVuSerif{style}" for style in ("", "-Bold", "-Italic", "-BoldItalic")),
    *(f"STIXGeneral{style}" for style in ("", "Bol", "Italic", "BolIta")),
]
_IMAGE_SIZE = 32
_CANVAS_SIZE = 64
_IMAGES_PER_FONT = 5


def list_font_files() -> list[str]:
    """Return the paths of the fonts, without importing matplotlib, which takes almost a second."""
    spec = importlib.util.find_spec("matplotlib")
    assert spec and spec.origin
    return [str(Path(spec.origin).parent / "mpl-data" / "fonts" / "ttf" / f"{name}.ttf") for name in _FONTS]


def make_glyph_source() -> Source:
    """Return the source of the `glyphs` data set."""
    return Source([], _generate_listing, CHARACTERS)


def _generate_listing() -> Listing:
    fonts = [ImageFont.truetype(path, 96, layout_engine=ImageFont.Layout.BASIC) for path in list_font_files()]
    classes = {}
    for character in CHARACTERS:
        rng = np.random.RandomState(ord(character))  # the legacy generator's stream is stable across NumPy versions
        glyphs = [_render_glyph(character, font) for font in fonts]
        classes[character] = [_apply_random_affine(glyph, rng) for glyph in glyphs for _ in range(_IMAGES_PER_FONT)]
    return Listing("glyphs", splitting.hold_out_classes(classes))


def _render_glyph(character: str, font: ImageFont.FreeTypeFont) -> Image.Image:
    """Render `character` white on black, centered, at 70% of the canvas size."""
    image = Image.new("L", (320, 320))
    ImageDraw.Draw(image).text((160, 160), character, 255, font, anchor="mm")
    left, top, right, bottom = image.getbbox() or (0, 0, *image.size)
    center_x = (left + right) / 2
    center_y = (top + bottom) / 2
    half_size = max(right - left, bottom - top) / 1.4
    box = (center_x - half_size, center_y - half_size, center_x + half_size, center_y + half_size)
    return image.resize((_CANVAS_SIZE, _CANVAS_SIZE), Image.Resampling.BILINEAR, box)


def _apply_random_affine(glyph: Image.Image, rng: np.random.RandomState) -> UInt8[np.ndarray, "size size"]:
    angle = rng.uniform(-0.25, 0.25)
    shear = rng.uniform(-0.15, 0.15)
    scale = rng.uniform(0.88, 1.2, 2)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear_map = rotation @ np.array([[1, shear], [0, 1]]) * scale
    center = np.full(2, _CANVAS_SIZE / 2)
    translation = center - linear_map @ center + rng.uniform(-0.07, 0.07, 2) * _CANVAS_SIZE
    matrix = np.column_stack([linear_map, translation]).ravel().tolist()
    transformed = glyph.transform(glyph.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    return np.asarray(transformed.reduce(_CANVAS_SIZE // _IMAGE_SIZE))
