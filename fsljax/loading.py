"""Loads a model from any of the sources that MODEL may name."""

import re
from pathlib import Path

from fsljax import files
from fsljax.errors import UserError
from fsljax.model import Model
from fsljax.pretrained import hub_models
from fsljax.serialization import model_file

_HUB_NAME_PATTERN = r"\w[\w.-]*/\w[\w.-]*(@\w[\w.-]*)?"


def load(model: files.PathLike | Model) -> Model:
    """Load a model.

    Args:
        model: A work directory (its best checkpoint), a directory written by `import` or `tune`, the name or directory
            of a Hugging Face model, or a `Model`, which is returned unchanged. `NAME@REVISION` pins a hub model
            to a commit, a tag or a branch.
    """
    if isinstance(model, Model):
        return model
    path = files.resolve_path(model)
    if (path / model_file.FILE_NAME).is_file():
        return model_file.load_model(path / model_file.FILE_NAME)
    if path.is_file():
        kind = model_file.read_kind(path)
        if path.name == model_file.FILE_NAME or kind == "model":
            return model_file.load_model(path)
        if kind == "classifier":
            raise UserError(
                f"{model} is a saved classifier, which this command does not take. Give the model behind it."
            )
        raise UserError(f"MODEL is a directory, but {model} is a file. Use `fsljax import` on a PyTorch checkpoint.")
    if (path / "config.json").is_file():
        return (
            _load_best_checkpoint(path) if model_file.is_run_directory(path) else hub_models.load_from_directory(path)
        )
    if path.is_dir():
        raise UserError(
            f"{model} holds no model. Give a work directory, a directory made by `fsljax import`, or a hub name."
        )
    # "runs/typo" has the shape of a hub name too, but it should not be sent to the hub.
    if isinstance(model, str) and re.fullmatch(_HUB_NAME_PATTERN, model) and not _is_local_path(model, path):
        return hub_models.load_from_hub(model)
    raise UserError(
        f"There is no directory {model}. MODEL is a directory, or a hub name such as {hub_models.DEFAULT_MODEL}."
    )


def _is_local_path(name: str, path: Path) -> bool:
    owner = name.partition("/")[0]
    return owner == "runs" or (path.parent.is_dir() and owner not in ("facebook", "google", "microsoft", "timm"))


def _load_best_checkpoint(directory: Path) -> Model:
    # Orbax is slow to import, and a finished run does not need it.
    from fsljax.serialization import checkpoints, run_directory

    record = run_directory.read_record(directory)
    if not (valid_checkpoints := checkpoints.read_checkpoints(directory)):
        raise UserError(f"The run in {directory} has no checkpoint yet. Run its training command to continue it.")
    return model_file.restore_model(
        record, {"variables": select_network_variables(checkpoints.select_best_checkpoint(valid_checkpoints).variables)}
    )


def select_network_variables(variables: dict) -> dict:
    """Drop the collections that only the training method needs."""
    return {collection: variables[collection] for collection in ("params", "batch_stats") if collection in variables}
