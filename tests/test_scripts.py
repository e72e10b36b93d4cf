"""Smoke tests on tiny inputs, because the scripts depend on fsljax's internals. No test checks their timings."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from samples import make_distinct_images, write_class_images

SCRIPTS_DIRECTORY = Path(__file__).parents[1] / "scripts"
# Logs the start and end of each job. A training job ends only after a second one has started.
FAKE_PYTHON = """#!/bin/sh
case "$*" in *benchmark.py*) kind=benchmark;; *train*) kind=train;; *) exit 1;; esac
echo "start $kind" >> calls
for _ in $(seq 200); do [ $kind = train ] && [ $(grep -c 'start train' calls) -lt 2 ] && sleep 0.05; done
echo "end $kind" >> calls
"""


@pytest.fixture(autouse=True)
def _scripts_on_path(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS_DIRECTORY)


@pytest.mark.slow
def test_photos_script_prints_a_row_per_dataset(trained_workdir, tmp_path):
    for index in range(4):
        write_class_images(tmp_path / f"set{index // 2}" / f"class{index}", make_distinct_images(index, 28))
    for name in ("set0", "set1"):  # the section `unsure` holds one class out
        write_class_images(tmp_path / name / "third", make_distinct_images(9, 28))
    sections = ["frozen", "unsure", "suggestions", "unequal", "estimate", "mislabelled", "confirm", "bursts"]
    options = [f"--model={trained_workdir}", "--draws=1", "--burst-draws=1", "--shots=2"]
    command = [sys.executable, SCRIPTS_DIRECTORY / "photos.py", tmp_path, *sections, *options]
    output = subprocess.check_output(command, text=True)
    mean_rows = [line.split()[1:] for line in output.splitlines() if line.startswith("  mean")]
    assert len(mean_rows) == output.count("  set1") == 14
    assert float(mean_rows[1][0]) > 50


@pytest.mark.slow
def test_benchmark_workloads_train_and_evaluate():
    workloads = importlib.import_module("workloads")
    overrides = {"model.width": 0.0625, "model.size": 16, "batch": 2}
    workload = workloads.TrainingWorkload("bfau_cifarfs", overrides, stored_size=16)
    run_step = workload.make_steps(1)
    run_step()
    model = workload.init_model()
    evaluate = workloads.make_evaluation_workload(model, "prototype", shot=1, class_size=16, episode_count=200)
    assert np.mean(evaluate()) == pytest.approx(20, abs=3)  # the images are random


def run_gpu_script(directory, steps):
    """Runs measure_on_gpu.sh in `directory`, with `FAKE_PYTHON` as its interpreter."""
    (directory / "python").write_text(FAKE_PYTHON)
    (directory / "python").chmod(0o755)
    environment = {**os.environ, "PATH": f"{directory}{os.pathsep}{os.environ['PATH']}", "STEPS": steps}
    command = [SCRIPTS_DIRECTORY / "measure_on_gpu.sh"]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


@pytest.mark.skipif(sys.platform != "linux", reason="the script needs bash 4.3")
def test_gpu_script_runs_benchmarks_exclusively_and_training_concurrently(tmp_path):
    result = run_gpu_script(tmp_path, "benchmark bfau tests control benchmark_rest")
    benchmark_calls = ["start benchmark", "end benchmark"]
    training_calls = ["start train", "start train", "end train", "end train"]
    assert (tmp_path / "calls").read_text().splitlines() == benchmark_calls + training_calls + benchmark_calls
    assert result.returncode == 1
    assert "tests FAILED" in result.stdout
    assert "control finished" in result.stdout
