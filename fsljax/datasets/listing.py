"""The input and output types of a reader: its options, and the images by class and split."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Literal, NamedTuple, TypeVar

from fsljax.datasets import benchmarks
from fsljax.errors import UserError, make_unknown_name_error
from fsljax.fields import Range
from fsljax.images.decode import ImageSource

Label = TypeVar("Label")

FORMS = ("auto", "classes", "splits", "list")
INNERMOST = -1  # the `class_depth` at which the innermost directory names the class


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """How to read and store a data set. The fields are the `store.*` config keys.

    Attributes:
        benchmark: The benchmark to take from a source that contains several: ImageNet, or CUB's two conventions.
        side: The maximum stored image size, in pixels.
        box_crop: Whether to crop CUB to its bounding boxes: "yes", "no", or "auto" to follow the convention.
        lists: The directory of train.csv, val.csv and test.csv, if they are not next to the images.
        skip_unreadable: Whether to skip any number of unreadable images.
        form: The layout of an ambiguous directory: "classes" for CLASS/*, "splits" for SPLIT/CLASS/*, "list" for
            CSV lists, or "auto".
        class_depth: How many directory levels name a class; -1 for the innermost directory, or 0 to infer it.
        file_column: The heading of a CSV list's image column; "" to infer it.
        label_column: The heading of its label column; "" to infer it.
        split_column: The heading of its split column; "" to infer it, or "none" to read no split.
    """

    benchmark: str = ""
    side: int = 224
    box_crop: str = "auto"
    lists: str = ""
    skip_unreadable: bool = False
    form: str = "auto"
    class_depth: Annotated[int, Range(INNERMOST)] = 0
    file_column: str = ""
    label_column: str = ""
    split_column: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "benchmark", benchmarks.get_canonical_name(self.benchmark))
        if self.benchmark not in ("", *benchmarks.BENCHMARKS):
            raise make_unknown_name_error("benchmark", self.benchmark, benchmarks.BENCHMARKS)
        if self.box_crop not in ("auto", "yes", "no"):
            raise make_unknown_name_error("box_crop setting", self.box_crop, ("auto", "yes", "no"))
        if self.form not in FORMS:
            raise make_unknown_name_error("form", self.form, FORMS)
        if self.class_depth < INNERMOST:
            raise UserError(f"class_depth must be positive, or -1 for the innermost directory, not {self.class_depth}.")
        if not 16 <= self.side <= 1024:
            raise UserError(f"side, the stored image size, must be from 16 to 1024 pixels, not {self.side}.")

    def reset_source_options(self) -> "DataOptions":
        """Return a copy for another source: only `benchmark`, `side` and `box_crop` are kept."""
        return DataOptions(self.benchmark, self.side, self.box_crop)


@dataclasses.dataclass(frozen=True)
class ReadOptions(DataOptions):
    """The user's options, and those that the calling command adds.

    Attributes:
        purpose: What the data is read for. Only a store gets held-out splits. A check set may have one class, and
            several spellings of a label.
        excluded_directories: The real paths of directories that contain queries or outputs, and so are not classes.
    """

    purpose: Literal["store", "support", "check"] = "store"
    excluded_directories: frozenset[str] = frozenset()


def format_option(name: str, value: object) -> str:
    """Return the command-line syntax that sets the `DataOptions` field `name` to `value`, for use in a message."""
    return f"--{name.replace('_', '-')}={value} (in training, --config.store.{name}={value})"


class Group(NamedTuple):
    """The images of one class in one split.

    Attributes:
        split: "train", "val", "test", or "" if the images are to be split after deduplication.
        name: The class name.
        images: The images, not yet decoded.
    """

    split: str
    name: str
    images: Sequence[ImageSource]


class Listing(NamedTuple):
    """The content of a data set. The field names are keys of a store's record.

    Attributes:
        form: The name of the layout, as results report it.
        groups: The images by split and class.
        benchmark: The benchmark whose class split this is, or "".
        held_out: "classes" if the splits have disjoint classes, or "pictures" if they have the same classes.
        box_crop: Whether the images are cropped to their bounding boxes.
        notes: Messages about skipped files and inferred options.
    """

    form: str
    groups: list[Group]
    benchmark: str = ""
    held_out: str = "classes"
    box_crop: bool = False
    notes: tuple[str, ...] = ()


class Source(NamedTuple):
    """A data set whose layout is detected, but which is not yet read.

    Attributes:
        files: The paths that the listing depends on. A store is rebuilt when any of them changes.
        read: Returns the listing. It is not called if an up-to-date store exists.
        variant: A cache key for anything else that the listing depends on, such as the benchmark.
    """

    files: Sequence[str]
    read: Callable[[], Listing]
    variant: str = ""


def group_by_label(labels: Iterable[Label], images: Iterable[ImageSource]) -> dict[Label, list[ImageSource]]:
    """Group `images` by the corresponding `labels`, preserving their order."""
    classes = defaultdict(list)
    for label, image in zip(labels, images, strict=True):
        classes[label].append(image)
    return dict(classes)
