"""Reads the JSON files of a hub model. A setting is either applied or rejected, never ignored."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from fsljax.transforms.preprocess import IMAGENET, Preprocessing

Config = dict[str, Any]
ConfigReader = Callable[[str], Config | None]  # from a file name to its content; None if the file does not exist

PROCESSOR_FILE = "preprocessor_config.json"
_RESAMPLING_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # Pillow's numbering
_SYMMETRIC_NORMALIZATION = {"image_mean": 0.5, "image_std": 0.5}
_CLIP_NORMALIZATION = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
# The defaults of transformers' processor classes, by the prefix of the class name.
_PROCESSOR_DEFAULTS: dict[str, Config] = {
    "ViT": _SYMMETRIC_NORMALIZATION | {"resample": 2},
    "DeiT": _SYMMETRIC_NORMALIZATION | {"resample": 3},
    "ConvNext": _SYMMETRIC_NORMALIZATION | {"resample": 3, "size": 384, "crop_pct": 224 / 256},
    "Siglip": _SYMMETRIC_NORMALIZATION | {"resample": 3},
    "Bit": _CLIP_NORMALIZATION | {"resample": 3, "size": 224, "do_center_crop": True, "crop_size": 224},
    "CLIP": _CLIP_NORMALIZATION | {"resample": 3},
}
DINOV2_PROCESSOR: Config = {"image_mean": IMAGENET[0], "image_std": IMAGENET[1], "resample": 3}
DINOV2_PROCESSOR |= {"size": 256, "do_center_crop": True, "crop_size": 224}
_CONVNEXT_UNCROPPED_SIZE = 384  # from this size up, ConvNeXt's processor ignores `crop_pct`
_TIMM_TRAINING_ARGUMENTS = {"num_classes", "drop_rate", "drop_path_rate"}  # they do not affect the features


class ConfigError(ValueError):
    """An invalid or unsupported setting. The caller adds the model's name to the message."""


def get_supported(config: Config, key: str, supported_values: Collection[Any], default: Any) -> Any:
    """Return `config[key]`, or `default` if it is missing. Raises ConfigError unless it is in `supported_values`."""
    value = config.get(key, default)
    if value not in list(supported_values):
        raise ConfigError(f"Unsupported {key}={value!r}. Supported: {', '.join(map(repr, supported_values))}.")
    return value


def get_square_size(config: Config, key: str) -> int:
    """Return `config[key]`, which is a number or [height, width]. Raises ConfigError unless it is square."""
    sizes = np.unique(config[key])
    if len(sizes) != 1:
        raise ConfigError(f"Unsupported {key}={config[key]!r}. The height and the width must be equal.")
    return int(sizes[0])


def read_preprocessing(read_config: ConfigReader, image_size: int, fallback: Config | None = None) -> Preprocessing:
    """Read a transformers model's normalization and resampling filter from preprocessor_config.json.

    Args:
        read_config: Reads the model's JSON files by name.
        image_size: The input size of the network. Images are resized to it without a crop.
        fallback: Defaults for a missing file, or for the keys that are missing if the processor class is unknown.

    Returns:
        The model's preprocessing.

    Raises:
        ConfigError: If the file is missing and there is no `fallback`, or if a value is invalid or unsupported.
    """
    return _build_preprocessing(_read_processor(read_config, fallback), image_size, image_size)


def _read_processor(read_config: ConfigReader, fallback: Config | None) -> Config:
    stored = read_config(PROCESSOR_FILE)
    if stored is None and fallback is None:
        raise ConfigError(
            f"{PROCESSOR_FILE}, which holds image_mean and image_std, is missing. Copy it from the base model, or "
            "call the image processor's save_pretrained()."
        )
    stored = {key: value for key, value in (stored or {}).items() if value is not None}
    class_name = stored.get("image_processor_type") or stored.get("feature_extractor_type", "")
    return _get_processor_defaults(class_name, fallback or {}) | stored


def _build_preprocessing(processor: Config, size: int, resize: int) -> Preprocessing:
    if not processor.get("do_normalize", True):
        processor |= {"image_mean": 0, "image_std": 1}
    # `Preprocessing` divides pixels by 255; any other factor is folded into `mean` and `std`.
    rescale_factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    mean = _get_channel_values(processor, "image_mean", 255 * rescale_factor)
    std = _get_channel_values(processor, "image_std", 255 * rescale_factor)
    resample = _RESAMPLING_FILTERS[get_supported(processor, "resample", _RESAMPLING_FILTERS, 2)]
    return Preprocessing(size, resize, mean, std, resample)


def read_cropped_preprocessing(read_config: ConfigReader, fallback: Config | None = None) -> Preprocessing:
    """Like `read_preprocessing`, but also read the input size and the central crop from preprocessor_config.json."""
    processor = _read_processor(read_config, fallback)
    size = resize = _get_edge_length(processor, "size")
    if "crop_pct" in processor:
        if size < _CONVNEXT_UNCROPPED_SIZE:
            resize = int(size / processor["crop_pct"])
    elif processor.get("do_center_crop"):
        size = _get_edge_length(processor, "crop_size")
    return _build_preprocessing(processor, size, resize)


def read_timm_preprocessing(config: Config, uncropped_size: int | None = None) -> Preprocessing:
    """Read a timm model's preprocessing.

    Args:
        config: The content of the model's config.json.
        uncropped_size: An input size that replaces the model's own size and central crop.

    Returns:
        The model's preprocessing.

    Raises:
        ConfigError: If a value is unsupported.
    """
    settings = config["pretrained_cfg"]
    resample = get_supported(settings, "interpolation", ["bilinear", "bicubic"], "bicubic")
    if uncropped_size:
        size = resize = uncropped_size
    else:
        get_supported(settings, "crop_mode", ["center", "squash"], "center")
        size = get_square_size({"input_size": settings["input_size"][1:]}, "input_size")
        resize = int(size / settings["crop_pct"])
    return Preprocessing(size, resize, tuple(settings["mean"]), tuple(settings["std"]), resample)


def read_timm_arguments(config: Config, defaults: Config) -> Config:
    """Return `defaults` updated with a timm model's `model_args`. Raises ConfigError if it has any other argument."""
    arguments = config.get("model_args", {})
    if unknown_keys := sorted(arguments.keys() - defaults.keys() - _TIMM_TRAINING_ARGUMENTS):
        raise ConfigError(f"Unsupported model_args {', '.join(unknown_keys)}. Supported: {', '.join(defaults)}.")
    return defaults | arguments


def _get_edge_length(processor: Config, key: str) -> int:
    size = processor[key]
    return get_square_size({key: list(size.values()) if isinstance(size, dict) else size}, key)


def _get_processor_defaults(class_name: str, fallback: Config) -> Config:
    for prefix, defaults in _PROCESSOR_DEFAULTS.items():
        if class_name.startswith(prefix):
            return defaults
    return fallback


def _get_channel_values(processor: Config, key: str, divisor: float) -> tuple[float, ...]:
    values = np.ravel(processor[key])
    if len(values) not in (1, 3):
        raise ConfigError(f"Invalid {key}={processor[key]!r}. Expected 1 or 3 numbers.")
    return tuple((np.broadcast_to(values, 3) / divisor).tolist())
