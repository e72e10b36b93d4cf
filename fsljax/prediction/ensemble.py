"""Several models, or a model that reads class names, behind the interface of one `Model`."""

import dataclasses
import io
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fsljax import files
from fsljax.classifiers.fusion import FusedClassifier
from fsljax.errors import UserError
from fsljax.images.decode import ImageSource
from fsljax.inference import selection
from fsljax.inference.embedding import Encoder, encode_images
from fsljax.loading import load
from fsljax.model import Model
from fsljax.prediction.class_names import Descriptions, make_prompt
from fsljax.pretrained.hub_models import DEFAULT_MODEL
from fsljax.pretrained.text import encode_texts

DEFAULT_TEXT_MODEL = "google/siglip-base-patch16-224"
DEFAULT_TEXT_MODEL_MEGABYTES = 813
_SELECTION = selection.ClassifierSelection(("centred_ridge",) * 2, (0.11, 0.11))  # what `tuned` resolves to

ModelSource = files.PathLike | Model


@dataclasses.dataclass(frozen=True, eq=False)
class Ensemble:
    """Models whose features are classified together, and the class names that those with a text tower read.

    The features of one image have shape `[member, d]`: each member's vector, padded with zeros to the longest.

    Attributes:
        members: One or more models.
        descriptions: The declared classes. Each is a class even if it has no support image.
        text_features: By prompt, the members' scaled text features. It is saved with a classifier, and grows on demand.
    """

    members: tuple[Model, ...]
    descriptions: Descriptions = dataclasses.field(default_factory=dict)
    text_features: dict[str, Float[np.ndarray, "member t"]] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def reads_text(self) -> bool:
        return any(member.reads_text for member in self.members)

    @property
    def digest(self) -> str:
        """A hash of the members' networks, preprocessing and weights."""
        return files.hash_values([member.digest for member in self.members])

    def at(self, size: int | None = None, precision: str | None = None) -> Self:
        """Applies `Model.at(size, precision)` to every member."""
        return dataclasses.replace(self, members=tuple(member.at(size, precision) for member in self.members))

    def list_member_kinds(self, kind: str) -> list[tuple[Model, str]]:
        """Pairs each member with `kind`, or with "pooled" if it reads text, since only those features match text."""
        return [(member, "pooled" if member.reads_text else kind) for member in self.members]

    def get_encoder(self, kind: str) -> Encoder:
        """Returns one encoder for all members. It takes the largest member's input, which the others resize."""
        encoders = [member.get_encoder(member_kind) for member, member_kind in self.list_member_kinds(kind)]
        preprocessing = max((encoder.preprocessing for encoder in encoders), key=lambda item: item.resize)
        return Encoder(preprocessing, lambda images: stack_features([encoder.function(images) for encoder in encoders]))

    def get_cache_key(self, kind: str) -> str:
        """Returns the cache key of the features of `get_encoder(kind)`."""
        member_kinds = self.list_member_kinds(kind)
        return files.hash_values("ensemble", [member.get_cache_key(item) for member, item in member_kinds])

    def resolve_classifier(
        self, classifier: str, shots: float = 1, features: str | None = None
    ) -> selection.ResolvedClassifier:
        """Like `Model.resolve_classifier`, but without learnt classifiers, which take their own network's features."""
        name = selection.parse_classifier(classifier)[0]
        if any(name in member.network.classifiers(None) for member in self.members):
            raise UserError(
                f"The learnt classifier {name} takes the features of one model. Give one --model, or choose a "
                "classifier such as tuned."
            )
        resolved = selection.resolve_classifier(classifier, {}, _SELECTION, shots, features)
        return resolved._replace(classifier=dataclasses.replace(resolved.classifier, pool=FusedClassifier.pool))

    def list_classes(self, support_classes: Sequence[Any]) -> list[Any]:
        """Returns `support_classes`, followed by the sorted classes that have only a name."""
        return [*support_classes, *sorted(self.descriptions.keys() - set(support_classes))]

    def list_prompts(self, classes: Sequence[Any]) -> list[str]:
        """Returns the text that is embedded for each of `classes`."""
        return [make_prompt(label, self.descriptions.get(label, "")) for label in classes]

    def fuse_classifier(
        self, resolved: selection.ResolvedClassifier, support_classes: Sequence[Any]
    ) -> selection.ResolvedClassifier:
        """Makes `resolved` take all members' features, and return logits for `list_classes(support_classes)`."""
        text_features = self._encode_classes(self.list_classes(support_classes)) if self.reads_text else None
        fused: Any = FusedClassifier(resolved.classifier, text_features, resolved.temperature)
        return resolved._replace(classifier=fused)

    def _encode_classes(self, classes: Sequence[Any]) -> Float[np.ndarray, "way member t"]:
        """A row's inner product with an image's features is the mean of the text members' zero-shot logits."""
        prompts = self.list_prompts(classes)
        new_prompts = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self.text_features]
        if new_prompts:
            text_member_count = sum(member.reads_text for member in self.members)
            vectors = [
                encode_texts(member, new_prompts) * (member.provenance.logit_scale / text_member_count)
                if member.reads_text
                else np.zeros((len(new_prompts), 0), np.float32)
                for member in self.members
            ]
            self.text_features.update(zip(new_prompts, _pad_and_stack(vectors, np), strict=True))
        return np.array([self.text_features[prompt] for prompt in prompts], np.float32)


