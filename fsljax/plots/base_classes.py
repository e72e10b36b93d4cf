"""What a model's training head predicts: figures 4 and 7 of BFAU."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt8
from matplotlib.figure import Figure
from scipy import stats

from fsljax.datasets.store import Split
from fsljax.errors import UserError
from fsljax.model import Model
from fsljax.plots import escape_text, make_image_grid, show_image
from fsljax.plots.episode import get_cropped_images, sample_plot_episode

_MAX_IMAGE_COUNT = 2000


def _compute_probabilities(model: Model, images: UInt8[np.ndarray, "n size size 3"]) -> Float[np.ndarray, "n classes"]:
    if not model.network.has_class_logits:
        raise UserError(
            "This plot needs a model with its classifier of base classes: one trained by fsljax, or a RENet."
        )
    features = jnp.asarray(model.embed(images, tuned=False))
    logits: Any = model.network.apply(model.variables, features, method="compute_class_logits")
    return np.asarray(jax.nn.softmax(logits))


def plot_entropy(model: Model, split: Split, seed: int) -> Figure:
    probabilities = _compute_probabilities(
        model, split.thinned(max(1, _MAX_IMAGE_COUNT // len(split.classes))).pictures()
    )
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.hist(stats.entropy(probabilities, axis=1), bins=40, range=(0, np.log(probabilities.shape[1])))
    title = f"Predictions over the base classes, for images of the {split.name} split"
    axes.set(xlabel="entropy (nats)", ylabel="images", title=title)
    return figure


def plot_top3(model: Model, split: Split, seed: int) -> Figure:
    episode = sample_plot_episode(split, 1, seed)
    pairs = np.stack([episode.support, episode.queries], axis=1).ravel()
    probabilities = _compute_probabilities(model, split.pictures(pairs))
    figure, grid = make_image_grid(len(episode.class_names), 4, (2.0, 1.4))
    figure.suptitle("The three likeliest base classes, for pairs of one class", fontsize=9)
    panels = zip(grid.reshape(-1, 2), get_cropped_images(model, split, pairs), probabilities, strict=True)
    for index, ((image_axes, bar_axes), pixels, row_probabilities) in enumerate(panels):
        show_image(image_axes, pixels, episode.class_names[index // 2])
        top = row_probabilities.argsort()[::-1][:3]
        bar_axes.barh(range(len(top)), row_probabilities[top], color="lightsteelblue")
        bar_axes.set(xlim=(0, 1), ylim=(2.6, -0.6))
        for row, label in enumerate(top):
            bar_axes.text(
                0.02,
                row,
                f"{escape_text(model.provenance.base_classes[label])}  {row_probabilities[label]:.0%}",
                va="center",
                fontsize=8,
            )
    return figure
