"""Identifies the models that a run depends on, `init` and the teacher, independently of their paths."""

import contextlib
import re
from pathlib import Path
from typing import Any, TypedDict

from ml_collections import ConfigDict

from fsljax import files
from fsljax.config import checks
from fsljax.config.schema import get_all_fields
from fsljax.plugins import MissingPluginError
from fsljax.serialization import model_file, run_directory

SOURCE_FIELDS = ("init", "soft_labels.teacher")
PRETRAIN_SUFFIX = "_pretrained"  # of the directory in which `config.pretrain` is trained


class Source(TypedDict):
    recipe: str  # equal for runs that differ only in their seeds
    seed: int | None  # None unless the source is a run


def identify_sources(config: ConfigDict, visited: tuple[Path, ...] = ()) -> dict[str, Source]:
    """Identify the model that each source field of `config` names. `visited` holds the runs that depend on it."""
    values = checks.get_active_values(config)
    return {key: _identify_source(values[key], config, visited) for key in SOURCE_FIELDS if values.get(key)}


def get_sources(record: dict[str, Any], visited: tuple[Path, ...] = ()) -> dict[str, Source]:
    """Return the sources in a run record, or identify them now if its format does not store them."""
    if record["sources"] is None:
        return identify_sources(run_directory.restore_run_config(record), visited)
    return record["sources"]


def get_recipe(record: dict[str, Any], sources: dict[str, Source]) -> dict[str, Any]:
    """Return a run's config values without its seed, and with content identifiers in place of paths."""
    values = checks.get_values(run_directory.restore_run_config(record))
    source_recipes = {key: sources[key]["recipe"] if key in sources else "" for key in SOURCE_FIELDS}
    return values | source_recipes | {"seed": 0, "data": record["model"]["origin"]["fingerprint"]}


def _identify_source(name: str, config: ConfigDict, visited: tuple[Path, ...]) -> Source:
    path = files.resolve_path(name)
    directory = path.parent if path.name == model_file.FILE_NAME else path
    if directory not in visited and model_file.is_run_directory(directory):
        with contextlib.suppress(MissingPluginError):  # its weights identify it instead
            record = run_directory.read_record(directory)
            recipe = get_recipe(record, get_sources(record, (*visited, directory)))
            # Without default values, so that a config field added later does not change the digest.
            changes = {key: recipe[key] for key, field in get_all_fields().items() if recipe[key] != field.default}
            return Source(recipe=files.hash_values(changes), seed=record["config"]["seed"])
    for weights_path in (path, path / model_file.FILE_NAME, path / "model.safetensors"):
        if weights_path.is_file():
            return Source(recipe=files.hash_file(weights_path), seed=None)
    # A hub name or a path that no longer exists. `pretrain` and `table` derive their paths from the seed.
    if config.pretrain and name.endswith(PRETRAIN_SUFFIX):
        return Source(recipe=config.pretrain, seed=config.seed)
    if match := re.fullmatch(r"(.*[/\\])seed([0-9]+)", name):
        return Source(recipe=match[1], seed=int(match[2]))
    return Source(recipe=name, seed=None)
