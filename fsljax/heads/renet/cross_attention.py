"""Cross scaled attention (CSA) and cross aligned attention (CAA): compare what two attention maps point at."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.heads.renet.correlation import NeighbourCorrelation
from fsljax.shapes import check_shapes

VARIANTS = ("unscaled", "csa", "caa")


class Box(NamedTuple):
    """The centre is in positions; width and height are fractions of the map; the angle rotates x towards y."""

    x: Float[Array, "..."]
    y: Float[Array, "..."]
    width: Float[Array, "..."]
    height: Float[Array, "..."]
    angle: Float[Array, "..."]


def compute_attention_box(attention: Float[Array, "... h w"], variant: str) -> Box:
    """Return the box around the foreground, where `attention` exceeds its mean. No gradient flows through it."""
    height, width = attention.shape[-2:]
    flat = jax.lax.stop_gradient(attention).reshape(*attention.shape[:-2], -1)
    ys, xs = (axis.astype(jnp.float32) for axis in jnp.divmod(jnp.arange(height * width), width))
    # The margin keeps a flat map's rounding errors out of the foreground.
    foreground = flat > flat.mean(-1, keepdims=True) * (1 + 1e-6)
    count, peak = foreground.sum(-1), flat.argmax(-1)
    zeros = jnp.zeros(count.shape)

    if variant == "caa":
        # Moments times count squared are integers, so a symmetric foreground has exactly no covariance.
        def compute_moment(a: Array, b: Array) -> Array:
            total_a, total_b = (foreground * a).sum(-1), (foreground * b).sum(-1)
            return (count * (foreground * a * b).sum(-1) - total_a * total_b) / jnp.maximum(count, 1) ** 2

        var_x, var_y, cov = compute_moment(xs, xs), compute_moment(ys, ys), compute_moment(xs, ys)
        mean_variance, half_gap = (var_x + var_y) / 2, jnp.hypot((var_x - var_y) / 2, cov)
        major_length = jnp.sqrt(12 * (mean_variance + half_gap) + 1)
        minor_length = jnp.sqrt(12 * jnp.maximum(mean_variance - half_gap, 0) + 1)
        shape = (
            jnp.minimum(major_length / width, 1),
            jnp.minimum(minor_length / height, 1),
            jnp.arctan2(2 * cov, var_x - var_y) / 2,
        )
    else:
        fraction = count / (height * width) if variant == "csa" else zeros + 0.5
        shape = fraction, fraction, zeros
    box = Box(xs[peak], ys[peak], *shape)
    full_map = (width - 1) / 2, (height - 1) / 2, 1.0, 1.0, 0.0
    return Box(*(jnp.where(count > 0, value, default) for value, default in zip(box, full_map, strict=True)))


def compute_sampling_weights(box: Box, height: int, width: int) -> Float[Array, "... h w h w"]:
    """Return the matrix that resamples `box` bilinearly to the full map, with zeros outside the map."""
    x, y, width_fraction, height_fraction, angle = (value[..., None, None] for value in box)
    offset_x = (jnp.arange(width) - (width - 1) / 2) * width_fraction
    offset_y = (jnp.arange(height)[:, None] - (height - 1) / 2) * height_fraction
    source_x = x + offset_x * jnp.cos(angle) - offset_y * jnp.sin(angle)
    source_y = y + offset_x * jnp.sin(angle) + offset_y * jnp.cos(angle)
    rows = nn.relu(1 - jnp.abs(source_y[..., None] - jnp.arange(height)))
    columns = nn.relu(1 - jnp.abs(source_x[..., None] - jnp.arange(width)))
    return rows[..., :, None] * columns[..., None, :]


class CrossAttention(nn.Module):
    """Resamples a box from both attended maps of each pair, and correlates their 5x5 neighbourhoods."""

    variant: str
    hidden: int = 64

    @nn.compact
    @check_shapes
    def __call__(
        self,
        support: Float[Array, "*batch s h w c"],
        queries: Float[Array, "*batch q h w c"],
        support_attention: Float[Array, "*batch q s h w"],
        query_attention: Float[Array, "*batch q s h w"],
        train: bool = False,
    ) -> Float[Array, "*batch q s h w c"]:
        """Return the paper's `g(R)`, which is added to both attended maps. The attention maps are those of `CCA`."""

        def compute_weights(attention: Array) -> Array:
            # Folding the attention into the matrix avoids materialising the attended maps.
            resampling = compute_sampling_weights(compute_attention_box(attention, self.variant), *attention.shape[-2:])
            return (resampling * attention[..., None, None, :, :]).astype(support.dtype)

        centres = jnp.einsum("...qsijhw,...shwc->...qsijc", compute_weights(support_attention), support)
        neighbours = jnp.einsum("...qsijhw,...qhwc->...qsijc", compute_weights(query_attention), queries)
        return NeighbourCorrelation(self.hidden, start_at_zero=True, name="block")(centres, neighbours, train)


class CSA(CrossAttention):
    """Cross scaled attention. The box is centred on the attention's peak, and its sides scale with the foreground.

    Both sides are the fraction of positions at which the attention exceeds its mean. The output is initially zero.

    Attributes:
        hidden: The number of channels in the bottleneck.
    """

    variant: str = "csa"


class CAA(CrossAttention):
    """Cross aligned attention. As `CSA`, but the box has the foreground's principal axes and their lengths.

    Attributes:
        hidden: The number of channels in the bottleneck.
    """

    variant: str = "caa"
