"""`fsljax predict`, `embed` and `export`, and `FewShotClassifier`."""

import csv
import glob
import io
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from PIL.PdfParser import PdfParser
from samples import (
    SPECIAL_CLASS_NAMES,
    make_distinct_images,
    make_pattern_images,
    read_directory_contents,
    write_class_images,
)
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import LeaveOneOut, cross_val_score

import fsljax
from fsljax.classifiers import Classifier
from fsljax.cli import printing
from fsljax.outputs import contact_sheet
from fsljax.prediction import unsure
from fsljax.prediction.results import Prediction


def get_field(result, key):
    return [prediction[key] for prediction in result["predictions"]]


def test_json_has_labels_probabilities_and_estimate(predict_arguments, cli):
    result = cli(*predict_arguments, "--json").json
    assert get_field(result, "label") == list(np.repeat(SPECIAL_CLASS_NAMES, 2))
    assert all(sum(scores.values()) == pytest.approx(1) for scores in get_field(result, "scores"))
    estimate = result["leave_one_out"]
    assert (estimate["accuracy"], estimate["examples"], estimate["unevaluated_classes"]) == (100, 5, ["tea"])
    assert "[red]$x^$" in cli(*predict_arguments).out


@pytest.mark.slow
@pytest.mark.parametrize("classifier", ["tuned", "attention", "attention_transductive", "soft_kmeans"])
def test_renet_model_predicts_with_each_classifier(predict_arguments, cli, renet_workdir, classifier):
    result = cli(
        "predict", "--support=examples", "photos", "--model", renet_workdir, "--classifier", classifier, "--json"
    ).json
    assert np.mean(get_field(result, "label") == np.repeat(SPECIAL_CLASS_NAMES, 2)) > 0.8


def test_csv_escapes_formulas(predict_arguments, cli):
    rows = list(csv.DictReader(io.StringIO(cli(*predict_arguments, "--csv").out)))
    assert [row["label"] for row in rows[::2]] == ["'=1+1", *SPECIAL_CLASS_NAMES[1:]]


def test_unreadable_query_is_skipped_but_unreadable_support_image_is_an_error(predict_arguments, cli, tmp_path):
    expected = cli(*predict_arguments, "--json").json["predictions"]
    (tmp_path / "photos" / "broken.jpg").write_text("not an image")
    outcome = cli(*predict_arguments, "missing.png", "--json")
    assert outcome.json["predictions"] == expected
    assert "broken.jpg" in outcome.err
    assert outcome.json["unreadable"] == ["photos/broken.jpg", "missing.png"]
    shutil.copy(tmp_path / "photos" / "broken.jpg", tmp_path / "examples" / "tea")
    cli(*predict_arguments).assert_error("examples/tea/broken.jpg")


def test_copying_never_overwrites_and_is_idempotent(predict_arguments, cli, tmp_path):
    write_class_images(tmp_path / "photos" / "sorted" / "tea", make_pattern_images(0, 1))
    before = read_directory_contents(tmp_path)
    assert cli(*predict_arguments, "--copy-to=photos/sorted").status == 0
    after = read_directory_contents(tmp_path)
    assert before.items() <= after.items()
    assert len(after) == len(before) + 6 + 1  # the copies and the manifest
    assert after[tmp_path / "photos/sorted/tea/0 (2).png"] == before[tmp_path / "photos/day2/0.png"]
    assert cli(*predict_arguments, "--copy-to=photos/sorted").status == 0
    assert read_directory_contents(tmp_path) == after


def test_sheet_and_saved_classifier_are_written(predict_arguments, cli, tmp_path):
    (tmp_path / "photos/day0/0.png").rename(tmp_path / os.fsdecode(b"photos/day0/\xff.png"))
    expected = cli(*predict_arguments, "--json", "--sheet=sheet.png", "--save=saved").json
    assert Image.open("sheet.png").width > 500
    assert cli("predict", "--support=saved", "photos", "--json").json == expected
    assert cli("predict", "--model=saved", "photos", "--json").json == expected
    cli(*predict_arguments, "--sheet=photos/day1/0.png").assert_error("overwritten")


