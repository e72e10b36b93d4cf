"""Visualisations of models and results. Each `plot_*` function returns a matplotlib figure."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from PIL import Image

from fsljax import files
from fsljax.errors import escape_control_characters, get_entry

_PNG_SOFTWARE_TAG = "fsljax plot"


def get_file_format(path: files.PathLike) -> str:
    """Returns the image format that the suffix of `path` selects.

    Raises:
        UserError: If matplotlib does not support the format.
    """
    file_format = files.resolve_path(path).suffix.removeprefix(".").lower()
    get_entry("image format", file_format, FigureCanvasBase.get_supported_filetypes())
    return file_format


def save_figure(figure: Figure, path: files.PathLike) -> None:
    """Writes `figure` to `path` atomically, in the format that the suffix selects."""
    file_format = get_file_format(path)
    metadata = {"Software": _PNG_SOFTWARE_TAG} if file_format == "png" else None
    with files.atomic_write(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110, format=file_format, metadata=metadata)


def is_plot(path: Path) -> bool:
    """Whether `path` is a PNG file that `save_figure` wrote."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get("Software") == _PNG_SOFTWARE_TAG
    except (OSError, Image.DecompressionBombError):
        return False


def make_image_grid(
    row_count: int, column_count: int, cell_size: tuple[float, float] = (1.5, 1.7)
) -> tuple[Figure, np.ndarray]:
    """Creates a figure with a grid of frameless axes.

    Args:
        row_count: The number of rows.
        column_count: The number of columns.
        cell_size: The width and height of one cell, in inches.

    Returns:
        The figure, and its axes as an array of shape [row_count, column_count].
    """
    cell_width, cell_height = cell_size
    figure = Figure(figsize=(column_count * cell_width, row_count * cell_height + 0.3), layout="constrained")
    grid = figure.subplots(row_count, column_count, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    return figure, grid


def escape_text(text: str) -> str:
    """Escapes user-supplied `text`: `$` would start mathtext, and control characters would break the renderer."""
    return escape_control_characters(text, keep="\n").replace("$", r"\$")


def show_image(
    axes: Any, pixels: np.ndarray, title: str = "", heat_map: np.ndarray | None = None, **style: Any
) -> None:
    """Draws an image, optionally with a heat_map map overlay.

    Args:
        axes: The matplotlib axes.
        pixels: The image, of shape [height, width, 3].
        title: The title, which is escaped.
        heat_map: A 2-D heat_map map. If given, the data coordinates of `axes` are its cell indices.
        **style: Text properties of the title.
    """
    height, width = pixels.shape[:2] if heat_map is None else heat_map.shape
    extent = (-0.5, width - 0.5, height - 0.5, -0.5)
    axes.imshow(pixels, extent=extent)
    if heat_map is not None:
        axes.imshow(heat_map, extent=extent, cmap="turbo", alpha=0.45, interpolation="bicubic")
    axes.set_title(escape_text(title), fontsize=8, **style)
