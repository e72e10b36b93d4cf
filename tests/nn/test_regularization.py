"""Dropout, DropBlock, joint labels, the dense loss and progressive resizing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import variants
from samples import TINY_OVERRIDES
from scipy import ndimage, special

import fsljax
from fsljax import devices
from fsljax.backbones import ResNet12
from fsljax.config import checks
from fsljax.config.recipes import get_preprocessing
from fsljax.methods import METHODS
from fsljax.methods.base import Batch, TrainingContext
from fsljax.nn.dropout import DROPOUT_COLLECTION, apply_drop_block, apply_dropout
from fsljax.training import feed, plan
from fsljax.transforms.views import add_views

KEY = jax.random.key(0)


def test_dropout_zeroes_its_rate_and_preserves_the_mean():
    output = np.asarray(apply_dropout(KEY, jnp.ones(100_000), 0.1))
    assert (output == 0).mean() == pytest.approx(0.1, abs=0.005)
    assert output.mean() == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize(("size", "block_size"), [(2, 2), (4, 2), (10, 5), (1, 2)])
def test_drop_block_zeroes_whole_blocks_at_the_expected_rate(size, block_size):
    output = np.asarray(apply_drop_block(KEY, jnp.ones((200, size, size, 100)), 0.1, block_size))
    block_size = min(block_size, size)
    dropped = output == 0
    assert (ndimage.binary_opening(dropped, np.ones((1, block_size, block_size, 1))) == dropped).all()
    corner_count = size - block_size + 1
    corner_probability = 0.1 * size**2 / (block_size * corner_count) ** 2
    coverage = np.convolve(np.ones(corner_count), np.ones(block_size))  # the blocks that cover each row or column
    expected = 1 - (1 - corner_probability) ** np.outer(coverage, coverage)
    np.testing.assert_allclose(dropped.mean(axis=(0, 3)), expected, atol=0.012)
    assert output.mean() == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
def test_resnet12_drops_only_in_training_and_drop_block_ramps_up():
    backbone = ResNet12(widths=(4, 4, 4, 400), dropout=0.4, drop_block_steps=100)
    x = jax.random.normal(KEY, (8, 32, 32, 3))
    variables = jax.jit(backbone.init)(KEY, x)

    def compute_zero_fraction(step, train):
        inputs = {**variables, DROPOUT_COLLECTION: {"key": KEY, "step": step}}
        return (backbone.apply(inputs, x, train, mutable=["batch_stats"])[0].map == 0).mean()

    compiled = jax.jit(compute_zero_fraction, static_argnums=1)
    np.testing.assert_allclose([compiled(step, True) for step in (0, 49, 99, 500)], [0, 0.2, 0.4, 0.4], atol=0.03)
    assert compiled(500, False) == 0


@pytest.mark.parametrize("widths", [(400,), (2, 2, 400)], ids=["dropout", "drop_block"])
def test_resnet12_takes_its_dropout_key_from_rngs(widths):
    backbone = ResNet12(widths=widths, dropout=0.4)
    x = jax.random.normal(KEY, (8, 16, 16, 3))
    variables = jax.jit(backbone.init)(KEY, x)

    # The arrays are arguments, since XLA would spend minutes on folding a convolution of constants.
    apply_backbone = jax.jit(functools.partial(backbone.apply, mutable=["batch_stats"]), static_argnames="train")

    def compute_zero_mask(rngs, train):
        features, _ = apply_backbone(variables, x, train=train, rngs=rngs)
        return features.map == 0

    mask = compute_zero_mask({"dropout": KEY}, train=True)
    assert mask.mean() == pytest.approx(0.4, abs=0.03)
    np.testing.assert_array_equal(compute_zero_mask({"dropout": KEY}, train=True), mask)
    assert (compute_zero_mask({"dropout": jax.random.key(1)}, train=True) != mask).any()
    assert not compute_zero_mask({"dropout": KEY}, train=False).any()
    assert not compute_zero_mask({}, train=True).any()


def test_resnet12_prefers_the_dropout_collection_to_rngs():
    backbone = ResNet12(widths=(4,), dropout=0.4)
    x = jax.random.normal(KEY, (2, 16, 16, 3))
    variables = {**jax.jit(backbone.init)(KEY, x), DROPOUT_COLLECTION: {"key": KEY, "step": 0}}

    @jax.jit
    def compute_zero_mask(rngs):
        features, _ = backbone.apply(variables, x, train=True, rngs=rngs, mutable=["batch_stats"])
        return features.map == 0

    expected = apply_dropout(jax.random.fold_in(KEY, 0), jnp.ones((2, 8, 8, 4)), 0.4) == 0
    np.testing.assert_array_equal(compute_zero_mask({}), expected)
    np.testing.assert_array_equal(compute_zero_mask({"dropout": jax.random.key(1)}), expected)


@pytest.mark.slow
def test_joint_and_dense_losses_match_their_definitions():
    overrides = {"bfau.joint_labels": True, "bfau.dense": 1.0, "bfau.extra_views": 3, "bfau.ce_on_views": True}
    config = fsljax.load_config("quickstart", TINY_OVERRIDES | overrides | {"model.size": 32})
    split = variants.make_pattern_split()
    method, init_state, _ = variants.prepare_training(config, split, 1)
    indices = np.asarray(method.sample(KEY, 0))
    batch = Batch(split.pictures(indices), split.aspects[indices], split.labels[indices])

    @jax.jit
    def compute_outputs():
        variables = init_state().variables
        context = TrainingContext(config, split, get_preprocessing(config))
        augment_key = jax.random.split(KEY, 3)[0]
        x = context.augment_batch(augment_key, batch)
        x = add_views(KEY, x.reshape(8, 2, 32, 32, 3), "rotation", 3)[0].reshape(-1, 32, 32, 3)
        maps = method.network.apply(variables, x, True, method="extract_features", mutable=["batch_stats"])[0].map
        metrics = method.compute_loss(variables, batch, KEY).metrics
        return metrics, maps, variables["params"]["head"]["proxies"]

    metrics, maps, proxies = jax.device_get(compute_outputs())
    targets = (batch.labels[:, None] + 8 * np.arange(4)).ravel()
    for name, features in (("dense", maps.reshape(64, 4, -1)), ("ce", maps.mean(axis=(1, 2))[:, None])):
        cosines = (
            features @ proxies / np.linalg.norm(features, axis=-1, keepdims=True) / np.linalg.norm(proxies, axis=0)
        )
        log_probabilities = special.log_softmax(config.model.scale * cosines, axis=-1)
        assert metrics[name] == pytest.approx(-log_probabilities[np.arange(64), :, targets].mean(), rel=1e-3)


def test_as_printed_sets_the_papers_losses_and_is_rejected_where_it_has_no_effect():
    config = fsljax.load_config("bfau_cifarfs", {"as_printed": "true"})
    checks.check_config(config)
    assert (config.bfau.sum_terms, config.bfau.fa_features, config.bfau.fa, config.bfau.kd) == (True, "raw", 1, 1)
    with pytest.raises(fsljax.UserError, match="as_printed is an override"):
        checks.check_config(fsljax.load_config("fast_cifarfs", {"as_printed": True}))


@pytest.mark.slow
def test_progressive_resizing_starts_like_a_run_at_the_start_size():
    split = variants.make_pattern_split()

    def compute_losses(overrides):
        config = fsljax.load_config("quickstart", TINY_OVERRIDES | {"model.dropout": 0.1, "epochs": 1} | overrides)
        execution_plan = plan.make_plan(TrainingContext(config, split, get_preprocessing(config)), METHODS["bfau"])
        _, init_state, _ = variants.prepare_training(config, split, 1, total=8)
        state = jax.jit(init_state)()
        losses = []
        for step in range(8):
            run_step = execution_plan.get_program(step)
            data = next(feed.iterate_resident_batches(split))
            state, metrics = run_step(devices.put_on_mesh(state), data, np.uint32(0), step)
            losses.append(float(metrics["loss"]))
        return losses

    fixed_size_losses = compute_losses({})
    progressive_losses = compute_losses({"model.size": 32, "model.start_size": 16, "model.start_fraction": 0.5})
    assert np.isclose(progressive_losses, fixed_size_losses, rtol=1e-4).tolist() == [True] * 4 + [False] * 4
