"""The outputs of a review: the CSV, the saved classifier and the sorted directories. None blocks labelling."""

import dataclasses
import io
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsljax.datasets.names import NONE_DIRECTORY
from fsljax.errors import UserError
from fsljax.outputs import sorting
from fsljax.outputs.csv_file import write_csv
from fsljax.prediction import classifier_file
from fsljax.prediction.predictor import Predictor
from fsljax.prediction.results import Prediction, Predictions
from fsljax.review import fitting
from fsljax.review.feature_store import FeatureStore
from fsljax.review.image_collection import QueryImage
from fsljax.review.session import ReviewSession
from fsljax.review.support_directory import Example, get_labels_by_hash

_EMBEDDING_TIMEOUT_SECONDS = 10.0  # for the files that the rescan finds


class _Snapshot(NamedTuple):
    predictor: Predictor
    examples: dict[str, Example]
    images: list[QueryImage]  # the readable ones, in the order in which `predict` lists them
    store: FeatureStore


def export_csv(session: ReviewSession) -> bytes:
    """Returns what `predict --csv` would write, with probability 1 for the user's own labels."""
    predictions = _predict_images(_take_snapshot(session, needs_queries=True))
    text = io.StringIO()
    write_csv(text, predictions[0].classes, predictions)
    return text.getvalue().encode(errors="backslashreplace")


def export_classifier(session: ReviewSession) -> bytes:
    """Returns what `predict --save` would write."""
    predictor = _take_snapshot(session, needs_queries=False).predictor
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "classifier")
        classifier_file.save_classifier(predictor, path)
        return path.read_bytes()


def copy_images(session: ReviewSession) -> str:
    """Copies the queries into the output directory as `predict --copy-to` does, and returns a summary."""
    snapshot = _take_snapshot(session, needs_queries=True)
    labels = get_labels_by_hash(snapshot.examples)
    labelled_paths = {image.path for image in snapshot.images if image.content_hash in labels}
    output_directory = str(session.support.output_directory)
    result = sorting.sort_predictions(output_directory, _predict_images(snapshot), snapshot.examples, labelled_paths)
    return result.format_summary(output_directory)


def _take_snapshot(session: ReviewSession, needs_queries: bool) -> _Snapshot:
    session.refresh()
    pipeline = session.pipeline

    def is_embedded() -> bool:
        return not pipeline.list_pending_examples() and not (needs_queries and pipeline.list_pending_images())

    with session.condition:
        if not session.condition.wait_for(is_embedded, _EMBEDDING_TIMEOUT_SECONDS):
            raise UserError("Some photos are still being read. Try again when they all are.")
        store, finetuned, saved_predictor = pipeline.store, pipeline.finetuned, pipeline.get_saved_predictor()
        examples, classes = dict(session.support.examples), list(session.support.class_directories)
        images_by_path = {image.path: image for image in session.collection.images.values() if not image.error}
        images = [images_by_path[path] for path in session.collection.ordered_paths if path in images_by_path]
    data = fitting.build_training_data(examples, store, saved_predictor, classes)
    if data is None:
        raise UserError("Label photos of at least two classes first.")
    content_hashes = list(data.content_hashes)
    if pipeline.options.saved_predictor:
        content_hashes += sorted(set(pipeline.options.saved_predictor.contents) - set(content_hashes))
    predictor = fitting.fit_calibrated_predictor(data, pipeline.options, finetuned)
    return _Snapshot(dataclasses.replace(predictor, contents=tuple(content_hashes)), examples, images, store)


def _predict_images(snapshot: _Snapshot) -> list[Prediction]:
    if not snapshot.images:
        raise UserError("There are no photos that can be read.")
    content_hashes = [image.content_hash for image in snapshot.images]
    snapshot.predictor.check_query_count(len(content_hashes))
    classes, probabilities, reasons = snapshot.predictor.predict(snapshot.store.stack_features(content_hashes))
    labels_by_hash = get_labels_by_hash(snapshot.examples)
    labels = [labels_by_hash.get(content_hash) for content_hash in content_hashes]
    if NONE_DIRECTORY in labels:
        classes = [*classes, NONE_DIRECTORY]
        probabilities = np.pad(probabilities, [(0, 0), (0, 1)])
    for index, label in enumerate(labels):
        if label:
            probabilities[index] = [name == label for name in classes]
            reasons[index] = ""
    return Predictions(classes, probabilities, reasons).split_by_path([image.path for image in snapshot.images])
