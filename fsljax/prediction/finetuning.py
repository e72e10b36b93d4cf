"""Fine-tunes a model on its support set, if two-fold cross-validation shows that this helps."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Bool, Int

from fsljax import console
from fsljax.errors import UserError
from fsljax.images.decode import ImageSource, decode_image
from fsljax.inference.embedding import encode_images
from fsljax.inference.selection import FEATURES, ResolvedClassifier
from fsljax.model import Model
from fsljax.prediction.calibration import Fold, calibrate_classifier, make_frozen_folds
from fsljax.prediction.ensemble import Ensemble
from fsljax.prediction.predictor import Predictor, resolve_classifiers

STRENGTHS = (0.5, 1.0)  # interpolation coefficients, from the frozen weights at 0 to the trained ones at 1
# In held-out cross-entropy. Where the frozen model is already accurate, smaller gains did not generalise to new images.
_MIN_LOSS_REDUCTION = 0.07
_TEMPERATURE_PRIOR_STD = 0.4  # of the log temperature
_RUN_COUNT = 3  # one per fold, and one on the whole support set


def split_in_halves(labels: Int[np.ndarray, " s"]) -> list[Bool[np.ndarray, " s"]]:
    """Returns two disjoint masks over `labels`, each with half of every class. Neither has a class's only image."""
    ranks = np.empty(len(labels), int)
    ranks[labels.argsort(kind="stable")] = np.arange(len(labels))
    is_eligible = np.bincount(labels)[labels] > 1
    return [(ranks % 2 == parity) & is_eligible for parity in (0, 1)]


def finetune_predictor(
    frozen: Predictor, images: Sequence[ImageSource], report_progress: Callable[[int], object] = lambda _: None
) -> Predictor:
    """Fine-tunes a predictor's model on its support set.

    Two runs each train on half of the support set, and are evaluated on the other half. They select one of `STRENGTHS`
    and give the calibration. A final run trains on the whole support set.

    Args:
        frozen: The fitted predictor.
        images: The images that its support set was built from, including near duplicates.
        report_progress: Called after each training step with the progress, in per cent.

    Returns:
        The fine-tuned predictor, or `frozen` if every class has one image or the held-out loss does not clearly fall.
    """
    # Imported here, since optax is slow to import.
    from fsljax.training.finetuner import Finetuner, interpolate_backbone

    base_model = frozen.model
    if isinstance(base_model, Ensemble):
        raise UserError("Fine-tuning adapts one model, and cannot be combined with class names or with several models.")
    support = frozen.support
    resolved = frozen.resolved
    if np.bincount(support.labels).max() < 2:
        console.log_info("Fine-tuning needs a class with at least 2 support images, so the model is unchanged.")
        return frozen
    preprocessing = base_model.get_encoder(resolved.features).preprocessing
    pixels = [
        decode_image(images[index], preprocessing.resize, preprocessing.resample).pixels
        for index in support.source_indices
    ]
    validation_classifiers = _resolve_validation_classifiers(frozen, base_model)
    finetuner = Finetuner(base_model, pixels, support.labels)
    total_steps = _RUN_COUNT * finetuner.steps
    step_counter = itertools.count(1)

    def encode_support(model: Model) -> np.ndarray:
        return encode_images(model.get_encoder(resolved.features), pixels)

    def report_step() -> None:
        advance(1)
        report_progress(100 * next(step_counter) // total_steps)

    with console.show_progress("Fine-tuning", total_steps, "steps") as advance:
        folds_by_strength: dict[float, list[Fold]] = {0: make_frozen_folds(support.features)}
        for held_out in split_in_halves(support.labels):
            backbone = finetuner.train(~held_out, report_step)
            for strength in STRENGTHS:
                features = encode_support(interpolate_backbone(base_model, backbone, strength))
                folds_by_strength.setdefault(strength, []).append(Fold(features, held_out))
        calibrations = {
            strength: calibrate_classifier(*validation_classifiers, folds, support, _TEMPERATURE_PRIOR_STD)
            for strength, folds in folds_by_strength.items()
        }
        best_strength = min(STRENGTHS, key=lambda strength: calibrations[strength].loss)
        has_improved = calibrations[best_strength].loss < calibrations[0].loss - _MIN_LOSS_REDUCTION
        if not has_improved:
            console.log_info("Fine-tuning did not clearly lower the held-out loss, so the model is unchanged.")
            return frozen
        backbone = finetuner.train(np.ones(len(support.labels), bool), report_step)
        model = interpolate_backbone(base_model, backbone, best_strength)

    calibration = calibrations[best_strength]
    if resolved.classifier.transductive:
        best_folds = folds_by_strength[best_strength]
        calibration = calibrate_classifier(resolved, None, best_folds, support, _TEMPERATURE_PRIOR_STD)
    support = support._replace(features=encode_support(model))
    return dataclasses.replace(frozen, model=model, support=support, calibration=calibration, finetuned=True)


def _resolve_validation_classifiers(
    predictor: Predictor, model: Model
) -> tuple[ResolvedClassifier, ResolvedClassifier | None]:
    """Resolves the classifier that scores held-out images, and its debiased variant.

    A transductive classifier needs a batch of queries, so an inductive one of the same features replaces it.
    """
    resolved = predictor.resolved
    kind = resolved.features if resolved.features in FEATURES else None
    name = predictor.classifier
    if resolved.classifier.transductive:
        name = "tuned" if kind else model.default_classifier
    return resolve_classifiers(model, name, kind, predictor.support, predictor.debiased)
