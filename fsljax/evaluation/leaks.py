"""Prevents data leakage: tracks the classes and images that a model has seen, and excludes them from evaluation.

A model sees data in two stages, "trained" and "tuned", which are the keys of `Model.seen`.
"""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Bool

from fsljax.datasets import names
from fsljax.datasets.store import Split, Store
from fsljax.errors import UserError, format_truncated_list
from fsljax.model import Model

# A class with a larger fraction of seen images counts as a seen class under another name.
_MAX_SEEN_FRACTION = 1 / 3
_NO_HASHES = np.zeros(0, np.uint64)


def get_unseen_split(model: Model, store: Store, split_name: str) -> tuple[Split, dict[str, Any]]:
    """Removes the images that a model has seen from a split.

    The "train" split is not checked, and the "val" split may have been used for tuning.

    Args:
        model: The model to evaluate.
        store: The dataset.
        split_name: "train", "val", "test" or "all".

    Returns:
        The filtered split, and the "leaks" record of the evaluation results.

    Raises:
        UserError: If the model has seen any of the split's classes.
    """
    if split_name not in store.split_names:
        store = store.with_all_splits()
    split = store.split(split_name)
    class_ids = store.get_class_ids(split)
    is_seen_image = np.zeros(len(split), bool)
    images_compared = True
    stages = {"train": (), "val": ("trained",)}.get(split_name, ("trained", "tuned"))
    for stage in stages:
        seen_classes, fingerprints = _get_seen_data(model, stage)
        # This dataset's splits were made disjoint when it was prepared, but other seen datasets may overlap them.
        own_fingerprints = fingerprints[:1] if stage == "trained" else fingerprints
        is_own_data = store.fingerprint in own_fingerprints and split_name != "all"
        if is_own_data:
            disjoint_classes = _get_stage_class_ids(store, stage)
            seen_classes = tuple(class_id for class_id in seen_classes if class_id not in disjoint_classes)
        is_seen_class = np.isin(class_ids, list(names.match_class_names(class_ids, seen_classes)))
        if stage in model.seen and (not is_own_data or len(fingerprints) > 1):
            has_seen_hash = np.isin(store.get_hashes(split), model.seen[stage])
            is_seen_class |= np.bincount(split.labels, has_seen_hash) > _MAX_SEEN_FRACTION * split.counts
            is_seen_image |= has_seen_hash
        elif seen_classes and not is_own_data:
            images_compared = False
        _check_no_seen_classes(split, split_name, stage, is_seen_class)

    has_tuned_classes = bool(names.match_class_names(class_ids, model.provenance.tuned_classes))
    leak_record = {
        "pictures_compared": images_compared,
        "tuned_on": has_tuned_classes and split_name in ("train", "val"),
        "seen_pictures_left_out": int(is_seen_image.sum()),
    }
    return split.select(~is_seen_image), leak_record


def _get_seen_data(model: Model, stage: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the class IDs and the dataset fingerprints that the model saw in `stage`."""
    provenance = model.provenance
    if stage == "trained":
        return provenance.base_classes, (provenance.fingerprint, *provenance.borrowed_fingerprints)
    return provenance.tuned_classes, provenance.tuned_fingerprints


def _get_stage_class_ids(store: Store, stage: str) -> set[str]:
    """Returns the class IDs of the splits that `stage` uses."""
    split_names = ("train",) if stage == "trained" else ("train", "val")
    class_ids: set[str] = set()
    for split_name in split_names:
        if split_name in store.split_names:
            class_ids.update(store.get_class_ids(store.split(split_name)))
    return class_ids


def _check_no_seen_classes(
    split: Split, split_name: str, stage: str, is_seen_class: Bool[np.ndarray, " classes"]
) -> None:
    if is_seen_class.any():
        class_names = format_truncated_list(np.compress(is_seen_class, split.classes).tolist())
        raise UserError(
            f"The model was {stage} on {is_seen_class.sum()} of the {len(split.classes)} classes of the {split_name} "
            f"split ({class_names}), matched by class name or image content, so the result would not be few-shot. "
            f"Use data whose {split_name} classes the model has not seen."
        )


def record_seen_data(model: Model, stage: str, store: Store, split: Split) -> Model:
    """Records that a model has seen a split.

    Args:
        model: The model.
        stage: "trained" or "tuned".
        store: The dataset that `split` belongs to.
        split: The images that the model has seen.

    Returns:
        A copy of `model` with the split's class IDs and image hashes added.
    """
    provenance = model.provenance
    class_ids = store.get_class_ids(split)
    if stage == "trained":
        provenance = dataclasses.replace(provenance, base_classes=_merge_unique(class_ids, provenance.base_classes))
    else:
        provenance = dataclasses.replace(
            provenance,
            tuned_classes=_merge_unique(provenance.tuned_classes, class_ids),
            tuned_fingerprints=_merge_unique(provenance.tuned_fingerprints, (store.fingerprint,)),
        )
    hashes = np.union1d(model.seen.get(stage, _NO_HASHES), store.get_hashes(split))
    return dataclasses.replace(model, provenance=provenance, seen={**model.seen, stage: hashes})


def inherit_seen_data(model: Model, source: Model) -> Model:
    """Counts another model's training data as seen.

    Args:
        model: A model whose own training data is already recorded.
        source: The model that initialised its backbone, or its teacher.

    Returns:
        A copy of `model` with the base classes, fingerprints and image hashes of `source` added.
    """
    provenance = model.provenance
    inherited = source.provenance
    base_classes = _merge_unique(provenance.base_classes, inherited.base_classes)
    has_new_classes = len(base_classes) > len(provenance.base_classes)
    fingerprints = _merge_unique(
        provenance.borrowed_fingerprints, (inherited.fingerprint, *inherited.borrowed_fingerprints)
    )
    provenance = dataclasses.replace(
        provenance,
        base_classes=base_classes,
        outside_data=provenance.outside_data or inherited.outside_data or has_new_classes,
        borrowed_fingerprints=tuple(value for value in fingerprints if value and value != provenance.fingerprint),
    )
    hashes = np.union1d(model.seen["trained"], source.seen.get("trained", _NO_HASHES))
    return dataclasses.replace(model, provenance=provenance, seen={**model.seen, "trained": hashes})


def _merge_unique(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    """Concatenates two tuples, keeping the first occurrence of each value."""
    return tuple(dict.fromkeys((*first, *second)))
