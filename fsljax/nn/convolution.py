"""2-D convolution that selects the fastest algorithm for the layer's shape and the device."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.nn import winograd
from fsljax.nn.winograd import FeatureMaps, Kernel

# Thresholds of `_prefers_im2col`.
_RGB_CHANNEL_COUNT = 3
_MIN_WIDE_CHANNEL_COUNT = 64
_SMALL_POSITION_COUNT = 1024


def convolve(x: Float[Array, "... h w c"], kernel: Kernel, stride: int, padding: int) -> Float[Array, "... H W C"]:
    """Convolve `x` with a square kernel.

    On a CPU, this uses Winograd's algorithm or im2col for the shapes at which they are faster than XLA's convolution.

    Args:
        x: Feature maps with channels last. All leading axes are batch axes.
        kernel: Weights of shape `[kernel_size, kernel_size, input_channels, output_channels]`.
        stride: The stride along both spatial axes.
        padding: The number of zeros added at each edge.

    Returns:
        The output maps, with the leading axes of `x`.
    """
    kernel_size = len(kernel)
    if kernel_size == 1 and stride == 1:
        return _matmul(x, kernel[0, 0])

    batch = x.reshape(-1, *x.shape[-3:])
    convolve_direct = functools.partial(_convolve_direct, stride=stride, padding=padding)
    convolve_im2col = functools.partial(_convolve_im2col, stride=stride, padding=padding)
    if (kernel_size, stride, padding) == (3, 1, 1) and winograd.is_applicable(batch, kernel):
        y = jax.lax.platform_dependent(batch, kernel, cpu=winograd.convolve, default=convolve_direct)
    elif _prefers_im2col(batch, kernel, stride):
        y = jax.lax.platform_dependent(batch, kernel, cpu=convolve_im2col, default=convolve_direct)
    else:
        y = convolve_direct(batch, kernel)
    return y.reshape(*x.shape[:-3], *y.shape[1:])


def _prefers_im2col(x: FeatureMaps, kernel: Kernel, stride: int) -> bool:
    """Return whether XLA's convolution is slow on a CPU at these shapes."""
    batch_size, height, width, channels = x.shape
    is_wide = channels >= _MIN_WIDE_CHANNEL_COUNT
    has_few_positions = isinstance(batch_size, int) and batch_size * height * width < _SMALL_POSITION_COUNT
    return (
        min(height, width) < len(kernel)  # 100 times slower
        or (stride == 1 and channels <= _RGB_CHANNEL_COUNT)  # the kernel gradient is slow
        or (is_wide and stride > 1)  # both gradients are slow
        or (is_wide and has_few_positions)  # second derivatives are slow
    )


def _convolve_direct(x: FeatureMaps, kernel: Kernel, stride: int, padding: int) -> FeatureMaps:
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), [(padding, padding)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _convolve_im2col(x: FeatureMaps, kernel: Kernel, stride: int, padding: int) -> FeatureMaps:
    """Gather each output position's input patch, and multiply all patches by the flattened kernel."""
    kernel_size = len(kernel)
    x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    height = x.shape[1] - kernel_size + 1
    width = x.shape[2] - kernel_size + 1
    # Gathering one axis at a time makes fewer and longer copies than one slice per kernel offset.
    rows = jnp.concatenate([x[:, :, j : j + width : stride] for j in range(kernel_size)], axis=-1)
    patches = jnp.concatenate([rows[:, i : i + height : stride] for i in range(kernel_size)], axis=-1)
    return _matmul(patches, kernel.reshape(-1, kernel.shape[-1]))


@jax.custom_vjp
def _matmul(x: Float[Array, "... c"], matrix: Float[Array, "c C"]) -> Float[Array, "... C"]:
    return x @ matrix


def _matmul_forward(x: Float[Array, "... c"], matrix: Float[Array, "c C"]) -> tuple[Array, tuple[Array, Array]]:
    return x @ matrix, (x, matrix)


def _matmul_backward(residuals: tuple[Array, Array], dy: Float[Array, "... C"]) -> tuple[Array, Float[Array, "c C"]]:
    x, matrix = residuals
    x_rows = x.reshape(-1, x.shape[-1])
    dy_rows = dy.reshape(-1, dy.shape[-1])
    dx = dy @ matrix.T
    # A CPU copies the transposed operand, so transpose the one with fewer columns.
    d_matrix = x_rows.T @ dy_rows if x.shape[-1] < dy.shape[-1] else (dy_rows.T @ x_rows).T
    return dx, d_matrix


_matmul.defvjp(_matmul_forward, _matmul_backward)
