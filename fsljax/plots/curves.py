"""The learning curve plot."""

from pathlib import Path

from matplotlib.figure import Figure

from fsljax.errors import UserError
from fsljax.serialization.run_directory import read_metrics

_LEGEND_LABELS = {"loss": "total", "accuracy": "training", "val_accuracy": "validation episodes"}


def plot_curves(workdir: Path) -> Figure:
    """Plots every logged loss and accuracy against the training step.

    Args:
        workdir: The run directory.

    Returns:
        The figure.

    Raises:
        UserError: If `workdir` has no logged metrics.
    """
    records = read_metrics(workdir)
    if not records:
        raise UserError(f"{workdir} has no training log. For learning curves, pass a run directory as --model.")
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    loss_axes, accuracy_axes = figure.subplots(1, 2)
    metric_names = dict.fromkeys(name for record in records for name in record if name != "step")
    for name in metric_names:
        steps = [record["step"] for record in records if name in record]
        values = [record[name] for record in records if name in record]
        axes = accuracy_axes if name.endswith("accuracy") else loss_axes
        line_style = "o-" if name == "val_accuracy" else "-"
        axes.plot(steps, values, line_style, label=_LEGEND_LABELS.get(name, name))
    for axes, y_label in ((loss_axes, "loss"), (accuracy_axes, "accuracy (%)")):
        axes.set(xlabel="step", ylabel=y_label)
        axes.grid(alpha=0.3)
        axes.legend()
    return figure
