"""ResNet-12, the standard backbone of few-shot classification."""

from typing import ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from ml_collections import ConfigDict

from fsljax.backbones.base import ConvolutionalBackbone, Maps
from fsljax.fields import COUNT, Field, Fields, OnlyIf, Range
from fsljax.nn.dropout import DROPOUT_COLLECTION, apply_drop_block, apply_dropout
from fsljax.nn.layers import ConvNorm, leaky_relu, max_pool

_LEAKY_RELU_SLOPE = 0.1
_DROPOUT_BLOCK_COUNT = 2  # the later blocks use DropBlock
_DROPOUT_RNG = "dropout"  # the PRNG stream that `nn.Dropout` uses


class ResidualBlock(nn.Module):
    """Three 3x3 convolutions with a 1x1 shortcut.

    Attributes:
        width: The number of output channels.
        pool: Whether to apply 2x2 max pooling to the output.
    """

    width: int
    pool: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "n h w c"], train: bool) -> Float[Array, "n H W C"]:
        y = ConvNorm(self.width, slope=_LEAKY_RELU_SLOPE, name="conv1")(x, train)
        y = ConvNorm(self.width, slope=_LEAKY_RELU_SLOPE, name="conv2")(y, train)
        y = ConvNorm(self.width, name="conv3")(y, train)
        y += ConvNorm(self.width, kernel_size=1, name="shortcut")(x, train)
        # The activation is monotonic, so pooling first gives the same values for a quarter of the work.
        if self.pool:
            y = max_pool(y)
        return leaky_relu(y, _LEAKY_RELU_SLOPE)


class ResNet12(ConvolutionalBackbone):
    """ResNet-12: four residual blocks of three 3x3 convolutions, with batch norm, leaky ReLU and 2x2 max pooling.

    It takes normalized images of shape `[n, size, size, 3]`, with `size` at least 16, and returns `Features`. Their
    `map` has shape `[n, size // 16, size // 16, widths[-1]]`, and `pooled` is its spatial mean. With `train=True`,
    batch norm uses batch statistics, so the "batch_stats" collection must be mutable.

    Dropout follows the first two blocks, and DropBlock the others. Both require `train=True` and a key, and are skipped
    without one. Supply the key in either of two ways:

    - `rngs={"dropout": key}`, as for `nn.Dropout`. DropBlock then runs at its final rate.
    - A variable collection `"dropout": {"key": key, "step": step}`, as the trainer does. The rate of DropBlock is then
      `dropout * min((step + 1) / drop_block_steps, 1)`. This takes precedence over `rngs`.

    Example:
        ```python
        backbone = ResNet12(dropout=0.1)
        variables = backbone.init(init_key, images)
        features, updates = backbone.apply(
            variables, images, train=True, rngs={"dropout": dropout_key}, mutable=["batch_stats"]
        )
        ```

    Attributes:
        widths: The number of channels of each block.
        last_pool: Whether the last block applies max pooling. Without it, a 40 px image gives the 5x5 map that
            otherwise requires 84 px.
        dropout: The rate of dropout, and the final rate of DropBlock. 0 disables both.
        drop_block_size: The height and width of the blocks that DropBlock zeroes.
        drop_block_steps: The number of steps over which the rate of DropBlock rises linearly to `dropout`.
        dtype: The dtype of the activations, "float32" or "bfloat16". Parameters and pooled features are float32.
        recompute: Whether to recompute each block's activations in the backward pass, which saves memory.
        frozen: The number of leading blocks that always run in inference mode. This does not stop their gradients.
    """

    widths: tuple[int, ...] = (64, 160, 320, 640)
    last_pool: bool = True
    dropout: float = 0.0
    drop_block_size: int = 2
    drop_block_steps: int = 40_000

    benefits_from_root: ClassVar[bool] = True
    fields: ClassVar[Fields] = ConvolutionalBackbone.fields | {
        "model.dropout": Field(dropout, Range(0, 0.9)),
        "model.drop_block_size": Field(drop_block_size, COUNT, OnlyIf("model.dropout")),
        "model.drop_block_steps": Field(drop_block_steps, COUNT, OnlyIf("model.dropout")),
    }

    @nn.nowrap
    def configure(self, model: ConfigDict) -> Self:
        settings = {name: model[name] for name in ("dropout", "drop_block_size", "drop_block_steps")}
        return super().configure(model).clone(**settings)

    @property
    def block_layers(self) -> list[tuple[str, ...]]:
        return [(f"layer{index + 1}_0",) for index in range(len(self.widths))]

    def apply_block(self, index: int, x: Maps, train: bool) -> Maps:
        pool = self.last_pool or index + 1 < len(self.widths)
        x = self.apply_remat(ResidualBlock)(self.widths[index], pool, name=self.block_layers[index][0])(x, train)
        key = self._make_dropout_key(index) if train and self.dropout else None
        if key is None:
            return x
        if index < _DROPOUT_BLOCK_COUNT:
            return apply_dropout(key, x, self.dropout)
        return apply_drop_block(key, x, self._compute_drop_block_rate(), self.drop_block_size)

    def _make_dropout_key(self, block_index: int) -> PRNGKeyArray | None:
        if self.has_variable(DROPOUT_COLLECTION, "key"):
            return jax.random.fold_in(self.get_variable(DROPOUT_COLLECTION, "key"), block_index)
        if self.has_rng(_DROPOUT_RNG):
            return self.make_rng(_DROPOUT_RNG)
        return None

    def _compute_drop_block_rate(self) -> Float[Array, ""] | float:
        if not self.has_variable(DROPOUT_COLLECTION, "step"):
            return self.dropout
        step: Array = self.get_variable(DROPOUT_COLLECTION, "step")
        return self.dropout * jnp.minimum((step + 1) / self.drop_block_steps, 1)
