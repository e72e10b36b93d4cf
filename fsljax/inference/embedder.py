"""Encoders for each kind of features that a network provides."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8

from fsljax import devices
from fsljax.inference.embedding import Encoder
from fsljax.inference.feature_transform import FeatureTransform, Means, View, transform_features
from fsljax.network import Network
from fsljax.transforms.preprocess import Preprocessing
from fsljax.transforms.views import rotate_images

Images = UInt8[Array, "n input_size input_size 3"]


class Embedder(NamedTuple):
    """A network with its variables and settings, from which encoders are built.

    Attributes:
        network: The Flax module.
        variables: Its variables, on the devices.
        preprocessing: The resizing, cropping and normalisation of its input.
        feature_transform: The transform that produces "tuned" features.
        means: The base-class means that `feature_transform` subtracts.
    """

    network: Network
    variables: Any
    preprocessing: Preprocessing
    feature_transform: FeatureTransform
    means: Means

    def get_encoder(self, feature_kind: str) -> Encoder:
        """Returns the encoder for `feature_kind`: "pooled", "tuned" or "maps"."""
        if feature_kind == "tuned":
            return self._get_tuned_encoder()
        if feature_kind not in ("pooled", "maps"):
            raise ValueError(f"Unknown feature_kind {feature_kind!r}. Expected 'pooled', 'tuned' or 'maps'.")
        encode = functools.partial(_encode_batch, self.network, self.preprocessing, feature_kind, self.variables)
        return Encoder(self.preprocessing, encode)

    def get_view_encoder(self, image_size: int, views: list[View]) -> Encoder:
        """Builds an encoder for the input of `transform_features`. All views use one compiled program.

        Args:
            image_size: The resolution of the network's input.
            views: The rotation and flip of each forward pass.

        Returns:
            An encoder that returns the result of `compute_view_features` for each view.
        """
        preprocessing = self.preprocessing.with_size(image_size)
        encode_view = functools.partial(_encode_view, self.network, preprocessing, self.variables)
        return Encoder(preprocessing, lambda images: [encode_view(images, *view) for view in views])

    def _get_tuned_encoder(self) -> Encoder:
        view_encoder = self.get_view_encoder(self.feature_transform.size, self.feature_transform.views)

        def encode(images: Images) -> Float[Array, "n d"]:
            return transform_features(self.feature_transform, self.means, view_encoder.function(images))

        return Encoder(view_encoder.preprocessing, encode)


def compute_view_features(
    network: Network,
    preprocessing: Preprocessing,
    variables: Any,
    images: Images,
    rotation: Int[Array, ""],
    flip: Int[Array, ""],
) -> list[Float[Array, "n _"]]:
    """Runs the backbone on one view of a batch.

    Args:
        network: The Flax module.
        preprocessing: The cropping and normalisation to apply to `images`.
        variables: The network's variables.
        images: Decoded images.
        rotation: The number of 90-degree rotations.
        flip: Whether to flip horizontally before rotating.

    Returns:
        The penultimate features, the pooled features and, if the backbone has them, the patch statistics.
    """
    inputs = preprocessing(images)
    inputs = jnp.where(flip, inputs[:, :, ::-1], inputs)
    features: Any = network.apply(variables, rotate_images(inputs, rotation), method="extract_features")
    components = [features.penultimate, features.pooled]
    if features.patch_statistics is not None:
        components.append(features.patch_statistics)
    return components


@functools.partial(jax.jit, static_argnums=(0, 1))
def encode_normalized_images(
    network: Network, feature_kind: str, variables: Any, inputs: Float[Array, "n size size 3"]
) -> Any:
    """Runs the network on images that are already preprocessed.

    Args:
        network: The Flax module.
        feature_kind: "pooled" or "maps".
        variables: The network's variables.
        inputs: Resized and normalised images.

    Returns:
        Features with one row per image.
    """
    return network.apply(
        variables,
        inputs,
        method=lambda net, x: net.encode(x) if feature_kind == "maps" else net.extract_features(x).pooled,
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _encode_view(*arguments: Any) -> Any:
    return devices.gather_batch(compute_view_features(*arguments))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _encode_batch(
    network: Network, preprocessing: Preprocessing, feature_kind: str, variables: Any, images: Images
) -> Any:
    return devices.gather_batch(encode_normalized_images(network, feature_kind, variables, preprocessing(images)))
