"""`--classes` and ensembles, in `predict`, `score`, `FewShotClassifier` and export."""

import dataclasses
import glob
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from samples import make_pattern_images, write_class_images
from scipy import special
from sklearn.base import clone

import fsljax
from fsljax.images.decode import decode_image
from fsljax.prediction import advice, cache, classifier_file, ensemble
from fsljax.prediction.class_names import make_prompt, parse_class_names, read_classes_option
from fsljax.prediction.image_functions import make_probability_function
from fsljax.prediction.unsure import l2_normalize
from fsljax.serialization import model_file

NAMES = ["ant", "bee", "cat"]
LOGIT_SCALE = 30.0
IMAGES = [make_pattern_images(label, 6, 24, noise=60) for label in range(3)]
QUERY_LABELS = np.repeat(NAMES, 2).tolist()


@pytest.fixture(scope="module")
def text_model(pretrained_directory, tmp_path_factory):
    """The directory of a model that reads text, and the text features of `NAMES` by prompt: the centred class means."""
    model = fsljax.load(pretrained_directory)
    provenance = dataclasses.replace(model.provenance, text_source="tower", logit_scale=LOGIT_SCALE)
    directory = tmp_path_factory.mktemp("text_model")
    model_file.save_model(dataclasses.replace(model, provenance=provenance), directory)
    means = np.array([l2_normalize(model.embed(images)).mean(axis=0) for images in IMAGES])
    vectors = l2_normalize(np.linalg.pinv(means).T)
    return directory, dict(zip(map(make_prompt, NAMES), vectors, strict=True))


@pytest.fixture
def model(text_model, tmp_path, monkeypatch):
    """Writes `examples/` and `photos/`, replaces the text tower, and makes `text_model` the default for class names."""
    directory, vectors = text_model
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ensemble, "encode_texts", lambda _, prompts: np.array([vectors[text] for text in prompts]))
    monkeypatch.setattr(ensemble, "DEFAULT_TEXT_MODEL", directory)
    for name, images in zip(NAMES, IMAGES, strict=True):
        write_class_images(tmp_path / "photos" / name, images[:2])
        if name != "ant":
            write_class_images(tmp_path / "examples" / name, images[2:5])
    return directory


def list_photos():
    return sorted(glob.glob("photos/*/*"))


def get_labels(result):
    return [prediction["label"] for prediction in result["predictions"]]


def get_probabilities(result):
    return np.array([[prediction["scores"][name] for name in NAMES] for prediction in result["predictions"]])


def test_classes_file_has_optional_descriptions(tmp_path):
    path = tmp_path / "classes.txt"
    path.write_text("\ufeffrust: a leaf with spots: orange.\n\n16:9\ta wide screen\r\n MT_Free \n", "utf-8")
    descriptions = read_classes_option(str(path))
    assert descriptions == {"rust": "a leaf with spots: orange.", "16:9": "a wide screen", "MT_Free": ""}
    assert make_prompt("rust", descriptions["rust"]) == "a photo of a leaf with spots: orange."
    assert make_prompt("riverLake_rolled-in") == "a photo of river lake rolled in."


@pytest.mark.parametrize(
    ("value", "message"),
    [("a,,b", "empty"), ("cat,cat", "repeated"), ("cat,Cat", "differ"), ("a,_unsure", "reserved"), ("no.txt", "read")],
)
def test_invalid_classes_are_rejected(value, message):
    with pytest.raises(fsljax.UserError, match=message):
        read_classes_option(value)


def test_integer_labels_index_class_names():
    assert parse_class_names(["cat", "dog"], np.array([1, 1])) == {0: "cat", 1: "dog"}
    for class_names, labels, message in [(["cat"], [1], "from 0 to 0"), ("cat", [], "list"), ({0: "x"}, ["a"], "type")]:
        with pytest.raises(fsljax.UserError, match=message):
            parse_class_names(class_names, labels)


@pytest.mark.slow
def test_names_alone_give_the_softmax_of_the_text_cosines(model, text_model, cli):
    outcome = cli("predict", "--classes=cat,ant,bee", "photos", "--json", "--save=saved", "--suggest=2")
    cosines = l2_normalize(fsljax.load(model).embed(list_photos())) @ np.array(list(text_model[1].values())).T
    expected = special.softmax(0.5 * LOGIT_SCALE * cosines, axis=1)
    np.testing.assert_allclose(get_probabilities(outcome.json), expected, atol=1e-4)
    assert outcome.json["leave_one_out"] is None
    assert "cannot be estimated" in outcome.err
    assert len(outcome.json["suggested"]) == 2
    assert cli("score", "--support=saved", "photos", "--json").json["accuracy"] == 100

    estimator = pickle.loads(pickle.dumps(clone(fsljax.FewShotClassifier(class_names=NAMES)).fit()))
    np.testing.assert_allclose(estimator.predict_proba(list_photos()), expected, atol=1e-4)
    assert estimator.partial_fit(IMAGES[1][2:5], ["bee"] * 3).predict(list_photos()).tolist() == QUERY_LABELS


