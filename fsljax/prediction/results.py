"""The predictions for query images."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped


@dataclasses.dataclass(frozen=True, slots=True)
class Prediction:
    """The prediction for one file. It has no Python object per class, so that large jobs fit in memory.

    Attributes:
        path: The image file.
        classes: The class names, in a list that all predictions share.
        probabilities: The probability of each class.
        reason: Why the prediction is unsure: "stranger" (out of distribution) or "tie". Otherwise "".
    """

    path: str
    classes: list[str]
    probabilities: Float[np.ndarray, " way"]
    reason: str

    @property
    def label(self) -> str:
        """The most probable class."""
        return self.classes[self.probabilities.argmax()]

    @property
    def probability(self) -> float:
        """The probability of `label`."""
        return float(self.probabilities.max())

    @property
    def unsure(self) -> bool:
        return bool(self.reason)

    def to_json(self) -> dict[str, Any]:
        """Returns an element of "predictions" in `predict --json`."""
        return {
            "path": self.path,
            "label": self.label,
            "scores": dict(zip(self.classes, self.probabilities.tolist(), strict=True)),
            "unsure": self.unsure,
            "reason": self.reason or None,
        }


class Predictions(NamedTuple):
    """The predictions for a batch of queries.

    Attributes:
        classes: The class labels, in the column order of `probabilities`.
        probabilities: One row per query.
        reasons: Why each prediction is unsure: "stranger" (out of distribution) or "tie". Otherwise "".
    """

    classes: list[Any]
    probabilities: Float[np.ndarray, "q way"]
    reasons: Shaped[np.ndarray, " q"]

    @property
    def labels(self) -> Shaped[np.ndarray, " q"]:
        """The most probable class of each query."""
        return np.array(self.classes)[self.probabilities.argmax(axis=1)]

    @property
    def unsure(self) -> Bool[np.ndarray, " q"]:
        return self.reasons != ""

    def split_by_path(self, paths: Sequence[str]) -> list[Prediction]:
        """Splits the batch into one `Prediction` for each of `paths`, the queries' files."""
        class_names = [str(name) for name in self.classes]
        rows = zip(paths, self.probabilities, self.reasons.tolist(), strict=True)
        return [Prediction(path, class_names, probabilities, reason) for path, probabilities, reason in rows]
