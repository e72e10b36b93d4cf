"""Matching Networks (Vinyals and others, 2016): a query attends to the support images, and takes their labels.

This is the paper's form without the recurrent context, whose result would depend on the order of the support set.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from fsljax.backbones.base import Backbone
from fsljax.classifiers.base import State
from fsljax.classifiers.episode import Labels, Logits, normalize_labels
from fsljax.heads.base import Head, Inputs
from fsljax.nn.layers import l2_normalize


class Matching(Head):
    def adapt(self, backbone: Backbone, support: Inputs, labels: Labels) -> State:
        return l2_normalize(support), normalize_labels(labels)

    @nn.compact
    def predict(self, backbone: Backbone, state: State, queries: Inputs, train: bool) -> Logits:
        """Return the logarithm of each class's mean attention, up to a constant."""
        support, weights = state
        scores = self.get_positive_param("scale", 10) * l2_normalize(queries) @ support.T
        return jnp.log(jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=1, keepdims=True))) @ weights + 1e-30)
