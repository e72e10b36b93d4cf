"""Benchmarks fsljax against PyTorch in one run. On a CPU the problem sizes are smaller.

    python scripts/benchmark.py [SECTION ...] [--renet-code=DIR]

Requires torch, torchvision, transformers, easyfsl, onnx and onnxruntime. Each section runs in its own process, so that
the libraries can share a GPU. Times are medians of alternating runs, each directly after a warm-up run.
"""

import argparse
import contextlib
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import torch
import torch_baseline
import workloads
from workloads import TrainingWorkload

import fsljax
from fsljax import devices
from fsljax.cli.huge_pages import restart_with_huge_pages

IS_CPU = devices.is_cpu_backend()
STEPS_PER_CALL = 1 if IS_CPU else 20
FSLJAX_COMMAND = [sys.executable, "-m", "fsljax.main"]
# A child's peak memory starts from that of the process that forked it, so a small intermediate process runs it.
PEAK_MEMORY_SCRIPT = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def measure_median_seconds(*functions: Callable[[], Any], round_count: int = 3 if IS_CPU else 7) -> list[float]:
    """Times `functions` in alternation for `round_count` rounds, and returns the median of each."""

    def measure_seconds(function: Callable[[], Any]) -> float:
        function()  # the first call after a pause is slowed by cold memory and the other library's spinning threads
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    for function in functions:  # compile
        function()
    rounds = [[measure_seconds(function) for function in functions] for _ in range(round_count)]
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def benchmark_step(_: argparse.Namespace) -> None:
    time_bfau_steps([("resnet12", 1, 32)])


def benchmark_bfau(_: argparse.Namespace) -> None:
    time_bfau_steps([("resnet12", 0.25, 32), ("resnet12", 1, 84), ("resnet18", 1, 32)])


def time_bfau_steps(cases: list[tuple[str, float, int]]) -> None:
    """Each case is (backbone, width, image size). The PyTorch baseline has a cosine head and no dropout."""
    matmul, matmul_flops = workloads.make_matmul_workload(2048 if IS_CPU else 8192)
    peak_flops = matmul_flops / measure_median_seconds(matmul)[0]
    print(f"Peak throughput of a large matrix product: {peak_flops / 1e12:.2f} TFLOP/s")
    pair_counts = {32: 16, 84: 2} if IS_CPU else {32: 56, 84: 32}
    for backbone, width, image_size in cases:
        pair_count = pair_counts[image_size]
        overrides = {"model.backbone": backbone, "model.width": width, "model.size": image_size, "batch": pair_count}
        workload = TrainingWorkload("bfau_cifarfs", overrides, image_size)
        widths = workload.method.network.encoder.widths
        eager_steps, compiled_steps = (
            torch_baseline.make_training_steps(backbone, widths, image_size, pair_count, use_compile, STEPS_PER_CALL)
            for use_compile in (False, True)
        )
        seconds, eager_seconds, compiled_seconds = measure_median_seconds(
            workload.make_steps(STEPS_PER_CALL), eager_steps, compiled_steps
        )
        print(
            f"BFAU step, {backbone}, width {width}, {image_size} px, {pair_count} pairs: "
            f"{1e3 * seconds / STEPS_PER_CALL:.2f} ms, "
            f"{eager_seconds / seconds:.2f}x eager, {compiled_seconds / seconds:.2f}x torch.compile, "
            f"{torch_baseline.count_flops(eager_steps) / seconds / peak_flops:.0%} of peak"
        )


def benchmark_renet(args: argparse.Namespace) -> None:
    query_count, batch_size = (2, 8) if IS_CPU else (15, 64)
    for shot in (1,) if IS_CPU else (1, 5):
        overrides = {"shot": shot, "renet.queries": query_count, "batch": batch_size}
        functions = [
            TrainingWorkload("renet_cifarfs", {**overrides, "renet.cross": variant}).make_steps(STEPS_PER_CALL)
            for variant in ("none", "csa", "caa")
        ]
        if args.renet_code:
            reference_step, _ = torch_baseline.load_reference_renet(args.renet_code, shot, query_count, batch_size)
            functions.append(reference_step)
        renet_seconds, csa_seconds, caa_seconds, *reference_seconds = measure_median_seconds(*functions)
        step_seconds = renet_seconds / STEPS_PER_CALL
        speedup = f", {reference_seconds[0] / step_seconds:.2f}x the authors' code" if args.renet_code else ""
        print(
            f"RENet step, {shot}-shot, {query_count} queries per class, {batch_size} additional images: "
            f"{1e3 * step_seconds:.1f} ms{speedup}; on the same images "
            f"CSA costs {csa_seconds / renet_seconds:.2f} times that and CAA {caa_seconds / renet_seconds:.2f}"
        )


