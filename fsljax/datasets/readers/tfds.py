"""Reads tensorflow-datasets (TFDS) data sets that have the features `image` and `label`."""

from typing import Any

from fsljax.datasets import splitting
from fsljax.datasets.listing import Listing, ReadOptions, Source
from fsljax.datasets.readers.cub import resolve_convention
from fsljax.errors import UserError, make_missing_extra_error
from fsljax.images.decode import CroppedImage, ImageSource, read_image_size
from fsljax.images.walk import get_natural_sort_key

_CUB_BUILDER_NAME = "caltech_birds2011"
_ORDER_KEYS = ("id", "image/filename", "file_name")  # TFDS shuffles its records; these restore the original order


def make_tfds_source(name: str, options: ReadOptions) -> Source:
    """Download and prepare a TFDS data set if necessary, and return its source.

    Args:
        name: The name of the TFDS builder.
        options: Supplies `benchmark` and, for CUB, `box_crop`.

    Returns:
        A source that merges the TFDS splits, and splits the data automatically.

    Raises:
        UserError: If TFDS is not installed, cannot prepare the data set, or it lacks `image` or `label`.
    """
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise make_missing_extra_error("Reading tfds:NAME", "tfds") from error
    try:
        builder = tfds.builder(name)
        if not builder.is_prepared():
            builder.download_and_prepare(file_format="array_record")
    except Exception as error:  # builders are arbitrary code, and several need TensorFlow to prepare
        raise UserError(f"tensorflow-datasets cannot provide {name!r}: {str(error).strip().splitlines()[0]}") from error
    feature_names = list(builder.info.features.keys())
    if "image" not in feature_names or "label" not in feature_names:
        raise UserError(f"tfds:{name} needs the features 'image' and 'label'; it has {feature_names}.")
    if builder.name == _CUB_BUILDER_NAME:
        benchmark, box_crop = resolve_convention(options)
    else:
        benchmark, box_crop = options.benchmark, False

    def read_listing() -> Listing:
        try:
            splits = builder.as_data_source(decoders={"image": tfds.decode.SkipDecoding()})
        except NotImplementedError as error:
            raise UserError(f"Prepare tfds:{name} again with --file_format=array_record: {error}") from error
        classes = _group_records(builder, splits, box_crop)
        return splitting.split_automatically(f"tfds:{name}", classes, benchmark)._replace(box_crop=box_crop)

    return Source([f"{builder.data_dir}/dataset_info.json"], read_listing, f"{benchmark} {box_crop}")


def _group_records(builder: Any, splits: Any, box_crop: bool) -> dict[str, list[ImageSource]]:
    """Return the images of all `splits` by class name, in their original order."""
    label_feature = builder.info.features["label"]
    is_cub = builder.name == _CUB_BUILDER_NAME
    entries_by_class: dict[str, list[tuple[str, ImageSource]]] = {}
    for split in sorted(splits, key=lambda split: (split != "train", split)):
        for record in splits[split]:
            if record["label"] >= 0:  # unlabelled test sets use -1
                class_name = _get_class_name(label_feature, record["label"], is_cub)
                entry = (_get_sort_key(record, split), _get_image(record, box_crop))
                entries_by_class.setdefault(class_name, []).append(entry)
    return {
        class_name: [image for _, image in sorted(entries, key=lambda entry: entry[0])]
        for class_name, entries in entries_by_class.items()
    }


def _get_class_name(label_feature: Any, label: Any, is_cub: bool) -> str:
    class_name = label_feature.int2str(int(label)) if hasattr(label_feature, "int2str") else str(label)
    if is_cub and class_name.isdecimal():  # CUB's class numbers are 1-based
        return f"{int(class_name) + 1:03}"
    return class_name


def _get_sort_key(record: dict[str, Any], split: str) -> str:
    record_id = next((bytes(record[key]).decode() for key in _ORDER_KEYS if isinstance(record.get(key), bytes)), "")
    # CIFAR's IDs are "train_00042" and "test_00007", and its training images come first.
    if record_id.startswith(f"{split}_"):
        record_id = record_id.replace("train_", "0_", 1)
    return get_natural_sort_key(record_id)


def _get_image(record: dict[str, Any], box_crop: bool) -> ImageSource:
    encoded = bytes(record["image"])
    if not box_crop:
        return encoded
    width, height = read_image_size(encoded)
    top, left, bottom, right = record["bbox"]
    return CroppedImage(encoded, (left * width, top * height, right * width, bottom * height))
