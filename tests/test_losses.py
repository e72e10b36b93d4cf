"""Losses compared with NumPy implementations of the papers' equations."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from samples import TINY_OVERRIDES
from scipy.special import log_softmax, softmax

import fsljax
from fsljax import losses
from fsljax.config.recipes import get_preprocessing
from fsljax.methods import METHODS, moco, soft_labels
from fsljax.methods.base import Batch, TrainingContext

RNG = np.random.RandomState(0)
LOGITS = 3 * RNG.normal(size=(3, 2, 4, 6)).astype(np.float32)
KEY = jax.random.key(0)


def compute_cross_entropy(target, logits):
    return -(target * log_softmax(logits)).sum()


def l2_normalize(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def build_method(data_directory, name, overrides):
    """Return a method without augmentation, its initial variables, a batch, and the batch's normalised images."""
    base_overrides = {"augment.padding": 0, "augment.erase_chance": 0, "batch": 3}
    config = fsljax.load_config(name, {**TINY_OVERRIDES, **base_overrides, **overrides})
    split = fsljax.open_data(data_directory).split("train")
    context = TrainingContext(config, split, get_preprocessing(config))
    method = METHODS[config.method](context)
    indices = np.asarray(jax.jit(method.sample)(KEY, 0))
    batch = Batch(split.pictures(indices), split.aspects[indices], split.labels[indices])
    images = np.asarray(jax.jit(context.augment_batch)(KEY, batch))
    return method, jax.jit(method.network.init)(KEY, images[:1]), batch, images


@pytest.mark.parametrize("as_printed", [False, True])
def test_bfau_equations_3_and_8_to_11(class_directories, as_printed):
    overrides = {"extra_views": 3, "ce_on_views": False, "fa": 0.2, "kd": 0.4, "ssl": 0.6, "sum_terms": as_printed}
    overrides["fa_features"] = "raw" if as_printed else "unit"
    method, variables, batch, images = build_method(
        class_directories, "quickstart", {f"bfau.{key}": value for key, value in overrides.items()}
    )
    total, _, metrics, *_ = jax.jit(method.compute_loss)(variables, batch, KEY)

    rotated = np.concatenate([np.rot90(images, rotation, (1, 2)) for rotation in range(4)])
    outputs = jax.jit(
        lambda images: method.network.apply(variables, images, True, method="extract_features", mutable=["batch_stats"])
    )(rotated)
    features = np.asarray(outputs[0].pooled, np.float64).reshape(4, 6, -1)
    params = jax.device_get(variables["params"]["head"])
    logits = 20 * l2_normalize(features) @ l2_normalize(params["proxies"].T).T
    view_logits = logits @ params["view_head"]["kernel"] + params["view_head"]["bias"]
    sums = dict.fromkeys(("ce", "fa", "kd", "ssl"), 0.0)
    for i, j in ((0, 1), (2, 3), (4, 5)):
        target = np.eye(logits.shape[-1])[batch.labels[i]]
        teacher = (softmax(logits[0, i]) + softmax(logits[0, j])) / 2
        sums["ce"] += compute_cross_entropy(target, logits[0, i]) + compute_cross_entropy(target, logits[0, j])
        for rotation in range(4):
            sums["fa"] += np.linalg.norm(
                features[rotation, i] - features[rotation, j]
                if as_printed
                else l2_normalize(features[rotation, i]) - l2_normalize(features[rotation, j])
            )
            sums["kd"] += compute_cross_entropy(teacher, logits[rotation, i]) + compute_cross_entropy(
                teacher, logits[rotation, j]
            )
            sums["ssl"] += compute_cross_entropy(np.eye(4)[rotation], view_logits[rotation, i]) + compute_cross_entropy(
                np.eye(4)[rotation], view_logits[rotation, j]
            )
    expected = {
        name: sums[name] / 3 / (1 if as_printed else term_count)
        for name, term_count in zip(sums, (2, 4, 8, 8), strict=True)
    }
    assert {name: float(metrics[name]) for name in sums} == pytest.approx(expected, rel=1e-4)
    assert total == pytest.approx(np.dot([1, 0.2, 0.4, 0.6], list(expected.values())), rel=1e-4)


def test_gradient_of_equation_14():
    alpha, beta = 0.3, 0.7
    upright_logits = LOGITS[:, :, :1]
    labels = np.array([1, 0, 5]).reshape(3, 1, 1)
    gradient = jax.grad(
        lambda logits: (
            alpha * losses.compute_cross_entropy(logits, labels)
            + beta * losses.compute_mutual_distillation_loss(logits)
        )
    )(upright_logits)
    probabilities = softmax(upright_logits, axis=-1)
    expected = alpha * (probabilities - np.eye(6)[labels]) + beta * (
        probabilities - (probabilities + probabilities[:, ::-1]) / 2
    )
    np.testing.assert_allclose(gradient * 6, expected, atol=1e-6)


@pytest.mark.parametrize("normalization", ["unit", "centred", "raw"])
def test_alignment_of_equal_features_has_no_gradient(normalization):
    features = jnp.asarray(LOGITS[:, :1].repeat(2, axis=1))
    assert not np.asarray(jax.grad(losses.compute_alignment_loss)(features, normalization)).any()