def benchmark_evaluation(args: argparse.Namespace) -> None:
    class_size, episode_count = (20, 20) if IS_CPU else (600, 2000)
    cases = (
        ("renet_cifarfs", "attention"),
        ("renet_caa_cifarfs", "attention"),
        ("renet_caa_cifarfs", "attention_transductive"),
    )
    for config_name, classifier in cases:
        model = TrainingWorkload(config_name, {}).init_model()
        evaluate = workloads.make_evaluation_workload(model, classifier, 1, class_size, episode_count)
        (seconds,) = measure_median_seconds(evaluate, round_count=1)
        line = (
            f"{config_name}, {classifier}, 1-shot, {episode_count} episodes, "
            f"embedding {workloads.TEST_CLASS_COUNT * class_size} images: {seconds:.2f} s"
        )
        if args.renet_code and config_name == "renet_cifarfs":
            _, reference_episode = torch_baseline.load_reference_renet(args.renet_code, 1, 15, 1)
            (reference_episode_seconds,) = measure_median_seconds(reference_episode)
            line += f", {episode_count * reference_episode_seconds / seconds:.1f}x the authors' code"
        print(line)


def benchmark_embedding(_: argparse.Namespace) -> None:
    image_counts = {32: 640, 84: 96, 224: 48} if IS_CPU else {32: 12_288, 84: 4096, 224: 2048}
    for backbone, image_size in (("resnet12", 32), ("resnet12", 84), ("resnet50", 224)):
        workload = TrainingWorkload("bfau_cifarfs", {"model.backbone": backbone, "model.size": image_size})
        model = workload.init_model().at(precision="auto")
        images = workloads.make_random_split(1, image_counts[image_size], image_size).pixels
        batch_size = model.get_encoder("pooled").batch_size
        torch_embed = torch_baseline.make_embedding_workload(
            backbone, model.network.encoder.widths, torch.from_numpy(images), batch_size
        )
        seconds, eager_seconds = measure_median_seconds(functools.partial(model.embed, images), torch_embed)
        print(
            f"Embedding, {backbone}, {image_size} px: {len(images) / seconds:.0f} images/s, "
            f"{eager_seconds / seconds:.2f}x eager"
        )


def benchmark_streaming(_: argparse.Namespace) -> None:
    workload = TrainingWorkload("bfau_miniimagenet", {"batch": 2} if IS_CPU else {}, stored_size=224)
    resident_seconds, streamed_seconds = measure_median_seconds(
        workload.make_steps(STEPS_PER_CALL),
        workload.make_steps(STEPS_PER_CALL, stream=True),
        round_count=8 if IS_CPU else 30,
    )
    print(
        "Streaming at 84 px, from a store of 224 px in the page cache: "
        f"{resident_seconds / streamed_seconds:.0%} of the resident speed"
    )


class ResourceUsage(NamedTuple):
    seconds: float
    peak_gigabytes: float


def measure_command(command: list[Any]) -> ResourceUsage:
    start = time.perf_counter()
    kilobytes = int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, *command]))
    return ResourceUsage(time.perf_counter() - start, kilobytes * 1024 / 1e9)


def get_script_command(name: str) -> list[Any]:
    return [sys.executable, Path(__file__).with_name(f"{name}.py")]


@contextlib.contextmanager
def make_workspace() -> Iterator[Path]:
    """Yields a temporary directory, and sets `FSLJAX_HOME` to its subdirectory `home`."""
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, FSLJAX_HOME=f"{directory}/home"):
        yield Path(directory)


