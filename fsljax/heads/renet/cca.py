"""Cross-correlational attention (Kang and others, 2021), between every query and every support image."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fsljax.nn.convolution import convolve
from fsljax.nn.layers import ConvNorm, l2_normalize
from fsljax.shapes import check_shapes

Correlation = Float[Array, "... hs ws hq wq"]
Channels = Float[Array, "... hs ws hq wq _"]


def _convolve_positions(axes: str, x: Channels, kernel: Float[Array, "3 3 c c"]) -> Channels:
    """Apply a padded convolution over the "support" or the "query" axes, without transposing `x`."""
    *batch_shape, height, width, _, _, channels = x.shape
    position_count = height * width
    if channels == 1:  # a matrix product, since convolution libraries vectorise over channels
        row_shifts, column_shifts = (
            np.stack([np.eye(size, k=offset, dtype=np.float32) for offset in (1, 0, -1)]) for size in (height, width)
        )
        matrix = jnp.einsum("ij,iaA,jbB->abAB", kernel[..., 0, 0], row_shifts, column_shifts, precision="highest")
        matrix = matrix.reshape(position_count, position_count)
        scores = x.reshape(*batch_shape, position_count, position_count)
        return (matrix.T @ scores if axes == "support" else scores @ matrix).reshape(x.shape)
    if axes == "query":
        return convolve(x, kernel, 1, 1)
    # Within a support row, adjacent positions are `position_count` elements apart, hence the dilation.
    return jax.lax.conv_general_dilated(
        x.reshape(-1, height, width * position_count, channels),
        kernel,
        window_strides=(1, 1),
        padding=[(1, 1), (position_count, position_count)],
        rhs_dilation=(1, position_count),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    ).reshape(x.shape)


class SeparableConv4d(nn.Module):
    features: int
    slope: float

    @nn.compact
    def __call__(self, x: Channels, axis_order: tuple[str, ...], train: bool) -> Channels:
        first, second = (functools.partial(_convolve_positions, axes) for axes in axis_order)
        x = ConvNorm(x.shape[-1], slope=0, name="conv2")(x, train, first)
        x = ConvNorm(x.shape[-1], name="conv1")(x, train, second)
        return ConvNorm(self.features, 1, slope=self.slope, name="proj")(x, train)


class CCA(nn.Module):
    """Cross-correlational attention between every query and every support image.

    The cosines `C` between all pairs of positions are refined by 4-D convolutions, and standardised. The attention
    on a position of one image is `softmax(C / temperature)` over that image, summed over the other's positions.

    Attributes:
        hidden: The number of channels to which the maps are projected.
        temperature: The temperature of the softmax.
    """

    hidden: int = 64
    temperature: float = 5.0

    def setup(self) -> None:
        self.project = ConvNorm(self.hidden, 1, slope=0)
        self.widen, self.narrow = SeparableConv4d(16, slope=0), SeparableConv4d(1, slope=1)

    def correlate(
        self, support: Float[Array, "... s h w c"], queries: Float[Array, "... q h w c"], train: bool = False
    ) -> Float[Array, "... q s h w h w"]:
        support, queries = l2_normalize(self.project(support, train)), l2_normalize(self.project(queries, train))
        return jnp.einsum("...sijc,...qklc->...qsijkl", support, queries)

    def refine(
        self, correlation: Correlation, train: bool = False, dtype: jax.typing.DTypeLike = "float32"
    ) -> Correlation:
        """Return `h(C) + h(C^T)^T`. One-channel layers stay in float32, since bfloat16 cannot resolve the cosines."""

        def apply_convolutions(*axis_order: str) -> Array:
            wide = self.widen(correlation[..., None], axis_order, train).astype(dtype)
            return self.narrow(wide, axis_order, train)[..., 0].astype(jnp.float32)

        return apply_convolutions("support", "query") + apply_convolutions("query", "support")

    @check_shapes
    def __call__(
        self, support: Float[Array, "*batch s h w c"], queries: Float[Array, "*batch q h w c"], train: bool = False
    ) -> tuple[Float[Array, "*batch q s h w"], Float[Array, "*batch q s h w"]]:
        """Return the attention on the support image and on the query of each pair. Each map has mean 1."""
        refined = self.refine(self.correlate(support, queries, train), train, support.dtype)
        *pair_shape, height, width = refined.shape[:-2]
        scores = refined.reshape(*pair_shape, height * width, height * width)

        def compute_attention(softmax_axis: int, sum_axis: int) -> Array:
            centred = scores - scores.mean(softmax_axis, keepdims=True)
            variance = jnp.square(centred).sum(softmax_axis, keepdims=True) / max(height * width - 1, 1)
            weights = nn.softmax(centred * jax.lax.rsqrt(variance + 1e-5) / self.temperature, softmax_axis)
            return weights.sum(sum_axis).reshape(*pair_shape, height, width)

        return compute_attention(-2, -1), compute_attention(-1, -2)