def test_centred_alignment_ignores_a_shared_offset():
    shifted_loss, unshifted_loss = (
        float(losses.compute_alignment_loss(jnp.asarray(LOGITS + offset), "centred")) for offset in (50, 0)
    )
    assert shifted_loss == pytest.approx(unshifted_loss, rel=1e-4)
    assert losses.compute_alignment_loss(LOGITS + 50, "unit") < 0.2 * losses.compute_alignment_loss(LOGITS, "unit")


def test_distillation_loss_and_virtual_teacher():
    student, teacher = LOGITS[:, 0, 0], LOGITS[:, 1, 0]
    p, q = softmax(teacher / 4, axis=1), softmax(student / 4, axis=1)
    assert losses.compute_distillation_loss(student, teacher, 4) == pytest.approx(
        16 * (p * np.log(p / q)).sum(1).mean(), rel=1e-5
    )
    np.testing.assert_allclose(
        np.exp(soft_labels.compute_virtual_teacher_logits(jnp.array([1]), 3, 0.9)), [[0.05, 0.9, 0.05]], rtol=1e-5
    )


def test_label_smoothing(class_directories):
    method, variables, batch, images = build_method(class_directories, "quickstart", {"method": "soft_labels"})

    def compute_logits(bound, images):
        return bound.compute_class_logits(bound.extract_features(images, True).pooled)

    logits, _ = jax.jit(nn.apply(compute_logits, method.network, mutable=True))(variables, images)
    targets = 0.9 * np.eye(8)[batch.labels] + 0.1 / 8
    expected = np.mean(
        [compute_cross_entropy(target, row) for target, row in zip(targets, np.asarray(logits), strict=True)]
    )
    assert jax.jit(method.compute_loss)(variables, batch, KEY)[0] == pytest.approx(expected, rel=1e-4)


def test_moco_queue_and_momentum_encoder(class_directories):
    method, variables, batch, _ = build_method(
        class_directories, "quickstart", {"method": "moco", "moco.queue": 9, "moco.momentum": 0.75}
    )
    moco_state = method.init_collections(jax.tree.map(jnp.zeros_like, variables))["moco"]
    _, collections, *_ = jax.jit(method.compute_loss)({**variables, "moco": moco_state}, batch, KEY)
    np.testing.assert_allclose(
        collections["moco"]["params"]["head"]["out"]["kernel"], 0.25 * variables["params"]["head"]["out"]["kernel"]
    )
    np.testing.assert_array_equal(collections["moco"]["queue"][3:], moco_state["queue"][:-3])
    np.testing.assert_allclose(np.linalg.norm(collections["moco"]["queue"], axis=1), 1, rtol=1e-4)
    logits = moco.compute_contrastive_logits(np.eye(2), np.eye(2), np.ones((1, 2)), 0.5)
    assert logits.tolist() == [[2, 0, 2], [0, 2, 2]]


def test_dense_and_global_losses_of_r12_proto(class_directories):
    overrides = {"scr": False, "cca": False, "cross": "none", "episodes": 2, "way": 3, "queries": 2}
    overrides = {"model.size": 32, "shot": 2, **{f"renet.{key}": value for key, value in overrides.items()}}
    method, variables, batch, images = build_method(class_directories, "renet_csa_glyphs", overrides)
    maps = jax.jit(
        lambda images: method.network.apply(
            variables, images, True, method=lambda bound, *inputs: bound.encoder(*inputs).map, mutable=["batch_stats"]
        )
    )(images)[0]
    fc = jax.device_get(variables["params"]["head"]["fc"])
    dense_losses, global_losses = [], []
    for episode, classes in zip(np.asarray(maps).reshape(2, 12, 4, -1), batch.labels.reshape(2, 12), strict=True):
        prototypes = l2_normalize(episode[:6].reshape(3, 8, -1).mean(axis=1))
        for query, base_class in zip(episode[6:], classes[6:], strict=True):
            dense_losses += [
                compute_cross_entropy(classes[:6:2] == base_class, prototypes @ l2_normalize(position) / 0.2)
                for position in query
            ]
            global_losses.append(
                compute_cross_entropy(np.eye(8)[base_class], query.mean(axis=0) @ fc["kernel"] + fc["bias"])
            )
    assert jax.jit(method.compute_loss)(variables, batch, KEY)[0] == pytest.approx(
        0.5 * np.mean(dense_losses) + np.mean(global_losses), rel=1e-4
    )


def test_ordinary_batch_adds_its_cross_entropy_to_dense_episodes(class_directories):
    overrides = {"scr": False, "cca": False, "cross": "none", "queries": 1, "ordinary_batch": 6}
    method, variables, batch, images = build_method(
        class_directories, "renet_csa_glyphs", {f"renet.{key}": value for key, value in overrides.items()}
    )
    total, _, metrics, *_ = jax.jit(method.compute_loss)(variables, batch, KEY)
    maps = method.network.apply(
        variables, images[10:], True, method=lambda bound, *inputs: bound.encoder(*inputs).map, mutable=["batch_stats"]
    )[0]
    logits = np.asarray(
        maps.mean((1, 2)) @ variables["params"]["head"]["fc"]["kernel"] + variables["params"]["head"]["fc"]["bias"]
    )
    expected = np.mean(
        [compute_cross_entropy(np.eye(8)[label], row) for label, row in zip(batch.labels[10:], logits, strict=True)]
    )
    assert total == pytest.approx(float(0.5 * metrics["dense"] + metrics["global"]) + expected, rel=1e-4)
