"""The t-SNE plot, as in figure 5 of the BFAU paper."""

import numpy as np
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from fsljax.datasets.store import Split
from fsljax.model import Model
from fsljax.plots import escape_text
from fsljax.plots.episode import sample_plot_episode


def plot_tsne(model: Model, split: Split, seed: int) -> Figure:
    """Plots a t-SNE embedding of the features of up to 30 images from each of up to 5 classes.

    Args:
        model: The feature extractor.
        split: The images to sample from.
        seed: The seed for sampling and for t-SNE.

    Returns:
        The figure.
    """
    episode = sample_plot_episode(split, max_queries=30, seed=seed)
    features = model.embed(split.pictures(episode.queries))
    points = TSNE(perplexity=min(20, len(features) / 3), metric="cosine", random_state=seed).fit_transform(features)
    figure = Figure(figsize=(6.5, 5), layout="constrained")
    axes = figure.subplots()
    handles = [axes.scatter(group[:, 0], group[:, 1], s=22) for group in np.split(points, len(episode.class_names))]
    figure.legend(handles, [escape_text(name) for name in episode.class_names], loc="outside right upper")
    axes.set(title=f"t-SNE of features, {split.name} split", xticks=[], yticks=[])
    return figure
