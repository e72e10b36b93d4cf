"""PT-MAP (Hu and others, 2021): soft k-means whose assignments give every class the same number of queries.

The paper's power transform is not applied here: it is the signed square root of the model's feature transform.
"""

from typing import Annotated

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.classifiers.episode import (
    Centre,
    Coefficients,
    Features,
    Labels,
    Logits,
    Positive,
    Steps,
    compute_gram,
    compute_mean_weights,
    compute_squared_distances,
    normalize_labels,
)
from fsljax.fields import FRACTION

ClassScaling = Float[Array, "way 1"]
TransportPlan = Float[Array, "way q"]


def pt_map(
    support: Features,
    labels: Labels,
    queries: Features,
    sharpness: Positive = 10.0,
    rate: Annotated[float, FRACTION] = 0.2,
    steps: Steps = 20,
    sinkhorn_steps: Steps = 10,
    centre: Centre = "episode",
) -> Logits:
    """Classify transductively by optimal transport, assuming that all classes have the same number of queries.

    The prototypes `p_k` start at the class means. Each step computes the assignments
    `P = sinkhorn(exp(-sharpness * |x_i - p_k|^2))`, and then sets `p_k += rate * (m_k - p_k)`, where `m_k` is the mean
    of the support images of class `k` and the queries weighted by `P`.

    Args:
        support: Support features.
        labels: One-hot support labels.
        queries: Query features.
        sharpness: The inverse of the entropy regularization of the transport problem.
        rate: The step size of the prototype update.
        steps: The number of prototype updates.
        sinkhorn_steps: The number of Sinkhorn iterations per update.
        centre: The mean that is subtracted before L2 normalization. See `compute_gram`.

    Returns:
        `log(P)` for the final prototypes.
    """
    support_count, way = labels.shape
    gram = compute_gram(support, labels, queries, centre)

    def assign_queries(prototypes: Coefficients, scaling: ClassScaling) -> tuple[TransportPlan, ClassScaling]:
        distances = compute_squared_distances(prototypes, gram)[:, support_count:]
        kernel = jax.nn.softmax(-sharpness * distances, axis=0) + 1e-20
        return _run_sinkhorn(kernel, scaling, sinkhorn_steps)

    def update_prototypes(_: int, state: tuple[Coefficients, ClassScaling]) -> tuple[Coefficients, ClassScaling]:
        prototypes, scaling = state
        plan, scaling = assign_queries(prototypes, scaling)
        weighted_means = normalize_labels(jnp.concatenate([labels, plan.T])).T
        return prototypes + rate * (weighted_means - prototypes), scaling

    initial_state = (compute_mean_weights(labels, len(queries)), jnp.ones((way, 1)))
    prototypes, scaling = jax.lax.fori_loop(0, steps, update_prototypes, initial_state)
    plan, _ = assign_queries(prototypes, scaling)
    return jnp.log(plan + 1e-30).T


def _run_sinkhorn(
    kernel: Float[Array, "way q"], scaling: ClassScaling, step_count: int
) -> tuple[TransportPlan, ClassScaling]:
    """Scale `kernel` so that its columns sum to 1 and its rows have equal sums.

    Returns the final row scaling too: with that as a warm start, the next call needs only a few steps.
    """

    def compute_plan(scaling: ClassScaling) -> TransportPlan:
        return scaling * kernel / (scaling * kernel).sum(axis=0)

    def update_scaling(_: int, scaling: ClassScaling) -> ClassScaling:
        scaling /= compute_plan(scaling).sum(axis=1, keepdims=True)
        return jnp.maximum(scaling / scaling.max(), 1e-15)

    scaling = jax.lax.fori_loop(0, step_count, update_scaling, scaling)
    return compute_plan(scaling), scaling
