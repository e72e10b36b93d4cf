"""Saves a fitted classifier as one file that includes the model's weights, and so needs no model directory."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from fsljax import files, migrations
from fsljax.model import Model
from fsljax.prediction import overwrite
from fsljax.prediction.calibration import Calibration, compute_fold_statistics, make_frozen_folds
from fsljax.prediction.ensemble import Ensemble, list_members
from fsljax.prediction.predictor import Predictor
from fsljax.prediction.support_set import SupportSet
from fsljax.prediction.unsure import SimilarityStatistics
from fsljax.serialization import descriptions, model_file

# The stored keys that are also field names of `Predictor`.
_PREDICTOR_KEYS = ("classifier", "features", "contents", "finetuned", "level", "debiased")
_STORED_KEYS = (*_PREDICTOR_KEYS, "classes", "cv_score", "temperature", "typical", "ensemble")


def is_classifier_path(path: str | None) -> bool:
    """Whether `path`, the value of `--model`, is meant as a saved classifier rather than a model. It may be corrupt."""
    return bool(path and os.path.isfile(path) and os.path.basename(path) != model_file.FILE_NAME)


def is_classifier_file(path: Path) -> bool:
    """Whether the file at `path` has the header of a saved classifier."""
    return model_file.read_kind(path) == "classifier"


def save_classifier(predictor: Predictor, path: files.PathLike) -> None:
    """Writes `predictor` and its model to `path`.

    Raises:
        UserError: If `path` holds a file other than a saved classifier.
    """
    model_file.check_output(path, "classifier")
    overwrite.check_replaceable(path, "classifier", is_classifier_file, f"Cannot write {path}")
    fitted = {
        **{key: getattr(predictor, key) for key in _PREDICTOR_KEYS},
        "classes": predictor.support.classes,
        "cv_score": predictor.cv_score,
        "temperature": predictor.calibration.temperature,
        "typical": predictor.calibration.statistics._asdict(),
    }
    first_model = list_members(predictor.model)[0]
    arrays = {
        **model_file.get_model_arrays(first_model),
        "support": predictor.support.features,
        "labels": predictor.support.labels,
    }
    if isinstance(predictor.model, Ensemble):
        fitted["ensemble"], arrays["ensemble"] = _describe_ensemble(predictor.model, predictor.classes)
    record = {"model": model_file.describe_model(first_model), "fitted": fitted}
    model_file.write_file(path, "classifier", record, arrays)


def load_classifier(path: files.PathLike, precision: str | None = None) -> Predictor:
    """Reads a saved classifier.

    Args:
        path: A file that `save_classifier` wrote.
        precision: Overrides the saved precision.

    Raises:
        UserError: If the file is missing or corrupt, or has an unknown key or a newer format.
    """
    record, arrays = model_file.read_file(path, "classifier")
    fitted = migrations.upgrade_classifier(record)
    descriptions.check_stored_keys("classifier", fitted, _STORED_KEYS)
    model = _restore_models(record, arrays, fitted["ensemble"]).at(precision=precision)

    labels = arrays["labels"]
    support = SupportSet(fitted["classes"], arrays["support"], labels, medoids=np.arange(len(labels)))
    resolved = model.resolve_classifier(fitted["classifier"], features=fitted["features"])
    if fitted["typical"]:
        statistics = SimilarityStatistics(**fitted["typical"])
    else:
        statistics = compute_fold_statistics(resolved, make_frozen_folds(support.features), labels)
    # A transductive classifier cannot be cross-validated, so any stored estimate is that of another classifier.
    cv_score = None if resolved.classifier.transductive else fitted["cv_score"]
    calibration = Calibration(fitted["temperature"], statistics, cv_score)
    return Predictor(model, support=support, calibration=calibration, **{key: fitted[key] for key in _PREDICTOR_KEYS})


def _describe_ensemble(ensemble: Ensemble, classes: list[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the JSON values and the arrays of `ensemble`, apart from its first member."""
    other_members = ensemble.members[1:]
    prompts = ensemble.list_prompts(classes) if ensemble.reads_text else []
    section = {
        "models": [model_file.describe_model(member) for member in other_members],
        "descriptions": list(ensemble.descriptions.items()),  # not an object, whose keys would become strings
        "prompts": prompts,
    }
    arrays: dict[str, Any] = {str(index): model_file.get_model_arrays(item) for index, item in enumerate(other_members)}
    arrays["text_features"] = np.array([ensemble.text_features[prompt] for prompt in prompts], np.float32)
    return section, arrays


def _restore_models(record: dict[str, Any], arrays: dict[str, Any], section: dict[str, Any] | None) -> Model | Ensemble:
    """Returns the model, or the ensemble if `section` holds the JSON values of `_describe_ensemble`."""
    first_model = model_file.restore_model(record, arrays)
    if section is None:
        return first_model
    descriptions.check_stored_keys("ensemble", section, ("models", "descriptions", "prompts"))
    other_members = [
        model_file.restore_model({**record, "model": description}, arrays["ensemble"][str(index)])
        for index, description in enumerate(section["models"])
    ]
    text_features = dict(zip(section["prompts"], arrays["ensemble"]["text_features"], strict=True))
    return Ensemble((first_model, *other_members), dict(section["descriptions"]), text_features)
