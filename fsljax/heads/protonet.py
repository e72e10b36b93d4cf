"""Prototypical Networks (Snell, Swersky and Zemel, 2017): a query belongs to the nearest class mean."""

from fsljax.backbones.base import Backbone
from fsljax.classifiers.base import State
from fsljax.classifiers.episode import Logits
from fsljax.heads.base import Head, Inputs, compute_pairwise_distances


class ProtoNet(Head):
    def predict(self, backbone: Backbone, state: State, queries: Inputs, train: bool) -> Logits:
        return -compute_pairwise_distances(queries, *state)
