"""Predictions as CSV."""

import csv
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from fsljax.datasets.csv_table import PREDICTION_HEADINGS, escape_cell
from fsljax.prediction.results import Prediction


def write_csv(file: TextIO, classes: Sequence[Any], predictions: Iterable[Prediction]) -> None:
    """Writes the table of `predict --csv`.

    Args:
        file: The text stream to write to.
        classes: The classes, each of which gets a probability column.
        predictions: The rows.
    """
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([*PREDICTION_HEADINGS, *(escape_cell(f"p({name})") for name in classes), "reason"])
    for prediction in predictions:
        writer.writerow(
            [
                escape_cell(prediction.path),
                escape_cell(prediction.label),
                prediction.probability,
                prediction.unsure,
                *prediction.probabilities.tolist(),
                prediction.reason,
            ]
        )
