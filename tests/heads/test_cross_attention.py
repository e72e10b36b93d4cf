"""The attention boxes of CSA and CAA, and the classifiers of RENet's head."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from fsljax.backbones import ResNet12
from fsljax.heads.renet import head as renet
from fsljax.heads.renet.cross_attention import (
    VARIANTS,
    Box,
    CrossAttention,
    compute_attention_box,
    compute_sampling_weights,
)
from fsljax.heads.renet.head import RENet
from fsljax.network import Network

RNG = np.random.RandomState(0)
KEY = jax.random.key(0)
MAPS = RNG.normal(size=(13, 3, 3, 8)).astype(np.float32)


@pytest.mark.parametrize("degrees", [-70, -30, 0, 20, 45, 85])
def test_attention_box_recovers_angle_and_size_of_a_rectangle(degrees):
    angle = np.radians(degrees)
    y, x = np.mgrid[:61, :61] - np.array([28, 33])[:, None, None]
    major_offset = x * np.cos(angle) + y * np.sin(angle)
    minor_offset = y * np.cos(angle) - x * np.sin(angle)
    rectangle = 1.0 * ((np.abs(major_offset) < 17.5) & (np.abs(minor_offset) < 5.5))
    rectangle[28, 33] = 2
    box = compute_attention_box(jnp.asarray(rectangle), "caa")
    assert (box.x, box.y) == (33, 28)
    assert np.degrees(box.angle) == pytest.approx(degrees, abs=1)
    assert (61 * box.width, 61 * box.height) == pytest.approx((35, 11), abs=0.7)
    assert compute_attention_box(jnp.asarray(rectangle), "csa")[2:] == pytest.approx(
        ((rectangle > 0).mean(), (rectangle > 0).mean(), 0)
    )
    assert compute_attention_box(jnp.asarray(rectangle), "unscaled")[2:] == (0.5, 0.5, 0)


def test_resampling_matches_scipy():
    image = RNG.normal(size=(5, 7))
    y, x = np.mgrid[-2:3, -3:4]
    u, v = 0.8 * x, 0.5 * y
    points = [1 + u * np.sin(0.6) + v * np.cos(0.6), 5 + u * np.cos(0.6) - v * np.sin(0.6)]
    weights = compute_sampling_weights(Box(*map(jnp.asarray, (5.0, 1.0, 0.8, 0.5, 0.6))), 5, 7)
    expected = ndimage.map_coordinates(image, points, order=1, mode="grid-constant")
    np.testing.assert_allclose(np.einsum("ijhw,hw->ij", weights, image), expected, atol=1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_degenerate_attention_gives_finite_values_and_gradients(variant):
    flat, point, row = np.full((3, 3), 0.1), np.zeros((3, 3)), np.zeros((3, 3))
    point[0, 0], row[1] = 9, 3
    attention = jnp.asarray([[flat, point, row, np.eye(3), 0 * flat]], jnp.float32)
    np.testing.assert_allclose(
        compute_sampling_weights(compute_attention_box(attention[0, 0], variant), 3, 3).reshape(9, 9), np.eye(9)
    )
    module = CrossAttention(variant, 4)
    inputs = (MAPS[:5], MAPS[5:6], attention, attention)
    variables = jax.tree.map(lambda leaf: leaf + 0.5, jax.jit(lambda: module.init(KEY, *inputs, False))())

    def compute_loss(inputs):
        return jnp.sum(module.apply(variables, *inputs, True, mutable=["batch_stats"])[0] ** 3)

    value, gradients = jax.jit(jax.value_and_grad(compute_loss))(inputs)
    assert np.isfinite(value) and all(np.isfinite(gradient).all() and gradient.any() for gradient in gradients)


@pytest.fixture(scope="module")
def caa_episode():
    """An untrained CAA network, its variables, and encoded support and query images."""
    network = Network(ResNet12(widths=(2, 2, 2, 8)), RENet(hidden=4, cross="caa", merge_shots=True))
    variables = jax.jit(network.init)(KEY, jnp.zeros((1, 16, 16, 3)))
    maps = jnp.stack([MAPS, network.apply(variables, method=lambda bound: bound.head.apply_scr(MAPS))], axis=1)
    return network, variables, maps[:3], maps[3:]


def clone_head(network, **attributes):
    return network.clone(head=network.head.clone(**attributes))


def compute_logits(network, variables, *episode, name="attention"):
    return network.classifiers(variables)[name](*episode)


@pytest.mark.parametrize("variant", VARIANTS)
def test_untrained_cross_attention_equals_renet_at_one_shot(caa_episode, variant):
    network, variables, support, queries = caa_episode
    renet_logits = compute_logits(
        clone_head(network, cross="none", merge_shots=False), variables, support, np.eye(3), queries
    )
    np.testing.assert_allclose(
        compute_logits(clone_head(network, cross=variant), variables, support, np.eye(3), queries),
        renet_logits,
        atol=1e-5,
    )
    perturbed_variables = jax.tree.map(lambda leaf: leaf, variables)
    perturbed_variables["params"]["head"]["cross_attention"]["block"]["conv1x1_out"]["bias"] = jnp.arange(8.0)
    assert (
        np.abs(
            compute_logits(clone_head(network, cross=variant), perturbed_variables, support, np.eye(3), queries)
            - renet_logits
        ).max()
        > 0.1
    )


def test_transductive_inference_matches_reference_loop(caa_episode):
    network, variables, support, queries = caa_episode
    logits = np.asarray(compute_logits(network, variables, support, np.eye(3), queries))
    for pseudo_label_count in (10 * 35 // 75, 10 * 70 // 75):
        class_maps = [[maps] for maps in support[:, 0]]
        for query_index in np.argsort(-logits.max(axis=1))[:pseudo_label_count]:
            class_maps[logits[query_index].argmax()].append(queries[query_index, 0])
        means = np.stack([np.mean(maps, axis=0) for maps in class_maps])
        logits = np.asarray(
            compute_logits(network, variables, np.stack([means, 0 * means], axis=1), np.eye(3), queries)
        )
    compute_transductive_logits = functools.partial(compute_logits, name="attention_transductive")
    np.testing.assert_allclose(
        compute_transductive_logits(network, variables, support, np.eye(3), queries), logits, atol=1e-4
    )
    order = RNG.permutation(10)
    np.testing.assert_allclose(
        compute_transductive_logits(network, variables, support[::-1], np.eye(3), queries[order]),
        logits[order, ::-1],
        atol=1e-4,
    )


def test_query_logits_are_independent_of_batch_and_chunk_size(caa_episode, monkeypatch):
    network, variables, support, queries = caa_episode
    batch_logits = compute_logits(network, variables, support, np.eye(3), queries)
    np.testing.assert_allclose(
        compute_logits(network, variables, support, np.eye(3), queries[4:5]), batch_logits[4:5], atol=1e-5
    )
    monkeypatch.setattr(renet, "_MAX_POSITION_PAIRS", 12 * 25**2)
    jax.clear_caches()
    chunked_logits = compute_logits(network, variables, support, np.eye(3), queries)
    np.testing.assert_allclose(chunked_logits, batch_logits, atol=1e-5)
