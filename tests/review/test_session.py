"""A review session and the state that it gives the page, without a server."""

import contextlib
import dataclasses
import shutil
import threading

import jax
import numpy as np
import pytest
from review_helpers import (
    CLASS_NAMES,
    PIXEL_OPTIONS,
    TIMEOUT_SECONDS,
    add_noise,
    get_cards,
    get_idle_state,
    label_images,
    list_examples,
    open_session,
    redo_last,
    undo_last,
    wait_until,
    write_images,
)
from samples import make_distinct_images, write_class_images

import fsljax
from fsljax import UserError
from fsljax.prediction import classifier_file, ensemble
from fsljax.prediction.class_names import make_prompt
from fsljax.prediction.unsure import l2_normalize
from fsljax.review import exports, finetuning, messages, view
from fsljax.review import session as session_module
from fsljax.review.analysis import RankedPrediction, StabilityTracker
from fsljax.review.fitting import ClassifierOptions
from fsljax.review.session import LabelRequest, StaleRequestError
from fsljax.review.watcher import watch_files


@pytest.fixture
def start_session(tmp_path):
    """Writes 6 queries and 3 examples for each of 3 classes."""
    write_images(tmp_path, example_count=3)
    with contextlib.ExitStack() as stack:
        yield lambda *options: stack.enter_context(contextlib.closing(open_session(tmp_path, *options)))


@pytest.fixture
def vit_options(pretrained_directory):
    return ClassifierOptions(fsljax.load(pretrained_directory), "tuned", None, 0.1)


def fake_finetuning(frozen, images, report_progress):
    report_progress(50)
    variables = jax.tree.map(lambda array: array * 1.01, frozen.model.variables)
    calibration = frozen.calibration._replace(cv_score=frozen.cv_score | {"accuracy": 77})
    model = dataclasses.replace(frozen.model, variables=variables)
    return dataclasses.replace(frozen, model=model, calibration=calibration, finetuned=True)


def run_finetuning(session, monkeypatch, implementation=fake_finetuning):
    monkeypatch.setattr(finetuning, "finetune_predictor", implementation)
    get_idle_state(session)
    session.start_finetuning()
    return get_idle_state(session)


def test_stale_requests_are_refused(start_session, tmp_path):
    session = start_session()
    cards = get_cards(get_idle_state(session))
    label_images(session, {"0-0.png": "bee"})
    with pytest.raises(StaleRequestError, match="label was changed"):
        session.assign_labels([LabelRequest(cards[name]["id"], "ant", None) for name in ("0-1.png", "0-0.png")])

    transaction_id = session.history.undo_stack[-1].id
    session.rename_class("ant", "emmet")
    with pytest.raises(StaleRequestError, match="no longer a class"):
        session.assign_labels([LabelRequest(cards["0-1.png"]["id"], "ant", None)])
    with pytest.raises(StaleRequestError, match="renaming"):
        session.undo(transaction_id)

    (tmp_path / "photos/0-1.png").write_bytes((tmp_path / "photos/2-1.png").read_bytes())
    with pytest.raises(StaleRequestError, match="changed or deleted"):
        session.assign_labels([LabelRequest(cards["0-1.png"]["id"], "bee", None)])
    assert [path for path in list_examples(tmp_path) if "example" not in path] == ["bee/0-0.png"]


def test_watcher_follows_external_changes(start_session, tmp_path):
    session = start_session()

    def wait_for_notice(text):
        wait_until(lambda: session.notice and text in session.notice.text)
        return get_idle_state(session)

    with watch_files(session):
        (tmp_path / "photos/0-0.png").unlink()
        assert "0-0.png" not in get_cards(wait_for_notice("1 photo removed"))
        (tmp_path / "examples/cow").rename(tmp_path / "examples/yak")
        assert get_cards(wait_for_notice("class “yak” added"))["2-0.png"]["predicted"] == "yak"
        (tmp_path / "examples/ant/0-example0.png").unlink()
        wait_for_notice("1 example removed")
        (tmp_path / "examples/ant/damaged.png").write_text("not an image")
        assert "damaged.png" in wait_for_notice("1 example added")["problems"][0]


def test_own_edits_need_no_rescan(start_session, tmp_path):
    session = start_session()
    label_images(session, {"0-0.png": "bee"})
    label_images(session, {"0-0.png": "ant"})
    for path in ("examples/ant/0-0.png", "examples/bee/0-0.png", "examples/ant/.1.partial", "sorted/ant"):
        assert session.is_index_current(str(tmp_path / path))
    assert not session.is_index_current(str(tmp_path / "photos/0-0.png"))


