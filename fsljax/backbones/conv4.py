"""Conv-4 (Vinyals and others, 2016)."""

from typing import ClassVar

import jax.numpy as jnp

from fsljax.backbones.base import ConvolutionalBackbone, Features, Maps, average_pool
from fsljax.nn.layers import ConvNorm, leaky_relu, max_pool


class Conv4(ConvolutionalBackbone):
    """Four blocks, each a 3x3 convolution, batch norm, ReLU and 2x2 max pooling.

    The feature vector is the flattened last map, as in the papers that use this backbone.

    Attributes:
        widths: The number of channels of each block.
        pools: The number of leading blocks that apply max pooling.
        joined: Whether the feature vector also contains the flattened penultimate map, as in R2D2.
    """

    widths: tuple[int, ...] = (64, 64, 64, 64)
    pools: int = 4
    joined: bool = False

    supports_any_size: ClassVar[bool] = False

    @property
    def block_layers(self) -> list[tuple[str, ...]]:
        return [(f"conv{index + 1}",) for index in range(len(self.widths))]

    def apply_block(self, index: int, x: Maps, train: bool) -> Maps:
        x = self.apply_remat(ConvNorm)(self.widths[index], name=self.block_layers[index][0])(x, train)
        if index < self.pools:
            x = max_pool(x)
        return leaky_relu(x, 0)

    def make_features(self, penultimate: Maps, last: Maps) -> Features:
        outputs = [penultimate, last] if self.joined else [last]
        flattened = [output.reshape(output.shape[0], -1) for output in outputs]
        return Features(last, jnp.concatenate(flattened, axis=1, dtype=jnp.float32), average_pool(penultimate))
