"""The training loop: steps, validation and checkpoints."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fsljax import console, devices, migrations
from fsljax.errors import UserError
from fsljax.inference.embedding import prefetch
from fsljax.methods.base import Metrics, TrainingContext
from fsljax.network import Variables
from fsljax.serialization.checkpoints import Checkpoint, CheckpointSaver
from fsljax.training import feed, step
from fsljax.training.metrics import MetricsWriter
from fsljax.training.plan import ExecutionPlan

_LOG_RECORD_COUNT = 200


def run_training_loop(
    context: TrainingContext,
    plan: ExecutionPlan,
    workdir: Path,
    init_variables: Variables | None,
    validate: Callable[[Variables], float],
) -> tuple[Checkpoint, float]:
    """Train from the latest checkpoint in `workdir`, or from step 0.

    Args:
        context: The run's config and data.
        plan: The compiled step.
        workdir: Where checkpoints and metrics are written.
        init_variables: The variables of `config.init`, whose backbone starts a new run.
        validate: Returns the validation accuracy of the given variables.

    Returns:
        The best checkpoint, and the total training time in seconds.
    """
    start_time = time.monotonic()
    total_steps, dispatch_size = plan.checkpoint_steps[-1], plan.steps_per_dispatch
    seed = np.uint32(context.config.seed)
    saver = CheckpointSaver(workdir)
    completed_steps, previous_seconds = (saver.latest.step, saver.latest.seconds) if saver.latest else (0, 0.0)
    if 0 < completed_steps < total_steps:
        console.log_info(f"Resuming at step {completed_steps:,} of {total_steps:,}")

    if plan.stream:
        first_steps = range(completed_steps, total_steps, dispatch_size)
        batches = feed.iterate_streamed_batches(context.split, plan.method, seed, first_steps)
    else:
        batches = feed.iterate_resident_batches(context.split)
    state = _restore_state(plan, saver.latest) if saver.latest else _create_state(context, plan, init_variables)

    def dispatch_steps(start: int, stop: int) -> Iterator[tuple[int, Metrics]]:
        nonlocal state
        for first_step in range(start, stop, dispatch_size):
            state, metrics = plan.get_program(first_step)(state, next(batches), seed, first_step)
            yield first_step + dispatch_size, metrics

    log_interval = dispatch_size * math.ceil(total_steps / dispatch_size / _LOG_RECORD_COUNT)
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(contextlib.closing(MetricsWriter(workdir, completed_steps)))
        advance = stack.enter_context(
            console.show_progress("Training", total_steps, "steps", completed_steps, log_immediately=True)
        )
        stack.callback(saver.wait)
        for stop in [stop for stop in plan.checkpoint_steps if stop > completed_steps]:
            pending_metrics = []
            # Metrics are read one dispatch late, so that the device never waits for the host.
            for current_step, metrics in prefetch(dispatch_steps(completed_steps, stop)):
                pending_metrics.append(jax.device_get(metrics))
                _check_finite(pending_metrics[-1], current_step, saver)
                advance(dispatch_size, f"loss {pending_metrics[-1]['loss']:.3f}")
                if current_step % log_interval == 0 or current_step == stop:
                    means = {name: float(np.mean([record[name] for record in pending_metrics])) for name in metrics}
                    writer.write(current_step, means)
                    pending_metrics = []
            # A copy, since the next step reuses the state's memory while Orbax is still writing.
            host_state = jax.tree.map(np.array, state)
            _check_finite(host_state, stop, saver)
            accuracy = validate(host_state.variables)
            writer.write(stop, {"val_accuracy": accuracy})
            console.log_info(f"Step {stop:,} of {total_steps:,}: validation accuracy {accuracy:.1f}%")
            seconds = previous_seconds + time.monotonic() - start_time
            saver.save(Checkpoint(stop, accuracy, seconds, host_state.variables, jax.tree.leaves(host_state.optimizer)))
            completed_steps = stop
    assert saver.best and saver.latest
    return saver.best._replace(variables=migrations.upgrade_variables(saver.best.variables)), saver.latest.seconds


def _create_state(context: TrainingContext, plan: ExecutionPlan, init_variables: Variables | None) -> step.TrainState:
    # It runs once, and a CPU's compiler would spend longer on optimising it than on the training step.
    compiler_options = {"xla_backend_optimization_level": 1} if devices.is_cpu_backend() else None

    @functools.partial(jax.jit, out_shardings=devices.get_sharding(), compiler_options=compiler_options)
    def create_state(seed: Any, init_variables: Variables | None) -> step.TrainState:
        variables = step.init_variables(plan.method, context.config.model.size, seed)
        for name, collection in (init_variables or {}).items():
            if "encoder" in collection:
                variables[name] = {**variables[name], "encoder": collection["encoder"]}
        return step.init_state(plan.method, plan.optimizer, variables)

    return create_state(np.uint32(context.config.seed), init_variables)


def _restore_state(plan: ExecutionPlan, checkpoint: Checkpoint) -> step.TrainState:
    def is_params_tree(node: Any) -> bool:
        return isinstance(node, dict) and "encoder" in node

    # The optimiser's leaves are in the order of the stored parameters, so they are unflattened before the upgrade.
    trainable = step.select_trainable(plan.method, checkpoint.variables["params"])
    structure = jax.tree.structure(jax.eval_shape(plan.optimizer.init, trainable))
    optimizer_state = jax.tree.map(
        lambda node: migrations.upgrade_collection(node) if is_params_tree(node) else node,
        jax.tree.unflatten(structure, checkpoint.optimizer),
        is_leaf=is_params_tree,
    )
    state = step.TrainState(migrations.upgrade_variables(checkpoint.variables), optimizer_state)
    leaves = dict(jax.tree.leaves_with_path(state))

    def copy_leaf(path: Any, expected: jax.ShapeDtypeStruct) -> np.ndarray:
        """Copy, since the step overwrites its state, and this checkpoint may be the best."""
        if path not in leaves or np.shape(leaves[path]) != expected.shape:
            raise UserError(
                f"The checkpoint of step {checkpoint.step:,} has no {jax.tree_util.keystr(path)} of shape "
                f"{list(expected.shape)}. The code of a plugin has changed since. Choose another --workdir."
            )
        return np.array(leaves[path])

    return devices.put_on_mesh(jax.tree.map_with_path(copy_leaf, plan.state_shapes))


def _check_finite(tree: Any, current_step: int, saver: CheckpointSaver) -> None:
    if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
        return
    status = f"The checkpoint of step {saver.latest.step:,} is kept." if saver.latest else "No checkpoint was due yet."
    raise UserError(
        f"The loss became NaN or infinite by step {current_step:,}, so the run stopped. {status} "
        "Try a lower --config.optimizer.rate in another --workdir."
    )
