"""Loading, overriding and copying configs."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from fsljax import plugins
from fsljax.config import checks
from fsljax.config.schema import get_all_fields, get_default_config
from fsljax.errors import UserError, get_entry, make_unknown_name_error
from fsljax.files import PathLike

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the configs inside the package; a checkout has them beside it.
_SHIPPED_DIRECTORY = _PACKAGE_DIRECTORY / "configs"
if not _SHIPPED_DIRECTORY.is_dir():
    _SHIPPED_DIRECTORY = _PACKAGE_DIRECTORY.parent / "configs"


def list_shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED_DIRECTORY.glob("*.py"))}


def load_config(name: PathLike, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Load a config.

    Args:
        name: The name of a shipped config, or the path of a Python file that defines `get_config()`.
        overrides: Values by dotted key. Text is converted to the field's type. An override that `get_config` has as a
            parameter is also passed to it, so that other fields can depend on it.

    Returns:
        A locked `ml_collections.ConfigDict`.
    """
    path = _find_config_file(name)
    with plugins.report_user_code_errors(f"The config file {path}"):
        get_config = plugins.run_file(path).get("get_config")
    if not callable(get_config):
        raise UserError(f"{path} must define get_config(), returning a config.")
    values = _parse_overrides(overrides or {})  # only now, since the file may register components
    arguments = {key: values[key] for key in inspect.signature(get_config).parameters if key in values}
    with plugins.report_user_code_errors(f"The config file {path}"):
        config = get_config(**arguments)
    if not isinstance(config, ConfigDict):
        raise UserError(f"{path} must define get_config(), returning a config, but it returned {config!r}.")
    config.name = path.stem

    # A value that a user's file sets stays explicit, unless the overrides select components that do not read it.
    is_shipped = path.resolve().parent == _SHIPPED_DIRECTORY.resolve()
    file_keys = set() if is_shipped else checks.get_explicit_keys(config)
    previously_active_keys = checks.get_active_values(config).keys()
    override_config(config, values)
    deactivated_keys = previously_active_keys - checks.get_active_values(config).keys()
    checks.set_explicit_keys(config, (file_keys - deactivated_keys) | values.keys())
    return config


def override_config(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Set the dotted keys in `overrides` in place, and return `config`."""
    config.update_from_flattened_dict(_parse_overrides(overrides))
    return config


def restore_config(values: dict[str, Any]) -> ConfigDict:
    """Return a new config with the nested `values`. Missing fields take their defaults."""
    return override_config(get_default_config(), flatten_dict(values, sep="."))


def copy_config(config: ConfigDict) -> ConfigDict:
    copy = restore_config(config.to_dict())
    checks.set_explicit_keys(copy, checks.get_explicit_keys(config))
    return copy


def _find_config_file(name: PathLike) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped_configs = list_shipped_configs()
    if path.parent not in (Path(), Path("configs")):
        raise UserError(f"There is no config file {name}. Give a file, or one of: {', '.join(shipped_configs)}.")
    return get_entry("config", path.name.removesuffix(".py"), shipped_configs)


def _parse_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    fields = get_all_fields()
    for key in overrides.keys() - fields.keys():
        error = make_unknown_name_error("config key", key, fields)
        raise UserError(f"{error} A plugin's keys exist once it is installed or passed as --plugin.")
    return {key: fields[key].parse(f"config.{key}", value) for key, value in overrides.items()}
