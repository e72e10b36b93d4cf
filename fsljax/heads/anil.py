"""ANIL (Raghu and others, 2020): a few gradient steps on the support set train only a linear layer.

Every class starts from the same learnt vector (Ye and Chao, 2022), so any way works, and the class order is irrelevant.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.backbones.base import Backbone
from fsljax.classifiers.base import State
from fsljax.classifiers.episode import Labels, Logits, Positive, Steps, normalize_labels
from fsljax.heads.base import Head, Inputs, Scalar


def compute_support_loss(logits: Float[Array, "s way"], labels: Labels) -> Scalar:
    """Return the class-balanced cross-entropy."""
    return -(normalize_labels(labels) * jax.nn.log_softmax(logits)).sum() / labels.shape[1]


def apply_linear_layer(layer: State, features: Float[Array, "n d"]) -> Logits:
    weights, biases = layer
    return features @ weights + biases


class ANIL(Head):
    inner_steps: Steps = 5
    inner_rate: Positive = 0.05
    first_order: bool = False  # the meta-gradient omits second derivatives

    @nn.compact
    def init_linear_layer(self, width: int, way: int) -> tuple[Float[Array, "width way"], Float[Array, " way"]]:
        return jnp.tile(self.param("head", nn.initializers.zeros, (width, 1)), way), jnp.zeros(way)

    @nn.nowrap
    def run_inner_loop(self, compute_loss: Callable[[Any], Scalar], weights: Any, way: int) -> Any:
        """Return `weights` after `inner_steps` steps of gradient descent."""
        # The loss is a mean over classes, so at a smaller way the same rate would overshoot.
        rate = self.inner_rate * min(way / (self.trained_way or way), 1)
        for _ in range(self.inner_steps):
            gradients = jax.grad(compute_loss)(weights)
            if self.first_order:
                gradients = jax.lax.stop_gradient(gradients)
            weights = jax.tree.map(lambda weight, gradient: weight - rate * gradient, weights, gradients)
        return weights

    def adapt(self, backbone: Backbone, support: Inputs, labels: Labels) -> State:
        def compute_loss(layer: State) -> Scalar:
            return compute_support_loss(apply_linear_layer(layer, support), labels)

        way = labels.shape[1]
        return self.run_inner_loop(compute_loss, self.init_linear_layer(support.shape[1], way), way)

    def predict(self, backbone: Backbone, state: State, queries: Inputs, train: bool) -> Logits:
        return apply_linear_layer(state, queries)
