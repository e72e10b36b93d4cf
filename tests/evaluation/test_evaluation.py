import dataclasses
import json
import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from samples import make_pattern_images, write_class_directories, write_class_images

import fsljax
from fsljax.backbones.pixels import Pixels
from fsljax.classifiers import CLASSIFIERS
from fsljax.cli import research
from fsljax.datasets.tasks import Task
from fsljax.evaluation import features, scoring
from fsljax.inference.feature_transform import FeatureTransform
from fsljax.network import Network
from fsljax.nn import layers
from fsljax.serialization import model_file
from fsljax.transforms.preprocess import Preprocessing

PIXEL_MODEL = fsljax.Model(Network(Pixels()), {}, Preprocessing(16, 16, (0.5,) * 3, (1,) * 3))


def l2_normalize(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def noisy_data(tmp_path_factory):
    """Classes that the trained model has not seen, with enough noise to cause misclassifications."""
    root = tmp_path_factory.mktemp("noisy")
    for label in range(100, 116):
        write_class_images(root / f"other{label}", make_pattern_images(label, 25, noise=500))
    return root


def test_accuracy_and_intervals_match_numpy_reference(noisy_data):
    split = fsljax.open_data(noisy_data).split("test")
    pixels = split.pictures().reshape(len(split), -1) / 255 - 0.5
    episodes = next(scoring.sample_episodes(split.counts, Task(4, 2, 3), episode_count=60, seed=7, chunk_size=60))
    accuracies = []
    for support, queries, labels in zip(*episodes, strict=True):
        prototypes = pixels[support].reshape(4, 2, -1).mean(axis=1)
        cosines = l2_normalize(pixels[queries]) @ l2_normalize(prototypes).T
        accuracies.append(100 * np.mean(cosines.argmax(axis=1) == labels))

    classifiers = ["prototype", "soft_kmeans"]
    evaluation = fsljax.evaluate(
        PIXEL_MODEL, noisy_data, way=4, shots=[2], queries=3, episodes=60, seed=7, classifiers=classifiers
    )
    prototype, soft_kmeans = evaluation["results"]
    (difference,) = evaluation["differences"]
    assert 30 < prototype["accuracy"] < 95
    assert prototype["accuracy"] == pytest.approx(np.mean(accuracies))
    assert prototype["ci95"] == pytest.approx(1.96 * np.std(accuracies, ddof=1) / 60**0.5)
    assert (prototype["transductive"], soft_kmeans["transductive"]) == (False, True)
    assert difference["difference"] == pytest.approx(soft_kmeans["accuracy"] - prototype["accuracy"])
    assert difference["ci95"] < np.hypot(prototype["ci95"], soft_kmeans["ci95"])


@pytest.mark.slow
def test_features_too_large_for_the_device_give_the_same_result(noisy_data, monkeypatch):
    expected = fsljax.evaluate(PIXEL_MODEL, noisy_data, episodes=50, imbalance=2.0)
    monkeypatch.setattr(scoring, "fits_on_device", lambda byte_count: False)
    assert fsljax.evaluate(PIXEL_MODEL, noisy_data, episodes=50, imbalance=2.0) == expected


@pytest.mark.slow
def test_feature_cache_is_reused_only_for_the_same_model(trained_workdir, noisy_data, monkeypatch):
    model = fsljax.load(trained_workdir)
    expected = fsljax.evaluate(model, noisy_data)
    monkeypatch.delattr(features, "encode_split")  # a cache miss now raises NameError
    assert fsljax.evaluate(trained_workdir, noisy_data) == expected
    resized = dataclasses.replace(model, preprocessing=model.preprocessing.with_size(32))
    flipped = dataclasses.replace(model, feature_transform=FeatureTransform(16, flip=True))
    for modified_model in (resized, flipped):
        with pytest.raises(NameError):
            fsljax.evaluate(modified_model, noisy_data)


@pytest.mark.parametrize("kept_fraction", [1, 0.5, 0], ids=["partly zeroed", "truncated", "empty"])
def test_corrupt_feature_cache_is_recomputed(noisy_data, tmp_path, monkeypatch, kept_fraction):
    split = fsljax.open_data(noisy_data).split("test")
    monkeypatch.setenv("FSLJAX_HOME", str(tmp_path))
    expected = np.array(features.get_split_features(PIXEL_MODEL, "pooled", split, "fingerprint"))
    (path,) = (tmp_path / "features").iterdir()
    content = path.read_bytes()
    corrupted = content[:1000] + bytes(1000) + content[2000:]
    path.write_bytes(corrupted[: int(kept_fraction * len(content))])
    np.testing.assert_array_equal(features.get_split_features(PIXEL_MODEL, "pooled", split, "fingerprint"), expected)
    assert path.read_bytes() == content


def test_training_classes_are_rejected(trained_workdir, cli, tmp_path):
    write_class_directories(tmp_path / "test", 18, 20)
    assert cli("evaluate", "--model", trained_workdir, "--data", tmp_path).assert_error("trained on 8 of the 18")
    assert cli("evaluate", "--model", trained_workdir, "--split=all").assert_error("trained on")
    assert cli("evaluate", "--model", trained_workdir, "--split=train", "--json").json["results"][0]["split"] == "train"


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--shot=0", "at least 1"),
        ("--shot=one", "invalid"),
        ("--way=1000", "has 5"),
        ("--way=1", "at least 2"),
        ("--queries=30", "at most 19 queries"),
        ("--episodes=0", "episodes must"),
        ("--seed=-1", "seed"),
        ("--imbalance=0", "above 0"),
        ("--split=dev", "Unknown split"),
        ("--classifier=pt_map", "'pt_map_balanced'"),
        ("--classifier=attention", "RENet"),
        ("--classifier=ridge_regression:penalti=1", "'penalty'"),
        ("--classifier=ridge_regression:penalty=0", "at least"),
        ("--classifier=ridge_regression:0.1", "penalty=0.1"),
        ("--classifier=soft_kmeans:centre=middle", "support, episode, none"),
        ("--classifier=soft_kmeans:steps=2.5", "a value like 10"),
        ("--classifier=prototype:penalty=1", "no hyperparameters"),
        ("--classifier=tuned:penalty=1", "--features=tuned"),
        ("--model=runs/typo", "no directory"),
    ],
)
def test_invalid_argument_is_reported(trained_workdir, cli, argument, message):
    assert cli("evaluate", "--model", trained_workdir, argument).assert_error(message)


