"""R2D2 (Bertinetto and others, 2019): ridge regression, whose penalty and scale are learnt."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.backbones.base import Backbone
from fsljax.classifiers.base import State
from fsljax.classifiers.episode import Labels, Logits
from fsljax.classifiers.ridge import solve_positive_definite
from fsljax.heads.base import Head, Inputs


def _append_bias_feature(x: Float[Array, "n d"]) -> Float[Array, "n d+1"]:
    return jnp.pad(x, [(0, 0), (0, 1)], constant_values=1)


class R2D2(Head):
    @nn.compact
    def adapt(self, backbone: Backbone, support: Inputs, labels: Labels) -> State:
        """Solve in the dual if that is smaller. The paper's learnt shift is omitted: it changes no probability."""
        x = _append_bias_feature(support) * labels.sum(axis=1, keepdims=True)
        penalty = self.get_positive_param("penalty", 50)
        if len(x) <= x.shape[1]:
            weights = x.T @ solve_positive_definite(x @ x.T + penalty * jnp.eye(len(x)), labels)
        else:
            weights = solve_positive_definite(x.T @ x + penalty * jnp.eye(x.shape[1]), x.T @ labels)
        return (self.get_positive_param("scale", 10) * weights,)

    def predict(self, backbone: Backbone, state: State, queries: Inputs, train: bool) -> Logits:
        return _append_bias_feature(queries) @ state[0]
