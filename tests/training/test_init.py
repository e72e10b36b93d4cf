"""Runs that start from another model."""

import shutil

import jax
import numpy as np
import pytest
from samples import TINY_OVERRIDES, make_pattern_images, read_directory_contents

import fsljax
from fsljax.serialization import run_directory

pytestmark = pytest.mark.slow

SHORT_RUN = {"epochs": 1, "checkpoints": 1, "eval.episodes": 10, "eval.val_episodes": 10, "eval.tune": False}


def get_changed_layers(initial_model, final_model):
    initial_params, final_params = (
        fsljax.load(model).variables["params"]["encoder"] for model in (initial_model, final_model)
    )
    return {
        name
        for name in initial_params
        if not jax.tree.all(jax.tree.map(np.array_equal, initial_params[name], final_params[name]))
    }


def test_run_starts_from_the_backbone_of_another_run(trained_workdir, train_arguments, cli, tmp_path):
    options = ["--config.init", trained_workdir, "--config.model.frozen_blocks=3", "--config.eval.tune=False"]
    assert cli(*train_arguments, *options, "--workdir", tmp_path / "next").status == 0
    assert get_changed_layers(trained_workdir, tmp_path / "next") == {"layer4_0"}
    assert run_directory.read_config(tmp_path / "next").optimizer.name == "sgd"
    assert cli(*train_arguments, *options, "--config.model.width=0.25", "--workdir", tmp_path / "wide").assert_error(
        "another backbone"
    )


def test_pretrained_backbone_supplies_preprocessing_and_is_finetuned(
    pretrained_directory, class_directories, tmp_path, capsys
):
    config = fsljax.load_config(
        "bfau_folder", {**SHORT_RUN, "data": class_directories, "init": pretrained_directory, "batch": 8}
    )
    results = fsljax.train(config, tmp_path)
    assert "optimizer.name=adamw" in capsys.readouterr().err and results["results"][0]["outside_data"]
    assert fsljax.load(tmp_path).preprocessing == fsljax.load(pretrained_directory).preprocessing
    assert get_changed_layers(pretrained_directory, tmp_path) == {"block_2", "norm"}
    (tmp_path / "results.json").unlink()
    assert fsljax.train(config, tmp_path)["results"] == results["results"]


def test_renet_head_trains_on_vit_patches_with_explicit_overrides(pretrained_directory, class_directories, tmp_path):
    overrides = {"model.size": 16, "model.frozen_blocks": 3, "optimizer.name": "sgd", "renet.episodes_an_epoch": 4}
    overrides |= {"renet.hidden": 4, "renet.queries": 1, "eval.pixel_baseline": False, "eval.shots": 1}
    fsljax.train(
        fsljax.load_config(
            "renet_csa_glyphs", {**SHORT_RUN, **overrides, "data": class_directories, "init": pretrained_directory}
        ),
        tmp_path,
    )
    model = fsljax.load(tmp_path)
    assert model.preprocessing == fsljax.load(pretrained_directory).preprocessing.with_size(16)
    assert (
        not get_changed_layers(pretrained_directory, tmp_path)
        and run_directory.read_config(tmp_path).optimizer.rate == 0.1
    )
    logits = model.episode_logits([make_pattern_images(label, 2) for label in range(3)], make_pattern_images(1, 6)[2:])
    assert logits.argmax(axis=1).tolist() == [1] * 4


def test_restart_with_a_changed_config_is_rejected(pretrained_directory, class_directories, tmp_path):
    init_directory = shutil.copytree(pretrained_directory, tmp_path / "init")
    fields = {**SHORT_RUN, "data": class_directories, "init": init_directory, "batch": 8}
    explicit_values = {"optimizer.rate": 0.02, "model.frozen_blocks": 0, "model.size": 16}

    def train(overrides):
        return fsljax.train(fsljax.load_config("bfau_folder", fields | overrides), tmp_path / "run")

    results = train(explicit_values)
    shutil.rmtree(init_directory)
    for omitted_key in explicit_values:
        with pytest.raises(fsljax.UserError, match=f"{omitted_key} is {explicit_values[omitted_key]} there"):
            train({key: value for key, value in explicit_values.items() if key != omitted_key})
    with pytest.raises(fsljax.UserError, match="another backbone"):
        train(explicit_values | {"model.width": 0.5})
    assert train(explicit_values)["results"] == results["results"]


@pytest.mark.parametrize("occupant", ["run", "results", "file"])
def test_occupied_workdir_is_rejected_before_pretraining(occupant, trained_workdir, class_directories, tmp_path):
    if occupant == "run":
        shutil.copytree(trained_workdir, tmp_path / "run")
    else:
        path = tmp_path / ("run" if occupant == "file" else "run/results.json")
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    before = read_directory_contents(tmp_path)
    fields = {key: value for key, value in TINY_OVERRIDES.items() if key != "batch"} | {"data": class_directories}
    with pytest.raises(fsljax.UserError, match="Nothing was changed"):
        fsljax.train(fsljax.load_config("feat_cifarfs", fields), tmp_path / "run")
    assert read_directory_contents(tmp_path) == before and not (tmp_path / "run_pretrained").exists()


def test_run_records_the_identity_of_its_init(trained_workdir, pretrained_directory, class_directories, cli, tmp_path):
    for seed, model_directory in enumerate((trained_workdir, pretrained_directory)):
        shutil.copytree(model_directory, tmp_path / "init")
        fields = {
            **SHORT_RUN,
            "data": class_directories,
            "init": tmp_path / "init",
            "batch": 8,
            "seed": seed,
            "eval.shots": 1,
        }
        fsljax.train(fsljax.load_config("bfau_folder", fields), tmp_path / "runs" / str(seed))
        shutil.rmtree(tmp_path / "init")
    first, second = (run_directory.read_record(tmp_path / "runs" / seed)["sources"]["init"] for seed in "01")
    assert first["recipe"] != second["recipe"] and (first["seed"], second["seed"]) == (0, None)
    assert [row["seeds"] for row in cli("report", tmp_path / "runs", "--json").json["results"]] == [[0], [1]]
