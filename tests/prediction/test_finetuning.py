"""Fine-tuning on a support set, and the inference precisions."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hub_models import load_hub_model
from samples import make_pattern_images, write_class_images

import fsljax
from fsljax.datasets.readers import glyphs
from fsljax.nn.dense import Dense, cast_params
from fsljax.prediction import finetuning
from fsljax.pretrained.hub_models import DEFAULT_MODEL
from fsljax.training import finetuner

pytestmark = pytest.mark.slow


@pytest.fixture
def aggressive_recipe(monkeypatch):
    """A random network needs larger updates, and cropping or flipping a pattern would change its class."""
    monkeypatch.setattr(
        finetuner,
        "CONFIG_OVERRIDES",
        finetuner.CONFIG_OVERRIDES | {"optimizer.rate": 0.01, "optimizer.backbone_factor": 1.0},
    )
    monkeypatch.setattr(finetuner, "get_step_count", lambda image_count: 150)
    monkeypatch.setattr(finetuner, "CROP_AUGMENTATION", finetuner.Augmentation(crop="padded", padding=0, flip=False))


def test_shipped_recipe_improves_the_default_model():
    """The label is the font's weight and serifs, whereas DINOv2's frozen features mostly encode the character."""
    model = load_hub_model(DEFAULT_MODEL)
    split = fsljax.open_data("glyphs").split("test")
    font_styles = [("Sans" in Path(path).name, "Bol" in Path(path).name) for path in glyphs.list_font_files()]
    style_labels = {(False, False): 0, (False, True): 1, (True, False): 2, (True, True): 3}
    font_labels = [style_labels[style] for style in font_styles]
    indices = np.random.default_rng(0).permutation(len(split))[:384]
    # Each class lists its images font by font.
    images = split.pictures()[indices]
    labels = np.resize(np.repeat(font_labels, 5), len(split))[indices]
    frozen_accuracy, tuned_accuracy = (
        fsljax.FewShotClassifier(model, "prototype", finetune=finetune, size=42, precision="float32")
        .fit(images[:128], labels[:128])
        .score(images[128:], labels[128:])
        for finetune in (False, True)
    )
    assert tuned_accuracy > frozen_accuracy + 0.05


@pytest.mark.usefixtures("aggressive_recipe")
def test_finetuning_raises_accuracy_and_is_saved(pretrained_directory, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.RandomState(0)
    for label, tint in enumerate(12 * np.eye(3)):  # small relative to the variation in brightness
        images = np.uint8(rng.uniform(30, 210, (30, 1, 1, 1)) + tint + rng.normal(0, 3, (30, 24, 24, 3)))
        write_class_images(tmp_path / "support" / f"c{label}", images[:10])
        write_class_images(tmp_path / "check" / f"c{label}", images[10:])
    command = [
        "score",
        "--model",
        pretrained_directory,
        "--support=support",
        "check",
        "--json",
        "--classifier=prototype",
    ]
    frozen_outcome = cli(*command)
    finetuned_result = cli(*command, "--finetune", "--save=saved").json
    assert "--finetune" in frozen_outcome.err
    assert finetuned_result["accuracy"] > frozen_outcome.json["accuracy"] + 15
    assert finetuned_result["finetuned"]
    assert finetuned_result["leave_one_out"]["method"] == "held-out"

    reloaded_result = cli("score", "--support=saved", "check", "--json").json
    assert reloaded_result | {"mislabelled": []} == finetuned_result | {"mislabelled": []}
    frozen_params = fsljax.load(pretrained_directory).variables["params"]["encoder"]
    finetuned_params = fsljax.FewShotClassifier.load("saved").model.variables["params"]["encoder"]
    is_unchanged = jax.tree.map(np.array_equal, frozen_params, finetuned_params)
    assert {name for name in frozen_params if not jax.tree.all(is_unchanged[name])} == {"block_2", "norm"}
    cli("predict", "--support=saved", "check", "--finetune").assert_error("--finetune")


@pytest.mark.usefixtures("aggressive_recipe")
def test_random_labels_get_a_low_estimate(tiny_model_directory):
    X = make_pattern_images(0, 60, noise=300)
    y = np.arange(60) % 3
    estimator = fsljax.FewShotClassifier(tiny_model_directory, finetune=True).fit(np.concatenate([X, X]), np.tile(y, 2))
    assert estimator.leave_one_out_ < 0.55


def test_one_shot_support_set_leaves_the_model_unchanged(tiny_model_directory):
    X = np.concatenate([make_pattern_images(label, 1) for label in range(3)])
    frozen = fsljax.FewShotClassifier(tiny_model_directory).fit(X, [0, 1, 2])
    finetuned = fsljax.FewShotClassifier(tiny_model_directory, finetune=True).fit(X, [0, 1, 2])
    np.testing.assert_array_equal(frozen.predict_proba(X), finetuned.predict_proba(X))


@pytest.mark.parametrize("seed", range(5))
def test_both_folds_train_on_every_class_and_are_disjoint(seed):
    rng = np.random.RandomState(seed)
    labels = rng.permutation(np.repeat(np.arange(7), rng.randint(1, 6, 7)))
    first_mask, second_mask = finetuning.split_in_halves(labels)
    assert set(labels[~first_mask]) == set(labels[~second_mask]) == set(labels)
    assert not (first_mask & second_mask).any()
    np.testing.assert_array_equal(first_mask | second_mask, np.bincount(labels)[labels] > 1)


@pytest.mark.parametrize("fixture_name", ["pretrained_directory", "tiny_model_directory"])
def test_running_the_frozen_blocks_separately_gives_the_same_features(fixture_name, request):
    model = fsljax.load(request.getfixturevalue(fixture_name))
    backbone = model.network.encoder.clone(frozen=2)
    images = make_pattern_images(0, 2, 24) / np.float32(255)
    variables = {name: collection["encoder"] for name, collection in model.variables.items()}

    @jax.jit
    def apply_in_two_stages():
        activations = backbone.apply(variables, images, only_frozen=True)
        return backbone.clone(past_frozen=True).apply(variables, activations)

    expected = jax.jit(backbone.apply)(variables, images).pooled
    np.testing.assert_allclose(apply_in_two_stages().pooled, expected, atol=1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-6), ("bfloat16", 6e-3), ("int8", 2e-2)])
def test_dense_layer_and_its_gradients_match_float32_matmul(precision, tolerance):
    rng = np.random.RandomState(0)
    inputs, kernel, bias = (rng.normal(size=shape).astype(np.float32) for shape in ((2, 9, 64), (64, 32), (32,)))
    inputs *= rng.lognormal(size=(2, 9, 1)).astype(np.float32)
    kernel *= rng.lognormal(size=32).astype(np.float32)
    layer = Dense(32, precision)

    def assert_close(actual, expected):
        assert actual.dtype == np.float32
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)

    def compute_layer_loss(inputs, kernel):
        return jnp.square(layer.apply({"params": {"kernel": kernel, "bias": bias}}, inputs)).sum()

    def compute_reference_loss(inputs, kernel):
        return jnp.square(inputs @ kernel + bias).sum()

    params = cast_params({"kernel": kernel, "bias": bias}, precision)
    assert_close(layer.apply({"params": params}, inputs), inputs @ kernel + bias)
    if precision != "int8":
        gradients = jax.grad(compute_layer_loss, (0, 1))(inputs, kernel)
        expected_gradients = jax.grad(compute_reference_loss, (0, 1))(inputs, kernel)
        for actual, expected in zip(gradients, expected_gradients, strict=True):
            assert_close(actual, expected)


def test_precision_and_size_are_recorded_and_saved(
    predict_arguments, cli, pretrained_directory, class_directories, monkeypatch
):
    command = ["predict", "--support=examples", "photos", "--model", pretrained_directory, "--json"]
    for has_bfloat16, expected_precision in ((True, "bfloat16"), (False, "float32")):
        monkeypatch.setattr(fsljax.devices, "has_cpu_bfloat16", lambda value=has_bfloat16: value)
        assert cli(*command).json["precision"] == expected_precision
    int8_result = cli(*command, "--precision=int8", "--size=32", "--save=saved").json
    assert int8_result["precision"] == "int8"
    assert cli("predict", "--support=saved", "photos", "--json").json == int8_result
    cli(*predict_arguments, "--precision=int8").assert_error("int8")  # the model of `job` is not a ViT
    cli(*command, "--size=5").assert_error("from 16")
    outcome = cli(
        "evaluate",
        "--model",
        pretrained_directory,
        "--data",
        class_directories,
        "--precision=int8",
        "--episodes=5",
        "--json",
    )
    assert {row["precision"] for row in outcome.json["results"]} == {"int8"}
