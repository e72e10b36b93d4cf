"""Training runs: their outputs, resumption, failure recovery and config validation."""

import functools
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import filelock
import jax
import numpy as np
import pytest
from samples import LOW_RATE_ARGUMENTS, TINY_OVERRIDES, make_pattern_images, read_directory_contents, write_class_images
from variants import make_pattern_split, prepare_training

import fsljax
from fsljax import devices
from fsljax.config.recipes import get_preprocessing
from fsljax.methods import METHODS
from fsljax.methods.base import TrainingContext
from fsljax.serialization import checkpoints, run_directory
from fsljax.training import feed, plan, step

pytestmark = pytest.mark.slow


def assert_same_run(workdir, expected_workdir):
    assert fsljax.load(workdir).digest == fsljax.load(expected_workdir).digest
    assert run_directory.read_metrics(workdir) == run_directory.read_metrics(expected_workdir)
    actual, expected = (
        json.loads((directory / "results.json").read_text()) for directory in (workdir, expected_workdir)
    )
    assert (actual["results"], actual["readout"]) == (expected["results"], expected["readout"])


def list_checkpoint_steps(workdir):
    return sorted(int(path.name) for path in (workdir / "checkpoints").glob("*") if path.name.isdecimal())


@pytest.fixture
def interrupted_run(train_arguments, cli, tmp_path, monkeypatch):
    """The work directory of a run that Ctrl-C stopped just before its fourth checkpoint."""
    save = checkpoints.CheckpointSaver.save

    def save_or_interrupt(saver, checkpoint):
        if checkpoint.step > 24:
            raise KeyboardInterrupt
        save(saver, checkpoint)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.CheckpointSaver, "save", save_or_interrupt)
        assert cli(*train_arguments, "--workdir", tmp_path / "run").assert_error("same command resumes")
    return tmp_path / "run"


def test_run_writes_results_checkpoints_and_logs(trained_workdir):
    results = json.loads((trained_workdir / "results.json").read_text())
    assert [(row["classifier"], row["shot"]) for row in results["results"]] == [
        (classifier, shot) for shot in (1, 5) for classifier in ("prototype", "tuned")
    ]
    assert results["results"][0]["accuracy"] > 90
    val_accuracies = {
        record["step"]: record["val_accuracy"]
        for record in run_directory.read_metrics(trained_workdir)
        if "val_accuracy" in record
    }
    assert len(val_accuracies) == 5 and val_accuracies[results["best_step"]] == max(val_accuracies.values())
    assert {results["best_step"], 40} <= set(list_checkpoint_steps(trained_workdir)) and len(
        list_checkpoint_steps(trained_workdir)
    ) <= 3
    assert (trained_workdir / "curves.png").stat().st_size and list((trained_workdir / "tensorboard").glob("events.*"))
    best = checkpoints.select_best_checkpoint(checkpoints.read_checkpoints(trained_workdir))
    jax.tree.map(np.testing.assert_array_equal, best.variables, fsljax.load(trained_workdir).variables)


def test_finished_run_prints_its_results_without_writing(trained_workdir, train_arguments, cli):
    before = read_directory_contents(trained_workdir)
    assert cli(*train_arguments, "--workdir", trained_workdir, "--json").json == json.loads(
        (trained_workdir / "results.json").read_text()
    )
    assert "evaluate --model=" in cli(*train_arguments, "--workdir", trained_workdir).out
    assert read_directory_contents(trained_workdir) == before


def test_different_config_or_data_is_rejected(trained_workdir, train_arguments, cli, class_directories, tmp_path):
    before = read_directory_contents(trained_workdir)
    assert cli(*train_arguments, "--workdir", trained_workdir, "--config.seed=1").assert_error(
        "seed is 0 there and 1 here"
    )
    moved_data = shutil.copytree(class_directories, tmp_path / "moved")
    assert cli(*train_arguments, "--workdir", trained_workdir, "--data", moved_data).status == 0
    write_class_images(moved_data / "class0", make_pattern_images(99, 1))
    assert cli(*train_arguments, "--workdir", trained_workdir, "--data", moved_data).assert_error("different data")
    assert read_directory_contents(trained_workdir) == before


def test_second_process_is_rejected_and_run_resumes_exactly(interrupted_run, trained_workdir, train_arguments, cli):
    before = read_directory_contents(interrupted_run)
    with filelock.FileLock(interrupted_run / ".lock"):
        assert cli(*train_arguments, "--workdir", interrupted_run).assert_error("Another process")
    assert read_directory_contents(interrupted_run) == before
    assert cli("evaluate", "--model", interrupted_run, "--json").json["results"][0]["accuracy"] > 50
    assert "Resuming at step 24" in cli(*train_arguments, "--workdir", interrupted_run).err
    assert_same_run(interrupted_run, trained_workdir)


