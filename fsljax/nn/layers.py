"""Convolution with batch norm, activations and pooling, shared by all convolutional networks."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.nn.convolution import convolve

BATCH_NORM_EPSILON = 1e-5
BATCH_NORM_MOMENTUM = 0.9  # equals momentum=0.1 in PyTorch

Activations = Float[Array, "... channels"]
PerChannel = Float[Array, " channels"]


def l2_normalize(x: Float[Array, "... d"]) -> Float[Array, "... d"]:
    """Return `x / sqrt(sum(x^2) + 1e-16)` along the last axis, in float32.

    The epsilon is inside the square root, so that the value and the gradient are finite for a zero vector.
    """
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-16)


def leaky_relu(x: Activations, slope: float) -> Activations:
    """Return `x` where it is positive and `slope * x` elsewhere. `slope=1` is the identity, and `slope=0` is ReLU."""
    if slope == 1:
        return x
    return jnp.where(x > 0, x, slope * x)


def max_pool(x: Float[Array, "n h w c"]) -> Float[Array, "n h//2 w//2 c"]:
    """Apply 2x2 max pooling with stride 2 to `x`. An odd last row or column is dropped."""
    # XLA fuses a reshape and two selects with adjacent operations, but not `reduce_window`.
    batch_size, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    x = x.reshape(batch_size, height // 2, 2, width // 2, 2, channels)
    # `jnp.max` would route the gradient by comparing input and output, which XLA may recompute with different rounding.
    # This axis order breaks ties by the lowest index, as torch.max_pool2d does.
    for axis in (4, 2):
        first, second = jnp.unstack(x, axis=axis)
        x = jnp.where(first >= second, first, second)
    return x


def _sum_per_channel(x: Activations) -> PerChannel:
    return x.sum(axis=tuple(range(x.ndim - 1)))


def _apply_normalization(
    x: Activations, mean: PerChannel, variance: PerChannel, scale: PerChannel, bias: PerChannel
) -> Activations:
    return (x.astype(jnp.float32) - mean) * (scale * jax.lax.rsqrt(variance + BATCH_NORM_EPSILON)) + bias


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def batch_norm(
    x: Activations, scale: PerChannel, bias: PerChannel, slope: float
) -> tuple[Activations, PerChannel, PerChannel]:
    """Apply training-mode batch norm and a leaky ReLU: `leaky_relu(scale * (x - mean) / sqrt(var + eps) + bias)`.

    The custom backward pass saves only `x` and runs one pair of reductions over it. Automatic differentiation would
    save float32 intermediates and run two.

    Args:
        x: Activations. Statistics are computed over all axes but the last.
        scale: The multiplier of each channel.
        bias: The offset of each channel.
        slope: The negative slope of the leaky ReLU.

    Returns:
        The output in the dtype of `x`, the batch mean and the biased batch variance. The last two have no gradient.
    """
    return _batch_norm_forward(x, scale, bias, slope)[0]


def _batch_norm_forward(x: Activations, scale: PerChannel, bias: PerChannel, slope: float) -> tuple[Any, Any]:
    count = math.prod(x.shape[:-1])
    x_float32 = x.astype(jnp.float32)
    mean = _sum_per_channel(x_float32) / count
    variance = jnp.maximum(_sum_per_channel(x_float32 * x_float32) / count - mean * mean, 0)
    y = leaky_relu(_apply_normalization(x, mean, variance, scale, bias), slope).astype(x.dtype)
    outputs = (y, jax.lax.stop_gradient(mean), jax.lax.stop_gradient(variance))
    # The residual statistics must stay differentiable, because second derivatives pass through them.
    return outputs, (x, mean, variance, scale, bias)


def _batch_norm_backward(slope: float, residuals: Any, cotangents: Any) -> tuple[Activations, PerChannel, PerChannel]:
    x, mean, variance, scale, bias = residuals
    count = math.prod(x.shape[:-1])
    dy = cotangents[0].astype(jnp.float32)
    if slope != 1:
        dy = jnp.where(_apply_normalization(x, mean, variance, scale, bias) > 0, dy, slope * dy)
    inverse_std = jax.lax.rsqrt(variance + BATCH_NORM_EPSILON)
    normalized = (x.astype(jnp.float32) - mean) * inverse_std
    d_bias = _sum_per_channel(dy)
    d_scale = _sum_per_channel(dy * normalized)
    dx = scale * inverse_std * (dy - d_bias / count - normalized * (d_scale / count))
    return dx.astype(x.dtype), d_scale, d_bias


batch_norm.defvjp(_batch_norm_forward, _batch_norm_backward)


class ConvNorm(nn.Module):
    """A bias-free convolution, batch norm and a leaky ReLU, computed in the input's dtype.

    Attributes:
        features: The number of output channels.
        kernel_size: The height and width of the kernel.
        slope: The negative slope of the leaky ReLU: 1 for no activation, 0 for ReLU.
        stride: The stride of the convolution.
        padded: Whether to pad each edge with `kernel_size // 2` zeros.
        start_at_zero: Whether to initialize the batch-norm scale to 0 instead of 1.
    """

    features: int
    kernel_size: int = 3
    slope: float = 1.0
    stride: int = 1
    padded: bool = True
    start_at_zero: bool = False

    @nn.compact
    def __call__(
        self,
        x: Activations,
        train: bool,
        convolution: Callable[[Array, Array], Array] | None = None,
        weights: Float[Array, " n"] | None = None,
    ) -> Array:
        """Apply the layer.

        Args:
            x: Feature maps with channels last. All leading axes are batch axes.
            train: Whether to normalize with batch statistics and update the "batch_stats" collection.
            convolution: A function `(x, kernel)` that replaces the default convolution.
            weights: The weight of each image in the batch statistics. See `use_weighted_statistics`.

        Returns:
            Maps with `features` channels.
        """
        he_normal = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
        kernel_shape = (self.kernel_size, self.kernel_size, x.shape[-1], self.features)
        kernel = self.param("kernel", he_normal, kernel_shape).astype(x.dtype)
        scale = self.param("scale", nn.initializers.constant(0 if self.start_at_zero else 1), (self.features,))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, (self.features,))
        running_variance = self.variable("batch_stats", "variance", jnp.ones, (self.features,))

        if convolution is None:
            padding = self.kernel_size // 2 if self.padded else 0
            x = convolve(x, kernel, self.stride, padding)
        else:
            x = convolution(x, kernel)

        if train and weights is None:
            y, mean, variance = batch_norm(x, scale, bias, self.slope)
            if not self.is_initializing():
                count = math.prod(x.shape[:-1])
                unbiased_variance = variance * (count / max(count - 1, 1))
                running_mean.value = _update_moving_average(running_mean.value, mean)
                running_variance.value = _update_moving_average(running_variance.value, unbiased_variance)
            return y

        if train and weights is not None:
            running_mean.value, running_variance.value = _compute_weighted_statistics(x, weights)
        y = _apply_normalization(x, running_mean.value, running_variance.value, scale, bias)
        return leaky_relu(y, self.slope).astype(x.dtype)


def _update_moving_average(average: PerChannel, value: PerChannel) -> PerChannel:
    return BATCH_NORM_MOMENTUM * average + (1 - BATCH_NORM_MOMENTUM) * value


def _compute_weighted_statistics(
    x: Float[Array, "n h w channels"], weights: Float[Array, " n"]
) -> tuple[PerChannel, PerChannel]:
    x = x.astype(jnp.float32)
    mean = jnp.average(x.mean(axis=(1, 2)), axis=0, weights=weights)
    variance = jnp.average(jnp.square(x - mean).mean(axis=(1, 2)), axis=0, weights=weights)
    return mean, variance


def use_weighted_statistics(weights: Float[Array, " n"]) -> AbstractContextManager[Any]:
    """Make every training-mode `ConvNorm` use weighted batch statistics.

    These statistics replace the running averages in "batch_stats", and remain differentiable.

    Args:
        weights: The weight of each image in the batch. An image of weight 0 has no effect on the others.

    Returns:
        A context manager, within which the weights apply.
    """

    def inject_weights(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, ConvNorm) and context.method_name == "__call__":
            return method(*args, **kwargs, weights=weights)
        return method(*args, **kwargs)

    return nn.intercept_methods(inject_weights)
