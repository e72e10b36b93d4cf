"""Contract tests for all built-in classifiers, and a comparison of each with a reference in feature space."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import entropy
from shapes import call_with_shape_checks
from sklearn.linear_model import LogisticRegression, Ridge

from fsljax.classifiers import CLASSIFIERS
from fsljax.classifiers.calibration import fit_temperature

RNG = np.random.RandomState(0)
INDUCTIVE_CLASSIFIERS = [name for name, classifier in CLASSIFIERS.items() if not classifier.transductive]

SUPPORT_CLASSES = np.array([0, 0, 0, 1, 2, 2, 3])
QUERY_CLASSES = np.arange(24) % 4
LABELS = np.eye(4, dtype=np.float32)[SUPPORT_CLASSES]
BALANCED_SAMPLE_WEIGHTS = 7 / 4 / np.bincount(SUPPORT_CLASSES)[SUPPORT_CLASSES]
CLASS_CENTRES = RNG.normal(size=(4, 50))


def l2_normalize(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def sample_features(classes):
    noise = RNG.normal(size=(len(classes), 50))
    return l2_normalize(1 + CLASS_CENTRES[classes] + 1.2 * noise).astype(np.float32)


def compute_class_means(weights, features):
    return weights.T @ features / weights.sum(axis=0)[:, None]


SUPPORT = sample_features(SUPPORT_CLASSES)
QUERIES = sample_features(QUERY_CLASSES)

SUPPORT_MEAN = np.mean([SUPPORT[label == SUPPORT_CLASSES].mean(axis=0) for label in range(4)], axis=0)
CENTRED_SUPPORT = l2_normalize(SUPPORT - SUPPORT_MEAN)
CENTRED_QUERIES = l2_normalize(QUERIES - SUPPORT_MEAN)

EPISODE_MEAN = np.vstack([SUPPORT, QUERIES]).mean(axis=0)
EPISODE_CENTRED_SUPPORT = l2_normalize(SUPPORT - EPISODE_MEAN)
EPISODE_CENTRED_QUERIES = l2_normalize(QUERIES - EPISODE_MEAN)


def compute_logits(name, support=SUPPORT, labels=LABELS, queries=QUERIES, **hyperparameters):
    return np.asarray(CLASSIFIERS[name].with_settings(hyperparameters)(support, labels, queries))


@pytest.mark.parametrize("name", CLASSIFIERS)
class TestContract:
    def test_separates_classes_of_different_sizes(self, name):
        assert (compute_logits(name).argmax(axis=1) == QUERY_CLASSES).mean() > 0.85

    def test_is_permutation_equivariant(self, name):
        support_order = RNG.permutation(7)
        class_order = RNG.permutation(4)
        query_order = RNG.permutation(24)
        labels = LABELS[support_order][:, class_order]
        actual = compute_logits(name, SUPPORT[support_order], labels, QUERIES[query_order])
        np.testing.assert_allclose(actual, compute_logits(name)[query_order][:, class_order], atol=2e-3)

    def test_episodes_are_independent_under_vmap(self, name):
        support = np.stack([SUPPORT, CENTRED_SUPPORT])
        queries = np.stack([QUERIES, -CENTRED_QUERIES])
        logits = jax.vmap(CLASSIFIERS[name], (0, None, 0))(support, LABELS, queries)
        np.testing.assert_allclose(logits[0], compute_logits(name), atol=2e-3)

    def test_shapes_match_annotations(self, name):
        classifier = CLASSIFIERS[name]

        def classify_with_checks(support, labels, queries):
            state = call_with_shape_checks(classifier.fit, support, labels) if classifier.fit else (support, labels)
            return call_with_shape_checks(classifier.logits, *state, queries)

        assert jax.eval_shape(classify_with_checks, SUPPORT, LABELS, QUERIES).shape == (24, 4)

    def test_second_order_gradients_match_finite_differences(self, name):
        step_counts = {key: 3 for key in CLASSIFIERS[name].hyperparameters if key.endswith("steps")}
        classifier = CLASSIFIERS[name].with_settings(step_counts)
        direction = jnp.asarray(l2_normalize(np.roll(SUPPORT, 1, 0) - SUPPORT))

        def compute_loss(t):
            logits = classifier(SUPPORT + t * direction, LABELS, QUERIES)
            return jnp.sin(logits + jnp.eye(4)[QUERY_CLASSES]).sum()

        compute_derivatives = jax.jit(jax.value_and_grad(jax.grad(compute_loss)))
        # A large step may cross a non-smooth point, such as a change of neighbours. Rounding may dominate a small one.
        finite_differences = [
            float((compute_derivatives(step)[0] - compute_derivatives(-step)[0]) / (2 * step)) for step in (4e-3, 2e-4)
        ]
        second_derivative = float(compute_derivatives(0.0)[1])
        assert abs(second_derivative) > 0.01
        assert pytest.approx(second_derivative, rel=0.03) in finite_differences

    def test_degenerate_episodes_give_finite_logits(self, name):
        for value in (0, 0.1):
            logits = compute_logits(name, np.full_like(SUPPORT, value), LABELS, np.full_like(QUERIES, value))
            assert np.isfinite(logits).all()
        assert np.isfinite(compute_logits(name, queries=QUERIES[:1])).all()


@pytest.mark.parametrize("name", INDUCTIVE_CLASSIFIERS)
def test_inductive_logits_are_independent_of_other_queries(name):
    np.testing.assert_allclose(compute_logits(name, queries=QUERIES[5:6]), compute_logits(name)[5:6], atol=1e-5)


@pytest.mark.parametrize("name", INDUCTIVE_CLASSIFIERS)
def test_zero_label_row_excludes_the_support_image(name):
    masked_labels = LABELS.copy()
    masked_labels[0] = 0
    expected = compute_logits(name, SUPPORT[1:], LABELS[1:])
    np.testing.assert_allclose(compute_logits(name, labels=masked_labels), expected, atol=1e-3)


@pytest.mark.parametrize("name", INDUCTIVE_CLASSIFIERS)
def test_memory_is_linear_in_the_support_size_and_state_size_is_constant(name):
    def analyze_memory(support_count):
        support = np.zeros((support_count, 16), np.float32)
        labels = np.zeros((support_count, 4), np.float32)
        return jax.jit(CLASSIFIERS[name].adapt).lower(support, labels).compile().memory_analysis()

    small = analyze_memory(500)
    large = analyze_memory(5000)
    assert large.temp_size_in_bytes <= 20 * small.temp_size_in_bytes  # quadratic growth would give a factor of 100
    assert large.output_size_in_bytes == small.output_size_in_bytes


def predict_with_sklearn_ridge(support, queries, penalty):
    return Ridge(penalty).fit(support, LABELS, BALANCED_SAMPLE_WEIGHTS).predict(queries)


def test_centred_ridge_matches_scikit_learn():
    expected = predict_with_sklearn_ridge(CENTRED_SUPPORT, CENTRED_QUERIES, penalty=0.3)
    np.testing.assert_allclose(compute_logits("centred_ridge", 3 * SUPPORT), expected, atol=1e-4)


def test_smoothed_ridge_matches_scikit_learn():
    features = np.vstack([CENTRED_SUPPORT, CENTRED_QUERIES])
    cosines = features @ features.T
    neighbours = [set(np.argsort(-row)[1:6]) for row in cosines]
    smoothed = features
    for _ in range(2):
        updates = np.zeros_like(smoothed)
        for i in range(len(features)):
            for j in neighbours[i]:
                edge_weight = 1 if i in neighbours[j] else 0.1
                updates[i] += edge_weight * max(cosines[i, j], 0) * smoothed[j]
        smoothed = l2_normalize(smoothed + 0.5 * updates)
    inputs = l2_normalize(np.hstack([smoothed, 0.8 * features]))
    expected = predict_with_sklearn_ridge(inputs[:7], inputs[7:], penalty=0.3)
    np.testing.assert_allclose(compute_logits("smoothed_ridge", neighbours=5, penalty=0.3), expected, atol=1e-4)


def test_prototype_matches_reference():
    expected = 1 - cdist(QUERIES, compute_class_means(LABELS, SUPPORT), "cosine")
    np.testing.assert_allclose(compute_logits("prototype", 3 * SUPPORT), expected, atol=1e-6)


@pytest.mark.parametrize("dimension_count", [50, 5], ids=["dual", "primal"])
@pytest.mark.parametrize("penalty", [0.1, 0.5])
def test_ridge_and_logistic_regression_match_scikit_learn(penalty, dimension_count):
    support = l2_normalize(SUPPORT[:, :dimension_count])
    queries = l2_normalize(QUERIES[:, :dimension_count])

    ridge_logits = compute_logits("ridge_regression", support, LABELS, queries, penalty=penalty)
    np.testing.assert_allclose(ridge_logits, predict_with_sklearn_ridge(support, queries, penalty), atol=1e-5)

    logistic_logits = compute_logits("logistic_regression", support, LABELS, queries, penalty=penalty)
    reference = LogisticRegression(C=1 / penalty, class_weight="balanced", tol=1e-9)
    reference.fit(support.astype(float), SUPPORT_CLASSES)
    np.testing.assert_allclose(softmax(logistic_logits, axis=1), reference.predict_proba(queries), atol=1e-3)


def test_soft_kmeans_matches_reference():
    features = np.vstack([CENTRED_SUPPORT, CENTRED_QUERIES])
    prototypes = compute_class_means(LABELS, CENTRED_SUPPORT)
    for _ in range(10):
        soft_labels = softmax(10 * CENTRED_QUERIES @ l2_normalize(prototypes).T, axis=1)
        prototypes = compute_class_means(np.vstack([LABELS, soft_labels]), features)
    expected = 10 * CENTRED_QUERIES @ l2_normalize(prototypes).T
    np.testing.assert_allclose(compute_logits("soft_kmeans"), expected, atol=1e-4)


def compute_rectified_prototypes():
    class_means = compute_class_means(LABELS, CENTRED_SUPPORT)
    shifted_queries = CENTRED_QUERIES + class_means.mean(axis=0) - CENTRED_QUERIES.mean(axis=0)
    pseudo_labels = (l2_normalize(shifted_queries) @ l2_normalize(class_means).T).argmax(axis=1)
    prototypes = []
    for label in range(4):
        features = np.vstack([CENTRED_SUPPORT[label == SUPPORT_CLASSES], shifted_queries[pseudo_labels == label]])
        prototypes.append(softmax(l2_normalize(features) @ l2_normalize(class_means[label])) @ features)
    return np.array(prototypes)


def test_bd_cspn_matches_reference():
    expected = CENTRED_QUERIES @ l2_normalize(compute_rectified_prototypes()).T
    np.testing.assert_allclose(compute_logits("bd_cspn"), expected, atol=1e-5)


def test_laplacian_shot_matches_reference():
    distances = cdist(CENTRED_QUERIES, compute_rectified_prototypes(), "sqeuclidean")
    neighbours = cdist(CENTRED_QUERIES, CENTRED_QUERIES).argsort(axis=1)[:, 1:3]
    probabilities = softmax(-distances, axis=1)
    for _ in range(20):
        probabilities = softmax(0.7 * probabilities[neighbours].sum(axis=1) - distances, axis=1)
    np.testing.assert_allclose(softmax(compute_logits("laplacian_shot"), axis=1), probabilities, atol=1e-5)


def test_pt_map_matches_reference():
    def compute_transport_plan(prototypes):
        plan = np.exp(-10 * cdist(EPISODE_CENTRED_QUERIES, prototypes, "sqeuclidean"))
        for _ in range(2000):
            plan *= 6 / plan.sum(axis=0)
            plan /= plan.sum(axis=1, keepdims=True)
        return plan

    features = np.vstack([EPISODE_CENTRED_SUPPORT, EPISODE_CENTRED_QUERIES])
    prototypes = compute_class_means(LABELS, EPISODE_CENTRED_SUPPORT)
    for _ in range(20):
        weights = np.vstack([LABELS, compute_transport_plan(prototypes)])
        prototypes += 0.2 * (compute_class_means(weights, features) - prototypes)
    np.testing.assert_allclose(np.exp(compute_logits("pt_map_balanced")), compute_transport_plan(prototypes), atol=0.03)


@pytest.mark.parametrize(
    ("name", "support", "queries"),
    [
        ("tim_balanced", EPISODE_CENTRED_SUPPORT, EPISODE_CENTRED_QUERIES),
        ("alpha_tim", CENTRED_SUPPORT, CENTRED_QUERIES),
    ],
    ids=["tim_balanced", "alpha_tim"],
)
def test_tim_converges_to_the_lbfgs_minimum(name, support, queries):
    # An orthonormal basis of the features' span preserves the cosines with fewer unknowns.
    basis, _ = np.linalg.qr(np.vstack([support, queries]).T.astype(float))
    support = support @ basis
    queries = queries @ basis

    def predict_probabilities(weights, features):
        return softmax(5 * features @ l2_normalize(weights.reshape(4, -1)).T, axis=1)

    def compute_objective(weights):
        support_log_probabilities = np.log(predict_probabilities(weights, support))
        cross_entropy = -compute_class_means(LABELS, support_log_probabilities).diagonal().mean()
        probabilities = predict_probabilities(weights, queries)
        marginal = probabilities.mean(axis=0)
        if name == "alpha_tim":  # Tsallis entropies with alpha=2
            return cross_entropy - (1 - (marginal**2).sum()) + (1 - (probabilities**2).sum(axis=1)).mean()
        return cross_entropy - entropy(marginal) + 0.5 * entropy(probabilities, axis=1).mean()

    initial_weights = compute_class_means(LABELS, support).ravel()
    optimal_weights = optimize.minimize(compute_objective, initial_weights, method="L-BFGS-B", tol=1e-12).x
    expected = predict_probabilities(optimal_weights, queries)
    converged = softmax(compute_logits(name, steps=1000, step_length=0.005), axis=1)
    np.testing.assert_allclose(converged, expected, atol=0.005)

    initial_error = np.abs(predict_probabilities(initial_weights, queries) - expected).mean()
    default_error = np.abs(softmax(compute_logits(name), axis=1) - expected).mean()
    assert default_error < 0.2 * initial_error


def test_fit_temperature_recovers_the_true_temperature():
    logits = RNG.normal(size=(20_000, 5))
    labels = (logits / 0.4 + RNG.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_temperature(logits, labels, prior_median=1.0) == pytest.approx(0.4, rel=0.03)
