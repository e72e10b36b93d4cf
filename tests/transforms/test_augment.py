"""Augmentation, test-time preprocessing and BFAU's extra views."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from samples import make_pattern_images

from fsljax import UserError
from fsljax.transforms import Augmentation, Preprocessing, add_views, augment_images
from fsljax.transforms.augment import resample_box, sample_box

KEY = jax.random.key(0)
IDENTITY_PREPROCESSING = Preprocessing(16, 16, (0, 0, 0), (1, 1, 1))
IMAGES = make_pattern_images(0, 64)
PAIRS = jax.random.normal(KEY, (12, 2, 4, 4, 3))


def apply_augmentation(**settings):
    """Augment `IMAGES` with only the given settings enabled, and return values from 0 to 255."""
    augmentation = Augmentation(**{"crop": "padded", "padding": 0.0, "flip": False, **settings})
    augment = jax.jit(augment_images, static_argnames=("augmentation", "preprocessing"))
    return np.asarray(augment(KEY, IMAGES, np.ones(64), augmentation, IDENTITY_PREPROCESSING)) * 255


@pytest.mark.parametrize("size", [16, 84])
def test_resampling_matches_pillow(size):
    image = make_pattern_images(0, 1, 64)[0]
    actual = resample_box(jnp.asarray(image, jnp.float32), jnp.array([[8, 4], [40, 52]]) / 64, size)
    expected = Image.fromarray(image).resize((size, size), Image.Resampling.BILINEAR, (4, 8, 56, 48))
    np.testing.assert_allclose(actual, np.asarray(expected), atol=1.01)


def test_preprocessing_matches_pillow():
    image = make_pattern_images(0, 1, 32)[0]
    expected = np.asarray(Image.fromarray(image).resize((92, 92), Image.Resampling.BILINEAR))[4:88, 4:88]
    actual = Preprocessing(84, 92, (0.5,) * 3, (0.25,) * 3)(jnp.asarray(image[None]))[0]
    np.testing.assert_allclose(actual, (expected / 255 - 0.5) / 0.25, atol=1.01 / 255 / 0.25)


@pytest.mark.parametrize("aspect_ratio", [0.7, 1.0, 1.5])
def test_box_aspect_ratio_refers_to_the_original_image(aspect_ratio):
    def sample_crop_box(uniform_samples):
        return sample_box(uniform_samples, aspect_ratio, (0.08, 1), (3 / 4, 4 / 3), jnp.zeros((2, 2)))

    boxes = np.asarray(jax.vmap(sample_crop_box)(jax.random.uniform(KEY, (300, 10, 4))))
    corners, extents = boxes.swapaxes(0, 1)
    ratios = aspect_ratio * extents[:, 1] / extents[:, 0]
    assert corners.min() >= 0
    assert (corners + extents).max() <= 1 + 1e-6
    assert 0.0799 < extents.prod(axis=1).min() < 0.1
    assert 0.749 < ratios.min() < 0.77
    assert 1.3 < ratios.max() < 1.334


def test_padded_crop_and_flip_preserve_pixel_values():
    padded_images = np.pad(IMAGES, ((0, 0), (2, 2), (2, 2), (0, 0)))
    transforms = []
    for actual, padded in zip(apply_augmentation(padding=0.125, flip=True), padded_images, strict=True):
        matches = [
            (top, left, direction)
            for top, left, direction in itertools.product(range(5), range(5), (1, -1))
            if np.allclose(actual[:, ::direction], padded[top : top + 16, left : left + 16], atol=0.01)
        ]
        assert len(matches) == 1
        transforms += matches
    tops, lefts, directions = zip(*transforms, strict=True)
    assert set(tops) == set(lefts) == set(range(5))
    assert set(directions) == {1, -1}


def test_erasing_masks_one_rectangle_with_the_given_probability():
    is_changed = (np.abs(apply_augmentation(erase_chance=0.5) - IMAGES) > 0.01).any(axis=-1)
    assert 20 < is_changed.any(axis=(1, 2)).sum() < 44
    bounding_boxes = is_changed.any(axis=2)[:, :, None] & is_changed.any(axis=1)[:, None]
    np.testing.assert_array_equal(is_changed, bounding_boxes)


def test_grayscale_matches_pillow():
    expected = np.stack([np.asarray(Image.fromarray(image).convert("L")) for image in IMAGES])
    np.testing.assert_allclose(apply_augmentation(grey_chance=1.0)[..., 0], expected, atol=0.6)


def test_color_jitter_stays_in_range():
    jittered = apply_augmentation(jitter=0.4, hue=0.1)
    assert 0 <= jittered.min() <= jittered.max() <= 255
    assert 5 < np.abs(jittered - IMAGES).mean() < 60


@pytest.mark.parametrize(
    ("settings", "message"), [({"crop": "pad"}, "crop 'pad'"), ({"erase_chance": 50}, "erase_chance must be")]
)
def test_invalid_augmentation_is_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        Augmentation(**settings)


@pytest.mark.parametrize(
    ("images", "aspect_ratios", "name"),
    [
        (IMAGES / 255, np.ones(64), "images"),
        (IMAGES.transpose(0, 3, 1, 2), np.ones(64), "images"),
        (IMAGES[:, :8], np.ones(64), "images"),
        (IMAGES, np.ones(63), "aspect_ratios"),
    ],
    ids=["float", "channels first", "not square", "length mismatch"],
)
def test_augment_images_names_the_invalid_array(images, aspect_ratios, name):
    with pytest.raises(UserError, match=f"{name} must be"):
        augment_images(KEY, images, aspect_ratios, Augmentation(), IDENTITY_PREPROCESSING)


@pytest.mark.parametrize("extra_views", [1, 2, 3])
def test_rotations_match_their_labels(extra_views):
    views, labels = jax.device_get(add_views(KEY, PAIRS, "rotation", extra_views))
    assert set(labels[:, 1:].ravel()) == {1, 2, 3}
    for pair, pair_views, pair_labels in zip(np.asarray(PAIRS), views, labels, strict=True):
        assert len(set(pair_labels)) == 1 + extra_views
        expected = np.stack([np.rot90(pair, k, (1, 2)) for k in pair_labels], axis=1)
        np.testing.assert_array_equal(pair_views, expected)


def test_jigsaw_labels_map_one_to_one_to_tile_permutations():
    image = np.arange(4.0).reshape(2, 2).repeat(2, 0).repeat(2, 1)[..., None]  # each tile contains its index
    views, labels = jax.device_get(add_views(KEY, jnp.broadcast_to(image, PAIRS.shape), "jigsaw", 3))
    np.testing.assert_array_equal(views[:, :, :, ::2, ::2], views[:, :, :, 1::2, 1::2])
    permutations = [tuple(tiles) for tiles in views[:, 1, :, ::2, ::2, 0].reshape(-1, 4)]
    labelled_permutations = set(zip(labels.ravel(), permutations, strict=True))
    assert len(labelled_permutations) == len(set(labels.ravel())) == len(set(permutations)) > 10
    assert all(sorted(permutation) == [0, 1, 2, 3] for permutation in permutations)


@pytest.mark.parametrize(
    ("shape", "kind", "extra_views", "message"),
    [
        ((6, 4, 4, 3), "rotation", 1, "pairs must be"),
        ((6, 2, 4, 4, 3), "rotate", 1, "view kind 'rotate'"),
        ((6, 2, 4, 4, 3), "rotation", -1, "extra_views must be an int of at least 0, not -1"),
        ((6, 2, 4, 4, 3), "rotation", 4, "extra_views must be at most 3"),
        ((6, 2, 4, 4, 3), "jigsaw", 24, "extra_views must be at most 23"),
        ((6, 2, 5, 5, 3), "jigsaw", 1, "even image size"),
    ],
)
def test_add_views_rejects_invalid_arguments(shape, kind, extra_views, message):
    with pytest.raises(UserError, match=message):
        add_views(KEY, np.zeros(shape, np.float32), kind, extra_views)