def test_copying_skips_an_image_that_was_just_deleted(start_session, tmp_path):
    session = start_session()
    get_idle_state(session)
    (tmp_path / "photos/0-0.png").unlink()
    exports.copy_images(session)
    assert len(list(tmp_path.glob("sorted/*/*.png"))) == 17


def test_state_survives_the_removal_of_all_files(start_session, tmp_path):
    session = start_session()
    get_idle_state(session)
    for name in ("photos", "examples"):
        shutil.rmtree(tmp_path / name)
    session.refresh()
    state = get_idle_state(session)
    assert (state["groups"], state["imageCount"], state["isFitted"]) == ([], 0, False)


def test_suspected_label_error_is_shown_until_it_is_confirmed(start_session, tmp_path):
    write_images(tmp_path, example_count=8)
    (tmp_path / "examples/ant/0-example0.png").rename(tmp_path / "examples/bee/0-example0.png")
    session = start_session()
    card = get_cards(get_idle_state(session))["0-example0.png"]
    assert (card["group"], card["label"], card["alternative"]) == ("suspected", "bee", "ant")
    label_images(session, {"0-example0.png": "bee"})
    assert "0-example0.png" not in get_cards(get_idle_state(start_session()))
    undo_last(session)
    label_images(session, {"0-example0.png": "ant"})
    assert "ant/0-example0.png" in list_examples(tmp_path)


def test_near_duplicate_examples_are_shown_together(start_session, tmp_path):
    image = make_distinct_images(50, 20)[-1]
    write_class_images(tmp_path / "examples/ant", [add_noise(image, seed) for seed in range(2)], "burst{}.png")
    cards = get_cards(get_idle_state(start_session()))
    assert {name for name, card in cards.items() if card["group"] == "duplicates"} == {"burst0.png", "burst1.png"}


def test_group_titles_are_unique(start_session, tmp_path):
    session = start_session()
    session.add_class("Label these first")
    titles = [group["title"] for group in get_idle_state(session)["groups"]]
    assert {"Label these first", "Label these first (your class)"} <= set(titles)


def test_advice_appears_when_little_is_left_to_gain(start_session, tmp_path):
    session = start_session()
    state = get_idle_state(session)
    assert "% of the photos of your classes are sorted correctly (probably" in state["estimateText"]
    assert not state["advice"]
    write_images(tmp_path, example_count=15)
    session.refresh()
    assert "gain little" in get_idle_state(session)["advice"]
    label_images(session, {name: CLASS_NAMES[int(name[0])] for name in get_cards(state)})
    assert "Every photo has your label" in get_idle_state(session)["advice"]


def test_estimate_names_the_unevaluated_classes():
    text = messages.format_estimate({"accuracy": 100, "interval": [21.4, 100], "unevaluated_classes": ["owl"]})
    assert text.startswith("Between 21% and 100%") and text.endswith("second photo of owl.")


def test_stability_needs_many_examples_that_change_few_predictions():
    def make_predictions(changed_count):
        return {str(index): RankedPrediction("ab"[index < changed_count], "c", 90, "") for index in range(100)}

    tracker = StabilityTracker()
    assert not tracker.update(10, make_predictions(0))
    assert not tracker.update(29, make_predictions(0))
    assert not tracker.update(35, make_predictions(10))
    assert tracker.update(60, make_predictions(11))
    assert not tracker.update(12, make_predictions(11))


def test_transductive_classifier_refuses_too_many_images(start_session, monkeypatch):
    monkeypatch.setattr(session_module, "MAX_IMAGE_COUNT", 26)
    with pytest.raises(UserError, match=r"--classifier=smoothed_ridge .* at most 26 images"):
        start_session(PIXEL_OPTIONS._replace(classifier="smoothed_ridge"))


def test_finetuning_allows_labelling_and_can_be_cancelled(start_session, tmp_path, monkeypatch):
    labelled = threading.Event()

    def finetune_until_cancelled(frozen, images, report_progress):
        report_progress(10)
        assert labelled.wait(TIMEOUT_SECONDS)
        report_progress(20)
        raise AssertionError("report_progress did not raise")

    monkeypatch.setattr(finetuning, "finetune_predictor", finetune_until_cancelled)
    session = start_session()
    card = get_cards(get_idle_state(session))["0-0.png"]
    session.start_finetuning()
    wait_until(lambda: view.build_state(session)["finetuning"]["percent"] == 10)
    session.assign_labels([LabelRequest(card["id"], "ant", None)])
    wait_until(lambda: view.build_state(session)["isSortCurrent"])
    session.cancel_finetuning()
    labelled.set()
    assert get_idle_state(session)["finetuningText"] == "Fine-tuning was cancelled."
    assert "ant/0-0.png" in list_examples(tmp_path)


