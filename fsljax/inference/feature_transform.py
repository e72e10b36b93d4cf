"""Test-time feature transforms, which need no retraining and process each image independently."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.nn.layers import l2_normalize

View = tuple[int, int]  # the number of 90-degree rotations, and 1 for a horizontal flip
# For each view, its components: the penultimate features, the pooled features and any patch statistics.
ViewFeatures = list[list[Float[Array, "n _"]]]
Means = list[Float[Array, "rotations _"]]  # one array per component

PATCH_STATISTICS_WEIGHT = 2.65  # the default for an untuned model


@dataclasses.dataclass(frozen=True)
class FeatureTransform:
    """The settings of `transform_features`. A weight of 0 omits its features from the concatenation.

    Attributes:
        size: The input resolution at test time.
        flip: Whether to average the features of each image and its horizontal flip.
        turned_weight: The weight of the three 90-degree rotations, relative to the unrotated image.
        previous_weight: The weight of the penultimate block's features, relative to the last block's.
        details_weight: The weight of the backbone's patch statistics, relative to the last block's features.
        root: Whether to take the signed square root of each value.
        centre: Whether to subtract the base-class mean.
    """

    size: int
    flip: bool = False
    turned_weight: float = 0.0
    previous_weight: float = 0.0
    details_weight: float = 0.0
    root: bool = False
    centre: bool = False

    @property
    def views(self) -> list[View]:
        """The (rotation, flip) of each forward pass."""
        rotations = range(4) if self.turned_weight else (0,)
        flips = (0, 1) if self.flip else (0,)
        return [(rotation, flip) for rotation in rotations for flip in flips]


def _normalize_components(
    transform: FeatureTransform, view_features: ViewFeatures
) -> list[Float[Array, "rotations n _"]]:
    """Averages each component over the flips, applies the optional square root, and L2-normalises it."""
    flip_count = 2 if transform.flip else 1
    components = []
    for views in zip(*view_features, strict=True):
        x = jnp.stack(views)
        x = x.reshape(len(x) // flip_count, flip_count, *x.shape[1:]).mean(axis=1)
        if transform.root:
            x = jnp.sign(x) * jnp.sqrt(jnp.abs(x))
        components.append(l2_normalize(x))
    return components


@functools.partial(jax.jit, static_argnums=0)
def compute_base_means(transform: FeatureTransform, view_features: ViewFeatures) -> Means:
    """Computes the means that `transform_features` subtracts.

    They are taken after L2 normalisation: centring unnormalised features ruins a model trained with a cosine head.

    Args:
        transform: The settings.
        view_features: The features of base-class images, for each of `transform.views`.

    Returns:
        The mean of each component at each rotation, or an empty list if `transform.centre` is false.
    """
    if not transform.centre:
        return []
    return [component.mean(axis=1) for component in _normalize_components(transform, view_features)]


@functools.partial(jax.jit, static_argnums=0)
def transform_features(transform: FeatureTransform, means: Means, view_features: ViewFeatures) -> Float[Array, "n d"]:
    """Combines the features of all views into one unit vector per image.

    With x[c, r] the flip-averaged component c at rotation r, and the root and the centring optional:

        z[c, r] = normalize(normalize(sign(x) * sqrt(|x|)) - means[c, r])
        output = normalize(concatenate(component_weight[c] * rotation_weight[r] * z[c, r]))

    Args:
        transform: The settings.
        means: The result of `compute_base_means`.
        view_features: The features for each of `transform.views`.

    Returns:
        The transformed features.
    """
    components = _normalize_components(transform, view_features)
    if transform.centre:
        components = [l2_normalize(x - mean[:, None]) for x, mean in zip(components, means, strict=True)]
    component_weights = (transform.previous_weight, 1, transform.details_weight)
    weighted = []
    for component, component_weight in zip(components, component_weights, strict=False):
        if not component_weight:
            continue
        for rotation, features in enumerate(component):
            rotation_weight = transform.turned_weight if rotation else 1
            weighted.append(component_weight * rotation_weight * features)
    return l2_normalize(jnp.concatenate(weighted, axis=-1))
