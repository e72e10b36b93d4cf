"""The interface between the trainer and a training method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8
from ml_collections import ConfigDict

from fsljax import devices
from fsljax.backbones import Backbone, create_backbone
from fsljax.datasets.store import Split
from fsljax.errors import UserError
from fsljax.fields import COUNT, Field
from fsljax.heads import HEADS, Head
from fsljax.losses import Scalar
from fsljax.network import Network, Variables
from fsljax.transforms.augment import Augmentation, augment_images
from fsljax.transforms.preprocess import Preprocessing

Metrics = dict[str, Scalar]
Sampler = Callable[[PRNGKeyArray, Int[Array, ""]], Int[Array, " n"]]

# Pairs for BFAU and soft labels; images for MoCo and for RENet's ordinary batch.
BATCH_FIELDS = {"batch": Field(32, COUNT)}


class Batch(NamedTuple):
    """The stored images of one step, with their original aspect ratios and their base classes."""

    images: UInt8[Array, "n size size 3"]
    aspects: Float[Array, " n"]
    labels: Int[Array, " n"]


class StepOutput(NamedTuple):
    """The result of a method's forward pass.

    The arrays have one row per image that is classified: every view of every pair for BFAU, in the order
    `[pairs, 2, views]`, and every query for a method that trains on episodes.

    Attributes:
        loss: The value to minimise.
        collections: The variable collections that changed, such as `batch_stats`.
        metrics: Scalars to log.
        features: The pooled features.
        logits: Over the base classes, or over the classes of the row's episode.
        targets: The index of each row's correct logit.
        classes: Each row's base class.
    """

    loss: Scalar
    collections: Variables
    metrics: Metrics
    features: Float[Array, "rows d"]
    logits: Float[Array, "rows outputs"]
    targets: Int[Array, " rows"]
    classes: Int[Array, " rows"]


class Method(NamedTuple):
    """A training method, built for one run.

    Attributes:
        network: The network to train.
        steps_per_epoch: The number of steps in one of `config.epochs`.
        images_per_step: The number of images that pass through the backbone in a step.
        sample: `(key, step) -> indices` of the step's images in the training split. The key is the same at every step.
        compute_loss: `(variables, batch, key) -> StepOutput`.
        init_collections: Returns further collections, such as MoCo's queue, given the initial variables.
        is_trainable: Takes a parameter's path, such as `encoder/conv1/kernel`. Frozen blocks are never trained.
    """

    network: Network
    steps_per_epoch: int
    images_per_step: int
    sample: Sampler
    compute_loss: Callable[[Variables, Batch, PRNGKeyArray], StepOutput]
    init_collections: Callable[[Variables], Variables] = lambda variables: {}
    is_trainable: Callable[[str], bool] = lambda path: True

    def add_loss(self, name: str, compute_term: Callable[[StepOutput], Scalar], weight: float = 1.0) -> "Method":
        """Return this method with `weight * compute_term(output)` added to its loss, and logged as `name`."""

        def compute_loss(variables: Variables, batch: Batch, key: PRNGKeyArray) -> StepOutput:
            output = self.compute_loss(variables, batch, key)
            term = compute_term(output)
            if jax.numpy.ndim(term):
                raise UserError(f"The loss term {name!r} must be a scalar, but has the shape {list(term.shape)}.")
            return output._replace(loss=output.loss + weight * term, metrics={**output.metrics, name: term})

        return self._replace(compute_loss=compute_loss)


class TrainingContext(NamedTuple):
    """What the trainer passes to a method.

    Attributes:
        config: The run's config.
        split: The training images.
        preprocessing: The input size and normalisation.
        teacher: The network and variables of `soft_labels.teacher`.
        force_remat: Whether activations must be recomputed for the step to fit in memory.
        pretrained: The backbone of `config.init`.
    """

    config: ConfigDict
    split: Split
    preprocessing: Preprocessing
    teacher: tuple[Network, Variables] | None = None
    force_remat: bool = False
    pretrained: Backbone | None = None

    @property
    def backbone(self) -> Backbone:
        """The configured backbone."""
        model = self.config.model
        backbone = self.pretrained or create_backbone(self.config)
        block_count = len(backbone.block_layers)
        if model.frozen_blocks > block_count:
            raise UserError(f"config.model.frozen_blocks can be at most {block_count} with this backbone.")
        recompute = model.recompute == "yes" or self.force_remat
        return backbone.clone(dtype=devices.resolve_dtype(model.dtype), recompute=recompute, frozen=model.frozen_blocks)

    @property
    def batches_per_epoch(self) -> int:
        """The number of batches of `config.batch` in the training split."""
        return max(1, len(self.split) // self.config.batch)

    def create_head(self, key: str, output: str, **attributes: Any) -> Head:
        """Return the head that the config field `key` names, with its own fields and `attributes` applied.

        Args:
            key: A config field whose valid values are `fsljax.heads.HEADS`.
            output: The method of `Head` that the training method needs: "compute_logits", "predict" or "project".
            **attributes: Attributes of `Head`, such as `class_count`.
        """

        def is_suitable(head: type[Head]) -> bool:
            # Without training on episodes, a model would offer a few-shot classifier with random weights.
            return head.implements(output) and (output == "predict" or not head.implements("predict"))

        name = self.config[key]
        if not is_suitable(HEADS[name]):
            suitable_names = ", ".join(other for other, head in HEADS.items() if is_suitable(head))
            raise UserError(
                f"The method {self.config.method} cannot train the head config.{key}={name}. "
                f"Supported: {suitable_names}."
            )
        return HEADS[name].from_fields(HEADS.get_attributes(name, self.config)).clone(**attributes)

    def augment_batch(self, key: PRNGKeyArray, batch: Batch) -> Float[Array, "n size size 3"]:
        """Return the batch's images, augmented as `config.augment` says, and normalised."""
        augmentation = Augmentation(**self.config.augment)
        images = augment_images(key, batch.images, batch.aspects, augmentation, self.preprocessing)
        # Without the barrier, XLA repeats the augmentation inside each view and layer that reads the images.
        return jax.lax.optimization_barrier(devices.shard_batch(images))


MethodBuilder = Callable[[TrainingContext], Method]


def apply_in_training(network: Network, variables: Variables, function: Callable[[Any], Any]) -> tuple[Any, Variables]:
    """Return `function(bound network)` and the updated batch statistics."""
    result, collections = network.apply(variables, method=function, mutable=["batch_stats"])
    return result, dict(collections)
