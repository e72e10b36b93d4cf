"""Test-time preprocessing, from stored uint8 images to network inputs."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from fsljax.errors import UserError

# (mean, std) of the RGB channels.
CIFAR = (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Resize to `resize` x `resize`, crop the central `size` x `size`, and compute `(pixels / 255 - mean) / std`.

    Call an instance on a batch of uint8 images. Instances are hashable, so they can be static arguments of `jax.jit`.

    Attributes:
        size: The height and width of the network input, in pixels.
        resize: The height and width before the central crop. The aspect ratio is not preserved.
        mean: A tuple with the mean of each RGB channel, for pixel values in [0, 1].
        std: A tuple with the standard deviation of each RGB channel, on the same scale.
        resample: The resampling filter: "nearest", "bilinear", "bicubic" or "lanczos".

    Raises:
        UserError: Unless `16 <= size <= resize <= 2048`, `mean` and `std` have 3 values, and `std` is positive.
    """

    size: int
    resize: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resample: str = "bilinear"

    def __post_init__(self) -> None:
        if not 16 <= self.size <= self.resize <= 2048:
            raise UserError(
                f"Sizes must satisfy 16 <= size <= resize <= 2048, but size={self.size} and resize={self.resize}."
            )
        if not (len(self.mean) == len(self.std) == 3 and min(self.std) > 0):
            raise UserError(
                "mean and std each need 3 numbers, for red, green and blue, and std must be positive, but "
                f"mean={self.mean} and std={self.std}."
            )

    def with_size(self, size: int) -> Self:
        """Return a copy with the input size `size` and the same ratio of `resize` to `size`."""
        return dataclasses.replace(self, size=size, resize=round(self.resize * size / self.size))

    def crop(self, images: UInt8[Array, "n height width 3"]) -> Float[Array, "n size size 3"]:
        """Resize `images` and return their central crops, as float32 values in [0, 1]."""
        pixels = images.astype(jnp.float32)
        if images.shape[1:3] != (self.resize, self.resize):
            shape = (images.shape[0], self.resize, self.resize, 3)
            method = "lanczos3" if self.resample == "lanczos" else self.resample
            # Rounding keeps the result within one intensity level of Pillow's resize of the image file.
            pixels = jnp.round(jax.image.resize(pixels, shape, method)).clip(0, 255)
        margin = (self.resize - self.size) // 2
        return pixels[:, margin : margin + self.size, margin : margin + self.size] / 255

    def standardise(self, pixels: Float[Array, "... 3"]) -> Float[Array, "... 3"]:
        """Return `(pixels - mean) / std` for `pixels` in [0, 1]."""
        return (pixels - jnp.array(self.mean)) / jnp.array(self.std)

    def __call__(self, images: UInt8[Array, "n height width 3"]) -> Float[Array, "n size size 3"]:
        """Resize, crop and normalize a batch.

        Args:
            images: RGB images with values from 0 to 255.

        Returns:
            Network inputs in float32.
        """
        return self.standardise(self.crop(images))
