"""Contract tests for all built-in backbones."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from shapes import call_with_shape_checks

from fsljax.backbones import BACKBONES, ResNet, ViT
from fsljax.config.files import override_config
from fsljax.config.schema import get_default_config
from fsljax.nn import convolution, layers
from fsljax.serialization import descriptions

KEY = jax.random.key(0)
IMAGES = np.random.RandomState(0).normal(size=(4, 32, 32, 3)).astype(np.float32)
# One backbone for each block type. The others are only traced.
EXECUTED_BACKBONES = ["conv4", "resnet12", "resnet18", "resnet50", "vit_small"]


def make_small_backbone(name):
    overrides = {"model.width": 1 / 16, "model.size": 32, "model.patch": 8}
    backbone = BACKBONES[name].configure(override_config(get_default_config(), overrides).model)
    if isinstance(backbone, ResNet):
        return backbone.clone(widths=backbone.widths[:2], depths=(1, 1))
    if isinstance(backbone, ViT):
        return backbone.clone(depth=2)
    return backbone.clone(widths=backbone.widths[:2])


def make_random_variables(backbone):
    rng = np.random.RandomState(1)
    shapes = jax.eval_shape(backbone.init, KEY, IMAGES)
    variables = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(np.float32), shapes)
    if "batch_stats" in variables:  # variances must be positive
        variables["batch_stats"] = jax.tree.map(np.exp, variables["batch_stats"])
    return variables


def flatten_tree(tree):
    return ravel_pytree(tree)[0]


def test_every_backbone_class_is_executed():
    executed_classes = {type(BACKBONES[name]) for name in EXECUTED_BACKBONES}
    assert executed_classes == {type(backbone) for backbone in BACKBONES.values()}


@pytest.mark.parametrize("name", BACKBONES)
def test_shapes_block_layers_and_serialization(name):
    backbone = BACKBONES[name].clone(dtype="bfloat16")
    init_with_checks = nn.init_with_output(lambda module, x: call_with_shape_checks(module.__call__, x), backbone)
    features, variables = jax.eval_shape(init_with_checks, KEY, IMAGES)
    assert features.pooled.dtype == features.penultimate.dtype == jnp.float32
    assert sorted(variables["params"]) == sorted(layer for block in backbone.block_layers for layer in block)
    serialized = json.dumps(descriptions.describe_module(backbone))
    assert descriptions.restore_backbone(json.loads(serialized)) == BACKBONES[name]


@pytest.mark.parametrize("name", EXECUTED_BACKBONES)
def test_frozen_blocks_run_in_inference_mode(name):
    backbone = make_small_backbone(name)
    variables = make_random_variables(backbone)

    def apply_in_training(frozen_count):
        frozen_backbone = backbone.clone(frozen=frozen_count)
        return jax.jit(lambda x: frozen_backbone.apply(variables, x, True, mutable=True))(IMAGES)

    batch_features, _ = apply_in_training(frozen_count=2)
    single_features = jax.jit(backbone.apply)(variables, IMAGES[:1])
    np.testing.assert_allclose(batch_features.pooled[:1], single_features.pooled, rtol=1e-4, atol=1e-5)

    _, updates = apply_in_training(frozen_count=1)
    for layer, statistics in updates.get("batch_stats", {}).items():
        is_unchanged = np.array_equal(flatten_tree(statistics), flatten_tree(variables["batch_stats"][layer]))
        assert is_unchanged == (layer in backbone.block_layers[0])


@pytest.mark.parametrize("name", EXECUTED_BACKBONES)
@pytest.mark.slow
def test_second_order_gradients_with_remat_match_reference_layers(name, monkeypatch):
    backbone = make_small_backbone(name)
    variables = make_random_variables(backbone)

    def apply_reference_batch_norm(x, scale, bias, slope):
        mean = x.mean((0, 1, 2))
        variance = x.var((0, 1, 2))
        return nn.leaky_relu((x - mean) / jnp.sqrt(variance + 1e-5) * scale + bias, slope), mean, variance

    def compute_second_order_gradient(backbone):
        def compute_loss(params):
            features, _ = backbone.apply({**variables, "params": params}, IMAGES, True, mutable=["batch_stats"])
            return jnp.sin(features.pooled).sum() + jnp.sin(features.map).mean()

        def compute_squared_gradient_norm(params):
            return jnp.square(flatten_tree(jax.grad(compute_loss)(params))).sum()

        return np.asarray(flatten_tree(jax.jit(jax.grad(compute_squared_gradient_norm))(variables["params"])))

    actual = compute_second_order_gradient(backbone.clone(recompute=True))
    monkeypatch.setattr(layers, "batch_norm", apply_reference_batch_norm)
    monkeypatch.setattr(layers, "convolve", convolution._convolve_direct)
    expected = compute_second_order_gradient(backbone)
    assert np.linalg.norm(actual - expected) < 2e-3 * np.linalg.norm(expected)


def test_joined_features_concatenate_the_last_two_maps():
    images = jax.random.normal(KEY, (2, 32, 32, 3))
    features, variables = BACKBONES["conv4_joined"].init_with_output(KEY, images)
    flattened_maps = [
        BACKBONES["conv4"].clone(frozen=block_count).apply(variables, images, only_frozen=True).reshape(2, -1)
        for block_count in (3, 4)
    ]
    np.testing.assert_allclose(features.pooled, np.concatenate(flattened_maps, axis=1), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "image_size", "map_size", "parameter_count"),
    [
        ("conv4", 84, 5, 112_832),
        ("resnet12", 84, 5, 12_424_320),
        ("resnet12", 32, 2, 12_424_320),
        ("resnet12_unpooled", 40, 5, 12_424_320),
        ("resnet18_imagenet", 224, 7, 11_176_512),
        ("resnet50", 224, 7, 23_508_032),
        ("vit_small", 224, 14, 21_665_664),
    ],
)
def test_map_size_and_parameter_count_match_published_values(name, image_size, map_size, parameter_count):
    images = jnp.zeros((1, image_size, image_size, 3))
    features, variables = jax.eval_shape(BACKBONES[name].init_with_output, KEY, images)
    assert features.map.shape[1:3] == (map_size, map_size)
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == parameter_count
