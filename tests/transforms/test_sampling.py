"""The distributions and the argument checks of the samplers."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fsljax import UserError
from fsljax.datasets.tasks import Task
from fsljax.evaluation.scoring import sample_episodes
from fsljax.transforms import Episode, sample_batch, sample_episode, sample_pairs
from fsljax.transforms.sampling import get_permutation_values

KEY = jax.random.key(0)
SEEDS = st.integers(0, 2**32 - 1)
CLASS_SIZES = np.array([6, 9, 5, 7])

jitted_get_permutation_values = jax.jit(get_permutation_values)
sample_pairs_for_steps = jax.jit(jax.vmap(sample_pairs, (None, 0, None, None, None)), static_argnums=2)
jitted_sample_episode = jax.jit(sample_episode, static_argnames=("way", "shot", "queries", "imbalance"))


@given(SEEDS, st.integers(1, 500))
def test_permutation_contains_every_index_once(seed, size):
    permutation = jitted_get_permutation_values(np.uint32(seed), size, np.arange(500) % size)[:size]
    assert sorted(permutation.tolist()) == list(range(size))


def test_permutations_are_uniformly_distributed():
    seeds = jax.random.bits(KEY, (60_000, 1))
    permutations = np.asarray(jitted_get_permutation_values(seeds, 5, np.arange(5)))
    _, counts = np.unique(permutations, axis=0, return_counts=True)
    assert len(counts) == 120
    assert stats.chisquare(counts).pvalue > 1e-3


def test_batches_cover_every_image_once_per_epoch():
    indices = np.concatenate([sample_batch(KEY, step, batch_size=8, image_count=12) for step in range(3)])
    assert sorted(indices[:12]) == sorted(indices[12:]) == list(range(12))


@given(SEEDS, st.lists(st.integers(1, 20), min_size=6, max_size=6))
def test_pairs_cover_each_epoch_and_share_a_class(seed, class_sizes):
    image_count = sum(class_sizes)
    class_sizes = np.array(class_sizes)
    labels = np.repeat(range(6), class_sizes)
    pairs = sample_pairs_for_steps(jax.random.key(seed), np.arange(40), 7, class_sizes, image_count)
    anchors, partners = np.asarray(pairs).reshape(-1, 2).T

    first_epoch = anchors[:image_count]
    second_epoch = anchors[image_count : 2 * image_count]
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(image_count))
    if image_count >= 12:
        assert (first_epoch != second_epoch).any()
    np.testing.assert_array_equal(labels[anchors], labels[partners])
    np.testing.assert_array_equal(anchors != partners, class_sizes[labels[anchors]] > 1)


@given(SEEDS, st.lists(st.integers(6, 30), min_size=7, max_size=7), st.sampled_from([0.0, 0.01, 2.0]))
def test_episode_has_distinct_images_with_consistent_labels(seed, class_sizes, imbalance):
    labels = np.repeat(range(7), class_sizes)
    episode = jitted_sample_episode(
        jax.random.key(seed), np.array(class_sizes), way=3, shot=2, queries=4, imbalance=imbalance
    )
    support, queries, query_labels = jax.device_get(episode)
    classes = labels[support[::2]]
    assert len(set(classes)) == 3
    np.testing.assert_array_equal(labels[support], classes.repeat(2))
    np.testing.assert_array_equal(labels[queries], classes[query_labels])
    assert len({*support, *queries}) == 18
    if not imbalance:
        assert np.bincount(query_labels).tolist() == [4, 4, 4]


@functools.cache
def collect_episodes(task, episode_count=4000, chunk_size=4000):
    """Sample from 10 classes of 100 images, and return one `Episode` with a leading episode axis."""
    chunks = sample_episodes(np.full(10, 100, np.int32), task, episode_count, 0, chunk_size)
    return Episode(*(np.concatenate(field) for field in zip(*chunks, strict=True)))


def test_classes_and_images_are_sampled_uniformly():
    episodes = collect_episodes(Task())
    assert stats.chisquare(np.bincount(episodes.support[:, 0] // 100)).pvalue > 1e-3
    assert stats.chisquare(np.bincount(episodes.support.ravel(), minlength=1000)).pvalue > 1e-3
    # Adjacent images in a dataset are often similar, so the offset from support to query must be uniform too.
    offsets = (episodes.queries[:, 0] - episodes.support[:, 0]) % 100
    assert stats.chisquare(np.bincount(offsets)[1:]).pvalue > 1e-3


def test_imbalance_has_the_dirichlet_variance():
    fractions = (collect_episodes(Task(imbalance=2.0)).query_labels == 0).mean(axis=1)
    assert fractions.mean() == pytest.approx(0.2, abs=0.01)
    assert fractions.var() == pytest.approx(stats.dirichlet.var([2.0] * 5)[0], rel=0.1)


@pytest.mark.parametrize("chunk_size", [7, 1024, 1500])
def test_episodes_are_independent_of_chunk_size_and_episode_count(chunk_size):
    actual = collect_episodes(Task(), 3100, chunk_size).queries
    np.testing.assert_array_equal(actual, collect_episodes(Task()).queries[:3100])


def test_samplers_accept_numpy_constants_inside_jit():
    def sample_indices(key, step):
        pairs = sample_pairs(key, step, batch_size=4, class_sizes=CLASS_SIZES, image_count=CLASS_SIZES.sum())
        return pairs, sample_episode(key, CLASS_SIZES, way=3, shot=1, queries=4)

    pairs, episode = jax.eval_shape(sample_indices, jax.random.PRNGKey(0), 0)
    assert (pairs.shape, episode.support.shape, episode.queries.shape) == ((4, 2), (3,), (12,))


@pytest.mark.parametrize(
    ("sampler", "arguments", "message"),
    [
        (sample_batch, (np.arange(2), 4, 10), "step must be"),
        (sample_batch, (0, 0, 10), "batch_size must be an int of at least 1, not 0"),
        (sample_batch, (0, 4.0, 10), r"batch_size must be an int of at least 1, not 4\.0"),
        (sample_batch, (0, 4, 0), "image_count must be an int of at least 1, not 0"),
        (jax.jit(sample_batch), (0, 4, 10), "batch_size must be static.*static_argnames"),
        (sample_pairs, (0, 4, CLASS_SIZES / 2, 27), "class_sizes must be"),
        (sample_pairs, (0, 4, CLASS_SIZES, 30), "image_count must be 27"),
        (sample_episode, (CLASS_SIZES[None], 2, 1, 1), "class_sizes must be"),
        (sample_episode, (CLASS_SIZES, 5, 1, 1), "way must be at most 4"),
        (sample_episode, (CLASS_SIZES, 2, 0, 1), "shot must be an int of at least 1, not 0"),
        (sample_episode, (CLASS_SIZES, 2, 1, 0), "queries must be an int of at least 1, not 0"),
        (sample_episode, (CLASS_SIZES, 2, 1, 5), r"6 images per class, but class_sizes\[2\] is 5"),
        (sample_episode, (CLASS_SIZES, 2, 1, 1, -1.0), "imbalance must be a finite number"),
        (jax.jit(sample_episode), (CLASS_SIZES, 2, 1, 1), "way must be static"),
    ],
)
def test_invalid_argument_is_named(sampler, arguments, message):
    with pytest.raises(UserError, match=message):
        sampler(KEY, *arguments)
