"""The compiled training step: sampling, augmentation, loss and update, for several steps per dispatch."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Int, PRNGKeyArray

from fsljax import devices
from fsljax.methods.base import Batch, Method, Metrics, StepOutput
from fsljax.network import Variables
from fsljax.nn.dropout import DROPOUT_COLLECTION

Seed = Int[Array, ""] | np.uint32

# `fold_in(key, i)` equals `split(key)[i]`, so this is beyond any index that a method splits off.
_DROPOUT_STREAM = 2**31


class TrainState(NamedTuple):
    variables: Variables
    optimizer: Any


def _get_keys(seed: Seed) -> PRNGKeyArray:
    """Return the keys for the initial weights, for the sampler, and for everything else in a step."""
    return jax.random.split(jax.random.key(seed), 3)


def init_variables(method: Method, image_size: int, seed: Seed) -> Variables:
    return dict(method.network.init(_get_keys(seed)[0], jnp.zeros((1, image_size, image_size, 3))))


def select_trainable(method: Method, params: Any) -> Any:
    """Return the trainable subset of `params`. The others get no gradient, no weight decay and no optimiser state."""
    mask = flatten_dict(method.network.get_trainable_mask(params))
    trainable = {
        path: value
        for path, value in flatten_dict(params).items()
        if mask[path] and method.is_trainable("/".join(path))
    }
    return {"encoder": {}, **unflatten_dict(trainable)}


def _merge_params(params: Any, trainable: Any) -> Any:
    return unflatten_dict(flatten_dict(params) | flatten_dict(trainable))


def init_state(method: Method, optimizer: optax.GradientTransformation, variables: Variables) -> TrainState:
    """Add the method's collections and the optimiser's state to the network's `variables`."""
    optimizer_state = optimizer.init(select_trainable(method, variables["params"]))
    return TrainState({**variables, **method.init_collections(variables)}, optimizer_state)


def sample_indices(method: Method, seed: Seed, first_step: Int[Array, ""], step_count: int) -> Int[Array, "steps n"]:
    """Return the indices of the images of `step_count` consecutive steps."""
    return jax.vmap(method.sample, (None, 0))(_get_keys(seed)[1], first_step + jnp.arange(step_count))


def compile_steps(method: Method, optimizer: optax.GradientTransformation, step_count: int) -> jax.stages.Wrapped:
    """Return `run_steps(state, data, seed, first_step)`, which takes `step_count` steps and averages their metrics.

    `data` is the whole split or, when streaming, only the images of these steps, as `[steps, n + padding]`.
    """

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=devices.get_sharding())
    def run_steps(state: TrainState, data: Batch, seed: Seed, first_step: Int[Array, ""]) -> tuple[TrainState, Metrics]:
        indices = sample_indices(method, seed, first_step, step_count)
        is_streamed = data.labels.ndim == 2

        def run_step(state: TrainState, offset: Any) -> tuple[TrainState, Metrics]:
            selection = (offset, slice(indices.shape[1])) if is_streamed else devices.shard_batch(indices[offset])
            batch = devices.shard_batch(jax.tree.map(lambda field: field[selection], data))
            key = jax.random.fold_in(_get_keys(seed)[2], first_step + offset)
            dropout = {"encoder": {"key": jax.random.fold_in(key, _DROPOUT_STREAM), "step": first_step + offset}}
            params = state.variables["params"]

            def compute_loss(trainable: Any) -> tuple[Array, StepOutput]:
                variables = {**state.variables, "params": _merge_params(params, trainable), DROPOUT_COLLECTION: dropout}
                output = method.compute_loss(variables, batch, key)
                return output.loss, output

            trainable = select_trainable(method, params)
            gradients, output = jax.grad(compute_loss, has_aux=True)(trainable)
            updates, optimizer_state = optimizer.update(gradients, state.optimizer, trainable)
            new_params = _merge_params(params, optax.apply_updates(trainable, updates))
            variables = {**state.variables, **output.collections, "params": new_params}
            return TrainState(variables, optimizer_state), {"loss": output.loss, **output.metrics}

        # One step needs no loop, and on a CPU a convolution's backward pass is many times slower inside one.
        if step_count == 1:
            state, metrics = run_step(state, 0)
        else:
            state, metrics = jax.lax.scan(run_step, state, jnp.arange(step_count))
        return state, jax.tree.map(jnp.mean, metrics)

    return run_steps
