"""Compiles each config's training step, embedding and scoring for NVIDIA GPUs, on a machine without one.

    pip install ".[cuda12]"
    python scripts/compile_for_gpu.py [--cards=t4,h100] [CONFIG[,KEY=VALUE...] ...]

The default is every shipped config. Episodic configs are compiled at 5 shots, which needs the most memory. The script
prints the memory that the compiler reserves, and fails if a program does not compile or fit. Nothing is executed, so
speed is not measured and cuDNN's workspace is not counted.
"""

import argparse
import functools
import os
import sys
from typing import Any, NamedTuple

os.environ["XLA_FLAGS"] = (
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_cub_radix_sort=false "  # these need a real GPU
    "--xla_gpu_enable_triton_gemm=false "  # without autotuning, Triton tries only one tiling, which can fail
    "--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations=true"  # no kernel will run
)
os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh

import fsljax
from fsljax import devices
from fsljax.config.files import list_shipped_configs
from fsljax.config.recipes import get_preprocessing
from fsljax.datasets.store import INDEX_DTYPE, Split
from fsljax.datasets.tasks import Task
from fsljax.evaluation import scoring
from fsljax.methods import METHODS
from fsljax.methods.base import TrainingContext
from fsljax.training import plan, step

JAX_MEMORY_FRACTION = 0.75  # the fraction of GPU memory that JAX preallocates by default


class GpuSpec(NamedTuple):
    compute_capability: tuple[int, int]
    memory_bytes: float
    bytes_per_second: float
    core_count: int
    threads_per_core: int
    fpus_per_core: int
    shared_kib_per_core: int
    l2_mib: int
    clock_ghz: float


GPU_SPECS = {
    "t4": GpuSpec((7, 5), 15.8e9, 320e9, 40, 1024, 64, 64, 4, 1.59),
    "h100": GpuSpec((9, 0), 85e9, 3352e9, 132, 2048, 128, 228, 50, 1.98),
}
# (base classes, images per class, stored image size). Any other dataset is assumed to have CUB's shape.
DATASET_SHAPES = {
    "cifar_fs": (64, 600, 32),
    "glyphs": (65, 80, 32),
    "mini_imagenet": (64, 600, 84),
    "tiered_imagenet": (351, 1278, 84),
}
CUB_SHAPE = (100, 59, 224)


def format_target_config(name: str, gpu: GpuSpec) -> str:
    """Returns XLA's GpuTargetConfigProto in text format."""
    limits = {
        "core_count": gpu.core_count,
        "fpus_per_core": gpu.fpus_per_core,
        "clock_rate_ghz": gpu.clock_ghz,
        "device_memory_size": int(gpu.memory_bytes),
        "memory_bandwidth": int(gpu.bytes_per_second),
        "l2_cache_size": gpu.l2_mib * 2**20,
        "shared_memory_per_core": gpu.shared_kib_per_core * 2**10,
        "shared_memory_per_block_optin": (gpu.shared_kib_per_core - 1) * 2**10,
        "shared_memory_per_block": 48 * 2**10,
        "threads_per_core_limit": gpu.threads_per_core,
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "cuda_compute_capability": "{{ major: {} minor: {} }}".format(*gpu.compute_capability),
    }
    device_info = " ".join(f"{key}: {value}" for key, value in limits.items())
    versions = "dnn_version_info { major: 9 minor: 10 } runtime_version { major: 12 minor: 9 }"
    return f'platform_name: "CUDA" device_description_str: "{name}" {versions} gpu_device_info {{ {device_info} }}'


def patch_devices(name: str, gpu: GpuSpec) -> None:
    """Patches `fsljax.devices` to describe `gpu`."""
    target_config = format_target_config(name, gpu)
    topology = topologies.get_topology_desc(platform="cuda", target_config=target_config, topology="1x1x1")
    mesh = Mesh(np.array(topology.devices), ("data",), axis_types=(AxisType.Auto,))
    devices.get_mesh = lambda: mesh  # type: ignore[assignment]
    devices.is_cpu_backend = lambda: False
    devices.put_on_mesh = lambda tree: tree  # type: ignore[assignment, misc]
    devices.get_native_dtype = lambda: "bfloat16" if gpu.compute_capability >= (8, 0) else "float32"
    devices.get_memory_bytes = lambda: int(JAX_MEMORY_FRACTION * gpu.memory_bytes)
    jax.clear_caches()  # cached traces refer to the previous GPU's mesh


