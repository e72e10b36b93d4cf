"""Training on episodes alone, with the loss of the head."""

from jaxtyping import PRNGKeyArray

from fsljax.datasets.tasks import Task
from fsljax.fields import COUNT, Field, Range
from fsljax.heads import HEADS
from fsljax.methods.base import Batch, Method, StepOutput, TrainingContext
from fsljax.methods.episodes import make_episode_sampler, make_step_output, run_episodes
from fsljax.network import Network, Variables

FIELDS = {
    "episodic.classifier": Field("protonet", HEADS),
    "episodic.way": Field(5, Range(2)),  # this and `queries` are reduced to what the data can fill
    "episodic.queries": Field(15, COUNT),
    "episodic.episodes": Field(1, COUNT),  # per step
}


def build_method(context: TrainingContext) -> Method:
    """Build the method for the head `episodic.classifier`."""
    config, split, shot = context.config.episodic, context.split, context.config.shot
    query_count = max(1, min(config.queries, int(split.counts.min()) - shot))
    task = Task(min(config.way, len(split.classes)), shot, query_count)
    sample = make_episode_sampler(split, task, config.episodes)
    network = Network(context.backbone, context.create_head("episodic.classifier", "predict", trained_way=task.way))

    def compute_loss(variables: Variables, batch: Batch, key: PRNGKeyArray) -> StepOutput:
        episodes, collections = run_episodes(network, variables, task, context.augment_batch(key, batch))
        return make_step_output(task, episodes, batch.labels, episodes.loss, collections, {"episode": episodes.loss})

    images_per_step = config.episodes * task.image_count
    return Method(network, max(1, len(split) // images_per_step), images_per_step, sample, compute_loss)
