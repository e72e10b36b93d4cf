"""RENet's recipe (Kang and others, 2021): episodes and an ordinary batch in every step."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fsljax.datasets.tasks import Task
from fsljax.fields import COUNT, Field
from fsljax.heads import HEADS, Head
from fsljax.losses import compute_cross_entropy
from fsljax.methods.base import BATCH_FIELDS, Batch, Method, StepOutput, TrainingContext
from fsljax.methods.episodes import (
    add_ordinary_loss,
    get_query_classes,
    make_episode_sampler,
    make_step_output,
    run_episodes,
)
from fsljax.network import Network, Variables

EPISODE_FIELDS = {
    "renet.head": Field("renet", HEADS),
    "renet.episode_weight": Field(0.25),
    "renet.way": Field(5),
    "renet.queries": Field(15),
    "renet.episodes": Field(1, COUNT),  # per step
}
FIELDS = BATCH_FIELDS | EPISODE_FIELDS


def get_task(context: TrainingContext) -> Task:
    return Task(context.config.renet.way, context.config.shot, context.config.renet.queries)


def create_head(context: TrainingContext) -> Head:
    class_count, way = len(context.split.classes), context.config.renet.way
    return context.create_head("renet.head", "predict", class_count=class_count, trained_way=way)


def compute_episode_loss(
    network: Network,
    variables: Variables,
    task: Task,
    images: Float[Array, "n size size 3"],
    classes: Int[Array, " n"],
    episode_weight: float,
) -> StepOutput:
    """Return `episode_weight` times the head's loss, plus the queries' cross-entropy if it gives class logits."""
    episodes, collections = run_episodes(network, variables, task, images)
    terms = {"episode": episodes.loss}
    total = episode_weight * episodes.loss
    if episodes.class_logits is not None:
        terms["queries"] = compute_cross_entropy(episodes.class_logits, get_query_classes(task, classes))
        total += terms["queries"]
    return make_step_output(task, episodes, classes, total, collections, terms)


def build_method(context: TrainingContext) -> Method:
    """Build the method for the head `renet.head`."""
    config, batch_size, task = context.config.renet, context.config.batch, get_task(context)
    sample = make_episode_sampler(context.split, task, config.episodes, batch_size)
    network = Network(context.backbone, create_head(context))
    episode_image_count = config.episodes * task.image_count

    def compute_loss(variables: Variables, batch: Batch, key: PRNGKeyArray) -> StepOutput:
        images, ordinary_images = jnp.split(context.augment_batch(key, batch), [episode_image_count])
        classes, ordinary_classes = jnp.split(batch.labels, [episode_image_count])
        output = compute_episode_loss(network, variables, task, images, classes, config.episode_weight)
        return add_ordinary_loss(output, network, variables, ordinary_images, ordinary_classes)

    return Method(network, context.batches_per_epoch, episode_image_count + batch_size, sample, compute_loss)
