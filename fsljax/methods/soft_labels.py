"""The alternatives to mutual distillation in table V of BFAU: label smoothing, Tf-KD, and a trained teacher."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fsljax.errors import UserError
from fsljax.fields import FRACTION, POSITIVE, Field, OnlyIf, Range
from fsljax.losses import compute_accuracy, compute_cross_entropy, compute_distillation_loss
from fsljax.methods.base import Batch, Method, StepOutput, TrainingContext, apply_in_training
from fsljax.methods.bfau import PAIR_FIELDS, make_pair_sampler
from fsljax.network import Network, Variables

FIELDS = {
    **PAIR_FIELDS,
    "soft_labels.source": Field("uniform", ("uniform", "tf_kd", "teacher")),
    "soft_labels.weight": Field(0.1, FRACTION),
    "soft_labels.temperature": Field(4.0, POSITIVE, OnlyIf("soft_labels.source", ("tf_kd", "teacher"))),
    "soft_labels.confidence": Field(0.99, Range(0, 0.9999), OnlyIf("soft_labels.source", ("tf_kd",))),
    "soft_labels.teacher": Field(""),
}


def compute_virtual_teacher_logits(
    labels: Int[Array, " n"], class_count: int, confidence: float
) -> Float[Array, "n classes"]:
    """Tf-KD's teacher (Yuan and others, 2020): probability `confidence` on the label, and uniform elsewhere."""
    return jnp.log(jnp.where(jax.nn.one_hot(labels, class_count), confidence, (1 - confidence) / (class_count - 1)))


def _classify(network: Network, images: Array, train: bool) -> tuple[Float[Array, "n d"], Float[Array, "n classes"]]:
    features = network.extract_features(images, train).pooled
    return features, network.compute_class_logits(features)


def build_method(context: TrainingContext) -> Method:
    """Build the method. It samples BFAU's pairs, so that the rows of the table train on the same images."""
    config, class_count = context.config.soft_labels, len(context.split.classes)
    if (config.source == "teacher") != bool(context.teacher):
        raise UserError("soft_labels.source=teacher and soft_labels.teacher=MODEL go together. Set both or neither.")
    network = Network(context.backbone, context.create_head("model.head", "compute_logits", class_count=class_count))

    def compute_loss(variables: Variables, batch: Batch, key: PRNGKeyArray) -> StepOutput:
        images = context.augment_batch(key, batch)
        (features, logits), collections = apply_in_training(
            network, variables, lambda bound: _classify(bound, images, True)
        )
        if context.teacher:
            teacher_network, _ = context.teacher
            teacher_output: Any = teacher_network.apply(variables["teacher"], images, False, method=_classify)
            soft_loss = compute_distillation_loss(logits, teacher_output[1], config.temperature)
        elif config.source == "tf_kd":
            teacher_logits = compute_virtual_teacher_logits(batch.labels, class_count, config.confidence)
            soft_loss = compute_distillation_loss(logits, teacher_logits, config.temperature)
        else:
            soft_loss = -jax.nn.log_softmax(logits).mean()
        hard_loss = compute_cross_entropy(logits, batch.labels)
        total = (1 - config.weight) * hard_loss + config.weight * soft_loss
        metrics = {"ce": hard_loss, "soft": soft_loss, "accuracy": compute_accuracy(logits, batch.labels)}
        return StepOutput(total, collections, metrics, features, logits, batch.labels, batch.labels)

    def init_collections(_: Variables) -> Variables:
        return {"teacher": context.teacher[1]} if context.teacher else {}

    sample = make_pair_sampler(context)
    return Method(network, context.batches_per_epoch, 2 * context.config.batch, sample, compute_loss, init_collections)
