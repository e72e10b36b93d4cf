"""Relation Network (Sung and others, 2018): a small network scores the pair of a class's mean map and a query's map."""

from typing import Annotated, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.backbones.base import Backbone, Images
from fsljax.classifiers.base import State
from fsljax.classifiers.episode import Labels, Logits
from fsljax.fields import COUNT
from fsljax.heads.base import Head, Inputs, Scalar
from fsljax.nn.convolution import convolve
from fsljax.nn.layers import ConvNorm, leaky_relu, max_pool

_HIDDEN_SIZE = 8


class Relation(Head):
    channels: Annotated[int, COUNT] = 64

    pairwise: ClassVar[bool] = True

    def encode(self, backbone: Backbone, images: Images, train: bool) -> Inputs:
        return backbone(images, train).map.astype(jnp.float32)

    @nn.compact
    def predict(self, backbone: Backbone, state: State, queries: Inputs, train: bool) -> Logits:
        """Return the scores before the sigmoid. The last map is averaged, so that any image size works."""

        def convolve_pairs(_: Array, kernel: Array) -> Float[Array, "q way h w channels"]:
            """The convolution of two concatenated maps is the sum of two convolutions, each computed only once."""
            class_kernel, query_kernel = jnp.split(kernel, 2, axis=2)
            return convolve(state[0], class_kernel, 1, 1) + convolve(queries, query_kernel, 1, 1)[:, None]

        def pool_and_activate(x: Array) -> Array:
            x = x.reshape(-1, *x.shape[-3:])
            return leaky_relu(max_pool(x) if min(x.shape[1:3]) > 1 else x, 0)

        x = pool_and_activate(
            ConvNorm(self.channels, name="conv1")(jnp.empty(2 * queries.shape[-1]), train, convolve_pairs)
        )
        x = pool_and_activate(ConvNorm(self.channels, name="conv2")(x, train)).mean(axis=(1, 2))
        return nn.Dense(1, name="out")(nn.relu(nn.Dense(_HIDDEN_SIZE, name="hidden")(x))).reshape(len(queries), -1)

    def compute_loss(self, logits: Logits, targets: Float[Array, "q way"], inputs: Inputs, labels: Labels) -> Scalar:
        return jnp.square(nn.sigmoid(logits) - targets).sum(axis=1).mean()