def test_invalid_inputs_are_rejected(predict_arguments, cli, tmp_path):
    (tmp_path / "empty").mkdir()
    cli(*predict_arguments[:-1], "empty").assert_error("no images")
    cli(*predict_arguments, "--support=empty").assert_error("at least 2")
    cli(*predict_arguments, "--support=exmaples").assert_error("exmaples")
    cli("predict", "photos").assert_error("--support")
    cli("predict", "--support=photos/day0/0.png", "photos").assert_error("not a classifier")


def test_out_of_distribution_queries_are_unsure(tiny_model_directory):
    model = fsljax.load(tiny_model_directory)

    def measure_unsure_rates(first_label):
        images = np.stack([make_pattern_images(label, 8) for label in range(first_label, first_label + 10)])
        estimator = fsljax.FewShotClassifier(model).fit(images[:5, :4].reshape(-1, 16, 16, 3), np.arange(5).repeat(4))
        return [estimator.unsure(queries.reshape(-1, 16, 16, 3)).mean() for queries in (images[:5, 4:], images[5:, 4:])]

    # With only five unknown classes, rounding in training can move the rate anywhere from 0 to 1, so average 20 tasks.
    rates = [measure_unsure_rates(first_label) for first_label in range(60, 260, 10)]
    in_distribution_rate, out_of_distribution_rate = np.mean(rates, axis=0)
    assert in_distribution_rate < 0.1
    assert out_of_distribution_rate > 0.3


def test_estimator_follows_scikit_learn_conventions(tiny_model_directory, tmp_path):
    X = np.concatenate([make_pattern_images(label, 4, noise=250) for label in range(3)])
    y = np.repeat([7, 3, 5], 4)
    estimator = fsljax.FewShotClassifier(fsljax.load(tiny_model_directory), "ridge_regression")
    assert is_classifier(estimator)
    assert clone(estimator).get_params()["classifier"] == "ridge_regression"
    with pytest.raises(NotFittedError):
        estimator.predict(X)
    assert estimator.fit(X, y).classes_.tolist() == [3, 5, 7]

    # The correction for the held-out image adds under 0.04 at four images per class.
    assert -1e-9 < estimator.leave_one_out_ - cross_val_score(estimator, X, y, cv=4).mean() < 0.04
    default = clone(estimator).set_params(classifier="tuned")
    assert -1e-9 < default.fit(X, y).leave_one_out_ - cross_val_score(default, X, y, cv=LeaveOneOut()).mean() < 0.04

    estimator.save(tmp_path / "saved")
    expected = estimator.predict_proba(X)
    for restored in (fsljax.FewShotClassifier.load(tmp_path / "saved"), pickle.loads(pickle.dumps(estimator))):
        np.testing.assert_array_equal(restored.predict_proba([Image.fromarray(image) for image in X]), expected)
        assert restored.predict(X).dtype == y.dtype
    np.testing.assert_allclose(estimator.predict_proba(X[5:6]), expected[5:6], atol=1e-6)

    with pytest.raises(ValueError, match="one label per image"):
        estimator.fit(X, y[1:])
    with pytest.raises(ValueError, match="Wrap it"):
        estimator.predict(X[0])


def test_large_support_set_is_cross_validated_in_ten_folds(tiny_model_directory):
    X = np.concatenate([make_pattern_images(label, 160) for label in range(2)])
    y = np.repeat(["a", "b"], 160)
    estimate = fsljax.FewShotClassifier(tiny_model_directory).fit(X, y).estimate_
    assert (estimate["method"], estimate["accuracy"]) == ("10-fold", 100)
    assert 300 < estimate["examples"] <= 320


def test_embed_writes_paths_and_features(predict_arguments, cli, tiny_model_directory):
    assert cli("embed", "--model", tiny_model_directory, "photos", "--out=features.npz").status == 0
    arrays = np.load("features.npz")
    assert arrays["paths"][0] == "photos/day0/0.png"
    np.testing.assert_array_equal(arrays["features"], fsljax.load(tiny_model_directory).embed(arrays["paths"]))


