"""RENet's attention maps, with the boxes that CSA and CAA cut from them."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from fsljax.datasets.store import Split
from fsljax.errors import UserError
from fsljax.heads.renet.cross_attention import compute_attention_box
from fsljax.heads.renet.head import RENet
from fsljax.model import Model
from fsljax.plots import make_image_grid, show_image
from fsljax.plots.episode import get_cropped_images, sample_plot_episode

_COLORS = {"csa": "white", "caa": "magenta"}


def plot_attention(model: Model, split: Split, seed: int) -> Figure:
    network = model.network
    if not (isinstance(network.head, RENet) and network.head.use_cca):
        raise UserError("Attention maps need a RENet model with CCA. For other models, try `fsljax plot gradcam`.")
    episode = sample_plot_episode(split, 1, seed)
    support, queries = (
        get_cropped_images(model, split, episode.support),
        get_cropped_images(model, split, episode.queries),
    )

    def match_images(bound: Any) -> Any:
        support_maps, query_maps = (
            bound.extract_features(model.preprocessing.standardise(jnp.asarray(images))).map
            for images in (support, queries)
        )
        return bound.head.match(support_maps, jnp.eye(len(support)), query_maps)

    match = jax.device_get(jax.jit(nn.apply(match_images, network))(model.variables))
    figure, grid = make_image_grid(4, len(support))
    figure.suptitle(
        "Attention between a support and a query of its class. White: CSA's box. Magenta: CAA's.", fontsize=9
    )
    for column, name in enumerate(episode.class_names):
        panels = (
            ("support", support[column], match.support_attention[column, column]),
            ("query", queries[column], match.query_attention[column, column]),
        )
        for row, (role, pixels, attention) in zip((0, 2), panels, strict=True):
            show_image(grid[row, column], pixels, f"{role}: {name}")
            show_image(grid[row + 1, column], pixels, heat_map=attention)
            for variant, color in _COLORS.items():
                x, y, width, height, angle = map(float, compute_attention_box(attention, variant))
                width, height = width * attention.shape[1], height * attention.shape[0]
                rotation: dict[str, Any] = {"angle": np.degrees(angle), "rotation_point": "center"}
                box = Rectangle(
                    (x - width / 2, y - height / 2), width, height, fill=False, color=color, lw=1.5, **rotation
                )
                grid[row + 1, column].add_artist(box)
    return figure
