"""Which fields of a config have an effect, which of them the user set, and whether their values are valid."""

from collections.abc import Collection
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from fsljax.config import schema
from fsljax.errors import UserError


def get_values(config: ConfigDict) -> dict[str, Any]:
    """Return every value by its dotted key."""
    return flatten_dict(config.to_dict(), sep=".")


def get_active_values(config: ConfigDict) -> dict[str, Any]:
    """Return the values that have an effect."""
    values = get_values(config)
    return {
        key: values[key]
        for key, field in schema.get_active_fields(config).items()
        if not field.only_if or field.only_if.is_satisfied(values)
    }


def get_explicit_keys(config: ConfigDict) -> set[str]:
    """Return the keys that were overridden or changed since the config was loaded."""
    recipe = vars(config).get("recipe")
    if recipe is None:
        return set()
    return {key for key, value in get_values(config).items() if recipe.get(key) != value}


def set_explicit_keys(config: ConfigDict, keys: Collection[str]) -> None:
    """Treat exactly `keys`, and any key that changes later, as set by the user."""
    vars(config)["recipe"] = {key: value for key, value in get_values(config).items() if key not in keys}


def get_ignored_keys(config: ConfigDict) -> set[str]:
    """Return the explicit keys that have no effect. With `init`, a backbone's fields assert its architecture."""
    ignored_keys = get_explicit_keys(config) - get_active_values(config).keys()
    return ignored_keys - schema.get_backbone_fields().keys() if config.init else ignored_keys


def check_config(config: ConfigDict) -> None:
    """Raise `UserError` if a value is outside its limits, conflicts with another, or would be ignored."""
    fields, values = schema.get_active_fields(config), get_active_values(config)
    for key, value in values.items():
        fields[key].check(f"config.{key}", value)
    if ignored_keys := get_ignored_keys(config):
        key = min(ignored_keys)
        raise UserError(f"config.{key} would have no effect: {_explain_ignored_key(config, key)}. Remove it.")
    if len(values.get("optimizer.milestones", ())) != len(values.get("optimizer.factors", ())):
        raise UserError("config.optimizer.milestones and config.optimizer.factors must be equally long.")
    if config.as_printed and any(config[key] != value for key, value in schema.PRINTED_BFAU.items()):
        raise UserError(
            "config.as_printed is an override for bfau_cifarfs, bfau_miniimagenet, bfau_tieredimagenet and bfau_cub, "
            f"and fixes {', '.join(schema.PRINTED_BFAU)}. Remove either it or those fields."
        )
    if not config.eval.shots:
        raise UserError("config.eval.shots needs at least one number.")


def _explain_ignored_key(config: ConfigDict, key: str) -> str:
    if field := schema.get_active_fields(config).get(key):
        return f"it is read only if {field.only_if}"
    for registry, selected_name in schema.iterate_components(config):
        if readers := [name for name in registry if key in registry.get_entry(name).fields]:
            return f"the {registry.kind} {selected_name} does not read it, unlike {' or '.join(readers)}"
    return f"the method {config.method} does not read it"
