"""What the page shows about a fitted predictor: predictions, label quality, suggestions and convergence."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fsljax.prediction import suggest
from fsljax.prediction.predictor import Predictor
from fsljax.prediction.results import Predictions
from fsljax.prediction.unsure import l2_normalize
from fsljax.review.feature_store import FeatureStore
from fsljax.review.fitting import TrainingData

PoolFunction = Callable[[np.ndarray], np.ndarray]

SUGGESTION_COUNT = 12
# More labels gain little if the accuracy's confidence interval starts at this many per cent, or if the most recent
# labels, at least this many and this fraction of all, changed fewer than this fraction of the predictions.
_CONVERGED_ACCURACY = 90
_MIN_RECENT_COUNT = 20
_MIN_RECENT_FRACTION = 0.25
_MAX_CHANGED_FRACTION = 0.02
_MIN_COMPARED_COUNT = 50  # of predictions, so that one change reaches that fraction at most


class RankedPrediction(NamedTuple):
    label: str
    alternative: str  # the second most probable class
    percent: int
    reason: str  # why it is unsure, or empty


class Diagnostics(NamedTuple):
    """The results of cross-validation."""

    estimate: dict[str, Any] | None
    suspected_errors: dict[str, str]  # the predicted class, by content hash
    duplicate_groups: list[list[str]]  # content hashes
    is_converged: bool


def rank_predictions(predictions: Predictions, content_hashes: Sequence[str]) -> dict[str, RankedPrediction]:
    """Returns the two most probable classes for each content hash."""
    ranking = np.argsort(-predictions.probabilities, axis=1, kind="stable")[:, :2]
    labels, alternatives = np.array(predictions.classes, object)[ranking].T.tolist()
    percents = (100 * predictions.probabilities.max(axis=1)).round().astype(int).tolist()
    rows = map(RankedPrediction, labels, alternatives, percents, predictions.reasons.tolist())
    return dict(zip(content_hashes, rows, strict=True))


def compute_diagnostics(predictor: Predictor, data: TrainingData, is_stable: bool) -> Diagnostics:
    """`is_stable` is the result of `StabilityTracker.update`. Examples without a file are not reported."""
    hashes = data.content_hashes
    # A fine-tuned model is not cross-validated again, and its stored indices refer to an earlier order of the examples.
    errors_by_index = {} if predictor.finetuned else predictor.suspected_label_errors
    suspected_errors = {hashes[index]: label for index, label in errors_by_index.items() if index < len(hashes)}
    hashes_by_medoid: dict[int, list[str]] = defaultdict(list)
    for content_hash, medoid in zip(hashes, data.support_set.medoids.tolist(), strict=False):
        if content_hash not in hashes_by_medoid[medoid]:
            hashes_by_medoid[medoid].append(content_hash)
    duplicate_groups = [group for group in hashes_by_medoid.values() if len(group) > 1]

    estimate = predictor.cv_score
    is_converged = False
    if estimate and "interval" in estimate and not estimate["unevaluated_classes"]:
        is_converged = is_stable or estimate["interval"][0] >= _CONVERGED_ACCURACY
    return Diagnostics(estimate, suspected_errors, duplicate_groups, is_converged)


class StabilityTracker:
    """Detects that additional examples have stopped changing the predictions of the unlabelled images."""

    def __init__(self) -> None:
        self._checkpoints: list[tuple[int, Mapping[str, RankedPrediction]]] = []  # by increasing example count

    def update(self, example_count: int, predictions: Mapping[str, RankedPrediction]) -> bool:
        """Records `predictions`, and returns whether they match those from substantially fewer examples."""
        self._checkpoints = [checkpoint for checkpoint in self._checkpoints if checkpoint[0] <= example_count]
        if not self._checkpoints or example_count >= 1.1 * self._checkpoints[-1][0]:
            self._checkpoints.append((example_count, predictions))
        max_count = example_count - max(_MIN_RECENT_COUNT, _MIN_RECENT_FRACTION * example_count)
        while len(self._checkpoints) > 1 and self._checkpoints[1][0] <= max_count:
            del self._checkpoints[0]
        reference_count, reference = self._checkpoints[0]
        shared_hashes = reference.keys() & predictions.keys()
        if reference_count > max_count or len(shared_hashes) < _MIN_COMPARED_COUNT:
            return False
        changed_count = sum(reference[key].label != predictions[key].label for key in shared_hashes)
        return changed_count < _MAX_CHANGED_FRACTION * len(shared_hashes)


def extend_suggestions(
    suggestions: Sequence[str],
    unlabelled: Sequence[str],
    labelled: Sequence[str],
    count: int,
    store: FeatureStore,
    pool: PoolFunction,
) -> list[str]:
    """Returns up to `count` images to label next. All images are given as content hashes that `store` holds.

    The earlier `suggestions` stay until they are labelled, so that the group does not change while it is being read.
    """
    unlabelled_set = set(unlabelled)
    retained = [content_hash for content_hash in suggestions if content_hash in unlabelled_set]
    candidates = [content_hash for content_hash in unlabelled if content_hash not in retained][: suggest.MAX_POOL_SIZE]
    if not candidates or len(retained) >= count:
        return retained
    covered = [*retained, *labelled]
    vectors = pool(store.stack_features([*covered, *candidates]))
    indices = suggest.suggest_queries(vectors[: len(covered)], vectors[len(covered) :], count - len(retained))
    return retained + [candidates[index] for index in indices]


def find_nearest(
    query: str, candidates: Sequence[str], count: int, store: FeatureStore, pool: PoolFunction
) -> list[str]:
    """Returns the `count` content hashes among `candidates` with the highest cosine similarity to `query`."""
    candidates = [candidate for candidate in candidates if candidate != query and candidate in store.features]
    if not candidates or query not in store.features:
        return []
    vectors = l2_normalize(pool(store.stack_features([*candidates, query])))
    return [candidates[index] for index in np.argsort(-vectors[:-1] @ vectors[-1])[:count]]
