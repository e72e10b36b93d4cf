"""Log messages about class names and ensembles."""

from collections.abc import Iterator

from fsljax.errors import format_truncated_list
from fsljax.prediction.ensemble import DEFAULT_TEXT_MODEL, DEFAULT_TEXT_MODEL_MEGABYTES, Ensemble
from fsljax.prediction.predictor import Predictor
from fsljax.pretrained.hub_models import DEFAULT_MODEL

_LOW_ACCURACY = 80  # per cent
_NEGLIGIBLE_NAME_WEIGHT = 0.05


def describe_fusion(predictor: Predictor) -> Iterator[str]:
    """Yields messages on how `predictor` weights its models and class names, and on what it cannot estimate."""
    model, weights = predictor.model, predictor.fusion_weights
    if not isinstance(model, Ensemble):
        return
    if weights is None:
        yield (
            "There are no support images, so accuracy cannot be estimated, probabilities are not calibrated, and only "
            "ties are marked unsure. Add examples with --support, or measure accuracy with `fsljax score`."
        )
        return
    if predictor.support.shots == 1:
        yield "No class has two support images, so accuracy cannot be estimated."
    if len(model.members) > 1:
        yield f"Weights of the models, in order: {', '.join(f'{weight:.0%}' for weight in weights.members)}."
    if model.reads_text and weights.names < _NEGLIGIBLE_NAME_WEIGHT:
        yield (
            "The class names do not predict the support images, so they have almost no weight. Descriptions may help: "
            "pass --classes=FILE.txt, with lines of the form NAME: DESCRIPTION."
        )
    if name_only_classes := predictor.classes[len(predictor.support.classes) :]:
        names = format_truncated_list([str(name) for name in name_only_classes], 20)
        yield f"These classes have no support image, and are recognised by name alone: {names}."


def suggest_ensemble(predictor: Predictor) -> str | None:
    """Returns a suggestion to add SigLIP to the default model if the estimate of `predictor` is low, or else None."""
    if predictor.finetuned or predictor.cv_score is None or predictor.cv_score["accuracy"] >= _LOW_ACCURACY:
        return None
    return (
        f"An ensemble that also reads the class names is usually more accurate: add --model={DEFAULT_MODEL} "
        f"--model={DEFAULT_TEXT_MODEL}. It is slower, and downloads {DEFAULT_TEXT_MODEL_MEGABYTES} MB once."
    )
