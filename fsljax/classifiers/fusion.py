"""Applies any classifier to the features of several models, and adds the zero-shot logits of the class names.

Every weight is fitted inside `adapt`, so cross-validation never scores an image with weights that it influenced.
"""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fsljax.classifiers.base import Classifier, State
from fsljax.classifiers.episode import Labels, Logits, normalize_labels

MemberFeatures = Float[Array | np.ndarray, "_ member d"]  # one unit vector per image and model, padded with zeros

# These settings were selected on photographs of coffee leaves, flowers and waste.
# The candidates for the factor of the zero-shot logits, and the prior probability of the first: useless names.
_NAME_WEIGHTS = np.linspace(0, 1.5, 16, dtype=np.float32)
_USELESS_NAMES_PRIOR = 0.85
# The fraction of each name's mean logit on the support set to subtract. That mean is partly bias, and partly noise.
_NAME_CENTRING = 0.5
_NAME_DISCOUNT = 0.65  # the names and the support images are not independent evidence
_UNVALIDATED_NAME_WEIGHT = 0.5  # without support images
_SEPARATION_OFFSET = 0.1  # keeps the members' weights equal when none separates the classes
_NAME_ONLY_MARGIN_STDS = 1.5
_MAX_PAIRWISE_COUNT = 1000  # a larger support set is subsampled evenly for statistics of pairs
_MIN_VARIANCE = 1e-6


class FusionWeights(NamedTuple):
    """What `FusedClassifier.adapt` fits, apart from the state of its base classifier.

    Attributes:
        members: The fraction of the features' total variance that each model contributes.
        scales: The factor of each model's features that gives those fractions.
        names: The factor of the zero-shot logits.
        name_biases: Subtracted from the zero-shot logits of the classes that have support images.
        name_only_margin: The lead in zero-shot logits that a class without support images needs to be predicted.
    """

    members: Float[Array, " member"]
    scales: Float[Array, " member"]
    names: Float[Array, ""]
    name_biases: Float[Array, " supported_way"]
    name_only_margin: Float[Array, ""]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FusedClassifier:
    """Has the interface of `Classifier`, for `MemberFeatures`.

    Attributes:
        base: Classifies the weighted concatenation of the members' features.
        text_features: Their inner products with an image's features are its zero-shot logits. The classes that have
            support images come first. None if no member reads text.
        temperature: The default temperature of `base`, which converts zero-shot logits to the scale of its own.
    """

    base: Classifier
    text_features: Float[Array | np.ndarray, "way member t"] | None
    temperature: float
    pairwise: ClassVar[bool] = False

    @property
    def transductive(self) -> bool:
        return self.base.transductive

    @staticmethod
    def pool(features: Any) -> Any:
        """Concatenates the members' vectors of each image."""
        return features.reshape(len(features), math.prod(features.shape[1:]))

    def adapt(self, support: MemberFeatures, labels: Labels) -> State:
        """Returns the `FusionWeights` and the state of `base`. `labels` has no column for a class without images."""
        return self._adapt(support, labels) if labels.shape[1] else (None, None)

    @jax.jit
    def predict(self, state: State, queries: MemberFeatures) -> Logits:
        """Returns the logits of `queries` for all classes, given the `state` from `adapt`."""
        weights, base_state = state
        if weights is None:
            return self.temperature * _UNVALIDATED_NAME_WEIGHT * self._compute_name_logits(queries)
        supported_way = len(weights.name_biases)
        logits = jnp.zeros((len(queries), 1))
        if supported_way > 1:
            logits = self.base.predict(base_state, self.pool(queries * weights.scales[:, None]))
        if self.text_features is None:
            return logits
        name_logits = self._compute_name_logits(queries)
        logits += (
            self.temperature * _NAME_DISCOUNT * weights.names * (name_logits[:, :supported_way] - weights.name_biases)
        )
        if supported_way == name_logits.shape[1]:
            return logits
        # Only names can compare a class without images to the others, so they set its distance from the best of those.
        leads = _compute_name_only_leads(name_logits, supported_way) - weights.name_only_margin
        name_only_logits = logits.max(axis=1, keepdims=True) + self.temperature * _UNVALIDATED_NAME_WEIGHT * leads
        return jnp.concatenate([logits, name_only_logits], axis=1)

    @jax.jit
    def _adapt(self, support: MemberFeatures, labels: Labels) -> State:
        supported_way = labels.shape[1]
        sample_weights = normalize_labels(labels).sum(axis=1) / supported_way
        with jax.default_matmul_precision("highest"):
            member_weights, scales = compute_member_weights(support, labels)
            name_weight, name_biases, margin = jnp.zeros(()), jnp.zeros(supported_way), jnp.zeros(())
            if self.text_features is not None:
                name_logits = self._compute_name_logits(support)
                name_biases = _NAME_CENTRING * sample_weights @ name_logits[:, :supported_way]
                name_weight = compute_name_weight(name_logits[:, :supported_way] - name_biases, labels)
                if supported_way < name_logits.shape[1]:
                    margin = _compute_name_only_margin(name_logits, supported_way, sample_weights)
        base_state = self.base.adapt(self.pool(support * scales[:, None]), labels) if supported_way > 1 else None
        return FusionWeights(member_weights, scales, name_weight, name_biases, margin), base_state

    def _compute_name_logits(self, features: MemberFeatures) -> Logits:
        assert self.text_features is not None
        image_features = self.pool(features[:, :, : self.text_features.shape[2]])
        return jnp.matmul(image_features, self.pool(self.text_features).T, precision="highest")


