"""Winograd's F(4x4, 3x3) convolution (Lavin and Gray, 2016), for wide layers on a CPU.

It needs a quarter of the multiplications of a direct convolution. It also turns the kernel gradient into a matrix
product, which XLA runs much faster on a CPU than the equivalent convolution.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

FeatureMaps = Float[Array, "n h w c"]
Kernel = Float[Array, "k k c C"]

_TILE_SIZE = 4
# Below these thresholds, transforming the tiles and the kernel costs more than the saved multiplications.
_MIN_CHANNEL_COUNT = 64
_MIN_TILE_COUNT = 64
_MIN_FORWARD_CHANNEL_COUNT = 96  # narrower layers gain only in the backward pass
_INTERPOLATION_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # chosen to minimize rounding error


def _make_vandermonde(coefficient_count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at the interpolation points and at infinity."""
    finite_rows = np.vander(_INTERPOLATION_POINTS, coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


def _make_2d_transform(matrix: np.ndarray) -> np.ndarray:
    """Return the matrix that applies the 1-D transform `matrix` along both axes of a flattened tile."""
    return np.kron(matrix, matrix).astype(np.float32)


_INPUT_TRANSFORM = _make_2d_transform(np.linalg.inv(_make_vandermonde(_TILE_SIZE + 2)).T)
_KERNEL_TRANSFORM = _make_2d_transform(_make_vandermonde(3))
_OUTPUT_TRANSFORM = _make_2d_transform(_make_vandermonde(_TILE_SIZE).T)


def is_applicable(x: FeatureMaps, kernel: Kernel) -> bool:
    """Return whether `convolve` is accurate enough for `x` and `kernel`, and faster than XLA's convolution."""
    batch_size, height, width, _ = x.shape
    # The algorithm loses one decimal digit: too much for bfloat16, or if the caller requests the highest precision.
    if x.dtype != jnp.float32 or jax.config.jax_default_matmul_precision == "highest":  # type: ignore[attr-defined]
        return False
    # The batch size of an exported program is symbolic, and may be 1 at run time.
    if not isinstance(batch_size, int):
        return False
    full_tile_count = batch_size * (height // _TILE_SIZE) * (width // _TILE_SIZE)
    padded_area = _count_tiles(height) * _count_tiles(width) * _TILE_SIZE**2
    return (
        full_tile_count >= _MIN_TILE_COUNT
        and padded_area < 2 * height * width
        and min(kernel.shape[2:]) >= _MIN_CHANNEL_COUNT
    )


def _count_tiles(length: int) -> int:
    return math.ceil(length / _TILE_SIZE)


def _apply_transform(matrix: np.ndarray, x: Array) -> Array:
    """Multiply by `matrix` along the first axis of `x`."""
    return (matrix @ x.reshape(len(x), -1)).reshape(len(matrix), *x.shape[1:])


def _extract_tiles(x: FeatureMaps, halo: int) -> Float[Array, "positions tiles c"]:
    """Split `x` into 4x4 tiles, each extended by `halo` pixels at every edge."""
    _, height, width, channels = x.shape
    padded_height = _count_tiles(height) * _TILE_SIZE
    padded_width = _count_tiles(width) * _TILE_SIZE
    extent = _TILE_SIZE + 2 * halo
    x = jnp.pad(x, [(0, 0), (halo, halo + padded_height - height), (halo, halo + padded_width - width), (0, 0)])
    rows = jnp.stack([x[:, i : i + padded_height : _TILE_SIZE] for i in range(extent)])
    tiles = jnp.stack([rows[:, :, :, j : j + padded_width : _TILE_SIZE] for j in range(extent)], axis=1)
    return tiles.reshape(extent * extent, -1, channels)


def _merge_tiles(tiles: Float[Array, "16 tiles c"], shape: tuple[int, ...]) -> FeatureMaps:
    """Assemble 4x4 tiles into maps with the batch size, height and width of `shape`."""
    batch_size, height, width, _ = shape
    row_count = _count_tiles(height)
    column_count = _count_tiles(width)
    y = tiles.reshape(_TILE_SIZE, _TILE_SIZE, batch_size, row_count, column_count, -1).transpose(2, 3, 0, 4, 1, 5)
    return y.reshape(batch_size, row_count * _TILE_SIZE, column_count * _TILE_SIZE, -1)[:, :height, :width]


def _transform_kernel(kernel: Kernel) -> Float[Array, "36 c C"]:
    return _apply_transform(_KERNEL_TRANSFORM, kernel.reshape(9, *kernel.shape[2:]))


@jax.custom_vjp
def convolve(x: FeatureMaps, kernel: Kernel) -> FeatureMaps:
    """Convolve `x` with a 3x3 `kernel`, with stride 1 and "SAME" padding."""
    if min(kernel.shape[2:]) < _MIN_FORWARD_CHANNEL_COUNT:
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    input_tiles = _apply_transform(_INPUT_TRANSFORM, _extract_tiles(x, halo=1))
    output_tiles = _apply_transform(_OUTPUT_TRANSFORM, input_tiles @ _transform_kernel(kernel))
    return _merge_tiles(output_tiles, x.shape)


def _convolve_forward(x: FeatureMaps, kernel: Kernel) -> tuple[FeatureMaps, tuple[FeatureMaps, Kernel]]:
    return convolve(x, kernel), (x, kernel)


def _convolve_backward(residuals: tuple[FeatureMaps, Kernel], dy: FeatureMaps) -> tuple[FeatureMaps, Kernel]:
    x, kernel = residuals
    # The input gradient is a convolution with the flipped kernel. Flipping the transforms instead copies no data.
    flipped_dy_tiles = _apply_transform(_INPUT_TRANSFORM[:, ::-1], _extract_tiles(dy, halo=1))
    dx_tiles = jnp.einsum("ptk,pck->ptc", flipped_dy_tiles, _transform_kernel(kernel))

    input_tiles = _apply_transform(_INPUT_TRANSFORM, _extract_tiles(x, halo=1))
    dy_tiles = _apply_transform(_OUTPUT_TRANSFORM.T, _extract_tiles(dy, halo=0))
    d_transformed_kernel = jnp.einsum("ptc,ptk->pck", input_tiles, dy_tiles)

    dx = _merge_tiles(_apply_transform(_OUTPUT_TRANSFORM[::-1], dx_tiles), dy.shape)
    d_kernel = _apply_transform(_KERNEL_TRANSFORM.T, d_transformed_kernel).reshape(kernel.shape)
    return dx, d_kernel


convolve.defvjp(_convolve_forward, _convolve_backward)
