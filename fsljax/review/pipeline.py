"""The background computation of a review: embedding, fitting, calibration and fine-tuning.

No request waits for it without a timeout, so compilation and cross-validation cannot delay a correction. Each task
copies its inputs under the lock, computes without it, and publishes under it.
"""

import itertools
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from fsljax.errors import UserError
from fsljax.prediction.ensemble import Ensemble
from fsljax.prediction.predictor import Predictor
from fsljax.review import analysis, fitting
from fsljax.review.analysis import Diagnostics, RankedPrediction
from fsljax.review.feature_store import FeatureStore
from fsljax.review.finetuning import FinetunedModelStore, FinetuningCancelledError, FinetuningJob
from fsljax.review.fitting import ClassifierOptions, FinetunedModel, TrainingData
from fsljax.review.history import History, Operation
from fsljax.review.image_collection import ImageCollection, QueryImage
from fsljax.review.support_directory import SupportDirectory, get_labels_by_hash
from fsljax.review.worker import Worker

_CHUNK_SIZE = 32
_PREDICTION_INTERVAL_SECONDS = 1.0  # while images are being embedded


class Fit(NamedTuple):
    revision: int  # of the examples and the model
    data: TrainingData
    predictor: Predictor
    is_calibrated: bool


class Pipeline:
    """Keeps the predictions consistent with `support` and `collection`. Callers of its methods hold `condition`.

    Args:
        support: The examples.
        collection: The query images.
        options: The model and classifier.
        history: Receives each successful fine-tuning as a transaction.
        condition: Guards all of these, and the pipeline's attributes.
        refresh_files: Rescans `support` and `collection`. It is called without the lock.
    """

    def __init__(
        self,
        support: SupportDirectory,
        collection: ImageCollection,
        options: ClassifierOptions,
        history: History,
        condition: threading.Condition,
        refresh_files: Callable[[], None],
    ) -> None:
        self.options = options
        self.resolved = options.resolve_classifier()
        self.version = 0  # incremented whenever anything that the page shows may have changed
        self.revision = 0  # incremented whenever the examples or the model change
        self.predicted_revision = -1
        self.fit: Fit | None = None
        self.predictions: dict[str, RankedPrediction] = {}  # by content hash
        self.diagnostics: Diagnostics | None = None
        self.suggestions: list[str] = []  # content hashes
        self.finetuning_job: FinetuningJob | None = None
        self.finetuning_outcome = ""  # why the last job produced no model
        self.finetuned: FinetunedModel | None = None

        self._support = support
        self._collection = collection
        self._history = history
        self._condition = condition
        self._refresh_files = refresh_files
        self._device_lock = threading.Lock()
        self._stability = analysis.StabilityTracker()
        self._next_prediction_time = 0.0
        self._frozen_store = FeatureStore(options.model, self.resolved.features, self._device_lock)
        self.store = self._frozen_store
        self._model_store = FinetunedModelStore(support.state_directory, options)
        self._restore_finetuned_model()

        # Embedding and fine-tuning share a thread, because both launch programs on the whole device mesh.
        self._encoding_worker = Worker(self._encode_next, condition, self.increment_version)
        self._prediction_worker = Worker(self._update_predictions, condition, self.increment_version)
        self._analysis_worker = Worker(self._update_analysis, condition, self.increment_version)
        self._workers = self._encoding_worker, self._prediction_worker, self._analysis_worker

    @property
    def is_busy(self) -> bool:
        return any(worker.is_busy for worker in self._workers)

    @property
    def errors(self) -> list[str]:
        return [worker.error for worker in self._workers if worker.error]

    def close(self) -> None:
        """Stops the workers. The caller must not hold the lock."""
        with self._condition:
            self.cancel_finetuning()
        for worker in self._workers:
            worker.close()

    def increment_version(self) -> None:
        with self._condition:
            self.version += 1

    def invalidate_examples(self) -> None:
        self.revision += 1
        self.invalidate_queries()

    def invalidate_queries(self) -> None:
        self.version += 1
        self._encoding_worker.schedule()
        self._prediction_worker.schedule()

    def list_pending_images(self) -> list[QueryImage]:
        features = self.store.features
        return [
            image
            for image in self._collection.images.values()
            if not image.error and image.content_hash not in features
        ]

    def list_pending_examples(self) -> dict[str, str]:
        """Returns a path for each content hash."""
        return {
            example.content_hash: path
            for path, example in self._support.examples.items()
            if example.content_hash and self.store.is_pending(example.content_hash)
        }

    def start_finetuning(self) -> None:
        if self.finetuning_job:
            raise UserError("Fine-tuning is still running.")
        if isinstance(self.options.model, Ensemble):
            raise UserError("Fine-tuning is not available with several models, or with one that reads class names.")
        if self.options.saved_predictor and self.options.saved_predictor.finetuned:
            raise UserError(
                "This saved classifier is fine-tuned already. To fine-tune again, start from its base model."
            )
        if not self.fit or self.fit.predictor.support.shots == 1:
            raise UserError("Fine-tuning needs two classes, and several examples of each.")
        if self.options.saved_predictor and not self._has_all_saved_examples():
            raise UserError("Fine-tuning needs the saved classifier's example photos, which are not all in the folder.")
        self.finetuning_job = FinetuningJob(dict(self._support.examples))
        self.finetuning_outcome = ""
        self.version += 1
        self._encoding_worker.schedule()

    def cancel_finetuning(self) -> None:
        if self.finetuning_job:
            self.finetuning_job.is_cancelled = True
            self.version += 1

    def get_saved_predictor(self) -> Predictor | None:
        """A saved classifier's features are not comparable with those of a model fine-tuned from it."""
        return None if self.finetuned else self.options.saved_predictor

    def _has_all_saved_examples(self) -> bool:
        return bool(self.finetuned or (self.fit and not self.fit.data.has_saved_examples))

    def _list_embedded_hashes(self) -> list[str]:
        features = self.store.features
        images = self._collection.images.values()
        return [image.content_hash for image in images if image.content_hash in features and not image.error]

    def _encode_next(self) -> None:
        """Runs the most urgent unit of work, and reschedules itself until none is left."""
        with self._condition:
            store, job = self.store, self.finetuning_job
            pending_examples = dict(itertools.islice(self.list_pending_examples().items(), _CHUNK_SIZE))
            pending_images = self.list_pending_images()
        if pending_examples:
            self._embed_examples(store, pending_examples)
        elif job:
            self._run_finetuning(job)
        elif pending_images:
            self._embed_images(store, pending_images[:_CHUNK_SIZE], is_last=len(pending_images) <= _CHUNK_SIZE)
        else:
            return
        self._encoding_worker.schedule()

    def _embed_examples(self, store: FeatureStore, paths_by_hash: dict[str, str]) -> None:
        store.embed_examples(paths_by_hash)
        if any(map(store.is_pending, paths_by_hash)):
            self._refresh_files()
        with self._condition:
            if not self.list_pending_examples():
                self.invalidate_examples()

    def _embed_images(self, store: FeatureStore, images: list[QueryImage], is_last: bool) -> None:
        encoded = store.embed_files([image.path for image in images])
        content_hashes = dict(zip(encoded.paths, encoded.contents, strict=True))
        with self._condition:
            for index, image in enumerate(images):
                if image.id in self._collection.images:
                    content_hash = content_hashes.get(image.path, "")
                    error = encoded.errors.get(index, "")
                    if not (content_hash or error):  # it was replaced between hashing and decoding
                        error = f"{image.path}: it changed while it was being read"
                    self._collection.images[image.id] = image._replace(content_hash=content_hash, error=error)
            if is_last or time.monotonic() >= self._next_prediction_time:
                self._next_prediction_time = time.monotonic() + _PREDICTION_INTERVAL_SECONDS
                self._prediction_worker.schedule()

    def _update_predictions(self) -> None:
        """Refits with the previous calibration, which is much faster than cross-validating, and classifies."""
        with self._condition:
            revision, fit, store, finetuned = self.revision, self.fit, self.store, self.finetuned
            saved_predictor = self.get_saved_predictor()
            examples = dict(self._support.examples)
            classes = list(self._support.class_directories)
            content_hashes = self._list_embedded_hashes()
        is_refitted = not fit or fit.revision != revision
        predictions = {}
        with self._device_lock:
            if is_refitted:
                data = fitting.build_training_data(examples, store, saved_predictor, classes)
                fit = self._refit(revision, data, fit, finetuned) if data else None
            if fit and content_hashes:
                fit.predictor.check_query_count(len(content_hashes))
                result = fit.predictor.predict(store.get_query_matrix(content_hashes))
                predictions = analysis.rank_predictions(result, content_hashes)
        with self._condition:
            if store is not self.store:
                return
            if is_refitted:
                self.fit = fit
            if not fit:
                self.diagnostics = None
            self.predictions = predictions
            self.predicted_revision = revision
            self._analysis_worker.schedule()

    def _refit(self, revision: int, data: TrainingData, previous: Fit | None, finetuned: FinetunedModel | None) -> Fit:
        if previous and previous.data.named_classes == data.named_classes and previous.data.support_set.classes:
            predictor = previous.predictor.refit(data.support_set, calibrate=False)
        else:
            predictor = fitting.fit_calibrated_predictor(data, self.options, finetuned)
        return Fit(revision, data, predictor, is_calibrated=False)

    def _update_analysis(self) -> None:
        self._calibrate()
        self._update_suggestions()

    def _calibrate(self) -> None:
        with self._condition:
            fit, finetuned, predictions = self.fit, self.finetuned, self.predictions
            if not fit or fit.is_calibrated or fit.revision != self.revision:
                return
        predictor = fitting.fit_calibrated_predictor(fit.data, self.options, finetuned)
        labelled_hashes = set(fit.data.content_hashes)
        unlabelled_predictions = {key: value for key, value in predictions.items() if key not in labelled_hashes}
        is_stable = self._stability.update(len(predictor.support.labels), unlabelled_predictions)
        diagnostics = analysis.compute_diagnostics(predictor, fit.data, is_stable)
        with self._condition:
            if self.fit is fit:
                self.fit = fit._replace(predictor=predictor, is_calibrated=True)
                self.diagnostics = diagnostics
                self._prediction_worker.schedule()

    def _update_suggestions(self) -> None:
        with self._condition:
            store, previous = self.store, self.suggestions
            labels = get_labels_by_hash(self._support.examples)
            embedded = self._list_embedded_hashes()
            count = analysis.SUGGESTION_COUNT
            if self.diagnostics and self.diagnostics.is_converged:
                count = 0
            elif self.list_pending_images():
                count = min(count, len(embedded).bit_length())  # reserve slots for the images still to come
        unlabelled = [content_hash for content_hash in dict.fromkeys(embedded) if content_hash not in labels]
        labelled = [content_hash for content_hash in labels if content_hash in store.features]
        pool = self.resolved.classifier.pool
        suggestions = analysis.extend_suggestions(previous, unlabelled, labelled, count, store, pool)
        with self._condition:
            self.suggestions = suggestions

    def _find_path(self, content_hash: str) -> str:
        """Returns a file with that content. The query's own file serves if its label has been undone."""
        with self._condition:
            images = self._collection.images.values()
            query_paths = (image.path for image in images if image.content_hash == content_hash)
            path = self._support.find_example_path(content_hash) or next(query_paths, None)
        if path is None:
            raise UserError("An example was removed while it was being read.")
        return path

    def _run_finetuning(self, job: FinetuningJob) -> None:
        outcome = ""
        try:
            model = job.run(self.options, self._frozen_store, self._find_path, self.increment_version)
            if model:
                self._model_store.save_model(model)
            with self._condition:
                if job.is_cancelled:
                    raise FinetuningCancelledError
                if model:
                    self._history.execute("fine-tuning", [partial(self._switch_model, model)])
                    self.invalidate_examples()
                elif self.finetuned:
                    outcome = "Fine-tuning again did not clearly help, so the earlier result is kept."
                else:
                    outcome = "Fine-tuning did not clearly help, so the model is unchanged."
        except FinetuningCancelledError:
            outcome = "Fine-tuning was cancelled."
        except Exception as error:  # embedding must continue on this thread
            outcome = f"Fine-tuning failed: {str(error) or repr(error)}"
        with self._condition:
            self.finetuning_job = None
            self.finetuning_outcome = outcome

    def _switch_model(self, model: FinetunedModel | None) -> Operation:
        previous = self.finetuned
        self._model_store.set_active_model(model)
        self._set_model(model)
        return partial(self._switch_model, previous)

    def _set_model(self, model: FinetunedModel | None) -> None:
        """Discards everything that was derived from the previous model's features."""
        self.finetuned = model
        self.store = self._frozen_store
        if model:
            self.store = FeatureStore(model.predictor.model, self.resolved.features, self._device_lock)
        self.fit = None
        self.predictions = {}
        self.diagnostics = None
        self.finetuning_outcome = ""
        self._stability = analysis.StabilityTracker()

    def _restore_finetuned_model(self) -> None:
        try:
            self._set_model(self._model_store.load_active_model())
        except (UserError, OSError) as error:
            self.finetuning_outcome = f"The fine-tuned model could not be loaded: {error}"
            return
        if not self.finetuned and self._model_store.has_models_for_other_options():
            self.finetuning_outcome = "An earlier fine-tuning used another model or other options, and is not in use."
