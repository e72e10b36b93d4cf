"""A model, or a classifier with its model, as one safetensors file whose header describes it."""

import dataclasses
import itertools
import json
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PyTree

from fsljax import files, migrations
from fsljax.errors import UserError
from fsljax.inference.feature_transform import FeatureTransform
from fsljax.inference.selection import ClassifierSelection
from fsljax.model import Model, Provenance
from fsljax.serialization import descriptions
from fsljax.transforms.preprocess import Preprocessing

FILE_NAME = "fsljax.safetensors"

T = TypeVar("T")


def compute_checksum(tree: PyTree) -> int:
    """Return a CRC-32 of the leaves. Neither safetensors nor Orbax detects a changed byte inside an array."""
    total = 0
    for leaf in jax.tree.leaves(tree):
        total = zlib.crc32(np.ascontiguousarray(leaf).data, total)
    return total


def write_file(path: files.PathLike, kind: str, record: dict[str, Any], arrays: dict[str, Any]) -> None:
    # Not `ascontiguousarray`, which gives a scalar the shape (1,).
    flat_arrays = {key: np.asarray(value, order="C") for key, value in flatten_dict(arrays, sep="/").items()}
    header = json.dumps({**files.make_format_header(kind), "checksum": compute_checksum(flat_arrays), **record})
    files.write_bytes(path, safetensors.numpy.save(flat_arrays, {"fsljax": header}))


def read_kind(path: files.PathLike) -> str | None:
    """Return "model" or "classifier", or None for any other file."""
    try:
        with safetensors.safe_open(files.resolve_path(path), "np") as file:
            return json.loads((file.metadata() or {})["fsljax"])["kind"]
    except (safetensors.SafetensorError, OSError, KeyError, json.JSONDecodeError):
        return None


def is_run_directory(directory: Path) -> bool:
    """Whether `directory` has a run's config.json. Hub models have a file of that name too."""
    record = files.read_json(directory / "config.json") if (directory / "config.json").is_file() else None
    return isinstance(record, dict) and record.get("kind") == "run"


def check_output(path: files.PathLike, kind: str = "") -> None:
    """Reject a `path` that holds a model, a run's record or a classifier, unless it is a file of the given `kind`."""
    target = files.resolve_path(path)
    if target.is_dir():
        raise UserError(f"{path} is a directory. Give the name of a file to write.")
    is_beside_config = (
        target.suffix in (".json", ".jsonl", ".safetensors") and (target.parent / "config.json").is_file()
    )
    if target.name == FILE_NAME or (
        target.is_file() and read_kind(target) != kind and (read_kind(target) or is_beside_config)
    ):
        raise UserError(
            f"Writing {path} would destroy a model or a classifier. Nothing was changed. Choose another name."
        )


def read_file(path: files.PathLike, kind: str) -> tuple[dict[str, Any], dict[str, Any]]:
    damaged_error = UserError(
        f"{path} is damaged, or is not a {kind} saved by fsljax. Restore it from a backup, or save it again."
    )
    if not files.resolve_path(path).is_file():
        raise UserError(f"There is no saved {kind} at {path}.")
    try:
        with safetensors.safe_open(files.resolve_path(path), "np") as file:
            record = json.loads((file.metadata() or {})["fsljax"])
            files.check_format_header(record, kind, path)
            flat_arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise damaged_error from error
    if compute_checksum(flat_arrays) != record["checksum"]:
        raise damaged_error
    return record, unflatten_dict(flat_arrays, sep="/")


def describe_model(model: Model) -> dict[str, Any]:
    """Return the model without its arrays, as JSON values."""
    return {
        "network": descriptions.describe_network(model.network),
        "preprocessing": dataclasses.asdict(model.preprocessing),
        "origin": dataclasses.asdict(model.provenance),
        "readout": describe_tuning(model),
    }


def describe_tuning(model: Model) -> dict[str, Any] | None:
    return (
        dataclasses.asdict(model.feature_transform) | dataclasses.asdict(model.selection)
        if model.feature_transform
        else None
    )


def get_model_arrays(model: Model) -> dict[str, Any]:
    means = {str(block): mean for block, mean in enumerate(model.means)}
    return {"variables": model.variables, "means": means, "seen": model.seen}


def restore_model(record: dict[str, Any], arrays: dict[str, Any], run_records: Iterable[dict[str, Any]] = ()) -> Model:
    """Build the model in the record of a model, a classifier or a run. `run_records` are for the migrations."""
    sections = record["model"]
    descriptions.check_stored_keys("model", sections, ("network", "preprocessing", "origin", "readout"))
    tuning = sections["readout"] or {}
    selection_values = {key: value for key, value in tuning.items() if key in ClassifierSelection.__annotations__}
    transform_values = {key: value for key, value in tuning.items() if key not in selection_values}
    description, variables = migrations.upgrade_network(
        record, arrays["variables"], run_records, descriptions.restore_backbone
    )
    provenance = _build_dataclass(Provenance, sections["origin"])
    return Model(
        descriptions.restore_network(description).with_precision(provenance.dtype),
        variables,
        _build_dataclass(Preprocessing, sections["preprocessing"]),
        provenance,
        _build_dataclass(FeatureTransform, transform_values) if tuning else None,
        jax.tree.leaves(arrays.get("means", {})),
        _build_dataclass(ClassifierSelection, selection_values),
        arrays.get("seen", {}),
    )


def _build_dataclass(cls: type[T], values: dict[str, Any]) -> T:
    descriptions.check_stored_keys(cls.__name__, values, cls.__annotations__)
    return cls(**{key: descriptions.convert_lists_to_tuples(value) for key, value in values.items()})


def check_model_directory(directory: Path, model: Model) -> None:
    """Reject a `directory` in which saving `model` would replace other weights, or hide those of a run."""
    if (directory / FILE_NAME).exists():
        is_occupied = compute_checksum(load_model(directory / FILE_NAME).variables) != compute_checksum(model.variables)
    else:
        is_occupied = (directory / "config.json").exists()
    if is_occupied:
        raise UserError(f"{directory} already holds a model. Nothing was changed. Choose another --out.")


def back_up_model(directory: Path) -> Path:
    """Copy the model in `directory` to a new subdirectory `earlier/N`, and return that."""
    backup_directory = next(path for n in itertools.count(1) if not (path := directory / "earlier" / str(n)).exists())
    files.write_bytes(backup_directory / FILE_NAME, (directory / FILE_NAME).read_bytes())
    return backup_directory


def save_model(model: Model, directory: Path) -> None:
    write_file(directory / FILE_NAME, "model", {"model": describe_model(model)}, get_model_arrays(model))


def load_model(path: Path) -> Model:
    record, arrays = read_file(path, "model")
    # A run's model is in RUN/, or in RUN/earlier/N/ once `tune` has replaced it.
    run_directories = filter(is_run_directory, path.parents[:3:2])
    return restore_model(record, arrays, (files.read_json(directory / "config.json") for directory in run_directories))
