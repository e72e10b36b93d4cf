"""Files written by earlier releases must still load. Never regenerate them: pin_format.py adds each new format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from samples import make_pattern_images, write_class_images

import fsljax
from fsljax import files
from fsljax.cli import printing
from fsljax.serialization import model_file, run_directory
from fsljax.training import run

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"
QUERIES = make_pattern_images(22, 2)


@pytest.fixture(params=sorted(FORMATS_DIRECTORY.iterdir()), ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "pinned"))
    return json.loads(Path("expected.json").read_text())


def test_store(expected):
    split = fsljax.open_data("store").split("test")
    np.testing.assert_array_equal(split.pictures(slice(4)), make_pattern_images(int(split.classes[0][5:]), 4, noise=60))


def test_model_and_classifier(expected):
    np.testing.assert_allclose(fsljax.load("run").embed(QUERIES), expected["features"], atol=1e-4)
    probabilities = fsljax.FewShotClassifier.load("classifier").predict_proba(QUERIES)
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-3)


@pytest.mark.slow
def test_checkpoint_loads_and_resumes(expected, capsys):
    Path("run/fsljax.safetensors").unlink()
    Path("run/results.json").unlink()
    np.testing.assert_allclose(fsljax.load("run").embed(QUERIES), expected["checkpoint_features"], atol=1e-4)
    assert fsljax.train(run_directory.read_config(Path("run")), "run")["results"]
    assert "Resuming at step 10" in capsys.readouterr().err


def test_newer_format_is_rejected(expected, monkeypatch):
    monkeypatch.setattr(files, "FORMATS", dict.fromkeys(files.FORMATS, 0))
    loaders = (fsljax.open_data, "store"), (fsljax.load, "run"), (fsljax.FewShotClassifier.load, "classifier")
    for load, path in (*loaders, (run_directory.read_record, Path("run"))):
        with pytest.raises(fsljax.UserError, match="Upgrade fsljax"):
            load(path)


def test_corrupt_byte_is_detected(expected):
    content = bytearray(Path("classifier").read_bytes())
    content[-100] ^= 1
    Path("classifier").write_bytes(content)
    with pytest.raises(fsljax.UserError, match="damaged"):
        fsljax.FewShotClassifier.load("classifier")


def test_stored_image_hashes_depend_only_on_content(expected, tmp_path):
    store = fsljax.open_data("store")
    for name in store.split("test").classes:
        write_class_images(tmp_path / "again" / "test" / name, make_pattern_images(int(name[5:]), 4, noise=60))
    rebuilt_store = fsljax.open_data(tmp_path / "again")
    np.testing.assert_array_equal(
        store.get_hashes(store.split("test")), rebuilt_store.get_hashes(rebuilt_store.split("test"))
    )


@pytest.mark.slow
def test_finished_run_reproduces_its_stored_results(expected, cli):
    stored = json.loads(Path("run/results.json").read_text())
    rows = fsljax.evaluate("run", "store")["results"]
    assert [row["accuracy"] for row in rows] == pytest.approx([row["accuracy"] for row in stored["results"]], abs=0.5)
    printing.print_results(run_directory.read_results(Path("run")))
    assert cli("report", "run").status == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dinov2", "renet", "resnet18"])
def test_format_1_classifiers_of_the_other_networks(name):
    directory = FORMATS_DIRECTORY / "1" / "networks"
    classifier = fsljax.FewShotClassifier.load(directory / name)
    expected = json.loads((directory / "expected.json").read_text())[name]
    np.testing.assert_allclose(classifier.model.embed(QUERIES), expected["features"], atol=1e-4)
    probabilities = expected["probabilities"]
    np.testing.assert_allclose(
        classifier.predict_proba(QUERIES), probabilities, rtol=0, atol=0.01 * np.ptp(probabilities)
    )


@pytest.fixture
def format_3_outputs(tmp_path, monkeypatch):
    """The outputs that each model and classifier in formats/3/heads gave in memory, before it was saved."""
    monkeypatch.chdir(shutil.copytree(FORMATS_DIRECTORY / "3", tmp_path / "pinned"))
    return json.loads(Path("heads/expected.json").read_text())


def compute_logits(path):
    return fsljax.load(path).episode_logits(
        [make_pattern_images(20 + label, 2) for label in range(3)], make_pattern_images(22, 4)[2:]
    )


@pytest.mark.parametrize(
    "name",
    [
        "matching",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("r2d2", "frn", "meta_baseline", "maml_scratch", "maml_init", "maml_pretrained")
        ),
    ],
)
def test_format_3_heads_give_the_logits_they_were_trained_with(name, format_3_outputs):
    np.testing.assert_allclose(compute_logits(f"heads/{name}"), format_3_outputs[name], atol=2e-4)


def test_format_3_frozen_count_is_recovered(format_3_outputs, capsys):
    def get_frozen_count(path):
        return fsljax.load(path).network.encoder.frozen

    assert get_frozen_count("heads/maml_scratch") == 1  # from the weights
    assert get_frozen_count("heads/maml_init") == 2  # from config.json
    assert get_frozen_count(model_file.back_up_model(Path("heads/maml_init"))) == 2
    run_record = run_directory.read_record(Path("heads/maml_init"))  # as for an unfinished run
    arrays = model_file.get_model_arrays(fsljax.load("heads/maml_init"))
    assert model_file.restore_model(run_record, arrays).network.encoder.frozen == 2
    shutil.copy("heads/maml_init/config.json", "heads/maml_scratch")
    assert get_frozen_count("heads/maml_scratch") == 1  # another run's config is ignored
    assert not capsys.readouterr().err
    assert get_frozen_count("heads/maml_pretrained") == 2
    assert "Assuming 2" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["matching_classifier", "maml_scratch_classifier"])
def test_format_3_classifiers_keep_their_probabilities(name, format_3_outputs):
    classifier = fsljax.FewShotClassifier.load(f"heads/{name}")
    np.testing.assert_allclose(
        classifier.predict_proba(make_pattern_images(22, 4)[2:]), format_3_outputs[name], atol=1e-4
    )


@pytest.mark.parametrize("has_init_model", [True, False])
def test_format_3_run_with_init_is_recognized(has_init_model, format_3_outputs):
    fields = {"data": "store", "init": "run", "epochs": 2, "checkpoints": 1, "shot": 1, "model.frozen_blocks": 2}
    fields |= {"eval.episodes": 10, "eval.val_episodes": 5, "eval.shots": 1, "eval.queries": 2}
    episodic = {"classifier": "maml", "way": 3, "queries": 2, "inner_steps": 1, "inner_rate": 0.1}
    config = run_directory.read_config(Path("heads/maml_init"))
    fields |= {f"episodic.{key}": value for key, value in episodic.items()}
    if not has_init_model:
        shutil.rmtree("run")
    stored_results = json.loads(Path("heads/maml_init/results.json").read_text())
    assert fsljax.train(config, "heads/maml_init") == stored_results
    assert fsljax.train(fsljax.load_config("protonet_cifarfs", fields), "heads/maml_init") == stored_results
    if has_init_model:
        del fields["model.frozen_blocks"]
        with pytest.raises(fsljax.UserError, match="frozen_blocks is 2 there and 0 here"):
            fsljax.train(fsljax.load_config("protonet_cifarfs", fields), "heads/maml_init")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["renet", "caa", "moco", "teacher", "feat"])
def test_interrupted_format_4_run_resumes_with_the_original_losses(name, tmp_path, monkeypatch):
    """Each run's log is complete, but only its first checkpoint is kept. Later losses depend on the optimiser state."""
    monkeypatch.chdir(shutil.copytree(FORMATS_DIRECTORY / "4", tmp_path / "pinned"))
    monkeypatch.setattr(run, "_tune_and_test", lambda *_: {"seconds": {}})
    workdir = Path("methods", name)
    expected = [record for record in run_directory.read_metrics(workdir) if "loss" in record]
    fsljax.train(run_directory.read_config(workdir), workdir)
    actual = [record for record in run_directory.read_metrics(workdir) if "loss" in record]
    assert [record.keys() for record in actual] == [record.keys() for record in expected]
    assert [record["loss"] for record in actual] == pytest.approx([record["loss"] for record in expected], rel=1e-3)


def test_format_5_ensemble_with_class_names_keeps_its_probabilities():
    directory = Path(__file__).parents[1] / "formats" / "5"
    expected = json.loads((directory / "expected.json").read_text())["ensemble_probabilities"]
    actual = fsljax.FewShotClassifier.load(directory / "ensemble").predict_proba(QUERIES)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
