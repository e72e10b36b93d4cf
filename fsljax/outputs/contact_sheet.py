"""Contact sheets: pages of thumbnails, each captioned with its prediction."""

import functools
import itertools
import math
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import ExifTags, Image, ImageDraw, ImageFont, ImageOps, PdfParser

from fsljax import files, migrations
from fsljax.errors import UserError, get_entry
from fsljax.images.decode import open_upright_image
from fsljax.plots import fonts
from fsljax.prediction.results import Prediction

IMAGES_PER_PAGE = 120

_FORMATS = {"png": "PNG", "jpg": "JPEG", "jpeg": "JPEG", "webp": "WEBP", "tif": "TIFF", "tiff": "TIFF", "pdf": "PDF"}
_SIGNATURE = "fsljax contact sheet"  # the PDF title, or the EXIF Software tag
_MAX_LABEL_LINES = 3
_MAX_LINE_LENGTH = 40  # characters
# Lengths in pixels.
_THUMBNAIL_SIZE = 160
_CELL_SPACING = 14
_CAPTION_MARGIN = 4
_LINE_HEIGHT = 15
_FONT_SIZE = 12

_load_font = functools.cache(ImageFont.truetype)
_measure_text_width = functools.lru_cache(1024)(ImageFont.FreeTypeFont.getlength)


def is_sheet(path: Path) -> bool:
    """Whether `write_sheet` wrote the file at `path`."""
    try:
        if path.suffix.lower() == ".pdf":
            with PdfParser.PdfParser(os.fspath(path), mode="rb") as pdf:
                title = PdfParser.decode_text(pdf.info.get(b"Title", b""))
            return title == _SIGNATURE or migrations.is_legacy_sheet_title(title, files.hash_values(path.name))
        with Image.open(path) as image:
            return image.getexif().get(ExifTags.Base.Software) == _SIGNATURE
    except Exception:  # Pillow's parsers raise almost any exception on other programs' files
        return False


def is_page(path: files.PathLike, sheet_path: files.PathLike) -> bool:
    """Whether `path` is a page that an earlier run wrote for the contact sheet `sheet_path`."""
    first_page = files.resolve_path(sheet_path)
    name_pattern = rf"{re.escape(first_page.stem)}(-[0-9]+)?{re.escape(first_page.suffix)}"
    if not re.fullmatch(name_pattern, os.path.basename(path)):
        return False
    return files.resolve_path(path).parent == first_page.parent and is_sheet(Path(path))


def list_pages(sheet_path: files.PathLike, image_count: int) -> list[Path]:
    """Returns the files of a contact sheet of `image_count` images: `sheet.png`, `sheet-2.png` and so on, or one PDF.

    Raises:
        UserError: If the suffix of `sheet_path` is not a supported format.
    """
    first_page = files.resolve_path(sheet_path)
    if _get_file_format(first_page) == "PDF":
        return [first_page]
    page_count = math.ceil(image_count / IMAGES_PER_PAGE)
    return [first_page, *(_get_page_path(first_page, page_number) for page_number in range(2, page_count + 1))]


def list_stale_pages(sheet_path: files.PathLike, page_count: int) -> list[Path]:
    """Returns the pages after the first `page_count` that remain from an earlier, longer sheet at `sheet_path`."""
    first_page = files.resolve_path(sheet_path)
    paths = (_get_page_path(first_page, page_number) for page_number in itertools.count(page_count + 1))
    return list(itertools.takewhile(lambda path: is_page(path, sheet_path), paths))


def write_sheet(predictions: list[Prediction], sheet_path: files.PathLike) -> None:
    """Writes a contact sheet.

    Args:
        predictions: The images to show. They are ordered by label, and then by descending probability.
        sheet_path: The file of the first page. Its suffix selects the format.
    """
    predictions = sorted(predictions, key=lambda prediction: (prediction.label, -prediction.probability))
    paths = list_pages(sheet_path, len(predictions))
    file_format = _get_file_format(paths[0])
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = _SIGNATURE
    offsets = range(0, len(predictions), IMAGES_PER_PAGE)
    pages = (draw_page(predictions[offset : offset + IMAGES_PER_PAGE]) for offset in offsets)
    for path, page in zip(paths, pages, strict=False):
        with files.atomic_write(path) as temporary_path:
            # PNG's default compression would take most of the time.
            page.save(temporary_path, file_format, exif=exif, title=_SIGNATURE, compress_level=1)
            if file_format == "PDF":
                for next_page in pages:
                    next_page.save(temporary_path, file_format, append=True)


