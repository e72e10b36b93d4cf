"""The weights of models and of class names, on synthetic features."""

import itertools

import numpy as np
import pytest
from scipy import special

from fsljax.classifiers import CLASSIFIERS
from fsljax.classifiers.fusion import FusedClassifier, compute_member_weights, compute_name_weight
from fsljax.prediction.ensemble import stack_features

WAY = 5
EPISODE_COUNT = 40
BASE = CLASSIFIERS["centred_ridge"]
CENTRES = np.linalg.qr(np.random.RandomState(0).normal(size=(32, WAY)))[0].T.astype(np.float32)
QUERY_LABELS = np.arange(WAY).repeat(40)


def sample_features(labels, seed, signals=(1, 1)):
    """Member `m` has the class's centre times `signals[m]`, plus noise."""
    rng = np.random.RandomState(seed)
    noise = 0.3 * rng.normal(size=(len(signals), len(labels), 32)).astype(np.float32)
    return stack_features([signal * CENTRES[labels] + row for signal, row in zip(signals, noise, strict=True)])


def compute_accuracy(names, supported_way=WAY):
    """Returns each class's mean recall over one-shot episodes. `names` holds text vectors for all, or for each."""
    labels = np.arange(supported_way)
    recalls = []
    for seed, vectors in enumerate(np.broadcast_to(names, (EPISODE_COUNT, *CENTRES.shape))):
        classifier = FusedClassifier(BASE, np.stack([20 * vectors, 0 * vectors], axis=1), BASE.temperature)
        state = classifier.adapt(sample_features(labels, seed), np.eye(supported_way, dtype=np.float32))
        logits = np.asarray(classifier.predict(state, sample_features(QUERY_LABELS, 100 + seed)))
        recalls.append((logits.argmax(axis=1) == QUERY_LABELS).reshape(WAY, -1).mean(axis=1))
    return np.mean(recalls, axis=0)


def test_correct_names_help_and_useless_names_cost_little():
    baseline = compute_accuracy(0 * CENTRES).mean()
    assert compute_accuracy(CENTRES).mean() > baseline + 0.1
    random_names = np.random.RandomState(1).normal(size=(EPISODE_COUNT, *CENTRES.shape)).astype(np.float32) / np.sqrt(
        32
    )
    assert compute_accuracy(np.roll(CENTRES, 1, axis=0)).mean() > baseline - 0.002
    # Random names sometimes predict five support images by chance.
    assert compute_accuracy(random_names).mean() > baseline - 0.02


def test_class_without_images_is_predicted_by_name():
    assert compute_accuracy(CENTRES, supported_way=WAY - 1).min() > 0.8


def test_name_weight_is_the_posterior_mean():
    labels = np.arange(3).repeat(2)
    logits = np.random.RandomState(0).normal(size=(6, 3)) + 2 * np.eye(3)[labels]
    grid = np.linspace(0, 1.5, 16)
    likelihoods = [special.softmax(weight * logits, axis=1)[np.arange(6), labels].prod() for weight in grid]
    expected = np.average(grid, weights=np.array([0.85] + [0.01] * 15) * likelihoods)
    assert compute_name_weight(logits, np.eye(3)[labels]) == pytest.approx(expected, abs=1e-5)


def test_member_weights_match_explicit_pairs_and_ignore_unlabelled_rows():
    labels = np.arange(WAY).repeat(3)
    features = sample_features(labels, 0, signals=(2, 0))
    pairs = np.array(list(itertools.combinations(range(len(labels)), 2))).T
    centred = features - features.mean(axis=0)
    products = (centred[pairs[0]] * centred[pairs[1]]).sum(axis=2)
    is_same_class = labels[pairs[0]] == labels[pairs[1]]
    within, between = products[is_same_class], products[~is_same_class]
    expected = (np.maximum((within.mean(axis=0) - between.mean(axis=0)) / between.std(axis=0), 0) + 0.1) ** 2

    padded_features = np.concatenate([features, sample_features(labels[:2], 1)])
    padded_labels = np.pad(np.eye(WAY, dtype=np.float32)[labels], ((0, 2), (0, 0)))
    weights, scales = compute_member_weights(padded_features, padded_labels)
    np.testing.assert_allclose(weights, expected / expected.sum(), atol=1e-4)
    variances = np.square(centred * np.asarray(scales)[:, None]).sum(axis=(0, 2))
    np.testing.assert_allclose(variances / variances.sum(), weights, atol=1e-4)
    assert weights[0] > 0.95
