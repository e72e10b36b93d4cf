"""A backbone with an optional head: what a method trains and a model stores."""

from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax import devices
from fsljax.backbones.base import Backbone, Features, Images
from fsljax.classifiers.base import Classifier, State
from fsljax.classifiers.episode import Labels, Logits
from fsljax.heads import HEADS
from fsljax.heads.base import Head, Inputs

Variables = dict[str, Any]  # Flax collections


class Network(nn.Module):
    """A backbone and a head. Each collection of its variables has the keys `encoder` and `head`.

    Attributes:
        encoder: The backbone.
        head: The learnt layers on top of it, if any.
    """

    encoder: Backbone
    head: Head | None = None

    @property
    def dtype(self) -> str:
        return self.encoder.dtype

    @nn.nowrap
    def get_head(self) -> Head:
        assert self.head is not None
        return self.head

    def extract_features(self, images: Images, train: bool = False) -> Features:
        """Return the features of normalised `images`."""
        if self.head is None:
            return self.encoder(images, train)
        return self.head.extract_features(self.encoder, images, train)

    def compute_class_logits(self, features: Float[Array, "... d"]) -> Float[Array, "... classes"]:
        """Return the head's logits over the base classes, for pooled `features`."""
        return self.get_head().compute_class_logits(features)

    def encode(self, images: Images) -> Inputs:
        """Return the inputs of the head's few-shot classifier."""
        return self.get_head().encode(self.encoder, images, False)

    def __call__(self, images: Images, train: bool = False) -> Float[Array, "n d"]:
        """Run every layer, as `init` needs, and return the pooled features."""
        if self.head is None:
            return self.encoder(images, train).pooled
        return self.head(self.encoder, images, train)

    @property
    def has_class_logits(self) -> bool:
        return self.head is not None and self.head.class_count > 0

    @property
    def has_plugin_modules(self) -> bool:
        return any(not type(module).__module__.startswith("fsljax.") for module in (self.encoder, self.head) if module)

    @nn.nowrap
    def trace_features(self, variables: Variables, image_size: int) -> str:
        """Return the text of the program that computes every kind of features."""

        def compute_features(bound: Network, images: Images) -> Any:
            has_classifier = bound.head is not None and bound.head.implements("predict")
            return bound.extract_features(images), bound.encode(images) if has_classifier else None

        images = jax.ShapeDtypeStruct((1, image_size, image_size, 3), jnp.float32)
        return jax.jit(nn.apply(compute_features, self)).lower(self.cast_params(variables), images).as_text()

    @nn.nowrap
    def with_dtype(self, dtype: str) -> Self:
        return self.clone(encoder=self.encoder.clone(dtype=dtype))

    @nn.nowrap
    def with_precision(self, precision: str) -> Self:
        """`precision` is a dtype, "auto" for this hardware's training dtype, or "fastest" for its inference dtype."""
        if precision == "fastest":
            is_bfloat16_faster = self.encoder.fast_in_bfloat16_on_cpu and devices.has_cpu_bfloat16()
            precision = "bfloat16" if is_bfloat16_faster else "auto"
        return self.with_dtype(devices.resolve_dtype(precision))

    @nn.nowrap
    def cast_params(self, variables: Variables) -> Variables:
        """Return `variables` in the form that is fastest for inference in this network's precision."""
        params = variables.get("params")
        # bfloat16 would round away the updates of a head that adapts the backbone.
        keeps_float32 = self.head is not None and self.head.adapts_backbone and self.dtype == "bfloat16"
        if not params or keeps_float32:
            return variables
        return {**variables, "params": {**params, "encoder": self.encoder.cast_params(params["encoder"])}}

    @nn.nowrap
    def get_trainable_mask(self, params: Any) -> Any:
        """Return a tree like `params` that is False for the parameters of the backbone's frozen blocks."""
        frozen_names = self.encoder.frozen_layer_names
        return jax.tree.map_with_path(
            lambda path, _: path[0].key != "encoder" or path[1].key not in frozen_names, params
        )

    @nn.nowrap
    def classifiers(self, variables: Any) -> dict[str, Classifier]:
        """Return the head's few-shot classifiers by name. The first is the one that it was trained for."""
        head = self.head
        if head is None or not head.implements("predict"):
            return {}
        name = head.classifier_name or HEADS.find_name(lambda registered: registered is type(head)) or "head"
        shared: dict[str, Any] = {"reads": "maps", "pool": head.pool, "pairwise": head.pairwise}
        shared |= {"network": self, "variables": variables}
        classifiers = {name: Classifier(_predict, transductive=False, fit=_adapt, **shared)}
        if head.implements("predict_transductive"):
            classifiers[f"{name}_transductive"] = Classifier(_predict_transductive, transductive=True, **shared)
        return classifiers

    @nn.nowrap
    def find_head_error(self, variables: Variables, image_size: int) -> str | None:
        """Return why the head's classifiers cannot run at `image_size` in this precision, or None if they can."""
        if self.get_head().adapts_backbone and self.dtype == "int8":
            return "cannot run at precision=int8: it takes gradient steps on the backbone's weights"
        head_params = variables["params"].get("head")
        if self.encoder.supports_any_size or not head_params:
            return None
        images = jax.ShapeDtypeStruct((1, image_size, image_size, 3), jnp.float32)
        expected_params = jax.eval_shape(self.init, jax.random.key(0), images)["params"]["head"]
        # The layer for the base classes, `fc`, is not used on episodes.
        for name in expected_params.keys() - {"fc"}:
            if jax.tree.map(jnp.shape, expected_params[name]) != jax.tree.map(jnp.shape, head_params[name]):
                return f"cannot run at size={image_size}: its weights have the feature length of its training size"
        return None


def _call_head(network: Network, variables: Variables, method_name: str, *arguments: Any) -> Any:
    return network.apply(variables, method=lambda bound: getattr(bound.head, method_name)(bound.encoder, *arguments))


def _adapt(network: Network, variables: Variables, support: Inputs, labels: Labels) -> tuple[State]:
    return (_call_head(network, variables, "adapt", support, labels),)


def _predict(network: Network, variables: Variables, state: State, queries: Inputs) -> Logits:
    return _call_head(network, variables, "predict", state, queries, False)


def _predict_transductive(
    network: Network, variables: Variables, support: Inputs, labels: Labels, queries: Inputs
) -> Logits:
    return _call_head(network, variables, "predict_transductive", support, labels, queries)
