"""The one protocol of learnt heads."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from fsljax.backbones.base import Backbone, Features, Images
from fsljax.classifiers.base import State
from fsljax.classifiers.episode import Labels, Logits, normalize_labels

Inputs = Float[Array, "_ ..."]  # the output of `Head.encode`, one row per image
Scalar = Float[Array, ""]

# PyTorch's initializer for linear layers, which both papers used.
linear_init = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class EpisodeOutput(NamedTuple):
    """A head's outputs on a batch of training episodes."""

    loss: Scalar  # the mean over episodes
    logits: Float[Array, "episodes q way"]
    features: Float[Array, "episodes q d"]
    class_logits: Float[Array, "episodes q classes"] | None = None  # of the queries, over the base classes
    position_logits: Float[Array, "episodes q way h w"] | None = None


class Head(nn.Module):
    """The learnt layers on top of a backbone. A subclass overrides the methods for the outputs that it provides.

    | Output | Override | Trained by |
    |---|---|---|
    | Logits over the base classes | `compute_logits` | `bfau`, `soft_labels` |
    | A few-shot classifier | `predict`; optionally `encode`, `adapt`, `compute_loss` | `episodic`, `renet` |
    | Logits at each position | `run_episodes` | `dense_episodes` |
    | A contrastive embedding | `project` | `moco` |

    Its own attributes must be JSON values or tuples, since they are stored with the model. The method sets the
    following ones.

    Attributes:
        class_count: The number of base classes, or 0 if the method needs no class logits.
        view_count: The number of view labels, such as 4 rotations, or 0 if the method predicts none.
        proxies_per_class: The number of outputs per class: `view_count` with joint labels, and otherwise 1.
        trained_way: The number of classes in a training episode, or None if the method samples no episodes.
    """

    class_count: int = 0
    view_count: int = 0
    proxies_per_class: int = 1
    trained_way: int | None = None

    classifier_name: ClassVar[str | None] = None  # the default is the name under which the head is registered
    pairwise: ClassVar[bool] = False  # its memory grows with the number of query-support pairs
    adapts_backbone: ClassVar[bool] = False  # `adapt` takes gradient steps on the backbone's parameters

    @classmethod
    def from_fields(cls, values: Mapping[str, Any]) -> Self:
        """Create the head from the values of its config fields, by the last part of their keys."""
        return cls(**values)

    @classmethod
    def implements(cls, method_name: str) -> bool:
        """Whether the class overrides the method `method_name` of `Head`."""
        return getattr(cls, method_name) is not getattr(Head, method_name)

    @property
    def output_count(self) -> int:
        """The length of the result of `compute_logits`."""
        return self.class_count * self.proxies_per_class

    def extract_features(self, backbone: Backbone, images: Images, train: bool) -> Features:
        """Return the features that `embed` and the training-free classifiers use. The default is the backbone's."""
        return backbone(images, train)

    @nn.compact
    def compute_logits(self, features: Float[Array, "... d"]) -> Float[Array, "... outputs"]:
        """Return `output_count` logits. Class `c` under view label `v` has index `v * class_count + c`."""
        return nn.Dense(self.output_count, kernel_init=linear_init, name="fc")(features)

    def compute_class_logits(self, features: Float[Array, "... d"]) -> Float[Array, "... classes"]:
        """Return one logit per base class. With joint labels, the view label is marginalised out."""
        logits = self.compute_logits(features)
        if self.proxies_per_class == 1:
            return logits
        return jax.nn.logsumexp(logits.reshape(*logits.shape[:-1], -1, self.class_count), axis=-2)

    @nn.compact
    def compute_view_logits(self, class_logits: Float[Array, "... classes"]) -> Float[Array, "... views"]:
        """Predict the view label with a linear layer on the class logits, as BFAU does."""
        return nn.Dense(self.view_count, kernel_init=linear_init, name="view_head")(class_logits)

    def project(self, features: Float[Array, "n d"]) -> Float[Array, "n embedding"]:
        """Return unit vectors for a contrastive loss."""
        raise NotImplementedError

    def encode(self, backbone: Backbone, images: Images, train: bool) -> Inputs:
        """Return what `adapt` and `predict` need of each image. Evaluation computes it once for all episodes."""
        return self.extract_features(backbone, images, train).pooled

    @staticmethod
    def pool(inputs: Any) -> Any:
        """Reduce the output of `encode` to one vector per image."""
        return inputs.mean(axis=(1, 2)) if inputs.ndim == 4 else inputs

    def adapt(self, backbone: Backbone, support: Inputs, labels: Labels) -> State:
        """Return the state for `predict`, ignoring rows whose label is all zeros. The default is `(class means,)`."""
        return (jnp.einsum("sk,s...->k...", normalize_labels(labels), support),)

    def predict(self, backbone: Backbone, state: State, queries: Inputs, train: bool) -> Logits:
        """Return the logits `[q, way]`. Those of a query must not depend on the other queries."""
        raise NotImplementedError

    def predict_transductive(self, backbone: Backbone, support: Inputs, labels: Labels, queries: Inputs) -> Logits:
        """Return logits that may depend on all queries. Overriding it adds the classifier `NAME_transductive`."""
        raise NotImplementedError

    def compute_loss(self, logits: Logits, targets: Float[Array, "q way"], inputs: Inputs, labels: Labels) -> Scalar:
        """Return the loss of one episode. The default is the cross-entropy of `logits` with the one-hot `targets`.

        `inputs` holds the support images followed by the queries, and `labels` holds their one-hot labels.
        """
        return -(targets * nn.log_softmax(logits)).sum(axis=-1).mean()

    def run_episodes(
        self, backbone: Backbone, images: Images, support_labels: Labels, query_labels: Int[Array, " q"], train: bool
    ) -> EpisodeOutput:
        """Score consecutive episodes, each of which holds its support images followed by its queries."""
        support_size, way = support_labels.shape
        targets = jax.nn.one_hot(query_labels, way)
        labels = jnp.concatenate([support_labels, targets])
        outputs = []
        # A loop, because `vmap` would turn MAML's convolutions into grouped ones, which are slow.
        for inputs in jnp.split(self.encode(backbone, images, train), len(images) // len(labels)):
            support, queries = inputs[:support_size], inputs[support_size:]
            logits = self.predict(backbone, self.adapt(backbone, support, support_labels), queries, train)
            outputs.append((self.compute_loss(logits, targets, inputs, labels), logits, self.pool(queries)))
        losses, logits, features = map(jnp.stack, zip(*outputs, strict=True))
        return EpisodeOutput(losses.mean(), logits, features)

    def get_positive_param(self, name: str, initial_value: float) -> Scalar:
        """Return `initial_value * exp(p)` for a learnt `p`, so that weight decay pulls towards `initial_value`."""
        return initial_value * jnp.exp(self.param(name, nn.initializers.zeros, ()))

    def __call__(self, backbone: Backbone, images: Images, train: bool = False) -> Float[Array, "n d"]:
        """Run every layer, as `init` needs, and return the pooled features."""
        features = self.extract_features(backbone, images, train).pooled
        if self.class_count:
            class_logits = self.compute_class_logits(features)
            if self.view_count:
                self.compute_view_logits(class_logits)
        if self.implements("project"):
            self.project(features)
        if self.implements("predict"):
            way = len(images)
            self.run_episodes(backbone, jnp.concatenate([images, images]), jnp.eye(way), jnp.arange(way), train)
        return features


def compute_pairwise_distances(a: Float[Array, "n d"], b: Float[Array, "m d"]) -> Float[Array, "n m"]:
    """Return the squared Euclidean distance between each row of `a` and each row of `b`."""
    return (a * a).sum(axis=1, keepdims=True) - 2 * a @ b.T + (b * b).sum(axis=1)
