"""The steps of `predict` and `score`: from their options to a fitted classifier, and from files to predictions."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fsljax import console
from fsljax.datasets import labelled_files
from fsljax.errors import UserError, format_truncated_list
from fsljax.model import Model
from fsljax.prediction import advice, classifier_file, metrics, resolution, suggest, unsure
from fsljax.prediction.cache import EncodedFiles, encode_files
from fsljax.prediction.class_names import Descriptions, match_descriptions
from fsljax.prediction.ensemble import Ensemble, list_members, load_models
from fsljax.prediction.estimate import format_estimate
from fsljax.prediction.finetuning import finetune_predictor
from fsljax.prediction.predictor import Predictor
from fsljax.prediction.results import Prediction
from fsljax.pretrained.hub_models import DEFAULT_MODEL
from fsljax.serialization import model_file


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobOptions:
    """The options of a job. None selects the default, or a saved classifier's own value.

    Attributes:
        support: Labelled images in any form that `--data` takes, or a saved classifier.
        models: Anything that `fsljax.load` takes; several form an ensemble. Without `support`, a saved classifier.
        descriptions: The classes of `--classes`, which need no support image.
        size: The input resolution, in pixels.
        precision: "auto", "float32", "bfloat16" or "int8".
        classifier: The classifier's name, with optional hyperparameters.
        features: The feature kind, "pooled" or "tuned".
        finetune: Whether to fine-tune the model on the support set.
        skip_unreadable: Whether to skip an unreadable support image, which is otherwise an error.
        unsure_level: From 0 to 1; a higher level flags more queries as unsure.
        suggestion_count: The number of queries to suggest for labelling.
    """

    support: str | None = None
    models: tuple[str, ...] = ()
    descriptions: Descriptions | None = None
    size: int | None = None
    precision: str | None = None
    classifier: str | None = None
    features: str | None = None
    finetune: bool = False
    skip_unreadable: bool = False
    unsure_level: float | None = None
    suggestion_count: int | None = None

    def __post_init__(self) -> None:
        if self.unsure_level is not None:
            unsure.check_level(self.unsure_level)
        if self.suggestion_count is not None:
            suggest.check_suggestion_count(self.suggestion_count)


class JobResult(NamedTuple):
    """The predictions for the readable images, and the other fields of the `--json` output."""

    predictions: list[Prediction]
    summary: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Job:
    """A fitted classifier, applied to image files. Its methods log diagnostics to standard error.

    Attributes:
        options: The job's options.
        predictor: The classifier. `fit` leaves fine-tuning to `prepare`, so that the inputs can be checked first.
        support_paths: The support files. A saved classifier has none.
    """

    options: JobOptions
    predictor: Predictor
    support_paths: Sequence[str] = ()

    @classmethod
    def load(cls, options: JobOptions, path: str) -> Self:
        """Loads the saved classifier at `path`.

        Raises:
            UserError: If `options` sets something that only applies to fitting.
        """
        fitting_options = {
            "--model": options.models if options.support else set(options.models) - {path},
            "--classes": options.descriptions,
            "--classifier": options.classifier,
            "--features": options.features,
            "--size": options.size,
            "--finetune": options.finetune,
        }
        if conflicts := [name for name, value in fitting_options.items() if value]:
            raise UserError(
                f"The saved classifier {path} is already fitted, and includes its model. "
                f"Remove {format_truncated_list(conflicts)}."
            )
        predictor = classifier_file.load_classifier(path, options.precision)
        return cls(options, _apply_unsure_level(predictor, options.unsure_level))

    @classmethod
    def fit(cls, options: JobOptions, paths: Sequence[str], labels: Sequence[str]) -> Self:
        """Fits the classifier that `options` selects to the support files `paths` and their `labels`."""
        descriptions = options.descriptions and match_descriptions(options.descriptions, labels)
        model = load_models(options.models, options.size, options.precision, descriptions, options.finetune)
        classifier = options.classifier or "tuned"
        if options.skip_unreadable and paths:
            label_by_path = dict(zip(paths, labels, strict=True))
            kind = model.resolve_classifier(classifier, features=options.features).features
            paths = encode_readable_files(model, kind, paths).paths
            labels = [label_by_path[path] for path in paths]
        predictor = Predictor.from_files(model, paths, labels, classifier, options.features)
        return cls(options, _apply_unsure_level(predictor, options.unsure_level), paths)

    def prepare(self, query_count: int) -> Self:
        """Checks `query_count`, fine-tunes if `options.finetune` is set, and logs the accuracy estimate."""
        self.predictor.check_query_count(query_count)
        job = self
        if self.options.finetune:
            job = dataclasses.replace(self, predictor=finetune_predictor(self.predictor, self.support_paths))
        job._log_diagnostics(frozen_estimate=self.predictor.cv_score)
        return job

    def predict(self, query_paths: Sequence[str]) -> JobResult:
        """Classifies the files `query_paths`, of which there may be none.

        Raises:
            UserError: If there are files, and none is readable.
        """
        predictions = []
        summary: dict[str, Any] = {"unreadable": []}
        if query_paths:
            encoded = self._encode_queries(query_paths)
            predictions = self.predictor.predict(encoded.features).split_by_path(encoded.paths)
            summary = self._summarize_queries(query_paths, encoded)
        estimate = self.predictor.cv_score
        self._log_resolution_advice(query_paths, estimate["accuracy"] if estimate else None)
        return JobResult(predictions, summary | self._summarize_classifier())

    def score(self, paths: Sequence[str], true_labels: Mapping[str, str]) -> JobResult:
        """Classifies and scores the check images that duplicate neither a support image nor each other.

        Args:
            paths: The check images.
            true_labels: Their labels by path, as `metrics.match_labels_to_classes` returns them.

        Raises:
            UserError: If no readable, unseen image of the classifier's classes remains.
        """
        encoded = self._encode_queries(paths)
        indices, excluded_counts = metrics.select_unseen_images(self.predictor, encoded, true_labels)
        unseen_paths = [encoded.paths[index] for index in indices]
        predictions = self.predictor.predict(encoded.features[indices]).split_by_path(unseen_paths)
        summary = {
            **metrics.score_predictions(predictions, true_labels),
            "left_out": excluded_counts,
            **self._summarize_queries(paths, encoded),
            **self._summarize_classifier(),
        }
        self._log_resolution_advice(encoded.paths, summary["accuracy"])
        return JobResult(predictions, summary)

    def _encode_queries(self, paths: Sequence[str]) -> EncodedFiles:
        return encode_readable_files(self.predictor.model, self.predictor.resolved.features, paths)

    def _summarize_queries(self, paths: Sequence[str], encoded: EncodedFiles) -> dict[str, Any]:
        summary = {"unreadable": [paths[index] for index in encoded.errors]}
        if self.options.suggestion_count:
            pool = self.predictor.resolved.classifier.pool
            support = self.predictor.support
            labelled, unlabelled = np.split(pool(support.stack_with(encoded.features)), [len(support.labels)])
            indices = suggest.suggest_queries(labelled, unlabelled, self.options.suggestion_count)
            summary["suggested"] = [encoded.paths[index] for index in indices]
        return summary

    def _summarize_classifier(self) -> dict[str, Any]:
        predictor = self.predictor
        members = list_members(predictor.model)
        summary = {
            "leave_one_out": predictor.cv_score,
            "mislabelled": self._list_label_errors(),
            "transductive": predictor.resolved.classifier.transductive,
            "outside_data": any(member.provenance.outside_data for member in members),
            "finetuned": predictor.finetuned,
            "precision": ",".join(dict.fromkeys(member.network.dtype for member in members)),
        }
        if weights := predictor.fusion_weights:
            summary["weights"] = {"models": weights.members.tolist(), "names": float(weights.names)}
        return summary

    def _list_label_errors(self) -> list[dict[str, Any]]:
        label_errors = self.predictor.suspected_label_errors
        return [{"path": self.support_paths[index], "label": label} for index, label in label_errors.items()]

    def _log_diagnostics(self, frozen_estimate: dict[str, Any] | None) -> None:
        predictor = self.predictor
        duplicate_count = len(predictor.support.medoids) - len(predictor.support.labels)
        if duplicate_count:
            console.log_info(
                f"{duplicate_count} support image(s) are near duplicates of others, and each such group counts once."
            )
        if predictor.cv_score:
            console.log_info(format_estimate(predictor.cv_score))
        if self.options.finetune and predictor.finetuned and frozen_estimate:
            console.log_info(
                "Each image was held out from a fine-tuning run. "
                f"Without fine-tuning, the estimate is {frozen_estimate['accuracy']:.0f}%."
            )
        label_errors = [f"{error['path']} (predicted {error['label']})" for error in self._list_label_errors()]
        if label_errors:
            console.log_info(f"Suspected label errors in the support set: {format_truncated_list(label_errors, 20)}.")
        if predictor.finetuning_may_help and self.support_paths and not self.options.finetune:
            console.log_info(
                "With this many support images, --finetune is likely to raise accuracy. It takes a minute or two."
            )
        for message in advice.describe_fusion(predictor):
            console.log_info(message)
        if self._uses_default_model and (suggestion := advice.suggest_ensemble(predictor)):
            console.log_info(suggestion)
        if predictor.balance_warning:
            console.log_info(predictor.balance_warning)

    @property
    def _uses_default_model(self) -> bool:
        """Whether the classifier was fitted in this job, with `DEFAULT_MODEL` alone."""
        return (
            bool(self.support_paths) and set(self.options.models) <= {DEFAULT_MODEL} and not self.options.descriptions
        )

    def _log_resolution_advice(self, query_paths: Sequence[str], accuracy: float | None) -> None:
        input_size = self.predictor.model.get_encoder(self.predictor.resolved.features).preprocessing.size
        for paths in (self.support_paths, query_paths):
            if message := resolution.get_resolution_advice(paths, input_size, accuracy):
                console.log_info(message)
                return


def encode_readable_files(model: Model | Ensemble, kind: str, paths: Sequence[str]) -> EncodedFiles:
    """Calls `encode_files(model, kind, paths)`, and logs each unreadable file.

    Raises:
        UserError: If no file is readable.
    """
    encoded = encode_files(model, kind, paths)
    for message in encoded.errors.values():
        console.log_info(f"Cannot read {message}")
    if not encoded.paths:
        raise UserError(f"None of the {len(paths):,} image file(s) is readable.")
    return encoded


def find_saved_classifier(options: JobOptions) -> str | None:
    """Returns the saved classifier that `options.support` names, or without it one of `options.models`.

    Raises:
        UserError: If `options.support` is a file of no supported format.
    """
    if not options.support:
        return next(filter(classifier_file.is_classifier_path, options.models), None)
    if not os.path.isfile(options.support):
        return None
    if model_file.read_kind(options.support):
        return options.support
    if not labelled_files.is_data_file(Path(options.support)):
        raise UserError(
            f"--support={options.support} is damaged, or is not a classifier saved by fsljax, a CSV or TSV list, an "
            "npz file, or a zip or tar archive."
        )
    return None


def _apply_unsure_level(predictor: Predictor, level: float | None) -> Predictor:
    return predictor if level is None else predictor.with_unsure_level(level)
