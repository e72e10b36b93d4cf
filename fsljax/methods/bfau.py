"""BFAU: balancing feature alignment and uniformity, on pairs of images of one class and their views."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fsljax import devices, losses
from fsljax.errors import UserError
from fsljax.fields import Field, OnlyIf, Range
from fsljax.heads import HEADS
from fsljax.methods.base import (
    BATCH_FIELDS,
    Batch,
    Method,
    Sampler,
    StepOutput,
    TrainingContext,
    apply_in_training,
)
from fsljax.network import Network, Variables
from fsljax.nn.dropout import apply_dropout
from fsljax.transforms import sampling
from fsljax.transforms.views import VIEW_KINDS, add_views

PAIR_FIELDS = {**BATCH_FIELDS, "model.head": Field("cosine", HEADS)}
FIELDS = {
    **PAIR_FIELDS,
    **{f"bfau.{term}": Field(1.0) for term in losses.BFAU_TERMS},
    "bfau.dense": Field(0.0),  # the weight of `ce` at every position of the last feature map
    "bfau.joint_labels": Field(False),  # `ce` and `dense` predict the class and the view as one label
    "bfau.views": Field("rotation", VIEW_KINDS),
    "bfau.extra_views": Field(3),
    "bfau.ce_on_views": Field(False),
    "bfau.fa_features": Field("unit", losses.NORMALIZATIONS, OnlyIf("bfau.fa")),
    "bfau.sum_terms": Field(False),
    "bfau.dropout": Field(0.0, Range(0, 0.9999)),
}


def make_pair_sampler(context: TrainingContext) -> Sampler:
    """Return a sampler of `config.batch` pairs of images of one class."""
    split, pair_count = context.split, context.config.batch

    def sample(key: PRNGKeyArray, step: Int[Array, ""]) -> Int[Array, " n"]:
        return sampling.sample_pairs(key, step, pair_count, jnp.asarray(split.counts), len(split)).ravel()

    return sample


def build_method(context: TrainingContext) -> Method:
    """Build BFAU. Views that no loss needs are not computed."""
    _check_views(context)
    config, pair_count = context.config.bfau, context.config.batch
    view_label_count = VIEW_KINDS[config.views].labels
    weights = {term: config[term] for term in losses.BFAU_TERMS}
    if not view_label_count:
        weights["ssl"] = 0.0
    if not any(weights.values()) and not config.dense:
        raise UserError("Every BFAU loss has weight 0. Give one of bfau.ce, fa, kd and ssl a weight.")
    needs_views = config.ce_on_views or weights["fa"] or weights["kd"] or weights["ssl"]
    view_count = 1 + config.extra_views if needs_views else 1
    labelled_count = view_count if config.ce_on_views else 1
    class_count = len(context.split.classes)
    head = context.create_head(
        "model.head",
        "compute_logits",
        class_count=class_count,
        view_count=view_label_count,
        proxies_per_class=view_label_count if config.joint_labels else 1,
    )
    network = Network(context.backbone, head)

    def compute_loss(variables: Variables, batch: Batch, key: PRNGKeyArray) -> StepOutput:
        augment_key, view_key, dropout_key = jax.random.split(key, 3)
        images = context.augment_batch(augment_key, batch).astype(network.dtype)
        view_labels = jnp.zeros((pair_count, 1), jnp.int32)
        if view_count > 1:
            pairs = images.reshape(pair_count, 2, *images.shape[1:])
            views, view_labels = add_views(view_key, pairs, config.views, view_count - 1)
            images = jax.lax.collapse(views, 0, 3)
        # The pairs need not divide evenly among the devices, so reshaping to pairs loses the sharding.
        images = jax.lax.optimization_barrier(devices.shard_batch(images))
        labels = batch.labels[::2]
        targets = labels[:, None, None]
        if config.joint_labels:
            targets += class_count * view_labels[:, None, :labelled_count]

        def run_network(bound: Network) -> tuple[Array, Array, Array, dict[str, Array]]:
            head, output = bound.get_head(), bound.extract_features(images, True)
            features = output.pooled.reshape(pair_count, 2, view_count, -1)
            head_input = apply_dropout(dropout_key, features, config.dropout) if config.dropout else features
            logits = head.compute_class_logits(head_input)
            view_logits = head.compute_view_logits(logits) if view_label_count else logits
            extra_terms = {}
            if config.joint_labels and config.ce:
                joint_loss = losses.compute_cross_entropy(head.compute_logits(head_input), targets)
                extra_terms["ce"] = 2 * view_count * joint_loss if config.sum_terms else joint_loss
            if config.dense:
                positions = _get_positions(output.map, features)[:, :, :labelled_count]
                extra_terms["dense"] = losses.compute_cross_entropy(head.compute_logits(positions), targets[..., None])
            return features, logits, view_logits, extra_terms

        (features, logits, view_logits, extra_terms), collections = apply_in_training(network, variables, run_network)
        total, terms = losses.compute_bfau_loss(
            features,
            logits,
            view_logits,
            labels,
            view_labels,
            {term: 0.0 if term in extra_terms else weight for term, weight in weights.items()},
            ce_on_views=config.ce_on_views,
            normalization=config.fa_features,
            sum_terms=config.sum_terms,
        )
        for name, term in extra_terms.items():
            total += config[name] * term
        accuracy = losses.compute_accuracy(logits[:, :, :1], labels[:, None, None])
        classes = labels.repeat(2 * view_count)
        rows = jax.lax.collapse(features, 0, 3), jax.lax.collapse(logits, 0, 3), classes, classes
        return StepOutput(total, collections, {**terms, **extra_terms, "accuracy": accuracy}, *rows)

    images_per_step = pair_count * 2 * view_count
    return Method(network, context.batches_per_epoch, images_per_step, make_pair_sampler(context), compute_loss)


def _get_positions(
    maps: Float[Array, "n h w c"], features: Float[Array, "pairs 2 views d"]
) -> Float[Array, "pairs 2 views positions d"]:
    if maps.shape[-1] != features.shape[-1]:
        raise UserError("bfau.dense needs a backbone whose feature has its map's channels, unlike conv4.")
    return maps.reshape(*features.shape[:3], -1, features.shape[-1])


def _check_views(context: TrainingContext) -> None:
    config, image_size = context.config.bfau, context.preprocessing.size
    view_label_count = VIEW_KINDS[config.views].labels
    if view_label_count and config.extra_views >= view_label_count:
        raise UserError(f"bfau.extra_views can be at most {view_label_count - 1} with {config.views} views.")
    if config.views == "jigsaw" and image_size % 2:
        raise UserError(f"Jigsaw views need an even image size, not {image_size}.")
    if config.joint_labels and not (view_label_count and config.ce_on_views and config.extra_views):
        raise UserError("bfau.joint_labels needs bfau.ce_on_views=True and at least one extra rotation or jigsaw view.")
