"""MoCo v2's projection head (Chen and others, 2020)."""

import flax.linen as nn
from jaxtyping import Array, Float

from fsljax.heads.base import Head, linear_init
from fsljax.nn.layers import l2_normalize


class Projector(Head):
    """A two-layer MLP from the pooled feature to a unit vector of length `embedding_size`."""

    embedding_size: int = 128

    @nn.compact
    def project(self, features: Float[Array, "n d"]) -> Float[Array, "n embedding"]:
        hidden = nn.relu(nn.Dense(features.shape[-1], kernel_init=linear_init, name="hidden")(features))
        return l2_normalize(nn.Dense(self.embedding_size, kernel_init=linear_init, name="out")(hidden))
