"""Reads the official CUB-200-2011 directory."""

from pathlib import Path

from fsljax.datasets import benchmarks, splitting
from fsljax.datasets.listing import Listing, ReadOptions, Source, group_by_label
from fsljax.errors import UserError
from fsljax.images.decode import CroppedImage, ImageSource
from fsljax.images.walk import get_natural_sort_key


def resolve_convention(options: ReadOptions) -> tuple[str, bool]:
    """Return the CUB class split that `options` selects, and whether images are cropped to their bounding boxes."""
    benchmark = options.benchmark if benchmarks.is_cub(options.benchmark) else "cub_closer_look"
    if options.box_crop == "auto":
        return benchmark, benchmark == "cub_feat"
    return benchmark, options.box_crop == "yes"


def read_cub(directory: Path, options: ReadOptions) -> Source | None:
    """Detect the official CUB-200-2011 layout.

    Args:
        directory: The directory to inspect.
        options: `benchmark` and `box_crop` select the convention.

    Returns:
        The source, or None unless `directory` contains images.txt and images/.
    """
    names_path = directory / "images.txt"
    boxes_path = directory / "bounding_boxes.txt"
    if not (names_path.is_file() and (directory / "images").is_dir()):
        return None
    benchmark, box_crop = resolve_convention(options)
    file_names = dict(sorted(_read_values_by_id(names_path).items(), key=lambda item: get_natural_sort_key(item[1])))
    paths = {image_id: str(directory / "images" / name) for image_id, name in file_names.items()}

    def read_listing() -> Listing:
        images: list[ImageSource] = list(paths.values())
        if box_crop:
            boxes = _read_values_by_id(boxes_path)
            try:
                images = [CroppedImage(path, _parse_box(boxes[image_id])) for image_id, path in paths.items()]
            except (KeyError, ValueError) as error:
                raise UserError(f"{boxes_path} is truncated or corrupt ({error}). Extract it again.") from error
        classes = group_by_label([name.partition("/")[0] for name in file_names.values()], images)
        return splitting.split_by_benchmark("CUB-200-2011, official", classes, benchmark)._replace(box_crop=box_crop)

    return Source([str(names_path), str(boxes_path), *paths.values()], read_listing, f"{benchmark} {box_crop}")


def _read_values_by_id(path: Path) -> dict[str, str]:
    """Parse a file whose lines have the form `IMAGE_ID VALUE`."""
    values = {}
    for line in path.read_text("utf-8", "surrogateescape").splitlines():
        image_id, _, value = line.strip().partition(" ")
        if value:
            values[image_id] = value
    return values


def _parse_box(text: str) -> tuple[float, float, float, float]:
    """Convert `X Y WIDTH HEIGHT` to (left, top, right, bottom)."""
    x, y, width, height = map(float, text.split())
    return x, y, x + width, y + height
