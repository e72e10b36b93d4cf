"""Dropout and DropBlock as functions of a key, so that a resumed run samples the same masks."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

# The Flax collection in which the training step passes its "key" and "step" to the backbone.
DROPOUT_COLLECTION = "dropout"


def apply_dropout(key: PRNGKeyArray, x: Float[Array, "*shape"], rate: float) -> Float[Array, "*shape"]:
    """Zero each value of `x` with probability `rate`, and divide the others by `1 - rate`."""
    # Without the barrier, XLA generates the random bits again in every fusion that reads the mask.
    keep_mask = jax.lax.optimization_barrier(jax.random.bernoulli(key, 1 - rate, x.shape))
    return jnp.where(keep_mask, x / (1 - rate), 0)


def apply_drop_block(
    key: PRNGKeyArray, x: Float[Array, "n h w c"], rate: Float[Array, ""] | float, block_size: int
) -> Float[Array, "n h w c"]:
    """Apply DropBlock (Ghiasi and others, 2018), with an independent mask for each image and channel.

    Each position at which a block fits starts one with probability `rate * h * w / (block_size^2 * position_count)`.

    Args:
        key: The PRNG key for the mask.
        x: Feature maps.
        rate: The fraction of values that would be zeroed if no blocks overlapped.
        block_size: The height and width of a block. It is clipped to the size of the map.

    Returns:
        The masked maps, divided by the fraction of the batch's values that were kept.
    """
    batch_size, height, width, channels = x.shape
    block_size = min(block_size, height, width)
    row_count = height - block_size + 1
    column_count = width - block_size + 1
    probability = rate * height * width / (block_size**2 * row_count * column_count)
    corners = jax.random.bernoulli(key, probability, (batch_size, row_count, column_count, channels))
    margin = (block_size - 1, block_size - 1)
    window = (1, block_size, block_size, 1)
    padding = [(0, 0), margin, margin, (0, 0)]
    drop_mask = jax.lax.reduce_window(
        jax.lax.optimization_barrier(corners), False, jax.lax.bitwise_or, window, None, padding
    )
    kept_fraction = jnp.maximum(1 - drop_mask.mean(dtype=jnp.float32), 1 / x.size)
    return jnp.where(drop_mask, 0, x / kept_fraction).astype(x.dtype)
