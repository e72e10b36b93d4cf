"""MoCo v2 (Chen and others, 2020): pre-training without labels, against a queue of the keys of earlier batches."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fsljax.errors import UserError
from fsljax.fields import FRACTION, POSITIVE, Field
from fsljax.heads import HEADS
from fsljax.losses import compute_accuracy, compute_cross_entropy
from fsljax.methods.base import BATCH_FIELDS, Batch, Method, StepOutput, TrainingContext, apply_in_training
from fsljax.network import Network, Variables
from fsljax.nn.layers import l2_normalize
from fsljax.transforms import sampling

FIELDS = {
    **BATCH_FIELDS,
    "moco.head": Field("projector", HEADS),
    "moco.queue": Field(4096),
    "moco.momentum": Field(0.99, FRACTION),
    "moco.temperature": Field(0.2, POSITIVE),
}


def compute_contrastive_logits(
    queries: Float[Array, "n d"], keys: Float[Array, "n d"], queue: Float[Array, "k d"], temperature: float
) -> Float[Array, "n n+k"]:
    """Return logits in which the positive of query `i` is column `i`.

    The batch's other keys are negatives too. Batch norm spans the whole batch, and with only the queue as negatives
    its statistics would identify the positive. The paper shuffles the batch between GPUs for the same reason.
    """
    return queries @ jnp.concatenate([keys, queue]).T / temperature


def build_method(context: TrainingContext) -> Method:
    """Build MoCo. The collection `moco` holds the momentum encoder's parameters and the queue."""
    config, batch_size, image_count = context.config.moco, context.config.batch, len(context.split)
    if not batch_size <= config.queue < image_count:
        raise UserError(
            f"moco.queue={config.queue} must be at least batch={batch_size}, and less than the {image_count} images."
        )
    network = Network(context.backbone, context.create_head("moco.head", "project"))

    def embed(variables: Variables, images: Array) -> tuple[tuple[Array, Array], Variables]:
        def run_network(bound: Network) -> tuple[Array, Array]:
            features = bound.extract_features(images, True).pooled
            return features, bound.get_head().project(features)

        return apply_in_training(network, variables, run_network)

    def sample(key: PRNGKeyArray, step: Int[Array, ""]) -> Int[Array, " n"]:
        return sampling.sample_batch(key, step, batch_size, image_count)

    def compute_loss(variables: Variables, batch: Batch, key: PRNGKeyArray) -> StepOutput:
        query_images, key_images = (context.augment_batch(subkey, batch) for subkey in jax.random.split(key))
        key_params = optax.incremental_update(variables["params"], variables["moco"]["params"], 1 - config.momentum)
        key_params = jax.lax.stop_gradient(key_params)
        (_, keys), _ = embed({**variables, "params": key_params}, key_images)
        (features, queries), collections = embed(variables, query_images)
        queue = variables["moco"]["queue"]
        logits = compute_contrastive_logits(queries, keys, queue, config.temperature)
        targets = jnp.arange(batch_size)
        collections["moco"] = {"params": key_params, "queue": jnp.concatenate([keys, queue[:-batch_size]])}
        total, metrics = compute_cross_entropy(logits, targets), {"accuracy": compute_accuracy(logits, targets)}
        return StepOutput(total, collections, metrics, features, logits, targets, batch.labels)

    def init_collections(variables: Variables) -> Variables:
        image_size = context.config.model.size
        (_, embeddings), _ = jax.eval_shape(embed, variables, jnp.zeros((1, image_size, image_size, 3)))
        queue = l2_normalize(jax.random.normal(jax.random.key(0), (config.queue, embeddings.shape[1])))
        return {"moco": {"params": variables["params"], "queue": queue}}

    return Method(network, context.batches_per_epoch, batch_size, sample, compute_loss, init_collections)
