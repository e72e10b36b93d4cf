"""A trained network with its preprocessing, its provenance and its tuning."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Float

from fsljax import devices, files
from fsljax.classifiers import Classifier
from fsljax.errors import UserError, make_unknown_name_error
from fsljax.images.decode import ImageSource
from fsljax.inference import selection
from fsljax.inference.embedder import Embedder, encode_normalized_images
from fsljax.inference.embedding import Encoder, encode_images
from fsljax.inference.feature_transform import PATCH_STATISTICS_WEIGHT, FeatureTransform
from fsljax.inference.selection import ClassifierSelection, ResolvedClassifier
from fsljax.network import Network
from fsljax.transforms.preprocess import Preprocessing

MAX_IMAGE_SIZE = 1024
_FEATURES_VERSION = 3  # increment it when the same model gives different features


@dataclasses.dataclass(frozen=True)
class Provenance:
    """Where a model came from, and the defaults for evaluating it."""

    data: str = ""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    fingerprint: str = ""
    base_classes: tuple[str, ...] = ()  # every class that its weights have seen; its own come first
    outside_data: bool = False
    episodes: dict[str, Any] = dataclasses.field(default_factory=dict)
    dtype: str = "auto"  # the requested precision, as `Network.with_precision` takes it
    borrowed_fingerprints: tuple[str, ...] = ()  # of other data, which its starting backbone or teacher was trained on
    tuned_classes: tuple[str, ...] = ()  # those that selected its checkpoint or its feature transform
    tuned_fingerprints: tuple[str, ...] = ()  # of the data that they are from
    text_source: str = ""  # `NAME@COMMIT` or the directory of the text tower that matches the backbone, if there is one
    text_fingerprint: str = ""  # identifies that tower's weights
    logit_scale: float = 0.0  # the model's own factor from image-text cosines to logits

    def remove_text_tower(self) -> Self:
        """Return a copy for a backbone that was trained further, whose features no longer match the text tower's."""
        return dataclasses.replace(self, text_source="", text_fingerprint="", logit_scale=0.0)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained network, as `fsljax.load` returns it. Its weights are the Flax collections in `variables`."""

    network: Network
    variables: dict[str, Any]
    preprocessing: Preprocessing
    provenance: Provenance = dataclasses.field(default_factory=Provenance)
    # Tuning sets the transform, the base classes' means that it subtracts, and the selection of a classifier.
    feature_transform: FeatureTransform | None = None
    means: list[Any] = dataclasses.field(default_factory=list)
    selection: ClassifierSelection = dataclasses.field(default_factory=ClassifierSelection)
    # Hashes of the images that it was "trained" and "tuned" on, where they are known.
    seen: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def embed(self, images: Iterable[ImageSource], tuned: bool = True) -> Float[np.ndarray, "n d"]:
        """Return the features of `images`.

        Args:
            images: Paths, open binary files, PIL images or uint8 arrays, of any sizes.
            tuned: Whether to apply the feature transform of a tuned model. Otherwise the features are the pooled ones.
        """
        return encode_images(self.get_encoder(self.embedding_kind if tuned else "pooled"), images)

    @property
    def reads_text(self) -> bool:
        """Whether `pretrained.text.encode_texts` can embed texts in the space of its pooled features."""
        return bool(self.provenance.text_source)

    @property
    def embedding_kind(self) -> str:
        """The kind of features that `embed` gives."""
        return "tuned" if self.feature_transform else "pooled"

    def at(self, size: int | None = None, precision: str | None = None) -> Self:
        """Return the model at another image size or precision.

        Args:
            size: The input size in pixels.
            precision: "float32", "bfloat16", "int8", or "auto" for the fastest that loses no accuracy.
        """
        changes: dict[str, Any] = {}
        backbone = self.network.encoder
        if size is not None and size != self.active_feature_transform.size:
            if not backbone.min_size <= size <= MAX_IMAGE_SIZE:
                raise UserError(f"The size must be from {backbone.min_size} to {MAX_IMAGE_SIZE} pixels, not {size}.")
            if self.means and not backbone.supports_any_size:
                raise UserError(
                    f"This model was tuned at {self.active_feature_transform.size} px, and works at no other size."
                )
            changes["preprocessing"] = self.preprocessing.with_size(size)
            changes["feature_transform"] = self.feature_transform and dataclasses.replace(
                self.feature_transform, size=size
            )
        if precision not in (None, "auto", *backbone.precisions):
            raise make_unknown_name_error("precision for this model", str(precision), ("auto", *backbone.precisions))
        if precision and (precision != "auto" or self.provenance.dtype == "auto"):
            dtype = "fastest" if precision == "auto" else precision
            changes |= {
                "network": self.network.with_precision(dtype),
                "provenance": dataclasses.replace(self.provenance, dtype=dtype),
            }
        return dataclasses.replace(self, **changes) if changes else self

    def episode_logits(
        self, support: Any, queries: Any, preprocess: bool = True, classifier: str | None = None
    ) -> Float[np.ndarray, "n way"]:
        """Return the logits of one episode, in full float32 on any device.

        Args:
            support: Images `[way, shot, H, W, 3]`, or a list of images for each class.
            queries: Images `[n, H, W, 3]`.
            preprocess: If False, the images are floats that are already resized and normalised.
            classifier: The default is the one that the network was trained for.
        """
        float32_model = self if self.network.dtype == "float32" else self._float32_model
        shots = [len(images) for images in support]
        if not shots or not all(shots):
            raise UserError("The support needs at least one image of every class.")
        resolved = float32_model.resolve_classifier(classifier or self.default_classifier, sum(shots) / len(shots))
        if len(set(shots)) > 1:
            resolved = selection.get_debiased_classifier(classifier or self.default_classifier, resolved) or resolved
        images = [*(image for images in support for image in images), *queries]
        labels = np.eye(len(shots), dtype=np.float32).repeat(shots, axis=0)
        with jax.default_matmul_precision("highest"):
            if preprocess:
                features = encode_images(float32_model.get_encoder(resolved.features), images)
            else:
                features = encode_normalized_images(
                    float32_model.network,
                    resolved.features,
                    float32_model.device_variables,
                    _stack_normalized_images(images, resolved),
                )
            return np.asarray(resolved.classifier(features[: len(labels)], labels, features[len(labels) :]))

    @property
    def embedder(self) -> Embedder:
        return Embedder(
            self.network, self.device_variables, self.preprocessing, self.active_feature_transform, self.means
        )

    def get_encoder(self, features: str) -> Encoder:
        return self.embedder.get_encoder(features)

    @property
    def active_feature_transform(self) -> FeatureTransform:
        backbone = self.network.encoder
        statistics_weight = PATCH_STATISTICS_WEIGHT * backbone.has_patch_statistics
        return self.feature_transform or FeatureTransform(
            self.preprocessing.size, root=backbone.benefits_from_root, details_weight=statistics_weight
        )

    @property
    def active_selection(self) -> ClassifierSelection:
        return (
            selection.PATCH_STATISTICS_SELECTION
            if self.network.encoder.has_patch_statistics and not self.feature_transform
            else self.selection
        )

    @property
    def learnt_classifiers(self) -> dict[str, Classifier]:
        return self.network.classifiers(self.device_variables)

    @property
    def default_classifier(self) -> str:
        """The name of the classifier that the network was trained for."""
        return next(iter(self.network.classifiers(None)), "prototype")

    def resolve_classifier(self, classifier: str, shots: float = 1, features: str | None = None) -> ResolvedClassifier:
        """Look up `NAME[:KEY=VALUE...]`. `shots`, the mean number of support images per class, affects `tuned`."""
        resolved = selection.resolve_classifier(
            classifier, self.learnt_classifiers, self.active_selection, shots, features
        )
        if resolved.classifier.network and self._head_error:
            raise UserError(
                f"The classifier {classifier} {self._head_error}. Omit that setting, or choose a classifier such as "
                "prototype."
            )
        return resolved

    @functools.cached_property
    def _head_error(self) -> str | None:
        return self.network.find_head_error(self.variables, self.preprocessing.size)

    @functools.cached_property
    def device_variables(self) -> dict[str, Any]:
        """The variables on the devices, in the form that the network's precision takes."""
        return devices.put_on_mesh(self.network.cast_params(self.variables))

    def get_cache_key(self, features: str) -> str:
        """Return a hash of everything that this kind of `features` depends on, except the image."""
        means = [np.asarray(mean).tolist() for mean in self.means]
        transform = (repr(self.active_feature_transform), means) if features == "tuned" else ()
        return files.hash_values(_FEATURES_VERSION, self.digest, features, transform)

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr((self.network, self.preprocessing)).encode())
        for leaf in jax.tree.leaves(self.variables):
            digest.update(np.ascontiguousarray(leaf).data)
        if self.network.has_plugin_modules:  # their code may change while their weights do not
            digest.update(self.network.trace_features(self.variables, self.preprocessing.size).encode())
        return digest.hexdigest()

    @functools.cached_property
    def _float32_model(self) -> "Model":
        return dataclasses.replace(self, network=self.network.with_dtype("float32"))

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # devices do not pickle

    def __repr__(self) -> str:
        backbone_name = type(self.network.encoder).__name__
        return f"Model({backbone_name}, {self.preprocessing.size} px, tuned={bool(self.feature_transform)})"


def _stack_normalized_images(images: list[Any], resolved: ResolvedClassifier) -> Float[np.ndarray, "n size size 3"]:
    x = np.asarray(images)
    if x.shape[3:] != (3,) or x.dtype.kind != "f" or resolved.features == "tuned":
        raise UserError(
            "preprocess=False takes normalised floats, [way, shot, H, W, 3] and [n, H, W, 3], and a classifier "
            "that does not read tuned features."
        )
    return x.astype(np.float32)