def compute_member_weights(
    support: MemberFeatures, labels: Labels
) -> tuple[Float[Array, " member"], Float[Array, " member"]]:
    """Weights each model by how well its features separate the support classes.

    A model's separation is the mean inner product of two centred images of one class, less that of two images of
    different classes, in standard deviations of the latter. No image is compared with itself, so this is not inflated
    by a model's dimension. Its weight is proportional to `(max(separation, 0) + 0.1)^2`.

    Args:
        support: The support features.
        labels: One-hot labels. A row of zeros is ignored.

    Returns:
        The weights, which sum to 1, and the factors that make each model's variance proportional to its weight. The
        weights are equal if every class has one image.
    """
    member_count, way = support.shape[1], labels.shape[1]
    if member_count == 1:
        return jnp.ones(1), jnp.ones(1)
    sizes = labels.sum(axis=0)
    mean_weights = normalize_labels(labels)
    sample_weights = mean_weights.sum(axis=1) / way
    centred = jnp.asarray(support) - jnp.einsum("s,smd->md", sample_weights, support)
    squared_norms = mean_weights.T @ jnp.square(centred).sum(axis=2)  # [way, member]
    class_means = jnp.einsum("sc,smd->cmd", mean_weights, centred)
    mean_norms = jnp.square(class_means).sum(axis=2)
    variances = jnp.maximum(squared_norms.mean(axis=0), _MIN_VARIANCE)

    # Inner products within a class follow from its mean, and those between classes from the means summing to zero.
    has_pairs = sizes[:, None] > 1
    within_by_class = (sizes[:, None] * mean_norms - squared_norms) / jnp.maximum(sizes[:, None] - 1, 1)
    within = (within_by_class * has_pairs).sum(axis=0) / jnp.maximum(has_pairs.sum(), 1)
    between = -mean_norms.mean(axis=0) / max(way - 1, 1)
    between_std = _compute_between_std(centred, mean_weights, between)
    separations = jnp.where(has_pairs.any(), jnp.maximum(within - between, 0) / between_std, 0)

    weights = jnp.square(separations + _SEPARATION_OFFSET)
    weights /= weights.sum()
    squared_scales = weights / variances
    return weights, jnp.sqrt(squared_scales / squared_scales.sum())


def compute_name_weight(name_logits: Float[Array, "s way"], labels: Labels) -> Float[Array, ""]:
    """Returns the posterior mean of `w` in the model `label ~ softmax(w * name_logits)`.

    The prior has a point mass at 0. Names that are wrong, or that are right no more often than chance, have a lower
    likelihood at every positive `w`, and so get a weight near 0.

    Args:
        name_logits: The zero-shot logits of the support images.
        labels: Their one-hot labels. A row of zeros is ignored, and every class has the same total weight.
    """
    harmonic_mean_size = 1 / (1 / labels.sum(axis=0)).mean()
    targets = harmonic_mean_size * normalize_labels(labels)
    log_probabilities = jax.nn.log_softmax(_NAME_WEIGHTS[:, None, None] * name_logits)
    log_likelihoods = (targets * log_probabilities).sum(axis=(1, 2))
    prior = np.where(_NAME_WEIGHTS > 0, (1 - _USELESS_NAMES_PRIOR) / (len(_NAME_WEIGHTS) - 1), _USELESS_NAMES_PRIOR)
    return jax.nn.softmax(log_likelihoods + np.log(prior)) @ _NAME_WEIGHTS


def _compute_between_std(
    centred: MemberFeatures, mean_weights: Labels, mean: Float[Array, " member"]
) -> Float[Array, " member"]:
    """Returns the standard deviation of the inner product of two images of different classes, whose mean is `mean`."""
    stride = math.ceil(len(centred) / _MAX_PAIRWISE_COUNT)
    centred, mean_weights = centred[::stride], mean_weights[::stride]
    sample_weights = mean_weights.sum(axis=1)
    pair_weights = jnp.outer(sample_weights, sample_weights) - mean_weights @ mean_weights.T
    squared_deviations = jnp.square(jnp.einsum("imd,jmd->mij", centred, centred) - mean[:, None, None])
    variance = (pair_weights * squared_deviations).sum(axis=(1, 2)) / jnp.maximum(pair_weights.sum(), 1e-12)
    return jnp.sqrt(jnp.maximum(variance, _MIN_VARIANCE**2))


def _compute_name_only_leads(name_logits: Logits, supported_way: int) -> Float[Array, "q name_only_way"]:
    return name_logits[:, supported_way:] - name_logits[:, :supported_way].max(axis=1, keepdims=True)


def _compute_name_only_margin(
    name_logits: Logits, supported_way: int, sample_weights: Float[Array, " s"]
) -> Float[Array, ""]:
    """No support image is of a class without images, so such a class must lead by more than it does on most of them."""
    leads = _compute_name_only_leads(name_logits, supported_way).max(axis=1)
    mean = sample_weights @ leads
    return jnp.maximum(mean + _NAME_ONLY_MARGIN_STDS * jnp.sqrt(sample_weights @ jnp.square(leads - mean)), 0)
