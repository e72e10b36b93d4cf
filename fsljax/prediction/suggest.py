"""Active learning: selects the queries that are most useful to label next."""

import numpy as np

from fsljax.errors import UserError
from fsljax.prediction.unsure import Vectors, l2_normalize

MAX_SUGGESTION_COUNT = 1000
MAX_POOL_SIZE = 2000  # a larger set of queries is subsampled evenly
_DUPLICATE_SIMILARITY = 1 - 1e-5
_MIN_GAIN = 1e-4


def check_suggestion_count(count: int) -> None:
    """Raises UserError unless `count` is from 1 to `MAX_SUGGESTION_COUNT`."""
    if not 1 <= count <= MAX_SUGGESTION_COUNT:
        raise UserError(f"--suggest must be from 1 to {MAX_SUGGESTION_COUNT:,}, not {count}.")


def suggest_queries(labelled: Vectors, unlabelled: Vectors, count: int) -> list[int]:
    """Selects queries by greedy facility location.

    Each selected query most increases `sum_i max_j cos(x_i, x_j)` over centred features, where `i` ranges over the
    queries, and `j` over the labelled and the selected images. A duplicate of one of those is never selected.

    Args:
        labelled: The features of the labelled images. There may be none.
        unlabelled: The features of the queries.
        count: The maximum number to select.

    Returns:
        Indices into `unlabelled`, in the order of selection.
    """
    pool_size = min(MAX_POOL_SIZE, len(unlabelled))
    pool_indices = np.linspace(0, len(unlabelled), pool_size, endpoint=False).astype(int)
    vectors = l2_normalize(np.concatenate([labelled, unlabelled[pool_indices]]))
    vectors = l2_normalize(vectors - vectors.mean(axis=0))
    labelled_vectors, pool_vectors = np.split(vectors, [len(labelled)])

    similarities = pool_vectors @ pool_vectors.T
    np.fill_diagonal(similarities, 1)
    coverage = (pool_vectors @ labelled_vectors.T).max(axis=1, initial=-1)
    gains = np.maximum(similarities - coverage, 0).sum(axis=1)
    selected_indices: list[int] = []
    while len(selected_indices) < min(count, pool_size):
        # Lazy evaluation: gains never increase, so only the largest needs recomputing.
        candidate = int(gains.argmax())
        gains[candidate] = np.maximum(similarities[candidate] - coverage, 0).sum()
        if gains[candidate] < gains.max():
            continue
        if coverage[candidate] < _DUPLICATE_SIMILARITY:
            selected_indices.append(int(pool_indices[candidate]))
        elif gains[candidate] < _MIN_GAIN:
            break
        coverage = np.maximum(coverage, similarities[candidate])
    return selected_indices