def draw_page(predictions: Sequence[Prediction]) -> Image.Image:
    """Draws `predictions` as a grid of captioned thumbnails. An unsure one has a red caption."""
    numbered_names = fonts.number_undrawable_names(predictions[0].classes)
    captions = [
        make_caption(prediction, numbered_names.get(prediction.label, prediction.label)) for prediction in predictions
    ]
    max_column_count = 10 if len(predictions) > 24 else 6
    column_count = min(len(predictions), max_column_count)
    row_count = math.ceil(len(predictions) / column_count)
    caption_height = _CAPTION_MARGIN + _LINE_HEIGHT * max(map(len, captions))
    cell_width = _THUMBNAIL_SIZE + _CELL_SPACING
    cell_height = _THUMBNAIL_SIZE + caption_height + _CELL_SPACING
    page_size = (_CELL_SPACING + column_count * cell_width, _CELL_SPACING + row_count * cell_height)
    page = Image.new("RGB", page_size, "white")

    with ThreadPoolExecutor(os.cpu_count()) as executor:
        thumbnails = executor.map(_load_thumbnail, [prediction.path for prediction in predictions])
        for index, thumbnail in enumerate(thumbnails):
            row, column = divmod(index, column_count)
            left = _CELL_SPACING + column * cell_width
            top = _CELL_SPACING + row * cell_height
            page.paste(thumbnail, (left, top))
            color = "firebrick" if predictions[index].unsure else "black"
            for line_index, (line, font) in enumerate(captions[index]):
                line_top = top + _THUMBNAIL_SIZE + _CAPTION_MARGIN + line_index * _LINE_HEIGHT
                ImageDraw.Draw(page).text((left, line_top), line, color, font)
    return page


def make_caption(prediction: Prediction, label: str) -> list[tuple[str, ImageFont.FreeTypeFont]]:
    """Lays out a thumbnail's caption.

    Args:
        prediction: Gives the probability, the unsure reason and the file name.
        label: The text to show for the predicted class.

    Returns:
        Lines that are no wider than the thumbnail, each with its font.
    """
    confidence = f"{prediction.probability:.0%}"
    if prediction.unsure:
        confidence += f" unsure: {prediction.reason}"
    lines = []
    for text, max_line_count in ((label, _MAX_LABEL_LINES), (confidence, 1), (Path(prediction.path).name, 1)):
        drawable_text, font_path = fonts.make_drawable(text)
        font = _load_font(font_path, _FONT_SIZE)
        lines += [(line, font) for line in _fit_text(drawable_text, font, max_line_count)]
    return lines


def _fit_text(text: str, font: ImageFont.FreeTypeFont, max_line_count: int) -> list[str]:
    """Wraps `text`, and elides its middle if it is too long, since long names tend to differ at their ends."""
    for length in range(min(len(text), _MAX_LINE_LENGTH * max_line_count), 0, -1):
        lines = _wrap_text(_elide_middle(text, length), font)
        if len(lines) <= max_line_count:
            return lines
    return [""]


def _elide_middle(text: str, length: int) -> str:
    if length == len(text):
        return text
    head_length = length // 2
    tail_length = length - head_length
    return f"{text[:head_length]}…{text[-tail_length:]}"


def _wrap_text(text: str, font: ImageFont.FreeTypeFont) -> list[str]:
    lines = [""]
    line_width = 0.0
    for character in text:
        character_width = _measure_text_width(font, character)
        if line_width + character_width > _THUMBNAIL_SIZE:
            lines.append("")
            line_width = 0.0
        lines[-1] += character
        line_width += character_width
    return lines


def _load_thumbnail(path: str) -> Image.Image:
    size = (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)
    try:
        return ImageOps.pad(open_upright_image(path, _THUMBNAIL_SIZE), size, color="white")
    except UserError:  # deleted or changed since it was classified
        return Image.new("RGB", size, "lightgrey")


def _get_file_format(path: Path) -> str:
    return get_entry("image format", path.suffix[1:].lower(), _FORMATS)


def _get_page_path(first_page: Path, page_number: int) -> Path:
    return first_page.with_stem(f"{first_page.stem}-{page_number}")
