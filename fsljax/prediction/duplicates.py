"""Detects near duplicates, such as re-saved copies and the frames of a burst, from features alone.

Distinct images of one class lie at similar distances from each other, however fine-grained the class is. So a group of
near duplicates is a cluster whose internal distances are a small fraction of its distance from every other image.
"""

import numpy as np
from jaxtyping import Float, Int

from fsljax.prediction.unsure import l2_normalize

# The largest cosine distance that links a group, as a fraction of the group's distance from the nearest other image of
# its class, and of any other class.
_SAME_CLASS_RATIO = 0.45
_OTHER_CLASS_RATIO = 0.6
# A group that is all of its class, or most of it, may only be a class that lies far from the others, with an outlier
# or two. It needs a small absolute distance as well, and a whole class also needs a smaller ratio.
_MAX_MAJORITY_DISTANCE = 0.015
_WHOLE_CLASS_RATIO = 0.2
_ROUNDING_DISTANCE = 1e-5  # below this, features are equal apart from rounding


def group_duplicates(
    features: Float[np.ndarray, "n ..."], labels: Int[np.ndarray, " n"], max_whole_class_size: float = np.inf
) -> Int[np.ndarray, " n"]:
    """Groups the near duplicates within each class.

    Args:
        features: Feature vectors or feature maps.
        labels: Class indices. Images with different labels are never grouped.
        max_whole_class_size: A class with more images than this is one group only if they are equal.

    Returns:
        For each image, the index of its group's medoid. That is its own index if it has no near duplicate.
    """
    vectors = l2_normalize(features.reshape(len(features), -1))
    medoids = np.arange(len(labels))
    for label in np.flatnonzero(np.bincount(labels) > 1):
        indices = np.flatnonzero(labels == label)
        distances = np.maximum(1 - vectors[indices] @ vectors.T, 0)
        same_class_distances = distances[:, indices]
        distances[:, indices] = np.inf
        other_class_distances = distances.min(axis=1)
        allow_whole_class = len(indices) <= max_whole_class_size
        for cluster in _find_isolated_clusters(same_class_distances, other_class_distances, allow_whole_class):
            medoid = cluster[_find_medoid(same_class_distances[np.ix_(cluster, cluster)])]
            medoids[indices[cluster]] = indices[medoid]
    return medoids


def _find_medoid(distances: Float[np.ndarray, "n n"]) -> int:
    """Breaks ties by the lowest index. The tolerance makes the result the same on any hardware."""
    totals = distances.sum(axis=1, dtype=np.float64)
    return int(np.argmax(totals <= totals.min() + _ROUNDING_DISTANCE))


def _find_isolated_clusters(
    distances: Float[np.ndarray, "n n"], other_class_distances: Float[np.ndarray, " n"], allow_whole_class: bool
) -> list[list[int]]:
    """Returns the largest single-linkage clusters of one class that count as near duplicates."""
    from scipy.cluster import hierarchy  # a saved classifier predicts without this import
    from scipy.spatial.distance import squareform

    root = hierarchy.to_tree(hierarchy.linkage(squareform(distances, checks=False), "single"))
    root_threshold = min(_WHOLE_CLASS_RATIO * other_class_distances.min(), _MAX_MAJORITY_DISTANCE)
    if root.dist < max(root_threshold if allow_whole_class else 0, _ROUNDING_DISTANCE):
        return [list(range(len(distances)))]
    clusters = []
    stack = [root]
    while stack:
        parent = stack.pop()
        for node in (parent.left, parent.right):
            if node.is_leaf():
                continue
            is_majority = node.count > max(2, root.count / 2)
            threshold = min(_SAME_CLASS_RATIO * parent.dist, _MAX_MAJORITY_DISTANCE if is_majority else np.inf)
            if node.dist < max(threshold, _ROUNDING_DISTANCE):
                leaves = sorted(node.pre_order())
                if node.dist < max(_OTHER_CLASS_RATIO * other_class_distances[leaves].min(), _ROUNDING_DISTANCE):
                    clusters.append(leaves)
                    continue
            stack.append(node)
    return clusters