def test_corrupt_latest_checkpoint_falls_back_to_the_previous_one(
    interrupted_run, trained_workdir, train_arguments, cli, monkeypatch
):
    def rename_as_on_windows(source, target):
        if os.path.exists(target):
            raise FileExistsError(target)
        os.rename(source, target)
        return Path(target)

    monkeypatch.setattr(Path, "rename", rename_as_on_windows)
    largest_file = max(
        (path for path in (interrupted_run / "checkpoints/24").rglob("*") if path.is_file()),
        key=lambda path: path.stat().st_size,
    )
    content = largest_file.read_bytes()
    largest_file.write_bytes(content[: len(content) // 2] + b"\x55" * 4000 + content[len(content) // 2 + 4000 :])
    outcome = cli(*train_arguments, "--workdir", interrupted_run)
    assert "damaged" in outcome.err and "Resuming at step 16" in outcome.err
    assert_same_run(interrupted_run, trained_workdir)


def test_killed_run_resumes_exactly(trained_workdir, train_arguments, cli, tmp_path):
    workdir = tmp_path / "tué ü"
    with subprocess.Popen(
        [sys.executable, "-m", "fsljax.main", *train_arguments[1:], f"--workdir={workdir.name}"], cwd=tmp_path
    ) as process:
        while process.poll() is None and len(list(workdir.glob("checkpoints/*"))) < 2:  # until the second save begins
            time.sleep(0.002)
        process.kill()
    assert "Resuming" in cli(*train_arguments, "--workdir", workdir).err
    assert_same_run(workdir, trained_workdir)


def test_full_disk_keeps_earlier_checkpoints(interrupted_run, trained_workdir, train_arguments, cli, monkeypatch):
    def raise_disk_full(*_):
        raise ValueError("RESOURCE_EXHAUSTED: Failed to write [OS error 28: ENOSPC No space left on device]")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.ocp.AsyncCheckpointer, "save", raise_disk_full)
        assert cli(*train_arguments, "--workdir", interrupted_run).assert_error("disk is full")
    assert "Resuming at step 24" in cli(*train_arguments, "--workdir", interrupted_run).err
    assert_same_run(interrupted_run, trained_workdir)


def test_nan_stops_the_run_and_keeps_the_last_finite_checkpoint(train_arguments, cli, tmp_path):
    diverging_arguments = [
        "--config.optimizer.schedule=steps",
        "--config.optimizer.milestones=0.5",
        "--config.optimizer.factors=1e30",
    ]
    assert cli(*train_arguments, *diverging_arguments, "--workdir", tmp_path).assert_error("NaN", "step 16 is kept")
    assert np.isfinite(fsljax.load(tmp_path).embed(make_pattern_images(0, 2))).all()


def test_streaming_and_multi_step_dispatch_give_the_same_losses(train_arguments, cli, tmp_path, monkeypatch):
    def train_and_read_losses(name, stream):
        assert (
            cli(*train_arguments, *LOW_RATE_ARGUMENTS, f"--config.stream={stream}", "--workdir", tmp_path / name).status
            == 0
        )
        return [record["loss"] for record in run_directory.read_metrics(tmp_path / name) if "loss" in record]

    single_step_losses = np.reshape(train_and_read_losses("single", "no"), (5, 8)).mean(axis=1)
    monkeypatch.setattr(devices, "is_cpu_backend", lambda: False)
    assert (
        train_and_read_losses("resident", "no")
        == train_and_read_losses("streamed", "yes")
        == pytest.approx(single_step_losses, rel=1e-3)
    )


def test_streaming_is_selected_when_images_exceed_device_memory(
    trained_workdir, train_arguments, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr(feed, "_MAX_RESIDENT_FRACTION", 1e-9)
    monkeypatch.delattr(feed, "iterate_resident_batches")
    assert cli(*train_arguments, "--workdir", tmp_path).status == 0
    assert_same_run(tmp_path, trained_workdir)


def test_memory_analysis_selects_rematerialization(monkeypatch):
    config = fsljax.load_config("quickstart", {**TINY_OVERRIDES, "optimizer.muon_rate": 0, "stream": "no"})
    context = TrainingContext(config, make_pattern_split(), get_preprocessing(config))
    unconstrained_plan = plan.make_plan(context, METHODS["bfau"])
    required_bytes = plan.get_required_bytes(unconstrained_plan.program)
    assert not unconstrained_plan.method.network.encoder.recompute and required_bytes > context.split.pixels.nbytes
    # A CPU's compiler undoes most rematerialisation, so the byte counts are mocked to resemble an accelerator's.
    monkeypatch.setattr(devices, "get_memory_bytes", lambda: required_bytes)
    byte_counts = iter([required_bytes, required_bytes // 2])
    monkeypatch.setattr(
        plan, "get_required_bytes", functools.cache(lambda program: next(byte_counts, 2 * required_bytes))
    )
    assert plan.make_plan(context, METHODS["bfau"]).method.network.encoder.recompute
    with pytest.raises(fsljax.UserError, match=r"A step needs .* Lower config\.batch"):
        plan.make_plan(context, METHODS["bfau"])


def test_run_resumes_with_the_options_suggested_after_out_of_memory(interrupted_run, train_arguments, cli):
    outcome = cli(*train_arguments, "--workdir", interrupted_run, "--config.model.recompute=yes", "--config.stream=yes")
    assert outcome.status == 0 and "Resuming at step 24" in outcome.err


def test_streaming_needs_no_cpu_backend_and_samples_the_resident_indices(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices())  # as if asking for a backend by name failed
    monkeypatch.setattr(feed, "_STEPS_PER_SAMPLING_CALL", 5)
    split = make_pattern_split()
    seed = np.uint32(3)
    method = prepare_training(fsljax.load_config("quickstart", TINY_OVERRIDES), split, 1)[0]
    streamed_images = np.concatenate(
        [batch.images for batch in feed.iterate_streamed_batches(split, method, seed, range(4, 20, 2))]
    )
    np.testing.assert_array_equal(streamed_images, split.pictures(np.asarray(step.sample_indices(method, seed, 4, 16))))


def test_explicit_dtype_and_base_image_limit_are_applied(train_arguments, cli, tmp_path, trained_workdir, monkeypatch):
    arguments = ["--config.model.dtype=float32", "--config.base_pictures=5", "--config.eval.tune=False"]
    assert cli(*train_arguments, *arguments, "--workdir", tmp_path).status == 0
    assert run_directory.read_metrics(tmp_path)[-1]["step"] == 2 * 8 * 5 // TINY_OVERRIDES["batch"]
    monkeypatch.setattr(devices, "get_native_dtype", lambda: "bfloat16")
    assert [fsljax.load(workdir).network.dtype for workdir in (tmp_path, trained_workdir)] == ["float32", "bfloat16"]


def test_url_is_rejected_as_workdir(train_arguments, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli(*train_arguments, "--workdir=gs://bucket/run").assert_error("gs://bucket/run", "URL")
    assert not list(tmp_path.iterdir())


def test_memory_size_is_available_without_sysconf(monkeypatch):
    monkeypatch.delattr(os, "sysconf")
    assert devices.get_memory_bytes() > 2**28


def test_training_on_a_directory_with_few_imbalanced_classes(tmp_path):
    for label, count in enumerate((30, 12, 7, 1)):
        write_class_images(tmp_path / "own" / f"class{label}", make_pattern_images(label, count))
    results = fsljax.train(
        fsljax.load_config("bfau_folder", {**TINY_OVERRIDES, "data": tmp_path / "own"}), tmp_path / "run"
    )
    assert {(row["way"], row["shot"], row["held_out"]) for row in results["results"]} == {(3, 1, "pictures")}
    assert fsljax.evaluate(tmp_path / "run")["results"] == results["results"]
    assert fsljax.evaluate(tmp_path / "run", shots=[1])["results"] == results["results"]


@pytest.mark.parametrize(
    ("argument", "expected_message"),
    [
        ("--config=quikstart", "'quickstart'"),
        ("--config=no/such.py", "no config file"),
        ("--config.epoch=3", "'epochs'"),
        ("--config.optimizer.rat=3", "'optimizer.rate'"),
        ("--config.epochs=three", "takes a value like"),
        ("--config.epochs=2.5", "takes a value like"),
        ("--config.batch=0", "at least 1"),
        ("--config.batch=1000000000", "GB"),
        ("--config.optimizer.rate=1e999", "config.optimizer.rate"),
        ("--config.model.backbone=resnet13", "resnet12"),
        ("--config.method=bfa", "'bfau'"),
        ("--config.eval.way=1000", "has 5"),
        ("--config.eval.shots=1,10", "at most 10 queries"),
        ("--config.init=runs/none", "no directory"),
        ("--config.bfau.extra_views=4", "at most 3"),
        ("--config.renet.scr=False", "the head cosine does not read it, unlike renet"),
        ("--config.moco.queue=9", "the method bfau does not read it, unlike moco"),
        ("--config.model.head=feat", "cannot train the head config.model.head=feat. Supported: cosine, linear"),
        ("--config.model.patch=4", "the backbone resnet12 does not read it"),
        ("--config.augment.min_area=0.5", "only if augment.crop is resized"),
        ("--config.optimizer.milestones=0.5", "only if optimizer.schedule is steps"),
        ("--config.model.frozen_blocks=5", "at most 4"),
        ("--data=", "No data"),
    ],
)
def test_invalid_argument_is_reported_before_any_file_is_written(
    train_arguments, cli, tmp_path, argument, expected_message
):
    assert cli(*train_arguments, argument, "--workdir", tmp_path / "run").assert_error(expected_message)
    assert not (tmp_path / "run").exists()


def test_workdir_with_unrelated_files_is_rejected(train_arguments, cli, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    assert cli(*train_arguments, "--workdir", tmp_path).assert_error("already holds")
    assert cli(*train_arguments, "--workdir", tmp_path / "results.json" / "run").assert_error("results.json")
    assert (tmp_path / "results.json").read_text() == "mine"
