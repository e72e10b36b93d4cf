"""The device mesh, sharding helpers and hardware capabilities."""

import functools
import os
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from fsljax import console, files


def initialize_distributed(coordinator: str | None, process_count: int | None, process_id: int | None) -> None:
    """Joins a multi-host run, and disables logging on every process but the first.

    On a TPU pod or under Slurm, JAX detects the arguments that are None.

    Args:
        coordinator: The `HOST:PORT` address of process 0.
        process_count: The number of processes.
        process_id: The index of this process.
    """
    jax.distributed.initialize(coordinator, process_count, process_id)
    if not is_main_process():
        console.disable_logging()


@functools.cache
def get_mesh() -> Mesh:
    """Returns a mesh of all devices along one "data" axis.

    Every compiled function needs the mesh first, so this also enables the persistent compilation cache.
    """
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(files.get_cache_directory() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    return Mesh(np.array(jax.devices()), ("data",), axis_types=(AxisType.Auto,))


def get_sharding(*axes: str | None) -> NamedSharding:
    """Returns the sharding `PartitionSpec(*axes)` on the mesh. Without `axes`, it is fully replicated."""
    return NamedSharding(get_mesh(), PartitionSpec(*axes))


def put_on_mesh(tree: PyTree, *axes: str | None) -> PyTree:
    """Transfers host arrays to the mesh.

    Args:
        tree: Arrays, of which every process holds a full copy.
        *axes: The mesh axis for each array dimension. Without any, the arrays are replicated.

    Returns:
        The same tree of device arrays.
    """

    def put_leaf(leaf: Any) -> Array:
        sharding = get_sharding(*axes)
        if isinstance(leaf, jax.Array) and leaf.sharding == sharding:
            return leaf
        host_array = np.asarray(leaf)
        return jax.make_array_from_callback(host_array.shape, sharding, lambda index: host_array[index])

    return jax.tree.map(put_leaf, tree)


def shard_batch(tree: PyTree) -> PyTree:
    """Under `jit`, shards the leading axis of `tree` over the devices. Its size need not be divisible."""
    return jax.lax.with_sharding_constraint(tree, get_sharding("data"))


def gather_batch(tree: PyTree) -> PyTree:
    """Under `jit`, replicates `tree` on every device, so that every host can read it."""
    return jax.lax.with_sharding_constraint(tree, get_sharding())


def round_up_to_device_count(count: int) -> int:
    """Rounds `count` up to a multiple of the number of devices."""
    return count + -count % get_mesh().size


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"


def is_main_process() -> bool:
    return jax.process_index() == 0


def get_native_dtype() -> str:
    """Returns "bfloat16" on TPUs and on GPUs from Ampere on, else "float32". Older GPUs such as the T4 emulate it."""
    device = jax.local_devices()[0]
    if device.platform == "gpu":
        major_version = str(device.compute_capability).partition(".")[0]
        return "bfloat16" if major_version.isdigit() and int(major_version) >= 8 else "float32"
    return "bfloat16" if device.platform == "tpu" else "float32"


def resolve_dtype(dtype: str) -> str:
    """Returns `dtype`, or the device's native dtype for "auto"."""
    return get_native_dtype() if dtype == "auto" else dtype


def has_cpu_bfloat16() -> bool:
    """Whether the backend is a CPU with bfloat16 instructions. XLA's emulation of them is slower than float32."""
    from numpy._core._multiarray_umath import __cpu_features__  # the source of `numpy.show_runtime`

    return is_cpu_backend() and __cpu_features__.get("AVX512BF16", False)


def get_memory_bytes() -> int:
    """Returns the memory capacity of one device."""
    memory_stats = jax.local_devices()[0].memory_stats()
    if memory_stats:
        return memory_stats["bytes_limit"]
    return psutil.virtual_memory().total // jax.local_device_count()


def describe_devices() -> str:
    """Returns the number and kind of the devices, for log messages."""
    if is_cpu_backend():
        return f"{os.cpu_count()} CPU cores"
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"
