"""The default classifier and its accuracy estimate on support sets with unequal classes and near duplicates."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.metrics import balanced_accuracy_score, recall_score

import fsljax
from fsljax.classifiers import CLASSIFIERS
from fsljax.classifiers.debiased_ridge import compute_offsets
from fsljax.prediction import classifier_file, metrics
from fsljax.prediction.cache import EncodedFiles
from fsljax.prediction.duplicates import group_duplicates
from fsljax.prediction.estimate import estimate_accuracy, format_estimate, scale_separation
from fsljax.prediction.predictor import Predictor
from fsljax.prediction.support_set import SupportSet

DIMENSION = 64


@pytest.fixture(scope="module")
def model(pretrained_directory):
    return fsljax.load(pretrained_directory)


def sample_features(seed, counts, separation=0.45, query_count=40):
    """Samples Gaussian classes about a common direction. Returns the support, its labels, the queries and theirs."""
    rng = np.random.default_rng(seed)
    means = 2 + separation * rng.normal(size=(len(counts), DIMENSION))
    samples = (means[:, None] + rng.normal(size=(len(counts), 100 + query_count, DIMENSION))).astype(np.float32)
    support = np.concatenate([rows[:count] for rows, count in zip(samples, counts, strict=True)])
    labels = np.arange(len(counts))
    return support, labels.repeat(counts), samples[:, 100:].reshape(-1, DIMENSION), labels.repeat(query_count)


def add_duplicates(features, labels, copy_count=3):
    copies = features.repeat(copy_count, axis=0)
    copies += np.random.default_rng(0).normal(0, 0.2, copies.shape).astype(np.float32)
    return np.concatenate([features, copies]), np.concatenate([labels, labels.repeat(copy_count)])


def measure_accuracy(model, counts, classifier="tuned", seed_count=12):
    """Returns the mean true accuracy and the mean estimate."""
    results = []
    for seed in range(seed_count):
        support, labels, queries, expected = sample_features(seed, counts)
        predictor = Predictor.fit(model, SupportSet.from_features(support, labels), classifier)
        accuracy = 100 * balanced_accuracy_score(expected, predictor.predict(queries).labels)
        results.append([accuracy, predictor.cv_score["accuracy"] if predictor.cv_score else np.nan])
    return np.mean(results, axis=0)


@pytest.mark.parametrize(
    ("way", "classifier"), [(2, "tuned"), (5, "tuned"), pytest.param(2, "smoothed_ridge", marks=pytest.mark.slow)]
)
def test_adding_images_to_one_class_does_not_lower_balanced_accuracy(model, way, classifier):
    accuracies = {count: measure_accuracy(model, [count] + [1] * (way - 1), classifier)[0] for count in (1, 3, 30)}
    assert accuracies[1] - 1 < accuracies[3] < accuracies[30] + 1
    assert accuracies[30] > accuracies[1]


def test_large_compact_class_does_not_make_the_others_out_of_distribution(model):
    support, labels, queries, expected = sample_features(0, [30, 1, 1, 1], separation=0.8)
    support[:30] = (support[:30] + support[:30].mean(axis=0)) / 2
    reasons = Predictor.fit(model, SupportSet.from_features(support, labels)).predict(queries[expected > 0]).reasons
    assert np.mean(reasons == "stranger") < 0.1


def test_named_classifiers_and_equal_class_sizes_are_not_debiased(model):
    support, labels, queries, _ = sample_features(0, [6, 2])
    for name, rows, expected in (("prototype", slice(None), "prototype"), ("tuned", slice(4, None), "centred_ridge")):
        predictor = Predictor.fit(model, SupportSet.from_features(support[rows], labels[rows]), name)
        logits = CLASSIFIERS[expected](support[rows], np.eye(2)[labels[rows]], queries)
        assert (predictor.predict(queries).labels == logits.argmax(axis=1)).all()


def test_debiased_ridge_is_weighted_ridge_regression_with_other_biases():
    support, labels, queries, _ = sample_features(1, [9, 2, 1])
    support, queries = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (support, queries))
    weights = stats.hmean([9, 2, 1]) / np.bincount(labels)[labels]
    variance = np.cov(support.T, aweights=weights, ddof=0).trace()
    expected = Ridge(0.3 * variance).fit(support, np.eye(3)[labels], weights).predict(queries)
    offsets = CLASSIFIERS["debiased_ridge"](support, np.eye(3)[labels], queries) - expected
    assert np.ptp(offsets, axis=0).max() < 1e-4 and offsets[0, 0] < offsets[0, 1] < offsets[0, 2]


def test_offsets_centre_the_boundaries_of_a_regression_on_orthogonal_class_means():
    signal = 0.3
    noise = np.array([0.05, 0.9, 0.4, 0.9])
    true_means = np.sqrt(signal) * np.eye(4, 8)
    scores = Ridge(1e-9).fit(true_means + np.sqrt(noise)[:, None] * np.eye(4, 8, 4), np.eye(4)).predict(true_means)
    scores -= np.asarray(compute_offsets(signal, noise))
    margins = scores.diagonal()[:, None] - scores  # of a query of the row's class over the column's
    np.testing.assert_allclose((margins - margins.T).sum(axis=1), 0, atol=1e-5)


@pytest.mark.parametrize(("counts", "tolerance"), [([2] * 5, 10), ([3] * 5, 6), ([20, 3, 3, 3, 3], 6)])
def test_estimate_is_close_to_the_true_balanced_accuracy(model, counts, tolerance):
    accuracy, estimate = measure_accuracy(model, counts, seed_count=30)
    assert 60 < accuracy < 95 and abs(estimate - accuracy) < tolerance


def test_other_classifiers_hold_out_an_image_of_every_class_at_once(model):
    accuracy, estimate = measure_accuracy(model, [2, 2], "ridge_regression", seed_count=40)
    assert abs(estimate - accuracy) < 12


def test_estimate_is_the_mean_recall_and_lists_unevaluated_classes():
    labels = np.repeat([0, 2], 501)
    predicted = np.where(np.arange(1002) % 501 < 400, labels, 2 - labels)
    estimate = estimate_accuracy(predicted == labels, labels, ["a", "b", "c"], "leave-one-out")
    interval = stats.binomtest(798, 1000).proportion_ci(method="wilson")
    assert estimate["interval"] == pytest.approx([200 / 3 * interval.low, 200 / 3 * interval.high + 100 / 3], abs=0.1)
    assert estimate["unevaluated_classes"] == ["b"]
    assert "at most one distinct support image: b" in format_estimate(estimate)
    imbalanced_estimate = estimate_accuracy((predicted == labels)[:600], labels[:600], list("abc"), "")
    expected = 100 * recall_score(labels[:600], predicted[:600], average="macro")
    assert imbalanced_estimate["accuracy"] == pytest.approx(expected, abs=0.1)


def test_stored_estimate_without_an_interval_is_formatted():
    message = format_estimate({"method": "leave-one-out", "accuracy": 75.0, "examples": 8})
    assert "75%, from 8 held-out" in message and "interval" not in message


@pytest.mark.parametrize("way", [2, 20])
def test_scaling_the_separation_matches_a_simulation(way):
    noise = np.random.default_rng(0).normal(size=(100_000, way))
    before, after = (np.mean(noise[:, 0] + separation > noise[:, 1:].max(axis=1)) for separation in (1.0, 1.5))
    assert scale_separation(before, way, 1.5) == pytest.approx(after, abs=0.007)
    assert [scale_separation(accuracy, way, 1.5) for accuracy in (0.01, 1)] == [0.01, 1]


@given(st.integers(0, 1000), st.lists(st.integers(1, 6), min_size=2, max_size=4), st.sampled_from([0.2, 1.0, 3.0]))
def test_duplicates_are_grouped_and_distinct_images_are_not(seed, counts, separation):
    support, labels, *_ = sample_features(seed, counts, separation)
    assert group_duplicates(support, labels).tolist() == list(range(len(labels)))
    medoids = group_duplicates(*add_duplicates(support, labels))
    assert len(set(medoids)) == len(labels)
    assert (medoids[len(labels) :] == medoids[: len(labels)].repeat(3)).all()


def test_compact_class_with_an_outlier_is_not_grouped_as_duplicates():
    support, *_ = sample_features(0, [6, 6, 1], separation=3.0)
    assert len(set(group_duplicates(support, np.repeat([0, 1], [6, 7])))) == 13


def test_bursts_change_neither_the_estimate_nor_the_confidence(model):
    support, labels, queries, _ = sample_features(2, [3] * 5, separation=0.2)
    single = Predictor.fit(model, SupportSet.from_features(support, labels))
    burst = Predictor.fit(model, SupportSet.from_features(*add_duplicates(support, labels)))
    assert burst.cv_score == single.cv_score and burst.cv_score["accuracy"] < 60
    np.testing.assert_allclose(burst.predict(queries).probabilities, single.predict(queries).probabilities, atol=1e-4)


def test_every_frame_of_a_mislabelled_burst_is_reported(model):
    support, labels, *_ = sample_features(3, [6, 6], separation=2.0)
    labels[0] = 1
    predictor = Predictor.fit(model, SupportSet.from_features(*add_duplicates(support, labels)))
    assert predictor.suspected_label_errors == dict.fromkeys([0, 12, 13, 14], 0)


def test_check_set_excludes_near_duplicates(model):
    support, labels, queries, query_labels = sample_features(4, [3, 1], query_count=5)
    # The check set is the queries, and a near duplicate of each support image and of the first query.
    originals = np.concatenate([support, queries[:1]])
    rows, row_labels = add_duplicates(originals, np.append(labels, 0), copy_count=1)
    check_features = np.concatenate([queries, rows[len(originals) :]])
    check_labels = np.concatenate([query_labels, row_labels[len(originals) :]])
    true_labels = {str(index): str(label) for index, label in enumerate(check_labels)}
    encoded = EncodedFiles(list(true_labels), check_features, list(true_labels), {})

    predictor = Predictor.fit(model, SupportSet.from_features(support, labels))
    indices, excluded_counts = metrics.select_unseen_images(predictor, encoded, true_labels)
    assert indices == list(range(10))
    assert excluded_counts == {"examples": 4, "copies": 1}


@pytest.mark.parametrize("debiased", [False, True])
def test_saved_classifier_keeps_its_labels(model, tmp_path, debiased):
    support, labels, queries, _ = sample_features(5, [20, 1])
    fitted = Predictor.fit(model, SupportSet.from_features(support, labels))
    fitted = Predictor(model, "tuned", fitted.support, fitted.calibration, debiased=debiased)
    classifier_file.save_classifier(fitted, tmp_path / "saved")
    loaded = classifier_file.load_classifier(tmp_path / "saved")
    np.testing.assert_array_equal(loaded.predict(queries).probabilities, fitted.predict(queries).probabilities)
    assert loaded.cv_score == fitted.cv_score
    assert loaded.refit(loaded.support).debiased
