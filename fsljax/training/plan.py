"""Fits a run to the hardware: compiles its step, and decides on streaming and on recomputing activations."""

import math
from typing import NamedTuple

import jax
import numpy as np
import optax

from fsljax import console, devices
from fsljax.errors import UserError
from fsljax.methods.base import Method, MethodBuilder, TrainingContext
from fsljax.training import feed, step
from fsljax.training.optimizer import build_optimizer
from fsljax.transforms.preprocess import Preprocessing

_MAX_STEPS_PER_DISPATCH = 64
_MAX_STREAMED_BYTES = 2**28  # per dispatch
_USABLE_FRACTION = 0.85  # of a device's memory; the compiler's count omits cuDNN's workspace and validation
_REMEDY = "Lower config.batch, config.renet.episodes, config.model.size or config.model.width, or freeze more blocks."


class ExecutionPlan(NamedTuple):
    method: Method
    optimizer: optax.GradientTransformation
    state_shapes: step.TrainState
    checkpoint_steps: list[int]  # the steps at which to validate and save; the last ends the run
    steps_per_dispatch: int
    stream: bool
    program: jax.stages.Compiled  # (state, data, seed, first step) -> (state, metrics)
    start_program: jax.stages.Compiled  # the same at `model.start_size`
    start_step_count: int  # the number of steps that use `start_program`

    def get_program(self, first_step: int) -> jax.stages.Compiled:
        return self.start_program if first_step < self.start_step_count else self.program


def make_plan(context: TrainingContext, build_method: MethodBuilder) -> ExecutionPlan:
    """Compile the step, with recomputed activations only if the compiler reports that it does not fit otherwise."""
    usable_bytes = _USABLE_FRACTION * devices.get_memory_bytes()
    # A step that is this large could take very long even to compile.
    input_bytes = build_method(context).images_per_step * context.config.model.size**2 * 3 * 4 / devices.get_mesh().size
    if input_bytes > usable_bytes:
        raise UserError(f"The images of one step alone need {input_bytes / 1e9:,.0f} GB per device. {_REMEDY}")
    for force_remat in (False, True) if context.config.model.recompute == "auto" else (False,):
        if force_remat:
            console.log_info("To fit in memory, the backward pass will recompute activations.")
        try:
            plan = _compile_plan(context._replace(force_remat=force_remat), build_method)
        except jax.errors.JaxRuntimeError as error:  # a TPU's compiler rejects a program that does not fit
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            requirement = "more memory"
            continue
        required_bytes = get_required_bytes(plan.program)
        if required_bytes <= usable_bytes:
            return plan
        requirement = f"{required_bytes / 1e9:,.1f} GB"
    raise UserError(f"A step needs {requirement}, and a device has {usable_bytes / 1e9:,.1f} GB available. {_REMEDY}")


def get_required_bytes(program: jax.stages.Compiled) -> int:
    """Return the memory that `program` needs on each device."""
    usage = program.memory_analysis()
    assert usage
    total_bytes = usage.argument_size_in_bytes + usage.temp_size_in_bytes + usage.output_size_in_bytes
    return total_bytes - usage.alias_size_in_bytes


def _compile_plan(context: TrainingContext, build_method: MethodBuilder) -> ExecutionPlan:
    config, split, method = context.config, context.split, build_method(context)
    total_steps = config.epochs * method.steps_per_epoch
    # Checkpoints fall on multiples of a divisor of the total, so one compiled program serves the run on any hardware.
    block_size = _find_largest_divisor(total_steps, min(_MAX_STEPS_PER_DISPATCH, total_steps // config.checkpoints))
    block_count = total_steps // block_size
    checkpoint_steps = {
        math.ceil(block_count * (index + 1) / config.checkpoints) * block_size for index in range(config.checkpoints)
    }
    stream = feed.should_stream(config.stream, split)
    max_steps = _MAX_STREAMED_BYTES // (method.images_per_step * split.image_bytes) if stream else block_size
    steps_per_dispatch = 1 if devices.is_cpu_backend() else _find_largest_divisor(block_size, max_steps)

    optimizer, seed = build_optimizer(config.optimizer, total_steps), np.uint32(config.seed)
    state_shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=devices.get_sharding()),
        jax.eval_shape(
            lambda: step.init_state(method, optimizer, step.init_variables(method, config.model.size, seed))
        ),
    )
    batch_shapes = feed.get_batch_shapes(split, method, steps_per_dispatch, stream)

    def compile_method(method: Method) -> jax.stages.Compiled:
        run_steps = step.compile_steps(method, optimizer, steps_per_dispatch)
        return run_steps.lower(state_shapes, batch_shapes, seed, 0).compile()

    program = start_program = compile_method(method)
    start_step_count = round(config.model.start_fraction * total_steps / block_size) * block_size
    if start_step_count:
        start_program = compile_method(build_method(context._replace(preprocessing=_get_start_preprocessing(context))))
    return ExecutionPlan(
        method,
        optimizer,
        state_shapes,
        sorted(checkpoint_steps),
        steps_per_dispatch,
        stream,
        program,
        start_program,
        start_step_count,
    )


def _get_start_preprocessing(context: TrainingContext) -> Preprocessing:
    model = context.config.model
    if model.start_size > model.size:
        raise UserError(f"config.model.start_size={model.start_size} exceeds config.model.size={model.size}.")
    if not context.backbone.supports_any_size:
        raise UserError("config.model.start_fraction needs a backbone that accepts any input size, unlike conv4.")
    return context.preprocessing.with_size(model.start_size)


def _find_largest_divisor(dividend: int, limit: int) -> int:
    return max(divisor for divisor in range(1, max(min(limit, dividend), 1) + 1) if dividend % divisor == 0)
