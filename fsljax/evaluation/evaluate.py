"""Few-shot accuracy, with confidence intervals, of several classifiers on the same episodes."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from fsljax import files
from fsljax.datasets.store import Store
from fsljax.datasets.tasks import TASK_DIMENSIONS
from fsljax.errors import UserError
from fsljax.evaluation import leaks, protocol, scoring
from fsljax.evaluation.features import get_split_features
from fsljax.loading import load
from fsljax.model import Model

MAX_EPISODE_COUNT = 10_000_000
_MAX_SEED = 2**32 - 1


def evaluate(
    model: Model | files.PathLike,
    data: protocol.DataSource = None,
    *,
    split: str | None = None,
    way: int | None = None,
    shots: Sequence[int] | None = None,
    queries: int | None = None,
    episodes: int | None = None,
    classifiers: Sequence[str] | None = None,
    features: str | None = None,
    imbalance: float = 0.0,
    seed: int = 0,
) -> dict[str, Any]:
    """Measures few-shot accuracy on randomly sampled episodes.

    `way`, `shots`, `queries` and `episodes` default to the model's training config, and otherwise to the values
    below. On data that is neither the training data nor a benchmark, the first three defaults shrink to fit the split.

    Args:
        model: A model, or anything that `fsljax.load` accepts.
        data: A dataset name, a path or a store. Defaults to the model's training data.
        split: "train", "val", "test" or "all". Defaults to "test", or to "all" for unseen data whose automatic test
            split is too small.
        way: The number of classes per episode (5).
        shots: The numbers of support images per class to evaluate (1 and 5).
        queries: The number of queries per class (15).
        episodes: The number of episodes (10,000, or 2,000 for a model with a pairwise classifier).
        classifiers: Specifications of the form `NAME[:KEY=VALUE...]`. Defaults to `prototype`, the model's learnt
            classifiers and, for a tuned model or other data, `tuned`.
        features: "pooled" or "tuned" overrides the default input of every classifier that takes feature vectors.
        imbalance: The Dirichlet concentration of the queries' class proportions. 0 gives balanced queries.
        seed: The seed for episode sampling.

    Returns:
        A dictionary with "results" (one row per task and classifier, in per cent), "differences" (paired differences
        between classifiers), "data" (a summary of the dataset), "leaks" (its overlap with the data that the model has
        seen) and "seed".

    Raises:
        UserError: If an argument is invalid, the split is too small, or the model has seen the split's classes.
    """
    model = load(model)
    arguments = {"way": way, "shots": shots, "queries": queries, "episodes": episodes}
    explicit_settings = {name: value for name, value in arguments.items() if value is not None}
    settings = {**_get_default_settings(model), **explicit_settings}
    episode_count = settings["episodes"]
    if not 1 <= episode_count <= MAX_EPISODE_COUNT:
        raise UserError(f"episodes must be from 1 to {MAX_EPISODE_COUNT:,}, not {episode_count}.")
    if not 0 <= seed <= _MAX_SEED:
        raise UserError(f"seed must be from 0 to {_MAX_SEED}, not {seed}.")

    store = protocol.open_model_data(model.provenance, data)
    is_training_data = protocol.is_training_data(model.provenance, store)
    specs = classifiers or _get_default_classifiers(model, is_training_data)
    resolved_by_spec = {spec: model.resolve_classifier(spec, features=features) for spec in specs}

    can_shrink = settings.get("shrink", False) or not (is_training_data or store.record["benchmark"])
    shrinkable = [name for name in TASK_DIMENSIONS if can_shrink and name not in explicit_settings]
    split_name = split or _get_default_split(model, store, max(settings["shots"], default=0) + settings["queries"])
    unseen_split, leak_record = leaks.get_unseen_split(model, store, split_name)
    tasks, task_split = protocol.plan_tasks(
        unseen_split, settings["way"], settings["shots"], settings["queries"], imbalance, shrinkable
    )
    held_out = "classes" if split_name == "all" else store.record["held_out"]
    feature_kinds = dict.fromkeys(resolved.features for resolved in resolved_by_spec.values())
    features_by_kind = {kind: get_split_features(model, kind, task_split, store.fingerprint) for kind in feature_kinds}

    results, differences = [], []
    for task in tasks:
        task_fields = {"split": split_name, **dataclasses.asdict(task), "episodes": episode_count}
        accuracies_by_spec = {}
        for spec, resolved in resolved_by_spec.items():
            classifier = model.resolve_classifier(spec, task.shot, features).classifier  # `tuned` depends on the shot
            accuracies = scoring.compute_accuracies(
                classifier, features_by_kind[resolved.features], task_split.counts, task, episode_count, seed
            )
            accuracies_by_spec[spec] = accuracies
            results.append(
                {
                    **task_fields,
                    "classifier": spec,
                    "transductive": resolved.classifier.transductive,
                    "features": resolved.features,
                    "outside_data": model.provenance.outside_data,
                    "held_out": held_out,
                    "precision": model.network.dtype,
                    "accuracy": float(accuracies.mean()),
                    "ci95": scoring.compute_confidence_interval(accuracies),
                }
            )
        differences += [{**task_fields, **row} for row in _compute_paired_differences(accuracies_by_spec)]
    data_summary = {**store.get_summary(), "held_out": held_out}
    return {"results": results, "differences": differences, "data": data_summary, "leaks": leak_record, "seed": seed}


def _get_default_settings(model: Model) -> dict[str, Any]:
    is_pairwise = any(classifier.pairwise for classifier in model.learnt_classifiers.values())
    episode_count = 2000 if is_pairwise else 10_000
    return {"way": 5, "shots": (1, 5), "queries": 15, "episodes": episode_count, **model.provenance.episodes}


def _get_default_classifiers(model: Model, is_training_data: bool) -> list[str]:
    names = ["prototype"]
    # On other data, `tuned` measures what `predict` would achieve there.
    if model.feature_transform or not is_training_data:
        names.append("tuned")
    return [*names, *model.learnt_classifiers]


def _get_default_split(model: Model, store: Store, min_class_size: int) -> str:
    """Returns "test", or "all" if the automatic test split is too small and the model has seen none of the data."""
    is_training_data = protocol.is_training_data(model.provenance, store)
    is_tuning_data = store.fingerprint in model.provenance.tuned_fingerprints
    if is_training_data or is_tuning_data or not store.record.get("divided"):
        return "test"
    if "test" in store.split_names and store.split("test").counts.min() >= min_class_size:
        return "test"
    return "all"


def _compute_paired_differences(accuracies: dict[str, Float[np.ndarray, " episodes"]]) -> Iterator[dict[str, Any]]:
    """Yields the mean per-episode accuracy difference of every pair of classifiers."""
    for baseline, classifier in itertools.combinations(accuracies, 2):
        differences = accuracies[classifier] - accuracies[baseline]
        yield {
            "classifier": classifier,
            "against": baseline,
            "difference": float(differences.mean()),
            "ci95": scoring.compute_confidence_interval(differences),
        }