def stack_features(member_features: Sequence[Any]) -> Float[Array | np.ndarray, "n member d"]:
    """L2-normalises, pads and stacks `member_features`, each `[n, _]`. NumPy arrays stay on the host."""
    namespace = np if isinstance(member_features[0], np.ndarray) else jnp
    norms = [namespace.sqrt((vectors * vectors).sum(axis=1, keepdims=True)) for vectors in member_features]
    unit_features = [x / namespace.maximum(norm, 1e-12) for x, norm in zip(member_features, norms, strict=True)]
    return _pad_and_stack(unit_features, namespace)


def _pad_and_stack(arrays: Sequence[Any], namespace: Any) -> Any:
    width = max(array.shape[1] for array in arrays)
    return namespace.stack([namespace.pad(array, ((0, 0), (0, width - array.shape[1]))) for array in arrays], axis=1)


def list_members(model: Model | Ensemble) -> tuple[Model, ...]:
    """Returns the members of an ensemble, or else `model` alone."""
    return model.members if isinstance(model, Ensemble) else (model,)


def compute_features(model: Model | Ensemble, kind: str, images: Sequence[ImageSource]) -> np.ndarray:
    """Computes the features of kind `kind`. Each member of an ensemble decodes `images` at its own size."""
    if not isinstance(model, Ensemble):
        return encode_images(model.get_encoder(kind), images)
    sources = [image.read() if isinstance(image, io.IOBase) and not image.seekable() else image for image in images]
    member_kinds = model.list_member_kinds(kind)
    return np.asarray(stack_features([compute_features(member, item, sources) for member, item in member_kinds]))


def load_models(
    sources: Iterable[ModelSource | Ensemble],
    size: int | None = None,
    precision: str | None = None,
    descriptions: Descriptions | None = None,
    finetune: bool = False,
) -> Model | Ensemble:
    """Loads the models of a classifier.

    Args:
        sources: Anything that `fsljax.load` takes, or an ensemble. If there are none, the default model is SigLIP with
            `descriptions`, and otherwise DINOv2-small.
        size: The input resolution in pixels, or None for each model's own.
        precision: The precision, or None for "auto".
        descriptions: The declared classes, if any.
        finetune: Whether the model will be fine-tuned, after which its features are not comparable with text.

    Returns:
        An ensemble if there are several models, or if class names will be read. Otherwise the model itself.

    Raises:
        UserError: If no model reads `descriptions`, or `finetune` is combined with them or with several models.
    """
    unique_sources = list(dict.fromkeys(sources)) or [DEFAULT_TEXT_MODEL if descriptions else DEFAULT_MODEL]
    member_sources = [item for source in unique_sources for item in _list_sources(source)]
    if finetune and (descriptions or len(member_sources) > 1):
        raise UserError(
            "--finetune adapts one model to the support images, and cannot be combined with --classes or with several "
            "models. Remove --finetune, or give one --model and no --classes."
        )
    ensemble = Ensemble(tuple(map(load, member_sources)), descriptions or {}).at(size, precision or "auto")
    if descriptions and not ensemble.reads_text:
        raise UserError(f"--classes needs a model that reads text. Add --model={DEFAULT_TEXT_MODEL}.")
    if len(unique_sources) == 1 and isinstance(unique_sources[0], Ensemble):
        ensemble.text_features.update(unique_sources[0].text_features)
    is_single_model = len(ensemble.members) == 1 and (finetune or not ensemble.reads_text)
    return ensemble.members[0] if is_single_model else ensemble


def _list_sources(source: ModelSource | Ensemble) -> Sequence[ModelSource]:
    return source.members if isinstance(source, Ensemble) else [source]
