"""Meta-Baseline (Chen and others, 2021): cosines with the class means, at a learnt scale."""

import flax.linen as nn

from fsljax.backbones.base import Backbone
from fsljax.classifiers.base import State
from fsljax.classifiers.episode import Logits
from fsljax.heads.base import Head, Inputs
from fsljax.nn.layers import l2_normalize


class MetaBaseline(Head):
    @nn.compact
    def predict(self, backbone: Backbone, state: State, queries: Inputs, train: bool) -> Logits:
        return self.get_positive_param("scale", 10) * l2_normalize(queries) @ l2_normalize(*state).T
