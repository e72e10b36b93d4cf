"""Each optimized layer matches a naive reference implementation in its values and gradients."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fsljax.heads.renet.cca import _convolve_positions
from fsljax.heads.renet.correlation import compute_distinct_products
from fsljax.nn import convolution, layers, winograd


def sample_normal(*shape):
    return np.random.RandomState(sum(shape)).normal(size=shape).astype(np.float32)


def convolve_reference(x, kernel, stride=1):
    padding = len(kernel) // 2
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), [(padding, padding)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def assert_matches_reference(optimized, reference, *arguments, tolerance=1e-4):
    @functools.partial(jax.jit, static_argnums=0)
    def compute_values_and_gradients(function, *arguments):  # not constants, which XLA would fold slowly
        value, vjp = jax.vjp(function, *arguments)
        cotangent = jnp.asarray(sample_normal(1, *value.shape)[0], value.dtype)
        return function(*arguments), value, vjp(cotangent)

    actual_leaves = jax.tree.leaves(compute_values_and_gradients(optimized, *arguments))
    expected_leaves = jax.tree.leaves(compute_values_and_gradients(reference, *arguments))
    for actual, expected in zip(actual_leaves, expected_leaves, strict=True):
        actual = np.asarray(actual, np.float32)
        expected = np.asarray(expected, np.float32)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
@pytest.mark.parametrize("slope", [0, 0.1, 1])
def test_batch_norm(slope, dtype, tolerance):
    def apply_optimized(x, scale, bias):
        return layers.batch_norm(x, scale, bias, slope)[0]

    def apply_reference(x, scale, bias):
        x = x.astype(jnp.float32)
        y = (x - x.mean((0, 1, 2))) / jnp.sqrt(x.var((0, 1, 2)) + 1e-5) * scale + bias
        return nn.leaky_relu(y, slope).astype(dtype)

    x = jnp.asarray(2 + sample_normal(4, 5, 5, 6), dtype)
    scale = sample_normal(6)
    bias = sample_normal(1, 6)[0]
    assert_matches_reference(apply_optimized, apply_reference, x, scale, bias, tolerance=tolerance)


@pytest.mark.parametrize("kernel_size", [1, 3])
def test_conv_norm_second_order_gradients(kernel_size):
    """Differentiate the loss after one gradient step, as MAML does."""
    layer = layers.ConvNorm(6, kernel_size, slope=0.1)
    x = sample_normal(4, 5, 5, 3)
    variables = layer.init(jax.random.key(0), x, True)

    def apply_optimized(params):
        return layer.apply({**variables, "params": params}, x, True, mutable=["batch_stats"])[0]

    def apply_reference(params):
        y = convolve_reference(x, params["kernel"])
        y = (y - y.mean((0, 1, 2))) / jnp.sqrt(y.var((0, 1, 2)) + 1e-5)
        return nn.leaky_relu(y * params["scale"] + params["bias"], 0.1)

    def make_outer_loss(apply_layer):
        def compute_loss(params):
            return jnp.square(apply_layer(params) - sample_normal(4, 5, 5, 6)).mean()

        def compute_outer_loss(params):
            gradients = jax.grad(compute_loss)(params)
            updated_params = jax.tree.map(lambda param, gradient: param - 3 * gradient, params, gradients)
            return compute_loss(updated_params)[None]

        return compute_outer_loss

    assert_matches_reference(
        make_outer_loss(apply_optimized), make_outer_loss(apply_reference), variables["params"], tolerance=1e-3
    )


def test_running_statistics_match_pytorch():
    layer = layers.ConvNorm(3, kernel_size=1)
    x = sample_normal(2, 2, 2, 4)
    variables = layer.init(jax.random.key(0), x, True)
    _, updates = layer.apply(variables, x, True, mutable=["batch_stats"])
    y = (x @ variables["params"]["kernel"][0, 0]).reshape(-1, 3)
    np.testing.assert_allclose(updates["batch_stats"]["mean"], 0.1 * y.mean(0), atol=1e-6)
    np.testing.assert_allclose(updates["batch_stats"]["variance"], 0.9 + 0.1 * y.var(0, ddof=1), atol=1e-5)


def test_max_pool_commutes_with_the_activation():
    assert_matches_reference(
        lambda x: layers.leaky_relu(layers.max_pool(x), 0.1),
        lambda x: nn.max_pool(nn.leaky_relu(x, 0.1), (2, 2), (2, 2)),
        sample_normal(2, 7, 6, 3),
    )


def test_max_pool_gradient_breaks_ties_by_the_lowest_index():
    x = sample_normal(2, 7, 6, 3).round()
    assert_matches_reference(layers.max_pool, lambda x: nn.max_pool(x, (2, 2), (2, 2)), x)


@pytest.mark.parametrize("shape", [(2, 8, 8, 5), (3, 10, 5, 4), (16, 9, 8, 128)])
def test_winograd_convolution(shape):
    x = sample_normal(*shape)
    kernel = sample_normal(3, 3, shape[-1], shape[-1] + 2)
    assert_matches_reference(winograd.convolve, convolve_reference, x, kernel, tolerance=1e-5)
    assert_matches_reference(
        lambda x, kernel: convolution.convolve(x, kernel, 1, 1), convolve_reference, x, kernel, tolerance=1e-5
    )


@pytest.mark.parametrize(
    ("map_size", "channels", "kernel_size", "stride"),
    [
        ((7, 6), (64, 5), 3, 2),
        ((7, 6), (64, 70), 1, 2),
        ((2, 2), (3, 4), 3, 1),
        ((30, 24), (3, 4), 3, 1),
        ((8, 7), (64, 4), 3, 1),
        ((1, 5), (3, 4), 3, 2),
        ((3, 3), (6, 2), 1, 1),
    ],
)
def test_im2col_convolution(map_size, channels, kernel_size, stride):
    assert_matches_reference(
        lambda x, kernel: convolution.convolve(x, kernel, stride, kernel_size // 2),
        lambda x, kernel: convolve_reference(x, kernel, stride),
        sample_normal(2, *map_size, channels[0]),
        sample_normal(kernel_size, kernel_size, *channels),
        tolerance=1e-5,
    )


@pytest.mark.parametrize("is_self_correlation", [True, False])
@pytest.mark.parametrize(("height", "width"), [(5, 5), (2, 3), (1, 1)])
def test_distinct_products(height, width, is_self_correlation):
    def apply_optimized(centres, neighbours):
        products, indices = compute_distinct_products(centres, None if is_self_correlation else neighbours)
        return jnp.pad(products, ((0, 0), (0, 1), (0, 0)))[:, indices]

    def apply_reference(centres, neighbours):
        padded = jnp.pad(centres if is_self_correlation else neighbours, ((0, 0), (2, 2), (2, 2), (0, 0)))
        rows = []
        for y in range(5):
            rows.append(jnp.stack([centres * padded[:, y : y + height, x : x + width] for x in range(5)], axis=3))
        return jnp.stack(rows, axis=3)

    centres = sample_normal(2, height, width, 3)
    neighbours = sample_normal(3, height, width, 3)[1:]
    assert_matches_reference(apply_optimized, apply_reference, centres, neighbours)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("axes", ["support", "query"])
def test_convolution_over_the_support_or_query_axes(axes, channels):
    def move_axes_last(x):
        return x if axes == "query" else x.transpose(0, 3, 4, 1, 2, 5)

    def apply_reference(x, kernel):
        padded = jnp.pad(move_axes_last(x), [(0, 0), (0, 0), (0, 0), (1, 1), (1, 1), (0, 0)])
        y = sum(padded[:, :, :, i : i + 3, j : j + 4] @ kernel[i, j] for i in range(3) for j in range(3))
        return move_axes_last(y)  # the permutation is its own inverse

    x = sample_normal(2, 3, 4, 3, 4, channels)
    kernel = sample_normal(3, 3, channels, channels)
    assert_matches_reference(
        lambda x, kernel: _convolve_positions(axes, x, kernel), apply_reference, x, kernel, tolerance=1e-5
    )