@pytest.mark.slow
def test_ensemble_with_a_name_only_class_is_cached_saved_and_exported(model, tiny_model_directory, cli, monkeypatch):
    Path("photos/ant/broken.png").write_bytes(b"not an image")
    command = [
        "predict",
        "--support=examples",
        "--classes=ant,Bee",
        "--model",
        tiny_model_directory,
        "--model",
        model,
        "photos",
    ]
    outcome = cli(*command, "--json", "--save=saved")
    result = outcome.json
    Path("photos/ant/broken.png").unlink()
    assert get_labels(result) == QUERY_LABELS
    assert not any(prediction["reason"] == "stranger" for prediction in result["predictions"][:2])
    assert result["unreadable"] == ["photos/ant/broken.png"]
    assert result["leave_one_out"]["unevaluated_classes"] == ["ant"]
    assert "by name alone: ant" in outcome.err
    assert sum(result["weights"]["models"]) == pytest.approx(1)
    expected = get_probabilities(result)

    support_paths = sorted(glob.glob("examples/*/*"))
    estimator = fsljax.FewShotClassifier([tiny_model_directory, model], class_names=["ant"])
    estimator.fit(support_paths, [Path(path).parent.name for path in support_paths])
    np.testing.assert_allclose(estimator.predict_proba(list_photos()), expected, atol=1e-4)

    monkeypatch.delattr(ensemble, "encode_texts")
    monkeypatch.setattr(cache, "encode_batches", lambda _, paths, errors: (pytest.fail(path) for path in paths))
    assert cli("predict", "--support=saved", "photos", "--json").json["predictions"] == result["predictions"]
    np.testing.assert_allclose(fsljax.FewShotClassifier.load("saved").predict_proba(list_photos()), expected, atol=1e-4)

    function, preprocessing, classes = make_probability_function(classifier_file.load_classifier("saved"))
    shape = jax.export.symbolic_shape(f"batch, {preprocessing.resize}, {preprocessing.resize}, 3")
    program = jax.export.export(jax.jit(function))(jax.ShapeDtypeStruct(shape, np.uint8))
    pixels = [decode_image(path, preprocessing.resize, preprocessing.resample).pixels for path in list_photos()]
    exported = np.asarray(program.call(np.array(pixels)))
    # The smaller member's input is resized by JAX instead of Pillow.
    np.testing.assert_allclose(exported[:, np.argsort(classes)], expected, atol=0.02)


@pytest.mark.slow
def test_directory_names_are_weighted_by_their_accuracy(model, pretrained_directory, cli):
    command = ["predict", "--support=examples", "--model", model, "photos", "--json"]
    correct_weight = cli(*command).json["weights"]["names"]
    for source, target in (("bee", "ant"), ("cat", "bee"), ("ant", "cat")):
        Path("examples", source).rename(Path("examples", target))
    outcome = cli(*command)
    assert outcome.json["weights"]["names"] < 0.05 < correct_weight
    assert "almost no weight" in outcome.err
    without_names = ["--model", pretrained_directory, "--classifier=centred_ridge", "--features=pooled"]
    expected = cli("predict", "--support=examples", "photos", "--json", *without_names).json
    assert get_labels(outcome.json) == get_labels(expected)
    assert cli(*command, "--classifier=smoothed_ridge").json["transductive"]


@pytest.mark.slow
def test_unsupported_combinations_are_rejected(model, pretrained_directory, cli):
    cli("predict", "--classes=ant", "photos").assert_error("at least 2 classes")
    cli("predict", "--classes=ant,bee", "--model", pretrained_directory, "photos").assert_error("reads text")
    cli("predict", "--classes=ant,bee", "--finetune", "photos").assert_error("--finetune")
    models = ["--model", model, "--model", pretrained_directory]
    cli("predict", "--support=examples", *models, "--finetune", "photos").assert_error("several models")
    assert cli("predict", "--classes=ant,bee", "--save=saved").status == 0
    cli("predict", "--support=saved", "--classes=cat", "photos").assert_error("Remove --classes")
    cli("predict", "--model=saved", "--model", model, "photos").assert_error("Remove --model")


@pytest.mark.slow
def test_ensemble_is_suggested_only_for_a_low_estimate(model):
    predictor = fsljax.FewShotClassifier(class_names=NAMES).fit().predictor_

    def suggest_at(accuracy):
        calibration = predictor.calibration._replace(cv_score={"accuracy": accuracy})
        return advice.suggest_ensemble(dataclasses.replace(predictor, calibration=calibration))

    assert "813 MB" in suggest_at(60)
    assert suggest_at(95) is None
