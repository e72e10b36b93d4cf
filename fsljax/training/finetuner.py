"""Adapts a backbone's last blocks to a few images, with BFAU's losses. The frozen blocks run only once."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt8

from fsljax import devices
from fsljax.backbones import Backbone
from fsljax.config.files import override_config
from fsljax.config.schema import get_default_config
from fsljax.datasets.store import INDEX_DTYPE, Split
from fsljax.inference.embedding import Encoder, encode_images
from fsljax.methods import bfau
from fsljax.methods.base import Batch, TrainingContext
from fsljax.model import Model
from fsljax.network import Variables
from fsljax.nn.layers import l2_normalize
from fsljax.training import feed, optimizer, step
from fsljax.transforms.augment import Augmentation, augment_images
from fsljax.transforms.preprocess import Preprocessing

CONFIG_OVERRIDES = {
    "batch": 8,
    "model.scale": 10.0,
    "bfau.fa": 0.2,
    "bfau.kd": 0.2,
    "bfau.ssl": 0.0,
    "bfau.extra_views": 0,
    "optimizer.name": "adamw",
    "optimizer.rate": 1e-3,
    "optimizer.backbone_factor": 0.03,
    "optimizer.schedule": "linear",
    "optimizer.warmup": 0.1,
}
CROP_AUGMENTATION = Augmentation(min_area=0.4)
VIEWS_PER_IMAGE, _MAX_TOTAL_VIEW_COUNT = 8, 4000
# A crop shows less than the image, so at this fraction of the resolution its objects keep their size.
_CROP_RESOLUTION, _MIN_SIZE_TO_REDUCE = 0.75, 160


def get_step_count(support_size: int) -> int:
    return min(25 + support_size // 2, 500)


class _CachedViewContext(TrainingContext):
    """Its split holds the frozen blocks' outputs for augmented views of the support images."""

    def augment_batch(self, key: PRNGKeyArray, batch: Batch) -> Float[Array, "n ..."]:
        return self.backbone.drop_tokens(key, batch.images)


class Finetuner:
    """Trains on any subset of the support set, from the same initial weights and with one compiled program."""

    def __init__(self, model: Model, images: Sequence[np.ndarray], labels: Int[np.ndarray, " n"]) -> None:
        encoder, preprocessing = model.network.encoder, model.preprocessing
        backbone = encoder.clone(frozen=encoder.default_frozen_count)
        if preprocessing.size >= _MIN_SIZE_TO_REDUCE and encoder.supports_any_size:
            preprocessing = preprocessing.with_size(round(_CROP_RESOLUTION * preprocessing.size))
        view_count = int(np.clip(_MAX_TOTAL_VIEW_COUNT // len(labels), 1, VIEWS_PER_IMAGE))
        self._labels = labels
        self._source_indices = labels.argsort(kind="stable").repeat(view_count)
        self._initial_variables = _select_backbone_variables(model.variables)

        device_variables, seeds = _select_backbone_variables(model.device_variables), itertools.count()
        encode_views = functools.partial(_run_frozen_blocks, backbone, preprocessing, device_variables)
        view_encoder = Encoder(model.preprocessing, lambda batch: encode_views(batch, next(seeds)))
        views = encode_images(view_encoder, [images[index] for index in self._source_indices.tolist()])
        index = np.zeros(len(views), INDEX_DTYPE)
        index["row"] = np.arange(len(views))
        counts = np.bincount(labels).astype(np.int32) * view_count
        split = Split("support", tuple(map(str, range(len(counts)))), counts, index, views)

        dtype = "float32" if encoder.dtype == "float32" else "bfloat16"
        overrides = CONFIG_OVERRIDES | {"model.frozen_blocks": backbone.frozen, "model.dtype": dtype}
        config = override_config(get_default_config(), overrides)
        self.steps = get_step_count(len(labels))
        self._context = _CachedViewContext(config, split, preprocessing, pretrained=backbone.clone(past_frozen=True))
        self._method = bfau.build_method(self._context)
        self._optimizer = optimizer.build_optimizer(config.optimizer, self.steps)
        self._run_step = step.compile_steps(self._method, self._optimizer, 1)
        self._create_state = self._compile_state_creation()
        self._pooled = encode_images(model.get_encoder("pooled"), images)

    def train(self, is_used: Bool[np.ndarray, " n"], after_step: Callable[[], object]) -> Variables:
        """Return the backbone's variables after training on the images that `is_used` selects."""
        split, seed = self._context.split.select(is_used[self._source_indices]), np.uint32(0)
        method = bfau.build_method(self._context._replace(split=split))  # for its sampler
        state = self._create_state(self._initial_variables, self._compute_initial_proxies(is_used))
        for index, batch in enumerate(feed.iterate_streamed_batches(split, method, seed, range(self.steps))):
            state, metrics = self._run_step(state, batch, seed, index)
            jax.block_until_ready(metrics)
            after_step()
        return jax.device_get(_select_backbone_variables(state.variables))

    def _compute_initial_proxies(self, is_used: Bool[np.ndarray, " n"]) -> Float[np.ndarray, "classes d"]:
        """Start each proxy at its class mean, so that the first steps do not distort the features."""
        sums = np.zeros((self._labels.max() + 1, self._pooled.shape[1]), np.float32)
        np.add.at(sums, self._labels[is_used], self._pooled[is_used])
        return sums

    def _compile_state_creation(self) -> Callable[[Variables, Float[np.ndarray, "classes d"]], step.TrainState]:
        shapes = jax.eval_shape(self._method.network.init, jax.random.key(0), self._context.split.pixels[:1])

        @functools.partial(jax.jit, out_shardings=devices.get_sharding())
        def create_state(backbone: Variables, proxies: Array) -> step.TrainState:
            zeros = jax.tree.map(jnp.zeros_like, shapes)
            variables = {name: {**zeros[name], "encoder": backbone[name]} for name in backbone}
            variables["params"]["head"]["proxies"] = l2_normalize(proxies).T
            return step.init_state(self._method, self._optimizer, variables)

        return create_state


def _select_backbone_variables(variables: Variables) -> Variables:
    """A collection may belong to the head alone: a ViT has no `batch_stats`."""
    return {name: collection["encoder"] for name, collection in variables.items() if "encoder" in collection}


def interpolate_backbone(model: Model, backbone: Variables, strength: float) -> Model:
    """Move the model's backbone the fraction `strength` of the way to `backbone` (Wortsman and others, 2022)."""
    interpolated = jax.tree.map(
        lambda old, new: old + strength * (new - old), _select_backbone_variables(model.variables), backbone
    )
    changed_collections = {name: {**model.variables[name], "encoder": interpolated[name]} for name in interpolated}
    provenance = model.provenance.remove_text_tower() if strength else model.provenance
    return dataclasses.replace(model, variables=model.variables | changed_collections, provenance=provenance)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_frozen_blocks(
    backbone: Backbone, preprocessing: Preprocessing, variables: Any, images: UInt8[Array, "n size size 3"], seed: int
) -> Any:
    x = augment_images(jax.random.key(seed), images, jnp.ones(len(images)), CROP_AUGMENTATION, preprocessing)
    outputs: Any = backbone.apply(variables, x, only_frozen=True)
    return devices.gather_batch(outputs.astype(jnp.bfloat16))
