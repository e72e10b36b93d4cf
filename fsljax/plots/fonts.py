"""Selects a font that has glyphs for user-supplied text."""

import functools
import os
from collections.abc import Sequence

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

from fsljax.errors import escape_control_characters

DEFAULT_FONT = os.path.join(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")


def make_drawable(text: str) -> tuple[str, str]:
    """Prepares text for rendering on one line.

    Args:
        text: Any text.

    Returns:
        The text to draw and the path of a font file. If no installed font covers `text`, the font is the default one,
        and the characters that it lacks are replaced with `\\uXXXX`.
    """
    text = escape_control_characters(" ".join(text.split()))
    font_path = find_font(text)
    if font_path:
        return text, font_path
    code_points = _read_code_points(DEFAULT_FONT)
    characters = [character if ord(character) in code_points else f"\\u{ord(character):04x}" for character in text]
    return "".join(characters), DEFAULT_FONT


def number_undrawable_names(classes: Sequence[str]) -> dict[str, str]:
    """Maps each name in `classes` that no installed font covers to `#INDEX NAME`, with a 1-based index."""
    return {name: f"#{index} {name}" for index, name in enumerate(classes, 1) if not find_font(name)}


def find_font(text: str) -> str | None:
    """Returns the path of the first font that has every visible character of `text`, or None."""
    required = {ord(character) for character in text if character.isprintable() and not character.isspace()}
    return next((path for path in _list_fonts() if required <= _read_code_points(path)), None)


@functools.cache
def _list_fonts() -> list[str]:
    """Returns the default font, then the installed ones with regular faces first."""
    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: (font.style != "normal", font.weight != 400))
    # The Last Resort font has only placeholder glyphs.
    paths = (font.fname for font in fonts if "lastresort" not in font.name.lower().replace(" ", ""))
    return list(dict.fromkeys([DEFAULT_FONT, *filter(os.path.isfile, paths)]))


@functools.cache
def _read_code_points(font_path: str) -> frozenset[int]:
    return frozenset(FT2Font(font_path).get_charmap())