def benchmark_training_run(method: str, args: argparse.Namespace) -> None:
    """Times a whole command on as many images as CIFAR-FS has. Only fsljax also validates and tests, briefly."""
    config_name = f"{method}_cifarfs"
    config = fsljax.load_config(config_name, {"epochs": args.epochs} if args.epochs else {})
    way, shot, query_count = config.episodic.way, config.shot, config.episodic.queries
    step_count = config.epochs * (64 * 600 // (way * (shot + query_count)))
    overrides = [f"--config.eval.{setting}" for setting in ("shots=(1,)", "episodes=10", "val_episodes=10")]
    overrides.append(f"--config.epochs={config.epochs}")
    with make_workspace() as root:
        workloads.write_arrays(root)
        measure_command([*FSLJAX_COMMAND, "data", root / "data.npz"])
        paths = [f"--data={root}/data.npz", f"--workdir={root}/{method}"]
        seconds = measure_command([*FSLJAX_COMMAND, "train", f"--config={config_name}", *paths, *overrides]).seconds
        torch_arguments = [method, root / "base.npy", *map(str, (step_count, way, shot, query_count))]
        torch_seconds = measure_command([*get_script_command("torch_classic"), *torch_arguments]).seconds
    print(
        f"{method}, {step_count} steps, whole command: {seconds:.0f} s, {torch_seconds / seconds:.2f}x PyTorch",
        flush=True,
    )


def measure_predict(
    root: Path, query_directory: str, *options: str, use_cached_features: bool = False
) -> ResourceUsage:
    if not use_cached_features:
        shutil.rmtree(root / "home" / "pictures", ignore_errors=True)
    return measure_command(
        [*FSLJAX_COMMAND, "predict", "--support", root / "support", *options, root / query_directory]
    )


def measure_predict_baselines(root: Path, query_directory: str) -> list[float]:
    """Returns the seconds that transformers and ONNX Runtime take."""
    commands = [get_script_command("transformers_predict"), [*get_script_command("onnx_predict"), root / "int8.onnx"]]
    return [measure_command([*command, root / "support", root / query_directory]).seconds for command in commands]


def benchmark_predict(args: argparse.Namespace) -> None:
    """Weights and compiled programs are cached. Features are not, except in the last measurement."""
    with make_workspace() as root:
        workloads.write_jpegs(root, args.photos, 1000)
        for query_count in (1, 600):  # each subset's directory is named after its size
            (root / str(query_count)).mkdir()
            for path in sorted((root / "queries").iterdir())[:query_count]:
                (root / str(query_count) / path.name).hardlink_to(path)
        measure_predict_baselines(root, "1")  # converts the model to ONNX, and fills the page cache
        measure_predict(root, "1", f"--save={root}/saved.fsl")

        variants_by_directory: dict[str, list[list[str]]] = {
            "1": [[], [f"--support={root}/saved.fsl"]],
            "600": [["--size=168", "--precision=int8"], []],
        }
        for query_directory, variants in variants_by_directory.items():
            transformers_seconds, onnx_seconds = measure_predict_baselines(root, query_directory)
            for options in variants:
                measure_predict(root, "1", *options)  # compiles
                seconds, gigabytes = measure_predict(root, query_directory, *options)
                print(
                    f"predict {' '.join(options)}, {query_directory} image(s): {seconds:.1f} s, {gigabytes:.2f} GB, "
                    f"{transformers_seconds / seconds:.2f}x transformers, "
                    f"{onnx_seconds / seconds:.2f}x ONNX Runtime in int8",
                    flush=True,
                )

        measure_predict(root, "queries", use_cached_features=True)
        shutil.copy(next((root / "queries").iterdir()), next((root / "support").iterdir()) / "new.jpg")
        seconds = measure_predict(root, "queries", use_cached_features=True).seconds
        print(f"predict, 1,000 cached images, after adding a support image: {seconds:.1f} s")


def benchmark_startup(_: argparse.Namespace) -> None:
    (help_seconds,) = measure_median_seconds(lambda: subprocess.run([*FSLJAX_COMMAND, "--help"], capture_output=True))
    print(f"fsljax --help: {help_seconds:.2f} s")
    with make_workspace() as root:
        subprocess.run([*FSLJAX_COMMAND, "data", "glyphs"], capture_output=True, check=True)
        options = ["--config=bfau_cifarfs", "--data=glyphs", f"--config.batch={2 if IS_CPU else 56}"]
        for cache_state in ("cold", "warm"):
            command = [*FSLJAX_COMMAND, *options, f"--workdir={root}/{cache_state}"]
            start = time.perf_counter()
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
                assert process.stderr
                next(line for line in process.stderr if " loss " in line)
                print(f"Time to the first step, {cache_state} cache: {time.perf_counter() - start:.1f} s")
                process.kill()


SECTIONS: dict[str, Callable[[argparse.Namespace], None]] = {
    "step": benchmark_step,
    "bfau": benchmark_bfau,
    "renet": benchmark_renet,
    "protonet": functools.partial(benchmark_training_run, "protonet"),
    "maml": functools.partial(benchmark_training_run, "maml"),
    "evaluation": benchmark_evaluation,
    "embedding": benchmark_embedding,
    "streaming": benchmark_streaming,
    "predict": benchmark_predict,
    "startup": benchmark_startup,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--renet-code", default="", metavar="DIR", help="a checkout of the RENet authors' code")
    parser.add_argument("--photos", default="", metavar="DIR", help="real JPEG files to use instead of synthetic ones")
    parser.add_argument("--epochs", type=int, default=0, help="override the epoch count of protonet and maml")
    args = parser.parse_args()
    restart_with_huge_pages()  # as the fsljax command does; PyTorch benefits too
    if len(args.sections) == 1:
        SECTIONS[args.sections[0]](args)
        return
    print(f"{devices.describe_devices()}; jax {jax.__version__}, torch {torch.__version__}", flush=True)
    options = [f"--renet-code={args.renet_code}", f"--photos={args.photos}", f"--epochs={args.epochs}"]
    exit_codes = [
        subprocess.run([sys.executable, __file__, section, *options]).returncode
        for section in args.sections or SECTIONS
    ]
    sys.exit(max(exit_codes))


if __name__ == "__main__":
    main()