@pytest.mark.slow
def test_finetuned_model_survives_a_restart_and_an_unsuccessful_rerun(start_session, vit_options, monkeypatch):
    session = start_session(vit_options)
    accuracy = get_idle_state(session)["estimate"]["accuracy"]
    expected_text = f"Fine-tuned on 9 examples: {accuracy:.0f}% correct before, 77% after."
    assert run_finetuning(session, monkeypatch)["finetuningText"] == expected_text
    expected_csv = exports.export_csv(session)
    undo_last(session)
    assert get_idle_state(session)["estimate"]["accuracy"] == accuracy
    redo_last(session)

    session = start_session(vit_options)
    assert get_idle_state(session)["finetuningText"] == expected_text
    state = run_finetuning(session, monkeypatch, lambda frozen, *_: frozen)
    assert state["finetuningText"].startswith(expected_text) and "earlier result is kept" in state["finetuningText"]
    assert exports.export_csv(session) == expected_csv
    assert "not in use" in get_idle_state(start_session())["finetuningText"]


@pytest.mark.slow
def test_finetuned_estimate_is_withdrawn_until_the_label_is_undone(start_session, vit_options, monkeypatch):
    session = start_session(vit_options)
    estimate = run_finetuning(session, monkeypatch)["estimate"]
    assert estimate["accuracy"] == 77
    label_images(session, {"0-0.png": "ant"})
    assert get_idle_state(session)["estimate"] is None
    undo_last(session)
    assert get_idle_state(session)["estimate"] == estimate


@pytest.mark.slow
def test_saved_classifier_supplies_the_examples_that_the_directory_lacks(start_session, vit_options, tmp_path):
    session = start_session(vit_options)
    expected_csv = exports.export_csv(session)
    (tmp_path / "saved").write_bytes(exports.export_classifier(session))
    options = ClassifierOptions.from_predictor(classifier_file.load_classifier(tmp_path / "saved"))
    assert exports.export_csv(start_session(options)) == expected_csv

    shutil.rmtree(tmp_path / "examples")
    session = start_session(options)
    assert exports.export_csv(session) == expected_csv
    label_images(session, {"0-0.png": "dog"})
    assert get_idle_state(session)["isFitted"] and len(session.pipeline.fit.predictor.support.labels) == 10
    with pytest.raises(UserError, match="saved classifier"):
        session.rename_class("ant", "emmet")
    with pytest.raises(UserError, match="example photos"):
        session.start_finetuning()


def test_a_model_that_reads_text_sorts_from_class_names(tiny_model_directory, tmp_path, monkeypatch):
    write_images(tmp_path)
    base_model = fsljax.load(tiny_model_directory)
    provenance = dataclasses.replace(base_model.provenance, text_source="tower", logit_scale=30.0)
    model = dataclasses.replace(base_model, provenance=provenance)
    class_means = [
        l2_normalize(model.embed(sorted(tmp_path.glob(f"photos/{label}-*")), tuned=False)).mean(axis=0)
        for label in range(3)
    ]
    vectors = dict(zip(map(make_prompt, CLASS_NAMES), l2_normalize(np.linalg.pinv(class_means).T), strict=True))
    monkeypatch.setattr(ensemble, "encode_texts", lambda _, prompts: np.array([vectors[text] for text in prompts]))
    options = PIXEL_OPTIONS._replace(model=ensemble.Ensemble((model,), dict.fromkeys(CLASS_NAMES[:2], "")))

    def get_predicted_labels():
        assert get_idle_state(session)["isFitted"] and not session.pipeline.errors
        predictions = session.pipeline.predictions
        images = sorted(session.collection.images.values(), key=lambda image: image.path)
        return [predictions[image.content_hash].label for image in images]

    expected_labels = np.repeat(CLASS_NAMES, 6).tolist()
    with contextlib.closing(open_session(tmp_path, options)) as session:
        assert get_predicted_labels()[:12] == expected_labels[:12]
        session.add_class(CLASS_NAMES[2])
        assert get_predicted_labels() == expected_labels
        for labels in ({"0-0.png": CLASS_NAMES[0]}, {"1-0.png": CLASS_NAMES[1], "1-1.png": CLASS_NAMES[1]}):
            label_images(session, labels)
            assert get_predicted_labels() == expected_labels
        (tmp_path / "saved").write_bytes(exports.export_classifier(session))
        with pytest.raises(UserError, match="reads class names"):
            session.start_finetuning()
    saved_options = ClassifierOptions.from_predictor(classifier_file.load_classifier(tmp_path / "saved"))
    with contextlib.closing(open_session(tmp_path, saved_options)) as session:
        assert get_predicted_labels() == expected_labels
