"""A run's work directory: its records, and the checks that keep other runs from writing to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from fsljax import devices, files, migrations
from fsljax.backbones import Backbone
from fsljax.config import checks, schema
from fsljax.config.files import restore_config
from fsljax.errors import UserError, format_truncated_list
from fsljax.plugins import MissingPluginError
from fsljax.serialization import descriptions, model_file

CONFIG = "config.json"
METRICS = "metrics.jsonl"
RESULTS = "results.json"
CURVES = "curves.png"
_RUN_FILES = (METRICS, RESULTS, CURVES, "checkpoints", model_file.FILE_NAME)
# None of these changes what a run learns. A user changes the last two after running out of memory.
_MUTABLE_KEYS = ("data", "name", "stream", "model.recompute")
_REMEDY = "Nothing was changed. Choose another --workdir."


def read_record(workdir: Path) -> dict[str, Any]:
    """Read and upgrade config.json."""
    record = files.read_json(workdir / CONFIG)
    files.check_format_header(record, "run", workdir / CONFIG)
    return migrations.upgrade_run(record)


def restore_run_config(record: dict[str, Any]) -> ConfigDict:
    """Return the config in a run record. Raises `MissingPluginError` if one of its components is not registered."""
    registries = {registry.kind: registry for registry in schema.REGISTRIES}
    for plugin in record["plugins"]:
        if plugin["name"] not in registries[plugin["kind"]]:
            raise MissingPluginError(plugin["kind"], plugin["name"], plugin["module"])
    return restore_config(record["config"])


def read_config(workdir: Path) -> ConfigDict:
    return restore_run_config(read_record(workdir))


def read_backbone(record: dict[str, Any]) -> Backbone:
    """Build the backbone that a run record describes."""
    return descriptions.restore_backbone(migrations.upgrade_description(record)["encoder"])


def read_metrics(workdir: Path) -> list[dict[str, float]]:
    return files.read_json_lines(workdir / METRICS)


def read_results(workdir: Path) -> dict[str, Any]:
    return migrations.upgrade_results(files.read_json(workdir / RESULTS))


def check_unoccupied(workdir: Path) -> None:
    """Check that a new run can be written to `workdir` without replacing any file."""
    existing_path = next(path for path in (workdir, *workdir.parents) if path.exists())
    if not existing_path.is_dir():
        raise UserError(f"Cannot create a run in {workdir}: {existing_path} is a file. {_REMEDY}")
    if existing_names := [name for name in _RUN_FILES if (workdir / name).exists()]:
        raise UserError(f"{workdir} already holds {format_truncated_list(existing_names)}, but no {CONFIG}. {_REMEDY}")


def check_same_run(workdir: Path, config: ConfigDict, fingerprint: str) -> None:
    """Check that `workdir` holds no run, or this one. Its data may have moved, but must have `fingerprint`."""
    if not (workdir / CONFIG).exists():
        check_unoccupied(workdir)
        return
    record = read_record(workdir)
    stored_values = checks.get_values(restore_run_config(record))
    differences = [
        f"{key} is {stored_values[key]!r} there and {value!r} here"
        for key, value in checks.get_active_values(config).items()
        if key not in _MUTABLE_KEYS and stored_values[key] != value
    ]
    if differences:
        raise UserError(
            f"{workdir} holds a run with a different config: {format_truncated_list(differences)}. {_REMEDY}"
        )
    if record["model"]["origin"]["fingerprint"] != fingerprint:
        raise UserError(f"{workdir} holds a run on different data, then at {stored_values['data']}. {_REMEDY}")


@contextmanager
def lock_run_directory(workdir: Path, config: ConfigDict, record: dict[str, Any]) -> Iterator[None]:
    """Lock `workdir`, and write config.json from `config` and `record` (model, init_defaults and sources)."""
    if not devices.is_main_process():
        yield
        return
    workdir.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(workdir / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise UserError(
            f"Another process is training in {workdir}. Wait for it, or choose another --workdir."
        ) from error
    with lock:
        check_same_run(workdir, config, record["model"]["origin"]["fingerprint"])
        files.write_json(workdir / CONFIG, {**files.make_format_header("run"), **_describe_config(config), **record})
        yield


def _describe_config(config: ConfigDict) -> dict[str, Any]:
    """Return the values and the plugins that the run needs. An unused plugin's fields would make it a dependency."""
    keys = schema.get_all_fields(include_plugins=False) | schema.get_active_fields(config)
    values = {key: value for key, value in checks.get_values(config).items() if key in keys}
    plugins = [
        {"kind": registry.kind, "name": name, "module": registry.get_entry(name).plugin}
        for registry, name in schema.iterate_components(config)
        if registry.get_entry(name).plugin
    ]
    return {"config": unflatten_dict(values, sep="."), "plugins": plugins}
