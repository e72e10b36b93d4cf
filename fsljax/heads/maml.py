"""MAML (Finn, Abbeel and Levine, 2017): a few gradient steps on the support set train the whole network.

Batch norm takes its statistics from the support set alone, so a query's logits do not depend on the other queries.
"""

from typing import Any, ClassVar

import jax

from fsljax.backbones.base import Backbone, Features, Images
from fsljax.classifiers.base import State
from fsljax.classifiers.episode import Labels, Logits
from fsljax.heads.anil import ANIL, apply_linear_layer, compute_support_loss
from fsljax.heads.base import Inputs, Scalar
from fsljax.nn.layers import use_weighted_statistics


class MAML(ANIL):
    """Its inputs are the images themselves."""

    pairwise: ClassVar[bool] = True
    adapts_backbone: ClassVar[bool] = True

    def encode(self, backbone: Backbone, images: Images, train: bool) -> Inputs:
        backbone(images[::8], train)  # updates the running statistics, which only other classifiers use
        return images

    @staticmethod
    def pool(inputs: Any) -> Any:
        return inputs.reshape(len(inputs), -1)

    def adapt(self, backbone: Backbone, support: Inputs, labels: Labels) -> State:
        module, variables = backbone.unbind()

        def embed_support(params: Any) -> tuple[Features, Any]:
            with use_weighted_statistics(labels.sum(axis=1)):
                adapted_variables = {**variables, "params": {**variables["params"], **params}}
                return module.apply(adapted_variables, support, True, mutable=["batch_stats"])

        def compute_loss(weights: Any) -> Scalar:
            params, layer = weights
            features, _ = embed_support(params)
            return compute_support_loss(apply_linear_layer(layer, features.pooled), labels)

        params = {name: tree for name, tree in variables["params"].items() if name not in module.frozen_layer_names}
        width = jax.eval_shape(embed_support, params)[0].pooled.shape[1]
        way = labels.shape[1]
        params, layer = self.run_inner_loop(compute_loss, (params, self.init_linear_layer(width, way)), way)
        _, statistics = embed_support(params)
        return {"params": {**variables["params"], **params}, **statistics}, layer

    def predict(self, backbone: Backbone, state: State, queries: Inputs, train: bool) -> Logits:
        variables, layer = state
        module, _ = backbone.unbind()
        features: Any = module.apply(variables, queries)
        return apply_linear_layer(layer, features.pooled)