@pytest.mark.slow
def test_renet_reports_inductive_and_transductive_results_at_any_way_and_shot(renet_workdir, cli):
    rows = cli("evaluate", "--model", renet_workdir, "--way=3", "--shot=4", "--json").json["results"]
    assert [(row["classifier"], row["transductive"]) for row in rows] == [
        ("prototype", False),
        ("attention", False),
        ("attention_transductive", True),
    ]
    assert min(row["accuracy"] for row in rows) > 60


@pytest.mark.slow
def test_feature_transform_matches_numpy_reference(trained_workdir):
    model = fsljax.load(trained_workdir)
    images = make_pattern_images(3, 4)
    means = [
        np.random.RandomState(0).normal(0, 0.1, (4, width)).astype(np.float32)
        for width in model.network.encoder.widths[-2:]
    ]
    transform = FeatureTransform(16, flip=True, turned_weight=0.6, previous_weight=0.7, root=True, centre=True)

    def compute_component(images, rotation, name):
        inputs = model.preprocessing(np.rot90(images, rotation, (1, 2)))
        return getattr(model.network.apply(model.variables, inputs, method="extract_features"), name)

    components = []
    for name, weight, mean in zip(("penultimate", "pooled"), (0.7, 1), means, strict=True):
        for rotation in range(4):
            x = (compute_component(images, rotation, name) + compute_component(images[:, :, ::-1], rotation, name)) / 2
            x = l2_normalize(np.sign(x) * np.abs(x) ** 0.5)
            rotation_weight = 0.6 if rotation else 1
            components.append(weight * rotation_weight * l2_normalize(x - mean[rotation]))
    actual = dataclasses.replace(model, feature_transform=transform, means=means).embed(images)
    np.testing.assert_allclose(actual, l2_normalize(np.concatenate(components, axis=1)), atol=1e-4)


@pytest.mark.slow
def test_tuning_ignores_test_classes_and_is_saved(trained_workdir, noisy_data, cli, tmp_path):
    data = shutil.copytree(noisy_data, tmp_path / "data")
    expected = cli("tune", "--model", trained_workdir, "--data", data, "--out", tmp_path / "tuned", "--json").json[
        "readout"
    ]
    for name in fsljax.open_data(data).split("test").classes:
        write_class_images(data / name, make_pattern_images(0, 25))
    assert cli("tune", "--model", tmp_path / "tuned", "--data", data, "--json").json["readout"] == expected
    assert json.loads(json.dumps(model_file.describe_tuning(fsljax.load(tmp_path / "tuned")))) == expected


