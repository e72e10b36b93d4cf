"""The block that SCR, CSA and CAA share: products with a 5x5 neighbourhood, reduced by a bottleneck."""

import itertools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fsljax.nn.convolution import convolve
from fsljax.nn.layers import ConvNorm, l2_normalize

_RADIUS = 2
_OFFSETS = list(itertools.product(range(-_RADIUS, _RADIUS + 1), repeat=2))


def _get_overlap(size: int, offset: int) -> tuple[slice, slice]:
    """Return the positions whose neighbour at `offset` is inside the map, and those neighbours."""
    length = max(size - abs(offset), 0)
    start, neighbour_start = max(-offset, 0), max(offset, 0)
    return slice(start, start + length), slice(neighbour_start, neighbour_start + length)


def compute_distinct_products(
    centres: Float[Array, "... h w c"], neighbours: Float[Array, "... h w c"] | None
) -> tuple[Float[Array, "... products c"], Int[np.ndarray, "h w 5 5"]]:
    """Return the products that are neither padding nor duplicates, and each window's indices into them (-1: padding).

    On a 5x5 map that is 361 of 625 products, and 193 if the map is its own neighbour (`neighbours` is None).
    """
    *batch_shape, height, width, channels = centres.shape
    products, count = [], 0
    window_indices = np.full((height, width, 2 * _RADIUS + 1, 2 * _RADIUS + 1), -1)
    for dy, dx in _OFFSETS:
        if neighbours is None and (dy, dx) < (0, 0):
            continue
        (rows, neighbour_rows), (columns, neighbour_columns) = _get_overlap(height, dy), _get_overlap(width, dx)
        other = centres if neighbours is None else neighbours
        product = centres[..., rows, columns, :] * other[..., neighbour_rows, neighbour_columns, :]
        indices = count + np.arange(product.shape[-3] * product.shape[-2]).reshape(product.shape[-3:-1])
        window_indices[rows, columns, _RADIUS + dy, _RADIUS + dx] = indices
        if neighbours is None:
            window_indices[neighbour_rows, neighbour_columns, _RADIUS - dy, _RADIUS - dx] = indices
        products.append(product.reshape(*batch_shape, indices.size, channels))
        count += indices.size
    return jnp.concatenate(products, axis=-2), window_indices


class NeighbourCorrelation(nn.Module):
    hidden: int = 64
    start_at_zero: bool = False

    @nn.compact
    def __call__(
        self, centres: Float[Array, "... h w c"], neighbours: Float[Array, "... h w c"] | None, train: bool
    ) -> Float[Array, "... h w c"]:
        dtype = centres.dtype
        products, window_indices = compute_distinct_products(
            l2_normalize(centres).astype(dtype), None if neighbours is None else l2_normalize(neighbours).astype(dtype)
        )

        def reduce_and_gather(
            products: Float[Array, "... products c"], kernel: Array
        ) -> Float[Array, "... h w 5 5 hidden"]:
            # The first convolution is 1x1 and has no bias, so windows are laid out after it, at a tenth of the width.
            reduced = convolve(products, kernel, 1, 0)
            return jnp.concatenate([reduced, jnp.zeros_like(reduced[..., :1, :])], axis=-2)[..., window_indices, :]

        x = ConvNorm(self.hidden, 1, slope=0, name="conv1x1_in")(products, train, reduce_and_gather)
        x = ConvNorm(self.hidden, slope=0, padded=False, name="conv1")(x, train)
        x = ConvNorm(self.hidden, slope=0, padded=False, name="conv2")(x, train)[..., 0, 0, :]
        return ConvNorm(centres.shape[-1], 1, start_at_zero=self.start_at_zero, name="conv1x1_out")(x, train)
