"""Heads that classify the base classes, with one learnt proxy per class."""

from typing import Annotated

import flax.linen as nn
from jaxtyping import Array, Float

from fsljax.fields import POSITIVE
from fsljax.heads.base import Head, linear_init
from fsljax.nn.layers import l2_normalize


class CosineHead(Head):
    """BFAU's head: `scale * cos(feature, proxy)`."""

    scale: Annotated[float, POSITIVE] = 20.0

    @nn.compact
    def compute_logits(self, features: Float[Array, "... d"]) -> Float[Array, "... outputs"]:
        proxies = self.param("proxies", linear_init, (features.shape[-1], self.output_count))
        return self.scale * l2_normalize(features) @ l2_normalize(proxies.T).T


class LinearHead(Head):
    """An ordinary classifier: `feature . proxy + offset`."""

    @nn.compact
    def compute_logits(self, features: Float[Array, "... d"]) -> Float[Array, "... outputs"]:
        proxies = self.param("proxies", linear_init, (features.shape[-1], self.output_count))
        return features @ proxies + self.param("offsets", nn.initializers.zeros, (self.output_count,))
