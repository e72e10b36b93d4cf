"""Grad-CAM (Selvaraju et al., 2017) of the cosine similarity between a query and its class prototype."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from matplotlib.figure import Figure

from fsljax.backbones.base import average_pool
from fsljax.datasets.store import Split
from fsljax.model import Model
from fsljax.nn.layers import l2_normalize
from fsljax.plots import make_image_grid, show_image
from fsljax.plots.episode import get_cropped_images, sample_plot_episode


def compute_gradcam(
    feature_map: Float[Array, "h w c"], prototypes: Float[Array, "way c"], label: Any
) -> Float[Array, "h w"]:
    """Computes `relu(sum_c mean_hw(d margin / d feature_map) * feature_map)`.

    The margin is the pooled features' cosine similarity to `prototypes[label]`, minus its mean over all prototypes.

    Args:
        feature_map: The query's last feature map.
        prototypes: One feature vector per class.
        label: The index of the class to explain.

    Returns:
        The heat map.
    """

    def compute_margin(feature_map: Array) -> Array:
        cosines = l2_normalize(prototypes) @ l2_normalize(average_pool(feature_map))
        return cosines[label] - cosines.mean()

    channel_weights = average_pool(jax.grad(compute_margin)(feature_map))
    return jax.nn.relu((channel_weights * feature_map).sum(axis=-1))


def plot_gradcam(model: Model, split: Split, seed: int) -> Figure:
    """Plots Grad-CAM heat maps for one episode, with a column per class.

    Args:
        model: The feature extractor.
        split: The images to sample the episode from.
        seed: The random seed.

    Returns:
        The figure.
    """
    episode = sample_plot_episode(split, max_queries=3, seed=seed)
    way = len(episode.class_names)
    queries_per_class = len(episode.queries) // way
    images = get_cropped_images(model, split, np.concatenate([episode.support, episode.queries]))
    query_labels = np.arange(way).repeat(queries_per_class)

    @jax.jit
    def compute_heat_maps(variables: Any) -> Array:
        x = model.preprocessing.standardise(jnp.asarray(images))
        feature_maps: Any = model.network.apply(variables, method=lambda net: net.extract_features(x).map)
        prototypes = average_pool(feature_maps[:way])
        query_maps = feature_maps[way:].astype(jnp.float32)
        return jax.vmap(compute_gradcam, (0, None, 0))(query_maps, prototypes, query_labels)

    heat_maps = np.asarray(compute_heat_maps(model.variables))
    figure, grid = make_image_grid(1 + queries_per_class, way)
    figure.suptitle("Grad-CAM of each query's similarity to the support image above it", fontsize=9)
    for label, name in enumerate(episode.class_names):
        show_image(grid[0, label], images[label], f"support: {name}")
        for row, query_index in enumerate(np.flatnonzero(query_labels == label), 1):
            show_image(grid[row, label], images[way + query_index], heat_map=heat_maps[query_index])
    return figure
