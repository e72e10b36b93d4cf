"""Running a cancellable fine-tuning, and storing its result so that it survives a restart."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from fsljax import files
from fsljax.datasets.names import NONE_DIRECTORY
from fsljax.errors import UserError
from fsljax.images.decode import decode_image
from fsljax.prediction import classifier_file
from fsljax.prediction.finetuning import finetune_predictor
from fsljax.review.feature_store import FeatureStore
from fsljax.review.fitting import ClassifierOptions, FinetunedModel, build_training_data
from fsljax.review.support_directory import Example


class FinetuningCancelledError(Exception):
    pass


@dataclasses.dataclass
class FinetuningJob:
    """Trains on a snapshot of the examples, so that labelling can continue meanwhile."""

    examples: Mapping[str, Example]
    percent: int = 0
    is_cancelled: bool = False

    def run(
        self,
        options: ClassifierOptions,
        store: FeatureStore,
        find_path: Callable[[str], str],
        on_progress: Callable[[], None],
    ) -> FinetunedModel | None:
        """Fine-tunes `options.model`.

        Args:
            options: The frozen model and its classifier.
            store: The frozen model's features.
            find_path: Maps a content hash to its current path, since relabelling moves files.
            on_progress: Called after each training step.

        Returns:
            None if fine-tuning does not improve on the frozen model.

        Raises:
            FinetuningCancelledError: At the first image or training step after `is_cancelled` is set.
        """
        preprocessing = options.model.get_encoder(options.resolve_classifier().features).preprocessing

        def read_pixels(content_hash: str) -> np.ndarray:
            self._check_cancelled()
            try:
                return decode_image(find_path(content_hash), preprocessing.resize, preprocessing.resample).pixels
            except UserError:  # it may have moved between the lookup and the read
                return decode_image(find_path(content_hash), preprocessing.resize, preprocessing.resample).pixels

        def report_progress(percent: int) -> None:
            self._check_cancelled()
            self.percent = percent
            on_progress()

        for label, content_hash, _ in self.examples.values():
            self._check_cancelled()
            if label != NONE_DIRECTORY and content_hash and store.is_pending(content_hash):
                store.embed_examples({content_hash: find_path(content_hash)})
        data = build_training_data(self.examples, store, None)
        if data is None:
            raise UserError("Fine-tuning needs two classes, and several examples of each.")
        images = [read_pixels(content_hash) for content_hash in data.content_hashes]
        frozen = options.fit_predictor(data)
        predictor = finetune_predictor(frozen, images, report_progress)
        self._check_cancelled()
        if not predictor.finetuned:
            return None
        predictor = dataclasses.replace(predictor, contents=tuple(data.content_hashes))
        accuracy_before = frozen.cv_score["accuracy"] if frozen.cv_score else None
        return FinetunedModel(predictor, data.labels_digest, len(images), accuracy_before)

    def _check_cancelled(self) -> None:
        if self.is_cancelled:
            raise FinetuningCancelledError


class FinetunedModelStore:
    """Saved classifiers in `directory`, and a JSON record that names the active one.

    The file names include a hash of `options`, so that a review with another base model neither loads nor replaces
    them. Replacing the record is atomic and fast, which lets undo switch between models.
    """

    def __init__(self, directory: Path, options: ClassifierOptions) -> None:
        cache_key = options.model.get_cache_key(options.resolve_classifier().features)
        self._prefix = f"finetuned-{files.hash_values(cache_key, options.classifier)}"
        self._directory = directory
        self._record_path = directory / f"{self._prefix}.json"

    def has_models_for_other_options(self) -> bool:
        return any(path != self._record_path for path in self._directory.glob("finetuned-*.json"))

    def load_active_model(self) -> FinetunedModel | None:
        """Also deletes the inactive classifiers, which only the undo history of an earlier process referenced."""
        record = files.read_json(self._record_path) if self._record_path.is_file() else {}
        file_name = record.pop("file_name", None)
        model = None
        if file_name:
            model = FinetunedModel(classifier_file.load_classifier(self._directory / file_name), **record)
        for path in self._directory.glob(f"{self._prefix}-*.fsl"):
            if path.name != file_name:
                path.unlink()
        return model

    def save_model(self, model: FinetunedModel) -> None:
        classifier_file.save_classifier(model.predictor, self._get_model_path(model))

    def set_active_model(self, model: FinetunedModel | None) -> None:
        """`model` must have been saved."""
        if model is None:
            self._record_path.unlink(missing_ok=True)
            return
        record = model._asdict()
        del record["predictor"]
        files.write_json(self._record_path, {"file_name": self._get_model_path(model).name, **record})

    def _get_model_path(self, model: FinetunedModel) -> Path:
        digest = files.hash_values(model.predictor.model.digest, model.labels_digest)
        return self._directory / f"{self._prefix}-{digest}.fsl"
