"""The recipe of the CSA and CAA paper: several episodes per step, and a loss at every position of a query."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fsljax import devices
from fsljax.errors import UserError
from fsljax.fields import COUNT, Field
from fsljax.heads import RENet
from fsljax.losses import compute_cross_entropy
from fsljax.methods import renet
from fsljax.methods.base import Batch, Method, StepOutput, TrainingContext
from fsljax.methods.episodes import (
    add_ordinary_loss,
    get_query_classes,
    get_query_labels,
    make_episode_sampler,
    make_step_output,
    run_episodes,
)
from fsljax.network import Network, Variables

Images = Float[Array, "n size size 3"]
Classes = Int[Array, " n"]

FIELDS = {
    **renet.EPISODE_FIELDS,
    "renet.episodes_an_epoch": Field(1200, COUNT),
    "renet.episodes_in_turn": Field(False),  # saves memory, and gives each episode its own batch statistics
    "renet.ordinary_batch": Field(0),  # further images per step, for the classifier of the base classes only
}


def build_method(context: TrainingContext) -> Method:
    """Build the method for the head `renet.head`, whose `run_episodes` must give position and class logits."""
    config, task = context.config.renet, renet.get_task(context)
    sample = make_episode_sampler(context.split, task, config.episodes, config.ordinary_batch)
    head = renet.create_head(context)
    network = Network(context.backbone, head.clone(merge_shots=True) if isinstance(head, RENet) else head)
    episode_image_count = config.episodes * task.image_count

    def run_batched(variables: Variables, images: Images, classes: Classes) -> StepOutput:
        episodes, collections = run_episodes(network, variables, task, images)
        if episodes.position_logits is None or episodes.class_logits is None:
            raise UserError(
                f"The method {context.config.method} cannot train the head config.renet.head={config.head}, which "
                "gives no logits for each position. Use method=renet."
            )
        position_logits = jnp.moveaxis(episodes.position_logits, 2, -1)
        terms = {
            "dense": compute_cross_entropy(position_logits, get_query_labels(task)[:, None, None]),
            "global": compute_cross_entropy(episodes.class_logits, get_query_classes(task, classes)),
        }
        total = config.episode_weight * terms["dense"] + terms["global"]
        return make_step_output(task, episodes, classes, total, collections, terms)

    def run_sequentially(variables: Variables, images: Images, classes: Classes) -> StepOutput:
        @jax.checkpoint
        def run_episode(collections: Variables, episode: tuple[Images, Classes]) -> tuple[Variables, StepOutput]:
            output = run_batched({**variables, **collections}, *devices.shard_batch(episode))
            return output.collections, output._replace(collections={})

        statistics = {name: tree for name, tree in variables.items() if name == "batch_stats"}
        episodes = images.reshape(config.episodes, -1, *images.shape[1:]), classes.reshape(config.episodes, -1)
        # On a CPU, a convolution's backward pass is many times slower inside a loop.
        collections, outputs = jax.lax.scan(
            run_episode, statistics, devices.gather_batch(episodes), unroll=devices.is_cpu_backend()
        )
        rows = (outputs.features, outputs.logits, outputs.targets, outputs.classes)
        metrics = jax.tree.map(jnp.mean, outputs.metrics)
        return StepOutput(outputs.loss.mean(), collections, metrics, *(jax.lax.collapse(array, 0, 2) for array in rows))

    def compute_loss(variables: Variables, batch: Batch, key: PRNGKeyArray) -> StepOutput:
        images, ordinary_images = jnp.split(context.augment_batch(key, batch), [episode_image_count])
        classes, ordinary_classes = jnp.split(batch.labels, [episode_image_count])
        run = run_sequentially if config.episodes_in_turn and config.episodes > 1 else run_batched
        output = run(variables, images, classes)
        if config.ordinary_batch:
            return add_ordinary_loss(output, network, variables, ordinary_images, ordinary_classes)
        return output

    steps_per_epoch = max(1, config.episodes_an_epoch // config.episodes)
    return Method(network, steps_per_epoch, episode_image_count + config.ordinary_batch, sample, compute_loss)
