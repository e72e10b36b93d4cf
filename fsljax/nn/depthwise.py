"""Depthwise 2-D convolution. On a CPU, XLA's grouped convolution is much slower than a sum of shifted products."""

import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Maps = Float[Array, "n h w c"]
DepthwiseKernel = Float[Array, "k k 1 c"]


def convolve_depthwise(x: Maps, kernel: DepthwiseKernel) -> Maps:
    """Convolve each channel with its own filter, with stride 1 and zero padding that keeps the size.

    Args:
        x: Feature maps with channels last.
        kernel: One square filter of odd size per channel.

    Returns:
        Maps with the shape of `x`.
    """
    return jax.lax.platform_dependent(x, kernel, cpu=_convolve_shifted, default=_convolve_grouped)


def _convolve_grouped(x: Maps, kernel: DepthwiseKernel) -> Maps:
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), feature_group_count=x.shape[-1]
    )


def _pad_maps(x: Maps, kernel_size: int) -> Float[Array, "n H W c"]:
    padding = (kernel_size // 2, kernel_size // 2)
    return jnp.pad(x, [(0, 0), padding, padding, (0, 0)])


@jax.custom_vjp
def _convolve_shifted(x: Maps, kernel: DepthwiseKernel) -> Maps:
    _, height, width, _ = x.shape
    padded = _pad_maps(x, len(kernel))
    offsets = itertools.product(range(len(kernel)), repeat=2)
    products = [padded[:, i : i + height, j : j + width] * kernel[i, j, 0] for i, j in offsets]
    return sum(products[1:], products[0])


def _convolve_shifted_forward(x: Maps, kernel: DepthwiseKernel) -> tuple[Maps, tuple[Maps, DepthwiseKernel]]:
    return _convolve_shifted(x, kernel), (x, kernel)


def _convolve_shifted_backward(residuals: tuple[Maps, DepthwiseKernel], dy: Maps) -> tuple[Maps, DepthwiseKernel]:
    """Automatic differentiation would compile a pad and a reduction for each kernel offset."""
    x, kernel = residuals
    kernel_size = len(kernel)
    padded = _pad_maps(x, kernel_size)

    def compute_offset_gradient(offset_index: Array) -> Float[Array, " c"]:
        i, j = jnp.divmod(offset_index, kernel_size)
        return (jax.lax.dynamic_slice(padded, (0, i, j, 0), x.shape) * dy).sum(axis=(0, 1, 2))

    d_kernel = jax.lax.map(compute_offset_gradient, jnp.arange(kernel_size**2))
    return _convolve_shifted(dy, kernel[::-1, ::-1]), d_kernel.reshape(kernel.shape)


_convolve_shifted.defvjp(_convolve_shifted_forward, _convolve_shifted_backward)
