"""A dense layer that multiplies in float32, bfloat16 or int8, and always returns float32."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8


def _quantize_int8(x: Float[Array, "..."], axis: int) -> tuple[Int8[Array, "..."], Float[Array, "..."]]:
    """Return `(values, scale)` with `x ≈ values * scale`. Elements along `axis` share one scale."""
    scale = jnp.abs(x).max(axis, keepdims=True) / 127 + 1e-20
    return jnp.round(x * (1 / scale)).astype(jnp.int8), scale


def cast_params(params: dict[str, Any], precision: str) -> dict[str, Any]:
    """Convert every dense kernel to `precision` once, so that inference does not convert it for each batch.

    Args:
        params: A nested parameter dictionary. Only 2-D leaves named "kernel" change.
        precision: "float32", "bfloat16" or "int8".

    Returns:
        The converted parameters. With "int8", each dense layer gains "step", the scale of each output column.
    """
    if "kernel" not in params or params["kernel"].ndim != 2:
        return {
            name: cast_params(value, precision) if isinstance(value, dict) else value for name, value in params.items()
        }
    if precision != "int8":
        return {**params, "kernel": params["kernel"].astype(precision, copy=False)}
    kernel, scale = jax.jit(_quantize_int8, static_argnums=1)(params["kernel"], 0)
    return {**params, "kernel": kernel, "step": scale}


@jax.custom_vjp
def _matmul_bfloat16(a: Float[Array, "n d"], b: Float[Array, "d m"]) -> Float[Array, "n m"]:
    """Multiply in bfloat16 with a float32 result. A bfloat16 result is four times slower on a CPU."""
    return jnp.dot(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


def _matmul_bfloat16_forward(a: Float[Array, "n d"], b: Float[Array, "d m"]) -> tuple[Array, tuple[Array, Array]]:
    return _matmul_bfloat16(a, b), (a, b)


def _matmul_bfloat16_backward(residuals: tuple[Array, Array], dy: Float[Array, "n m"]) -> tuple[Array, Array]:
    """Compute both gradients in bfloat16. Automatic differentiation would multiply in float32."""
    a, b = residuals
    return _matmul_bfloat16(dy, b.T), _matmul_bfloat16(a.T, dy).astype(b.dtype)


_matmul_bfloat16.defvjp(_matmul_bfloat16_forward, _matmul_bfloat16_backward)


class Dense(nn.Module):
    """`x @ kernel + bias`, with a choice of precision for the matrix product.

    Attributes:
        features: The number of output features.
        precision: "float32", "bfloat16" or "int8". "int8" requires parameters converted by `cast_params`.
    """

    features: int
    precision: str

    @nn.compact
    def __call__(self, x: Float[Array, "... d"]) -> Float[Array, "... features"]:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        rows = x.reshape(-1, x.shape[-1])
        if self.precision == "int8":
            rows, row_scale = _quantize_int8(rows, axis=1)
            kernel_scale: Array = self.get_variable("params", "step")
            y = jnp.dot(rows, kernel, preferred_element_type=jnp.int32) * row_scale * kernel_scale
        elif self.precision == "bfloat16":
            y = _matmul_bfloat16(rows, kernel)
        else:
            y = rows @ kernel
        return (y + bias).reshape(*x.shape[:-1], self.features)
