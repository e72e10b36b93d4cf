"""The confusion matrix plot."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fsljax.plots import escape_text, fonts

_MAX_CLASSES_WITH_COUNTS = 30
_MAX_CLASSES_WITH_NAMES = 100
_MAX_NAME_LENGTH = 30


def plot_confusion_matrix(classes: Sequence[str], confusion: Sequence[Sequence[int]]) -> Figure:
    """Plots a confusion matrix, shaded by row-normalised counts.

    Args:
        classes: The class names.
        confusion: Image counts, with the true class as the row and the predicted class as the column.

    Returns:
        The figure.
    """
    counts = np.array(confusion)
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    figure_size = min(3.5 + 0.35 * len(classes), 20)
    figure = Figure(figsize=(figure_size, figure_size), layout="constrained")
    axes = figure.subplots()
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="Predicted class", ylabel="True class")
    if len(classes) <= _MAX_CLASSES_WITH_NAMES:
        _set_tick_labels(axes, classes)
    if len(classes) <= _MAX_CLASSES_WITH_COUNTS:
        for row, column in zip(*counts.nonzero(), strict=True):
            color = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=color)
    return figure


def _set_tick_labels(axes: Axes, classes: Sequence[str]) -> None:
    numbered_names = fonts.number_undrawable_names(classes)
    labels, font_paths = [], []
    for name in classes:
        label, font_path = fonts.make_drawable(numbered_names.get(name, name))
        if len(label) > _MAX_NAME_LENGTH:
            label = f"{label[:14]}…{label[-15:]}"
        labels.append(escape_text(label))
        font_paths.append(Path(font_path))
    axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(labels)), labels)
    for tick_labels in (axes.get_xticklabels(), axes.get_yticklabels()):
        for tick_label, path in zip(tick_labels, font_paths, strict=True):
            tick_label.set_fontproperties(path)
