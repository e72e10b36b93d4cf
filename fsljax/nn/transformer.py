"""The transformer layers that every vision transformer and the text encoder share."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.nn.dense import Dense

Tokens = Float[Array, "n _ d"]
HeadTokens = Float[Array, "n heads _ head_dim"]

# The keys are transformers' values of `hidden_act`.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(("gelu", "gelu_python"), functools.partial(nn.gelu, approximate=False)),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), functools.partial(nn.gelu, approximate=True)),
    **dict.fromkeys(("silu", "swish"), nn.silu),
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "relu": nn.relu,
}


def compute_attention(query: HeadTokens, key: HeadTokens, value: HeadTokens, precision: str) -> HeadTokens:
    """Compute `softmax(query @ key.T / sqrt(head_dim)) @ value` for each head.

    Args:
        query: The projected queries.
        key: The projected keys.
        value: The projected values.
        precision: The dtype of the matrix products' operands. "int8" falls back to float32.

    Returns:
        One float32 vector for each query.
    """
    dtype = "float32" if precision == "int8" else precision
    query = (query * query.shape[-1] ** -0.5).astype(dtype)
    key = key.astype(dtype)
    value = value.astype(dtype)
    scores = jnp.einsum("nhqd,nhkd->nhqk", query, key, preferred_element_type=jnp.float32)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    # Normalizing the output, which is smaller than the weights, saves a pass over the weights.
    weighted_sums = jnp.matmul(weights.astype(dtype), value, preferred_element_type=jnp.float32)
    return weighted_sums / weights.sum(axis=-1, keepdims=True)


class TransformerLayer(nn.Module):
    """The attention and the MLP from which a subclass builds its `__call__`.

    Attributes:
        heads: The number of attention heads.
        hidden: The hidden dimension of the MLP.
        epsilon: The epsilon of layer norm.
        dtype: The precision of the matrix products. The residual stream stays in float32.
        activation: The activation of the MLP, a key of `ACTIVATIONS`.
        gated: Whether the MLP computes `activation(a) * b` from two projections, as SwiGLU does.
        layer_scale: Whether each residual branch has a learnt scale per channel.
    """

    heads: int
    hidden: int
    epsilon: float
    dtype: str
    activation: str = "gelu"
    gated: bool = False
    layer_scale: bool = False

    def _apply_attention(self, queries: Tokens, context: Tokens) -> Tokens:
        width = context.shape[-1]

        def project_to_heads(name: str, x: Tokens) -> HeadTokens:
            projected = Dense(width, self.dtype, name=name)(x)
            return projected.reshape(*x.shape[:2], self.heads, width // self.heads).swapaxes(1, 2)

        query = project_to_heads("query", queries)
        key = project_to_heads("key", context)
        value = project_to_heads("value", context)
        y = compute_attention(query, key, value, self.dtype).swapaxes(1, 2).reshape(queries.shape)
        return self._apply_layer_scale("gain1", Dense(width, self.dtype, name="out")(y))

    def _apply_mlp(self, x: Tokens) -> Tokens:
        activate = ACTIVATIONS[self.activation]
        y = nn.LayerNorm(self.epsilon, name="norm2")(x)
        y = Dense(2 * self.hidden if self.gated else self.hidden, self.dtype, name="fc1")(y)
        y = activate(y[..., : self.hidden]) * y[..., self.hidden :] if self.gated else activate(y)
        return self._apply_layer_scale("gain2", Dense(x.shape[-1], self.dtype, name="fc2")(y))

    def _apply_layer_scale(self, name: str, x: Tokens) -> Tokens:
        return self.param(name, nn.initializers.ones, x.shape[-1:]) * x if self.layer_scale else x


class TransformerBlock(TransformerLayer):
    """A pre-norm transformer block."""

    @nn.compact
    def __call__(self, x: Tokens, token_range: tuple[int, int]) -> Tokens:
        """Compute the outputs of the tokens in `token_range`, which attend to all tokens of `x`."""
        start, stop = token_range
        normalized = nn.LayerNorm(self.epsilon, name="norm1")(x)
        x = x[:, start:stop] + self._apply_attention(normalized[:, start:stop], normalized)
        return x + self._apply_mlp(x)


class AttentionPool(TransformerLayer):
    """Multi-head attention pooling (Zhai and others, 2022): one learnt query attends to all tokens."""

    @nn.compact
    def __call__(self, x: Tokens) -> Float[Array, "n d"]:
        batch_size, _, width = x.shape
        probe = self.param("probe", nn.initializers.normal(0.02), (1, 1, width))
        x = self._apply_attention(jnp.broadcast_to(probe, (batch_size, 1, width)), x)
        return (x + self._apply_mlp(x))[:, 0]
