"""BFAU's extra views of an image pair: rotations, jigsaws or crops. View 0 is always the unchanged pair."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fsljax.errors import UserError, get_entry
from fsljax.shapes import check_shapes
from fsljax.transforms.augment import CROP_RATIO_RANGE, FULL_IMAGE_BOX, resample_box, sample_box
from fsljax.transforms.checks import check_static_int
from fsljax.transforms.sampling import get_permutation_values

Pair = Float[Array, "2 size size 3"]
LabelledViews = tuple[Float[Array, "2 view_count size size 3"], Int[Array, " view_count"]]

_ROTATION_COUNT = 4
_TILE_PERMUTATIONS = np.array(list(itertools.permutations(range(4))))  # the first is the identity
_CROP_AREA_RANGE = (0.25, 0.75)


class ViewKind(NamedTuple):
    """One kind of extra view.

    Attributes:
        sample: Maps `(key, pair, view_count)` to that many views of the pair, and their labels.
        labels: The number of classes of the self-supervised task, or 0 if there is no such task.
    """

    sample: Callable[[PRNGKeyArray, Pair, int], LabelledViews]
    labels: int


def rotate_images(images: Float[Array, "... size size 3"], k: Int[Array, ""]) -> Float[Array, "... size size 3"]:
    """Rotate `images` counterclockwise by `k` times 90 degrees. Unlike in `jnp.rot90`, `k` may be traced."""
    images = jnp.where(k & 1, jnp.rot90(images, 1, (-3, -2)), images)
    return jnp.where(k & 2, images[..., ::-1, ::-1, :], images)


def _sample_view_labels(key: PRNGKeyArray, label_count: int, view_count: int) -> Int[Array, " view_count"]:
    """Sample distinct labels from 1 to `label_count - 1`. Label 0 is the unchanged image."""
    return 1 + get_permutation_values(jax.random.bits(key), label_count - 1, jnp.arange(view_count))


def _sample_rotations(key: PRNGKeyArray, pair: Pair, view_count: int) -> LabelledViews:
    if view_count == _ROTATION_COUNT - 1:
        views = [jnp.rot90(pair, k, (1, 2)) for k in range(1, _ROTATION_COUNT)]
        return jnp.stack(views, axis=1), jnp.arange(1, _ROTATION_COUNT)
    labels = _sample_view_labels(key, _ROTATION_COUNT, view_count)
    return jax.vmap(rotate_images, in_axes=(None, 0), out_axes=1)(pair, labels), labels


def _sample_jigsaws(key: PRNGKeyArray, pair: Pair, view_count: int) -> LabelledViews:
    tile_size = pair.shape[1] // 2
    labels = _sample_view_labels(key, len(_TILE_PERMUTATIONS), view_count)
    tiles = pair.reshape(2, 2, tile_size, 2, tile_size, 3).swapaxes(2, 3).reshape(2, 4, tile_size, tile_size, 3)
    permuted_tiles = tiles[:, jnp.asarray(_TILE_PERMUTATIONS)[labels]]
    tile_grid = permuted_tiles.reshape(2, view_count, 2, 2, tile_size, tile_size, 3)
    return tile_grid.swapaxes(3, 4).reshape(2, view_count, *pair.shape[1:]), labels


def _sample_crops(key: PRNGKeyArray, pair: Pair, view_count: int) -> LabelledViews:
    def crop_pair(uniform_samples: Array) -> Pair:
        box = sample_box(uniform_samples, jnp.ones(()), _CROP_AREA_RANGE, CROP_RATIO_RANGE, jnp.array(FULL_IMAGE_BOX))
        return jax.vmap(lambda image: resample_box(image, box, len(image)))(pair)

    views = jax.vmap(crop_pair, out_axes=1)(jax.random.uniform(key, (view_count, 1, 4)))
    return views, jnp.zeros(view_count, jnp.int32)


VIEW_KINDS = {
    "rotation": ViewKind(_sample_rotations, _ROTATION_COUNT),
    "jigsaw": ViewKind(_sample_jigsaws, len(_TILE_PERMUTATIONS)),
    "crop": ViewKind(_sample_crops, 0),
}


@check_shapes
def add_views(
    key: PRNGKeyArray, pairs: Float[Array, "pairs 2 size size 3"], kind: str, extra_views: int
) -> tuple[Float[Array, "pairs 2 views size size 3"], Int[Array, "pairs views"]]:
    """Add transformed views to each pair of images.

    Both images of a pair get the same transforms, so that their features can be aligned view by view.

    Args:
        key: The PRNG key. Pass a different one at each step.
        pairs: Network inputs, such as the output of `augment_images` reshaped to `[pairs, 2, size, size, 3]`.
        kind: "rotation" rotates by multiples of 90 degrees, and has 4 labels. "jigsaw" permutes the four quadrants,
            has 24 labels, and requires an even `size`. "crop" resizes a box of 25% to 75% of the area, and labels
            every view 0. Static under `jax.jit`.
        extra_views: The number of views to add: at most 3 rotations or 23 jigsaws, since a pair's views are distinct.
            Static under `jax.jit`.

    Returns:
        The views, of shape `[pairs, 2, 1 + extra_views, size, size, 3]`, and their labels for the self-supervised
        task, of shape `[pairs, 1 + extra_views]`. View 0 is the input, with label 0.

    Raises:
        UserError: If `pairs` has the wrong shape or dtype, `kind` is unknown, or `extra_views` is out of range.
    """
    view_kind = get_entry("view kind", kind, VIEW_KINDS)
    check_static_int("extra_views", extra_views, minimum=0)
    original_views = jnp.asarray(pairs)[:, :, None]
    original_labels = jnp.zeros((len(pairs), 1), jnp.int32)
    if extra_views == 0:
        return original_views, original_labels

    if view_kind.labels and extra_views >= view_kind.labels:
        raise UserError(f"extra_views must be at most {view_kind.labels - 1} with kind={kind!r}, not {extra_views}.")
    image_size = pairs.shape[2]
    if kind == "jigsaw" and image_size % 2:
        raise UserError(f"kind='jigsaw' requires an even image size, but the images in pairs have size {image_size}.")
    keys = jax.random.split(key, len(pairs))
    views, labels = jax.vmap(view_kind.sample, in_axes=(0, 0, None))(keys, pairs, extra_views)
    return jnp.concatenate([original_views, views], axis=2), jnp.concatenate([original_labels, labels], axis=1)