def make_placeholder_split(class_count: int, class_size: int, image_size: int) -> Split:
    index = np.zeros(class_count * class_size, INDEX_DTYPE)
    pixels = np.zeros((1, image_size, image_size, 3), np.uint8)
    class_names = tuple(map(str, range(class_count)))
    return Split("train", class_names, np.full(class_count, class_size, np.int32), index, pixels)


def compute_required_bytes(cache: dict[str, int], function: Any, *arguments: Any) -> int:
    """Compiles `function` and returns its memory use. Many configs share a program, so `cache` is keyed by its text."""
    abstract_arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=devices.get_sharding()), arguments
    )
    lowered = jax.jit(function).lower(*abstract_arguments)
    program_text = lowered.as_text()
    if program_text not in cache:
        cache[program_text] = plan.get_required_bytes(lowered.compile())
    return cache[program_text]


def measure_config(name: str, overrides: dict[str, Any], cache: dict[str, int]) -> tuple[dict[str, int], list[str]]:
    """Returns the required bytes of each program, and notes on the training step's execution plan."""
    config = fsljax.load_config(name, overrides)
    if config.method in ("renet", "dense_episodes"):
        config = fsljax.load_config(name, {"shot": 5, **overrides})
    split = make_placeholder_split(*DATASET_SHAPES.get(config.data, CUB_SHAPE))
    context = TrainingContext(config, split, get_preprocessing(config))
    execution_plan = plan.make_plan(context, METHODS[config.method])
    network = execution_plan.method.network
    init_variables = functools.partial(step.init_variables, execution_plan.method, config.model.size, np.uint32(0))
    variables = jax.eval_shape(init_variables)

    def make_model(variables: Any) -> fsljax.Model:
        return fsljax.Model(network, variables, context.preprocessing)

    model = make_model(variables)
    classifier_names = network.classifiers(None) or ("prototype", "ridge_regression")
    classifiers = [model.resolve_classifier(classifier_name) for classifier_name in classifier_names]
    feature_kind = classifiers[0].features

    def embed(variables: Any, images: Any) -> Any:
        return make_model(variables).get_encoder(feature_kind).function(images)

    images = jax.ShapeDtypeStruct((model.get_encoder(feature_kind).batch_size, *split.pixels.shape[1:]), np.uint8)
    feature_shape = jax.eval_shape(embed, variables, images).shape[1:]
    task = Task(shot=5)
    chunk_size = scoring.get_chunk_size(
        classifiers[0].classifier, np.zeros((1, *feature_shape)), task, config.eval.episodes
    )
    episodes = jax.ShapeDtypeStruct((chunk_size, task.image_count, *feature_shape), np.float32)
    score_chunk = functools.partial(scoring.score_chunk, task)
    required_bytes = {
        "step": plan.get_required_bytes(execution_plan.program),
        "embedding": compute_required_bytes(cache, embed, variables, images),
        "scoring": max(
            compute_required_bytes(cache, score_chunk, resolved.classifier, episodes, None) for resolved in classifiers
        ),
    }
    notes = []
    if execution_plan.stream:
        notes.append("streaming")
    if network.encoder.recompute:
        notes.append("recomputing")
    return required_bytes, notes


def check_config(gpu_name: str, config_spec: str, cache: dict[str, int]) -> bool:
    """Prints the memory use of `CONFIG[,KEY=VALUE...]`. Returns whether it compiles and fits."""
    name, *overrides = config_spec.split(",")
    try:
        required_bytes, notes = measure_config(name, dict(override.split("=") for override in overrides), cache)
    except (fsljax.UserError, jax.errors.JaxRuntimeError) as error:
        print(f"{gpu_name} {config_spec}: FAILED: {error}", flush=True)
        return False
    fits = max(required_bytes.values()) <= devices.get_memory_bytes()
    if not fits:
        notes.append("DOES NOT FIT")
    sizes = [f"{program} {byte_count / 1e9:.1f} GB" for program, byte_count in required_bytes.items()]
    print(f"{gpu_name} {config_spec}: {', '.join(sizes + notes)}", flush=True)
    return fits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("configs", nargs="*", default=list(list_shipped_configs()), metavar="CONFIG")
    parser.add_argument("--cards", default=",".join(GPU_SPECS), help="comma-separated GPU models")
    args = parser.parse_args()
    devices.get_mesh()  # enables the compilation cache
    exit_code = 0
    for gpu_name in args.cards.split(","):
        patch_devices(gpu_name, GPU_SPECS[gpu_name])
        cache: dict[str, int] = {}
        for config_spec in args.configs:
            if not check_config(gpu_name, config_spec, cache):
                exit_code = 1
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
