"""Evaluation excludes the classes and images that a model has seen, and tuning accepts only significant gains."""

import dataclasses
import shutil

import numpy as np
import pytest
from samples import make_pattern_images, read_directory_contents, write_class_directories, write_class_images

import fsljax
from fsljax.backbones.pixels import Pixels
from fsljax.evaluation import leaks, tune
from fsljax.inference.feature_transform import FeatureTransform
from fsljax.inference.selection import ClassifierSelection
from fsljax.network import Network
from fsljax.transforms.preprocess import Preprocessing

PIXEL_MODEL = fsljax.Model(Network(Pixels()), {}, Preprocessing(16, 16, (0.0,) * 3, (1,) * 3))


def write_novel_classes(root, class_count, class_size, image_size=16):
    for label in range(class_count):
        write_class_images(root / f"other{label}", make_pattern_images(200 + label, class_size, image_size))
    return root


@pytest.fixture(scope="module")
def train_split(class_directories):
    return fsljax.open_data(class_directories).split("train")


@pytest.mark.parametrize("name_template", ["Class_{}", "00{0}.class{0}"])
def test_respelled_training_class_is_rejected(trained_workdir, train_split, cli, tmp_path, name_template):
    test_directory = write_novel_classes(tmp_path / "test", 5, 20)
    class_name = name_template.format(train_split.classes[0].removeprefix("class"))
    write_class_images(test_directory / class_name, make_pattern_images(999, 20))
    assert cli("evaluate", "--model", trained_workdir, "--data", tmp_path).assert_error("trained on 1 of the 6")


def test_renamed_training_class_is_rejected(trained_workdir, train_split, cli, tmp_path):
    test_directory = write_novel_classes(tmp_path / "test", 5, 20)
    write_class_images(test_directory / "17", train_split.pictures(slice(20)))
    outcome = cli("evaluate", "--model", trained_workdir, "--data", tmp_path, "--side=16")
    assert outcome.assert_error("trained on 1 of the 6", "(17)")


def test_training_images_are_excluded_at_another_stored_size(trained_workdir, train_split, cli, tmp_path):
    test_directory = write_novel_classes(tmp_path / "test", 5, 20, image_size=24)
    arguments = "evaluate", "--model", trained_workdir, "--data", tmp_path, "--episodes=50"
    expected = cli(*arguments, "--json").json
    write_class_images(test_directory / "other0", train_split.pictures([0, 20, 40]), "leaked {}.png")
    actual = cli(*arguments, "--json").json
    assert actual["results"] == expected["results"]
    assert actual["leaks"] == {"seen_pictures_left_out": 3, "pictures_compared": True, "tuned_on": False}
    assert "3 images that the model had seen" in cli(*arguments).out


def test_images_seen_by_the_initial_backbone_are_excluded(trained_workdir, train_split, tmp_path):
    def count_excluded_images(model):
        _, leak_record = leaks.get_unseen_split(model, store, "test")
        return leak_record["seen_pictures_left_out"]

    write_novel_classes(tmp_path, 3, 20)
    write_class_images(
        tmp_path / "other0", train_split.pictures([0]), "z{}.png"
    )  # sorts last, so it is in the test split
    store = fsljax.open_data(tmp_path)
    provenance = dataclasses.replace(PIXEL_MODEL.provenance, fingerprint=store.fingerprint)
    model = dataclasses.replace(PIXEL_MODEL, provenance=provenance)
    model = leaks.record_seen_data(model, "trained", store, store.split("train"))
    assert count_excluded_images(model) == 0
    assert count_excluded_images(leaks.inherit_seen_data(model, fsljax.load(trained_workdir))) == 1


@pytest.mark.slow
def test_classes_used_for_tuning_count_as_seen(tmp_path):
    store = fsljax.open_data(write_novel_classes(tmp_path / "a", 15, 20))
    tuned = fsljax.tune(PIXEL_MODEL, store)
    for name in store.split("val").classes:
        shutil.copytree(tmp_path / "a" / name, tmp_path / "b" / "test" / name.upper())
    for data, split in ((tmp_path / "b", "test"), (store, "all")):
        with pytest.raises(fsljax.UserError, match="was tuned on"):
            fsljax.evaluate(tuned, data, split=split)
    flags = [fsljax.evaluate(tuned, store, split=name, episodes=5)["leaks"]["tuned_on"] for name in ("val", "test")]
    assert flags == [True, False]


