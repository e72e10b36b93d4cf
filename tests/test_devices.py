"""Multi-device tests on virtual CPU devices, and multi-host tests with two processes on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
import variants
from samples import make_pattern_images, write_class_images

import fsljax
from fsljax.classifiers import CLASSIFIERS
from fsljax.serialization import run_directory

pytestmark = pytest.mark.slow


def start_process(arguments, device_count, program=("-m", "fsljax.main")):
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": str(device_count)}
    command = [sys.executable, *program, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def wait_for_output(process):
    try:
        stdout, _ = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0
    return stdout


def run_on_four_devices(arguments):
    """Returns the command's JSON output."""
    return json.loads(wait_for_output(start_process(arguments, device_count=4)))


def start_two_hosts(arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _, free_port = probe.getsockname()
    options = [f"--coordinator=127.0.0.1:{free_port}", "--processes=2"]
    return [start_process([*arguments, *options, f"--process-id={index}"], device_count=1) for index in (0, 1)]


def read_losses(workdir):
    return [record["loss"] for record in run_directory.read_metrics(workdir) if "loss" in record]


def get_accuracies(evaluation):
    return [row["accuracy"] for row in evaluation["results"]]


def test_four_devices_match_one_with_an_indivisible_batch_size(train_arguments, cli, tmp_path):
    arguments = [*train_arguments, "--config.batch=7", "--config.epochs=1", "--config.eval.tune=False", "--json"]
    evaluation = run_on_four_devices([*arguments, "--config.stream=yes", "--workdir", tmp_path / "four"])
    assert cli(*arguments, "--workdir", tmp_path / "one").status == 0
    assert read_losses(tmp_path / "four")[:4] == pytest.approx(read_losses(tmp_path / "one")[:4], rel=1e-3)
    assert get_accuracies(fsljax.evaluate(tmp_path / "four")) == pytest.approx(get_accuracies(evaluation), abs=0.05)


def test_tuning_runs_and_every_classifier_matches_on_four_devices(trained_workdir, cli, tmp_path):
    for label in range(15):
        write_class_images(tmp_path / "data" / f"other{label}", make_pattern_images(100 + label, 20, noise=300))
    options = ["--data", tmp_path / "data", "--json"]
    tuning = run_on_four_devices(["tune", "--model", trained_workdir, *options, "--out", tmp_path / "tuned"])
    assert tuning["readout"]["classifiers"]
    arguments = ["evaluate", "--model", tmp_path / "tuned", *options, "--shot=5", "--episodes=400"]
    arguments.append(f"--classifier={','.join(CLASSIFIERS)}")
    expected = get_accuracies(cli(*arguments).json)
    assert get_accuracies(run_on_four_devices(arguments)) == pytest.approx(expected, abs=0.1)


def test_every_method_shards_its_computation():
    process = start_process(["operations"], device_count=3, program=[variants.__file__])
    for method, flops_per_device in json.loads(wait_for_output(process)).items():
        assert flops_per_device < 0.4 * variants.count_flops_per_device(method), method


def test_two_hosts_train_and_only_the_first_writes_output(trained_workdir, train_arguments, tmp_path):
    first_output, second_output = map(
        wait_for_output, start_two_hosts([*train_arguments, "--workdir", tmp_path, "--json"])
    )
    expected = get_accuracies(fsljax.evaluate(tmp_path))
    assert get_accuracies(json.loads(first_output)) == pytest.approx(expected, abs=0.05)
    assert "results" not in second_output
    assert len(list((tmp_path / "tensorboard").iterdir())) == 1
    assert len(read_losses(tmp_path)) == 40
    assert read_losses(tmp_path)[:4] == pytest.approx(read_losses(trained_workdir)[:4], rel=1e-3)


def test_killed_multi_host_run_resumes_on_one_device(train_arguments, cli, tmp_path):
    processes = start_two_hosts([*train_arguments, "--workdir", tmp_path])
    while all(process.poll() is None for process in processes) and not (tmp_path / "checkpoints" / "16").exists():
        time.sleep(0.01)
    for process in reversed(processes):
        process.kill()
        process.communicate()
    outcome = cli(*train_arguments, "--workdir", tmp_path)
    assert outcome.status == 0
    assert "Resuming at step" in outcome.err
    assert "damaged" not in outcome.err
    assert len(read_losses(tmp_path)) == 40
