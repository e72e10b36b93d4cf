"""Random data augmentation on the device."""

import dataclasses
import math
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, UInt8

from fsljax.fields import FRACTION, OnlyIf, Range, get_declared_fields
from fsljax.shapes import check_shapes
from fsljax.transforms.preprocess import Preprocessing

Image = Float[Array, "size size 3"]
Box = Float[Array, "2 2"]  # (top, left) and (height, width), as fractions of the image size
BoxSamples = Float[Array, "attempts 4"]  # uniform in [0, 1): area, aspect ratio, top and left of each candidate box
Fraction = Annotated[float, FRACTION]

FULL_IMAGE_BOX = ((0.0, 0.0), (1.0, 1.0))
CROP_RATIO_RANGE = (3 / 4, 4 / 3)
_ERASE_AREA_RANGE = (0.02, 0.4)
_ERASE_RATIO_RANGE = (0.3, 1 / 0.3)
_BOX_ATTEMPT_COUNT = 10  # candidates for rejection sampling, as in torchvision
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The settings of `augment_images`, in the order in which they apply.

    Instances are hashable, so they can be static arguments of `jax.jit`.

    Attributes:
        crop: "resized" crops a box of random area, with an aspect ratio from 3/4 to 4/3. "padded" translates the
            image by a whole number of pixels, and fills the border with black.
        min_area: The minimum area of a "resized" crop, as a fraction of the image's area.
        padding: The maximum translation of a "padded" crop, as a fraction of the image size.
        flip: Whether to flip horizontally with probability 0.5.
        jitter: Brightness, contrast and saturation are each scaled by a factor from `1 - jitter` to `1 + jitter`.
        hue: The maximum hue rotation in either direction, as a fraction of 360 degrees.
        jitter_chance: The probability of applying `jitter` and `hue`.
        grey_chance: The probability of conversion to grayscale.
        blur_chance: The probability of a Gaussian blur. Its sigma is from 0.1 to 2 pixels at 224 px, and is
            proportional to the image size.
        erase_chance: The probability of filling a rectangle of 2% to 40% of the area with the mean color.

    Raises:
        UserError: If `crop` is unknown, `min_area` is outside [0.01, 1], or another number is outside [0, 1].
    """

    crop: Literal["resized", "padded"] = "resized"
    min_area: Annotated[float, Range(0.01, 1), OnlyIf("augment.crop", ("resized",))] = 0.08
    padding: Annotated[Fraction, OnlyIf("augment.crop", ("padded",))] = 0.125
    flip: bool = True
    jitter: Fraction = 0.0
    hue: Fraction = 0.0
    jitter_chance: Fraction = 1.0
    grey_chance: Fraction = 0.0
    blur_chance: Fraction = 0.0
    erase_chance: Fraction = 0.0

    def __post_init__(self) -> None:
        for name, field in get_declared_fields(Augmentation).items():
            field.check(name, getattr(self, name))


@check_shapes
def augment_images(
    key: PRNGKeyArray,
    images: UInt8[Array, "n stored_size stored_size 3"],
    aspect_ratios: Float[Array, " n"],
    augmentation: Augmentation,
    preprocessing: Preprocessing,
) -> Float[Array, "n size size 3"]:
    """Augment each image independently, and normalize it.

    Args:
        key: The PRNG key. Pass a different one at each step.
        images: Square uint8 RGB images of any size.
        aspect_ratios: The width divided by the height of each image before it was resized to a square. The aspect
            ratio of a crop refers to that original shape. Pass `jnp.ones(n)` for images that were square.
        augmentation: The transforms to apply. Static under `jax.jit`.
        preprocessing: Supplies the output `size`, `mean` and `std`. Static under `jax.jit`.

    Returns:
        Network inputs in float32, of shape `[n, preprocessing.size, preprocessing.size, 3]`.

    Raises:
        UserError: If an array has the wrong shape or dtype.
    """
    size = preprocessing.size

    def augment_image(
        image: Array, aspect_ratio: Array, crop_samples: BoxSamples, erase_samples: BoxSamples, uniform_samples: Array
    ) -> Image:
        box = _sample_crop_box(crop_samples, aspect_ratio, augmentation, size)
        image = resample_box(image.astype(jnp.float32) / 255, box, size)
        if augmentation.flip:
            image = jnp.where(uniform_samples[0] < 0.5, image[:, ::-1], image)
        image = _distort_image(image, uniform_samples[1:9], augmentation)
        image = preprocessing.standardise(image)
        if augmentation.erase_chance:
            erase_box = sample_box(
                erase_samples, jnp.ones(()), _ERASE_AREA_RANGE, _ERASE_RATIO_RANGE, jnp.zeros((2, 2))
            )
            should_erase = uniform_samples[9] < augmentation.erase_chance
            image = jnp.where(should_erase & _make_box_mask(erase_box, size), 0, image)
        return image

    # All random numbers come from one call, because each call to the generator is a kernel to compile and launch.
    samples = jax.random.uniform(key, (len(images), _BOX_ATTEMPT_COUNT, 9))
    return jax.vmap(augment_image)(images, aspect_ratios, samples[..., :4], samples[..., 4:8], samples[..., 8])


def _sample_crop_box(uniform_samples: BoxSamples, aspect_ratio: Array, augmentation: Augmentation, size: int) -> Box:
    if augmentation.crop == "resized":
        area_range = (augmentation.min_area, 1.0)
        return sample_box(uniform_samples, aspect_ratio, area_range, CROP_RATIO_RANGE, jnp.array(FULL_IMAGE_BOX))
    max_shift = round(augmentation.padding * size)
    shift = jnp.floor(uniform_samples[0, :2] * (2 * max_shift + 1)) - max_shift
    return jnp.stack([shift / size, jnp.ones(2)])


def sample_box(
    uniform_samples: BoxSamples,
    aspect_ratio: Float[Array, ""],
    area_range: tuple[float, float],
    ratio_range: tuple[float, float],
    fallback: Box,
) -> Box:
    """Sample a box inside an image by rejection sampling.

    Args:
        uniform_samples: Four uniform random numbers for each candidate box.
        aspect_ratio: The width divided by the height of the original image.
        area_range: The bounds of the box's area, which is uniform, as fractions of the image's area.
        ratio_range: The bounds of the box's width divided by its height in the original image, which is log-uniform.
        fallback: The result if no candidate fits.

    Returns:
        The first candidate that fits inside the image.
    """
    min_area, max_area = area_range
    min_ratio, max_ratio = ratio_range
    area = min_area + uniform_samples[:, 0] * (max_area - min_area)
    ratio = min_ratio * (max_ratio / min_ratio) ** uniform_samples[:, 1] / aspect_ratio
    extent = jnp.sqrt(jnp.stack([area / ratio, area * ratio], axis=1))
    is_valid = (extent <= 1).all(axis=1)
    boxes = jnp.stack([uniform_samples[:, 2:] * (1 - extent), extent], axis=1)
    return jnp.where(is_valid.any(), boxes[is_valid.argmax()], fallback)


def resample_box(image: Float[Array, "stored_size stored_size 3"], box: Box, size: int) -> Image:
    """Crop `box` from `image` and resize it to `size` x `size`, with antialiasing. Pixels outside `image` are black."""
    corner, extent = box * image.shape[0]
    scale = size / extent
    return jax.image.scale_and_translate(
        image, (size, size, 3), (0, 1), scale, -corner * scale, "linear", precision=jax.lax.Precision.DEFAULT
    )


def _distort_image(image: Image, uniform_samples: Float[Array, " 8"], augmentation: Augmentation) -> Image:
    """Apply color jitter, grayscale conversion and blur, each with its probability."""
    if augmentation.jitter or augmentation.hue:
        should_jitter = uniform_samples[0] < augmentation.jitter_chance
        strengths = 2 * uniform_samples[1:5] - 1
        image = jnp.where(should_jitter, _jitter_colors(image, strengths, augmentation), image)
    if augmentation.grey_chance:
        image = jnp.where(uniform_samples[5] < augmentation.grey_chance, _convert_to_grayscale(image), image)
    if augmentation.blur_chance:
        should_blur = uniform_samples[6] < augmentation.blur_chance
        sigma = (0.1 + 1.9 * uniform_samples[7]) * len(image) / 224
        image = jnp.where(should_blur, _apply_gaussian_blur(image, sigma), image)
    return image


def _convert_to_grayscale(image: Image) -> Float[Array, "size size 1"]:
    weighted_channels = (weight * image[..., channel, None] for channel, weight in enumerate(_LUMA_WEIGHTS))
    return sum(weighted_channels)  # type: ignore[return-value]


def _jitter_colors(image: Image, strengths: Float[Array, " 4"], augmentation: Augmentation) -> Image:
    """Change brightness, contrast, saturation and hue by `strengths`, which are in [-1, 1]."""

    def scale_about(origin: Array | float, image: Image, strength: Array) -> Image:
        return (origin + (1 + augmentation.jitter * strength) * (image - origin)).clip(0, 1)

    image = scale_about(0.0, image, strengths[0])
    image = scale_about(_convert_to_grayscale(image).mean(), image, strengths[1])
    image = scale_about(_convert_to_grayscale(image), image, strengths[2])
    if augmentation.hue:
        image = _rotate_hue(image, 2 * math.pi * augmentation.hue * strengths[3])
    return image


def _rotate_hue(image: Image, angle: Float[Array, ""]) -> Image:
    """Rotate each pixel about the gray axis of the RGB cube by `angle` radians."""
    gray = image.mean(axis=-1, keepdims=True)
    cross_product = (jnp.roll(image, 1, -1) - jnp.roll(image, -1, -1)) / math.sqrt(3)
    return (gray + jnp.cos(angle) * (image - gray) + jnp.sin(angle) * cross_product).clip(0, 1)


def _apply_gaussian_blur(image: Image, sigma: Float[Array, ""]) -> Image:
    positions = jnp.arange(len(image))
    weights = jax.nn.softmax(-0.5 * ((positions[:, None] - positions) / sigma) ** 2)
    return jnp.einsum("ah,bw,hwc->abc", weights, weights, image)


def _make_box_mask(box: Box, size: int) -> Bool[Array, "size size 1"]:
    pixel_centers = (jnp.arange(size)[:, None] + 0.5) / size
    in_range = (pixel_centers >= box[0]) & (pixel_centers < box[0] + box[1])
    return (in_range[:, None, 0] & in_range[None, :, 1])[..., None]