@pytest.mark.parametrize(
    "fixture_name", ["tiny_model_directory", pytest.param("renet_workdir", marks=pytest.mark.slow)]
)
def test_exported_embedder_runs_without_fsljax_at_any_batch_size(request, fixture_name, cli, tmp_path):
    model_directory = request.getfixturevalue(fixture_name)
    model = fsljax.load(model_directory)
    images = make_pattern_images(0, 3, model.get_encoder(model.embedding_kind).preprocessing.resize)
    assert cli("export", "--model", model_directory, "--out", tmp_path / "embedder").status == 0
    np.save(tmp_path / "input.npy", images)
    script = """import sys; sys.modules["fsljax"] = None
import jax, numpy as np
program = jax.export.deserialize(bytearray(open("embedder", "rb").read()))
images = np.load("input.npy")
np.save("output.npy", np.concatenate([program.call(images[:1]), program.call(images[1:])]))"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "output.npy"), model.embed(images), atol=1e-4)


def test_unsure_images_are_copied_into_a_separate_directory(predict_arguments, cli, tmp_path, monkeypatch):
    def flag_first_query(probabilities, *_):
        return np.where(np.arange(len(probabilities)) == 0, "stranger", "")

    monkeypatch.setattr(unsure, "compute_unsure_reasons", flag_first_query)
    assert get_field(cli(*predict_arguments, "--copy-to=sorted", "--json").json, "unsure")[:2] == [True, False]
    assert (tmp_path / "sorted/_unsure/0.png").read_bytes() == (tmp_path / "photos/day0/0.png").read_bytes()
    assert os.listdir(tmp_path / "sorted" / SPECIAL_CLASS_NAMES[0]) == ["1.png"]
    cli(*predict_arguments, "--support=sorted").assert_error("unreviewed predictions", "--reviewed")
    cli("score", *predict_arguments[1:-1], "sorted").assert_error("unreviewed predictions")
    scores = cli(*predict_arguments, "--support=sorted", "--reviewed", "--json").json["predictions"][0]["scores"]
    assert list(scores) == SPECIAL_CLASS_NAMES


@pytest.mark.parametrize("query_pattern", ["examples/new", "examples/new/*"])
def test_query_and_copy_directories_inside_the_support_are_not_classes(predict_arguments, cli, tmp_path, query_pattern):
    write_class_images(tmp_path / "examples/new", make_distinct_images(51, 2))
    for copy_arguments in (["--copy-to=examples/done"], ["--copy-to=examples/done"], []):
        result = cli(*predict_arguments[:-1], *glob.glob(query_pattern), *copy_arguments, "--json").json
        assert get_field(result, "label") == [SPECIAL_CLASS_NAMES[1]] * 2
        assert [list(scores) for scores in get_field(result, "scores")] == [SPECIAL_CLASS_NAMES] * 2


def test_files_are_written_even_if_printing_fails(predict_arguments, cli, tmp_path, monkeypatch):
    def raise_os_error(*_):
        raise OSError("stdout is closed")

    monkeypatch.setattr(printing, "print_table", raise_os_error)
    cli(*predict_arguments, "--copy-to=sorted", "--save=saved", "--sheet=sheet.png").assert_error("stdout is closed")
    assert len(list(tmp_path.glob("sorted/*/*"))) == 6
    assert os.path.exists("saved") and os.path.exists("sheet.png")


@pytest.mark.slow
def test_saving_needs_no_queries_and_never_overwrites_a_model(predict_arguments, cli, tmp_path, trained_workdir):
    run_directory = shutil.copytree(trained_workdir, tmp_path / "run")
    before = read_directory_contents(tmp_path)
    for name in ("fsljax.safetensors", "config.json", "curves.png"):
        cli(*predict_arguments, "--save", run_directory / name).assert_error(name)
    for command in (["export"], ["embed", "photos"]):
        cli(*command, "--model", run_directory, "--out", run_directory / "fsljax.safetensors").assert_error("destroy")
    cli(*predict_arguments[:-1]).assert_error("--save")
    assert read_directory_contents(tmp_path) == before
    for _ in range(2):  # an earlier classifier is replaced
        assert cli(*predict_arguments[:-1], "--save=saved").status == 0
    cli("export", "--model=saved", "--out=saved").assert_error("destroy")


def test_balanced_transductive_classifier_has_no_estimate_and_logs_its_assumption(predict_arguments, cli):
    outcome = cli(*predict_arguments, "--classifier=pt_map_balanced", "--json")
    assert outcome.json["leave_one_out"] is None
    assert "equally many" in outcome.err
    assert "accuracy" not in outcome.err


def test_sheet_shows_every_image_and_is_not_a_query(predict_arguments, cli, tmp_path, monkeypatch):
    drawn_paths = []
    draw_page = contact_sheet.draw_page

    def record_and_draw_page(predictions):
        drawn_paths.extend(prediction.path for prediction in predictions)
        return draw_page(predictions)

    monkeypatch.setattr(contact_sheet, "draw_page", record_and_draw_page)
    for images_per_page, page_count in ((2, 3), (4, 2)):
        monkeypatch.setattr(contact_sheet, "IMAGES_PER_PAGE", images_per_page)
        drawn_paths.clear()
        query_paths = get_field(cli(*predict_arguments, "--sheet=photos/sheet.png", "--json").json, "path")
        assert sorted(drawn_paths) == query_paths and len(query_paths) == 6
        assert len(glob.glob("photos/sheet*")) == page_count
    assert cli(*predict_arguments[:-1], *glob.glob("photos/day*"), "--sheet=all.pdf").status == 0
    assert len(PdfParser("all.pdf").pages) == 2
    assert contact_sheet.is_sheet(tmp_path / "all.pdf")
    shutil.copy("photos/day0/0.png", "existing-2.png")
    cli(*predict_arguments, "--sheet=existing.png").assert_error("existing-2.png")


def test_long_caption_fits_the_thumbnail_and_keeps_its_end():
    label = "Wide Mountain Woodpecker " * 9 + "(female)"
    lines = contact_sheet.make_caption(Prediction("W" * 99, [label], np.array([0.5]), "tie"), label)
    assert max(font.getlength(line) for line, font in lines) < 165
    assert "".join(line for line, _ in lines).count("(female)50% unsure") == 1


@pytest.mark.parametrize("missing_value", [None, float("nan")])
def test_missing_labels_and_channels_first_images_are_rejected(tiny_model_directory, missing_value):
    estimator = fsljax.FewShotClassifier(tiny_model_directory)
    X = make_pattern_images(0, 4)
    for labels in (["a", "b", missing_value, "a"], np.array([1, 2, missing_value, 1])):
        with pytest.raises(fsljax.UserError, match="indices 2 are missing"):
            estimator.fit(X, labels)
    with pytest.raises(fsljax.UserError, match="channels first"):
        estimator.fit(X, list("abab")).predict(X[0].transpose(2, 0, 1))


def test_duplicate_support_images_do_not_inflate_the_estimate(tiny_model_directory):
    X = np.concatenate([make_pattern_images(label, 4, noise=900) for label in range(3)])
    y = np.repeat([0, 1, 2], 4)
    original = fsljax.FewShotClassifier(tiny_model_directory).fit(X, y)
    duplicated = fsljax.FewShotClassifier(tiny_model_directory).fit(X.repeat(2, axis=0), y.repeat(2))
    assert original.leave_one_out_ == duplicated.leave_one_out_ < 0.9


def test_classifier_adapts_once_for_any_number_of_queries(tiny_model_directory, monkeypatch):
    X = np.concatenate([make_pattern_images(label, 1) for label in range(3)])
    y = [0, 1, 2]
    calls = []
    adapt = Classifier.adapt

    def record_and_adapt(*arguments):
        calls.append(arguments)
        return adapt(*arguments)

    monkeypatch.setattr(Classifier, "adapt", record_and_adapt)
    estimator = fsljax.FewShotClassifier(tiny_model_directory, "logistic_regression").fit(X, y)
    for label in y:
        assert estimator.score(make_pattern_images(label, 70), [label] * 70) > 0.9
    assert len(calls) == 1


def test_hyperparameters_and_features_are_saved_with_the_classifier(predict_arguments, cli):
    expected = cli(
        *predict_arguments, "--classifier=ridge_regression:penalty=30", "--features=tuned", "--save=saved", "--json"
    ).json
    assert cli("predict", "--support=saved", "photos", "--json").json == expected
    assert cli(*predict_arguments, "--classifier=ridge_regression:penalty=30", "--json").json != expected
    assert cli(*predict_arguments, "--classifier=ridge_regression", "--features=tuned", "--json").json != expected
    cli("predict", "--support=saved", "photos", "--features=pooled").assert_error("--features")
