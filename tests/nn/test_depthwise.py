"""The depthwise convolution for CPUs equals XLA's grouped convolution."""

import jax
import jax.numpy as jnp
import numpy as np

from fsljax.nn import depthwise


def test_first_and_second_order_gradients_match_the_grouped_convolution():
    rng = np.random.RandomState(0)
    inputs = tuple(rng.normal(0, 0.5, shape).astype(np.float32) for shape in ((2, 5, 4, 3), (3, 3, 1, 3)))

    def compute_gradients(convolve):
        compute_gradient = jax.grad(lambda inputs: jnp.sin(convolve(*inputs)).sum())

        def compute_squared_norm(inputs):
            return sum(jnp.square(gradient).sum() for gradient in compute_gradient(inputs))

        return jax.jit(lambda inputs: compute_gradient(inputs) + jax.grad(compute_squared_norm)(inputs))(inputs)

    expected_gradients = compute_gradients(depthwise._convolve_grouped)
    for actual, expected in zip(compute_gradients(depthwise.convolve_depthwise), expected_gradients, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
