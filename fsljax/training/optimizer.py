"""SGD as the papers use it, AdamW, and Muon for short runs."""

from typing import Any

import jax
import optax
from ml_collections import ConfigDict


def build_schedule(config: ConfigDict, steps: int) -> optax.Schedule:
    """Return the fraction of the peak learning rate at each of `steps` steps. `config` is `config.optimizer`."""
    warmup = min(round(config.warmup * steps), steps - 1)
    if config.schedule == "steps":
        factors_by_step: dict[int, float] = {}
        for fraction, factor in zip(config.milestones, config.factors, strict=True):
            boundary = round(fraction * steps) - warmup
            factors_by_step[boundary] = factors_by_step.get(boundary, 1.0) * factor
        decay_schedule = optax.piecewise_constant_schedule(1.0, factors_by_step)
    elif config.schedule == "cosine":
        decay_schedule = optax.cosine_decay_schedule(1.0, steps - warmup)
    else:
        decay_schedule = optax.linear_schedule(1.0, 0.0, steps - warmup)
    if not warmup:
        return decay_schedule
    return optax.join_schedules([optax.linear_schedule(1 / (warmup + 1), 1.0, warmup), decay_schedule], [warmup])


def build_optimizer(config: ConfigDict, steps: int) -> optax.GradientTransformation:
    schedule = build_schedule(config, steps)

    def get_rate(step: Any) -> Any:
        return config.rate * schedule(step)

    if config.name == "adamw":
        optimizer = optax.adamw(get_rate, config.momentum, weight_decay=config.weight_decay, mask=_get_kernel_mask)
    else:  # weight decay enters the gradient, after clipping and before momentum, as in PyTorch
        decay = optax.add_decayed_weights(config.weight_decay)
        optimizer = optax.chain(decay, optax.sgd(get_rate, config.momentum, config.nesterov))
    if config.muon_rate:
        # Checkpoints hold the optimiser's state in the order of these names.
        optimizers = {"sgd": optimizer, "muon": _build_muon(config, schedule)}
        optimizer = optax.partition(optimizers, lambda tree: jax.tree.map_with_path(_select_optimizer, tree))
    if config.backbone_factor != 1:
        backbone_scaling = optax.masked(
            optax.scale(config.backbone_factor), lambda tree: {key: key == "encoder" for key in tree}
        )
        optimizer = optax.chain(optimizer, backbone_scaling)
    return optax.chain(optax.clip_by_global_norm(config.clip), optimizer) if config.clip else optimizer


def _build_muon(config: ConfigDict, schedule: optax.Schedule) -> optax.GradientTransformation:
    def get_dimension_numbers(kernel: jax.Array) -> Any:
        *inputs, output = range(len(kernel.shape))
        return optax.contrib.MuonDimensionNumbers(reduction_axis=tuple(inputs), output_axis=output)

    return optax.chain(
        optax.contrib.scale_by_muon(
            ns_steps=3,
            beta=config.momentum,
            weight_dimension_numbers=lambda tree: jax.tree.map(get_dimension_numbers, tree),
        ),
        optax.add_decayed_weights(config.muon_decay),
        optax.scale_by_learning_rate(lambda step: config.muon_rate * schedule(step)),
    )


def _get_kernel_mask(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)


def _select_optimizer(path: tuple[Any, ...], leaf: jax.Array) -> str:
    match path[0].key, leaf.shape:
        case "encoder", (3, 3, inputs, _) if inputs != 3:  # not the first layer, which reads colours
            return "muon"
        case "encoder", (_, _):
            return "muon"
    return "sgd"
