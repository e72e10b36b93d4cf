"""Resolves a classifier specification, `NAME[:KEY=VALUE...]`, to a classifier and the features that it takes."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from fsljax.classifiers import CLASSIFIERS, Classifier
from fsljax.classifiers.base import State
from fsljax.errors import UserError, make_unknown_name_error
from fsljax.inference.embedding import pad_rows, prefetch

FEATURES = ("pooled", "tuned")
_QUERY_CHUNK_SIZE = 128


class ResolvedClassifier(NamedTuple):
    """A classifier with its hyperparameters applied.

    Attributes:
        classifier: The classifier.
        features: The kind of features that it takes: "pooled", "tuned" or "maps".
        temperature: The divisor of its logits before the softmax.
    """

    classifier: Classifier
    features: str
    temperature: float


@dataclasses.dataclass(frozen=True)
class ClassifierSelection:
    """What the classifier name `tuned` resolves to. The defaults performed best on CIFAR-FS's validation classes.

    Attributes:
        classifiers: The classifier's name at 1 shot and, if the validation classes were large enough, at 5 shots.
        temperatures: The corresponding temperatures.
    """

    classifiers: tuple[str, ...] = ("ridge_regression",) * 2
    temperatures: tuple[float, ...] = (0.042, 0.065)

    def get_for_shots(self, shots: float) -> tuple[str, float]:
        """Returns the classifier's name and temperature for a mean of `shots` support images per class."""
        if len(set(self.classifiers)) > 1:
            index = 1 if shots >= 2 else 0
            return self.classifiers[index], self.temperatures[index]
        # The temperature compensates for the variance of a class mean, which is proportional to 1 / shots.
        temperature = np.interp(1 / shots, (1 / 5, 1), (self.temperatures[-1], self.temperatures[0]))
        return self.classifiers[0], float(temperature)


# For an untuned model whose backbone has patch statistics. Selected on datasets of photographs.
PATCH_STATISTICS_SELECTION = ClassifierSelection(("centred_ridge",) * 2, (0.08, 0.095))


def parse_classifier(spec: str) -> tuple[str, dict[str, str]]:
    """Parses a classifier specification.

    Args:
        spec: `NAME[:KEY=VALUE...]`.

    Returns:
        The name, and the hyperparameters as strings.

    Raises:
        UserError: If a hyperparameter has no `=`.
    """
    name, *settings = (part.strip() for part in spec.split(":"))
    if not all("=" in setting for setting in settings):
        raise UserError(
            f"Cannot parse the classifier {spec!r}. Expected NAME[:KEY=VALUE...], such as ridge_regression:penalty=0.1."
        )
    return name, dict(setting.split("=", 1) for setting in settings)


def resolve_classifier(
    spec: str,
    learnt_classifiers: Mapping[str, Classifier],
    selection: ClassifierSelection,
    shots: float,
    features: str | None,
) -> ResolvedClassifier:
    """Resolves a classifier specification for one model.

    Args:
        spec: `NAME[:KEY=VALUE...]`.
        learnt_classifiers: The network's classifiers, which take precedence over `CLASSIFIERS`.
        selection: What the name `tuned` resolves to.
        shots: The mean number of support images per class. Only `tuned` depends on it.
        features: "pooled" or "tuned" overrides the default input of a classifier that takes feature vectors.

    Returns:
        The classifier, its kind of features and its temperature.

    Raises:
        UserError: If the name, a hyperparameter or `features` is invalid.
    """
    if features not in (None, *FEATURES):
        raise make_unknown_name_error("features", str(features), FEATURES)
    name, settings = parse_classifier(spec)
    if name == "tuned":
        if settings:
            raise UserError("`tuned` has no hyperparameters. Specify another classifier, and add --features=tuned.")
        name, temperature = selection.get_for_shots(shots)
        return ResolvedClassifier(CLASSIFIERS[name], features or "tuned", temperature)

    classifier = learnt_classifiers.get(name) or CLASSIFIERS.get(name)
    if classifier is None:
        error = make_unknown_name_error("classifier", name, ["tuned", *CLASSIFIERS, *learnt_classifiers])
        raise UserError(
            f"{error} A learnt classifier, such as RENet's attention, needs a model trained with it, and a plugin's "
            "needs --plugin."
        )
    if classifier.reads != "vectors":
        features = classifier.reads
    elif features is None:
        features = "tuned" if classifier.transductive else "pooled"
    return ResolvedClassifier(classifier.with_settings(settings), features, classifier.temperature)


def get_debiased_classifier(spec: str, resolved: ResolvedClassifier) -> ResolvedClassifier | None:
    """Selects a classifier's replacement for a support set whose classes differ in size.

    Tuning compares classifiers on balanced support sets only, so `tuned` does not keep its selection.

    Args:
        spec: `NAME[:KEY=VALUE...]`.
        resolved: The result of `resolve_classifier` for `spec`.

    Returns:
        The debiased classifier, or None for a classifier from the literature, which keeps its published definition.
    """
    name, settings = parse_classifier(spec)
    if name == "smoothed_ridge":
        return resolved._replace(classifier=resolved.classifier.with_settings({"debias": True, **settings}))
    if name in ("tuned", "centred_ridge", "debiased_ridge"):
        classifier = CLASSIFIERS["debiased_ridge"].with_settings(settings)
        return ResolvedClassifier(classifier, resolved.features, classifier.temperature)
    return None


def predict_in_chunks(classifier: Classifier, state: State, queries: np.ndarray) -> Float[np.ndarray, "q way"]:
    """Computes logits in fixed-size chunks, so that one compiled program serves any number of queries.

    Args:
        classifier: The classifier. A transductive one receives all queries in one chunk.
        state: The result of `classifier.adapt`.
        queries: Features with one row per query.

    Returns:
        The logits.
    """
    if classifier.transductive:
        chunk_size = len(queries)
    elif classifier.pairwise:
        chunk_size = 1
    else:
        chunk_size = _QUERY_CHUNK_SIZE
    state = jax.device_put(state)
    chunks = (pad_rows(queries[start : start + chunk_size], chunk_size) for start in range(0, len(queries), chunk_size))
    device_logits = prefetch(classifier.predict(state, chunk) for chunk in chunks)
    return np.concatenate([np.asarray(logits) for logits in device_logits])[: len(queries)]
