"""A model or a fitted classifier as one pure function of images, which the exporters convert."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, UInt8

from fsljax.errors import UserError
from fsljax.inference.embedder import compute_view_features, encode_normalized_images
from fsljax.inference.feature_transform import transform_features
from fsljax.model import Model
from fsljax.prediction.ensemble import Ensemble, stack_features
from fsljax.prediction.predictor import Predictor
from fsljax.transforms.preprocess import Preprocessing

ImageBatch = UInt8[Array, "batch size size 3"]


class ImageFunction(NamedTuple):
    """A float32 function that includes its weights, and takes uint8 images `[batch, resize, resize, 3]`."""

    function: Callable[[ImageBatch], Any]
    preprocessing: Preprocessing  # the caller resizes images to `resize` with the filter `resample`
    classes: list[Any] | None = None  # those of a classifier's probabilities


def make_embedding_function(model: Model) -> ImageFunction:
    """Returns the function that computes `model.embed`."""
    return ImageFunction(*_make_feature_function(model.at(precision="float32"), model.embedding_kind))


def make_probability_function(predictor: Predictor) -> ImageFunction:
    """Returns the function that computes the class probabilities of `predictor`.

    Raises:
        UserError: If the classifier is transductive.
    """
    predictor = dataclasses.replace(predictor, model=predictor.model.at(precision="float32"))
    resolved = predictor.resolved
    if resolved.classifier.transductive:
        raise UserError(
            f"Cannot export the classifier {predictor.classifier}: it is transductive, and so needs all queries at "
            "once. Save an inductive classifier, such as tuned."
        )
    compute_features, preprocessing = _make_feature_function(predictor.model, resolved.features)
    state = predictor.state
    classifier = jax.device_get(resolved.classifier)

    def compute_probabilities(images: ImageBatch) -> Float[Array, "batch way"]:
        logits = jax.lax.map(lambda query: classifier.predict(state, query[None])[0], compute_features(images))
        return jax.nn.softmax(logits / predictor.calibration.temperature)

    return ImageFunction(compute_probabilities, preprocessing, predictor.classes)


def _make_feature_function(model: Model | Ensemble, kind: str) -> tuple[Callable[[ImageBatch], Any], Preprocessing]:
    """Returns the function from images to features, and the preprocessing that it applies."""
    if isinstance(model, Ensemble):
        functions = [_make_feature_function(*member_kind)[0] for member_kind in model.list_member_kinds(kind)]
        preprocessing = model.get_encoder(kind).preprocessing
        return lambda images: stack_features([function(images) for function in functions]), preprocessing

    network = model.network
    transform = model.active_feature_transform
    preprocessing = model.get_encoder(kind).preprocessing

    def compute_features(images: ImageBatch) -> Any:
        if kind != "tuned":
            return encode_normalized_images(network, kind, model.variables, preprocessing(images))
        # `lax.map`, so that the program holds one copy of the network and its weights.
        views = np.array(transform.views, np.int32)
        stacked_outputs = jax.lax.map(
            lambda view: compute_view_features(network, preprocessing, model.variables, images, *view), views
        )
        outputs_by_view = [[output[index] for output in stacked_outputs] for index in range(len(views))]
        return transform_features(transform, model.means, outputs_by_view)

    return compute_features, preprocessing
