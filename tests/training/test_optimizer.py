"""Learning-rate schedules and optimiser updates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fsljax
from fsljax.training.optimizer import build_optimizer, build_schedule


@pytest.mark.parametrize(
    ("name", "overrides", "expected_rates"),
    [
        ("bfau_cifarfs", {}, {0: 0.05, 39.9: 0.05, 40: 0.005, 50: 0.0005}),
        ("renet_cifarfs", {}, {59.9: 0.1, 60: 0.005, 70: 0.00025}),
        ("renet_cifarfs", {"shot": 5}, {39.9: 0.1, 40: 0.005}),
        ("renet_caa_cifarfs", {}, {0: 0.1, 60: 0.006, 70: 0.0012, 80: 0.00024}),
        ("renet_csa_tieredimagenet", {}, {19.9: 0.1, 20: 0.01, 79: 0.0001}),
    ],
)
def test_schedule_matches_the_paper(name, overrides, expected_rates):
    config = fsljax.load_config(name, overrides)
    schedule = build_schedule(config.optimizer, config.epochs * 10)
    assert {
        epoch: config.optimizer.rate * float(schedule(round(epoch * 10))) for epoch in expected_rates
    } == pytest.approx(expected_rates)


def test_sgd_applies_clipping_then_weight_decay_then_nesterov_momentum():
    optimizer = build_optimizer(fsljax.load_config("renet_cifarfs").optimizer, 100)
    weights, gradient = jnp.array([100.0, -50.0]), jnp.array([3.0, 4.0])
    state = optimizer.init(weights)
    velocity = 0
    for _ in range(2):
        update, state = optimizer.update(gradient, state, weights)
        total_gradient = gradient * 2 / 5 + 5e-4 * weights
        velocity = 0.9 * velocity + total_gradient
        np.testing.assert_allclose(update, -0.1 * (total_gradient + 0.9 * velocity), rtol=1e-5)


def test_adamw_decays_only_kernels_and_scales_the_backbone_rate():
    overrides = {"name": "adamw", "rate": 0.1, "weight_decay": 0.5, "backbone_factor": 0.01}
    config = fsljax.load_config("bfau_cifarfs", {f"optimizer.{key}": value for key, value in overrides.items()})
    optimizer = build_optimizer(config.optimizer, 100)
    layer = {"kernel": jnp.full(2, 4.0), "bias": jnp.full(2, 4.0)}
    weights = {"encoder": layer, "head": layer}
    update, _ = optimizer.update(
        jax.tree.map(lambda _: jnp.array([3.0, -7.0]), weights), optimizer.init(weights), weights
    )
    for module_name, rate in (("head", 0.1), ("encoder", 0.001)):  # Adam's first step is the gradient's sign
        np.testing.assert_allclose(update[module_name]["bias"], -rate * np.array([1, -1]), rtol=1e-4)
        np.testing.assert_allclose(update[module_name]["kernel"], -rate * np.array([3, 1]), rtol=1e-4)
