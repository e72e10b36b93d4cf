"""FRN (Wertheimer, Tang and Hariharan, 2021): a query belongs to the class whose maps best reconstruct its map."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.backbones.base import Backbone, Images
from fsljax.classifiers.base import State
from fsljax.classifiers.episode import Labels, Logits
from fsljax.classifiers.ridge import solve_positive_definite
from fsljax.heads.base import Head, Inputs, Scalar
from fsljax.nn.layers import l2_normalize

_SCALE = 20.0


class FRN(Head):
    orthogonality_weight: float = 1.0

    pairwise: ClassVar[bool] = True

    def encode(self, backbone: Backbone, images: Images, train: bool) -> Inputs:
        maps = backbone(images, train).map.astype(jnp.float32)
        return maps / maps.shape[-1] ** 0.5

    @nn.compact
    def adapt(self, backbone: Backbone, support: Inputs, labels: Labels) -> State:
        """Return, for each class, the matrix that maps the features at a position to their reconstruction error."""
        _, height, width, channels = support.shape
        penalties = (
            self.get_positive_param("penalty", 1) * jnp.maximum(labels.sum(axis=0), 1) * height * width / channels
        )
        grams = jnp.einsum("skhwc,shwd->kcd", labels[:, :, None, None, None] * support[:, None], support)
        projections = jax.vmap(solve_positive_definite)(grams + penalties[:, None, None] * jnp.eye(channels), grams)
        residuals = self.get_positive_param("gain", 1) * projections - jnp.eye(channels)
        return residuals, self.get_positive_param("scale", _SCALE)

    def predict(self, backbone: Backbone, state: State, queries: Inputs, train: bool) -> Logits:
        residuals, scale = state
        return -scale * jnp.square(jnp.einsum("qhwc,kcd->qkhwd", queries, residuals)).sum(axis=-1).mean(axis=(2, 3))

    def compute_loss(self, logits: Logits, targets: Float[Array, "q way"], inputs: Inputs, labels: Labels) -> Scalar:
        """Add a penalty on the cosines between classes. It is a mean, so that its scale is independent of sizes."""
        support, support_labels = l2_normalize(inputs[: -len(logits)]), labels[: -len(logits)]
        overlaps = jnp.square(jnp.einsum("shwc,tijc->sthwij", support, support)).mean(axis=(2, 3, 4, 5))
        orthogonality_loss = (overlaps * (1 - support_labels @ support_labels.T)).mean()
        return super().compute_loss(logits, targets, inputs, labels) + self.orthogonality_weight * orthogonality_loss