@pytest.mark.slow
def test_episode_logits_are_prototype_cosines(trained_workdir):
    model = fsljax.load(trained_workdir)
    support = np.stack([make_pattern_images(label, 2) for label in range(3)])
    queries = make_pattern_images(1, 4)
    prototypes = model.embed(support.reshape(6, 16, 16, 3), tuned=False).reshape(3, 2, -1).mean(axis=1)
    expected = l2_normalize(model.embed(queries, tuned=False)) @ l2_normalize(prototypes).T
    np.testing.assert_allclose(model.episode_logits(support, queries), expected, atol=1e-5)
    normalized = [(images / 255 - 0.15) / 0.3 for images in (support, queries)]
    np.testing.assert_allclose(model.episode_logits(*normalized, preprocess=False), expected, atol=1e-5)
    with pytest.raises(fsljax.UserError, match="floats"):
        model.episode_logits(support, queries, preprocess=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tuned", *CLASSIFIERS])
def test_classifier_matmuls_use_highest_precision(name):
    support = np.ones((4, 8), np.float32)
    labels = np.eye(2, dtype=np.float32).repeat(2, axis=0)
    queries = np.ones((6, 8), np.float32)
    program = jax.jit(PIXEL_MODEL.resolve_classifier(name).classifier).lower(support, labels, queries).as_text()
    matmuls = [line for line in program.splitlines() if "dot_general" in line]
    assert matmuls
    assert all("HIGHEST" in line for line in matmuls)


@pytest.mark.slow
def test_features_option_applies_to_every_classifier(trained_workdir, noisy_data, cli):
    def get_accuracies(feature_kind, *classifiers):
        options = ["--shot=1", f"--features={feature_kind}", f"--classifier={','.join(classifiers)}", "--json"]
        rows = cli("evaluate", "--model", trained_workdir, "--data", noisy_data, *options).json["results"]
        assert {row["features"] for row in rows} == {feature_kind}
        return [row["accuracy"] for row in rows]

    # Soft k-means with no steps and no centring is the prototype classifier.
    equivalent_classifiers = "prototype", "soft_kmeans:steps=0:centre=none"
    pooled = get_accuracies("pooled", *equivalent_classifiers)
    tuned = get_accuracies("tuned", *equivalent_classifiers)
    assert pooled[0] == pytest.approx(pooled[1], abs=0.05)
    assert tuned[0] == pytest.approx(tuned[1], abs=0.05)
    assert pooled[0] != tuned[0]
    selected_classifier, _ = fsljax.load(trained_workdir).selection.get_for_shots(1)
    assert get_accuracies("tuned", selected_classifier) == get_accuracies("tuned", "tuned")


@pytest.mark.slow
def test_custom_classifier_exposes_keyword_arguments_as_hyperparameters(noisy_data, monkeypatch):
    def compute_nearest_neighbor_logits(support, labels, queries, sign=1.0):
        cosines = layers.l2_normalize(queries) @ layers.l2_normalize(support).T
        return sign * jnp.where(labels > 0, cosines[:, :, None], -1).max(axis=1)

    monkeypatch.setattr(CLASSIFIERS, "entries", dict(CLASSIFIERS.entries))
    fsljax.register_classifier("nearest", compute_nearest_neighbor_logits)
    classifiers = ["prototype", "nearest", "nearest:sign=-1"]
    rows = fsljax.evaluate(PIXEL_MODEL, noisy_data, shots=[1], episodes=60, classifiers=classifiers)["results"]
    prototype, nearest, negated = (row["accuracy"] for row in rows)
    assert nearest == pytest.approx(prototype)
    assert negated < 20 < nearest


@pytest.mark.parametrize(
    "error",
    [
        jax.errors.JaxRuntimeError("INTERNAL: Error dispatching computation: Out of memory allocating 7 bytes."),
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of HBM"),
        ValueError("RESOURCE_EXHAUSTED: Failed to allocate request for 7B on device ordinal 0"),
        MemoryError(),
    ],
    ids=["CPU", "TPU", "GPU transfer", "host"],
)
def test_out_of_memory_error_suggests_command_options(error, cli, monkeypatch):
    monkeypatch.setattr(research, "load", mock.Mock(side_effect=error))
    assert cli("evaluate", "--model=model").assert_error("Out of memory", "--way")


def test_other_runtime_errors_propagate(cli, monkeypatch):
    monkeypatch.setattr(research, "load", mock.Mock(side_effect=RuntimeError("INTERNAL: invalid shape")))
    with pytest.raises(RuntimeError, match="invalid shape"):
        cli("evaluate", "--model=model")
