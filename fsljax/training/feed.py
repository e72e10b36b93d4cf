"""Feeds the training images to the step: resident on the device, or streamed from their memory map."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fsljax import devices
from fsljax.datasets.store import Split
from fsljax.inference.embedding import prefetch
from fsljax.methods.base import Batch, Method
from fsljax.training.step import sample_indices

_MAX_RESIDENT_FRACTION = 0.25  # of the device's memory; the rest is for activations
_STEPS_PER_SAMPLING_CALL = 1024


def should_stream(stream_option: str, split: Split) -> bool:
    """Resolve `config.stream`."""
    is_too_large = len(split) * split.image_bytes > _MAX_RESIDENT_FRACTION * devices.get_memory_bytes()
    return is_too_large if stream_option == "auto" else stream_option == "yes"


def get_batch_shapes(split: Split, method: Method, step_count: int, stream: bool) -> Batch:
    """Return the shapes of a dispatch's data, so that the step can be compiled before any image is read."""
    leading_shape: tuple[int, ...] = (len(split),)
    sharding = devices.get_sharding()
    if stream:
        indices = jax.eval_shape(lambda: sample_indices(method, np.uint32(0), jnp.zeros((), int), step_count))
        leading_shape = step_count, devices.round_up_to_device_count(indices.shape[1])
        sharding = devices.get_sharding(None, "data")
    rows: list[Any] = [split.pictures(0), split.aspects[0], split.labels[0]]
    shapes: list[Any] = [
        jax.ShapeDtypeStruct((*leading_shape, *row.shape), row.dtype, sharding=sharding) for row in rows
    ]
    return Batch(*shapes)


def iterate_resident_batches(split: Split) -> Iterator[Batch]:
    """Yield the whole split, on the device, for every dispatch."""
    return itertools.repeat(devices.put_on_mesh(Batch(split.pictures(), split.aspects, split.labels)))  # type: ignore[arg-type]


def iterate_streamed_batches(split: Split, method: Method, seed: np.uint32, first_steps: range) -> Iterator[Batch]:
    """Yield the images of each dispatch that starts at one of `first_steps`, read while the previous one runs."""
    # Sampling queues behind the training on the device, so one call serves many dispatches.
    span = first_steps.step * math.ceil(_STEPS_PER_SAMPLING_CALL / first_steps.step)
    sample_span = jax.jit(functools.partial(sample_indices, method, step_count=span))
    get_span_indices = functools.lru_cache(2)(lambda first_step: np.asarray(sample_span(seed, first_step)))
    field_readers: list[Any] = [split.pictures, split.aspects.take, split.labels.take]

    def read_batch(first_step: int) -> Batch:
        offset = (first_step - first_steps.start) % span
        indices = get_span_indices(first_step - offset)[offset : offset + first_steps.step]
        padding = devices.round_up_to_device_count(indices.shape[1]) - indices.shape[1]
        indices = np.pad(indices, ((0, 0), (0, padding)))

        def read_sharded(read_field: Callable[[Any], Any]) -> jax.Array:
            # Each host reads only the shards of its own devices.
            shape, sharding = (*indices.shape, *read_field(0).shape), devices.get_sharding(None, "data")
            return jax.make_array_from_callback(shape, sharding, lambda shard: read_field(indices[shard[:2]]))  # type: ignore[index]

        return Batch(*map(read_sharded, field_readers))

    with ThreadPoolExecutor(3) as pool:
        for future in prefetch(prefetch(pool.submit(read_batch, first_step) for first_step in first_steps)):
            yield future.result()