@pytest.mark.slow
def test_small_dataset_defaults_to_all_images_and_the_tuned_classifier(tmp_path):
    rows = fsljax.evaluate(PIXEL_MODEL, write_novel_classes(tmp_path, 3, 20), episodes=20)["results"]
    assert [(row["classifier"], row["way"], row["shot"], row["queries"], row["split"]) for row in rows] == [
        (name, 3, shot, 15, "all") for shot in (1, 5) for name in ("prototype", "tuned")
    ]
    assert fsljax.evaluate(PIXEL_MODEL, tmp_path, split="test", shots=[1], episodes=20)["results"][0]["queries"] == 3
    with pytest.raises(fsljax.UserError, match="has 4"):
        fsljax.evaluate(PIXEL_MODEL, tmp_path, split="test", shots=[1, 5], way=3)


@pytest.mark.slow
def test_results_table_shows_the_input_of_each_classifier(trained_workdir, cli):
    lines = cli(
        "evaluate", "--model", trained_workdir, "--classifier=prototype,soft_kmeans", "--shot=1"
    ).out.splitlines()
    assert ["pooled features" in line for line in lines if "5-way" in line] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_tuning_on_noise_changes_nothing(tmp_path, seed):
    rng = np.random.RandomState(seed)
    for label in range(5):
        write_class_images(tmp_path / f"noise{label}", rng.randint(0, 256, (20, 16, 16, 3), np.uint8))
    result = tune.search_feature_transform(PIXEL_MODEL, tmp_path, 100, more_passes=False)
    assert result.found != result.before
    assert not result.changed
    assert result.after == result.before
    assert result.model.selection.classifiers == PIXEL_MODEL.selection.classifiers
    assert not result.model.feature_transform.centre


@pytest.mark.slow
def test_significant_gain_is_accepted_and_generalizes_to_test_classes(tmp_path):
    """A tint varies within each class. It misleads the prototype classifier, but not regression."""
    tints = np.arange(0, 200, 10, np.uint8)[:, None, None, None] * np.array([1, 0, 0], np.uint8)
    for label in range(40):
        write_class_images(tmp_path / f"faint{label}", make_pattern_images(label, 20) // 5 + tints)
    baseline = dataclasses.replace(
        PIXEL_MODEL, feature_transform=FeatureTransform(16), selection=ClassifierSelection(("prototype",), (1.0,))
    )

    def compute_test_accuracy(model):
        (row,) = fsljax.evaluate(model, tmp_path, classifiers=["tuned"], shots=[5], episodes=300)["results"]
        return row["accuracy"]

    result = tune.search_feature_transform(baseline, tmp_path, 100, more_passes=False)
    assert result.changed
    assert result.after > result.before
    assert compute_test_accuracy(result.model) > compute_test_accuracy(baseline) + 5


@pytest.mark.slow
def test_tuning_keeps_or_backs_up_the_previous_feature_transform(trained_workdir, cli, tmp_path, monkeypatch):
    workdir = shutil.copytree(trained_workdir, tmp_path / "run")
    original_contents = read_directory_contents(workdir)
    other_data = write_class_directories(tmp_path / "data", 15, 20, first=300)
    assert cli("tune", "--model", workdir, "--data", other_data).assert_error("--out")

    output = cli("tune", "--model", workdir).out
    assert "before" in output
    assert "is unchanged" in output
    assert read_directory_contents(workdir) == original_contents

    monkeypatch.setattr(tune, "_compute_significance_threshold", lambda *args, **kwargs: -100)
    backup_path = cli("tune", "--model", workdir, "--json").json["earlier"]
    original_transform = fsljax.load(trained_workdir).feature_transform
    assert fsljax.load(backup_path).feature_transform == original_transform
    assert fsljax.load(workdir).feature_transform != original_transform
