"""A classifier's diagnostics: check set metrics, unsure predictions, suspected label errors and suggestions."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from samples import SPECIAL_CLASS_NAMES, make_distinct_images, make_pattern_images, write_class_images
from scipy import stats
from sklearn import metrics as sklearn_metrics

import fsljax
from fsljax.prediction import metrics, unsure
from fsljax.prediction.results import Prediction
from fsljax.prediction.suggest import suggest_queries

RNG = np.random.RandomState(0)


@pytest.fixture
def score_command(predict_arguments, tmp_path):
    """Writes a check set of four images per class, and one image of the first class that is labelled as the last."""
    for label, name in enumerate(SPECIAL_CLASS_NAMES):
        write_class_images(tmp_path / "check" / name, make_distinct_images(50 + label, 10)[6:])
    write_class_images(tmp_path / "check" / "tea", make_distinct_images(50, 11)[10:], "wrong.png")
    return ["score", *predict_arguments[1:-1]]


def test_metrics_match_scikit_learn_and_scipy():
    true_labels = RNG.choice(list("abc"), 50)
    probabilities = RNG.dirichlet(np.ones(4), 50)
    predictions = [Prediction(str(index), list("abcd"), row, "") for index, row in enumerate(probabilities)]
    predicted_labels = [prediction.label for prediction in predictions]
    result = metrics.score_predictions(predictions, {str(index): label for index, label in enumerate(true_labels)})

    precision, recall, _, counts = sklearn_metrics.precision_recall_fscore_support(
        true_labels, predicted_labels, zero_division=np.nan
    )
    rows = [[np.nan if value is None else value for value in row.values()] for row in result["classes"].values()]
    np.testing.assert_allclose(rows, np.transpose([counts, 100 * precision, 100 * recall]))
    assert result["confusion"] == sklearn_metrics.confusion_matrix(true_labels, predicted_labels).tolist()
    interval = stats.binomtest(50 - len(result["mistakes"]), 50).proportion_ci(method="wilson")
    assert result["interval"] == pytest.approx([100 * interval.low, 100 * interval.high])


def test_score_excludes_support_images_duplicates_and_unknown_classes(score_command, cli, tmp_path):
    expected = cli(
        *score_command, "check", "--json", "--save=saved", "--confusion=matrix.png", "--sheet=wrong.png"
    ).json
    assert expected["accuracy"] == pytest.approx(100 * 12 / 13)
    assert Image.open("matrix.png").width > 300
    mistakes = [(mistake["path"], mistake["label"]) for mistake in expected["mistakes"]]
    assert mistakes == [("check/tea/wrong.png", SPECIAL_CLASS_NAMES[0])]

    shutil.copy("examples/tea/0.png", "check/tea/same bytes.png")
    Image.open("examples/tea/0.png").save("check/tea/same pixels.bmp")
    shutil.copy("check/tea/1.png", "check/tea/duplicate.png")
    write_class_images(tmp_path / "check" / "coffee", make_pattern_images(7, 2))
    (tmp_path / "check/tea").rename("check/Tea")
    for command in (score_command, ["score", "--support=saved"]):
        result = cli(*command, "check", "--json").json
        assert (result["accuracy"], result["confusion"]) == (expected["accuracy"], expected["confusion"])
        assert result["left_out"] == {"examples": 2, "copies": 1}
        assert result["strangers"]["count"] == 2
    output = cli(*score_command, "check").out
    assert "92.3% of 13" in output and "wrong.png" in output
    assert "2 image(s) that are support images" in output


def test_score_reads_only_the_given_label_list(score_command, cli, tmp_path):
    (tmp_path / "train.csv").write_text("file,label\ncheck/tea/wrong.png,tea\n")
    (tmp_path / "test.csv").write_text("Label;File\n\nTEA;check/tea/0.png\nTEA;check/tea/1.png\n")
    result = cli(*score_command, "test.csv", "--json").json
    assert (result["accuracy"], result["count"]) == (100, 2)
    assert result["interval"][0] < 40


def test_score_rejects_invalid_inputs(score_command, cli):
    cli(*score_command, "examples").assert_error("also a support image")
    cli(*score_command, "photos").assert_error("day0", "Use the same names")
    cli(*score_command, "photos/day0").assert_error("holds no labels")
    cli(*score_command, "nonexistent").assert_error("nonexistent")
    cli(*score_command, "check", "--confusion=check/tea/0.png").assert_error("overwritten")
    cli(*score_command, "check", "--unsure=2").assert_error("from 0")


def test_label_error_is_reported(predict_arguments, cli, tmp_path):
    write_class_images(tmp_path / "examples" / "tea", make_distinct_images(52, 9)[4:], "more{}.png")
    assert cli(*predict_arguments, "--json").json["mislabelled"] == []
    write_class_images(tmp_path / "examples" / "tea", make_distinct_images(50, 11)[10:], "wrong.png")
    outcome = cli(*predict_arguments, "--json")
    assert outcome.json["mislabelled"] == [{"path": "examples/tea/wrong.png", "label": SPECIAL_CLASS_NAMES[0]}]
    assert "wrong.png" in outcome.err


def test_unsure_gives_a_reason_and_its_rate_increases_with_the_level():
    rng = np.random.RandomState(1)
    true_means = 1 + np.eye(40)[:4] * 3
    labels = np.arange(300) % 3
    support = true_means[labels] + rng.normal(0, 0.9, (300, 40))
    queries = true_means[np.arange(3000) % 3] + rng.normal(0, 0.9, (3000, 40))
    confident_probabilities = np.tile([0.9, 0.1, 0], (3000, 1))
    support_similarities = unsure.compute_leave_one_out_similarities(support, labels)
    statistics = unsure.compute_similarity_statistics(support_similarities, labels)
    class_means = unsure.compute_class_means(support, labels)

    def compute_reasons(features, probabilities, level):
        similarities = unsure.compute_similarities(class_means, features).max(axis=1)
        return unsure.compute_unsure_reasons(probabilities, similarities, statistics, level)

    rates = [np.mean(compute_reasons(queries, confident_probabilities, level) != "") for level in (0, 0.1, 0.3, 0.6)]
    assert rates[0] == 0 < rates[1] < 0.06
    assert rates == sorted(rates)
    assert set(compute_reasons(queries - 2, confident_probabilities, 0.1)) == {"stranger"}
    close_probabilities = np.array([[0.5, 0.05, 0.45], [0.3, 0.45, 0.25]])
    assert compute_reasons(true_means[:2], close_probabilities, 0.1).tolist() == ["tie", ""]
    assert compute_reasons(true_means[:1], np.array([[1, 1e-20, 0]]), 1).tolist() == ["tie"]


def test_unsure_level_is_saved_and_can_be_overridden(predict_arguments, cli):
    def get_reasons(*arguments):
        return {prediction["reason"] for prediction in cli(*arguments, "--json").json["predictions"]}

    assert None not in get_reasons(*predict_arguments, "--unsure=1", "--save=saved")
    assert None not in get_reasons("predict", "--support=saved", "photos")
    assert get_reasons("predict", "--support=saved", "photos", "--unsure=0") == {None}


@pytest.mark.parametrize("labelled_count", [0, 3])
def test_suggestions_match_brute_force_greedy_selection(labelled_count):
    features = RNG.normal(size=(labelled_count + 30, 6))
    labelled, unlabelled = np.split(features, [labelled_count])
    vectors = unsure.l2_normalize(features)
    vectors = unsure.l2_normalize(vectors - vectors.mean(axis=0))
    similarities = vectors[labelled_count:] @ vectors.T
    candidates = list(range(labelled_count, len(features)))
    selected = list(range(labelled_count))
    for index in suggest_queries(labelled, unlabelled, 8):
        coverages = [similarities[:, [*selected, candidate]].max(axis=1).sum() for candidate in candidates]
        assert coverages[index] == pytest.approx(max(coverages))
        selected.append(labelled_count + index)
    assert len(set(selected)) == labelled_count + 8

    # No duplicate of a labelled or a selected image is suggested.
    indices = suggest_queries(labelled, np.concatenate([features, features]), 100)
    assert sorted(index % len(features) for index in indices) == candidates


def test_class_without_support_images_is_suggested_first(predict_arguments, cli, tmp_path):
    write_class_images(tmp_path / "photos" / "new", make_distinct_images(9, 5))
    suggested = cli(*predict_arguments, "--suggest=2", "--json").json["suggested"]
    assert len(suggested) == 2 and suggested[0].startswith("photos/new/")
    assert suggested[0] in cli(*predict_arguments, "--suggest=2", "--csv").err
    cli(*predict_arguments, "--suggest=0").assert_error("from 1")


def test_classify_after_partial_fit_matches_fit(tiny_model_directory):
    X = np.concatenate([make_pattern_images(label, 3, noise=200) for label in range(3)])
    y = np.repeat(["c", "a", "b"], 3)
    expected = fsljax.FewShotClassifier(tiny_model_directory).fit(X, y)
    incremental = fsljax.FewShotClassifier(tiny_model_directory)
    for batch in (slice(0, 5), slice(5, 6), slice(6, None)):
        incremental = incremental.partial_fit(X[batch], y[batch])
    predictions = incremental.classify(X)
    np.testing.assert_allclose(predictions.probabilities, expected.predict_proba(X), atol=1e-5)
    np.testing.assert_array_equal(predictions.labels, expected.predict(X))
    np.testing.assert_array_equal(predictions.unsure, expected.unsure(X))
    with pytest.raises(fsljax.UserError, match="labels of the same type"):
        incremental.partial_fit(X[:1], [3])


@pytest.mark.slow
def test_exported_classifier_runs_without_fsljax(
    tiny_model_directory, renet_workdir, pretrained_directory, cli, tmp_path
):
    X = np.concatenate([make_pattern_images(label, 2, noise=200) for label in range(3)])
    y = np.repeat(['a "b"', "café", "x/y"], 2)
    cases = [(tiny_model_directory, "tuned"), (renet_workdir, "attention"), (pretrained_directory, "tuned")]
    expected = []
    for index, (model, classifier) in enumerate(cases):
        estimator = fsljax.FewShotClassifier(model, classifier, precision="float32").fit(X, y)
        estimator.save(tmp_path / "saved")
        assert "caf" in cli("export", "--model", tmp_path / "saved", "--out", tmp_path / str(index)).out
        predictor = estimator.predictor_
        image_size = predictor.model.get_encoder(predictor.resolved.features).preprocessing.resize
        queries = make_pattern_images(1, 3, image_size, noise=400)
        np.save(tmp_path / f"{index}.npy", queries)
        expected.append(estimator.predict_proba(queries))

    script = """import sys; sys.modules["fsljax"] = None
import jax, json, numpy as np
results = []
for name in "012":
    program = jax.export.deserialize(bytearray(open(name, "rb").read()))
    results.append([json.loads(program.fun_name), program.call(np.load(f"{name}.npy")).tolist()])
print(json.dumps(results))"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    class_lists, probabilities = zip(*json.loads(output), strict=True)
    np.testing.assert_allclose(probabilities, expected, atol=1e-3)
    assert list(class_lists) == [sorted(set(y))] * 3

    fsljax.FewShotClassifier(tiny_model_directory, "smoothed_ridge").fit(X, y).save(tmp_path / "saved")
    cli("export", "--model", tmp_path / "saved", "--out", tmp_path / "rejected").assert_error("transductive")
