"""FEAT (Ye and others, 2020): the class means attend to each other, which separates them."""

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from fsljax.backbones.base import Backbone
from fsljax.classifiers.base import State
from fsljax.classifiers.episode import Labels, Logits, normalize_labels
from fsljax.heads.base import Head, Inputs, Scalar, compute_pairwise_distances


class FEAT(Head):
    contrastive_weight: float = 0.1

    @nn.compact
    def apply_attention(self, x: Float[Array, "n d"], mask: Array | bool = True) -> Float[Array, "n d"]:
        """Apply single-head self-attention, whose output projection is initialised to zero."""
        width = x.shape[1]
        query, key, value = (nn.Dense(width, use_bias=False, name=name)(x) for name in ("query", "key", "value"))
        weights = jax.nn.softmax(query @ key.T / width**0.5, where=mask)
        return nn.LayerNorm(1e-5, name="norm")(
            x + nn.Dense(width, kernel_init=nn.initializers.zeros, name="out")(weights @ value)
        )

    def adapt(self, backbone: Backbone, support: Inputs, labels: Labels) -> State:
        return (self.apply_attention(normalize_labels(labels).T @ support),)

    def predict(self, backbone: Backbone, state: State, queries: Inputs, train: bool) -> Logits:
        return -compute_pairwise_distances(queries, *state) / _get_temperature(queries)

    def compute_loss(self, logits: Logits, targets: Float[Array, "q way"], inputs: Inputs, labels: Labels) -> Scalar:
        """Add a contrastive loss: the images of a class attend to each other, and are classified by the means."""
        adapted = self.apply_attention(inputs, labels @ labels.T > 0)
        class_means = normalize_labels(labels).T @ adapted
        class_logits = -compute_pairwise_distances(adapted, class_means) / _get_temperature(adapted)
        contrastive = super().compute_loss(class_logits, labels, inputs, labels)
        return super().compute_loss(logits, targets, inputs, labels) + self.contrastive_weight * contrastive


def _get_temperature(x: Inputs) -> float:
    """Scale the authors' temperature, 64 for the 640 features of ResNet-12, to the feature length."""
    return x.shape[1] / 10
